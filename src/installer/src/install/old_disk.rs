//! Reads what a disk holds before the install, and plans how to clear it.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, ensure};

use glowplug_base::text;

use super::options::Install;
use crate::disk::gpt::{Partition, Table};
use crate::disk::operations::{Cause, Extent, Impact, Operation};
use crate::disk::target::Target;
use crate::disk::{probe, ranges, wipe};

pub struct OldDisk {
    pub target: Arc<Target>,
    /// The kinds of data on the disk as a whole.
    pub contents: Vec<&'static str>,
    pub table: Option<Table>,
    pub kept: Vec<Partition>,
    /// The description and byte range of each partition that is not kept.
    pub others: Vec<(String, Range<u64>)>,
    /// Whether to erase only the contents of `others` and leave the partition table.
    pub keeps_table: bool,
}

/// A plan to remove a disk's partition table and signatures, sparing the data that must stay.
pub struct Clearing {
    pub target: Arc<Target>,
    /// The table of the partitions that stay, if there are any.
    table: Option<Table>,
    headers: Vec<Range<u64>>,
    /// The byte ranges in which old signatures may remain.
    ranges: Vec<Range<u64>>,
    spared: Vec<Range<u64>>,
    /// Whether the mark of an unfinished install stays, as it does on the install disk.
    keeps_mark: bool,
    pub operations: Vec<Operation>,
}

pub fn is_kept(patterns: &[String], partition: &Partition) -> bool {
    patterns
        .iter()
        .any(|pattern| *pattern == partition.label || text::glob_matches(pattern, &partition.label))
}

impl OldDisk {
    /// Reads the disk. `patterns` match the labels of the partitions to keep.
    pub fn read(target: &Arc<Target>, patterns: &[String]) -> Result<Self> {
        let (mut contents, table) = (probe::contents(target, 0..target.size)?, target.table()?);
        if table.is_some() && !contents.contains(&"GPT") {
            contents.push("GPT");
        }
        let partitions = table.iter().flat_map(|table| table.partitions.clone());
        let (kept, others): (Vec<_>, Vec<_>) =
            partitions.partition(|partition| is_kept(patterns, partition));
        let others = others
            .into_iter()
            .map(|partition| (partition.to_string(), partition.range));
        let others = others.chain(probe::mbr_partitions(target)?).collect();
        Ok(Self {
            target: target.clone(),
            contents,
            table,
            kept,
            others,
            keeps_table: false,
        })
    }

    /// Reads a disk that holds or receives an install. On such a disk, partitions can be kept by
    /// number as well as by label.
    pub fn of_install(target: &Arc<Target>, install: &Install) -> Result<Self> {
        let mut old = Self::read(target, &install.kept_labels)?;
        ensure!(
            install.kept_numbers.is_empty() || old.table.is_some() || !old.has_table(),
            "--keep-number: the disk has a partition table, but no valid GPT; repair it with gdisk"
        );
        for partition in old.table.iter().flat_map(|table| &table.partitions) {
            let is_named = install
                .kept_numbers
                .iter()
                .any(|numbers| numbers.contains(&partition.number));
            if is_named && !old.kept.contains(partition) {
                old.others.retain(|(_, range)| *range != partition.range);
                old.kept.push(partition.clone());
            }
        }
        Ok(old)
    }

    /// Plans to remove the signatures in `others`, and nothing else.
    pub fn clearing_of_others(&self, cause: Cause) -> Clearing {
        let target = &self.target;
        let erase = |(what, range): &(String, Range<u64>)| {
            Operation::new(
                Impact::Erase,
                cause,
                what,
                vec![Extent::new(target, range.clone())],
            )
        };
        Clearing {
            target: target.clone(),
            table: None,
            headers: Vec::new(),
            ranges: self.others.iter().map(|(_, range)| range.clone()).collect(),
            spared: Vec::new(),
            keeps_mark: false,
            operations: self.others.iter().map(erase).collect(),
        }
    }

    /// Whether the disk has a partition table, valid or not.
    pub fn has_table(&self) -> bool {
        self.contents
            .iter()
            .any(|kind| matches!(*kind, "GPT" | "MBR"))
    }

    /// Returns an operation that erases the whole disk, and one for each partition. `spared` is
    /// left out of them all.
    fn losses(&self, cause: Cause, spared: &[Range<u64>]) -> Result<Vec<Operation>> {
        let target = &self.target;
        let erase = |what, range: &Range<u64>| {
            Operation::new(
                Impact::Erase,
                cause,
                what,
                Extent::all(target, ranges::without(vec![range.clone()], spared)),
            )
        };

        let holds = if self.contents.is_empty() {
            "nothing known".to_owned()
        } else {
            self.contents.join(", ")
        };
        let whole = 0..target.size;
        let mut operations = vec![match cause {
            Cause::OtherInstall => erase(
                format!("the other install on {}", target.describe()),
                &whole,
            ),
            _ => erase(
                format!("{}, which holds {holds}", target.describe()),
                &whole,
            ),
        }];
        for (name, range) in &self.others {
            let holds = probe::identify(target, range.clone())?
                .map(|content| format!(", which holds {content}"));
            operations.push(erase(
                format!("its partition {name}{}", holds.unwrap_or_default()),
                range,
            ));
        }
        operations.retain(|operation| !operation.extents.is_empty());
        Ok(operations)
    }

    /// Plans the clearing. The partitions in `table` and the ranges in `unlisted` are spared.
    /// `new_ranges` are cleared of signatures too, because a new partition can start where one did
    /// in a table that was erased long ago.
    pub fn clearing(
        &self,
        cause: Cause,
        table: Option<Table>,
        unlisted: &[Range<u64>],
        new_ranges: &[Range<u64>],
    ) -> Result<Clearing> {
        let target = &self.target;
        let table = table.filter(|table| !table.partitions.is_empty());
        let listed = table
            .iter()
            .flat_map(|table| &table.partitions)
            .map(|partition| partition.range.clone());
        let mut spared: Vec<_> = listed.chain(unlisted.iter().cloned()).collect();
        let operations = self.losses(cause, &spared)?;

        spared.extend(table.iter().flat_map(Table::copies));
        let is_install_disk = cause == Cause::Clearing;
        spared.extend(is_install_disk.then(|| target.mark_range()));
        let headers = ranges::without(target.table_sectors()?, &spared);
        let ranges = self
            .others
            .iter()
            .map(|(_, range)| range)
            .chain(new_ranges)
            .chain([&(0..target.size)])
            .cloned()
            .collect();
        Ok(Clearing {
            target: target.clone(),
            table,
            headers,
            ranges,
            spared,
            keeps_mark: is_install_disk,
            operations,
        })
    }
}

impl Clearing {
    pub fn leaves_a_table(&self) -> bool {
        self.table.is_some()
    }

    pub fn run(&self) -> Result<()> {
        let target = &self.target;
        match &self.table {
            Some(table) if self.keeps_mark => target.write_interim_table(table)?,
            Some(table) => target.write_table(table)?,
            None => {}
        }
        target.remove_headers(&self.headers)?;
        self.ranges
            .iter()
            .try_for_each(|range| wipe::signatures(target, range, &self.spared))?;
        target.sync()
    }
}
