//! Finds everything that must survive an install. `guards` checks the planned operations against
//! it.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;

use glowplug_base::fetch::Location;

use super::disk_contents::{self, SearchDepth};
use super::existing;
use super::guards::{Protection, ProtectionKind};
use super::old_disk::OldDisk;
use super::options::Install;
use crate::disk::footprint::Footprint;
use crate::disk::gpt::{Partition, Table};
use crate::disk::inventory::{Device, Machine};
use crate::disk::operations::{Cause, Impact, Operation};
use crate::disk::ranges::overlap;
use crate::disk::target::Target;
use crate::disk::{choose, probe, selector};
use crate::os;
use crate::storage::Reuse;

fn protection(
    kind: ProtectionKind,
    footprint: Footprint,
    what: impl Into<String>,
    advice: &str,
) -> Protection {
    Protection {
        kind,
        footprint,
        what: what.into(),
        advice: advice.to_owned(),
    }
}

/// Protects a disk that is in use by something that glowplug may not stop.
pub fn users(target: &Target, may_release: bool) -> Option<Protection> {
    let (what, advice) = if target
        .uses
        .iter()
        .any(|disk_use| disk_use.is_obstacle(may_release))
    {
        let uses: Vec<_> = target
            .uses
            .iter()
            .map(|disk_use| disk_use.description.as_str())
            .collect();
        (
            uses.join("; "),
            "unmount or release it first, or add --release-in-use",
        )
    } else if target.is_locked_by_another() {
        (
            "another process, perhaps another glowplug, holds its lock".to_owned(),
            "wait for that process to finish",
        )
    } else {
        return None;
    };
    Some(protection(
        ProtectionKind::InUse,
        target.footprint.clone(),
        what,
        advice,
    ))
}

/// Protects a disk with an array or volume that extends to a disk outside `claimed`.
pub fn shared_stack(machine: &Machine, target: &Target, claimed: &[Device]) -> Option<Protection> {
    let (disk_use, other) = target
        .uses
        .iter()
        .find_map(|disk_use| Some((disk_use, disk_use.other_disk(machine, claimed)?)))?;
    let what = format!(
        "{}, which also uses {}",
        disk_use.description,
        other.path().display()
    );
    Some(protection(
        ProtectionKind::InUse,
        target.footprint.clone(),
        what,
        "stop it first, or add --release-in-use",
    ))
}

pub fn boot_media(machine: &Machine) -> impl Iterator<Item = Protection> {
    machine.boot_media().into_iter().filter_map(|device| {
        let footprint = Footprint::of(machine, &device.path())?;
        let what = "this machine booted from it";
        Some(protection(
            ProtectionKind::InUse,
            footprint,
            what,
            "name another disk",
        ))
    })
}

pub fn inputs(machine: &Machine, install: &Install, image: &Location) -> Vec<Protection> {
    let input = |is_image, what: &str, path: &Path| {
        let what = format!("{what}, {}", path.display());
        let advice = "copy that elsewhere first, or use another disk";
        Some(protection(
            ProtectionKind::Input { is_image },
            Footprint::of(machine, path)?,
            what,
            advice,
        ))
    };
    let path = |location: &Location| {
        if let Location::Path(path) = location {
            Some(path.clone())
        } else {
            None
        }
    };
    let others = [
        &install.ignition,
        &install.cloud_config,
        &install.node_config,
        &install.source.key,
    ];
    let others = others
        .into_iter()
        .flatten()
        .chain(&install.snippets)
        .filter_map(path);
    let others = others
        .chain(path(&image.signature()))
        .chain(install.files_dir.clone());
    let image = path(image).and_then(|path| input(true, "the image itself", &path));
    image
        .into_iter()
        .chain(others.filter_map(|path| input(false, "an input", &path)))
        .collect()
}

/// Protects the partitions of this disk that the user asked to keep.
pub fn kept(old: &OldDisk, operations: &[Operation]) -> Result<Vec<Protection>> {
    let mut protections = Vec::new();
    for partition in &old.kept {
        let footprint = old.target.footprint.part(&partition.range);
        let reaches = |operation: &&Operation| operation.overlaps(&footprint);
        // Reading the whole partition is slow, so that is done only if an operation would format
        // it.
        let is_blank = operations
            .iter()
            .filter(reaches)
            .any(|operation| operation.impact == Impact::Format)
            && probe::is_blank(&old.target, &partition.range)?;
        let advice = match operations
            .iter()
            .filter(reaches)
            .find(|operation| operation.cause == Cause::Image && operation.impact == Impact::Erase)
        {
            Some(_) => {
                "it is in the way of the image, so it cannot be kept; copy its data elsewhere first"
            }
            None => "leave that out, or do not keep that partition",
        };
        let (label, start_mib) = (
            glowplug_base::text::excerpt(&partition.label),
            partition.range.start >> 20,
        );
        let what = format!(
            "the kept partition {label}, at {start_mib} MiB of {}",
            old.target.path.display()
        );
        protections.push(protection(
            ProtectionKind::Kept { is_blank },
            footprint,
            what,
            advice,
        ));
    }
    Ok(protections)
}

