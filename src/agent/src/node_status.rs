//! The status that a node reports to glowplug-server, from which the server detects drift.

use std::path::{Path, PathBuf};

use glowplug_base::hash::sha256_of;
use glowplug_cluster::protocol::NodeStatus;

use super::deliveries::Deliveries;
use super::etcd::local::LocalMember;
use super::record;
use super::root::Root;
use super::settings::NodeSettings;
use super::upgrade::programs;
use crate::systemd::units::BINARY_LINK;

/// Flatcar creates this file once an OS update has been written to the other partition.
pub const REBOOT_MARK: &str = "/run/reboot-required";

/// The path of the installed glowplug on the node. Returns `None` if a package installed it.
pub fn glowplug_path(root: &Root) -> Option<PathBuf> {
    let [top, file] = ["/", BINARY_LINK].map(|path| root.path(path).ok()?.canonicalize().ok());
    let path = Path::new("/").join(file?.strip_prefix(top?).ok()?);
    (!path.starts_with("/usr")).then_some(path)
}

/// The digest of the file at `glowplug_path`.
pub fn glowplug_digest(root: &Root) -> Option<String> {
    sha256_of(&root.path(glowplug_path(root)?).ok()?).ok()
}

pub fn boot_id(root: &Root) -> Option<String> {
    let id = root.read("/proc/sys/kernel/random/boot_id")?;
    Some(String::from_utf8_lossy(&id).trim().to_owned())
}

pub fn collect(
    settings: &NodeSettings,
    name: &str,
    glowplug: Option<String>,
    root: &Root,
) -> NodeStatus {
    let is_controller = settings.controller.is_some();
    let recorded = record::read(root).ok().flatten();
    NodeStatus {
        settings: settings.digests.clone(),
        facts: recorded.or_else(|| Some(settings.facts(name, is_controller))),
        glowplug,
        programs_behind: programs::outdated(settings, root),
        holds_etcd: is_controller
            .then(|| LocalMember::open(root).is_ok_and(|etcd| etcd.has_been_member())),
        etcd_health: None,
        boot_id: boot_id(root),
        secrets: Deliveries::read(root).unwrap_or_default().secret_versions,
        awaits_reboot: root.read(REBOOT_MARK).is_some(),
    }
}
