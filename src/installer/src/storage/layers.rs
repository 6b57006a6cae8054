//! The disks that configs touch, with the tables that they will have, and what each device name
//! will mean once those are written.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use glowplug_ignition::model;

use super::layout::Layout;
use super::partitions;
use super::stack_names::{is_array_name, is_volume_name};
use crate::disk::acts::{Act, Cause, Extent, Harm};
use crate::disk::footprint::Footprint;
use crate::disk::gpt::{Partition, Table};
use crate::disk::inventory::Machine;
use crate::disk::names::{self, Spot};
use crate::disk::probe::{self, Found};
use crate::disk::tag::{self, Tag};
use crate::disk::target::{Access, Target};

/// The install disk's index.
pub const INSTALL: usize = 0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Layer {
    /// A disk by its index, and perhaps one of its partitions by number.
    OnDisk(usize, Option<u32>),
    /// By their index in `Disks`.
    Raid(usize),
    Luks(usize),
}

#[derive(Clone)]
pub struct PlannedDisk {
    pub target: Arc<Target>,
    /// The name that a config first gave it.
    pub name: String,
    pub old_table: Option<Table>,
    pub table: Option<Table>,
    pub wipes_table: bool,
}

#[derive(Clone)]
pub struct Disks {
    pub all: Vec<PlannedDisk>,
    /// Each one's name, and what it lies on.
    pub arrays: Vec<(String, Vec<Layer>)>,
    pub volumes: Vec<(String, Layer)>,
    /// The image's partitions.
    pub shipped: Vec<Partition>,
    pub layout: &'static Layout,
    pub machine: Machine,
    /// None where disks are only looked at.
    pub access: Option<Access>,
}

