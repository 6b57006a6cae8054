//! Foresees what Ignition will do to the disks at the installed system's first boot: what it
//! destroys, what it counts on finding, and where it would fail.

mod names;
mod nodes;

use std::collections::HashMap;
use std::ops::Range;

use anyhow::Result;

use glowplug_ignition::model::{Disk, Filesystem, Luks, Raid, Section, Storage};

use super::layers::{Disks, INSTALL, Layer, PlannedDisk, Reuse};
use super::plan::{Action, StoragePlan};
use super::wish::Wish;
use crate::disk::acts::{Act, Cause, Harm};
use crate::disk::gpt::{Partition, Table};
use crate::disk::names::BOOT_DISK;
use crate::disk::probe::Found;
use crate::storage::section;

pub struct FirstBoot {
    pub acts: Vec<Act>,
    pub reused: Vec<Reuse>,
    /// Why the boot would stop.
    pub failures: Vec<String>,
    /// The install disk's table, with the partitions that the config wants on the boot disk by that
    /// name.
    pub table: Table,
    disks: Disks,
    kept: Vec<Partition>,
    /// What each layer holds, where a snippet or the config itself has decided that.
    made: HashMap<Layer, Option<Found>>,
    /// The layers that the config puts something on.
    named: Vec<Layer>,
    /// The arrays that snippets have come first in `disks`.
    arrays_before: usize,
    /// Whether the system moves itself onto what the config makes, so that its partitions may go.
    moves_system: bool,
    /// Whether the config names a disk that cannot be found from here.
    has_unknown_disks: bool,
}

/// A layer that a name may mean.
#[derive(Clone, Copy)]
struct Meaning {
    layer: Layer,
    /// A guess is enough to protect data, but not to say that the boot would fail.
    is_sure: bool,
}

impl FirstBoot {
    /// `cleared` are the other installs, as they will be left.
    pub fn foresee(
        plan: &StoragePlan,
        cleared: Vec<PlannedDisk>,
        config: &Storage,
    ) -> Result<Self> {
        let mut disks = Disks {
            access: None,
            ..plan.disks.clone()
        };
        disks.all.extend(cleared);
        let layout = disks.layout;
        let mut boot = Self {
            moves_system: layout.is_moved_by(config),
            has_unknown_disks: false,
            acts: Vec::new(),
            reused: Vec::new(),
            failures: Vec::new(),
            table: plan.install.table.clone(),
            arrays_before: disks.arrays.len(),
            disks,
            kept: plan.install.kept.clone(),
            made: plan.made.clone(),
            named: Vec::new(),
        };
        for (wanted, (step, _)) in plan.storage.filesystems.iter().zip(&plan.filesystems) {
            if step.action != Action::Reuse {
                boot.add_option_devices(&wanted.options, Cause::Snippet("options"))?;
            }
        }
        // Where the system lacks that name, the install makes those partitions itself.
        let is_made_now = |disk: &&Disk| disk.device == BOOT_DISK && layout.moves_to.is_none();
        let (on_boot_disk, others): (Vec<_>, Vec<_>) = config.disks.iter().partition(is_made_now);
        on_boot_disk
            .into_iter()
            .try_for_each(|wanted| boot.partition(config, wanted))?;
        boot.table.partitions = boot.disks.all[INSTALL].partitions().to_vec();
        others
            .into_iter()
            .try_for_each(|wanted| boot.partition(config, &with_places_given(wanted)))?;
        config
            .raid
            .iter()
            .try_for_each(|wanted| boot.array(config, wanted))?;
        config
            .luks
            .iter()
            .try_for_each(|wanted| boot.volume(wanted))?;
        config
            .filesystems
            .iter()
            .enumerate()
            .try_for_each(|(index, wanted)| boot.filesystem(config, index, wanted))?;
        boot.check_labels(config);
        boot.add_unfilled(&plan.install.table.partitions)?;
        Ok(boot)
    }

    /// Every disk that the config or a snippet names.
    pub fn disks(&self) -> &[PlannedDisk] {
        &self.disks.all
    }

    /// The partitions that the install disk will have, in which no old signature may be found.
    pub fn partitions(&self) -> Vec<Range<u64>> {
        let is_new = |partition: &&Partition| {
            self.disks
                .shipped
                .iter()
                .all(|it| it.range.start != partition.range.start)
        };
        self.disks.all[INSTALL]
            .partitions()
            .iter()
            .filter(is_new)
            .map(|partition| partition.range.clone())
            .collect()
    }

