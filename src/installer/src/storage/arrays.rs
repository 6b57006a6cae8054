//! Decides whether a snippet's RAID array is assembled as it is, rebuilt onto a blank disk, or
//! created from scratch. Ignition itself always creates it from scratch.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail, ensure};
use tracing::warn;

use glowplug_ignition::model::{Raid, Storage};

use super::layers::{INSTALL, Layer};
use super::plan::{Action, Array, StoragePlan};
use super::programs;
use super::section;
use crate::disk::md::{self, Member};
use crate::disk::operations::Impact;
use crate::disk::probe::{self, Content};

/// Each member's superblock, or `None` for a member that has no superblock.
type Superblocks = Vec<Option<Member>>;

impl StoragePlan {
    pub(super) fn add_array(&mut self, storage: &Storage, wanted: &Raid) -> Result<()> {
        programs::find("mdadm")?;
        ensure!(
            wanted.spare_count() < wanted.devices.len(),
            "all of its devices are spares"
        );
        let members = wanted
            .devices
            .iter()
            .map(|name| self.claim(storage, name))
            .collect::<Result<Vec<_>>>()?;
        let (mut superblocks, contents) = self.read_members(storage, &members)?;
        let wipes_all = section::wipes_array(storage, &wanted.name);
        if !wipes_all {
            keep_one_array(wanted, &mut superblocks, |index| {
                self.is_entry_replaced(members[index])
            })?;
        }
        let is_free = |index: usize| {
            let member = members[index];
            contents[index].is_none() || self.is_cleared(member) || self.is_entry_replaced(member)
        };
        let survivors = Survivors::among(wanted, &superblocks).filter(|survivors| {
            !wipes_all && survivors.missing.iter().all(|&index| is_free(index))
        });
        let what = format!(
            "the {} array {} on {}",
            wanted.level,
            wanted.name,
            wanted.devices.join(", ")
        );
        let verb = if survivors.is_some() {
            "Reuse:"
        } else {
            "Make:"
        };
        self.lines.push(format!("{verb:<12}{what}"));
        let array = match survivors {
            Some(survivors) => self.add_old_array(wanted, &members, &contents, &survivors)?,
            None => self.add_new_array(wanted, &members, &contents, wipes_all)?,
        };
        self.arrays.push(array);
        self.disks.arrays.push((wanted.name.clone(), members));
        Ok(())
    }

    fn add_old_array(
        &mut self,
        wanted: &Raid,
        members: &[Layer],
        contents: &[Option<Content>],
        survivors: &Survivors,
    ) -> Result<Array> {
        for (index, (&member, name)) in members.iter().zip(&wanted.devices).enumerate() {
            if survivors.stale.contains(&index) {
                warn!(
                    "{name} has dropped out of the array {}; replace or wipe that disk to have it rebuilt",
                    wanted.name
                );
            }
            if !survivors.missing.contains(&index) {
                self.add_reuse(member, name, "the array", "wipe_filesystem");
                if !survivors.missing.is_empty() {
                    let what = format!("the array's superblock on {name}");
                    self.add_operation(Impact::Edit, "RAID array", what, member);
                }
                continue;
            }
            let size = self
                .disks
                .extent(member)
                .map(|extent| extent.range.end - extent.range.start);
            ensure!(
                size.is_none_or(|size| size >= survivors.min_bytes),
                "{name} is too small to replace the lost member; it needs at least {} bytes",
                survivors.min_bytes
            );
            self.add_member(wanted, member, name, contents[index].as_ref())?;
            self.lines.push(format!(
                "Rebuild:    the array {} onto {name}, from its other members",
                wanted.name
            ));
        }
        Ok(Array::Existing {
            first: survivors.first.map(|index| members[index]),
            is_mirror: survivors.is_mirror,
            added: survivors.missing.clone(),
        })
    }

    fn add_member(
        &mut self,
        wanted: &Raid,
        member: Layer,
        name: &str,
        content: Option<&Content>,
    ) -> Result<()> {
        self.add_format(member, name, content, "RAID array")?;
        let new_content = Content {
            kind: "md RAID",
            label: wanted.name.clone(),
            uuid: String::new(),
        };
        self.planned_content.insert(member, Some(new_content));
        Ok(())
    }

