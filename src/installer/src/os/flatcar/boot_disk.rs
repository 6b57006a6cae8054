//! Gives `/dev/disk/by-id/coreos-boot-disk` its meaning in the installed system's config. Flatcar
//! makes no such link, so the install makes that disk's partitions itself, and the config names
//! them by their GUIDs.

use anyhow::{Result, ensure};

use glowplug_ignition::Config;

use crate::disk::gpt::Table;
use crate::disk::names::BOOT_DISK;

/// The config to place, if it must differ from the one given. `whole` has all that it refers to
/// merged in.
pub fn renamed(given: &[u8], whole: &Config, table: &Table) -> Result<Option<Vec<u8>>> {
    if !whole.storage.devices_mention(BOOT_DISK) {
        return Ok(None);
    }
    let mut config = glowplug_ignition::parse(given)?;
    ensure!(
        !config.refers_to_others(),
        "Flatcar has no {BOOT_DISK}, and it can be replaced only in a config that refers to no others; merge them with `glowplug translate`, or name the disk by its id"
    );
    config.storage.disks.retain(|disk| disk.device != BOOT_DISK);
    // Higher numbers come first, since 1 starts 10.
    let mut partitions: Vec<_> = table.partitions.iter().collect();
    partitions.sort_by_key(|partition| std::cmp::Reverse(partition.number));
    let mut replacements = Vec::new();
    for partition in partitions {
        let (old, new) = (
            format!("{BOOT_DISK}-part{}", partition.number),
            format!("/dev/disk/by-partuuid/{}", partition.guid),
        );
        let in_units = (in_unit_name(&old), in_unit_name(&new));
        replacements.extend([(old, new), in_units]);
    }
    config.replace_texts(&replacements);
    Ok(Some(config.to_string().into_bytes()))
}

/// As a mount unit names the check of its device.
fn in_unit_name(path: &str) -> String {
    path[1..].replace('-', "\\x2d").replace('/', "-")
}
