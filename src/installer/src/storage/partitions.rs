//! Implements Ignition's rules for matching, creating, resizing and deleting partitions, without
//! touching a disk.

use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use uuid::Uuid;

use glowplug_base::text;
use glowplug_ignition::model::Partition as Entry;

use crate::disk::gpt::{self, Partition, Table};

pub const MIB: u64 = 1 << 20;
const LINUX_DATA: Uuid = uuid::uuid!("0fc63daf-8483-4772-8e79-3d69d8477de4");

/// Converts MiB to bytes. `section::of` has already rejected negative values.
pub fn bytes(mib: i64) -> u64 {
    mib.unsigned_abs() * MIB
}

/// Returns the partitions of `table` after `entries` have been applied.
pub fn apply(table: &Table, entries: &[Entry]) -> Result<Vec<Partition>> {
    let existing = |number: u32| {
        table
            .partitions
            .iter()
            .find(|partition| partition.number == number)
    };
    let is_listed = |number: u32| entries.iter().any(|entry| entry.table_number() == number);
    let mut result: Vec<_> = table
        .partitions
        .iter()
        .filter(|partition| !is_listed(partition.number))
        .cloned()
        .collect();
    // Positions are computed as if every listed partition were deleted and then recreated, in
    // order.
    let mut taken: Vec<_> = result
        .iter()
        .map(|partition| partition.range.clone())
        .collect();
    let (numbered, unnumbered): (Vec<_>, Vec<_>) =
        entries.iter().partition(|entry| entry.number != 0);
    for entry in numbered.into_iter().chain(unnumbered) {
        let old = existing(entry.table_number());
        let mut decide = || {
            if entry.should_exist == Some(false) {
                ensure!(
                    old.is_none() || entry.wipe_partition_entry,
                    "it exists; set wipe_partition_entry to delete it"
                );
                return Ok(None);
            }
            let range = place(
                entry,
                old.filter(|_| !entry.wipe_partition_entry),
                &free_blocks(table.usable(), &taken),
            )?;
            taken.push(range.clone());
            let is_free = |number: &u32| {
                !is_listed(*number) && result.iter().all(|partition| partition.number != *number)
            };
            let number = if entry.number == 0 {
                (1..).find(is_free).unwrap_or(0)
            } else {
                entry.table_number()
            };
            ensure!(
                number <= table.slots(),
                "the table has room for only {} partitions",
                table.slots()
            );
            match old {
                Some(old) => reconcile(entry, old, range).map(Some),
                None => Ok(Some(new_partition(entry, number, range))),
            }
        };
        let partition = decide().with_context(|| entry.name())?;
        result.extend(partition);
    }
    if let Some((first, second)) = gpt::overlapping(&result) {
        bail!("partitions {first} and {second} would overlap");
    }
    result.sort_by_key(|partition| partition.number);
    Ok(result)
}

pub fn free_blocks(usable: Range<u64>, taken: &[Range<u64>]) -> Vec<Range<u64>> {
    let mut taken = taken.to_vec();
    taken.sort_by_key(|range| range.start);
    let starts = [usable.start]
        .into_iter()
        .chain(taken.iter().map(|range| range.end));
    let ends = taken.iter().map(|range| range.start).chain([usable.end]);
    starts
        .zip(ends)
        .map(|(start, end)| start..end)
        .filter(|block| !block.is_empty())
        .collect()
}

/// Computes an entry's byte range. A start of zero means the start of the largest free block, and a
/// size of zero extends to the end of the block.
fn place(entry: &Entry, old: Option<&Partition>, free: &[Range<u64>]) -> Result<Range<u64>> {
    let largest = free
        .iter()
        .rev()
        .max_by_key(|block| block.end - block.start)
        .context("there is no free space on the disk")?;
    let start = match (entry.start_mib, old) {
        (None, Some(old)) => old.range.start,
        (None | Some(0), _) => largest.start.next_multiple_of(MIB),
        (Some(start), _) => bytes(start),
    };
    let block = free.iter().find(|block| block.contains(&start));
    let block = block.with_context(|| {
        format!(
            "its start, at {} MiB, overlaps another partition or lies outside the disk; the \
             largest free block starts at {} MiB",
            start / MIB,
            largest.start.div_ceil(MIB)
        )
    })?;
    let end = match (entry.size_mib, old) {
        (None, Some(old)) => start + (old.range.end - old.range.start),
        (None | Some(0), _) => block.end,
        (Some(size), _) => start + bytes(size),
    };
    ensure!(
        end <= block.end,
        "it does not fit: it needs {}, and {} is free there",
        text::size(end - start),
        text::size(block.end - start)
    );
    Ok(start..end)
}

fn reconcile(entry: &Entry, old: &Partition, range: Range<u64>) -> Result<Partition> {
    let differs = |wanted: &str, existing: Uuid| {
        wanted
            .parse::<Uuid>()
            .is_ok_and(|wanted| wanted != existing)
    };
    let mismatches = [
        (
            "start",
            entry.start_mib.is_some() && range.start != old.range.start,
        ),
        (
            "size",
            entry.size_mib.is_some() && range.end - range.start != old.range.end - old.range.start,
        ),
        (
            "label",
            entry
                .label
                .as_ref()
                .is_some_and(|label| *label != old.label),
        ),
        ("GUID", differs(&entry.guid, old.guid)),
        ("type", differs(&entry.type_guid, old.kind)),
    ];
    match mismatches
        .iter()
        .filter(|(_, differs)| *differs)
        .map(|(what, _)| *what)
        .collect::<Vec<_>>()[..]
    {
        [] => Ok(old.clone()),
        _ if entry.wipe_partition_entry => Ok(new_partition(entry, old.number, range)),
        ["size"] if entry.resize => Ok(Partition {
            range,
            ..old.clone()
        }),
        ["size"] => bail!(
            "it exists, as {old}, and its size does not match; set resize or wipe_partition_entry"
        ),
        ref others => bail!(
            "it exists, as {old}, and its {} does not match; set wipe_partition_entry to replace it",
            others.join(" and ")
        ),
    }
}

fn new_partition(entry: &Entry, number: u32, range: Range<u64>) -> Partition {
    Partition {
        number,
        label: entry.label.clone().unwrap_or_default(),
        kind: entry.type_guid.parse().unwrap_or(LINUX_DATA),
        guid: entry.guid.parse().unwrap_or_else(|_| Uuid::new_v4()),
        attributes: 0,
        range,
    }
}