    fn partition(&mut self, config: &Storage, wanted: &Disk) -> Result<()> {
        let found = self.meanings_of_disk(&wanted.device)?;
        let Some(Meaning {
            layer: Layer::OnDisk(index, None),
            is_sure,
        }) = found
        else {
            self.has_unknown_disks = true;
            return Ok(());
        };
        let disk = &mut self.disks.all[index];
        let before = disk.partitions().to_vec();
        disk.wipes_table = false;
        let outcome = disk.partition(wanted);
        self.acts
            .extend(disk.table_acts(&before, Cause::FirstBoot)?);
        let stays = |number: u32| {
            let old = before.iter().find(|old| old.number == number);
            disk.partitions()
                .iter()
                .any(|new| new.number == number && old.is_some_and(|old| new.covers(&old.range)))
        };
        self.made.retain(|layer, _| match *layer {
            Layer::OnDisk(own, Some(number)) if own == index => stays(number),
            _ => true,
        });
        match outcome {
            _ if index != INSTALL => {}
            Err(error) if is_sure => self
                .failures
                .push(format!("the disk {}: {error:#}", wanted.device)),
            Ok(()) if self.moves_system => {}
            Ok(()) if is_sure && wanted.wipe_table => self.failures.push(format!(
                "{} is the install disk, which wipe_table would take from under the \
                 running system; leave that out",
                wanted.device
            )),
            // The guess was a poor one.
            _ if wanted.wipe_table => disk.table = Some(self.table.clone()),
            Ok(()) if is_sure => self.check_shipped(&before, config),
            _ => {}
        }
        Ok(())
    }

    /// The system cannot boot without these, and its root survives only if it stays whole or is
    /// made anew.
    fn check_shipped(&mut self, before: &[Partition], config: &Storage) {
        let (layout, now) = (self.disks.layout, self.disks.all[INSTALL].partitions());
        let by_name = format!("label/{}", layout.root);
        for old in before
            .iter()
            .filter(|old| self.disks.shipped.iter().any(|it| it.guid == old.guid))
        {
            let is_moved = now.iter().all(|new| new.range.start != old.range.start);
            let remakes = |it: &Filesystem| {
                (it.label == layout.root || it.device.ends_with(&by_name))
                    && (it.wipe_filesystem || is_moved || it.device.starts_with("/dev/mapper/"))
            };
            let is_needed = layout.needed.contains(&old.label.as_str())
                || (old.label == layout.root && !config.filesystems.iter().any(remakes));
            if is_needed && !now.iter().any(|new| new.covers(&old.range)) {
                self.failures.push(format!(
                    "it removes, moves or shrinks the image's partition {old}; only the root \
                     can change, by growing or with wipe_filesystem"
                ));
            }
        }
    }

    /// A filesystem that takes the label of one of the image's must take its place too.
    fn check_labels(&mut self, config: &Storage) {
        let disk = &self.disks.all[INSTALL];
        if self.has_unknown_disks && !disk.target.is_hardware() {
            return;
        }
        let layout = self.disks.layout;
        for label in layout
            .unique_labels
            .iter()
            .filter(|own| **own != layout.root)
        {
            let is_made = config
                .filesystems
                .iter()
                .any(|it| it.label == *label && it.wipe_filesystem);
            let stays = |it: &Partition| {
                it.label == *label
                    && self.disks.shipped.contains(it)
                    && !self
                        .named
                        .contains(&Layer::OnDisk(INSTALL, Some(it.number)))
            };
            if is_made && disk.partitions().iter().any(stays) {
                self.failures.push(format!(
                    "it makes a second filesystem labelled {label}; the install disk must be one of a mirror's devices"
                ));
            }
        }
    }

    /// Ignition makes an array anew every time, which keeps the data of one that was made the same
    /// way.
    fn array(&mut self, config: &Storage, wanted: &Raid) -> Result<()> {
        let mut members = Vec::new();
        for name in &wanted.devices {
            for Meaning { layer, .. } in self.devices(name, Some("RAID array"))? {
                let found = self.content(layer)?;
                if found.as_ref().is_some_and(|it| it.kind == "md RAID")
                    && !section::wipes_array(config, &wanted.name)
                {
                    self.add_reuse(layer, name, "the array", "wipe_filesystem");
                }
                self.add_act(Harm::Erase, "RAID array", name, found, layer);
                members.push(layer);
            }
        }
        self.disks.arrays.push((wanted.name.clone(), members));
        Ok(())
    }

