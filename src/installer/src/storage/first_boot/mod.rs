//! Predicts what Ignition will do to the disks at the installed system's first boot: what it will
//! destroy, what it expects to find, and where it would fail.

mod names;
mod nodes;

use std::collections::HashMap;
use std::ops::Range;

use anyhow::Result;

use glowplug_ignition::model::{Disk, Filesystem, Luks, Raid, Section, Storage};

use super::desired::DesiredContent;
use super::layers::{Disks, INSTALL, Layer, PlannedDisk, Reuse};
use super::plan::{Action, StoragePlan};
use crate::disk::gpt::{Partition, Table};
use crate::disk::names::BOOT_DISK;
use crate::disk::operations::{Cause, Impact, Operation};
use crate::disk::probe::Content;
use crate::storage::section;

pub struct FirstBoot {
    pub operations: Vec<Operation>,
    pub reused: Vec<Reuse>,
    /// The reasons why the first boot would fail.
    pub failures: Vec<String>,
    /// The install disk's table, including the partitions that the config requests on `BOOT_DISK`.
    pub table: Table,
    disks: Disks,
    kept: Vec<Partition>,
    /// What each layer will hold, for the layers whose content a snippet or the config determines.
    planned_content: HashMap<Layer, Option<Content>>,
    /// The layers that the config puts something on.
    used_layers: Vec<Layer>,
    /// The number of arrays that the snippets define. They come first in `disks`.
    snippet_array_count: usize,
    /// Whether the system moves itself onto filesystems that the config creates. If so, the image's
    /// partitions may be removed.
    moves_system: bool,
    /// Whether the config names a disk that cannot be found at install time.
    has_unknown_disks: bool,
}

/// A layer that a device name may refer to.
#[derive(Clone, Copy)]
struct Candidate {
    layer: Layer,
    /// Whether the name certainly refers to this layer. A guess is enough to protect data, but not
    /// enough to report that the boot would fail.
    is_certain: bool,
}

