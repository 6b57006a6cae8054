//! The folder that `packaging/build-pxe` creates, which holds a kernel, its initramfs and the boot
//! loaders.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use glowplug_base::sys::architecture::Architecture;

use super::initrd;

pub const KERNEL: &str = "glowplug-vmlinuz";
pub const INITRD: &str = "glowplug-initrd.gz";
pub const STORAGE_INITRD: &str = "glowplug-initrd-storage.gz";
pub const BINARY: &str = "glowplug";
const HEAD_BYTES: u64 = 4096;

/// Returns the file names for a network boot: shim, and the GRUB that shim loads from the same
/// folder.
pub fn shim_and_grub(architecture: Architecture) -> [String; 2] {
    ["shim", "grub"].map(|name| format!("{name}{}.efi", architecture.uefi_name()))
}

#[derive(Clone)]
pub struct BootFolder {
    pub path: PathBuf,
    pub architecture: Architecture,
}

impl BootFolder {
    /// Returns the folders that `packaging/build-pxe` creates next to `program`, one for each
    /// architecture, starting with this program's architecture.
    pub fn beside(program: &Path) -> impl Iterator<Item = PathBuf> {
        let others = Architecture::ALL.into_iter();
        let others = others.filter(|architecture| *architecture != Architecture::NATIVE);
        let names = ["pxe".to_owned()].into_iter();
        (names.chain(others.map(|architecture| format!("{architecture}/pxe"))))
            .map(|name| program.with_file_name(name))
    }

    /// Fails unless the folder has a kernel and an initramfs, and all of its files are for the same
    /// architecture.
    pub fn open(path: &Path) -> Result<Self> {
        let head = |name: &str| {
            let (path, mut head) = (path.join(name), Vec::new());
            File::open(&path)
                .and_then(|file| file.take(HEAD_BYTES).read_to_end(&mut head))
                .with_context(|| {
                    let path = path.display();
                    format!("opening {path}, which machines need; packaging/build-pxe makes it")
                })?;
            anyhow::Ok(head)
        };
        let of_initrd = initrd::architecture_of(&head(INITRD)?);
        let architecture = Architecture::of_program(&head(KERNEL)?).or(of_initrd);
        let architecture = architecture.unwrap_or_default();
        let loaders = shim_and_grub(architecture);
        let names = loaders.iter().map(String::as_str);
        for name in [INITRD, STORAGE_INITRD, BINARY].into_iter().chain(names) {
            let head = head(name).unwrap_or_default();
            let file_architecture =
                Architecture::of_program(&head).or(initrd::architecture_of(&head));
            let file_architecture = file_architecture.unwrap_or(architecture);
            ensure!(
                file_architecture == architecture,
                "in {}, {KERNEL} is for the architecture {architecture} and {name} for {file_architecture}; \
                 rebuild the folder with packaging/build-pxe {architecture}",
                path.display()
            );
        }
        Ok(Self {
            path: path.to_owned(),
            architecture,
        })
    }

    /// Returns the initramfs with the most features: the one with storage tools, if it exists.
    pub fn fullest_initrd(&self) -> PathBuf {
        let storage = Some(self.path.join(STORAGE_INITRD)).filter(|path| path.exists());
        storage.unwrap_or(self.path.join(INITRD))
    }
}
