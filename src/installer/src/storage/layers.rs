//! Tracks the disks that configs touch, the partition tables that they will have, and what each
//! device name will refer to once those tables are written.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use glowplug_ignition::model;

use super::layout::Layout;
use super::partitions;
use super::stack_names::{is_array_name, is_volume_name};
use crate::disk::footprint::Footprint;
use crate::disk::gpt::{Partition, Table};
use crate::disk::inventory::Machine;
use crate::disk::names::{self, DiskLocation};
use crate::disk::operations::{Cause, Extent, Impact, Operation};
use crate::disk::probe::{self, Content};
use crate::disk::tag::{self, Tag};
use crate::disk::target::{Access, Target};

/// The index of the install disk in `Disks::all`.
pub const INSTALL: usize = 0;

/// A device that can hold data: a disk, a partition, an array or an encrypted volume.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Layer {
    /// A disk's index, and optionally the number of one of its partitions.
    OnDisk(usize, Option<u32>),
    /// An index into `Disks::arrays`.
    Raid(usize),
    /// An index into `Disks::volumes`.
    Luks(usize),
}

#[derive(Clone)]
pub struct PlannedDisk {
    pub target: Arc<Target>,
    /// The first name by which a config referred to the disk.
    pub name: String,
    pub old_table: Option<Table>,
    pub table: Option<Table>,
    pub wipes_table: bool,
}

#[derive(Clone)]
pub struct Disks {
    pub all: Vec<PlannedDisk>,
    /// Each array's name and its members.
    pub arrays: Vec<(String, Vec<Layer>)>,
    /// Each encrypted volume's name and the layer that stores it.
    pub volumes: Vec<(String, Layer)>,
    /// The image's partitions.
    pub image_partitions: Vec<Partition>,
    pub layout: &'static Layout,
    pub machine: Machine,
    /// How disks are opened, or `None` if they are only inspected.
    pub access: Option<Access>,
}

impl PlannedDisk {
    pub fn unchanged(target: Arc<Target>, name: &str) -> Result<Self> {
        let table = target.table()?;
        Ok(Self {
            target,
            name: name.to_owned(),
            old_table: table.clone(),
            table,
            wipes_table: false,
        })
    }

    pub fn partitions(&self) -> &[Partition] {
        self.table.as_ref().map_or(&[], |table| &table.partitions)
    }

    pub fn old_partitions(&self) -> &[Partition] {
        self.old_table
            .as_ref()
            .map_or(&[], |table| &table.partitions)
    }

    pub fn table_changes(&self) -> bool {
        self.wipes_table || self.partitions() != self.old_partitions()
    }

    pub fn partition(&mut self, wanted: &model::Disk) -> Result<()> {
        if wanted.wipe_table {
            (self.wipes_table, self.table) = (true, None);
        }
        if wanted.partitions.is_empty() {
            return Ok(());
        }
        let target = &self.target;
        let mut table = match &self.table {
            Some(table) => table.for_disk(target.size),
            None => {
                let holds = probe::contents(target, 0..target.size)?;
                ensure!(
                    self.wipes_table || holds.is_empty(),
                    "it has no valid GPT, but holds {}; set wipe_table to erase that",
                    holds.join(", ")
                );
                Table::blank(target.sector_size.unwrap_or(512), target.size)?
            }
        };
        table.partitions = partitions::apply(&table, &wanted.partitions)?;
        self.table = Some(table);
        Ok(())
    }

