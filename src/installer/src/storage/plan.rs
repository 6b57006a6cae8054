//! Decides all that snippets will do, reading disks but writing none.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use glowplug_base::sys::loopdev::LoopDevice;
use glowplug_ignition::model::Storage;
use glowplug_ignition::resource;

use super::features::{self, Kernel};
use super::files::{self, Item};
use super::install_disk::InstallDisk;
use super::layers::{Disks, INSTALL, Layer, PlannedDisk, Reuse};
use super::layout::Layout;
use super::programs;
use super::stack_names;
use crate::disk::acts::{Act, Cause, Extent, Harm};
use crate::disk::gpt::{Partition, Table};
use crate::disk::inventory::Machine;
use crate::disk::probe::Found;
use crate::disk::target::Access;

pub struct StoragePlan {
    pub install: InstallDisk,
    /// All but the clearing of the install disk, and the image.
    pub acts: Vec<Act>,
    pub reused: Vec<Reuse>,
    pub(super) storage: Storage,
    pub(super) disks: Disks,
    /// These three follow the config's lists.
    pub(super) arrays: Vec<Array>,
    pub(super) volumes: Vec<Volume>,
    pub(super) filesystems: Vec<(Step, Vec<Item>)>,
    /// What each layer will hold, where a snippet decides that.
    pub(super) made: HashMap<Layer, Option<Found>>,
    /// What each device name is to be used for.
    pub(super) lines: Vec<String>,
    users: HashMap<Layer, String>,
}

/// What the install brings to its disk, apart from snippets.
pub struct Base<'a> {
    pub disk: PlannedDisk,
    pub image: &'a Table,
    pub layout: &'static Layout,
    pub kept: &'a [Partition],
    pub kernel: Kernel,
}

pub(super) enum Array {
    /// Its first bytes lie on the member `first`. A mirror's all do. It is rebuilt onto the members
    /// with the indexes in `added`.
    Existing {
        first: Option<Layer>,
        is_mirror: bool,
        added: Vec<usize>,
    },
    /// With what is done to whatever shows through it.
    New(Action),
}

pub(super) struct Volume {
    pub step: Step,
    pub key: Vec<u8>,
}

pub(super) struct Step {
    pub layer: Layer,
    pub action: Action,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Action {
    Make,
    Reuse,
    /// A new array over wiped members can show an old filesystem, which is reused if it matches.
    ReuseOrMake,
    /// What is there cannot be seen yet. It is reused if it matches, and never overwritten.
    ReuseOrFill,
}

impl StoragePlan {
    /// Whether a snippet asks for a filesystem with this label, but for the image's own.
    pub fn makes_label(&self, label: &str) -> bool {
        let mut all = self.storage.filesystems.iter().zip(&self.filesystems);
        all.any(|(wanted, (step, _))| {
            wanted.label == label && self.disks.shipped_at(step.layer).is_none()
        })
    }

    pub fn make(
        machine: &Machine,
        access: Access,
        base: Base<'_>,
        mut storage: Storage,
        remote: &resource::Remote<'_>,
    ) -> Result<Self> {
        let mut disks = Disks::new(
            machine,
            access,
            base.disk,
            &base.image.partitions,
            base.layout,
        );
        let mut on_install_disk = Vec::new();
        for wanted in &storage.disks {
            let partitioned = disks.whole(&wanted.device).and_then(|index| match index {
                INSTALL => {
                    on_install_disk.push(wanted);
                    Ok(())
                }
                _ => disks.all[index].partition(wanted),
            });
            partitioned.with_context(|| format!("the snippet's disk {}", wanted.device))?;
        }
        let own = &mut disks.all[INSTALL];
        let install = InstallDisk::new(
            base.image,
            base.layout.root,
            &own.target,
            base.kept,
            &on_install_disk,
        )
        .context("the install disk")?;
        (own.table, own.wipes_table) = (
            Some(install.table.clone()),
            on_install_disk.iter().any(|it| it.wipe_table),
        );

        let mut acts = install.acts.clone();
        for disk in &disks.all[1..] {
            acts.extend(disk.table_acts(disk.old_partitions(), Cause::Snippet)?);
        }
        let mut plan = Self {
            install,
            acts,
            reused: Vec::new(),
            storage: Storage::default(),
            disks,
            arrays: Vec::new(),
            volumes: Vec::new(),
            filesystems: Vec::new(),
            made: HashMap::new(),
            lines: Vec::new(),
            users: HashMap::new(),
        };
        plan.add_contents(&storage, remote)?;
        plan.settle_makers(&mut storage, base.kernel)?;
        Ok(Self { storage, ..plan })
    }

