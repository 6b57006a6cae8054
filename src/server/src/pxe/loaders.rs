//! The boot loaders that firmware loads first: iPXE, or shim and GRUB with the files that they load
//! next. They are under the GPL, so none is built in.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use axum::body::Bytes;
use tracing::warn;

use glowplug_base::sys::architecture::Architecture;
use glowplug_base::sys::files;
use glowplug_installer::media::boot_folder::{BootFolder, INITRD, KERNEL, shim_and_grub};
use glowplug_installer::media::grub;
use glowplug_provision::cluster_file::Cluster;
use glowplug_provision::machine;

pub const BIOS: &str = "undionly.kpxe";
const MAX_BYTES: u64 = 16 << 20;
const GRUB_CONFIG: &str = "grub/grub.cfg";

/// Returns the name of iPXE's file for UEFI. snponly.efi drives the network card through the
/// firmware, so it works with any card that the firmware supports.
pub fn uefi(architecture: Architecture) -> &'static str {
    match architecture {
        Architecture::X86_64 => "snponly.efi",
        Architecture::Aarch64 => "ipxe-arm64.efi",
    }
}

#[derive(Default)]
pub struct Loaders {
    ipxe: Vec<(&'static str, Bytes)>,
    /// Files that are too large to keep in memory.
    files: BTreeMap<String, PathBuf>,
}

pub enum Content {
    InMemory(Bytes),
    File(File, usize),
}

impl Content {
    pub fn len(&self) -> usize {
        match self {
            Self::InMemory(bytes) => bytes.len(),
            Self::File(_, len) => *len,
        }
    }

    /// Returns `size` bytes from `start`, or fewer at the end of the file.
    pub fn block(&self, start: usize, size: usize) -> Option<Vec<u8>> {
        let mut block = vec![0; size.min(self.len().checked_sub(start)?)];
        match self {
            Self::InMemory(bytes) => block
                .iter_mut()
                .zip(&bytes[start..])
                .for_each(|(target, source)| *target = *source),
            Self::File(file, _) => file.read_exact_at(&mut block, start as u64).ok()?,
        }
        Some(block)
    }
}

impl Loaders {
    pub fn read(ipxe: &Path, boot_folders: &[BootFolder]) -> Result<Self> {
        let (mut loaders, optional) = (Self::default(), uefi(Architecture::Aarch64));
        for name in [BIOS, uefi(Architecture::X86_64), optional] {
            match files::read_if_present(&ipxe.join(name), MAX_BYTES)? {
                Some(bytes) => loaders.ipxe.push((name, bytes.into())),
                None if name == optional => {}
                None => warn!(
                    "{} lacks {name}, so firmware that needs it gets no answer",
                    ipxe.display()
                ),
            }
        }
        boot_folders
            .iter()
            .for_each(|folder| loaders.add_grub(folder));
        ensure!(
            !loaders.ipxe.is_empty() || !loaders.files.is_empty(),
            "--proxy-dhcp needs iPXE; install the package ipxe, or name its folder with --ipxe"
        );
        Ok(loaders)
    }

    fn add_grub(&mut self, folder: &BootFolder) {
        let loaders =
            shim_and_grub(folder.architecture).map(|name| (name.clone(), folder.path.join(name)));
        if loaders.iter().all(|(_, path)| path.exists()) {
            let cpu = folder.architecture.name().replace("aarch64", "arm64");
            self.files.extend(loaders);
            self.files.extend([
                (format!("{cpu}/{KERNEL}"), folder.path.join(KERNEL)),
                (format!("{cpu}/{INITRD}"), folder.fullest_initrd()),
            ]);
        }
    }

    pub fn ipxe(&self, name: &str) -> Option<Bytes> {
        let loader = self
            .ipxe
            .iter()
            .find(|(loader_name, _)| *loader_name == name);
        loader.map(|(_, bytes)| bytes.clone())
    }

    pub fn shim(&self, architecture: Architecture) -> Option<String> {
        let [shim, _] = shim_and_grub(architecture);
        self.files.contains_key(&shim).then_some(shim)
    }

    pub fn open(&self, name: &str, cluster: &Cluster) -> Option<Content> {
        if name == GRUB_CONFIG && !self.files.is_empty() {
            let arguments = machine::shared_loader_arguments(cluster);
            let [kernel, initrd] = [KERNEL, INITRD].map(|name| format!("/$grub_cpu/{name}"));
            let config = grub::config(&kernel, &initrd, &arguments).ok()?;
            return Some(Content::InMemory(config.into()));
        }
        let from_disk = || {
            let file = File::open(self.files.get(name)?).ok()?;
            let len = file.metadata().ok()?.len().try_into().ok()?;
            Some(Content::File(file, len))
        };
        self.ipxe(name).map(Content::InMemory).or_else(from_disk)
    }
}
