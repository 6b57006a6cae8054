//! What a node tells glowplug-server of itself, so that the server can tell whether it is behind.

use std::path::{Path, PathBuf};

use glowplug_base::hash::sha256_of;
use glowplug_cluster::protocol::NodeStatus;

use super::etcd::local::LocalMember;
use super::record;
use super::root::Root;
use super::settings::NodeSettings;
use super::upgrade::programs;
use crate::systemd::units::BINARY_LINK;

/// Flatcar makes it once an update has been written to the other partition.
const REBOOT_MARK: &str = "/run/reboot-required";

/// Where the installed glowplug's file is on the node, unless a package brought it.
pub fn glowplug_path(root: &Root) -> Option<PathBuf> {
    let [top, file] = ["/", BINARY_LINK].map(|path| root.path(path).ok()?.canonicalize().ok());
    let path = Path::new("/").join(file?.strip_prefix(top?).ok()?);
    (!path.starts_with("/usr")).then_some(path)
}

/// That file's digest.
pub fn glowplug(root: &Root) -> Option<String> {
    sha256_of(&root.path(glowplug_path(root)?).ok()?).ok()
}

pub fn boot_id(root: &Root) -> Option<String> {
    let id = root.read("/proc/sys/kernel/random/boot_id")?;
    Some(String::from_utf8_lossy(&id).trim().to_owned())
}

pub fn of(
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
        programs_behind: programs::behind(settings, root),
        holds_etcd: is_controller
            .then(|| LocalMember::open(root).is_ok_and(|own| own.has_been_member())),
        etcd_health: None,
        boot_id: boot_id(root),
        awaits_reboot: root.read(REBOOT_MARK).is_some(),
    }
}
