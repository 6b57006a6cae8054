//! Makes `/dev/disk/by-id/coreos-boot-disk` work in the installed system's config. Flatcar does not
//! create that link, so the install creates the disk's partitions itself, and rewrites the config
//! to name them by their GUIDs.

use anyhow::{Result, ensure};

use glowplug_ignition::Config;

use crate::disk::gpt::Table;
use crate::disk::names::BOOT_DISK;

/// Returns the rewritten config, or `None` if `user_config` needs no change. `merged` is the same
/// config with every config that it refers to merged in.
pub fn renamed(user_config: &[u8], merged: &Config, table: &Table) -> Result<Option<Vec<u8>>> {
    if !merged.storage.devices_mention(BOOT_DISK) {
        return Ok(None);
    }
    let mut config = glowplug_ignition::parse(user_config)?;
    ensure!(
        !config.refers_to_others(),
        "Flatcar has no {BOOT_DISK}, and it can be replaced only in a config that refers to no others; merge them with `glowplug translate`, or name the disk by its id"
    );
    config.storage.disks.retain(|disk| disk.device != BOOT_DISK);
    // Higher numbers are replaced first, because `-part1` is a prefix of `-part10`.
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

/// Escapes a device path as systemd does, which is how a mount unit names its device's fsck unit.
fn in_unit_name(path: &str) -> String {
    path[1..].replace('-', "\\x2d").replace('/', "-")
}