    /// Gives each new filesystem the options that the installed kernel needs, and tries them.
    fn settle_makers(&self, storage: &mut Storage, kernel: Kernel) -> Result<()> {
        for (wanted, (step, _)) in storage.filesystems.iter_mut().zip(&self.filesystems) {
            if step.action != Action::Reuse {
                let size = self
                    .disks
                    .extent(step.layer)
                    .map(|it| it.range.end - it.range.start);
                features::hold_to(wanted, kernel)
                    .and_then(|()| {
                        size.map_or(Ok(()), |size| programs::rehearse_filesystem(wanted, size))
                    })
                    .with_context(|| format!("the filesystem on {}", wanted.device))?;
            }
        }
        Ok(())
    }

    fn add_contents(&mut self, storage: &Storage, remote: &resource::Remote<'_>) -> Result<()> {
        for wanted in &storage.raid {
            self.add_array(storage, wanted)
                .with_context(|| format!("the array {}", wanted.name))?;
        }
        for wanted in &storage.luks {
            self.add_volume(storage, wanted, remote)
                .with_context(|| format!("the LUKS volume {}", wanted.name))?;
        }
        for (wanted, items) in
            storage
                .filesystems
                .iter()
                .zip(files::plan(storage, self.disks.layout, remote)?)
        {
            self.add_filesystem(storage, wanted, items)
                .with_context(|| format!("the filesystem on {}", wanted.device))?;
        }
        Ok(())
    }

    /// Every disk that is opened, the install disk first.
    pub fn disks(&self) -> impl Iterator<Item = &PlannedDisk> {
        self.disks.all.iter()
    }

    /// Resolves a name, for one use only.
    pub(super) fn claim(&mut self, storage: &Storage, name: &str) -> Result<Layer> {
        LoopDevice::check_available()?;
        let is_declared = storage
            .raid
            .iter()
            .any(|array| stack_names::is_array_name(name, &array.name))
            || storage
                .luks
                .iter()
                .any(|volume| stack_names::is_volume_name(name, &volume.name));
        ensure!(
            !is_declared || self.disks.stacked(name).is_some(),
            "{name} is made only after this"
        );
        let layer = self.disks.resolve(name)?;
        if let Layer::OnDisk(index, None) = layer {
            let disk = &self.disks.all[index];
            ensure!(
                index != INSTALL,
                "{name} is the install disk, so it clashes with the image; name one of its partitions"
            );
            let has_wanted_partitions = disk.table_changes() && !disk.partitions().is_empty();
            ensure!(
                !has_wanted_partitions,
                "{name} is used whole, but a snippet partitions it too"
            );
        }
        let overlaps = |other: &Layer| match (*other, layer) {
            (Layer::OnDisk(first, None), Layer::OnDisk(second, _))
            | (Layer::OnDisk(first, _), Layer::OnDisk(second, None)) => first == second,
            (other, layer) => other == layer,
        };
        if let Some((_, earlier)) = self.users.iter().find(|(other, _)| overlaps(other)) {
            bail!("{name} is the same storage as {earlier}, which is in use for something else");
        }
        self.users.insert(layer, name.to_owned());
        Ok(layer)
    }

    /// Whether the install clears the layer, unless a config reuses what it holds.
    pub(super) fn is_cleared(&self, layer: Layer) -> bool {
        matches!(layer, Layer::OnDisk(INSTALL, _))
            && self
                .install
                .new_partitions()
                .any(|new| layer == Layer::OnDisk(INSTALL, Some(new.number)))
    }

