//! The units that only some nodes have, and that `glowplug node` writes for them.

use glowplug_cluster::kube::etcd;

use super::file::File;
use super::settings::controller::Controller;
use crate::systemd::units::{self, Unit};

const CONTROLLER_WANTS: &str = "/etc/systemd/system/multi-user.target.d/glowplug-controller.conf";
const ETCD_FOLDERS: &str = "/etc/systemd/system/etcd-member.service.d/glowplug-folders.conf";
const FOLLOW_WANTS: &str = "/etc/systemd/system/multi-user.target.d/glowplug-follow.conf";

/// The units follow the binary wherever it was installed.
fn for_this_binary(text: &str) -> String {
    let binary = std::env::current_exe()
        .ok()
        .filter(|path| path.starts_with("/usr/bin"))
        .map_or(units::BINARY_LINK, |_| "/usr/bin/glowplug");
    text.replace(units::BINARY_LINK, binary)
}

fn file(unit: Unit, is_wanted: bool) -> File {
    let contents = is_wanted.then(|| for_this_binary(unit.contents));
    File::optional(&unit.path(), contents).read_at_start_by(unit.name)
}

/// What runs etcd, backs it up, and applies the manifests.
pub fn of_controller(controller: &Controller) -> Vec<File> {
    let (count, timer) = (controller.etcd_snapshots, units::ETCD_BACKUP_TIMER);
    let backup = for_this_binary(&units::etcd_backup(count));
    // The unit's sandbox lets it write only to the usual folder.
    let folders = Vec::from_iter(etcd::own_folders(&controller.plane)).join(" ");
    let folders = (!folders.is_empty()).then(|| {
        format!("[Unit]\nRequiresMountsFor={folders}\n\n[Service]\nReadWritePaths={folders}\n")
    });
    // These come before etcd's own unit, so that an interrupted run never leaves it without them.
    let mut files = Vec::from(for_joining());
    files.extend([
        File::optional(ETCD_FOLDERS, folders).read_at_start_by(units::ETCD.name),
        file(units::ETCD, true),
        file(units::APPLY, true),
        File::optional(&units::ETCD_BACKUP.path(), (count > 0).then_some(backup))
            .read_at_start_by(timer.name),
        file(timer, count > 0),
    ]);
    let mut wanted = vec![units::ETCD.name, units::APPLY.name];
    wanted.extend((count > 0).then_some(timer.name));
    let wants = format!("[Unit]\nWants={}\n", wanted.join(" "));
    files.push(File::public(CONTROLLER_WANTS, wants));
    files
}

pub fn for_joining() -> [File; 2] {
    [
        file(units::ETCD_PROMOTE, true),
        File::public(units::ETCD_JOIN_PATH, for_this_binary(units::ETCD_JOIN)),
    ]
    .map(|file| file.read_at_start_by(units::ETCD.name))
}

pub fn for_rollouts(has_server: bool) -> [File; 2] {
    let wants = has_server.then(|| format!("[Unit]\nWants={}\n", units::FOLLOW.name));
    [
        file(units::FOLLOW, has_server),
        File::optional(FOLLOW_WANTS, wants),
    ]
}
