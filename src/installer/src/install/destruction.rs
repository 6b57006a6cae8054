//! Lists everything that an install destroys and everything that it must not destroy, and passes
//! both lists to `guards`.

use std::sync::Arc;

use anyhow::{Result, ensure};

use glowplug_base::fetch::Location;
use glowplug_base::text;

use super::guards::{self, AllowedOperations, Protection};
use super::old_disk::{Clearing, OldDisk};
use super::options::{DiskChoice, Install};
use super::{existing, near_miss, protections};
use crate::disk::gpt::{Partition, Table};
use crate::disk::inventory::Machine;
use crate::disk::operations::{Cause, Extent, Impact, Operation};
use crate::disk::ranges;
use crate::disk::target::Target;
use crate::storage::{self, FirstBoot, PlannedDisk};

pub struct Destruction {
    pub clearing: Clearing,
    pub other_installs: Vec<Clearing>,
    pub allowed: AllowedOperations,
    /// Descriptions of the existing data that is left in place for the first boot to reuse.
    pub spared: Vec<String>,
}

/// The parts of a plan that destroy something.
pub struct Sources<'a> {
    pub old: &'a OldDisk,
    pub image: (&'a Location, &'a Table),
    pub storage: &'a storage::StoragePlan,
    pub other_installs: &'a [OldDisk],
    pub first_boot: &'a FirstBoot,
    /// Whether the first boot will merge configs that could not be fetched. They might reuse any
    /// data.
    pub has_unseen_configs: bool,
}

/// Refuses a disk that is in use, before anything is fetched for it.
pub fn check_free(machine: &Machine, target: &Arc<Target>, install: &Install) -> Result<()> {
    let users = protections::users(target, install.release_in_use);
    let in_the_way = Vec::from_iter(protections::boot_media(machine).chain(users));
    guards::check(vec![Operation::claim(target, Cause::Clearing)], &in_the_way).map(drop)
}

/// Refuses a first install on a disk that is not blank, before anything is fetched for it.
pub fn check_blank(machine: &Machine, target: &Arc<Target>) -> Result<()> {
    let in_the_way = protections::occupied(target)?;
    let in_the_way = in_the_way.or_else(|| protections::installed_elsewhere(machine, target));
    guards::check(
        vec![erase_all(target, Cause::Clearing)],
        in_the_way.as_slice(),
    )
    .map(drop)
}

/// Refuses a first install if any other disk holds data. This is needed when some of the first
/// boot's actions are unknown.
fn check_others_are_blank(machine: &Machine, target: &Target) -> Result<()> {
    for disk in existing::other_disks(machine, target) {
        let disk = Arc::new(disk);
        let mut in_the_way = protections::occupied(&disk)?;
        if let Some(protection) = &mut in_the_way {
            protection.what +=
                ", and the Ignition config refers to one that cannot be checked for a wipe";
        }
        guards::check(
            vec![erase_all(&disk, Cause::FirstBoot("references"))],
            in_the_way.as_slice(),
        )?;
    }
    Ok(())
}

fn erase_all(disk: &Arc<Target>, cause: Cause) -> Operation {
    Operation::new(
        Impact::Erase,
        cause,
        disk.describe(),
        vec![Extent::whole(disk)],
    )
}

/// Refuses an image that would overwrite a kept partition, before a table is planned that holds
/// both.
pub fn check_room(old: &OldDisk, image: &Table) -> Result<()> {
    let operations = vec![image_operation(&old.target, image)];
    let kept = protections::kept(old, &operations)?;
    guards::check(operations, &kept).map(drop)
}

fn image_operation(target: &Arc<Target>, image: &Table) -> Operation {
    let [_, backup] = image.for_disk(target.size).copies();
    let what = format!(
        "the first {} of it, and its last sectors",
        text::size(image.disk_size())
    );
    Operation::new(
        Impact::Erase,
        Cause::Image,
        what,
        Extent::all(target, [0..image.disk_size(), backup]),
    )
}

