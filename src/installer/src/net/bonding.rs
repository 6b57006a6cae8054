//! Makes a bond, through the driver's files in sysfs.

use std::fs;

use anyhow::{Context, Result};

use super::bond::Bond;
use super::ports::Port;

const ALL: &str = "/sys/class/net/bonding_masters";

/// The driver makes one of its own as it loads.
pub fn remove_default() {
    let _ = fs::write(ALL, "-bond0");
}

/// It takes the address of the first member.
pub fn make(bond: &Bond, members: &[Port], primary: Option<&Port>) -> Result<()> {
    let name = &bond.name;
    fs::write(ALL, format!("+{name}"))
        .context("a port has that name, or the initramfs lacks the module bonding")?;
    let set = |key: &str, value: &str| {
        fs::write(format!("/sys/class/net/{name}/bonding/{key}"), value)
            .with_context(|| format!("the kernel refuses {key}={value}"))
    };
    for (key, value) in &bond.options {
        match *key {
            "arp_ip_target" => (value.split(';')).try_for_each(|it| set(key, &format!("+{it}")))?,
            _ => set(key, value)?,
        }
    }
    for member in members {
        set("slaves", &format!("+{}", member.name))?;
    }
    primary.map_or(Ok(()), |port| set("primary", &port.name))
}
