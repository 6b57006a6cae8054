//! Finds a keep that matches nothing, and what it was probably meant to match.

use anyhow::{Result, bail, ensure};
use tracing::warn;

use glowplug_base::text;

use super::old_disk::{OldDisk, is_kept};
use super::options::Install;
use crate::disk::acts::Act;
use crate::disk::gpt::Partition;
use crate::disk::probe::{self, Found};

/// The first keep that matches no partition of these disks, as its flag. A number counts only where
/// `OldDisk::of_install` has kept by it.
pub fn unmatched_keep(install: &Install, disks: &[OldDisk]) -> Option<String> {
    let kept = || disks.iter().flat_map(|disk| &disk.kept);
    let label = install.kept_labels.iter().find(|&pattern| {
        !kept().any(|partition| is_kept(std::slice::from_ref(pattern), partition))
    });
    if let Some(pattern) = label {
        return Some(format!("--keep-partition {}", text::excerpt(pattern)));
    }
    let mut numbers = install.kept_numbers.iter();
    let range = numbers.find(|range| !kept().any(|partition| range.contains(&partition.number)))?;
    Some(match (*range.start(), *range.end()) {
        (first, u32::MAX) => format!("--keep-number {first}-"),
        (first, last) if first == last => format!("--keep-number {first}"),
        (first, last) => format!("--keep-number {first}-{last}"),
    })
}

/// Names the mistake in a pattern that matches nothing, but comes close to what would be erased. The
/// guard judges the other patterns that match nothing.
pub fn check(patterns: &[String], old: &OldDisk) -> Result<()> {
    let target = &old.target;
    ensure!(
        patterns.is_empty() || old.table.is_some() || !old.has_table(),
        "--keep-partition: the disk has a partition table, but no sound GPT to find labels in; mend it with gdisk"
    );
    for pattern in unmatched(patterns, old) {
        let shown = text::excerpt(pattern);
        ensure!(
            !pattern.trim().is_empty() || old.contents.is_empty(),
            "--keep-partition is empty, and the disk would be erased; give a label, or leave the flag out"
        );
        check_partitions(pattern, patterns, old, true, |_| true)?;
        if let Some(found) =
            probe::identify(target, 0..target.size)?.filter(|found| names_content(pattern, found))
        {
            bail!(
                "--keep-partition {shown}: {found} fills the whole disk, and would be erased; use another disk"
            );
        }
        let stray = if old.table.is_none() {
            target.stray_table()?
        } else {
            None
        };
        ensure!(
            !stray
                .iter()
                .flat_map(|table| &table.partitions)
                .any(|it| is_kept(patterns, it)),
            "--keep-partition {shown}: only a backup table in mid-disk lists it; mend the disk with \
             gdisk, or leave the flag out"
        );
        warn!("--keep-partition {shown} matches no partition");
    }
    Ok(())
}

/// The same on a disk of which `acts` erase only some. There a number is no name for a partition.
pub fn check_other_disk(
    patterns: &[String],
    install: &OldDisk,
    other: &OldDisk,
    acts: &[Act],
) -> Result<()> {
    let is_lost = |partition: &Partition| {
        let footprint = other.target.footprint.part(&partition.range);
        acts.iter()
            .any(|act| act.harm.destroys() && act.reaches(&footprint))
    };
    let here: Vec<_> = unmatched(patterns, other).collect();
    let mut nowhere = unmatched(patterns, install).filter(|pattern| here.contains(pattern));
    nowhere.try_for_each(|pattern| check_partitions(pattern, patterns, other, false, is_lost))
}

fn unmatched<'a>(patterns: &'a [String], old: &'a OldDisk) -> impl Iterator<Item = &'a String> {
    let matches = |pattern, kept| is_kept(std::slice::from_ref(pattern), kept);
    patterns
        .iter()
        .filter(move |pattern| !old.kept.iter().any(|kept| matches(*pattern, kept)))
}

fn check_partitions(
    pattern: &str,
    all: &[String],
    old: &OldDisk,
    by_number: bool,
    is_lost: impl Fn(&Partition) -> bool,
) -> Result<()> {
    let partitions = old.table.iter().flat_map(|table| &table.partitions);
    for partition in partitions.filter(|partition| !is_kept(all, partition) && is_lost(partition)) {
        let holds = probe::identify(&old.target, partition.range.clone())?;
        if let Some(slip) = near_miss(pattern, partition, holds, by_number) {
            bail!(
                "--keep-partition {} matches no label, and partition {partition} of {} would be erased; {slip}",
                text::excerpt(pattern),
                old.target.path.display()
            );
        }
    }
    Ok(())
}