/// Describes another install's disk as it will be after clearing.
pub fn cleared(other: &OldDisk) -> PlannedDisk {
    let (target, old_table) = (other.target.clone(), other.table.clone());
    let table = old_table.as_ref().map(|table| match other.keeps_table {
        true => table.clone(),
        false => table.for_disk(target.size).unbootable_with(&other.kept),
    });
    PlannedDisk {
        name: target.path.display().to_string(),
        target,
        old_table,
        table,
        wipes_table: false,
    }
}

impl Destruction {
    pub fn plan(machine: &Machine, install: &Install, sources: &Sources<'_>) -> Result<Self> {
        let (other_installs, first_boot) = (sources.other_installs, sources.first_boot);
        let clearing = clear_install_disk(sources)?;
        let clearings = other_installs.iter().map(|other| match other.keeps_table {
            true => Ok(other.clearing_of_others(Cause::OtherInstall)),
            false => other.clearing(Cause::OtherInstall, cleared(other).table, &[], &[]),
        });
        let clearings = clearings.collect::<Result<Vec<_>>>()?;

        let operations = list_operations(sources, &clearing, &clearings);

        let protections = list_protections(machine, install, sources, &operations)?;
        let allowed = guards::check(operations, &protections)?;
        if install.first_install && sources.has_unseen_configs && sources.old.target.is_hardware() {
            check_others_are_blank(machine, &sources.old.target)?;
        }
        let failures = &first_boot.failures;
        ensure!(
            failures.is_empty(),
            "the Ignition config would stop the first boot: {}",
            text::mistakes(failures)
        );
        let spared = first_boot
            .reused
            .iter()
            .map(|reuse| reuse.what.clone())
            .collect();
        Ok(Self {
            clearing,
            other_installs: clearings,
            allowed,
            spared,
        })
    }
}

fn list_operations(
    sources: &Sources<'_>,
    clearing: &Clearing,
    clearings: &[Clearing],
) -> Vec<Operation> {
    let Sources {
        old,
        image: (_, image),
        storage,
        other_installs,
        first_boot,
        ..
    } = sources;
    let mut operations = vec![Operation::claim(&old.target, Cause::Clearing)];
    operations.extend(
        storage
            .disks()
            .skip(1)
            .map(|disk| Operation::claim(&disk.target, Cause::Snippet("storage section"))),
    );
    operations.extend(
        other_installs
            .iter()
            .map(|other| Operation::claim(&other.target, Cause::OtherInstall)),
    );
    operations.extend(
        clearing
            .operations
            .iter()
            .cloned()
            .chain([image_operation(&old.target, image)]),
    );
    operations.extend(
        storage
            .operations
            .iter()
            .chain(clearings.iter().flat_map(|clearing| &clearing.operations))
            .cloned(),
    );
    operations.extend(first_boot.operations.iter().cloned());
    operations
}

/// Plans the clearing of the install disk. As with flatcar-install, data beyond the image is left
/// in place if the installed system's config will reuse it.
fn clear_install_disk(sources: &Sources<'_>) -> Result<Clearing> {
    let Sources {
        old,
        storage,
        first_boot,
        ..
    } = sources;
    let disk = &storage.install;
    let reused = first_boot
        .reused
        .iter()
        .filter(|reuse| reuse.is_whole)
        .flat_map(|reuse| &reuse.extents);
    let mut reused: Vec<_> = reused
        .filter(|extent| Arc::ptr_eq(&extent.disk, &old.target))
        .map(|extent| extent.range.clone())
        .collect();
    let staying = [&disk.kept[..], &disk.recreated].concat();
    let table = disk
        .table
        .unbootable_with(&with_old_numbers(staying, old, disk.table.slots()));
    let new_ranges = disk
        .new_partitions()
        .map(|partition| partition.range.clone())
        .chain(first_boot.partitions());
    let new_ranges: Vec<_> = new_ranges.collect();
    if sources.has_unseen_configs
        && old
            .contents
            .iter()
            .all(|kind| matches!(*kind, "GPT" | "MBR"))
    {
        let beyond = sources.image.1.disk_size()..disk.table.usable().end;
        reused.extend(ranges::without(vec![beyond], &new_ranges));
    }
    old.clearing(Cause::Clearing, Some(table), &reused, &new_ranges)
}

