//! Decides whether a snippet's array is assembled as it is, or made anew. Ignition always makes it
//! anew.

use anyhow::{Result, bail, ensure};

use super::layers::{INSTALL, Layer};
use super::plan::{Action, Array, Plan};
use super::programs;
use super::section;
use crate::disk::md::{self, Member};
use crate::disk::probe::{self, Found};
use crate::ignition::model::{Raid, Storage};

impl Plan {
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
        let (superblocks, contents) = self.read_members(storage, &members)?;
        let wipes_all = section::wipes_array(storage, &wanted.name);
        let (array, verb) = match first_member(wanted, &superblocks).filter(|_| !wipes_all) {
            Some(first) => {
                for (&member, name) in members.iter().zip(&wanted.devices) {
                    self.add_reuse(member, name, "the array", "wipe_filesystem");
                }
                (
                    Array::Existing {
                        first: members[first],
                        is_mirror: superblocks[first].level == 1,
                    },
                    "Reuse:",
                )
            }
            None => (
                self.add_new_array(wanted, &members, &contents, wipes_all)?,
                "Make:",
            ),
        };
        self.lines.push(format!(
            "{verb:<12}the {} array {} on {}",
            wanted.level,
            wanted.name,
            wanted.devices.join(", ")
        ));
        self.arrays.push(array);
        self.disks.arrays.push((wanted.name.clone(), members));
        Ok(())
    }

    /// The superblocks that they have, and what each holds. An install that was cut short leaves
    /// its disk's member out of the table, so that one counts as long as another is listed.
    fn read_members(
        &self,
        storage: &Storage,
        members: &[Layer],
    ) -> Result<(Vec<Member>, Vec<Option<Found>>)> {
        let (mut superblocks, mut contents) = (Vec::new(), vec![None; members.len()]);
        let counts_unlisted =
            !self.disks.all[INSTALL].wipes_table && members.iter().any(|&it| self.may_reuse(it));
        for (&member, content) in members.iter().zip(&mut contents) {
            if counts_unlisted || self.may_reuse(member) {
                self.inspect(storage, member, true, &mut |target, range| {
                    superblocks.extend(md::member(target, &range)?);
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
                    "{name} holds {found}, and is no member of a whole array of this name, level and size; to erase that, \
                     set wipe_table on its disk, or wipe_filesystem on the array"
                );
            }
            is_wiped &= may_erase;
            self.add_format(member, name, found.as_ref(), "RAID array")?;
            self.made.insert(
                member,
                Some(Found {
                    kind: "md RAID",
                    label: wanted.name.clone(),
                    uuid: String::new(),
                }),
            );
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

/// If the superblocks are those of one whole array as wanted, the index of the member that it
/// starts on.
fn first_member(wanted: &Raid, superblocks: &[Member]) -> Option<usize> {
    let level = match wanted.level.trim_start_matches("raid") {
        "linear" => -1,
        "stripe" => 0,
        "mirror" => 1,
        number => number.parse().ok()?,
    };
    let is_as_wanted = |member: &Member| {
        member.array_uuid == superblocks[0].array_uuid
            && (member.array_name == wanted.name && member.level == level)
            && member.active_members == wanted.devices.len() - wanted.spare_count()
    };
    let is_whole =
        superblocks.len() == wanted.devices.len() && superblocks.iter().all(is_as_wanted);
    superblocks
        .iter()
        .position(|member| member.role == 0)
        .filter(|_| is_whole)
}