    /// Returns the operations on the partition table, and on each partition in `before` that
    /// neither stays the same nor grows.
    pub fn table_operations(
        &self,
        before: &[Partition],
        cause: fn(&'static str) -> Cause,
    ) -> Result<Vec<Operation>> {
        let (target, name) = (&self.target, self.target.describe());
        let cause = cause(if self.wipes_table {
            "wipe_table"
        } else {
            "change to partitions"
        });
        let operation = |harm, what, ranges: Vec<_>| {
            Operation::new(harm, cause, what, Extent::all(target, ranges))
        };
        let mut operations = Vec::new();
        if self.wipes_table || self.partitions() != before {
            let sectors = self
                .table
                .as_ref()
                .map_or_else(|| target.table_sectors(), |table| Ok(table.copies().into()));
            let harm = if self.wipes_table {
                Impact::Erase
            } else {
                Impact::Relist
            };
            operations.push(operation(
                harm,
                format!("the partition table of {name}"),
                sectors?,
            ));
        }
        for old in before {
            let harm = match self.partitions().iter().find(|new| new.covers(&old.range)) {
                Some(new) if new.guid == old.guid && !self.wipes_table => continue,
                Some(_) => Impact::Relist,
                None => Impact::Erase,
            };
            operations.push(operation(
                harm,
                format!("partition {old} of {name}"),
                vec![old.range.clone()],
            ));
        }
        for (what, range) in self.wiped_without_gpt()? {
            let is_covered = self.partitions().iter().any(|new| new.covers(&range));
            let harm = if is_covered {
                Impact::Relist
            } else {
                Impact::Erase
            };
            operations.push(operation(harm, format!("{what} of {name}"), vec![range]));
        }
        Ok(operations)
    }

    /// Lists what `wipe_table` removes from a disk that has no GPT.
    fn wiped_without_gpt(&self) -> Result<Vec<(String, Range<u64>)>> {
        let target = &self.target;
        if !self.wipes_table || self.old_table.is_some() {
            return Ok(Vec::new());
        }
        let listed = probe::mbr_partitions(target)?
            .into_iter()
            .map(|(description, range)| (format!("partition {description}"), range));
        let whole = probe::identify(target, 0..target.size)?.filter(|content| !content.is_table());
        Ok(listed
            .chain(whole.map(|content| (content.to_string(), 0..target.size)))
            .collect())
    }
}

impl Disks {
    pub fn new(
        machine: &Machine,
        access: Access,
        install: PlannedDisk,
        shipped: &[Partition],
        layout: &'static Layout,
    ) -> Self {
        let (machine, shipped) = (machine.clone(), shipped.to_vec());
        Self {
            all: vec![install],
            arrays: Vec::new(),
            volumes: Vec::new(),
            image_partitions: shipped,
            layout,
            machine,
            access: Some(access),
        }
    }

    /// Returns the index of a whole disk, opening the disk on first use.
    pub fn open_whole_disk(&mut self, name: &str) -> Result<usize> {
        let spot = self.locate(name)?;
        ensure!(
            spot.partition.is_none(),
            "it is a partition, not a whole disk"
        );
        self.open(&spot.disk, name)
    }

    pub fn locate(&self, name: &str) -> Result<DiskLocation> {
        match names::on_boot_disk(name) {
            Some(partition) => Ok(DiskLocation {
                disk: self.all[INSTALL].target.path.clone(),
                partition,
            }),
            None => names::locate(&self.machine, Path::new(name)),
        }
    }

    pub fn index_of(&self, path: &Path) -> Option<usize> {
        let footprint = Footprint::of(&self.machine, path)?;
        self.all
            .iter()
            .position(|disk| disk.target.footprint.is_same(&footprint))
    }

    pub fn open(&mut self, path: &Path, name: &str) -> Result<usize> {
        if let Some(index) = self.index_of(path) {
            return Ok(index);
        }
        let mut target = Target::open_for_planning(&self.machine, path)?;
        if let Some(access) = self.access {
            if let Some(other) = self
                .all
                .iter()
                .find(|disk| disk.target.footprint.overlaps(&target.footprint))
            {
                bail!(
                    "it shares its storage with {}; name a partition of that instead",
                    other.name
                );
            }
            target = names::open(&self.machine, path, access)?;
        }
        self.all
            .push(PlannedDisk::unchanged(Arc::new(target), name)?);
        Ok(self.all.len() - 1)
    }

    /// Returns the planned array or volume that `name` refers to.
    pub fn stacked(&self, name: &str) -> Option<Layer> {
        let array = self
            .arrays
            .iter()
            .rposition(|(array, _)| is_array_name(name, array));
        let volume = self
            .volumes
            .iter()
            .rposition(|(volume, _)| is_volume_name(name, volume));
        array.map(Layer::Raid).or(volume.map(Layer::Luks))
    }

    /// Resolves `name` to a layer, as if the partitions, arrays and volumes planned so far already
    /// existed.
    pub fn resolve(&mut self, name: &str) -> Result<Layer> {
        if let Some(layer) = self.stacked(name) {
            return Ok(layer);
        }
        let spot = match tag::parse(name) {
            None => self.locate(name)?,
            Some((tag, value)) => names::require_unique(self.tagged(tag, &value, true)?, name)?,
        };
        let layer = Layer::OnDisk(self.open(&spot.disk, name)?, spot.partition);
        self.extent(layer)
            .context("the disk has no such partition, and no snippet makes it")?;
        Ok(layer)
    }