    fn volume(&mut self, wanted: &Luks) -> Result<()> {
        let wish = Wish::of_volume(wanted);
        let devices = self.devices(&wanted.device, wanted.wipe_volume.then_some(wish.flag))?;
        let can_reuse = wanted.key_file.source.is_some() && !wanted.has(Luks::clevis);
        for &meaning in &devices {
            if !can_reuse
                && !wish.wipes
                && self.is_cleared(meaning.layer)
                && !self.is_shipped(meaning.layer)
            {
                self.made.insert(meaning.layer, None);
            }
            if self.fill(meaning, &wanted.device, &wish)?
                && meaning.is_sure
                && (!can_reuse || self.is_luks_1(meaning.layer)?)
            {
                self.failures.push(format!(
                    "{} holds LUKS, which Ignition reuses only in version 2, with a key file and \
                     no clevis; change that, or set wipe_volume",
                    wanted.device
                ));
            }
        }
        // A name with several meanings stands for them all, as an array would.
        let layer = match devices[..] {
            [only] => only.layer,
            _ => {
                self.disks
                    .arrays
                    .push((String::new(), devices.iter().map(|it| it.layer).collect()));
                Layer::Raid(self.disks.arrays.len() - 1)
            }
        };
        // It shows what a snippet put into the same volume.
        let earlier = self
            .disks
            .volumes
            .iter()
            .position(|(_, beneath)| *beneath == layer && !wanted.wipe_volume);
        let inside = earlier.and_then(|earlier| self.made.remove(&Layer::Luks(earlier)));
        self.made
            .extend(inside.map(|found| (Layer::Luks(self.disks.volumes.len()), found)));
        self.disks.volumes.push((wanted.name.clone(), layer));
        Ok(())
    }

    fn filesystem(&mut self, config: &Storage, index: usize, wanted: &Filesystem) -> Result<()> {
        let wish = Wish::of(wanted, self.disks.layout);
        for meaning in self.devices(&wanted.device, wanted.wipe_filesystem.then_some(wish.flag))? {
            if !wish.kind.is_empty() {
                self.fill(meaning, &wanted.device, &wish)?;
            }
            if self.made.contains_key(&meaning.layer) {
                self.add_option_devices(&wanted.options, Cause::FirstBoot("options"))?;
            } else if self.disks.shipped_at(meaning.layer).is_none() {
                self.add_nodes(config, index, meaning);
            }
        }
        Ok(())
    }

    /// A partition that the config makes and puts nothing on is meant to show what it showed
    /// before.
    fn add_unfilled(&mut self, before: &[Partition]) -> Result<()> {
        for new in self.disks.all[INSTALL].partitions().to_vec() {
            let layer = Layer::OnDisk(INSTALL, Some(new.number));
            let is_left = !self.named.contains(&layer)
                && !self.is_shipped(layer)
                && !before.iter().any(|old| old.range.start == new.range.start);
            if is_left && let Some(found) = self.content(layer)? {
                let what =
                    format!("{found} on partition {new}, which the Ignition config makes again");
                let reuse = self.disks.reuse(layer, what, "wipe_filesystem");
                self.reused.extend(reuse.is_whole.then_some(reuse));
            }
        }
        Ok(())
    }

    /// A maker's options can name more devices, such as a journal's, which it formats too.
    fn add_option_devices(&mut self, options: &[String], cause: Cause) -> Result<()> {
        let words = options.iter().flat_map(|option| option.split([',', '=']));
        for name in words.filter(|word| word.starts_with("/dev/") && !word.ends_with("random")) {
            for Meaning { layer, .. } in self.meanings(name)? {
                let extents = self.disks.beneath(layer);
                self.acts.extend(
                    (!extents.is_empty()).then(|| Act::new(Harm::Format, cause, name, extents)),
                );
            }
        }
        Ok(())
    }

    fn is_luks_1(&self, layer: Layer) -> Result<bool> {
        let extent = self
            .disks
            .extent(layer)
            .filter(|_| !self.made.contains_key(&layer));
        extent.map_or(Ok(false), |it| {
            Ok(it.disk.read_at(it.range.start + 6, 2)? == [0, 1])
        })
    }

