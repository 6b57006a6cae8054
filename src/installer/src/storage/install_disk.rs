//! Computes the install disk's final partition table: the image's partitions, then the kept
//! partitions, then the snippets' partitions.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use glowplug_ignition::model::{Disk, Partition as Entry};

use super::partitions::{self, MIB, free_blocks};
use crate::disk::gpt::{Partition, Table};
use crate::disk::operations::{Cause, Extent, Impact, Operation};
use crate::disk::target::Target;

pub struct InstallDisk {
    /// The label of the root partition.
    root: &'static str,
    pub table: Table,
    /// The partitions as they are in the image.
    pub image_partitions: Vec<Partition>,
    /// The kept partitions, with their new numbers.
    pub kept: Vec<Partition>,
    /// The partitions that a snippet recreates over data that it reuses.
    pub recreated: Vec<Partition>,
    /// The operations that the snippets' partitioning performs on the kept partitions.
    pub operations: Vec<Operation>,
}

impl InstallDisk {
    /// `snippets` holds the `storage.disks` entries that refer to this disk.
    pub fn new(
        image: &Table,
        root: &'static str,
        target: &Arc<Target>,
        kept: &[Partition],
        snippets: &[&Disk],
    ) -> Result<Self> {
        let (table, shipped) = (image.for_disk(target.size), image.partitions.clone());
        let mut disk = Self {
            root,
            table,
            image_partitions: shipped,
            kept: Vec::new(),
            recreated: Vec::new(),
            operations: Vec::new(),
        };
        disk.add_kept(image, kept, snippets)?;
        for snippet in snippets {
            disk.apply(snippet)?;
        }
        let wipes_table = snippets.iter().any(|snippet| snippet.wipe_table);
        let cause = Cause::Snippet(if wipes_table {
            "wipe_table"
        } else {
            "change to partitions"
        });
        for old in disk
            .kept
            .iter()
            .filter(|old| wipes_table || !disk.table.partitions.contains(old))
        {
            let extent = Extent::new(target, old.range.clone());
            disk.operations.push(Operation::new(
                Impact::Erase,
                cause,
                format!("its partition {old}"),
                vec![extent],
            ));
        }
        Ok(disk)
    }

    fn add_kept(&mut self, image: &Table, kept: &[Partition], snippets: &[&Disk]) -> Result<()> {
        let entries: Vec<_> = snippets
            .iter()
            .flat_map(|snippet| &snippet.partitions)
            .collect();
        for partition in kept {
            let label = &partition.label;
            ensure!(
                image.labelled(label).is_none(),
                "the partition {label} cannot be kept: the image has a partition with the same label"
            );
            // A kept partition gets the first free number among these: the number that a snippet
            // gives it, its current number, and the numbers after the image's partitions.
            let is_free = |number: &u32| {
                self.table
                    .partitions
                    .iter()
                    .all(|other| other.number != *number)
            };
            let is_unclaimed = |number: &u32| {
                is_free(number)
                    && entries.iter().all(|entry| entry.table_number() != *number)
                    && kept.iter().all(|other| other.number != *number)
            };
            let in_snippet = entries
                .iter()
                .find(|entry| entry.number != 0 && entry.label.as_ref() == Some(label))
                .map(|entry| entry.table_number());
            let after_image = image
                .partitions
                .iter()
                .map(|in_image| in_image.number + 1)
                .max()
                .unwrap_or(1);
            let number = in_snippet
                .into_iter()
                .chain([partition.number])
                .find(is_free)
                .or_else(|| (after_image..).find(is_unclaimed));
            let number = number
                .filter(|&number| number <= image.slots())
                .with_context(|| format!("the table has no room for the kept partition {label}"))?;
            self.kept.push(Partition {
                number,
                ..partition.clone()
            });
            self.table.partitions.push(Partition {
                number,
                ..partition.clone()
            });
        }
        Ok(())
    }