    /// Finds the devices that have the tag. A match on a planned disk wins, even if an unrelated
    /// disk has the same tag.
    pub fn tagged(
        &self,
        tag: Tag,
        value: &str,
        searches_other_disks: bool,
    ) -> Result<Vec<DiskLocation>> {
        let mut locations = Vec::new();
        for (index, disk) in self.all.iter().enumerate() {
            let content_has_tag = |range: Range<u64>| {
                anyhow::Ok(
                    probe::identify(&disk.target, range)?
                        .is_some_and(|content| content.has_tag(tag, value)),
                )
            };
            for partition in disk.partitions() {
                let is_from_image = self
                    .image_partition_at(Layer::OnDisk(index, Some(partition.number)))
                    .is_some();
                // Each of the image's filesystems has the same label as its partition.
                let is_new = is_from_image
                    || (index == INSTALL
                        && !disk
                            .old_partitions()
                            .iter()
                            .any(|old| old.guid == partition.guid));
                let matches_new_label = is_new && tag == Tag::Label && partition.label == value;
                if partition.has_tag(tag, value)
                    || matches_new_label
                    || (!is_from_image && content_has_tag(partition.range.clone())?)
                {
                    locations.push(DiskLocation {
                        disk: disk.target.path.clone(),
                        partition: Some(partition.number),
                    });
                }
            }
            if index != INSTALL && content_has_tag(0..disk.target.size)? {
                locations.push(DiskLocation {
                    disk: disk.target.path.clone(),
                    partition: None,
                });
            }
        }
        if locations.is_empty() && searches_other_disks {
            locations = names::tagged(&self.machine, tag, value, &|disk| {
                self.index_of(&disk.path()).is_none()
            });
        }
        Ok(locations)
    }

    /// Returns the byte range of a layer that is a disk or a partition.
    pub fn extent(&self, layer: Layer) -> Option<Extent> {
        let Layer::OnDisk(index, number) = layer else {
            return None;
        };
        let disk = &self.all[index];
        let range = match number {
            Some(number) => disk
                .partitions()
                .iter()
                .find(|partition| partition.number == number)?
                .range
                .clone(),
            None => 0..disk.target.size,
        };
        Some(Extent::new(&disk.target, range))
    }

    /// Returns the disk ranges that store a layer of any kind.
    pub fn underlying(&self, layer: Layer) -> Vec<Extent> {
        match layer {
            Layer::OnDisk(..) => Vec::from_iter(self.extent(layer)),
            Layer::Raid(index) => self.arrays[index]
                .1
                .iter()
                .flat_map(|&member| self.underlying(member))
                .collect(),
            Layer::Luks(index) => self.underlying(self.volumes[index].1),
        }
    }

    /// Returns the image's partition that starts at the same offset as the layer.
    pub fn image_partition_at(&self, layer: Layer) -> Option<&Partition> {
        let extent = self
            .extent(layer)
            .filter(|_| matches!(layer, Layer::OnDisk(INSTALL, Some(_))))?;
        self.image_partitions
            .iter()
            .find(|partition| partition.range.start == extent.range.start)
    }

    /// Returns what a disk or partition holds now, or what it will hold once the image is written.
    pub fn content(&self, layer: Layer) -> Result<Option<Content>> {
        let (Some(Extent { disk, range }), Layer::OnDisk(index, number)) =
            (self.extent(layer), layer)
        else {
            return Ok(None);
        };
        if let Some(Partition { label, .. }) = self.image_partition_at(layer) {
            let known = self.layout.formats.iter().find(|(known, _)| known == label);
            let kind = known.map_or("the image's data", |(_, format)| format);
            return Ok(Some(Content {
                kind,
                label: label.clone(),
                uuid: String::new(),
            }));
        }
        let is_wiped_table = |content: &Content| {
            number.is_none() && self.all[index].wipes_table && content.is_table()
        };
        Ok(probe::identify(&disk, range)?.filter(|content| !is_wiped_table(content)))
    }

    /// Records that a config relies on the data at `layer`. If the old partition there was larger,
    /// the record covers all of the old partition.
    pub fn reuse(&self, layer: Layer, what: String, wipe_setting: &'static str) -> Reuse {
        let mut reuse = Reuse {
            what,
            wipe_setting,
            extents: self.underlying(layer),
            is_whole: true,
        };
        if let (Layer::OnDisk(index, Some(_)), [Extent { range, .. }]) =
            (layer, &mut reuse.extents[..])
        {
            let mut old = self.all[index]
                .old_partitions()
                .iter()
                .map(|old| &old.range);
            if let Some(old) = old.find(|old| old.start == range.start && old.end > range.end) {
                (*range, reuse.is_whole) = (old.clone(), false);
                reuse.what += " in a partition that is too small for it";
            }
        }
        reuse
    }
}

/// Existing data that a config would use as it is.
pub struct Reuse {
    pub what: String,
    /// The setting that would wipe the data instead.
    pub wipe_setting: &'static str,
    pub extents: Vec<Extent>,
    /// Whether the config's partition is large enough for all of the data.
    pub is_whole: bool,
}
