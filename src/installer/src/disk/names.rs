//! Finds the device behind a name such as /dev/disk/by-id/..., with or without udev.

use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::inventory::{Device, Machine};
use super::tag::{self, Tag};
use super::target::{Access, Target};
use super::{md, probe};

/// The name that a config uses for the disk that the system is installed on.
pub const BOOT_DISK: &str = "/dev/disk/by-id/coreos-boot-disk";

/// A disk or image file, and optionally one of its partitions. The partition need not exist yet.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DiskLocation {
    pub disk: PathBuf,
    pub partition: Option<u32>,
}

/// Returns `Some(None)` if `name` is the boot disk, `Some(Some(number))` if it is one of the boot
/// disk's partitions, and `None` otherwise.
pub fn on_boot_disk(name: &str) -> Option<Option<u32>> {
    match name.strip_prefix(BOOT_DISK)? {
        "" => Some(None),
        rest => rest.strip_prefix("-part")?.parse().ok().map(Some),
    }
}

/// Whether firmware could see the disk, which rules out image files and loop devices.
pub fn is_hardware(machine: &Machine, path: &Path) -> bool {
    let device = path
        .metadata()
        .ok()
        .and_then(|metadata| machine.device(metadata.rdev()));
    device.is_some_and(|device| device.backing_file().is_none())
}

/// Opens the whole disk that `name` refers to.
pub fn open(machine: &Machine, name: &Path, access: Access) -> Result<Target> {
    let open = |DiskLocation { disk, partition }: DiskLocation| {
        ensure!(
            partition.is_none(),
            "it is a partition, and an image needs a whole disk, such as {}",
            disk.display()
        );
        Target::open(machine, &disk, access)
    };
    locate(machine, name)
        .and_then(open)
        .with_context(|| format!("the target {}", name.display()))
}

pub fn locate(machine: &Machine, name: &Path) -> Result<DiskLocation> {
    let text = name.to_string_lossy();
    if let Some((tag, value)) = tag::parse(&text) {
        return require_unique(tagged(machine, tag, &value, &|_| true), &text);
    }
    if let Some(location) = existing(machine, name) {
        return Ok(location);
    }
    let stem = text.trim_end_matches(|letter: char| letter.is_ascii_digit());
    let partition = text[stem.len()..]
        .parse()
        .ok()
        .filter(|_| text.starts_with("/dev/"));
    // The kernel puts a "p" before the partition number only if the disk's name ends in a digit.
    let ends_in_digit = |name: &&str| name.ends_with(|last: char| last.is_ascii_digit());
    let disk_name = stem
        .strip_suffix("-part")
        .or(stem.strip_suffix('p').filter(ends_in_digit))
        .unwrap_or(stem);
    let disk = existing(machine, Path::new(disk_name)).filter(|location| {
        partition.is_some() && location.partition.is_none() && !location.disk.is_dir()
    });
    let disk = disk.context(
        "it cannot be found (`glowplug disks` lists disks; \
         `truncate -s 10G FILE` makes an image file)",
    )?;
    Ok(DiskLocation { partition, ..disk })
}

fn existing(machine: &Machine, name: &Path) -> Option<DiskLocation> {
    let device = match name.metadata() {
        Ok(metadata) if metadata.file_type().is_block_device() => machine.device(metadata.rdev()),
        Ok(_) => None,
        Err(_) => {
            let mut matching: Vec<_> = machine
                .disks()
                .into_iter()
                .filter(|disk| has_name(disk, &name.to_string_lossy()))
                .collect();
            // All paths of a multipath device have the same IDs, so the name refers to the
            // multipath map.
            let map = matching
                .first()
                .and_then(|path| path.holders().into_iter().find(Device::is_multipath));
            matching.truncate(1);
            return Some(DiskLocation {
                disk: map.or(matching.pop())?.path(),
                partition: None,
            });
        }
    };
    Some(
        match device
            .as_ref()
            .and_then(|device| device.parent().zip(device.partition_number()))
        {
            Some((disk, number)) => DiskLocation {
                disk: disk.path(),
                partition: Some(number),
            },
            None => DiskLocation {
                disk: name.to_owned(),
                partition: None,
            },
        },
    )
}

fn has_name(disk: &Device, name: &str) -> bool {
    disk.links().iter().any(|link| link == name)
        || name
            .strip_prefix("/dev/md/")
            .is_some_and(|wanted| array_name(disk).as_deref() == Some(wanted))
}

/// Reads an array's name, which is stored only in its members' superblocks, after the name of the
/// host that created it.
fn array_name(array: &Device) -> Option<String> {
    let member = Target::open_read_only(&array.members().first()?.path()).ok()?;
    Some(md::member(&member, &(0..member.size)).ok()??.array_name)
}

/// Finds every disk and partition that has the tag, among the disks that `is_candidate` accepts.
pub fn tagged(
    machine: &Machine,
    tag: Tag,
    value: &str,
    is_candidate: &dyn Fn(&Device) -> bool,
) -> Vec<DiskLocation> {
    let mut locations = Vec::new();
    for disk in machine
        .disks()
        .iter()
        .filter(|disk| disk.is_readable_disk() && is_candidate(disk))
    {
        let Ok(target) = Target::open_read_only(&disk.path()) else {
            continue;
        };
        let content_has_tag = |range| {
            probe::identify(&target, range)
                .ok()
                .flatten()
                .is_some_and(|content| content.has_tag(tag, value))
        };
        let partitions = target
            .table()
            .ok()
            .flatten()
            .map(|table| table.partitions)
            .unwrap_or_default();
        let matching = partitions
            .iter()
            .filter(|partition| {
                partition.has_tag(tag, value) || content_has_tag(partition.range.clone())
            })
            .map(|partition| Some(partition.number));
        locations.extend(
            matching
                .chain(content_has_tag(0..target.size).then_some(None))
                .map(|partition| DiskLocation {
                    disk: disk.path(),
                    partition,
                }),
        );
    }
    locations
}

pub fn require_unique(mut locations: Vec<DiskLocation>, name: &str) -> Result<DiskLocation> {
    if locations.len() > 1 {
        let disks: Vec<_> = locations
            .iter()
            .map(|location| location.disk.display().to_string())
            .collect();
        bail!(
            "{name} is ambiguous: it is on {}; name the disk by its id or path instead",
            disks.join(" and ")
        );
    }
    locations
        .pop()
        .with_context(|| format!("{name} cannot be found on any disk"))
}
