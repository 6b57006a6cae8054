//! The unit files from the repository's `systemd/` folder, and the changes that settings make to
//! them.

use std::net::IpAddr;

use glowplug_ignition::model::{self, Section};

use glowplug_base::hash::sha256_digits;

#[derive(Clone, Copy)]
pub struct Unit {
    pub name: &'static str,
    pub contents: &'static str,
}

impl From<&Unit> for model::Unit {
    fn from(unit: &Unit) -> Self {
        Self::named(unit.name)
            .with(Self::contents, unit.contents)
            .with(Self::enabled, unit.can_be_enabled().then_some(true))
    }
}

macro_rules! unit {
    ($name:literal) => {
        Unit {
            name: $name,
            contents: include_str!(concat!("../../../../systemd/", $name)),
        }
    };
}

/// The digest and name of every version of a unit file that an install has ever written. Never
/// remove a line, because a machine may have been installed by any release.
const RELEASED_DIGESTS: &str = include_str!("released_units.txt");

pub const FOLDER: &str = "/etc/systemd/system";
pub const BINARY_LINK: &str = "/opt/bin/glowplug";
pub const CONTAINERD: &str = "containerd.service";

pub const KUBELET: Unit = unit!("kubelet.service");
pub const RENEWAL: Unit = unit!("glowplug-renew.service");
pub const RENEWAL_TIMER: Unit = unit!("glowplug-renew.timer");
/// The units that every node runs, apart from the kubelet.
pub const NODE: [Unit; 4] = [
    unit!("glowplug-node.service"),
    RENEWAL,
    RENEWAL_TIMER,
    unit!("prometheus-tmpfs-dir.service"),
];

pub const FETCH: Unit = unit!("glowplug-fetch.service");
pub const UNPACK_CNI: Unit = unit!("glowplug-unpack-cni.service");
pub const UNPACK_ETCD: Unit = unit!("glowplug-unpack-etcd.service");
pub const ETCD: Unit = unit!("etcd-member.service");
pub const APPLY: Unit = unit!("glowplug-apply.service");

pub const FOLLOW: Unit = unit!("glowplug-follow.service");
pub const CONFIRM: Unit = unit!("glowplug-confirm.service");
pub const PORTS: Unit = unit!("glowplug-ports.service");
pub const BALANCER: Unit = unit!("glowplug-balance.service");
pub const BALANCER_SOCKET: Unit = unit!("glowplug-balance.socket");
pub const VIRTUAL_ADDRESS: Unit = unit!("glowplug-vip.service");
pub const ETCD_ACCOUNT: Unit = unit!("glowplug-etcd-account.service");
pub const ETCD_PROMOTE: Unit = unit!("glowplug-etcd-promote.service");
pub const ETCD_DEFRAGMENT: Unit = unit!("glowplug-etcd-defragment.service");
pub const ETCD_DEFRAGMENT_TIMER: Unit = unit!("glowplug-etcd-defragment.timer");
pub const ETCD_BACKUP: Unit = unit!("glowplug-etcd-backup.service");
pub const ETCD_BACKUP_TIMER: Unit = unit!("glowplug-etcd-backup.timer");

/// Returns the etcd backup unit's text, set to keep `count` snapshots.
pub fn etcd_backup(count: u8) -> String {
    ETCD_BACKUP
        .contents
        .replace("--keep 8", &format!("--keep {count}"))
}

/// Returns the text of the unit that holds these virtual addresses.
pub fn virtual_address(addresses: &[IpAddr]) -> String {
    let addresses = Vec::from_iter(addresses.iter().map(IpAddr::to_string)).join(" ");
    (VIRTUAL_ADDRESS.contents).replace("glowplug vip", &format!("glowplug vip {addresses}"))
}

/// The drop-in that starts that unit with etcd. etcd logs a warning for each request to its JSON
/// gateway, and the unit sends several a second.
pub const ETCD_VIRTUAL_ADDRESS: &str = "[Unit]
Wants=glowplug-vip.service

[Service]
LogFilterPatterns=~ignoring common name in gRPC-gateway proxy request
";

pub const ETCD_JOIN_PATH: &str = "/etc/systemd/system/etcd-member.service.d/glowplug-join.conf";
/// The drop-in that joins etcd to an existing cluster. systemd reads `EnvironmentFile` again for
/// each command, so etcd sees the variables that `glowplug etcd join` wrote.
pub const ETCD_JOIN: &str = "[Unit]
Wants=glowplug-etcd-promote.service

[Service]
ExecStartPre=+/opt/bin/glowplug etcd join
EnvironmentFile=-/run/glowplug/etcd.env
";

pub const CALENDAR_PATH: &str = "/etc/systemd/system/glowplug-renew.timer.d/calendar.conf";

/// Returns the drop-in that sets the renewal timer's schedule. The empty `OnCalendar=` clears the
/// default schedule.
pub fn calendar_dropin(calendar: &str) -> String {
    format!("[Timer]\nOnCalendar=\nOnCalendar={calendar}\n")
}

/// Splits the name of an instance, such as `getty@tty1.service`, into its template and `tty1`.
pub fn template_of(name: &str) -> Option<(String, &str)> {
    let (prefix, rest) = name.split_once('@')?;
    let (instance, kind) = rest.rsplit_once('.')?;
    Some((format!("{prefix}@.{kind}"), instance))
}

impl Unit {
    pub fn can_be_enabled(&self) -> bool {
        self.contents.contains("[Install]")
    }

    pub fn path(&self) -> String {
        format!("{FOLDER}/{}", self.name)
    }

    /// Whether any release of glowplug wrote exactly this text for the unit.
    pub fn was_released_as(&self, text: &[u8]) -> bool {
        let line = self.digest_line(text);
        RELEASED_DIGESTS.lines().any(|released| released == line)
    }

    fn digest_line(&self, text: &[u8]) -> String {
        format!("{}  {}", sha256_digits(text), self.name)
    }
}

pub const SELINUX: Unit = unit!("glowplug-selinux.service");
pub const GROW_ROOT: Unit = unit!("glowplug-grow-root.service");

/// Returns the units that an install may write. `glowplug node` writes the other units.
pub fn written_at_install() -> impl Iterator<Item = Unit> {
    let others = [KUBELET, FETCH, UNPACK_CNI, UNPACK_ETCD, SELINUX, GROW_ROOT];
    NODE.into_iter().chain(others)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_unit_that_an_install_writes_is_listed_as_released() {
        for unit in written_at_install() {
            let text = unit.contents.as_bytes();
            assert!(
                unit.was_released_as(text),
                "add this line to src/agent/src/systemd/released_units.txt:\n{}",
                unit.digest_line(text)
            );
        }
    }
}