    /// Follows Ignition's rules for a filesystem or a volume, and says whether one is reused.
    fn fill(
        &mut self,
        Meaning { layer, is_sure }: Meaning,
        name: &str,
        wish: &Wish<'_>,
    ) -> Result<bool> {
        let found = self.content(layer)?;
        let is_seen = matches!(layer, Layer::OnDisk(..)) || self.made.contains_key(&layer);
        if wish.wipes && is_sure && !self.moves_system {
            self.check_wipe(layer);
        }
        if wish.wipes || found.is_none() {
            self.failures.extend(
                wish.check_uuid()
                    .err()
                    .map(|error| format!("{name}: {error}")),
            );
        }
        match found {
            _ if wish.wipes => self.add_act(Harm::Erase, wish.flag, name, found, layer),
            // The image's own names are not known until it has been written.
            Some(found) if self.is_shipped(layer) => {
                if is_sure && found.label == self.disks.layout.root && found.kind != wish.kind {
                    self.failures
                        .push(format!("{name}: {}", wish.mismatch(&found)));
                }
                return Ok(false);
            }
            Some(found) if wish.is_met_by(&found) => {
                self.add_reuse(layer, name, &found.to_string(), wish.flag);
                return Ok(true);
            }
            Some(found) if !self.is_cleared(layer) => {
                self.failures
                    .extend(is_sure.then(|| format!("{name}: {}", wish.mismatch(&found))));
                return Ok(false);
            }
            _ if is_seen => self.add_act(Harm::Format, "format", name, None, layer),
            // Ignition formats it only if it finds nothing that it knows.
            _ => {
                if matches!(layer, Layer::Raid(index) if index < self.arrays_before) {
                    self.add_reuse(layer, name, "the array", wish.flag);
                }
                return Ok(false);
            }
        }
        self.made.insert(layer, wish.made());
        Ok(false)
    }

    /// Notes a wipe of a partition that the system cannot boot without.
    fn check_wipe(&mut self, layer: Layer) {
        let layout = self.disks.layout;
        let is_needed = |it: &&Partition| {
            layout.needed.contains(&it.label.as_str()) && layout.any_format != Some(&it.label)
        };
        if let Some(needed) = self.disks.shipped_at(layer).filter(is_needed) {
            self.failures.push(format!(
                "it wipes the image's partition {needed}; leave that out"
            ));
        }
    }

    /// Ignition takes a device that holds only a partition table for blank.
    fn content(&self, layer: Layer) -> Result<Option<Found>> {
        let on_disk = || Ok(self.disks.content(layer)?.filter(|found| !found.is_table()));
        self.made
            .get(&layer)
            .map_or_else(on_disk, |made| Ok(made.clone()))
    }

    fn is_shipped(&self, layer: Layer) -> bool {
        self.disks.shipped_at(layer).is_some() && !self.made.contains_key(&layer)
    }

    /// Whether the install removes what the layer holds now, unless the config reuses it.
    fn is_cleared(&self, layer: Layer) -> bool {
        let start = self.disks.extent(layer).map(|extent| extent.range.start);
        matches!(layer, Layer::OnDisk(INSTALL, _))
            && !self.made.contains_key(&layer)
            && self.kept.iter().all(|kept| Some(kept.range.start) != start)
    }

    fn add_act(
        &mut self,
        harm: Harm,
        setting: &'static str,
        name: &str,
        found: Option<Found>,
        layer: Layer,
    ) {
        let holds = found
            .map(|found| format!(", which holds {found}"))
            .unwrap_or_default();
        self.acts.push(Act::new(
            harm,
            Cause::FirstBoot(setting),
            format!("{name}{holds}"),
            self.disks.beneath(layer),
        ));
    }

    fn add_reuse(&mut self, layer: Layer, name: &str, found: &str, wipe_setting: &'static str) {
        if !self.made.contains_key(&layer) {
            let what = format!("{found} on {name}, which the Ignition config would reuse");
            self.reused
                .push(self.disks.reuse(layer, what, wipe_setting));
        }
    }
}

/// Where an entry may be wiped, newer Ignition compares even a start or size that is not given.
fn with_places_given(wanted: &Disk) -> Disk {
    let mut disk = wanted.clone();
    for entry in disk
        .partitions
        .iter_mut()
        .filter(|it| it.wipe_partition_entry)
    {
        entry.start_mib.get_or_insert(0);
        entry.size_mib.get_or_insert(0);
    }
    disk
}