/// Protects the partitions that are neither kept nor part of the system, because the user may have
/// meant to keep one. `keep` is the option that matches nothing.
pub fn perhaps_kept(old: &OldDisk, image: &Table, keep: &str) -> Vec<Protection> {
    let system = old.table.as_ref().and_then(os::installed_on);
    let is_system_partition = |partition: &Partition| {
        let is_in_image = image.partitions.iter().any(|shipped| {
            shipped.label == partition.label
                && shipped.range.start == partition.range.start
                && shipped.kind == partition.kind
                && shipped.number == partition.number
        });
        is_in_image || system.is_some_and(|system| system.owns_partition(&partition.label))
    };
    let listed = old.table.iter().flat_map(|table| &table.partitions);
    let system_partitions: Vec<_> = listed
        .filter(|partition| is_system_partition(partition))
        .collect();
    let advice = format!(
        "{keep} matches no partition, and may have been meant for that one; correct it, or leave \
         it out to have that partition erased"
    );
    let others = old.others.iter();
    others
        .filter(|(_, range)| {
            system_partitions
                .iter()
                .all(|partition| partition.range != *range)
        })
        .map(|(name, range)| {
            let what = format!("partition {name} of {}", old.target.path.display());
            protection(
                ProtectionKind::PerhapsKept,
                old.target.footprint.part(range),
                what,
                &advice,
            )
        })
        .collect()
}

const REINSTALL_ADVICE: &str = "a first install erases nothing, so run glowplug-server reinstall, or leave out --first-install";

/// Protects the whole disk from a first install, unless the disk is blank.
pub fn occupied(disk: &Target) -> Result<Option<Protection>> {
    Ok(
        disk_contents::describe(disk, SearchDepth::Thorough)?.map(|occupant| {
            let what = format!("{} holds {occupant}", disk.describe());
            protection(
                ProtectionKind::Occupied,
                disk.footprint.clone(),
                what,
                REINSTALL_ADVICE,
            )
        }),
    )
}

/// Protects even a blank `target` from a first install, if the machine has an install on another
/// disk.
pub fn installed_elsewhere(machine: &Machine, target: &Target) -> Option<Protection> {
    let other = existing::on_other_disks(machine, target)
        .into_iter()
        .next()?;
    let what = format!("another disk, {}, holds an install", other.describe());
    Some(protection(
        ProtectionKind::Occupied,
        target.footprint.clone(),
        what,
        REINSTALL_ADVICE,
    ))
}

/// Protects the data on a disk whose name may have changed since the last boot. The sign of that is
/// that the old install is on `installed`, which is not the install disk.
pub fn foreign_data(
    machine: &Machine,
    disk: &Target,
    installed: &Target,
) -> Result<Option<Protection>> {
    let (Some(device), Some(installed_device)) = (&disk.device, &installed.device) else {
        return Ok(None);
    };
    if existing::holds_install(disk) {
        return Ok(None);
    }
    let Some(occupant) = disk_contents::describe(disk, SearchDepth::Thorough)? else {
        return Ok(None);
    };
    let all_disks = choose::hardware(machine);
    let advice = format!(
        "the old install is on {}, and such names change between boots, so name the disk by a \
         selector: {} is the old install's, and {} is this one",
        installed.path.display(),
        selector::unique_selector_for(&installed_device.info(), &all_disks),
        selector::unique_selector_for(&device.info(), &all_disks),
    );
    let what = format!("{}, which holds {occupant}", disk.describe());
    Ok(Some(protection(
        ProtectionKind::ForeignData,
        disk.footprint.clone(),
        what,
        &advice,
    )))
}

pub fn reused(reuse: &Reuse) -> impl Iterator<Item = Protection> {
    let advice = format!(
        "copy its data elsewhere, or allow it to be erased with {}",
        reuse.wipe_setting
    );
    reuse.extents.iter().map(move |extent| {
        protection(
            ProtectionKind::Reused,
            extent.footprint(),
            &reuse.what,
            &advice,
        )
    })
}

/// Protects Ceph or ZFS data on a disk that the user did not name, or named by a kernel name such
/// as sda. Those names change between boots, and a storage node's data disks look much like its
/// system disk.
pub fn storage_data(
    machine: &Machine,
    old: &OldDisk,
    name: Option<&str>,
) -> Result<Option<Protection>> {
    let target: &Arc<Target> = &old.target;
    let Some(device) = &target.device else {
        return Ok(None);
    };
    if let Some(name) = name
        && (!device.is_kernel_name(name)
            || machine
                .disks()
                .iter()
                .filter(|disk| disk.is_readable_disk())
                .count()
                < 2)
    {
        return Ok(None);
    }
    let Some(kind) = storage_kind(old)? else {
        return Ok(None);
    };
    let serial = device.serial().unwrap_or_else(|| "unknown".into());
    let what = format!(
        "{}, which holds {kind} data; its serial is {serial}",
        target.path.display()
    );
    let advice = match name {
        Some(_) => {
            "such names change between boots, so name the disk by serial= or by its id, or add --erase-data"
        }
        None => "add --erase-data to erase that too",
    };
    Ok(Some(protection(
        ProtectionKind::StorageData,
        target.footprint.clone(),
        what,
        advice,
    )))
}

/// Returns "Ceph" or "ZFS" if the disk holds such data outside its kept partitions.
fn storage_kind(old: &OldDisk) -> Result<Option<&'static str>> {
    let target = &old.target;
    let ranges = old.others.iter().map(|(_, range)| range.clone());
    for range in ranges.chain(std::iter::once(0..target.size)) {
        // When the whole disk is probed, a kept partition's labels can be mistaken for the disk's
        // own.
        let is_in_kept_partition = |kind: &&str| {
            let mut inside = old.kept.iter().filter(|kept| overlap(&kept.range, &range));
            inside.any(|kept| {
                probe::contents(target, kept.range.clone()).is_ok_and(|kinds| kinds.contains(kind))
            })
        };
        let mut kinds = probe::contents(target, range.clone())?.into_iter();
        if let Some(kind) =
            kinds.find(|kind| matches!(*kind, "Ceph" | "ZFS") && !is_in_kept_partition(kind))
        {
            return Ok(Some(kind));
        }
    }
    Ok(None)
}
