//! Finds a `--keep-partition` or `--keep-number` that matches nothing, and the partition that the
//! user probably meant.

use anyhow::{Result, bail, ensure};
use tracing::warn;

use glowplug_base::text;

use super::old_disk::{OldDisk, is_kept};
use super::options::Install;
use crate::disk::gpt::Partition;
use crate::disk::operations::Operation;
use crate::disk::probe::{self, Content};

/// Returns the first keep option that matches no partition on these disks, written as a flag. A
/// number matches only on the disks that were read with `OldDisk::of_install`.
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

/// Fails, naming the mistake, if a pattern matches nothing but nearly matches something that would
/// be erased. `guards` deals with the other patterns that match nothing.
pub fn check(patterns: &[String], old: &OldDisk) -> Result<()> {
    let target = &old.target;
    ensure!(
        patterns.is_empty() || old.table.is_some() || !old.has_table(),
        "--keep-partition: the disk has a partition table, but no valid GPT to find labels in; repair it with gdisk"
    );
    for pattern in unmatched(patterns, old) {
        let shown = text::excerpt(pattern);
        ensure!(
            !pattern.trim().is_empty() || old.contents.is_empty(),
            "--keep-partition is empty, and the disk would be erased; give a label, or leave the flag out"
        );
        check_partitions(pattern, patterns, old, true, |_| true)?;
        if let Some(content) = probe::identify(target, 0..target.size)?
            .filter(|content| names_content(pattern, content))
        {
            bail!(
                "--keep-partition {shown}: {content} fills the whole disk, and would be erased; use another disk"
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
                .any(|partition| is_kept(patterns, partition)),
            "--keep-partition {shown}: only a backup table in mid-disk lists it; repair the disk with \
             gdisk, or leave the flag out"
        );
        warn!("--keep-partition {shown} matches no partition");
    }
    Ok(())
}

/// Looks for near misses as `check` does, on a disk that `operations` erase only in part. A
/// partition number is not a near miss on such a disk.
pub fn check_other_disk(
    patterns: &[String],
    install: &OldDisk,
    other: &OldDisk,
    operations: &[Operation],
) -> Result<()> {
    let is_lost = |partition: &Partition| {
        let footprint = other.target.footprint.part(&partition.range);
        operations
            .iter()
            .any(|operation| operation.impact.destroys_data() && operation.overlaps(&footprint))
    };
    let unmatched_here: Vec<_> = unmatched(patterns, other).collect();
    let mut unmatched_on_both =
        unmatched(patterns, install).filter(|pattern| unmatched_here.contains(pattern));
    unmatched_on_both
        .try_for_each(|pattern| check_partitions(pattern, patterns, other, false, is_lost))
}

fn unmatched<'a>(patterns: &'a [String], old: &'a OldDisk) -> impl Iterator<Item = &'a String> {
    let matches = |pattern, kept| is_kept(std::slice::from_ref(pattern), kept);
    patterns
        .iter()
        .filter(move |pattern| !old.kept.iter().any(|kept| matches(*pattern, kept)))
}

fn check_partitions(
    pattern: &str,
    all_patterns: &[String],
    old: &OldDisk,
    by_number: bool,
    is_lost: impl Fn(&Partition) -> bool,
) -> Result<()> {
    let partitions = old.table.iter().flat_map(|table| &table.partitions);
    for partition in
        partitions.filter(|partition| !is_kept(all_patterns, partition) && is_lost(partition))
    {
        let holds = probe::identify(&old.target, partition.range.clone())?;
        if let Some(advice) = near_miss(pattern, partition, holds, by_number) {
            bail!(
                "--keep-partition {} matches no label, and partition {partition} of {} would be erased; {advice}",
                text::excerpt(pattern),
                old.target.path.display()
            );
        }
    }
    Ok(())
}

/// Whether `stem` is what the kernel writes before a partition's number, such as `sda` or
/// `nvme0n1p`.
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
    holds: Option<Content>,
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
    let advice = if is_like(pattern, label) {
        "its label differs only in case, spaces or punctuation"
    } else if pattern
        .split([',', ' ', ';', '|'])
        .any(|part| is_like(part, label))
    {
        "give the flag once for each label"
    } else if names(pattern).any(|name| is_like(name, label)) {
        "give its label alone"
    } else if holds.is_some_and(|content| names_content(pattern, &content)) {
        "that is its filesystem's label or UUID; give its name in the partition table"
    } else if names(pattern)
        .any(|name| is_number(name) || is_like(name, &partition.guid.to_string()))
    {
        "give its label, not its number or GUID"
    } else {
        return None;
    };
    Some(if label.is_empty() {
        format!("{advice} (it has none yet; sgdisk -c gives it one)")
    } else {
        advice.to_owned()
    })
}

/// Returns the last word of each item in a pattern, such as `data` for `PARTLABEL=data` or
/// `/dev/disk/by-label/data`.
fn names(pattern: &str) -> impl Iterator<Item = &str> {
    let items = pattern.split([',', ' ', ';', '|']).chain([pattern]);
    items.filter_map(|item| {
        item.trim_matches(['"', '\'', '/', '-', '\r', '\n'])
            .rsplit(['/', '=', ':'])
            .next()
    })
}

fn names_content(pattern: &str, content: &Content) -> bool {
    names(pattern).any(|name| is_like(name, &content.label) || is_like(name, &content.uuid))
}

fn is_like(pattern: &str, name: &str) -> bool {
    let normalised = |text: &str, also_kept: &str| {
        let text = text.replace("\\x20", "").to_lowercase();
        text.chars()
            .filter(|&letter| letter.is_alphanumeric() || also_kept.contains(letter))
            .collect::<String>()
    };
    let globs = |pattern: &str, name: &str| !name.is_empty() && text::glob_matches(pattern, name);
    globs(&pattern.trim().to_lowercase(), &name.to_lowercase())
        || globs(&normalised(pattern, "*?"), &normalised(name, ""))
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
        let holds = Content {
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
