//! The ledger, which lists the files that earlier renders wrote to an output folder.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use glowplug_base::sys::files;
use glowplug_base::text;
use glowplug_cluster::kube::upgrade::NodeFacts;
use glowplug_ignition::validate::is_clean_path;
use glowplug_installer::os;

use super::cluster_file::Cluster;
use super::matchbox::{GROUPS, install_profile_kind};

pub const LEDGER_NAME: &str = ".glowplug-rendered.json";
pub const MAX_FILE_BYTES: u64 = 256 << 20;

/// The files that `render` owns. It never replaces or removes any other file.
#[derive(Default, Deserialize, Serialize)]
pub struct Ledger {
    format: u32,
    /// The cluster's name. Version 0.1 did not record it.
    cluster: Option<String>,
    /// The cluster's versions. Version 0.1 did not record them.
    pub versions: Option<NodeFacts>,
    /// Whether the folder has ever had an encryption key. Secrets may be encrypted with that key,
    /// so a new one is never generated.
    #[serde(default)]
    pub has_encryption_key: bool,
    files: BTreeSet<String>,
}

impl Ledger {
    pub fn read(folder: &Path) -> Result<Self> {
        const ADVICE: &str = "restore it, or render into a new folder";
        let path = folder.join(LEDGER_NAME);
        let ledger = files::read_if_present(&path, MAX_FILE_BYTES)?
            .map(|bytes| serde_json::from_slice::<Self>(&bytes));
        let ledger = ledger
            .transpose()
            .with_context(|| format!("{} is damaged; {ADVICE}", path.display()))?
            .unwrap_or_default();
        let is_ours = |path: &String| {
            is_clean_path(&format!("/{path}"))
                && (path.starts_with("matchbox/") || path.starts_with("assets/"))
        };
        ensure!(
            ledger.files.iter().all(is_ours),
            "{} lists a file that render never makes; {ADVICE}",
            path.display()
        );
        Ok(ledger)
    }

    /// Returns the name of the cluster that owns the folder. An older ledger has no name, so it is
    /// derived from a machine's groups, which are `install-NAME` and `CLUSTER-NAME`.
    fn owner(&self) -> Option<&str> {
        let groups = || {
            self.files
                .iter()
                .filter_map(|path| path.strip_prefix(GROUPS)?.strip_prefix('/'))
        };
        self.cluster.as_deref().or_else(|| {
            let machine = groups()
                .filter_map(|group| group.strip_prefix("install-"))
                .min_by_key(|name| name.len())?;
            let owners =
                groups().filter_map(|group| group.strip_suffix(machine)?.strip_suffix('-'));
            owners
                .filter(|&owner| owner != "install")
                .filter(|owner| {
                    self.files
                        .iter()
                        .any(|path| is_install_profile(path, owner, machine))
                })
                .min_by_key(|owner| owner.len())
        })
    }

    pub fn write(
        cluster: &Cluster,
        folder: &Path,
        files: BTreeSet<String>,
        has_encryption_key: bool,
    ) -> Result<()> {
        let ledger = Self {
            format: 1,
            cluster: Some(cluster.name.clone()),
            versions: Some(cluster.facts()),
            has_encryption_key,
            files,
        };
        files::refresh(
            &folder.join(LEDGER_NAME),
            &serde_json::to_vec_pretty(&ledger)?,
            0o644,
        )
    }

    pub fn is_empty(&self) -> bool {
        self.files.is_empty()
    }

    pub fn files_of(self, cluster: &Cluster, folder: &Path) -> Result<BTreeSet<String>> {
        if let Some(owner) = self.owner().filter(|&owner| owner != cluster.name) {
            bail!(
                "{} holds the files and secrets of the cluster {}; give {} a folder of its own, and copy secrets/ there only if it is that cluster renamed",
                folder.display(),
                text::excerpt(owner),
                cluster.name
            );
        }
        Ok(self.files)
    }
}

fn is_install_profile(path: &str, cluster: &str, machine_file: &str) -> bool {
    let kind = path
        .strip_prefix("matchbox/profiles/")
        .and_then(|name| name.strip_prefix(cluster)?.strip_suffix(machine_file));
    let kind = kind.and_then(|kind| kind.strip_prefix('-')?.strip_suffix('-'));
    os::provisioners().any(|provisioner| kind == Some(install_profile_kind(provisioner)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cluster_of_an_older_ledger_is_derived_from_its_files() {
        for (cluster, machines) in [
            ("mercury", ["w1", "c1"]),
            ("a-b", ["b-w", "w"]),
            ("install-x", ["w", "x1"]),
        ] {
            let files = machines.iter().flat_map(|name| {
                [
                    format!("groups/install-{name}"),
                    format!("groups/{cluster}-{name}"),
                    format!("profiles/{cluster}-install-{name}"),
                ]
            });
            let ledger = Ledger {
                files: files.map(|path| format!("matchbox/{path}.json")).collect(),
                ..Ledger::default()
            };
            assert_eq!(ledger.owner(), Some(cluster));
        }
        assert_eq!(Ledger::default().owner(), None);
    }
}
