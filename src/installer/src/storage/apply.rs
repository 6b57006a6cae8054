//! Applies a storage plan to every disk. The install disk's partition table is written elsewhere.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use tracing::info;

use glowplug_base::sys::loopdev::LoopDevice;
use glowplug_ignition::model::Filesystem;

use super::desired::DesiredContent;
use super::files::Item;
use super::layers::{INSTALL, Layer};
use super::plan::{Action, Array, Step, StoragePlan};
use super::programs::{self, Running};
use crate::disk::target::Target;
use crate::disk::volume::{self, FilesystemRange};
use crate::disk::{probe, wipe};

/// The devices that are passed to external programs. Each partition is a loop device at the
/// partition's offset, so nothing depends on udev or on the kernel's view of the partition table.
#[derive(Default)]
struct Devices {
    paths: HashMap<Layer, PathBuf>,
    running: Vec<Running>,
    loop_devices: Vec<LoopDevice>,
}

impl Drop for Devices {
    /// Stops arrays and volumes from the top of the stack down.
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
        self.create_contents(&mut Devices::default())?;
        others().try_for_each(|disk| disk.target.sync())
    }

    /// Creates the arrays, volumes and filesystems. A reused one is opened only if something must
    /// be written to it.
    fn create_contents(&self, devices: &mut Devices) -> Result<()> {
        for (index, _) in self.arrays.iter().enumerate().filter(
            |(_, array)| !matches!(array, Array::Existing { added, .. } if added.is_empty()),
        ) {
            self.open(Layer::Raid(index), devices)?;
        }
        for (index, (wanted, volume)) in self.storage.luks.iter().zip(&self.volumes).enumerate() {
            if volume.step.action != Action::Reuse || wanted.has_persistent_options() {
                self.open(Layer::Luks(index), devices)?;
            }
        }
        for (wanted, (step, items)) in self.storage.filesystems.iter().zip(&self.filesystems) {
            if step.action != Action::Reuse || !items.is_empty() {
                let filled = self.create_filesystem(wanted, step, items, devices);
                filled.with_context(|| format!("the filesystem on {}", wanted.device))?;
            }
        }
        Ok(())
    }

    fn create_filesystem(
        &self,
        wanted: &Filesystem,
        step: &Step,
        items: &[Item],
        devices: &mut Devices,
    ) -> Result<()> {
        let write = |volume: &volume::Volume| items.iter().try_for_each(|item| item.write(volume));
        if let Some(partition) = self.disks.image_partition_at(step.layer) {
            return volume::edit(
                &self.disks.all[INSTALL].target,
                &self.disks.layout.part(partition),
                write,
            );
        }
        let path = self.open(step.layer, devices)?;
        prepare(
            step,
            &path,
            &DesiredContent::of(wanted, self.disks.layout),
            || {
                if wanted.format == "none" {
                    Ok(())
                } else {
                    programs::make_filesystem(wanted, &path)
                }
            },
        )?;
        if items.is_empty() {
            return Ok(());
        }
        let device = Target::open_writable(&path)?;
        volume::edit(
            &device,
            &FilesystemRange::data(0..device.size, &wanted.mount_options),
            write,
        )?;
        device.sync()
    }

    /// Returns the device path of a layer, creating or opening the layer on first use.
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
                    .loop_devices
                    .push_mut(extent.disk.attach_loop(&extent.range, true)?)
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
                .filter(|path| !new.contains(path))
                .collect();
            let array = programs::assemble_array(wanted, &old)?;
            if !new.is_empty() {
                info!("rebuilding the array {}", wanted.name);
                for path in &new {
                    remove_signatures(&Target::open_writable(path)?)?;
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
        prepare(
            &volume.step,
            &path,
            &DesiredContent::of_volume(wanted),
            || programs::format_volume(wanted, &volume.key, &path),
        )?;
        programs::open_volume(wanted, &volume.key, &path, true)
    }
}

fn remove_signatures(device: &Target) -> Result<()> {
    wipe::signatures(device, &(0..device.size), &[])?;
    device.sync()
}

/// Wipes the device's signatures and calls `make`, unless the existing content is to be reused.
fn prepare(
    step: &Step,
    path: &Path,
    desired: &DesiredContent<'_>,
    make: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let device = Target::open_writable(path)?;
    let reuses = match (step.action, probe::identify(&device, 0..device.size)?) {
        (Action::Reuse, _) => true,
        (Action::Make, _) | (_, None) => false,
        (_, Some(content)) if desired.is_satisfied_by(&content) => true,
        (Action::ReuseOrMakeIfBlank, Some(content)) => bail!(desired.mismatch(&content)),
        (Action::ReuseOrMake, Some(_)) => false,
    };
    if !reuses {
        match desired.kind {
            "none" => info!("wiping a device whose format is none"),
            _ => info!("making {}", desired.name()),
        }
        remove_signatures(&device)?;
        make()?;
    }
    device.sync()
}
