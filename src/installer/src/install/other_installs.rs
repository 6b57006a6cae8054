//! Other disks that carry a system which finds its filesystems by label. With two, it picks one
//! at random or stops.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use tracing::warn;

use glowplug_ignition::model::Storage;

use super::existing::{self, Existing};
use super::old_disk::OldDisk;
use super::options::Install;
use crate::disk::acts::Harm;
use crate::disk::gpt::Table;
use crate::disk::inventory::{Device, Machine};
use crate::disk::target::Target;
use crate::disk::{choose, names, probe};
use crate::os::system::System;
use crate::{os, storage};

/// Disks can swap names between two boots, and `keep` must not then erase a second one.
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

/// A filesystem with a label of which the system bears no second.
struct DuplicateLabel {
    label: String,
    range: Range<u64>,
}

/// The disks that are to be cleared. Without that wish, each is warned of or refused. `first_boot`
/// is the storage of the installed system's config.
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
    // A machine does not boot from loop devices, and an image is not booted beside the host's
    // disks. A loop device that starts inside its file shows a partition, and is no disk.
    let is_loop = |disk: &Device| disk.backing_file().is_some();
    let is_beside = |disk: &&Device| {
        disk.is_readable_disk()
            && is_loop(disk) == is_loop(target)
            && disk.offset_in_backing_file() == 0
    };
    // A system that moves itself finds its boot loaders by label too, and would copy another's.
    let layout = system.layout();
    let moved = layout
        .needed
        .iter()
        .filter(|_| layout.is_moved_by(first_boot));
    let misleads = |table: &Table| {
        system.is_misled_by(table)
            || (os::installed_on(table).is_some()
                && moved.clone().any(|own| table.labelled(own).is_some()))
    };
    let mut found: Vec<OldDisk> = Vec::new();
    for disk in machine.disks().iter().filter(is_beside) {
        let Ok(other) = Target::examine(machine, &disk.path()) else {
            continue;
        };
        let planned = storage.disks().map(|disk| &disk.target);
        let mut known = planned.chain(found.iter().map(|it| &it.target));
        if known.any(|own| own.footprint.overlaps(&other.footprint)) {
            continue;
        }
        let is_install = matches!(other.table(), Ok(Some(table)) if misleads(&table));
        let namesakes = namesakes(system, &other).unwrap_or_default();
        if !is_install && namesakes.is_empty() {
            continue;
        }
        let name = choose::summary(&disk.facts());
        if let Some(root) = namesakes
            .iter()
            .find(|it| !is_install && it.label == layout.root)
        {
            object(
                install,
                system,
                &name,
                Some(root),
                "change that label, or wipe that disk",
            )?;
        }
        if !install.clear_other_installs {
            object(
                install,
                system,
                &name,
                namesakes.first(),
                "--clear-other-installs erases it",
            )?;
            continue;
        }
        let opened = Arc::new(names::open(machine, &disk.path(), install.access())?);
        let mut old = OldDisk::of_install(&opened, install)?;
        if let Some(kept) = namesakes
            .iter()
            .find(|own| old.kept.iter().any(|it| it.range == own.range))
        {
            object(
                install,
                system,
                &name,
                Some(kept),
                "do not keep it, or change its label",
            )?;
        }
        if !is_install {
            let lost = |it: DuplicateLabel| {
                (
                    format!(
                        "the filesystem labelled {} on {}",
                        it.label,
                        opened.describe()
                    ),
                    it.range,
                )
            };
            (old.others, old.keeps_table) = (namesakes.into_iter().map(lost).collect(), true);
        }
        found.push(old);
    }
    Ok(found)
}

/// The same for the disks that the install writes to anyway.
fn check_planned(
    install: &Install,
    system: &dyn System,
    storage: &storage::StoragePlan,
) -> Result<()> {
    if let Some(label) = system
        .layout()
        .unique_labels
        .iter()
        .find(|own| storage.makes_label(own))
    {
        bail!(
            "a snippet makes a second filesystem labelled {label}, which would stop {}'s first boot; give it another label",
            system.name()
        );
    }
    for (index, disk) in storage.disks().enumerate() {
        let stays = |DuplicateLabel { range, .. }: &DuplicateLabel| {
            let (start, kept) = (
                disk.target.footprint.part(&(range.start..range.start + 1)),
                &storage.install.kept,
            );
            let is_erased = storage
                .acts
                .iter()
                .any(|act| act.harm == Harm::Erase && act.reaches(&start));
            !is_erased && (index > 0 || kept.iter().any(|it| it.range == *range))
        };
        let is_install = index > 0
            && disk
                .table
                .as_ref()
                .is_some_and(|it| system.is_misled_by(it));
        let namesake = namesakes(system, &disk.target)?.into_iter().find(stays);
        if is_install || namesake.is_some() {
            let way_out = if index > 0 {
                "give it wipe_table"
            } else {
                "do not keep it, or change its label"
            };
            object(install, system, &disk.name, namesake.as_ref(), way_out)?;
        }
    }
    Ok(())
}

fn namesakes(system: &dyn System, disk: &Target) -> Result<Vec<DuplicateLabel>> {
    let (labels, mut found) = (system.layout().unique_labels, Vec::new());
    if labels.is_empty() {
        return Ok(found);
    }
    let listed = disk
        .table()?
        .into_iter()
        .flat_map(|table| table.partitions)
        .map(|it| it.range);
    let listed = listed.chain(
        probe::mbr_partitions(disk)?
            .into_iter()
            .map(|(_, range)| range),
    );
    for range in listed
        .chain(std::iter::once(0..disk.size))
        .filter(|it| it.end <= disk.size)
    {
        let label = probe::filesystem(disk, range.clone())?.map(|it| it.label);
        let label = label.filter(|own| labels.contains(&own.as_str()));
        found.extend(label.map(|label| DuplicateLabel { label, range }));
    }
    Ok(found)
}

fn object(
    install: &Install,
    system: &dyn System,
    disk: &str,
    namesake: Option<&DuplicateLabel>,
    way_out: &str,
) -> Result<()> {
    let name = system.record_site().system;
    if let Some(DuplicateLabel { label, .. }) = namesake {
        bail!(
            "{disk} has a filesystem labelled {label} too, which would stop {name}'s first boot; {way_out}"
        );
    }
    ensure!(
        system.layout().unique_labels.is_empty(),
        "{disk} has {name}'s labels too, which would mislead its first boot; {way_out}"
    );
    let message =
        format!("{disk} has {name}'s labels too, so the next boot may pick its root; {way_out}");
    ensure!(!install.is_unattended, message);
    warn!("{message}");
    Ok(())
}
