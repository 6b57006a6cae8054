//! Moves a machine to another release of its operating system, with that system's own updater.

pub mod fedora_coreos;
pub mod flatcar;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use glowplug_base::text;

use super::kernel_arguments::ArgumentChange;
use crate::host::RunningNode;
use crate::root::Root;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Os {
    Flatcar,
    FedoraCoreos,
}

/// What the updater must prepare for the next boot.
pub(crate) struct OsUpdate {
    pub os: Os,
    /// The release to boot next. It may be only a stop on the way to the wanted one.
    pub version: Option<String>,
    /// The updater's files that are already downloaded.
    pub files: Vec<PathBuf>,
    /// The kernel arguments to change, on a system that keeps them with its release.
    pub(super) arguments: ArgumentChange,
}

/// The release that a machine ran before an update.
#[derive(Clone, Deserialize, Serialize)]
pub(crate) struct Fallback {
    os: Os,
    /// Flatcar's partition, or Fedora CoreOS's deployment.
    place: String,
}

fn os_release(root: &Root, key: &str) -> Option<String> {
    let release = (root.read("/etc/os-release")).or_else(|| root.read("/usr/lib/os-release"))?;
    text::assignment(text::decode(&release).ok()?, key).map(str::to_owned)
}

/// Returns the running system's id, such as `flatcar`.
pub(crate) fn running_id(root: &Root) -> Option<String> {
    os_release(root, "ID")
}

pub(crate) fn running_version(root: &Root) -> Option<String> {
    // Fedora CoreOS's VERSION_ID is only Fedora's major version.
    let keys = ["OSTREE_VERSION", "IMAGE_VERSION", "VERSION_ID"];
    keys.into_iter().find_map(|key| os_release(root, key))
}

impl Os {
    /// A folder that `--root` names may hold no system. It then counts as glowplug's default.
    pub(crate) fn running(root: &Root) -> Result<Self> {
        if os_release(root, "VARIANT_ID").as_deref() == Some("coreos") {
            return Ok(Self::FedoraCoreos);
        }
        ensure!(
            !root.is_live() || running_id(root).as_deref() == Some("flatcar"),
            "only Flatcar and Fedora CoreOS can change their release, network or kernel arguments; reinstall this machine"
        );
        Ok(Self::Flatcar)
    }
}

impl OsUpdate {
    pub fn fallback(&self, node: &dyn RunningNode) -> Result<Fallback> {
        let place = match self.os {
            Os::Flatcar => flatcar::running_partition(node)?,
            Os::FedoraCoreos => fedora_coreos::Deployments::read(node)?.booted,
        };
        Ok(Fallback { os: self.os, place })
    }

    /// Has the next boot start the update. The running system does not change.
    pub fn stage(&self, node: &dyn RunningNode, root: &Root) -> Result<()> {
        match (self.os, &self.version) {
            (Os::Flatcar, Some(version)) => flatcar::stage(node, root, version, &self.files),
            (Os::Flatcar, None) => Ok(()),
            (Os::FedoraCoreos, version) => {
                fedora_coreos::stage(node, root, version.as_deref(), &self.arguments)
            }
        }
    }
}

impl Fallback {
    /// Has the next boot start this release again. This is safe to repeat. Returns whether the
    /// running system's /etc is the one that the next boot will have.
    pub fn restore(&self, node: &dyn RunningNode, root: &Root) -> Result<bool> {
        match self.os {
            Os::Flatcar => flatcar::go_back(node, root, &self.place).map(|()| true),
            Os::FedoraCoreos => fedora_coreos::go_back(node, &self.place),
        }
    }
}