/// Gives the partitions that stay their old numbers. They get their new numbers only at the commit,
/// so that `--keep-number` still means the same partitions after a failed install. If the new table
/// has no slot for one of the old numbers, all partitions get their new numbers at once.
fn with_old_numbers(staying: Vec<Partition>, old: &OldDisk, slots: u32) -> Vec<Partition> {
    let renumbered = |partition: &Partition| {
        let mut listed = old.table.iter().flat_map(|table| &table.partitions);
        let number = listed
            .find(|before| before.range.start == partition.range.start)?
            .number;
        (number <= slots).then(|| Partition {
            number,
            ..partition.clone()
        })
    };
    let with_old_numbers: Option<Vec<_>> = staying.iter().map(renumbered).collect();
    with_old_numbers.unwrap_or(staying)
}

fn list_protections(
    machine: &Machine,
    install: &Install,
    sources: &Sources<'_>,
    operations: &[Operation],
) -> Result<Vec<Protection>> {
    let Sources {
        old,
        image: (image, image_table),
        storage,
        other_installs,
        first_boot,
        ..
    } = sources;
    let claimed = || {
        storage
            .disks()
            .map(|disk| &disk.target)
            .chain(other_installs.iter().map(|other| &other.target))
    };
    let mut protected: Vec<_> = claimed()
        .filter_map(|disk| protections::users(disk, install.release_in_use))
        .collect();
    if !install.release_in_use {
        let claimed_devices: Vec<_> = claimed().filter_map(|disk| disk.device.clone()).collect();
        protected.extend(
            claimed().filter_map(|disk| protections::shared_stack(machine, disk, &claimed_devices)),
        );
    }
    protected.extend(protections::boot_media(machine));
    protected.extend(protections::inputs(machine, install, image));
    let moved_install = moved_install(machine, install, &old.target);
    let mut old_disks = Vec::new();
    for disk in first_boot.disks() {
        let is_install_disk = Arc::ptr_eq(&old.target, &disk.target);
        let is_other_install =
            (other_installs.iter()).any(|other| Arc::ptr_eq(&other.target, &disk.target));
        let contents = match is_other_install || is_install_disk {
            true => OldDisk::of_install(&disk.target, install)?,
            false => OldDisk::read(&disk.target, &install.kept_labels)?,
        };
        // `check_blank` has already checked the install disk.
        if install.first_install && !is_install_disk {
            protected.extend(protections::occupied(&disk.target)?);
        }
        protected.extend(protections::kept(&contents, operations)?);
        near_miss::check_other_disk(&install.kept_labels, old, &contents, operations)?;
        let name = match &install.disk {
            _ if is_other_install => None,
            _ if !is_install_disk => Some(disk.name.clone()),
            DiskChoice::Named(path) => Some(path.to_string_lossy().into_owned()),
            DiskChoice::Auto | DiskChoice::Selected(_) | DiskChoice::Smallest(_) => None,
        };
        if !install.erase_data && (is_other_install || name.is_some()) {
            protected.extend(protections::storage_data(
                machine,
                &contents,
                name.as_deref(),
            )?);
        }
        if let Some(installed) = &moved_install
            && (is_install_disk || name.is_some_and(|name| disk.target.has_kernel_name(&name)))
        {
            protected.extend(protections::foreign_data(machine, &disk.target, installed)?);
        }
        old_disks.push(contents);
    }
    if let Some(keep) = near_miss::unmatched_keep(install, &old_disks) {
        let perhaps_kept = |disk| protections::perhaps_kept(disk, image_table, &keep);
        protected.extend(old_disks.iter().flat_map(perhaps_kept));
    }
    protected.extend(
        storage
            .reused
            .iter()
            .chain(&first_boot.reused)
            .flat_map(protections::reused),
    );
    Ok(protected)
}

/// Returns the disk that holds the old install, if that is not the install disk and the install
/// disk was not chosen by a stable identifier. The kernel's disk names may then have changed since
/// the last boot.
fn moved_install(machine: &Machine, install: &Install, target: &Target) -> Option<Target> {
    if install.disk.identifies(target) || existing::holds_install(target) {
        return None;
    }
    existing::on_other_disks(machine, target).into_iter().next()
}