    /// Applies one snippet's partitions. The table is wiped before the image is written, so here
    /// `wipe_table` only means that ROOT may be resized.
    fn apply(&mut self, snippet: &Disk) -> Result<()> {
        let entries = snippet
            .partitions
            .iter()
            .map(|entry| {
                self.adapt_entry(entry, snippet.wipe_table)
                    .with_context(|| entry.name())
            })
            .collect::<Result<Vec<_>>>()?;
        let result = partitions::apply(&self.table, &entries).context(
            "it clashes with the image's own partitions, a kept one, or another snippet's",
        )?;
        let with_number = |number: u32| result.iter().find(|partition| partition.number == number);
        for old in &self.image_partitions {
            let is_grown_root = |new: &Partition| {
                old.label == self.root
                    && new.range.end > old.range.end
                    && *new
                        == Partition {
                            range: old.range.start..new.range.end,
                            ..old.clone()
                        }
            };
            ensure!(
                with_number(old.number).is_some_and(|new| new == old || is_grown_root(new)),
                "it clashes with the image's partition {old}; of those, only {} can be changed, and only by growing",
                self.root
            );
        }
        self.check_root_can_grow(&entries, &result)?;
        self.table.partitions = result;
        Ok(())
    }

    fn check_root_can_grow(&self, entries: &[Entry], result: &[Partition]) -> Result<()> {
        if let Some(root) = self
            .image_partitions
            .iter()
            .find(|partition| partition.label == self.root)
        {
            let is_sized = !result.contains(root)
                || entries
                    .iter()
                    .any(|entry| entry.table_number() == root.number && entry.size_mib.is_some());
            let has_start = |new: &Partition| {
                entries.iter().any(|entry| {
                    entry
                        .start_mib
                        .is_some_and(|start| partitions::bytes(start) == new.range.start)
                })
            };
            let blocks_root = |new: &&Partition| {
                !self.table.partitions.contains(new)
                    && new.range.start == root.range.end.next_multiple_of(MIB)
                    && !has_start(new)
            };
            if let Some(new) = result.iter().find(blocks_root).filter(|_| !is_sized) {
                bail!(
                    "partition {new} has no start, so it would pin {0} at the size that it has in the image; give it a start_mib, or size {0} with {{number: {1}, label: {0}, size_mib: N, resize: true}}",
                    self.root,
                    root.number
                );
            }
        }
        Ok(())
    }

    /// Points an entry at the image's or kept partition that has the same label. Ignition never
    /// matches by label, but no user wants a second ROOT, or a second copy of a kept partition.
    fn adapt_entry(&self, entry: &Entry, wipes_table: bool) -> Result<Entry> {
        let mut entry = entry.clone();
        if let Some(same_label) = self
            .image_partitions
            .iter()
            .chain(&self.kept)
            .find(|partition| Some(&partition.label) == entry.label.as_ref())
        {
            ensure!(
                entry.number == 0 || entry.table_number() == same_label.number,
                "it clashes with the label of the image's partition {same_label}"
            );
            entry.number = same_label.number.into();
        }
        if self.image_partitions.iter().any(|partition| {
            partition.number == entry.table_number() && partition.label == self.root
        }) && entry.should_exist != Some(false)
        {
            entry.resize |= std::mem::take(&mut entry.wipe_partition_entry) || wipes_table;
            entry.start_mib = entry.start_mib.filter(|&start| start != 0);
        }
        Ok(entry)
    }

    /// Returns ROOT's size in the new table, and the maximum size that the system can grow it to.
    pub fn root_sizes(&self) -> Option<(u64, u64)> {
        let root = &self.table.labelled(self.root)?.range;
        let others: Vec<_> = self
            .table
            .partitions
            .iter()
            .map(|partition| partition.range.clone())
            .filter(|range| range != root)
            .collect();
        let room = free_blocks(self.table.usable(), &others)
            .into_iter()
            .find(|block| block.contains(&root.start))?;
        Some((root.end - root.start, room.end - root.start))
    }

    pub fn root_is_resized(&self) -> bool {
        self.table
            .labelled(self.root)
            .is_some_and(|root| !self.image_partitions.contains(root))
    }

    /// Returns the partitions that come neither from the image nor from the old disk.
    pub fn new_partitions(&self) -> impl Iterator<Item = &Partition> {
        self.table.partitions.iter().filter(|new| {
            self.image_partitions
                .iter()
                .chain(&self.kept)
                .all(|old| old.number != new.number)
        })
    }
}
