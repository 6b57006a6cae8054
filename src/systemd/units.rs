//! The systemd units in `systemd/`, and what the settings change in them.

#[derive(Clone, Copy)]
pub struct Unit {
    pub name: &'static str,
    pub contents: &'static str,
}

macro_rules! unit {
    ($name:literal) => {
        Unit {
            name: $name,
            contents: include_str!(concat!("../../systemd/", $name)),
        }
    };
}

pub const BINARY_LINK: &str = "/opt/bin/glowplug";
pub const KUBELET: Unit = unit!("kubelet.service");
pub const RENEWAL_TIMER: Unit = unit!("glowplug-renew.timer");
/// What every node runs, apart from the kubelet.
pub const NODE: [Unit; 4] = [
    unit!("glowplug-node.service"),
    unit!("glowplug-renew.service"),
    RENEWAL_TIMER,
    unit!("prometheus-tmpfs-dir.service"),
];

pub const UNPACK_CNI: Unit = unit!("glowplug-unpack-cni.service");
pub const UNPACK_ETCD: Unit = unit!("glowplug-unpack-etcd.service");
pub const ETCD: Unit = unit!("etcd-member.service");
pub const APPLY: Unit = unit!("glowplug-apply.service");

pub const CALENDAR_PATH: &str = "/etc/systemd/system/glowplug-renew.timer.d/calendar.conf";

/// The empty setting drops the timer's own calendar.
pub fn calendar_dropin(calendar: &str) -> String {
    format!("[Timer]\nOnCalendar=\nOnCalendar={calendar}\n")
}

impl Unit {
    pub fn can_be_enabled(&self) -> bool {
        self.contents.contains("[Install]")
    }

    pub fn path(&self) -> String {
        format!("/etc/systemd/system/{}", self.name)
    }
}

pub const GROW_ROOT: Unit = unit!("glowplug-grow-root.service");
