//! Ignition's rules for disks, arrays, encrypted volumes and filesystems.

use std::collections::HashSet;

use super::common::{distinct, is_clean_path, require, require_path};
use super::resources::web_url;
use crate::model::{
    Clevis, CustomPin, Disk, Filesystem, Key, Luks, Partition, Raid, Resource, Section, Storage,
    Tang,
};
use crate::problems::At;
use crate::version::Spec;

const LEVELS_WITHOUT_SPARES: [&str; 4] = ["linear", "raid0", "0", "stripe"];
const LEVELS_WITH_SPARES: [&str; 11] = [
    "raid1", "1", "mirror", "raid4", "4", "raid5", "5", "raid6", "6", "raid10", "10",
];
/// Each row holds a filesystem format and the maximum length of its label in bytes.
const FORMATS: [(&str, usize); 6] = [
    ("ext4", 16),
    ("btrfs", 256),
    ("xfs", 12),
    ("vfat", 11),
    ("swap", 15),
    ("none", usize::MAX),
];

pub fn disks_and_arrays(storage: &At<'_, Storage>) {
    distinct(storage, Storage::disks).iter().for_each(disk);
    distinct(storage, Storage::raid).iter().for_each(raid);
}

/// Checks spec 3's encrypted volumes and filesystems.
pub fn volumes(storage: &At<'_, Storage>, spec: Spec) {
    distinct(storage, Storage::luks)
        .iter()
        .for_each(|volume| luks(volume, spec));
    let disks = storage.each(Storage::disks);
    let by_device: std::collections::HashMap<_, _> = disks
        .iter()
        .map(|disk| (disk.value.device.as_str(), disk))
        .collect();
    for entry in distinct(storage, Storage::filesystems) {
        filesystem(&entry, spec);
        if let Some(disk) = by_device.get(entry.value.device.as_str()) {
            entry.warn_if(
                disk.has(Disk::partitions),
                Filesystem::device,
                "the filesystem would overwrite this disk's partitions",
            );
            entry.warn_if(
                disk.wipe_table && !entry.wipe_filesystem,
                Filesystem::device,
                "wiping the disk's table may damage this filesystem, which is not wiped",
            );
        }
    }
}

fn disk(disk: &At<'_, Disk>) {
    require_path(disk, Disk::device);
    let mut labels = HashSet::new();
    let mut ranges = Vec::new();
    let partitions = distinct(disk, Disk::partitions);
    let deletes_any = partitions
        .iter()
        .any(|partition| partition.should_exist == Some(false));
    for partition in partitions {
        let label = partition.value.label.as_deref();
        if label.is_none() && partition.number == 0 {
            partition.error("a partition needs a number or a label");
        }
        partition.error_if(
            deletes_any && label.is_some() && partition.number == 0,
            Partition::number,
            "this is required on a disk where a partition should not exist",
        );
        partition.error_if(
            label.is_some_and(|label| label.len() > 36 || label.contains(':')),
            Partition::label,
            "a label may have at most 36 bytes, and no colon",
        );
        partition.error_if(
            label.is_some_and(|label| !labels.insert(label)),
            Partition::label,
            "another partition of this disk has this label",
        );
        partition_settings(&partition);
        if let (Some(start @ 1..), Some(size)) = (partition.start_mib, partition.size_mib) {
            ranges.push((start, start.saturating_add(size.max(1)), partition));
        }
    }
    ranges.sort_by_key(|(start, ..)| *start);
    for pair in ranges.windows(2) {
        pair[1].2.error_if(
            pair[1].0 < pair[0].1,
            Partition::start_mib,
            "this partition overlaps another",
        );
    }
}

fn partition_settings(partition: &At<'_, Partition>) {
    const OUT_OF_RANGE: &str = "this is out of range";
    let is_out_of_range = |amount: i64| !(0..1 << 40).contains(&amount);
    partition.error_if(
        is_out_of_range(partition.number),
        Partition::number,
        OUT_OF_RANGE,
    );
    for key in [Partition::start_mib, Partition::size_mib] {
        partition.error_if(
            (key.get)(partition).is_some_and(is_out_of_range),
            key,
            OUT_OF_RANGE,
        );
    }
    for key in [Partition::guid, Partition::type_guid] {
        let guid = (key.get)(partition);
        partition.error_if(
            !guid.is_empty() && (guid.len() != 36 || guid.parse::<uuid::Uuid>().is_err()),
            key,
            "expected a GUID of 8-4-4-4-12 hex digits",
        );
    }
    let is_described = partition.label.is_some()
        || partition.start_mib.is_some()
        || partition.size_mib.is_some()
        || !partition.guid.is_empty()
        || !partition.type_guid.is_empty();
    partition.error_if(
        partition.should_exist == Some(false) && is_described,
        Partition::should_exist,
        "a partition that should not exist may set only its number",
    );
}

