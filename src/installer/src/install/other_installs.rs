//! Finds other disks that would confuse a system that finds its filesystems by label. If two
//! filesystems have the same label, such a system picks one at random or fails to boot.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use tracing::warn;

use glowplug_ignition::model::Storage;

use super::existing::{self, Existing};
use super::old_disk::OldDisk;
use super::options::Install;
use crate::disk::gpt::{Partition, Table};
use crate::disk::inventory::{Device, Machine};
use crate::disk::operations::Impact;
use crate::disk::target::Target;
use crate::disk::{choose, names, probe};
use crate::os::system::System;
use crate::{os, storage};

/// Fails if another disk holds the install that `--if-installed keep` should keep. Disks can swap
/// names between two boots, and that must not lead to a second disk being erased.
pub fn check_none_is_kept(machine: &Machine, target: &Target, install: &Install) -> Result<()> {
    for other in existing::on_other_disks(machine, target) {
        let (name, target_name) = (other.describe(), target.path.display());
        match existing::examine(&other, install.install_id.as_deref())? {
            Existing::Finished(_) => bail!(
                "--if-installed keep: the finished install is on {name}, not on {target_name}; name \
                 that disk, or give a new install id, as glowplug-server reinstall does"
            ),
            Existing::Damaged(damage) => damage
                .check_replaceable(install)
                .with_context(|| format!("the install is on {name}, not on {target_name}"))?,
            Existing::Nothing | Existing::Superseded(_) => {}
        }
    }
    Ok(())
}

/// A filesystem with a label that the system needs to be unique on the machine.
struct DuplicateLabel {
    label: String,
    range: Range<u64>,
}

/// Returns the other disks that `--clear-other-installs` clears. Without that option, each
/// conflicting disk causes a warning or an error. `first_boot` is the storage section of the
/// installed system's config.
pub fn find(
    machine: &Machine,
    install: &Install,
    system: &dyn System,
    storage: &storage::StoragePlan,
    first_boot: &Storage,
) -> Result<Vec<OldDisk>> {
    check_planned(install, system, storage)?;
    let Some(target) = storage
        .disks()
        .next()
        .and_then(|disk| disk.target.device.as_ref())
    else {
        return Ok(Vec::new());
    };
    // Loop devices conflict only with other loop devices: a machine does not boot from them, and an
    // image is not booted alongside the host's disks. A loop device with an offset into its file is
    // a partition, not a disk.
    let is_loop = |disk: &Device| disk.backing_file().is_some();
    let can_conflict = |disk: &&Device| {
        disk.is_readable_disk()
            && is_loop(disk) == is_loop(target)
            && disk.offset_in_backing_file() == 0
    };
    // A system that moves itself at the first boot finds its boot loaders by label too, and could
    // copy those of another install.
    let layout = system.layout();
    let moved = layout
        .needed
        .iter()
        .filter(|_| layout.is_moved_by(first_boot));
    let misleads = |table: &Table| {
        system.is_misled_by(table)
            || (os::installed_on(table).is_some()
                && moved.clone().any(|label| table.labelled(label).is_some()))
    };
    let mut to_clear: Vec<OldDisk> = Vec::new();
    for disk in machine.disks().iter().filter(can_conflict) {
        let Ok(other) = Target::open_for_planning(machine, &disk.path()) else {
            continue;
        };
        let planned = storage.disks().map(|disk| &disk.target);
        let mut known = planned.chain(to_clear.iter().map(|old| &old.target));
        if known.any(|target| target.footprint.overlaps(&other.footprint)) {
            continue;
        }
        let is_install = matches!(other.table(), Ok(Some(table)) if misleads(&table));
        let duplicates = duplicate_labels(system, &other).unwrap_or_default();
        if !is_install && duplicates.is_empty() {
            continue;
        }
        let name = choose::summary(&disk.info());
        if let Some(root) = duplicates
            .iter()
            .find(|duplicate| !is_install && duplicate.label == layout.root)
        {
            report_conflict(
                install,
                system,
                &name,
                Some(root),
                "change that label, or wipe that disk",
            )?;
        }
        if !install.clear_other_installs {
            report_conflict(
                install,
                system,
                &name,
                duplicates.first(),
                "--clear-other-installs erases it",
            )?;
            continue;
        }
        let opened = Arc::new(names::open(machine, &disk.path(), install.access())?);
        let mut old = OldDisk::of_install(&opened, install)?;
        check_none_stays(install, system, &name, &duplicates, &old.kept)?;
        if !is_install {
            let lost = |duplicate: DuplicateLabel| {
                (
                    format!(
                        "the filesystem labelled {} on {}",
                        duplicate.label,
                        opened.describe()
                    ),
                    duplicate.range,
                )
            };
            (old.others, old.keeps_table) = (duplicates.into_iter().map(lost).collect(), true);
        }
        to_clear.push(old);
    }
    Ok(to_clear)
}