/// Whether a name such as sda is followed by a partition's number as the kernel writes it.
fn is_disk_name(stem: &str) -> bool {
    let lettered = ["sd", "vd", "xvd"]
        .iter()
        .filter_map(|kind| stem.strip_prefix(kind))
        .any(|rest| rest.len() == 1);
    lettered
        || (stem.ends_with('p')
            && ["nvme", "mmcblk", "loop"]
                .iter()
                .any(|kind| stem.starts_with(kind)))
}

fn near_miss(
    pattern: &str,
    partition: &Partition,
    holds: Option<Found>,
    by_number: bool,
) -> Option<String> {
    let label = &partition.label;
    let is_number = |name: &str| {
        let stem = name.trim_end_matches(|last: char| last.is_ascii_digit());
        by_number
            && name[stem.len()..].parse() == Ok(partition.number)
            && (is_disk_name(stem)
                || ["", "p", "#"].contains(&stem)
                || stem.ends_with("part")
                || pattern.starts_with("/dev/"))
    };
    let slip = if is_like(pattern, label) {
        "its label differs only in case, spaces or punctuation"
    } else if pattern
        .split([',', ' ', ';', '|'])
        .any(|part| is_like(part, label))
    {
        "give the flag once for each label"
    } else if names(pattern).any(|name| is_like(name, label)) {
        "give its label alone"
    } else if holds.is_some_and(|found| names_content(pattern, &found)) {
        "that is its filesystem's label or UUID; give its name in the partition table"
    } else if names(pattern)
        .any(|name| is_number(name) || is_like(name, &partition.guid.to_string()))
    {
        "give its label, not its number or GUID"
    } else {
        return None;
    };
    Some(if label.is_empty() {
        format!("{slip} (it has none yet; sgdisk -c gives it one)")
    } else {
        slip.to_owned()
    })
}

/// The last word of each item, as in PARTLABEL=data or /dev/disk/by-label/data.
fn names(pattern: &str) -> impl Iterator<Item = &str> {
    let items = pattern.split([',', ' ', ';', '|']).chain([pattern]);
    items.filter_map(|item| {
        item.trim_matches(['"', '\'', '/', '-', '\r', '\n'])
            .rsplit(['/', '=', ':'])
            .next()
    })
}

fn names_content(pattern: &str, found: &Found) -> bool {
    names(pattern).any(|name| is_like(name, &found.label) || is_like(name, &found.uuid))
}

fn is_like(pattern: &str, name: &str) -> bool {
    let plain = |text: &str, also: &str| {
        let text = text.replace("\\x20", "").to_lowercase();
        text.chars()
            .filter(|&letter| letter.is_alphanumeric() || also.contains(letter))
            .collect::<String>()
    };
    let globs = |pattern: &str, name: &str| !name.is_empty() && text::glob_matches(pattern, name);
    globs(&pattern.trim().to_lowercase(), &name.to_lowercase())
        || globs(&plain(pattern, "*?"), &plain(name, ""))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_other_name_for_a_partition_is_a_near_miss() {
        let guid = uuid::uuid!("7130c94a-213a-4e5a-8e26-6cce9662f132");
        let partition = Partition {
            number: 10,
            label: "my-data".into(),
            kind: guid,
            guid,
            attributes: 0,
            range: 0..1,
        };
        let holds = Found {
            kind: "ext4",
            label: "store".into(),
            uuid: "12ab34cd".into(),
        };
        let is_near = |pattern| near_miss(pattern, &partition, Some(holds.clone()), true).is_some();
        for pattern in [
            "MY-DATA",
            "my_data\r",
            "\"my-data\"",
            "[my-data]",
            "logs,my-*",
            "PARTLABEL=\"my-data\"",
            "/dev/disk/by-partlabel/my-data",
            "/var/lib/my-data/",
            "LABEL=store",
            "UUID=12AB-34CD",
            "10",
            "/dev/nvme0n1p10",
            "sda10",
            "10-",
            "my-data|logs",
            "PARTUUID=7130C94A-213A-4E5A-8E26-6CCE9662F132",
        ] {
            assert!(is_near(pattern), "{pattern}");
        }
        assert!(
            !["logs", "data10", "hdfs10", "sdcard10", "1", "other-*"]
                .into_iter()
                .any(is_near)
        );
    }
}
