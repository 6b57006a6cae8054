//! Creates a bond through the bonding driver's files in sysfs.

use std::fs;

use anyhow::{Context, Result};

use super::bond::Bond;
use super::ports::Port;

const BONDING_MASTERS: &str = "/sys/class/net/bonding_masters";

/// Removes bond0, which the driver creates when it is loaded.
pub fn remove_default() {
    let _ = fs::write(BONDING_MASTERS, "-bond0");
}

/// Creates the bond, which takes the MAC address of its first member.
pub fn make(bond: &Bond, members: &[Port], primary: Option<&Port>) -> Result<()> {
    let name = &bond.name;
    fs::write(BONDING_MASTERS, format!("+{name}"))
        .context("a port already has that name, or the initramfs lacks the module bonding")?;
    let set = |key: &str, value: &str| {
        fs::write(format!("/sys/class/net/{name}/bonding/{key}"), value)
            .with_context(|| format!("the kernel refuses {key}={value}"))
    };
    for (key, value) in &bond.options {
        match *key {
            "arp_ip_target" => {
                (value.split(';')).try_for_each(|address| set(key, &format!("+{address}")))?
            }
            _ => set(key, value)?,
        }
    }
    for member in members {
        set("slaves", &format!("+{}", member.name))?;
    }
    primary.map_or(Ok(()), |port| set("primary", &port.name))
}