impl FirstBoot {
    /// `cleared` holds the disks of other installs, in the state that this install will leave them
    /// in.
    pub fn predict(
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
            operations: Vec::new(),
            reused: Vec::new(),
            failures: Vec::new(),
            table: plan.install.table.clone(),
            snippet_array_count: disks.arrays.len(),
            disks,
            kept: plan.install.kept.clone(),
            planned_content: plan.planned_content.clone(),
            used_layers: Vec::new(),
        };
        for (wanted, (step, _)) in plan.storage.filesystems.iter().zip(&plan.filesystems) {
            if step.action != Action::Reuse {
                boot.add_option_devices(&wanted.options, Cause::Snippet("options"))?;
            }
        }
        // If the installed system has no `BOOT_DISK` link, the install creates those partitions
        // itself.
        let is_made_now = |disk: &&Disk| disk.device == BOOT_DISK && layout.moves_to.is_none();
        let (on_boot_disk, others): (Vec<_>, Vec<_>) = config.disks.iter().partition(is_made_now);
        on_boot_disk
            .into_iter()
            .try_for_each(|wanted| boot.partition(config, wanted))?;
        boot.table.partitions = boot.disks.all[INSTALL].partitions().to_vec();
        others
            .into_iter()
            .try_for_each(|wanted| boot.partition(config, &with_explicit_bounds(wanted)))?;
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
        boot.add_unformatted(&plan.install.table.partitions)?;
        Ok(boot)
    }

    /// Returns every disk that the config or a snippet names.
    pub fn disks(&self) -> &[PlannedDisk] {
        &self.disks.all
    }

    /// Returns the install disk's future partitions, apart from the image's. They must not contain
    /// old signatures.
    pub fn partitions(&self) -> Vec<Range<u64>> {
        let is_new = |partition: &&Partition| {
            self.disks
                .image_partitions
                .iter()
                .all(|in_image| in_image.range.start != partition.range.start)
        };
        self.disks.all[INSTALL]
            .partitions()
            .iter()
            .filter(is_new)
            .map(|partition| partition.range.clone())
            .collect()
    }

    fn partition(&mut self, config: &Storage, wanted: &Disk) -> Result<()> {
        let resolved = self.disk_candidate(&wanted.device)?;
        let Some(Candidate {
            layer: Layer::OnDisk(index, None),
            is_certain,
        }) = resolved
        else {
            self.has_unknown_disks = true;
            return Ok(());
        };
        let disk = &mut self.disks.all[index];
        let before = disk.partitions().to_vec();
        disk.wipes_table = false;
        let outcome = disk.partition(wanted);
        self.operations
            .extend(disk.table_operations(&before, Cause::FirstBoot)?);
        let survives = |number: u32| {
            let old = before.iter().find(|old| old.number == number);
            disk.partitions()
                .iter()
                .any(|new| new.number == number && old.is_some_and(|old| new.covers(&old.range)))
        };
        self.planned_content.retain(|layer, _| match *layer {
            Layer::OnDisk(disk_index, Some(number)) if disk_index == index => survives(number),
            _ => true,
        });
        match outcome {
            _ if index != INSTALL => {}
            Err(error) if is_certain => self
                .failures
                .push(format!("the disk {}: {error:#}", wanted.device)),
            Ok(()) if self.moves_system => {}
            Ok(()) if is_certain && wanted.wipe_table => self.failures.push(format!(
                "{} is the install disk, and wipe_table would remove its partitions from under the \
                 running system; remove wipe_table",
                wanted.device
            )),
            // The name was probably guessed wrongly, so the install disk's table is restored.
            _ if wanted.wipe_table => disk.table = Some(self.table.clone()),
            Ok(()) if is_certain => self.check_image_partitions(&before, config),
            _ => {}
        }
        Ok(())
    }

    /// Checks that the config keeps the image's partitions that the system needs to boot. The root
    /// partition must either stay intact or be recreated.
    fn check_image_partitions(&mut self, before: &[Partition], config: &Storage) {
        let (layout, now) = (self.disks.layout, self.disks.all[INSTALL].partitions());
        let by_name = format!("label/{}", layout.root);
        for old in before.iter().filter(|old| {
            self.disks
                .image_partitions
                .iter()
                .any(|in_image| in_image.guid == old.guid)
        }) {
            let is_moved = now.iter().all(|new| new.range.start != old.range.start);
            let remakes = |filesystem: &Filesystem| {
                (filesystem.label == layout.root || filesystem.device.ends_with(&by_name))
                    && (filesystem.wipe_filesystem
                        || is_moved
                        || filesystem.device.starts_with("/dev/mapper/"))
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

    /// If the config creates a filesystem with the label of one of the image's filesystems, it must
    /// also replace that filesystem.
    fn check_labels(&mut self, config: &Storage) {
        let disk = &self.disks.all[INSTALL];
        if self.has_unknown_disks && !disk.target.is_hardware() {
            return;
        }
        let layout = self.disks.layout;
        for label in layout
            .unique_labels
            .iter()
            .filter(|label| **label != layout.root)
        {
            let is_made = section::recreates_label(config, label);
            let is_kept = |partition: &Partition| {
                partition.label == *label
                    && self.disks.image_partitions.contains(partition)
                    && !self
                        .used_layers
                        .contains(&Layer::OnDisk(INSTALL, Some(partition.number)))
            };
            if is_made && disk.partitions().iter().any(is_kept) {
                self.failures.push(format!(
                    "it makes a second filesystem labelled {label}; the install disk must be one of a mirror's devices"
                ));
            }
        }
    }

    /// Ignition always recreates an array. The data survives if the old array was created the same
    /// way.
    fn array(&mut self, config: &Storage, wanted: &Raid) -> Result<()> {
        let mut members = Vec::new();
        for name in &wanted.devices {
            for Candidate { layer, .. } in self.devices(name, Some("RAID array"))? {
                let content = self.content(layer)?;
                if content
                    .as_ref()
                    .is_some_and(|content| content.kind == "md RAID")
                    && !section::wipes_array(config, &wanted.name)
                {
                    self.add_reuse(layer, name, "the array", "wipe_filesystem");
                }
                self.add_operation(Impact::Erase, "RAID array", name, content, layer);
                members.push(layer);
            }
        }
        self.disks.arrays.push((wanted.name.clone(), members));
        Ok(())
    }

    fn volume(&mut self, wanted: &Luks) -> Result<()> {
        let desired = DesiredContent::of_volume(wanted);
        let devices = self.devices(
            &wanted.device,
            wanted.wipe_volume.then_some(desired.wipe_setting),
        )?;
        let can_reuse = wanted.key_file.source.is_some() && !wanted.has(Luks::clevis);
        for &candidate in &devices {
            if !can_reuse
                && !desired.wipes
                && self.is_cleared(candidate.layer)
                && !self.holds_image_data(candidate.layer)
            {
                self.planned_content.insert(candidate.layer, None);
            }
            if self.predict_format(candidate, &wanted.device, &desired)?
                && candidate.is_certain
                && (!can_reuse || self.is_luks_1(candidate.layer)?)
            {
                self.failures.push(format!(
                    "{} holds LUKS, which Ignition reuses only in version 2, with a key file and \
                     no clevis; change that, or set wipe_volume",
                    wanted.device
                ));
            }
        }
        // A name that may refer to several layers is modelled as an array of all of them.
        let layer = match devices[..] {
            [only] => only.layer,
            _ => {
                self.disks.arrays.push((
                    String::new(),
                    devices.iter().map(|device| device.layer).collect(),
                ));
                Layer::Raid(self.disks.arrays.len() - 1)
            }
        };
        // If a snippet set up the same volume, the volume still holds what the snippet put in it.
        let earlier = self
            .disks
            .volumes
            .iter()
            .position(|(_, underlying)| *underlying == layer && !wanted.wipe_volume);
        let inside = earlier.and_then(|earlier| self.planned_content.remove(&Layer::Luks(earlier)));
        self.planned_content
            .extend(inside.map(|content| (Layer::Luks(self.disks.volumes.len()), content)));
        self.disks.volumes.push((wanted.name.clone(), layer));
        Ok(())
    }

    fn filesystem(&mut self, config: &Storage, index: usize, wanted: &Filesystem) -> Result<()> {
        let desired = DesiredContent::of(wanted, self.disks.layout);
        for candidate in self.devices(
            &wanted.device,
            wanted.wipe_filesystem.then_some(desired.wipe_setting),
        )? {
            if !desired.kind.is_empty() {
                self.predict_format(candidate, &wanted.device, &desired)?;
            }
            if self.planned_content.contains_key(&candidate.layer) {
                self.add_option_devices(&wanted.options, Cause::FirstBoot("options"))?;
            } else if self.disks.image_partition_at(candidate.layer).is_none() {
                self.add_nodes(config, index, candidate);
            }
        }
        Ok(())
    }

    /// If the config creates a partition and puts nothing on it, the user expects the partition's
    /// old content to still be there.
    fn add_unformatted(&mut self, before: &[Partition]) -> Result<()> {
        for new in self.disks.all[INSTALL].partitions().to_vec() {
            let layer = Layer::OnDisk(INSTALL, Some(new.number));
            let is_unformatted = !self.used_layers.contains(&layer)
                && !self.holds_image_data(layer)
                && !before.iter().any(|old| old.range.start == new.range.start);
            if is_unformatted && let Some(content) = self.content(layer)? {
                let what =
                    format!("{content} on partition {new}, which the Ignition config makes again");
                let reuse = self.disks.reuse(layer, what, "wipe_filesystem");
                self.reused.extend(reuse.is_whole.then_some(reuse));
            }
        }
        Ok(())
    }

    /// Records the devices named in mkfs options, such as an external journal, because mkfs formats
    /// those too.
    fn add_option_devices(&mut self, options: &[String], cause: Cause) -> Result<()> {
        let words = options.iter().flat_map(|option| option.split([',', '=']));
        for name in words.filter(|word| word.starts_with("/dev/") && !word.ends_with("random")) {
            for Candidate { layer, .. } in self.candidates(name)? {
                let extents = self.disks.underlying(layer);
                self.operations.extend(
                    (!extents.is_empty())
                        .then(|| Operation::new(Impact::Format, cause, name, extents)),
                );
            }
        }
        Ok(())
    }

    fn is_luks_1(&self, layer: Layer) -> Result<bool> {
        let extent = self
            .disks
            .extent(layer)
            .filter(|_| !self.planned_content.contains_key(&layer));
        extent.map_or(Ok(false), |extent| {
            Ok(extent.disk.read_at(extent.range.start + 6, 2)? == [0, 1])
        })
    }

    /// Applies Ignition's rules for a filesystem or a LUKS volume, and returns whether existing
    /// content is reused.
    fn predict_format(
        &mut self,
        Candidate { layer, is_certain }: Candidate,
        name: &str,
        desired: &DesiredContent<'_>,
    ) -> Result<bool> {
        let content = self.content(layer)?;
        let is_known =
            matches!(layer, Layer::OnDisk(..)) || self.planned_content.contains_key(&layer);
        if desired.wipes && is_certain && !self.moves_system {
            self.check_wipe(layer);
        }
        if desired.wipes || content.is_none() {
            self.failures.extend(
                desired
                    .check_uuid()
                    .err()
                    .map(|error| format!("{name}: {error}")),
            );
        }
        match content {
            _ if desired.wipes => {
                self.add_operation(Impact::Erase, desired.wipe_setting, name, content, layer)
            }
            // The labels and UUIDs in the image are not known until the image has been written.
            Some(content) if self.holds_image_data(layer) => {
                if is_certain
                    && content.label == self.disks.layout.root
                    && content.kind != desired.kind
                {
                    self.failures
                        .push(format!("{name}: {}", desired.mismatch(&content)));
                }
                return Ok(false);
            }
            Some(content) if desired.is_satisfied_by(&content) => {
                self.add_reuse(layer, name, &content.to_string(), desired.wipe_setting);
                return Ok(true);
            }
            Some(content) if !self.is_cleared(layer) => {
                self.failures
                    .extend(is_certain.then(|| format!("{name}: {}", desired.mismatch(&content))));
                return Ok(false);
            }
            _ if is_known => self.add_operation(Impact::Format, "format", name, None, layer),
            // The content cannot be inspected, and Ignition formats the device only if it
            // recognises nothing on it.
            _ => {
                if matches!(layer, Layer::Raid(index) if index < self.snippet_array_count) {
                    self.add_reuse(layer, name, "the array", desired.wipe_setting);
                }
                return Ok(false);
            }
        }
        self.planned_content
            .insert(layer, desired.planned_content());
        Ok(false)
    }

    /// Records a failure if the layer being wiped is a partition that the system needs to boot.
    fn check_wipe(&mut self, layer: Layer) {
        let layout = self.disks.layout;
        let is_needed = |partition: &&Partition| {
            layout.needed.contains(&partition.label.as_str())
                && layout.any_format != Some(&partition.label)
        };
        if let Some(needed) = self.disks.image_partition_at(layer).filter(is_needed) {
            self.failures.push(format!(
                "it wipes the image's partition {needed}, which the system needs to boot; remove that wipe"
            ));
        }
    }

    /// Returns the layer's content as Ignition sees it. Ignition treats a device that holds only a
    /// partition table as blank.
    fn content(&self, layer: Layer) -> Result<Option<Content>> {
        let on_disk = || {
            Ok(self
                .disks
                .content(layer)?
                .filter(|content| !content.is_table()))
        };
        self.planned_content
            .get(&layer)
            .map_or_else(on_disk, |planned_content| Ok(planned_content.clone()))
    }

    fn holds_image_data(&self, layer: Layer) -> bool {
        self.disks.image_partition_at(layer).is_some() && !self.planned_content.contains_key(&layer)
    }

    /// Whether the install removes the layer's current content, unless the config reuses it.
    fn is_cleared(&self, layer: Layer) -> bool {
        let start = self.disks.extent(layer).map(|extent| extent.range.start);
        matches!(layer, Layer::OnDisk(INSTALL, _))
            && !self.planned_content.contains_key(&layer)
            && self.kept.iter().all(|kept| Some(kept.range.start) != start)
    }

    fn add_operation(
        &mut self,
        harm: Impact,
        setting: &'static str,
        name: &str,
        content: Option<Content>,
        layer: Layer,
    ) {
        let holds = content
            .map(|content| format!(", which holds {content}"))
            .unwrap_or_default();
        self.operations.push(Operation::new(
            harm,
            Cause::FirstBoot(setting),
            format!("{name}{holds}"),
            self.disks.underlying(layer),
        ));
    }

    fn add_reuse(&mut self, layer: Layer, name: &str, content: &str, wipe_setting: &'static str) {
        if !self.planned_content.contains_key(&layer) {
            let what = format!("{content} on {name}, which the Ignition config would reuse");
            self.reused
                .push(self.disks.reuse(layer, what, wipe_setting));
        }
    }
}

/// Sets a missing start or size to 0 in entries that may be wiped, because newer Ignition compares
/// those values even if the config omits them.
fn with_explicit_bounds(wanted: &Disk) -> Disk {
    let mut disk = wanted.clone();
    for entry in disk
        .partitions
        .iter_mut()
        .filter(|entry| entry.wipe_partition_entry)
    {
        entry.start_mib.get_or_insert(0);
        entry.size_mib.get_or_insert(0);
    }
    disk
}
