//! Decides whether a snippet's array is assembled as it is, rebuilt onto a blank disk, or made
//! anew. Ignition always makes it anew.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail, ensure};
use tracing::warn;

use glowplug_ignition::model::{Raid, Storage};

use super::layers::{INSTALL, Layer};
use super::plan::{Action, Array, StoragePlan};
use super::programs;
use super::section;
use crate::disk::acts::Harm;
use crate::disk::md::{self, Member};
use crate::disk::probe::{self, Found};

/// One for each member that has one.
type Superblocks = Vec<Option<Member>>;

impl StoragePlan {
    pub(super) fn add_array(&mut self, storage: &Storage, wanted: &Raid) -> Result<()> {
        programs::find("mdadm")?;
        ensure!(
            wanted.spare_count() < wanted.devices.len(),
            "it has no devices but spares"
        );
        let members = wanted
            .devices
            .iter()
            .map(|name| self.claim(storage, name))
            .collect::<Result<Vec<_>>>()?;
        let (mut superblocks, contents) = self.read_members(storage, &members)?;
        let wipes_all = section::wipes_array(storage, &wanted.name);
        if !wipes_all {
            keep_one_array(wanted, &mut superblocks, |it| self.is_relisted(members[it]))?;
        }
        let is_free = |index: usize| {
            let member = members[index];
            contents[index].is_none() || self.is_cleared(member) || self.is_relisted(member)
        };
        let found = Survivors::among(wanted, &superblocks)
            .filter(|found| !wipes_all && found.missing.iter().all(|&index| is_free(index)));
        let what = format!(
            "the {} array {} on {}",
            wanted.level,
            wanted.name,
            wanted.devices.join(", ")
        );
        let verb = if found.is_some() { "Reuse:" } else { "Make:" };
        self.lines.push(format!("{verb:<12}{what}"));
        let array = match found {
            Some(found) => self.add_old_array(wanted, &members, &contents, &found)?,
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
        contents: &[Option<Found>],
        found: &Survivors,
    ) -> Result<Array> {
        for (index, (&member, name)) in members.iter().zip(&wanted.devices).enumerate() {
            if found.stale.contains(&index) {
                warn!(
                    "the array {} has gone on without {name}; replace or blank that disk to have it rebuilt",
                    wanted.name
                );
            }
            if !found.missing.contains(&index) {
                self.add_reuse(member, name, "the array", "wipe_filesystem");
                if !found.missing.is_empty() {
                    let what = format!("the array's superblock on {name}");
                    self.add_act(Harm::Edit, "RAID array", what, member);
                }
                continue;
            }
            let size = self
                .disks
                .extent(member)
                .map(|it| it.range.end - it.range.start);
            ensure!(
                size.is_none_or(|size| size >= found.least_bytes),
                "{name} is too small to take the lost member's place, which needs {} bytes",
                found.least_bytes
            );
            self.add_member(wanted, member, name, contents[index].as_ref())?;
            self.lines.push(format!(
                "Rebuild:    the array {} onto {name}, from its other members",
                wanted.name
            ));
        }
        Ok(Array::Existing {
            first: found.first.map(|index| members[index]),
            is_mirror: found.is_mirror,
            added: found.missing.clone(),
        })
    }

    fn add_member(
        &mut self,
        wanted: &Raid,
        member: Layer,
        name: &str,
        found: Option<&Found>,
    ) -> Result<()> {
        self.add_format(member, name, found, "RAID array")?;
        let made = Found {
            kind: "md RAID",
            label: wanted.name.clone(),
            uuid: String::new(),
        };
        self.made.insert(member, Some(made));
        Ok(())
    }

    /// The superblocks that they have, and what each holds. An install that was cut short leaves
    /// its disk's member out of the table, so that one counts as long as another is listed.
    fn read_members(
        &self,
        storage: &Storage,
        members: &[Layer],
    ) -> Result<(Superblocks, Vec<Option<Found>>)> {
        let (mut superblocks, mut contents) = (Vec::new(), vec![None; members.len()]);
        let counts_unlisted =
            !self.disks.all[INSTALL].wipes_table && members.iter().any(|&it| self.may_reuse(it));
        for (&member, content) in members.iter().zip(&mut contents) {
            let superblock = superblocks.push_mut(None);
            if counts_unlisted || self.may_reuse(member) {
                self.inspect(storage, member, true, &mut |target, range| {
                    *superblock = md::member(target, &range)?;
                    probe::identify(target, range).map(|found| *content = found)
                })?;
            }
        }
        Ok((superblocks, contents))
    }

    fn add_new_array(
        &mut self,
        wanted: &Raid,
        members: &[Layer],
        contents: &[Option<Found>],
        wipes_all: bool,
    ) -> Result<Array> {
        let mut is_wiped = true;
        for ((&member, name), found) in members.iter().zip(&wanted.devices).zip(contents) {
            // The install disk may hold the last good half of the mirror.
            let is_survivor = self.may_reuse(member)
                && found
                    .as_ref()
                    .is_some_and(|it| it.kind == "md RAID" && it.label == wanted.name);
            let may_erase =
                wipes_all || (self.is_cleared(member) && !is_survivor) || self.is_relisted(member);
            if let Some(found) = found.as_ref().filter(|_| !may_erase) {
                bail!(
                    "{name} holds {found}, and is no member of an array of this name, level and size that is whole or can be rebuilt; to erase that, \
                     set wipe_table on its disk, or wipe_filesystem on the array"
                );
            }
            is_wiped &= may_erase;
            self.add_member(wanted, member, name, found.as_ref())?;
        }
        // Clearing leaves holes in a member, so nothing that shows through it is whole.
        Ok(Array::New(
            match members.iter().any(|&member| self.is_cleared(member)) {
                true => Action::Make,
                false if is_wiped => Action::ReuseOrMake,
                _ => Action::ReuseOrFill,
            },
        ))
    }

    /// Whether a snippet wipes the table or the entry that lists the layer now.
    fn is_relisted(&self, layer: Layer) -> bool {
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
        // On the install disk every entry is new.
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

/// Forgets the superblocks of other arrays, which a replacement disk may bring with it. Of two
/// arrays that are both as wanted, only the user can say which holds the data.
fn keep_one_array(
    wanted: &Raid,
    superblocks: &mut [Option<Member>],
    is_wiped: impl Fn(usize) -> bool,
) -> Result<()> {
    let active = wanted.devices.len() - wanted.spare_count();
    for own in superblocks.iter_mut() {
        own.take_if(|it| {
            (&it.array_name, Some(it.level), it.active_members)
                != (&wanted.name, level_of(wanted), active)
        });
    }
    let arrays = |counts: &dyn Fn(usize) -> bool| -> BTreeSet<Vec<u8>> {
        let all = superblocks.iter().enumerate().filter(|(it, _)| counts(*it));
        all.filter_map(|(_, it)| Some(it.as_ref()?.array_uuid.clone()))
            .collect()
    };
    let spared = Some(arrays(&|it| !is_wiped(it))).filter(|it| !it.is_empty());
    let left = spared.unwrap_or_else(|| arrays(&|_| true));
    ensure!(
        left.len() <= 1,
        "its members are of different arrays of this name; set wipe_table only on the disks that are new to it, or wipe_filesystem on the array"
    );
    for own in superblocks {
        own.take_if(|it| !left.contains(&it.array_uuid));
    }
    Ok(())
}

/// What is left of an array that is as wanted. Its members are given by their indexes.
#[derive(Debug, PartialEq)]
struct Survivors {
    /// An up-to-date one that the array starts on.
    first: Option<usize>,
    is_mirror: bool,
    /// Those that have no superblock.
    missing: Vec<usize>,
    /// Those that the array has gone on without.
    stale: Vec<usize>,
    least_bytes: u64,
}

impl Survivors {
    /// Nothing unless every member is there, or the rest hold all of the array's data.
    fn among(wanted: &Raid, superblocks: &[Option<Member>]) -> Option<Self> {
        let level = level_of(wanted)?;
        let active = wanted.devices.len() - wanted.spare_count();
        let newest = superblocks.iter().flatten().max_by_key(|it| it.events)?;
        // The kernel too forgives one event, which a stop may not have written everywhere.
        let is_stale = |it: &Member| newest.events - it.events > 1;
        let current: BTreeMap<_, _> = (superblocks.iter().enumerate())
            .filter_map(|(index, member)| Some((member.as_ref()?, index)))
            .filter(|(it, _)| !it.is_rebuilding && !is_stale(it))
            .filter(|(it, _)| usize::from(it.role) < active)
            .map(|(it, index)| (it.role, index))
            .collect();
        let can_lose = match level {
            1 => active - 1,
            // A raid10 may survive more, depending on which.
            4 | 5 | 10 => 1,
            6 => 2,
            _ => 0,
        };
        let indexes = 0..superblocks.len();
        let missing: Vec<_> = indexes.filter(|&it| superblocks[it].is_none()).collect();
        let has_data = missing.is_empty() || (can_lose > 0 && current.len() + can_lose >= active);
        let first = current.iter().find(|(role, _)| **role == 0 || level == 1);
        let stale = (0..superblocks.len()).filter(|&it| {
            superblocks[it]
                .as_ref()
                .is_some_and(|it| is_stale(it) && usize::from(it.role) < active)
        });
        has_data.then(|| Self {
            stale: stale.collect(),
            first: first.map(|(_, &index)| index),
            is_mirror: level == 1,
            missing,
            least_bytes: newest.least_bytes,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A digit is an up-to-date member's role, and `-` a blank disk. `r` is being rebuilt, `o` is
    /// out of date, `x` is of another array of this name, `X` the same on a wiped disk, and `y` is of
    /// one of another name. Each has the role of its place.
    fn survivors(level: i32, members: &str) -> Option<(Option<usize>, Vec<usize>)> {
        let mut wanted = Raid::default();
        wanted.level = format!("raid{level}");
        wanted.devices = members.chars().map(String::from).collect();
        let member = |(place, letter): (u32, char)| {
            (letter != '-').then(|| Member {
                array_uuid: vec![u8::from("xXy".contains(letter))],
                array_name: "y".repeat(usize::from(letter == 'y')),
                level,
                active_members: members.len(),
                role: letter.to_digit(10).unwrap_or(place) as u16,
                is_rebuilding: letter == 'r',
                events: if letter == 'o' { 5 } else { 9 },
                least_bytes: 0,
                data: 0..0,
            })
        };
        let mut superblocks: Vec<_> = (0..).zip(members.chars()).map(member).collect();
        keep_one_array(&wanted, &mut superblocks, |it| &members[it..=it] == "X").ok()?;
        Survivors::among(&wanted, &superblocks).map(|found| (found.first, found.missing))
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
