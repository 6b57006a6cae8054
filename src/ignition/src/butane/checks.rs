//! The checks that Butane makes in addition to Ignition's.

use std::collections::HashSet;

use crate::model::{
    Config, Disk, Filesystem, Ignition, Key, Luks, Node, Partition, Section, Storage, Tree,
};
use crate::problems::At;

/// The label and number of each partition in the Fedora CoreOS image.
const FCOS_PARTITIONS: [(&str, i64); 5] = [
    ("BIOS-BOOT", 1),
    ("PowerPC-PReP-boot", 1),
    ("EFI-SYSTEM", 2),
    ("boot", 3),
    ("root", 4),
];
const FCOS_BOOT_DISK: &str = "/dev/disk/by-id/coreos-boot-disk";

pub fn run(top: &At<'_, Config>, variant: &str, minor: u8) {
    let storage = top.get(Config::storage);
    let ignition = top.get(Config::ignition);
    ignition.warn_if(
        ignition.has(Ignition::version),
        Ignition::version,
        "unknown key; the Butane version determines the Ignition version",
    );
    for list in [Storage::files, Storage::directories] {
        warn_of_decimal_modes(&storage.each(list), Node::mode);
    }
    for key in [Tree::file_mode, Tree::dir_mode] {
        warn_of_decimal_modes(&storage.each(Storage::trees), key);
    }
    if variant == "flatcar" {
        storage.each(Storage::luks).iter().for_each(|volume| {
            volume.error_if(
                volume.has(Luks::clevis),
                Luks::clevis,
                "the flatcar variant does not support clevis",
            )
        });
    } else {
        check_fcos(&storage, &top.boot_device.mirror.devices, minor);
    }
}

fn warn_of_decimal_modes<S: Section>(nodes: &[At<'_, S>], key: Key<S, Option<i64>>) {
    for node in nodes {
        let mode = non_negative(*(key.get)(node));
        let as_octal = i64::from_str_radix(&mode.to_string(), 8).is_ok_and(is_typical_mode);
        node.warn_if(
            !is_typical_mode(mode) && as_octal,
            key,
            format_args!("{mode} is read as decimal; write 0{mode} for the usual octal mode"),
        );
    }
}

/// Treats a missing or negative value as zero. Ignition's rules already report a negative one.
fn non_negative(value: Option<i64>) -> i64 {
    value.unwrap_or(0).max(0)
}

/// Returns whether a file mode looks intended. The owner can read, the group has no more rights
/// than the owner, and others have no more than the group. Write access comes only with read
/// access, and a setuid, setgid or sticky bit comes only with the owner's execute bit.
fn is_typical_mode(mode: i64) -> bool {
    let [user, group, other] = [6, 3, 0].map(|shift| mode >> shift & 7);
    let is_plausible = |class: i64| class & 4 != 0 || class <= 1;
    mode <= 0o7777
        && user & 4 != 0
        && group & !user == 0
        && other & !group == 0
        && is_plausible(group)
        && is_plausible(other)
        && (mode < 0o1000 || user & 1 == 1)
}

fn check_fcos(storage: &At<'_, Storage>, mirrored: &[String], minor: u8) {
    let mirrored: HashSet<_> = mirrored.iter().collect();
    for disk in storage.each(Storage::disks) {
        let is_wiped = disk.wipe_table || mirrored.contains(&disk.device);
        check_fcos_disk(&disk, is_wiped, minor);
    }
    for filesystem in storage
        .each(Storage::filesystems)
        .iter()
        .filter(|filesystem| {
            minor >= 5 && filesystem.with_mount_unit && filesystem.has(Filesystem::path)
        })
    {
        let path = std::path::Path::new(filesystem.value.path.as_str());
        filesystem.error_if(
            !path.starts_with("/etc") && !path.starts_with("/var"),
            Filesystem::path,
            "Fedora CoreOS mounts only under /etc and /var",
        );
    }
}

fn check_fcos_disk(disk: &At<'_, Disk>, is_wiped: bool, minor: u8) {
    let partitions = disk.each(Disk::partitions);
    let unplaced = partitions
        .iter()
        .filter(|partition| {
            partition.label.as_deref() != Some("root") && non_negative(partition.start_mib) == 0
        })
        .count();
    for partition in &partitions {
        let label = partition.label.as_deref().unwrap_or_default();
        let (number, size) = (partition.number.max(0), non_negative(partition.size_mib));
        if minor >= 2 {
            partition.warn_if(
                label == "root" && (1..8192).contains(&size),
                Partition::size_mib,
                "the root partition should have 8192 MiB at least",
            );
            partition.warn_if(
                label == "root" && size == 0 && unplaced > 0,
                Partition::label,
                "the root partition cannot grow, as the next partition has no start",
            );
            let is_misnumbered = FCOS_PARTITIONS
                .iter()
                .any(|&(image_label, image_number)| image_label == label && image_number != number);
            partition.warn_if(
                !is_wiped && is_misnumbered,
                Partition::label,
                "the image already uses this label for a partition with a different number",
            );
        }
        let is_by_label = minor >= 5 && !is_wiped && number == 0 && disk.device != FCOS_BOOT_DISK;
        partition.warn_if(
            is_by_label,
            Partition::label,
            "a partition is never reused by its label; give it a number",
        );
    }
}
