//! Recognises an earlier install on a disk, whether it is finished, damaged or unfinished.

use anyhow::{Result, bail};

use super::options::Install;
use super::record::{self, Record};
use crate::disk::gpt::Table;
use crate::disk::inventory::{Device, Machine};
use crate::disk::mark::Origin;
use crate::disk::target::Target;
use crate::disk::{probe, volume};
use crate::os;
use crate::os::system::System;

/// What `--if-installed keep` finds on a disk.
pub enum Existing {
    /// The disk holds no install, or one that was never finished.
    Nothing,
    /// The disk holds an install with this id, which is not the requested one.
    Superseded(String),
    /// The disk holds a complete install, with the requested id if one was requested.
    Finished(Table),
    Damaged(Damage),
}

pub struct Damage {
    reason: String,
    /// Whether the install's record could be read and has the requested id, which means that the
    /// requested install has already been done.
    has_wanted_id: bool,
}

impl Damage {
    /// Fails unless the options allow the damaged install to be replaced.
    pub fn check_replaceable(&self, install: &Install) -> Result<()> {
        let advice = match (self.has_wanted_id, install.replace_damaged) {
            (false, true) => return Ok(()),
            (false, false) => "add --replace-damaged",
            (true, _) => "give a new install id",
        };
        bail!(
            "--if-installed keep: the disk may hold a finished install, but {}; repair it, or \
             {advice}, as glowplug-server reinstall does",
            self.reason
        )
    }
}

pub fn examine(target: &Target, wanted_id: Option<&str>) -> Result<Existing> {
    const BAD_TABLE: &str = "its partition table is damaged";
    let damaged = |reason: &str, has_wanted_id| {
        let reason = reason.to_owned();
        Ok(Existing::Damaged(Damage {
            reason,
            has_wanted_id,
        }))
    };
    // glowplug writes the primary table last.
    let primary = target.primary_table()?;
    let has_primary = primary.is_some();
    if !has_primary && target.has_unfinished_commit()? {
        return Ok(Existing::Nothing);
    }
    let table = match primary {
        Some(table) => Some(table),
        None => backup_table(target)?,
    };
    let Some(table) = table else {
        return match probe::contents(target, 0..target.size)?.contains(&"GPT") {
            true => damaged(BAD_TABLE, false),
            false => Ok(Existing::Nothing),
        };
    };
    let Some(system) = os::installed_on(&table) else {
        return Ok(Existing::Nothing);
    };
    let is_complete = system.is_finished(target, &table)?;
    // This is what remains when an installer that copies the image from its start dies before it
    // reaches the backup table.
    if has_primary && !is_complete && !target.has_backup_of(&table)? {
        return Ok(Existing::Nothing);
    }
    if let Some(wanted) = wanted_id {
        match recorded_id(target, system, &table) {
            Ok(recorded) if recorded == wanted => {}
            Ok(recorded) => return Ok(Existing::Superseded(recorded)),
            Err(error) => return damaged(&format!("its record cannot be read ({error:#})"), false),
        }
    }
    match (has_primary, is_complete) {
        (true, true) => Ok(Existing::Finished(table)),
        (true, false) => damaged("one of its filesystems is damaged", wanted_id.is_some()),
        (false, _) => damaged(BAD_TABLE, wanted_id.is_some()),
    }
}

fn backup_table(target: &Target) -> Result<Option<Table>> {
    match target.table()? {
        Some(table) => Ok(Some(table)),
        None => target.stray_table(),
    }
}

/// Returns the id in the install's record, or an empty string if there is no record or no id.
fn recorded_id(target: &Target, system: &dyn System, table: &Table) -> Result<String> {
    let Some(partition) = system.record_partition(table) else {
        bail!(
            "the partition {} is missing",
            system.record_location().label
        );
    };
    let bytes = volume::inspect(target, &system.layout().part(partition), |volume| {
        volume.read(record::PATH.as_ref())
    })?;
    let record: Option<Record> = bytes
        .map(|bytes| serde_json::from_slice(&bytes))
        .transpose()?;
    Ok(record
        .and_then(|record| record.install_id)
        .unwrap_or_default())
}

/// If an install was started on the disk and never finished, returns whether the disk was blank or
/// used before that install.
pub fn unfinished(target: &Target) -> Result<Option<Origin>> {
    match target.read_mark()? {
        Some(origin) if !is_reused(target)? => Ok(Some(origin)),
        _ => Ok(None),
    }
}

/// The system that is installed on the disk, even if it is damaged.
pub fn system_on(target: &Target) -> Result<Option<&'static dyn System>> {
    let table = match target.primary_table()? {
        Some(primary) => Some(primary),
        None if is_reused(target)? => None,
        None => target.table()?,
    };
    Ok(table.as_ref().and_then(os::installed_on))
}

/// Whether the disk holds an install, even a damaged or unfinished one. An unreadable disk counts
/// as holding none.
pub fn holds_install(target: &Target) -> bool {
    matches!(system_on(target), Ok(Some(_))) || matches!(unfinished(target), Ok(Some(_)))
}

/// Returns the machine's other disks that hold an install. The list is empty if `target` is an
/// image file or a loop device.
pub fn on_other_disks(machine: &Machine, target: &Target) -> Vec<Target> {
    if !target.is_hardware() {
        return Vec::new();
    }
    let mut disks = other_disks(machine, target);
    disks.retain(holds_install);
    disks
}

/// Opens each of the machine's real disks for reading, except `target` and the boot medium.
pub fn other_disks(machine: &Machine, target: &Target) -> Vec<Target> {
    let boot_media = machine.boot_media();
    let is_real = |disk: &Device| {
        disk.is_readable_disk() && disk.backing_file().is_none() && !boot_media.contains(disk)
    };
    let disks = machine.disks().into_iter().filter(is_real);
    disks
        .filter_map(|disk| Target::open_for_planning(machine, &disk.path()).ok())
        .filter(|other| !other.footprint.overlaps(&target.footprint))
        .collect()
}

/// Whether the whole disk has been formatted or given an MBR. Either can leave behind what an
/// earlier install wrote in the last sectors.
fn is_reused(target: &Target) -> Result<bool> {
    let contents = probe::contents(target, 0..target.size)?;
    let is_formatted = contents.iter().any(|kind| !matches!(*kind, "GPT" | "MBR"));
    Ok(is_formatted || probe::has_mbr_partitions(target)?)
}