    /// Whether what a layer holds now can be reused. On the install disk, that takes an old
    /// partition at the same start: anything else was left by an install that did not finish.
    pub(super) fn may_reuse(&self, layer: Layer) -> bool {
        let (disk, start) = (
            &self.disks.all[INSTALL],
            self.disks.extent(layer).map(|extent| extent.range.start),
        );
        !self.is_cleared(layer)
            || (!disk.wipes_table
                && disk
                    .old_partitions()
                    .iter()
                    .any(|old| Some(old.range.start) == start))
    }

    pub(super) fn add_reuse(
        &mut self,
        layer: Layer,
        name: &str,
        found: &str,
        wipe_setting: &'static str,
    ) {
        if self.disks.shipped_at(layer).is_some() {
            return;
        }
        let mut reuse = self.disks.reuse(
            layer,
            format!("{found} on {name}, which a snippet would reuse"),
            wipe_setting,
        );
        reuse.extents.retain(|extent| !self.is_rebuilt_onto(extent));
        let remade = self
            .install
            .new_partitions()
            .find(|new| layer == Layer::OnDisk(INSTALL, Some(new.number)));
        self.install
            .remade
            .extend(remade.filter(|_| reuse.is_whole).cloned());
        self.reused.push(reuse);
    }

    /// A member that is new to its array holds none of the array's data yet.
    fn is_rebuilt_onto(&self, extent: &Extent) -> bool {
        let arrays = self.arrays.iter().zip(&self.disks.arrays);
        let mut added = arrays.flat_map(|(array, (_, members))| match array {
            Array::Existing { added, .. } => added.iter().map(|&it| members[it]).collect(),
            Array::New(_) => Vec::new(),
        });
        added.any(|member| {
            (self.disks.extent(member)).is_some_and(|own| {
                Arc::ptr_eq(&own.disk, &extent.disk) && own.range == extent.range
            })
        })
    }

    pub(super) fn add_act(
        &mut self,
        harm: Harm,
        setting: &'static str,
        what: String,
        layer: Layer,
    ) {
        self.acts.push(Act::new(
            harm,
            Cause::Snippet(setting),
            what,
            self.disks.beneath(layer),
        ));
    }

    /// Notes that `layer` is to be formatted, and that it holds `found` until then.
    pub(super) fn add_format(
        &mut self,
        layer: Layer,
        name: &str,
        found: Option<&Found>,
        setting: &'static str,
    ) -> Result<()> {
        if let Some(partition) = self.disks.shipped_at(layer) {
            bail!(
                "it clashes with the image's partition {partition}, which cannot be wiped at install time; do that in the installed system's config"
            );
        }
        let holds = found.map_or("nothing known".to_owned(), Found::to_string);
        self.add_act(
            Harm::Format,
            setting,
            format!("{name}, which holds {holds}"),
            layer,
        );
        if let Layer::OnDisk(index, None) = layer {
            let disk = &mut self.disks.all[index];
            for old in disk.table.take().iter().flat_map(|table| &table.partitions) {
                let (what, extent) = (
                    format!("partition {old} of {name}"),
                    Extent::new(&disk.target, old.range.clone()),
                );
                self.acts.push(Act::new(
                    Harm::Erase,
                    Cause::Snippet(setting),
                    what,
                    vec![extent],
                ));
            }
        }
        Ok(())
    }
}

/// What is made, on every disk but the install disk.
impl fmt::Display for StoragePlan {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        for disk in &self.disks.all[1..] {
            for new in disk
                .partitions()
                .iter()
                .filter(|new| !disk.old_partitions().contains(new))
            {
                writeln!(
                    out,
                    "Make:       partition {new} on {}",
                    disk.target.describe()
                )?;
            }
        }
        self.lines
            .iter()
            .try_for_each(|line| writeln!(out, "{line}"))
    }
}