/// Checks for conflicting labels on the disks that the install writes to anyway.
fn check_planned(
    install: &Install,
    system: &dyn System,
    storage: &storage::StoragePlan,
) -> Result<()> {
    if let Some(label) = system
        .layout()
        .unique_labels
        .iter()
        .find(|label| storage.makes_label(label))
    {
        bail!(
            "a snippet makes a second filesystem labelled {label}, which would stop {}'s first boot; give it another label",
            system.name()
        );
    }
    for (index, disk) in storage.disks().enumerate() {
        let is_erased = |DuplicateLabel { range, .. }: &DuplicateLabel| {
            let start = disk.target.footprint.part(&(range.start..range.start + 1));
            storage
                .operations
                .iter()
                .any(|operation| operation.impact == Impact::Erase && operation.overlaps(&start))
        };
        let mut duplicates = duplicate_labels(system, &disk.target)?;
        duplicates.retain(|duplicate| !is_erased(duplicate));
        let is_install_disk = index == 0;
        let misleads = |table| system.is_misled_by(table);
        if is_install_disk {
            check_none_stays(
                install,
                system,
                &disk.name,
                &duplicates,
                &storage.install.kept,
            )?;
        } else if disk.table.as_ref().is_some_and(misleads) || !duplicates.is_empty() {
            report_conflict(
                install,
                system,
                &disk.name,
                duplicates.first(),
                "give it wipe_table",
            )?;
        }
    }
    Ok(())
}

/// Fails if one of the `duplicates` would survive the clearing of its disk in a kept partition.
fn check_none_stays(
    install: &Install,
    system: &dyn System,
    disk: &str,
    duplicates: &[DuplicateLabel],
    kept: &[Partition],
) -> Result<()> {
    let is_kept = |duplicate: &&DuplicateLabel| {
        kept.iter()
            .any(|partition| partition.range == duplicate.range)
    };
    match duplicates.iter().find(is_kept) {
        Some(duplicate) => report_conflict(
            install,
            system,
            disk,
            Some(duplicate),
            "do not keep it, or change its label",
        ),
        None => Ok(()),
    }
}

fn duplicate_labels(system: &dyn System, disk: &Target) -> Result<Vec<DuplicateLabel>> {
    let (labels, mut duplicates) = (system.layout().unique_labels, Vec::new());
    if labels.is_empty() {
        return Ok(duplicates);
    }
    let listed = disk
        .table()?
        .into_iter()
        .flat_map(|table| table.partitions)
        .map(|partition| partition.range);
    let listed = listed.chain(
        probe::mbr_partitions(disk)?
            .into_iter()
            .map(|(_, range)| range),
    );
    for range in listed
        .chain(std::iter::once(0..disk.size))
        .filter(|range| range.end <= disk.size)
    {
        let label = probe::filesystem(disk, range.clone())?.map(|filesystem| filesystem.label);
        let label = label.filter(|label| labels.contains(&label.as_str()));
        duplicates.extend(label.map(|label| DuplicateLabel { label, range }));
    }
    Ok(duplicates)
}

/// Reports a disk that conflicts with the new install. This is only a warning if the system can
/// still boot and somebody is there to read it.
fn report_conflict(
    install: &Install,
    system: &dyn System,
    disk: &str,
    duplicate: Option<&DuplicateLabel>,
    advice: &str,
) -> Result<()> {
    let name = system.record_location().system;
    if let Some(DuplicateLabel { label, .. }) = duplicate {
        bail!(
            "{disk} has a filesystem labelled {label} too, which would stop {name}'s first boot; {advice}"
        );
    }
    ensure!(
        system.layout().unique_labels.is_empty(),
        "{disk} has {name}'s labels too, which would mislead its first boot; {advice}"
    );
    let message =
        format!("{disk} has {name}'s labels too, so the next boot may pick its root; {advice}");
    ensure!(!install.is_unattended, message);
    warn!("{message}");
    Ok(())
}
