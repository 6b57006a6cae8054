//! Predicts which device a name in the installed system's config will refer to at the first boot.

use std::path::Path;

use anyhow::Result;
use tracing::debug;

use super::{Candidate, FirstBoot};
use crate::disk::gpt::Partition;
use crate::disk::names::{self, DiskLocation};
use crate::disk::operations::{Cause, Extent, Impact, Operation};
use crate::disk::probe::{self, Content};
use crate::disk::tag;
use crate::storage::layers::{INSTALL, Layer};
use crate::storage::stack_names;

/// The usual names of a machine's first disk, which is the one that it most likely boots from.
const FIRST_DISKS: [&str; 5] = [
    "/dev/sda",
    "/dev/vda",
    "/dev/xvda",
    "/dev/nvme0n1",
    "/dev/mmcblk0",
];

impl FirstBoot {
    /// Resolves a name that is not a label or UUID to a disk, and optionally a partition number.
    fn locate(&mut self, name: &str) -> Option<Candidate> {
        let is_hardware = self.disks.all[INSTALL].target.is_hardware();
        // An image file will not be booted on this host, so the host's disks will not be there.
        let is_there = |spot: &DiskLocation| {
            is_hardware || !names::is_hardware(&self.disks.machine, &spot.disk)
        };
        if let Some(spot) = self.disks.locate(name).ok().filter(is_there) {
            let index = self
                .disks
                .open(&spot.disk, name)
                .inspect_err(|error| debug!("{name}: {error:#}"))
                .ok()?;
            let device = self.disks.all[index].target.device.as_ref();
            let is_certain =
                index == INSTALL || !device.is_some_and(|device| device.is_kernel_name(name));
            return Some(Candidate {
                layer: Layer::OnDisk(index, spot.partition),
                is_certain,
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
        Some(Candidate {
            layer: Layer::OnDisk(INSTALL, partition),
            is_certain: false,
        })
    }

    pub(super) fn candidates(&mut self, name: &str) -> Result<Vec<Candidate>> {
        if let Some(layer) = self.disks.stacked(name) {
            return Ok(vec![Candidate {
                layer,
                is_certain: true,
            }]);
        }
        let Some((tag, value)) = tag::parse(name) else {
            // Nobody formats their whole boot disk, so that guess is discarded.
            let is_likely = |candidate: &Candidate| {
                candidate.is_certain || candidate.layer != Layer::OnDisk(INSTALL, None)
            };
            return Ok(Vec::from_iter(self.locate(name).filter(is_likely)));
        };
        let has_tag = |content: &Option<Content>| {
            content
                .as_ref()
                .is_some_and(|content| content.has_tag(tag, &value))
        };
        let mut layers: Vec<_> = self
            .planned_content
            .iter()
            .filter(|(_, content)| has_tag(content))
            .map(|(&layer, _)| layer)
            .collect();
        let searches_other_disks =
            layers.is_empty() && self.disks.all[INSTALL].target.is_hardware();
        for spot in self.disks.tagged(tag, &value, searches_other_disks)? {
            let layer = Layer::OnDisk(self.disks.open(&spot.disk, name)?, spot.partition);
            if !layers.contains(&layer) {
                layers.push(layer);
            }
        }
        Ok(layers
            .iter()
            .map(|&layer| Candidate {
                layer,
                is_certain: layers.len() == 1,
            })
            .collect())
    }

    /// Returns the layers that a device in the config may refer to. `wipe` is the setting that
    /// wipes the device, if any.
    pub(super) fn devices(
        &mut self,
        name: &str,
        wipe: Option<&'static str>,
    ) -> Result<Vec<Candidate>> {
        let (existing, missing): (Vec<_>, Vec<_>) = self
            .candidates(name)?
            .into_iter()
            .partition(|candidate| !self.disks.underlying(candidate.layer).is_empty());
        if existing
            .iter()
            .any(|candidate| candidate.layer == Layer::OnDisk(INSTALL, None))
        {
            self.failures.push(format!(
                "{name} is the whole install disk; name one of its partitions"
            ));
        } else if !existing.is_empty() {
            self.used_layers
                .extend(existing.iter().map(|candidate| candidate.layer));
            return Ok(existing);
        } else if let Some(old) = self.lost_partition(name, missing.first())? {
            self.failures.push(format!(
                "{name} is now partition {old}, which the install erases; keep it with --keep-partition, or have the config make it"
            ));
        } else if missing.iter().any(|candidate| {
            candidate.is_certain && matches!(candidate.layer, Layer::OnDisk(INSTALL, _))
        }) {
            self.failures.push(format!(
                "{name}: the install disk will have no such partition"
            ));
        } else if let Some(setting) = wipe.filter(|_| missing.is_empty() && may_be_stacked(name)) {
            let extents = self.kept_stack_extents()?;
            let what = format!("{name}, which may be inside an array or a volume");
            self.operations.extend(
                (!extents.is_empty()).then(|| {
                    Operation::new(Impact::Erase, Cause::FirstBoot(setting), what, extents)
                }),
            );
        }
        Ok(existing)
    }

    /// Returns the partition that `name` refers to now, if that partition will no longer exist.
    fn lost_partition(
        &self,
        name: &str,
        numbered: Option<&Candidate>,
    ) -> Result<Option<Partition>> {
        let tag = tag::parse(name);
        for (index, disk) in self.disks.all.iter().enumerate() {
            let is_gone =
                |old: &&Partition| disk.partitions().iter().all(|new| new.guid != old.guid);
            for old in disk.old_partitions().iter().filter(is_gone) {
                let old_content = probe::identify(&disk.target, old.range.clone())?;
                let has_tag = |(tag, value): &(tag::Tag, String)| {
                    old.has_tag(*tag, value)
                        || old_content
                            .as_ref()
                            .is_some_and(|content| content.has_tag(*tag, value))
                };
                let is_member = |content: &Content| {
                    content.kind == "md RAID" && stack_names::is_array_name(name, &content.label)
                };
                if tag.as_ref().is_some_and(has_tag)
                    || (old_content.as_ref().is_some_and(is_member)
                        && self.disks.stacked(name).is_none())
                    || numbered.is_some_and(|candidate| {
                        candidate.layer == Layer::OnDisk(index, Some(old.number))
                    })
                {
                    return Ok(Some(old.clone()));
                }
            }
        }
        Ok(None)
    }

    /// Returns the kept partitions that hold arrays or volumes. The first boot can open these,
    /// under names that cannot be predicted.
    fn kept_stack_extents(&self) -> Result<Vec<Extent>> {
        let mut extents = Vec::new();
        for layer in self
            .kept
            .iter()
            .map(|kept| Layer::OnDisk(INSTALL, Some(kept.number)))
        {
            let is_stack = self
                .disks
                .content(layer)?
                .is_some_and(|content| matches!(content.kind, "md RAID" | "LVM"));
            if is_stack
                || self
                    .disks
                    .volumes
                    .iter()
                    .any(|(_, underlying)| *underlying == layer)
            {
                extents.extend(self.disks.extent(layer));
            }
        }
        Ok(extents)
    }

    pub(super) fn disk_candidate(&mut self, name: &str) -> Result<Option<Candidate>> {
        Ok(if tag::parse(name).is_some() {
            self.candidates(name)?.pop()
        } else {
            self.locate(name)
        })
    }
}

/// Whether a device that cannot be found now may turn out to be an array or a logical volume, or to
/// be inside one.
fn may_be_stacked(name: &str) -> bool {
    let stacks = [
        "/dev/md",
        "/dev/dm-",
        "/dev/disk/by-id/md-",
        "/dev/disk/by-id/dm-",
        "/dev/disk/by-label/",
        "/dev/disk/by-uuid/",
    ];
    let is_logical_volume =
        !name.starts_with("/dev/disk/") && Path::new(name).components().count() == 4;
    is_logical_volume || stacks.iter().any(|prefix| name.starts_with(prefix))
}
