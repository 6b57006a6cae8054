//! The units that only some nodes need. `glowplug node` writes them.

use std::net::IpAddr;

use glowplug_cluster::kube::control_plane::ETCD;
use glowplug_cluster::kube::etcd;

use super::file::File;
use super::settings::controller::Controller;
use crate::systemd::units::{self, Unit};

const CONTROLLER_WANTS: &str = "/etc/systemd/system/multi-user.target.d/glowplug-controller.conf";
const ETCD_SYSUSERS: &str = "/etc/sysusers.d/glowplug-etcd.conf";
const ETCD_FOLDERS: &str = "/etc/systemd/system/etcd-member.service.d/glowplug-folders.conf";
const BALANCER_WANTS: &str = "/etc/systemd/system/multi-user.target.d/glowplug-balance.conf";
const ETCD_VIRTUAL_ADDRESS: &str = "/etc/systemd/system/etcd-member.service.d/glowplug-vip.conf";
const PORTS_WANTS: &str = "/etc/systemd/system/multi-user.target.d/glowplug-ports.conf";
const FOLLOW_WANTS: &str = "/etc/systemd/system/multi-user.target.d/glowplug-follow.conf";

/// Rewrites a unit's text to run `/usr/bin/glowplug` if the running binary is installed in
/// `/usr/bin`.
pub fn with_binary_path(text: &str) -> String {
    let binary = std::env::current_exe()
        .ok()
        .filter(|path| path.starts_with("/usr/bin"))
        .map_or(units::BINARY_LINK, |_| "/usr/bin/glowplug");
    text.replace(units::BINARY_LINK, binary)
}

pub fn file(unit: Unit, is_wanted: bool) -> File {
    let contents = is_wanted.then(|| with_binary_path(unit.contents));
    File::optional(&unit.path(), contents).read_at_start_by(unit.name)
}

/// Returns the units and drop-ins that run etcd, maintain it, and apply the manifests.
pub fn for_controller(controller: &Controller) -> Vec<File> {
    let (count, timer) = (controller.etcd_snapshots, units::ETCD_BACKUP_TIMER);
    let backup = with_binary_path(&units::etcd_backup(count));
    // The etcd unit's sandbox allows writes only to the default data folder, so custom folders need
    // a drop-in.
    let folders = Vec::from_iter(etcd::custom_folders(&controller.plane)).join(" ");
    let folders = (!folders.is_empty()).then(|| {
        format!("[Unit]\nRequiresMountsFor={folders}\n\n[Service]\nReadWritePaths={folders}\n")
    });
    // The drop-ins are written before the etcd unit, so that an interrupted run never leaves the
    // unit without them.
    let mut files = Vec::from(for_joining());
    files.extend(for_etcd_account());
    files.extend([
        File::optional(ETCD_FOLDERS, folders).read_at_start_by(units::ETCD.name),
        file(units::ETCD, true),
        file(units::APPLY, true),
        File::optional(&units::ETCD_BACKUP.path(), (count > 0).then_some(backup))
            .read_at_start_by(timer.name),
        file(timer, count > 0),
        file(units::ETCD_DEFRAGMENT, true).read_at_start_by(units::ETCD_DEFRAGMENT_TIMER.name),
        file(units::ETCD_DEFRAGMENT_TIMER, true),
    ]);
    let mut wanted = vec![
        units::ETCD.name,
        units::APPLY.name,
        units::ETCD_DEFRAGMENT_TIMER.name,
    ];
    wanted.extend((count > 0).then_some(timer.name));
    let wants = format!("[Unit]\nWants={}\n", wanted.join(" "));
    files.push(File::public(CONTROLLER_WANTS, wants));
    files.extend(for_virtual_addresses(&controller.plane.virtual_addresses));
    files
}

/// Returns the unit that holds `api_vip`, and the drop-in that ties it to etcd.
fn for_virtual_addresses(addresses: &[IpAddr]) -> [File; 2] {
    let (unit, is_wanted) = (units::VIRTUAL_ADDRESS, !addresses.is_empty());
    let text = is_wanted.then(|| with_binary_path(&units::virtual_address(addresses)));
    [
        File::optional(&unit.path(), text).read_at_start_by(unit.name),
        File::optional(
            ETCD_VIRTUAL_ADDRESS,
            is_wanted.then_some(units::ETCD_VIRTUAL_ADDRESS),
        ),
    ]
}

pub fn for_balancer(is_wanted: bool) -> [File; 3] {
    [
        file(units::BALANCER, is_wanted),
        file(units::BALANCER_SOCKET, is_wanted),
        wants(BALANCER_WANTS, units::BALANCER_SOCKET, is_wanted),
    ]
}

/// Returns a drop-in at `path` that pulls `unit` in.
pub fn wants(path: &str, unit: Unit, is_wanted: bool) -> File {
    File::optional(
        path,
        is_wanted.then(|| format!("[Unit]\nWants={}\n", unit.name)),
    )
}

/// Returns the files that make sure that etcd's user id and group id have accounts. Only Flatcar
/// ships them. The name is not `etcd`, because other systems have that name with another id.
fn for_etcd_account() -> [File; 2] {
    let id = ETCD.owner;
    let accounts = format!("g glowplug-etcd {id}\nu glowplug-etcd {id}:{id} \"etcd\"\n");
    [
        File::public(ETCD_SYSUSERS, accounts),
        file(units::ETCD_ACCOUNT, true),
    ]
    .map(|file| file.read_at_start_by(units::ETCD.name))
}

pub fn for_joining() -> [File; 2] {
    [
        file(units::ETCD_PROMOTE, true),
        File::public(units::ETCD_JOIN_PATH, with_binary_path(units::ETCD_JOIN)),
    ]
    .map(|file| file.read_at_start_by(units::ETCD.name))
}

pub fn for_rollouts(has_server: bool) -> [File; 2] {
    [
        file(units::FOLLOW, has_server),
        wants(FOLLOW_WANTS, units::FOLLOW, has_server),
    ]
}

/// Only a network that glowplug's installer wrote finds its ports by their MAC addresses.
pub fn for_new_cards(has_own_network: bool) -> [File; 2] {
    [
        file(units::PORTS, has_own_network),
        wants(PORTS_WANTS, units::PORTS, has_own_network),
    ]
}