    /// Reads each member's superblock and content. An interrupted install leaves the install disk's
    /// member out of the partition table, so such a member still counts as long as another member
    /// is listed.
    fn read_members(
        &self,
        storage: &Storage,
        members: &[Layer],
    ) -> Result<(Superblocks, Vec<Option<Content>>)> {
        let (mut superblocks, mut contents) = (Vec::new(), vec![None; members.len()]);
        let counts_unlisted = !self.disks.all[INSTALL].wipes_table
            && members.iter().any(|&member| self.may_reuse(member));
        for (&member, content) in members.iter().zip(&mut contents) {
            let superblock = superblocks.push_mut(None);
            if counts_unlisted || self.may_reuse(member) {
                self.inspect(storage, member, true, &mut |target, range| {
                    *superblock = md::member(target, &range)?;
                    probe::identify(target, range).map(|identified| *content = identified)
                })?;
            }
        }
        Ok((superblocks, contents))
    }

    fn add_new_array(
        &mut self,
        wanted: &Raid,
        members: &[Layer],
        contents: &[Option<Content>],
        wipes_all: bool,
    ) -> Result<Array> {
        let mut is_wiped = true;
        for ((&member, name), content) in members.iter().zip(&wanted.devices).zip(contents) {
            // The install disk may hold the last good half of a mirror.
            let is_survivor = self.may_reuse(member)
                && content.as_ref().is_some_and(|content| {
                    content.kind == "md RAID" && content.label == wanted.name
                });
            let may_erase = wipes_all
                || (self.is_cleared(member) && !is_survivor)
                || self.is_entry_replaced(member);
            if let Some(content) = content.as_ref().filter(|_| !may_erase) {
                bail!(
                    "{name} holds {content}, and is not a member of an array of this name, level and size that is whole or can be rebuilt; to erase that, \
                     set wipe_table on its disk, or wipe_filesystem on the array"
                );
            }
            is_wiped &= may_erase;
            self.add_member(wanted, member, name, content.as_ref())?;
        }
        // Clearing the install disk zeroes parts of a member, so no old content that shows through
        // the new array is intact.
        Ok(Array::New(
            match members.iter().any(|&member| self.is_cleared(member)) {
                true => Action::Make,
                false if is_wiped => Action::ReuseOrMake,
                _ => Action::ReuseOrMakeIfBlank,
            },
        ))
    }

    /// Whether a snippet wipes the partition table, or replaces the entry, that currently lists the
    /// layer.
    fn is_entry_replaced(&self, layer: Layer) -> bool {
        let Layer::OnDisk(index, number) = layer else {
            return false;
        };
        let disk = &self.disks.all[index];
        let new = disk
            .partitions()
            .iter()
            .find(|partition| Some(partition.number) == number);
        let is_replaced = |new: &crate::disk::gpt::Partition| {
            disk.old_partitions()
                .iter()
                .any(|old| old.range.start == new.range.start && old.guid != new.guid)
        };
        // On the install disk every entry is new, so a changed GUID means nothing there.
        disk.wipes_table || (index != INSTALL && new.is_some_and(is_replaced))
    }
}

fn level_of(wanted: &Raid) -> Option<i32> {
    match wanted.level.trim_start_matches("raid") {
        "linear" => Some(-1),
        "stripe" => Some(0),
        "mirror" => Some(1),
        number => number.parse().ok(),
    }
}

/// Discards the superblocks of other arrays, which a replacement disk may still carry. Fails if two
/// arrays both match the config, because only the user can say which one holds the data.
fn keep_one_array(
    wanted: &Raid,
    superblocks: &mut [Option<Member>],
    is_wiped: impl Fn(usize) -> bool,
) -> Result<()> {
    let active = wanted.devices.len() - wanted.spare_count();
    for superblock in superblocks.iter_mut() {
        superblock.take_if(|member| {
            (
                &member.array_name,
                Some(member.level),
                member.active_members,
            ) != (&wanted.name, level_of(wanted), active)
        });
    }
    let arrays = |counts: &dyn Fn(usize) -> bool| -> BTreeSet<Vec<u8>> {
        let all = superblocks
            .iter()
            .enumerate()
            .filter(|(index, _)| counts(*index));
        all.filter_map(|(_, superblock)| Some(superblock.as_ref()?.array_uuid.clone()))
            .collect()
    };
    let unwiped = Some(arrays(&|index| !is_wiped(index))).filter(|uuids| !uuids.is_empty());
    let remaining = unwiped.unwrap_or_else(|| arrays(&|_| true));
    ensure!(
        remaining.len() <= 1,
        "its members belong to different arrays of this name; set wipe_table only on the disks that are new to it, or wipe_filesystem on the array"
    );
    for superblock in superblocks {
        superblock.take_if(|member| !remaining.contains(&member.array_uuid));
    }
    Ok(())
}

