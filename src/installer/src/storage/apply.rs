//! Carries out a plan, on every disk but for the install disk's own table.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use tracing::info;

use glowplug_base::sys::loopdev::LoopDevice;
use glowplug_ignition::model::Filesystem;

use super::files::Item;
use super::layers::{INSTALL, Layer};
use super::plan::{Action, Array, Step, StoragePlan};
use super::programs::{self, Running};
use super::wish::Wish;
use crate::disk::target::Target;
use crate::disk::volume::{self, Part};
use crate::disk::{probe, wipe};

/// The devices that programs are given. Partitions are loop devices at their offsets, so neither
/// udev nor the kernel's view of a table matters.
#[derive(Default)]
struct Devices {
    paths: HashMap<Layer, PathBuf>,
    running: Vec<Running>,
    windows: Vec<LoopDevice>,
}

impl Drop for Devices {
    /// From the top down.
    fn drop(&mut self) {
        while self.running.pop().is_some() {}
    }
}

impl StoragePlan {
    pub fn apply(&self) -> Result<()> {
        let others = || self.disks.all.iter().skip(1);
        for disk in others().filter(|disk| disk.table_changes()) {
            info!("partitioning {}", disk.target.path.display());
            match &disk.table {
                Some(table) => disk.target.write_table(table)?,
                None => disk.target.remove_headers(&disk.target.table_sectors()?)?,
            }
        }
        self.fill(&mut Devices::default())?;
        others().try_for_each(|disk| disk.target.sync())
    }

    /// What is reused is opened only if something is to be written in it.
    fn fill(&self, devices: &mut Devices) -> Result<()> {
        for (index, _) in self
            .arrays
            .iter()
            .enumerate()
            .filter(|(_, it)| !matches!(it, Array::Existing { added, .. } if added.is_empty()))
        {
            self.open(Layer::Raid(index), devices)?;
        }
        for (index, (wanted, volume)) in self.storage.luks.iter().zip(&self.volumes).enumerate() {
            if volume.step.action != Action::Reuse || wanted.has_lasting_options() {
                self.open(Layer::Luks(index), devices)?;
            }
        }
        for (wanted, (step, items)) in self.storage.filesystems.iter().zip(&self.filesystems) {
            if step.action != Action::Reuse || !items.is_empty() {
                let filled = self.fill_filesystem(wanted, step, items, devices);
                filled.with_context(|| format!("the filesystem on {}", wanted.device))?;
            }
        }
        Ok(())
    }

    fn fill_filesystem(
        &self,
        wanted: &Filesystem,
        step: &Step,
        items: &[Item],
        devices: &mut Devices,
    ) -> Result<()> {
        let write = |volume: &volume::Volume| items.iter().try_for_each(|item| item.write(volume));
        if let Some(partition) = self.disks.shipped_at(step.layer) {
            return volume::edit(
                &self.disks.all[INSTALL].target,
                &self.disks.layout.part(partition),
                write,
            );
        }
        let path = self.open(step.layer, devices)?;
        prepare(step, &path, &Wish::of(wanted, self.disks.layout), || {
            if wanted.format == "none" {
                Ok(())
            } else {
                programs::make_filesystem(wanted, &path)
            }
        })?;
        if items.is_empty() {
            return Ok(());
        }
        let device = Target::borrow(&path)?;
        volume::edit(
            &device,
            &Part::data(0..device.size, &wanted.mount_options),
            write,
        )?;
        device.sync()
    }

    /// The device of a layer, which is made or opened the first time that it is asked for.
    fn open(&self, layer: Layer, devices: &mut Devices) -> Result<PathBuf> {
        if let Some(path) = devices.paths.get(&layer) {
            return Ok(path.clone());
        }
        let path = match layer {
            Layer::Raid(index) => {
                let array = self.open_array(index, devices);
                let array = array
                    .with_context(|| format!("the array {}", self.storage.raid[index].name))?;
                devices.running.push_mut(array).path.clone()
            }
            Layer::Luks(index) => {
                let volume = self.open_volume(index, devices);
                let volume = volume.with_context(|| {
                    format!("the LUKS volume {}", self.storage.luks[index].name)
                })?;
                devices.running.push_mut(volume).path.clone()
            }
            Layer::OnDisk(..) => {
                let extent = self
                    .disks
                    .extent(layer)
                    .context("a planned partition is missing")?;
                devices
                    .windows
                    .push_mut(extent.disk.window(&extent.range, true)?)
                    .path()
                    .to_owned()
            }
        };
        devices.paths.insert(layer, path.clone());
        Ok(path)
    }

    fn open_array(&self, index: usize, devices: &mut Devices) -> Result<Running> {
        let (wanted, members) = (&self.storage.raid[index], &self.disks.arrays[index].1);
        let paths = members
            .iter()
            .map(|&member| self.open(member, devices))
            .collect::<Result<Vec<_>>>()?;
        let paths: Vec<_> = paths.iter().map(PathBuf::as_path).collect();
        if let Array::Existing { added, .. } = &self.arrays[index] {
            let new: Vec<_> = added.iter().map(|&index| paths[index]).collect();
            let old: Vec<_> = paths
                .iter()
                .copied()
                .filter(|it| !new.contains(it))
                .collect();
            let array = programs::assemble_array(wanted, &old)?;
            if !new.is_empty() {
                info!("rebuilding the array {}", wanted.name);
                for path in &new {
                    remove_signatures(&Target::borrow(path)?)?;
                }
                programs::rebuild_array(&array, &new)?;
            }
            return Ok(array);
        }
        info!("making the array {}", wanted.name);
        programs::make_array(wanted, &paths)
    }

    fn open_volume(&self, index: usize, devices: &mut Devices) -> Result<Running> {
        let (wanted, volume) = (&self.storage.luks[index], &self.volumes[index]);
        let path = self.open(volume.step.layer, devices)?;
        prepare(&volume.step, &path, &Wish::of_volume(wanted), || {
            programs::format_volume(wanted, &volume.key, &path)
        })?;
        programs::open_volume(wanted, &volume.key, &path, true)
    }
}

fn remove_signatures(device: &Target) -> Result<()> {
    wipe::signatures(device, &(0..device.size), &[])?;
    device.sync()
}

/// Unless what is there is to be reused, removes its signatures and calls `make`.
fn prepare(
    step: &Step,
    path: &Path,
    wish: &Wish<'_>,
    make: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let device = Target::borrow(path)?;
    let reuses = match (step.action, probe::identify(&device, 0..device.size)?) {
        (Action::Reuse, _) => true,
        (Action::Make, _) | (_, None) => false,
        (_, Some(found)) if wish.is_met_by(&found) => true,
        (Action::ReuseOrFill, Some(found)) => bail!(wish.mismatch(&found)),
        (Action::ReuseOrMake, Some(_)) => false,
    };
    if !reuses {
        match wish.kind {
            "none" => info!("clearing a device for no filesystem"),
            _ => info!("making {}", wish.name()),
        }
        remove_signatures(&device)?;
        make()?;
    }
    device.sync()
}
