//! glowplug's own binary and boot files, for each architecture that there are some for.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tracing::warn;

use glowplug_base::sys::architecture::Architecture;
use glowplug_installer::media::boot_folder::{BINARY, BootFolder, INITRD, KERNEL, STORAGE_INITRD};

use super::cluster_file::Cluster;
use super::machine::own_asset;

#[derive(Clone)]
pub struct GlowplugFiles {
    pub binaries: BTreeMap<Architecture, PathBuf>,
    pub folders: Vec<BootFolder>,
    /// Whether the user named the folders.
    are_named: bool,
}

impl GlowplugFiles {
    /// Of two `named` folders for one architecture, the later counts.
    pub fn find(binary: &Path, named: &[PathBuf]) -> Result<Self> {
        std::fs::File::open(binary).with_context(|| {
            let binary = binary.display();
            format!("opening {binary}, which machines need; packaging/build-pxe makes it")
        })?;
        let beside = BootFolder::beside(binary).filter(|it| named.is_empty() && it.is_dir());
        let mut folders = BTreeMap::new();
        for path in beside.chain(named.iter().cloned()) {
            let folder = BootFolder::open(&path).context("--pxe")?;
            folders.insert(folder.architecture, folder);
        }
        if folders.is_empty() {
            warn!(
                "{KERNEL} and {INITRD} are not placed, and `installer: glowplug` needs them: build them with packaging/build-pxe, and name their folder with --pxe"
            );
        }
        let inside = folders.iter().map(|(&own, it)| (own, it.path.join(BINARY)));
        let inside = inside.filter(|(_, path)| path.exists());
        Ok(Self {
            binaries: inside.chain([(Architecture::OWN, binary.into())]).collect(),
            folders: folders.into_values().collect(),
            are_named: !named.is_empty(),
        })
    }

    /// Fails if folders were named, and none is for `wanted`.
    pub fn check_has(&self, wanted: Architecture, user: &str) -> Result<()> {
        let present: Vec<_> = self.folders.iter().map(|it| it.architecture).collect();
        ensure!(
            !self.are_named || present.contains(&wanted),
            "--pxe is for the architecture {}, and {user} is {wanted}; add the folder that packaging/build-pxe {wanted} makes",
            glowplug_cluster::kube::names::joined(&present)
        );
        Ok(())
    }

    /// The server takes a machine's word for an architecture that the file leaves open.
    pub fn check_for(&self, cluster: &Cluster) -> Result<()> {
        let mut machines = cluster.machines.iter();
        machines.try_for_each(|machine| match &machine.provisioning {
            own if cluster.served.is_some() && own.may_be_any_architecture() => Ok(()),
            own => self.check_has(own.os.architecture, &machine.member.name),
        })
    }

    /// Each one's place in the cache, its source and its mode.
    pub fn assets(&self) -> Vec<(String, PathBuf, u32)> {
        let binaries = self.binaries.iter();
        let binaries = binaries.map(|(&own, path)| (own_asset(own, BINARY), path.clone(), 0o755));
        let boot_files = self.folders.iter().flat_map(|folder| {
            let place = |name| own_asset(folder.architecture, name);
            [KERNEL, INITRD, STORAGE_INITRD].map(|it| (place(it), folder.path.join(it), 0o644))
        });
        (binaries.chain(boot_files.filter(|(_, path, _)| path.exists()))).collect()
    }
}