/// The surviving state of an array that matches the config. Members are identified by their
/// indexes.
#[derive(Debug, PartialEq)]
struct Survivors {
    /// An up-to-date member that holds the start of the array's data.
    first: Option<usize>,
    is_mirror: bool,
    /// The members that have no superblock.
    missing: Vec<usize>,
    /// The members that have dropped out of the array and are out of date.
    stale: Vec<usize>,
    min_bytes: u64,
}

impl Survivors {
    /// Returns `None` unless every member is present, or the remaining members hold all of the
    /// array's data.
    fn among(wanted: &Raid, superblocks: &[Option<Member>]) -> Option<Self> {
        let level = level_of(wanted)?;
        let active = wanted.devices.len() - wanted.spare_count();
        let newest = superblocks
            .iter()
            .flatten()
            .max_by_key(|member| member.events)?;
        // Like the kernel, tolerate a difference of one event, which a stop may not have written to
        // every member.
        let is_stale = |member: &Member| newest.events - member.events > 1;
        let current: BTreeMap<_, _> = (superblocks.iter().enumerate())
            .filter_map(|(index, member)| Some((member.as_ref()?, index)))
            .filter(|(member, _)| !member.is_rebuilding && !is_stale(member))
            .filter(|(member, _)| usize::from(member.role) < active)
            .map(|(member, index)| (member.role, index))
            .collect();
        let can_lose = match level {
            1 => active - 1,
            // RAID 10 may survive more losses, depending on which members are lost.
            4 | 5 | 10 => 1,
            6 => 2,
            _ => 0,
        };
        let indexes = 0..superblocks.len();
        let missing: Vec<_> = indexes
            .filter(|&index| superblocks[index].is_none())
            .collect();
        let has_data = missing.is_empty() || (can_lose > 0 && current.len() + can_lose >= active);
        let first = current.iter().find(|(role, _)| **role == 0 || level == 1);
        let stale = (0..superblocks.len()).filter(|&index| {
            superblocks[index]
                .as_ref()
                .is_some_and(|member| is_stale(member) && usize::from(member.role) < active)
        });
        has_data.then(|| Self {
            stale: stale.collect(),
            first: first.map(|(_, &index)| index),
            is_mirror: level == 1,
            missing,
            min_bytes: newest.min_bytes,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each character of `members` describes one member. A digit is the role of an up-to-date
    /// member, and `-` is a blank disk. `r` is being rebuilt and `o` is out of date. `x` belongs to
    /// another array with the same name, `X` is like `x` but on a wiped disk, and `y` belongs to an
    /// array with a different name. A letter's role is its position.
    fn survivors(level: i32, members: &str) -> Option<(Option<usize>, Vec<usize>)> {
        let mut wanted = Raid::default();
        wanted.level = format!("raid{level}");
        wanted.devices = members.chars().map(String::from).collect();
        let member = |(position, letter): (u32, char)| {
            (letter != '-').then(|| Member {
                array_uuid: vec![u8::from("xXy".contains(letter))],
                array_name: "y".repeat(usize::from(letter == 'y')),
                level,
                active_members: members.len(),
                role: letter.to_digit(10).unwrap_or(position) as u16,
                is_rebuilding: letter == 'r',
                events: if letter == 'o' { 5 } else { 9 },
                min_bytes: 0,
                data: 0..0,
            })
        };
        let mut superblocks: Vec<_> = (0..).zip(members.chars()).map(member).collect();
        keep_one_array(&wanted, &mut superblocks, |index| {
            &members[index..=index] == "X"
        })
        .ok()?;
        Survivors::among(&wanted, &superblocks)
            .map(|survivors| (survivors.first, survivors.missing))
    }

    #[test]
    fn an_array_is_rebuilt_and_read_only_from_members_that_are_up_to_date() {
        for (level, members, expected) in [
            (1, "10", Some((Some(1), vec![]))),
            (1, "-1", Some((Some(1), vec![0]))),
            (1, "r1", Some((Some(1), vec![]))),
            (1, "o1", Some((Some(1), vec![]))),
            (1, "-r", None),
            (1, "--", None),
            (1, "0x", None),
            (1, "X1", Some((Some(1), vec![0]))),
            (1, "y1", Some((Some(1), vec![0]))),
            (0, "0-", None),
            (5, "-12", Some((None, vec![0]))),
            (5, "0--", None),
            (5, "0-o", None),
            (6, "0--3", Some((Some(0), vec![1, 2]))),
        ] {
            assert_eq!(survivors(level, members), expected, "{level} {members}");
        }
    }
}
