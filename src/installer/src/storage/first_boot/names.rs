//! What a device's name in the installed system's config will mean at the first boot.

use std::path::Path;

use anyhow::Result;
use tracing::debug;

use super::{FirstBoot, Meaning};
use crate::disk::acts::{Act, Cause, Extent, Harm};
use crate::disk::gpt::Partition;
use crate::disk::names::{self, Spot};
use crate::disk::probe::{self, Found};
use crate::disk::tag;
use crate::storage::layers::{INSTALL, Layer};
use crate::storage::stack_names;

/// A machine's first disk, which is the likeliest to be the one that it boots from.
const FIRST_DISKS: [&str; 5] = [
    "/dev/sda",
    "/dev/vda",
    "/dev/xvda",
    "/dev/nvme0n1",
    "/dev/mmcblk0",
];

impl FirstBoot {
    /// The disk that a name which is no tag will mean, and the partition's number.
    fn locate(&mut self, name: &str) -> Option<Meaning> {
        let is_hardware = self.disks.all[INSTALL].target.is_hardware();
        // An image is not booted beside the host's disks.
        let is_there =
            |spot: &Spot| is_hardware || !names::is_hardware(&self.disks.machine, &spot.disk);
        if let Some(spot) = self.disks.spot(name).ok().filter(is_there) {
            let index = self
                .disks
                .open(&spot.disk, name)
                .inspect_err(|error| debug!("{name}: {error:#}"))
                .ok()?;
            let device = self.disks.all[index].target.device.as_ref();
            let is_sure =
                index == INSTALL || !device.is_some_and(|device| device.is_kernel_name(name));
            return Some(Meaning {
                layer: Layer::OnDisk(index, spot.partition),
                is_sure,
            });
        }
        let rest = FIRST_DISKS
            .iter()
            .find_map(|disk| name.strip_prefix(disk))?;
        let partition = if rest.is_empty() {
            None
        } else {
            Some(rest.trim_start_matches('p').parse().ok()?)
        };
        Some(Meaning {
            layer: Layer::OnDisk(INSTALL, partition),
            is_sure: false,
        })
    }

    pub(super) fn meanings(&mut self, name: &str) -> Result<Vec<Meaning>> {
        if let Some(layer) = self.disks.stacked(name) {
            return Ok(vec![Meaning {
                layer,
                is_sure: true,
            }]);
        }
        let Some((tag, value)) = tag::parse(name) else {
            // Nobody formats the whole of the disk that they boot from.
            let is_likely = |it: &Meaning| it.is_sure || it.layer != Layer::OnDisk(INSTALL, None);
            return Ok(Vec::from_iter(self.locate(name).filter(is_likely)));
        };
        let bears =
            |found: &Option<Found>| found.as_ref().is_some_and(|found| found.bears(tag, &value));
        let mut layers: Vec<_> = self
            .made
            .iter()
            .filter(|(_, found)| bears(found))
            .map(|(&layer, _)| layer)
            .collect();
        let looks_further = layers.is_empty() && self.disks.all[INSTALL].target.is_hardware();
        for spot in self.disks.tagged(tag, &value, looks_further)? {
            let layer = Layer::OnDisk(self.disks.open(&spot.disk, name)?, spot.partition);
            if !layers.contains(&layer) {
                layers.push(layer);
            }
        }
        Ok(layers
            .iter()
            .map(|&layer| Meaning {
                layer,
                is_sure: layers.len() == 1,
            })
            .collect())
    }

