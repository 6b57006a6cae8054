//! Plans everything that the snippets will do. Planning reads disks but never writes to them.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use glowplug_base::sys::loopdev::LoopDevice;
use glowplug_ignition::model::Storage;
use glowplug_ignition::resource;

use super::files::{self, Item};
use super::install_disk::InstallDisk;
use super::layers::{Disks, INSTALL, Layer, PlannedDisk, Reuse};
use super::layout::Layout;
use super::mkfs_features::{self, Kernel};
use super::programs;
use super::stack_names;
use crate::disk::gpt::{Partition, Table};
use crate::disk::inventory::Machine;
use crate::disk::operations::{Cause, Extent, Impact, Operation};
use crate::disk::probe::Content;
use crate::disk::target::Access;

pub struct StoragePlan {
    pub install: InstallDisk,
    /// Every operation except clearing the install disk and writing the image.
    pub operations: Vec<Operation>,
    pub reused: Vec<Reuse>,
    pub(super) storage: Storage,
    pub(super) disks: Disks,
    /// `arrays`, `volumes` and `filesystems` are in the same order as the config's lists.
    pub(super) arrays: Vec<Array>,
    pub(super) volumes: Vec<Volume>,
    pub(super) filesystems: Vec<(Step, Vec<Item>)>,
    /// What each layer will hold, for the layers whose content a snippet determines.
    pub(super) planned_content: HashMap<Layer, Option<Content>>,
    /// The lines of the printed plan, which say what each device will be used for.
    pub(super) lines: Vec<String>,
    /// The layers that are already in use, each with the name that claimed it.
    users: HashMap<Layer, String>,
}

/// What the install puts on its disk, apart from the snippets.
pub struct InstallBase<'a> {
    pub disk: PlannedDisk,
    pub image: &'a Table,
    pub layout: &'static Layout,
    pub kept: &'a [Partition],
    pub kernel: Kernel,
}

pub(super) enum Array {
    /// An array that is reused. The member `first` holds the start of its data, or all of its data
    /// if it is a mirror. The array is rebuilt onto the members whose indexes are in `added`.
    Existing {
        first: Option<Layer>,
        is_mirror: bool,
        added: Vec<usize>,
    },
    /// An array that is created, with the action to take on any old content that shows through it.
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
    /// A new array on wiped members can expose an old filesystem, which is reused if it matches and
    /// replaced otherwise.
    ReuseOrMake,
    /// The existing content cannot be inspected yet. It is reused if it matches, and is never
    /// overwritten.
    ReuseOrMakeIfBlank,
}

impl StoragePlan {
    /// Whether a snippet asks for a filesystem with this label, other than the image's own
    /// filesystem.
    pub fn makes_label(&self, label: &str) -> bool {
        let mut all = self.storage.filesystems.iter().zip(&self.filesystems);
        all.any(|(wanted, (step, _))| {
            wanted.label == label && self.disks.image_partition_at(step.layer).is_none()
        })
    }

    pub fn make(
        machine: &Machine,
        access: Access,
        base: InstallBase<'_>,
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
            let partitioned = disks
                .open_whole_disk(&wanted.device)
                .and_then(|index| match index {
                    INSTALL => {
                        on_install_disk.push(wanted);
                        Ok(())
                    }
                    _ => disks.all[index].partition(wanted),
                });
            partitioned.with_context(|| format!("the snippet's disk {}", wanted.device))?;
        }
        let install_disk = &mut disks.all[INSTALL];
        let install = InstallDisk::new(
            base.image,
            base.layout.root,
            &install_disk.target,
            base.kept,
            &on_install_disk,
        )
        .context("the install disk")?;
        (install_disk.table, install_disk.wipes_table) = (
            Some(install.table.clone()),
            on_install_disk.iter().any(|wanted| wanted.wipe_table),
        );

