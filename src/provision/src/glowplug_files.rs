//! Finds glowplug's own binary and boot files, for each architecture that has them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tracing::warn;

use glowplug_base::sys::architecture::Architecture;
use glowplug_installer::media::boot_folder::{BINARY, BootFolder, INITRD, KERNEL, STORAGE_INITRD};

use super::cluster_file::Cluster;
use super::machine::glowplug_asset_path;

#[derive(Clone)]
pub struct GlowplugFiles {
    pub binaries: BTreeMap<Architecture, PathBuf>,
    pub folders: Vec<BootFolder>,
    /// Whether the user named the folders with `--pxe`.
    are_named: bool,
}

impl GlowplugFiles {
    /// Finds the files. If two `named` folders are for the same architecture, the later one wins.
    pub fn find(binary: &Path, named: &[PathBuf]) -> Result<Self> {
        std::fs::File::open(binary).with_context(|| {
            let binary = binary.display();
            format!("opening {binary}, which machines need; packaging/build-pxe makes it")
        })?;
        let beside =
            BootFolder::beside(binary).filter(|folder| named.is_empty() && folder.is_dir());
        let mut folders = BTreeMap::new();
        for path in beside.chain(named.iter().cloned()) {
            let folder = BootFolder::open(&path).context("--pxe")?;
            folders.insert(folder.architecture, folder);
        }
        if folders.is_empty() {
            warn!(
                "{KERNEL} and {INITRD} were not found, and `installer: glowplug` needs them: build them with packaging/build-pxe, and name their folder with --pxe"
            );
        }
        let inside = folders
            .iter()
            .map(|(&architecture, folder)| (architecture, folder.path.join(BINARY)));
        let inside = inside.filter(|(_, path)| path.exists());
        Ok(Self {
            binaries: inside
                .chain([(Architecture::NATIVE, binary.into())])
                .collect(),
            folders: folders.into_values().collect(),
            are_named: !named.is_empty(),
        })
    }

    /// Fails if the user named folders and none of them is for the architecture `wanted`.
    pub fn check_has(&self, wanted: Architecture, user: &str) -> Result<()> {
        let present: Vec<_> = self
            .folders
            .iter()
            .map(|folder| folder.architecture)
            .collect();
        ensure!(
            !self.are_named || present.contains(&wanted),
            "--pxe is for the architecture {}, and {user} is {wanted}; add the folder that packaging/build-pxe {wanted} makes",
            glowplug_cluster::kube::names::joined(&present)
        );
        Ok(())
    }

    /// Checks that there are files for every machine's architecture. If the cluster file sets none
    /// for a machine, the server uses the architecture that the machine reports.
    pub fn check_for(&self, cluster: &Cluster) -> Result<()> {
        let mut machines = cluster.machines.iter();
        machines.try_for_each(|machine| match &machine.provisioning {
            provisioning if cluster.served.is_some() && provisioning.may_be_any_architecture() => {
                Ok(())
            }
            provisioning => self.check_has(provisioning.os.architecture, &machine.member.name),
        })
    }

    /// Returns each file's path in the cache, its source path and its mode.
    pub fn assets(&self) -> Vec<(String, PathBuf, u32)> {
        let binaries = self.binaries.iter();
        let binaries = binaries.map(|(&architecture, path)| {
            (
                glowplug_asset_path(architecture, BINARY),
                path.clone(),
                0o755,
            )
        });
        let boot_files = self.folders.iter().flat_map(|folder| {
            let cache_path = |name| glowplug_asset_path(folder.architecture, name);
            [KERNEL, INITRD, STORAGE_INITRD]
                .map(|name| (cache_path(name), folder.path.join(name), 0o644))
        });
        (binaries.chain(boot_files.filter(|(_, path, _)| path.exists()))).collect()
    }
}
