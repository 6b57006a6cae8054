//! Tells a blank disk from a used one, and says what a used one holds.

use std::ops::Range;

use anyhow::Result;

use glowplug_base::text;

use super::existing;
use crate::disk::mark::Origin;
use crate::disk::probe;
use crate::disk::target::Target;

const MAX_NAMED_PARTITIONS: usize = 4;

/// How many MiB of a disk with no known signature are searched for data.
#[derive(Clone, Copy)]
pub enum SearchDepth {
    Quick = 16,
    /// Used when this search is the last check before the data would be erased.
    Thorough = 512,
}

/// Describes what the disk holds in a few words, or returns `None` for a blank disk. An empty
/// partition table counts as blank, and so does an unfinished install that began on a blank disk.
pub fn describe(target: &Target, search: SearchDepth) -> Result<Option<String>> {
    match existing::unfinished(target)? {
        Some(Origin::BlankDisk) if target.primary_table()?.is_none() => return Ok(None),
        Some(Origin::UsedDisk) => return Ok(Some("an unfinished reinstall".to_owned())),
        _ => {}
    }
    if let Some(system) = existing::system_on(target)? {
        return Ok(Some(format!("an install of {}", system.name())));
    }
    let whole_disk = probe::identify(target, 0..target.size)?;
    if let Some(content) = whole_disk.as_ref().filter(|content| !content.is_table()) {
        return Ok(Some(content.to_string()));
    }
    let table = target.table()?;
    let mut partitions = probe::mbr_partitions(target)?;
    for partition in table.iter().flat_map(|table| &table.partitions) {
        let size = text::size(partition.range.end - partition.range.start);
        let name = format!("{} {}", partition.number, text::excerpt(&partition.label));
        partitions.push((
            format!("{} ({size})", name.trim_end()),
            partition.range.clone(),
        ));
    }
    if !partitions.is_empty() {
        return list(target, &partitions).map(Some);
    }
    let empty_table = match (&table, &whole_disk) {
        (Some(table), _) => table.copies().to_vec(),
        (None, None) => Vec::new(),
        (None, Some(content)) if content.kind == "MBR" && !probe::has_mbr_partitions(target)? => {
            Vec::from_iter(std::iter::once(0..512))
        }
        (None, Some(_)) => return Ok(Some("a partition table that cannot be read".to_owned())),
    };
    let offset = probe::find_data(target, search as u64, &empty_table)?;
    Ok(offset.map(|offset| format!("data of an unknown kind, at {} MiB", offset >> 20)))
}

fn list(target: &Target, partitions: &[(String, Range<u64>)]) -> Result<String> {
    let mut items = Vec::new();
    for (name, range) in partitions.iter().take(MAX_NAMED_PARTITIONS) {
        items.push(match probe::identify(target, range.clone())? {
            Some(content) => format!("partition {name} with {content}"),
            None => format!("partition {name}"),
        });
    }
    if partitions.len() > items.len() {
        items.push(format!("and {} more", partitions.len() - items.len()));
    }
    Ok(items.join(", "))
}
