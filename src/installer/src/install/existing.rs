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
    /// No install, or one that was never finished.
    Nothing,
    /// An install whose record has this id, which is not the wanted one.
    Superseded(String),
    /// A whole install with the wanted id, if any is wanted.
    Finished(Table),
    Damaged(Damage),
}

pub struct Damage {
    reason: String,
    /// Whether its record could be read, and shows that this very install has been done already.
    has_wanted_id: bool,
}

impl Damage {
    /// Fails unless the install may replace what is damaged.
    pub fn check_replaceable(&self, install: &Install) -> Result<()> {
        let way_out = match (self.has_wanted_id, install.replace_damaged) {
            (false, true) => return Ok(()),
            (false, false) => "add --replace-damaged",
            (true, _) => "give a new install id",
        };
        bail!(
            "--if-installed keep: the disk may hold a finished install, but {}; mend it, or \
             {way_out}, as glowplug-server reinstall does",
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
    let is_whole = system.is_finished(target, &table)?;
    // An installer that copies the image from its start died before it reached the backup table.
    if has_primary && !is_whole && !target.has_backup_of(&table)? {
        return Ok(Existing::Nothing);
    }
    if let Some(wanted) = wanted_id {
        match recorded_id(target, system, &table) {
            Ok(recorded) if recorded == wanted => {}
            Ok(recorded) => return Ok(Existing::Superseded(recorded)),
            Err(error) => return damaged(&format!("its record cannot be read ({error:#})"), false),
        }
    }
    match (has_primary, is_whole) {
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

/// It is empty if the install has no record, or no id.
fn recorded_id(target: &Target, system: &dyn System, table: &Table) -> Result<String> {
    let Some(partition) = system.record_partition(table) else {
        bail!("the partition {} is missing", system.record_site().label);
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

/// What the disk held before, if an install has begun on it and has not ended.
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

/// Whether the disk is a system's, even if the install on it is damaged or unfinished. A disk that
/// cannot be read is not.
pub fn holds_install(target: &Target) -> bool {
    matches!(system_on(target), Ok(Some(_))) || matches!(unfinished(target), Ok(Some(_)))
}

/// The machine's other disks that hold an install. An image file or a loop device has none beside it.
pub fn on_other_disks(machine: &Machine, target: &Target) -> Vec<Target> {
    if !target.is_hardware() {
        return Vec::new();
    }
    let mut disks = other_disks(machine, target);
    disks.retain(holds_install);
    disks
}

/// Each real disk of the machine but `target`, opened for reading.
pub fn other_disks(machine: &Machine, target: &Target) -> Vec<Target> {
    let boot_media = machine.boot_media();
    let is_real = |disk: &Device| {
        disk.is_readable_disk() && disk.backing_file().is_none() && !boot_media.contains(disk)
    };
    let disks = machine.disks().into_iter().filter(is_real);
    disks
        .filter_map(|disk| Target::examine(machine, &disk.path()).ok())
        .filter(|other| !other.footprint.overlaps(&target.footprint))
        .collect()
}

/// Whether the disk has been formatted whole or given an MBR. Either can leave what an earlier
/// install wrote in the last sectors.
fn is_reused(target: &Target) -> Result<bool> {
    let contents = probe::contents(target, 0..target.size)?;
    let is_formatted = contents.iter().any(|kind| !matches!(*kind, "GPT" | "MBR"));
    Ok(is_formatted || probe::has_mbr_partitions(target)?)
}