    /// The layers that a device of the config may be. `wipe` is the setting that wipes it, if one
    /// does.
    pub(super) fn devices(
        &mut self,
        name: &str,
        wipe: Option<&'static str>,
    ) -> Result<Vec<Meaning>> {
        let (found, missing): (Vec<_>, Vec<_>) = self
            .meanings(name)?
            .into_iter()
            .partition(|it| !self.disks.beneath(it.layer).is_empty());
        if found
            .iter()
            .any(|it| it.layer == Layer::OnDisk(INSTALL, None))
        {
            self.failures.push(format!(
                "{name} is the whole install disk; name one of its partitions"
            ));
        } else if !found.is_empty() {
            self.named.extend(found.iter().map(|it| it.layer));
            return Ok(found);
        } else if let Some(old) = self.lost_partition(name, missing.first())? {
            self.failures.push(format!(
                "{name} is now partition {old}, which the install erases; keep it with --keep-partition, or have the config make it"
            ));
        } else if missing
            .iter()
            .any(|it| it.is_sure && matches!(it.layer, Layer::OnDisk(INSTALL, _)))
        {
            self.failures.push(format!(
                "{name}: the install disk will have no such partition"
            ));
        } else if let Some(setting) = wipe.filter(|_| missing.is_empty() && may_be_stacked(name)) {
            let extents = self.open_stacks()?;
            let what = format!("{name}, which may lie in an array or a volume");
            self.acts.extend(
                (!extents.is_empty())
                    .then(|| Act::new(Harm::Erase, Cause::FirstBoot(setting), what, extents)),
            );
        }
        Ok(found)
    }

    /// The partition that a name means now, and no longer will.
    fn lost_partition(&self, name: &str, numbered: Option<&Meaning>) -> Result<Option<Partition>> {
        let tag = tag::parse(name);
        for (index, disk) in self.disks.all.iter().enumerate() {
            let is_gone =
                |old: &&Partition| disk.partitions().iter().all(|new| new.guid != old.guid);
            for old in disk.old_partitions().iter().filter(is_gone) {
                let holds = probe::identify(&disk.target, old.range.clone())?;
                let bears = |(tag, value): &(tag::Tag, String)| {
                    old.bears(*tag, value)
                        || holds.as_ref().is_some_and(|found| found.bears(*tag, value))
                };
                let is_member = |found: &Found| {
                    found.kind == "md RAID" && stack_names::is_array_name(name, &found.label)
                };
                if tag.as_ref().is_some_and(bears)
                    || (holds.as_ref().is_some_and(is_member) && self.disks.stacked(name).is_none())
                    || numbered.is_some_and(|it| it.layer == Layer::OnDisk(index, Some(old.number)))
                {
                    return Ok(Some(old.clone()));
                }
            }
        }
        Ok(None)
    }

    /// The kept partitions that the first boot can see into, under names that cannot be foreseen.
    fn open_stacks(&self) -> Result<Vec<Extent>> {
        let mut extents = Vec::new();
        for layer in self
            .kept
            .iter()
            .map(|kept| Layer::OnDisk(INSTALL, Some(kept.number)))
        {
            let is_stack = self
                .disks
                .content(layer)?
                .is_some_and(|found| matches!(found.kind, "md RAID" | "LVM"));
            if is_stack
                || self
                    .disks
                    .volumes
                    .iter()
                    .any(|(_, beneath)| *beneath == layer)
            {
                extents.extend(self.disks.extent(layer));
            }
        }
        Ok(extents)
    }

    pub(super) fn meanings_of_disk(&mut self, name: &str) -> Result<Option<Meaning>> {
        Ok(if tag::parse(name).is_some() {
            self.meanings(name)?.pop()
        } else {
            self.locate(name)
        })
    }
}

/// Whether a device that cannot be found now may turn out to be an array, a logical volume, or
/// inside one.
fn may_be_stacked(name: &str) -> bool {
    let stacks = [
        "/dev/md",
        "/dev/dm-",
        "/dev/disk/by-id/md-",
        "/dev/disk/by-id/dm-",
        "/dev/disk/by-label/",
        "/dev/disk/by-uuid/",
    ];
    let is_in_a_group =
        !name.starts_with("/dev/disk/") && Path::new(name).components().count() == 4;
    is_in_a_group || stacks.iter().any(|prefix| name.starts_with(prefix))
}
