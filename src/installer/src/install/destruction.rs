//! Lists all that an install destroys, and all that it must not, and has the one judged against the
//! other.

use std::sync::Arc;

use anyhow::{Result, ensure};

use glowplug_base::fetch::Location;
use glowplug_base::text;

use super::guards::{self, Judged, Protection};
use super::old_disk::{Clearing, OldDisk};
use super::options::{DiskChoice, Install};
use super::{existing, near_miss, protections};
use crate::disk::acts::{Act, Cause, Extent, Harm};
use crate::disk::gpt::{Partition, Table};
use crate::disk::inventory::Machine;
use crate::disk::ranges;
use crate::disk::target::Target;
use crate::storage::{self, FirstBoot, PlannedDisk};

pub struct Destruction {
    pub clearing: Clearing,
    pub other_installs: Vec<Clearing>,
    pub judged: Judged,
    /// What the first boot will find as it is now.
    pub spared: Vec<String>,
}

/// The parts of a plan that destroy something.
pub struct Sources<'a> {
    pub old: &'a OldDisk,
    pub image: (&'a Location, &'a Table),
    pub storage: &'a storage::StoragePlan,
    pub other_installs: &'a [OldDisk],
    pub first_boot: &'a FirstBoot,
    /// Whether the first boot will merge configs that could not be had, and may reuse anything.
    pub has_unseen_configs: bool,
}

/// Refuses a disk that is in use, before anything is fetched for it.
pub fn check_free(machine: &Machine, target: &Arc<Target>, install: &Install) -> Result<()> {
    let users = protections::users(target, install.release_in_use);
    let found = Vec::from_iter(protections::boot_media(machine).chain(users));
    guards::judge(vec![Act::claim(target, Cause::Clearing)], &found).map(drop)
}

/// Refuses a first install on a disk that is not blank, before anything is fetched for it.
pub fn check_blank(machine: &Machine, target: &Arc<Target>) -> Result<()> {
    let found = protections::occupied(target)?;
    let found = found.or_else(|| protections::installed_elsewhere(machine, target));
    guards::judge(vec![erase_all(target, Cause::Clearing)], found.as_slice()).map(drop)
}

/// Refuses a first install beside any used disk, for when the first boot's acts are not all known.
fn check_others_are_blank(machine: &Machine, target: &Target) -> Result<()> {
    for disk in existing::other_disks(machine, target) {
        let disk = Arc::new(disk);
        let mut found = protections::occupied(&disk)?;
        if let Some(protection) = &mut found {
            protection.what +=
                ", and the Ignition config refers to one that cannot be checked for a wipe";
        }
        guards::judge(
            vec![erase_all(&disk, Cause::FirstBoot("references"))],
            found.as_slice(),
        )?;
    }
    Ok(())
}

fn erase_all(disk: &Arc<Target>, cause: Cause) -> Act {
    Act::new(
        Harm::Erase,
        cause,
        disk.describe(),
        vec![Extent::whole(disk)],
    )
}

/// Refuses an image that lands on a kept partition, before any table is planned around the two.
pub fn check_room(old: &OldDisk, image: &Table) -> Result<()> {
    let acts = vec![image_act(&old.target, image)];
    let kept = protections::kept(old, &acts)?;
    guards::judge(acts, &kept).map(drop)
}

fn image_act(target: &Arc<Target>, image: &Table) -> Act {
    let [_, backup] = image.for_disk(target.size).copies();
    let what = format!(
        "the first {} of it, and its last sectors",
        text::size(image.disk_size())
    );
    Act::new(
        Harm::Erase,
        Cause::Image,
        what,
        Extent::all(target, [0..image.disk_size(), backup]),
    )
}

/// Another install's disk as clearing leaves it.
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

        let acts = list_acts(sources, &clearing, &clearings);

        let protections = list_protections(machine, install, sources, &acts)?;
        let judged = guards::judge(acts, &protections)?;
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
            judged,
            spared,
        })
    }
}