impl PlannedDisk {
    pub fn as_it_is(target: Arc<Target>, name: &str) -> Result<Self> {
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
                    "it has no sound GPT, but holds {}; set wipe_table to erase that",
                    holds.join(", ")
                );
                Table::blank(target.sector_size.unwrap_or(512), target.size)?
            }
        };
        table.partitions = partitions::apply(&table, &wanted.partitions)?;
        self.table = Some(table);
        Ok(())
    }

    /// What becomes of the table, and of each of `before` that does not stay as it is or grow.
    pub fn table_acts(
        &self,
        before: &[Partition],
        cause: fn(&'static str) -> Cause,
    ) -> Result<Vec<Act>> {
        let (target, name) = (&self.target, self.target.describe());
        let cause = cause(if self.wipes_table {
            "wipe_table"
        } else {
            "change to partitions"
        });
        let act =
            |harm, what, ranges: Vec<_>| Act::new(harm, cause, what, Extent::all(target, ranges));
        let mut acts = Vec::new();
        if self.wipes_table || self.partitions() != before {
            let sectors = self
                .table
                .as_ref()
                .map_or_else(|| target.table_sectors(), |table| Ok(table.copies().into()));
            let harm = if self.wipes_table {
                Harm::Erase
            } else {
                Harm::Relist
            };
            acts.push(act(
                harm,
                format!("the partition table of {name}"),
                sectors?,
            ));
        }
        for old in before {
            let harm = match self.partitions().iter().find(|new| new.covers(&old.range)) {
                Some(new) if new.guid == old.guid && !self.wipes_table => continue,
                Some(_) => Harm::Relist,
                None => Harm::Erase,
            };
            acts.push(act(
                harm,
                format!("partition {old} of {name}"),
                vec![old.range.clone()],
            ));
        }
        for (what, range) in self.wiped_without_gpt()? {
            let is_covered = self.partitions().iter().any(|new| new.covers(&range));
            let harm = if is_covered {
                Harm::Relist
            } else {
                Harm::Erase
            };
            acts.push(act(harm, format!("{what} of {name}"), vec![range]));
        }
        Ok(acts)
    }

    /// What `wipe_table` removes from a disk that has no GPT.
    fn wiped_without_gpt(&self) -> Result<Vec<(String, Range<u64>)>> {
        let target = &self.target;
        if !self.wipes_table || self.old_table.is_some() {
            return Ok(Vec::new());
        }
        let listed = probe::mbr_partitions(target)?
            .into_iter()
            .map(|(it, range)| (format!("partition {it}"), range));
        let whole = probe::identify(target, 0..target.size)?.filter(|found| !found.is_table());
        Ok(listed
            .chain(whole.map(|found| (found.to_string(), 0..target.size)))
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
            shipped,
            layout,
            machine,
            access: Some(access),
        }
    }

    /// The index of a whole disk, which is opened if it is new.
    pub fn whole(&mut self, name: &str) -> Result<usize> {
        let spot = self.spot(name)?;
        ensure!(
            spot.partition.is_none(),
            "it is a partition, not a whole disk"
        );
        self.open(&spot.disk, name)
    }

    pub fn spot(&self, name: &str) -> Result<Spot> {
        match names::on_boot_disk(name) {
            Some(partition) => Ok(Spot {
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
        let mut target = Target::examine(&self.machine, path)?;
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
            .push(PlannedDisk::as_it_is(Arc::new(target), name)?);
        Ok(self.all.len() - 1)
    }

    /// The array or volume of the plan that bears the name.
    pub fn stacked(&self, name: &str) -> Option<Layer> {
        let array = self
            .arrays
            .iter()
            .rposition(|(own, _)| is_array_name(name, own));
        let volume = self
            .volumes
            .iter()
            .rposition(|(own, _)| is_volume_name(name, own));
        array.map(Layer::Raid).or(volume.map(Layer::Luks))
    }

    /// What `name` will be once the partitions, arrays and volumes planned so far exist.
    pub fn resolve(&mut self, name: &str) -> Result<Layer> {
        if let Some(layer) = self.stacked(name) {
            return Ok(layer);
        }
        let spot = match tag::parse(name) {
            None => self.spot(name)?,
            Some((tag, value)) => names::only(self.tagged(tag, &value, true)?, name)?,
        };
        let layer = Layer::OnDisk(self.open(&spot.disk, name)?, spot.partition);
        self.extent(layer)
            .context("the disk has no such partition, and no snippet makes it")?;
        Ok(layer)
    }

    /// What the plan has is meant, even if a stranger on another disk bears the same name.
    pub fn tagged(&self, tag: Tag, value: &str, looks_further: bool) -> Result<Vec<Spot>> {
        let mut spots = Vec::new();
        for (index, disk) in self.all.iter().enumerate() {
            let bears = |range: Range<u64>| {
                anyhow::Ok(
                    probe::identify(&disk.target, range)?
                        .is_some_and(|found| found.bears(tag, value)),
                )
            };
            for partition in disk.partitions() {
                let is_shipped = self
                    .shipped_at(Layer::OnDisk(index, Some(partition.number)))
                    .is_some();
                // The image's filesystems are labelled as their partitions are.
                let is_new = is_shipped
                    || (index == INSTALL
                        && !disk
                            .old_partitions()
                            .iter()
                            .any(|old| old.guid == partition.guid));
                let is_images = is_new && tag == Tag::Label && partition.label == value;
                if partition.bears(tag, value)
                    || is_images
                    || (!is_shipped && bears(partition.range.clone())?)
                {
                    spots.push(Spot {
                        disk: disk.target.path.clone(),
                        partition: Some(partition.number),
                    });
                }
            }
            if index != INSTALL && bears(0..disk.target.size)? {
                spots.push(Spot {
                    disk: disk.target.path.clone(),
                    partition: None,
                });
            }
        }
        if spots.is_empty() && looks_further {
            spots = names::tagged(&self.machine, tag, value, &|disk| {
                self.index_of(&disk.path()).is_none()
            });
        }
        Ok(spots)
    }

    /// The bytes of a layer that lies directly on a disk.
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

    /// The bytes beneath any layer.
    pub fn beneath(&self, layer: Layer) -> Vec<Extent> {
        match layer {
            Layer::OnDisk(..) => Vec::from_iter(self.extent(layer)),
            Layer::Raid(index) => self.arrays[index]
                .1
                .iter()
                .flat_map(|&member| self.beneath(member))
                .collect(),
            Layer::Luks(index) => self.beneath(self.volumes[index].1),
        }
    }

    /// The image's partition whose data the layer starts with.
    pub fn shipped_at(&self, layer: Layer) -> Option<&Partition> {
        let extent = self
            .extent(layer)
            .filter(|_| matches!(layer, Layer::OnDisk(INSTALL, Some(_))))?;
        self.shipped
            .iter()
            .find(|partition| partition.range.start == extent.range.start)
    }

    /// What a layer that lies directly on a disk holds now, or will hold from the image.
    pub fn content(&self, layer: Layer) -> Result<Option<Found>> {
        let (Some(Extent { disk, range }), Layer::OnDisk(index, number)) =
            (self.extent(layer), layer)
        else {
            return Ok(None);
        };
        if let Some(Partition { label, .. }) = self.shipped_at(layer) {
            let known = self.layout.formats.iter().find(|(known, _)| known == label);
            let kind = known.map_or("the image's data", |(_, format)| format);
            return Ok(Some(Found {
                kind,
                label: label.clone(),
                uuid: String::new(),
            }));
        }
        let is_wiped_table =
            |found: &Found| number.is_none() && self.all[index].wipes_table && found.is_table();
        Ok(probe::identify(&disk, range)?.filter(|found| !is_wiped_table(found)))
    }

    /// That a config counts on what is at `layer`, which reaches as far as the old partition there
    /// did.
    pub fn reuse(&self, layer: Layer, what: String, wipe_setting: &'static str) -> Reuse {
        let mut reuse = Reuse {
            what,
            wipe_setting,
            extents: self.beneath(layer),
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

/// Data that a config would use as it is.
pub struct Reuse {
    pub what: String,
    /// The setting that would give it up.
    pub wipe_setting: &'static str,
    pub extents: Vec<Extent>,
    /// Whether the config's partition has room for all of it.
    pub is_whole: bool,
}