        let mut acts = install.operations.clone();
        for disk in &disks.all[1..] {
            acts.extend(disk.table_operations(disk.old_partitions(), Cause::Snippet)?);
        }
        let mut plan = Self {
            install,
            operations: acts,
            reused: Vec::new(),
            storage: Storage::default(),
            disks,
            arrays: Vec::new(),
            volumes: Vec::new(),
            filesystems: Vec::new(),
            planned_content: HashMap::new(),
            lines: Vec::new(),
            users: HashMap::new(),
        };
        plan.add_contents(&storage, remote)?;
        plan.prepare_mkfs_options(&mut storage, base.kernel)?;
        Ok(Self { storage, ..plan })
    }

    /// Adds the mkfs options that the installed kernel needs to each new filesystem, and tests them
    /// with a dry run.
    fn prepare_mkfs_options(&self, storage: &mut Storage, kernel: Kernel) -> Result<()> {
        for (wanted, (step, _)) in storage.filesystems.iter_mut().zip(&self.filesystems) {
            if step.action != Action::Reuse {
                let size = self
                    .disks
                    .extent(step.layer)
                    .map(|extent| extent.range.end - extent.range.start);
                mkfs_features::limit_to_kernel(wanted, kernel)
                    .and_then(|()| size.map_or(Ok(()), |size| programs::dry_run_mkfs(wanted, size)))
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

    /// Returns every opened disk, starting with the install disk.
    pub fn disks(&self) -> impl Iterator<Item = &PlannedDisk> {
        self.disks.all.iter()
    }

    /// Resolves a device name, and fails if the device is already used for something else.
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
            "{name} is created later than the device that needs it"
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
                "{name} is used as a whole disk, but a snippet partitions it too"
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

    /// Whether a layer's current content can be reused. On the install disk, that requires an old
    /// partition with the same start, because anything else was left behind by an unfinished
    /// install.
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
        content: &str,
        wipe_setting: &'static str,
    ) {
        if self.disks.image_partition_at(layer).is_some() {
            return;
        }
        let mut reuse = self.disks.reuse(
            layer,
            format!("{content} on {name}, which a snippet would reuse"),
            wipe_setting,
        );
        reuse.extents.retain(|extent| !self.is_rebuilt_onto(extent));
        let remade = self
            .install
            .new_partitions()
            .find(|new| layer == Layer::OnDisk(INSTALL, Some(new.number)));
        self.install
            .recreated
            .extend(remade.filter(|_| reuse.is_whole).cloned());
        self.reused.push(reuse);
    }

    /// Whether `extent` is a member being added to an existing array. Such a member holds none of
    /// the array's data yet.
    fn is_rebuilt_onto(&self, extent: &Extent) -> bool {
        let arrays = self.arrays.iter().zip(&self.disks.arrays);
        let mut added = arrays.flat_map(|(array, (_, members))| match array {
            Array::Existing { added, .. } => added.iter().map(|&index| members[index]).collect(),
            Array::New(_) => Vec::new(),
        });
        added.any(|member| {
            (self.disks.extent(member)).is_some_and(|added_extent| {
                Arc::ptr_eq(&added_extent.disk, &extent.disk) && added_extent.range == extent.range
            })
        })
    }

    pub(super) fn add_operation(
        &mut self,
        harm: Impact,
        setting: &'static str,
        what: String,
        layer: Layer,
    ) {
        self.operations.push(Operation::new(
            harm,
            Cause::Snippet(setting),
            what,
            self.disks.underlying(layer),
        ));
    }

    /// Records that `layer` will be formatted, and that it holds `content` until then.
    pub(super) fn add_format(
        &mut self,
        layer: Layer,
        name: &str,
        content: Option<&Content>,
        setting: &'static str,
    ) -> Result<()> {
        if let Some(partition) = self.disks.image_partition_at(layer) {
            bail!(
                "it clashes with the image's partition {partition}, which cannot be wiped at install time; do that in the installed system's config"
            );
        }
        let holds = content.map_or("nothing known".to_owned(), Content::to_string);
        self.add_operation(
            Impact::Format,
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
                self.operations.push(Operation::new(
                    Impact::Erase,
                    Cause::Snippet(setting),
                    what,
                    vec![extent],
                ));
            }
        }
        Ok(())
    }
}

/// Lists what the snippets create or reuse. The install disk's partitions are not included.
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