fn raid(array: &At<'_, Raid>) {
    require(array, Raid::name);
    require(array, Raid::devices);
    let level = array.value.level.as_str();
    let takes_no_spares = LEVELS_WITHOUT_SPARES.contains(&level);
    array.error_if(
        !takes_no_spares && !LEVELS_WITH_SPARES.contains(&level),
        Raid::level,
        "expected linear, raid0, raid1, raid4, raid5, raid6 or raid10",
    );
    array.error_if(
        takes_no_spares && array.spares != 0,
        Raid::spares,
        "this level takes no spares",
    );
    let minimum = match level.trim_start_matches("raid") {
        "6" => 4,
        "4" | "5" | "10" => 2,
        _ => 1,
    };
    let active = (array.each(Raid::devices).len() as i64).saturating_sub(array.spares);
    // This is only a warning, because a config that is merged over this one may add more devices.
    array.warn_if(
        array.has(Raid::devices) && active < minimum,
        Raid::devices,
        format_args!(
            "mdadm fails at this level with fewer than {minimum} devices besides the spares"
        ),
    );
    for device in distinct(array, Raid::devices)
        .iter()
        .filter(|device| !is_clean_path(device))
    {
        device.error("an absolute path is required");
    }
}

fn luks(volume: &At<'_, Luks>, spec: Spec) {
    require(volume, Luks::name);
    require_path(volume, Luks::device);
    volume.error_if(
        volume.name.contains('/'),
        Luks::name,
        "a volume's name cannot contain a slash",
    );
    volume.error_if(
        volume.label.len() > 47,
        Luks::label,
        "a LUKS label has at most 47 bytes",
    );
    distinct(volume, Luks::open_options);
    let clevis = volume.get(Luks::clevis);
    let has_key = volume.key_file.has(Resource::source);
    volume.error_if(
        volume.cex.enabled && (has_pins(&clevis) || !clevis.custom.pin.is_empty() || has_key),
        Luks::cex,
        "cex cannot be combined with clevis or a key file",
    );
    pins(&clevis, spec);
}

fn has_pins(clevis: &At<'_, Clevis>) -> bool {
    !clevis.each(Clevis::tang).is_empty() || clevis.tpm2 || clevis.threshold != 0
}

pub fn tang_servers<S: Section>(at: &At<'_, S>, list: Key<S, Vec<Tang>>) {
    for tang in distinct(at, list) {
        tang.check(Tang::url, web_url(tang.value.url.as_str()));
        require(&tang, Tang::thumbprint);
        let is_json =
            serde_json::from_str::<serde::de::IgnoredAny>(tang.value.advertisement.as_str())
                .is_ok();
        tang.error_if(
            tang.has(Tang::advertisement) && !is_json,
            Tang::advertisement,
            "expected JSON",
        );
    }
}

fn pins(clevis: &At<'_, Clevis>, spec: Spec) {
    tang_servers(clevis, Clevis::tang);
    let custom = clevis.get(Clevis::custom);
    let is_custom = !custom.pin.is_empty() || !custom.config.is_empty() || custom.needs_network;
    // In spec 3.2, even an empty `custom` section conflicts with the other pins.
    let excludes_pins =
        is_custom || (spec == Spec::V3(2) && clevis.if_present(Clevis::custom).is_some());
    clevis.error_if(
        excludes_pins && has_pins(clevis),
        Clevis::custom,
        "custom cannot be combined with the other clevis settings",
    );
    if is_custom {
        require(&custom, CustomPin::pin);
        require(&custom, CustomPin::config);
        custom.error_if(
            spec < Spec::V3(6)
                && !matches!(custom.value.pin.as_str(), "" | "tpm2" | "tang" | "sss"),
            CustomPin::pin,
            "before spec 3.6, a pin must be tpm2, tang or sss",
        );
    }
}

pub fn needs_format(entry: &At<'_, Filesystem>) -> bool {
    let texts = [&entry.path, &entry.label, &entry.uuid];
    entry.wipe_filesystem
        || texts.iter().any(|text| !text.is_empty())
        || !entry.options.is_empty()
        || !entry.mount_options.is_empty()
}

pub fn filesystem(entry: &At<'_, Filesystem>, spec: Spec) {
    require_path(entry, Filesystem::device);
    if entry.has(Filesystem::path) {
        require_path(entry, Filesystem::path);
    }
    let format = entry.value.format.as_str();
    match FORMATS
        .iter()
        .find(|(name, _)| *name == format && (format != "none" || spec >= Spec::V3(3)))
    {
        Some((_, max_bytes)) => entry.error_if(
            entry.label.len() > *max_bytes,
            Filesystem::label,
            format_args!("a label on {format} has at most {max_bytes} bytes"),
        ),
        None if format.is_empty() => {
            entry.error_if(needs_format(entry), Filesystem::format, "this is required")
        }
        None => entry
            .get(Filesystem::format)
            .error("expected ext4, btrfs, xfs, vfat, swap, or none (from spec 3.3 on)"),
    }
}