fn list_acts(sources: &Sources<'_>, clearing: &Clearing, clearings: &[Clearing]) -> Vec<Act> {
    let Sources {
        old,
        image: (_, image),
        storage,
        other_installs,
        first_boot,
        ..
    } = sources;
    let mut acts = vec![Act::claim(&old.target, Cause::Clearing)];
    acts.extend(
        storage
            .disks()
            .skip(1)
            .map(|disk| Act::claim(&disk.target, Cause::Snippet("storage section"))),
    );
    acts.extend(
        other_installs
            .iter()
            .map(|other| Act::claim(&other.target, Cause::OtherInstall)),
    );
    acts.extend(
        clearing
            .acts
            .iter()
            .cloned()
            .chain([image_act(&old.target, image)]),
    );
    acts.extend(
        storage
            .acts
            .iter()
            .chain(clearings.iter().flat_map(|it| &it.acts))
            .cloned(),
    );
    acts.extend(first_boot.acts.iter().cloned());
    acts
}

/// As flatcar-install does, this leaves what the installed system's config will reuse beyond the
/// image.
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
        .filter(|it| Arc::ptr_eq(&it.disk, &old.target))
        .map(|it| it.range.clone())
        .collect();
    let staying = [&disk.kept[..], &disk.remade].concat();
    let table = disk
        .table
        .unbootable_with(&with_old_numbers(staying, old, disk.table.slots()));
    let fresh = disk
        .new_partitions()
        .map(|partition| partition.range.clone())
        .chain(first_boot.partitions());
    let fresh: Vec<_> = fresh.collect();
    if sources.has_unseen_configs
        && old
            .contents
            .iter()
            .all(|kind| matches!(*kind, "GPT" | "MBR"))
    {
        let beyond = sources.image.1.disk_size()..disk.table.usable().end;
        reused.extend(ranges::without(vec![beyond], &fresh));
    }
    old.clearing(Cause::Clearing, Some(table), &reused, &fresh)
}

/// Partitions get their new numbers only at the commit, so that after a failure `--keep-number`
/// still means the same ones. All keep their new numbers if the new table has no slot for an old one.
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
    let all: Option<Vec<_>> = staying.iter().map(renumbered).collect();
    all.unwrap_or(staying)
}

fn list_protections(
    machine: &Machine,
    install: &Install,
    sources: &Sources<'_>,
    acts: &[Act],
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
    let mut found: Vec<_> = claimed()
        .filter_map(|disk| protections::users(disk, install.release_in_use))
        .collect();
    if !install.release_in_use {
        let own: Vec<_> = claimed().filter_map(|disk| disk.device.clone()).collect();
        found.extend(claimed().filter_map(|disk| protections::shared_stack(machine, disk, &own)));
    }
    found.extend(protections::boot_media(machine));
    found.extend(protections::inputs(machine, install, image));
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
        // `check_blank` has judged the install disk.
        if install.first_install && !is_install_disk {
            found.extend(protections::occupied(&disk.target)?);
        }
        found.extend(protections::kept(&contents, acts)?);
        near_miss::check_other_disk(&install.kept_labels, old, &contents, acts)?;
        let name = match &install.disk {
            _ if is_other_install => None,
            _ if !is_install_disk => Some(disk.name.clone()),
            DiskChoice::Named(path) => Some(path.to_string_lossy().into_owned()),
            DiskChoice::Auto | DiskChoice::Selected(_) | DiskChoice::Smallest(_) => None,
        };
        if !install.erase_data && (is_other_install || name.is_some()) {
            found.extend(protections::storage_data(
                machine,
                &contents,
                name.as_deref(),
            )?);
        }
        if let Some(installed) = &moved_install
            && (is_install_disk || name.is_some_and(|name| disk.target.has_kernel_name(&name)))
        {
            found.extend(protections::foreign_data(machine, &disk.target, installed)?);
        }
        old_disks.push(contents);
    }
    if let Some(keep) = near_miss::unmatched_keep(install, &old_disks) {
        let perhaps_kept = |disk| protections::perhaps_kept(disk, image_table, &keep);
        found.extend(old_disks.iter().flat_map(perhaps_kept));
    }
    found.extend(
        storage
            .reused
            .iter()
            .chain(&first_boot.reused)
            .flat_map(protections::reused),
    );
    Ok(found)
}

/// The disk with the old install, if the install disk is another one and was not chosen by anything
/// that lasts from boot to boot. The kernel's names may then have moved.
fn moved_install(machine: &Machine, install: &Install, target: &Target) -> Option<Target> {
    if install.disk.identifies(target) || existing::holds_install(target) {
        return None;
    }
    existing::on_other_disks(machine, target).into_iter().next()
}
