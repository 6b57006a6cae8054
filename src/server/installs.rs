//! What a machine boots, and what its installer's reports can change. A report is anyone's word,
//! so it can stop an install from being offered and can never bring one about.

use anyhow::Result;

use super::store::events::{self, Kind};
use super::store::machines::{self, Record};
use super::store::standings;
use super::store::{Db, installs};
use crate::install::report::{Phase, Report};
use crate::text;

#[derive(Debug, PartialEq, Eq)]
pub enum Next {
    Disk,
    /// With no id, it keeps a finished install.
    Installer(Option<String>),
}

pub fn next_boot(record: &Record, now: i64) -> Next {
    match record.reinstall(now) {
        _ if record.retired_at.is_some() => Next::Disk,
        Some(id) => Next::Installer(Some(id.to_owned())),
        // Not even after a failed install, which may have left the old system as it was.
        None if record.is_imported => Next::Disk,
        None if record.is_installed || record.listing.always_erases => Next::Disk,
        None => Next::Installer(None),
    }
}

/// Notes that the machine asks what to boot, and returns that.
pub fn boot(db: &Db, machine: i64) -> Result<Next> {
    let (mut record, now) = (machines::get(db, machine)?, text::unix_now());
    let next = next_boot(&record, now);
    if next != Next::Disk {
        record.booted_at = Some(now);
        // That installer reports nothing, and would erase the disk again at each boot.
        if record.listing.always_erases {
            (record.install_id, record.is_installed) = (None, true);
            record.is_imported = false;
            standings::forget(db, machine)?;
        }
        events::record(db, machine, Kind::Install, "asked for its installer")?;
    }
    record.heard_at = Some(now);
    machines::save(db, &record).map(|()| next)
}

/// Returns whether the report was taken. `machine` is None for a MAC that the file lacks.
pub fn take_report(db: &Db, machine: Option<i64>, mac: &str, mut report: Report) -> Result<bool> {
    report.run = text::shorten(&report.run, 64);
    let earlier = installs::get(db, mac)?.filter(|earlier| earlier.run == report.run);
    let was = earlier.as_ref().map(|earlier| earlier.phase);
    // One that was delayed must not undo the last word.
    if was.is_some_and(|was| was != Phase::Installing && was != report.phase) {
        return Ok(true);
    }
    if let Some(id) = machine {
        let (mut record, now) = (machines::get(db, id)?, text::unix_now());
        match next_boot(&record, now) {
            Next::Installer(wanted) if wanted.is_none() || wanted == report.install_id => {
                record.is_installed = report.phase == Phase::Installed;
                record.install_id = wanted.filter(|_| !record.is_installed);
                record.heard_at = Some(now);
                record.booted_at.get_or_insert(now);
                if record.is_installed {
                    record.is_imported = false;
                    standings::forget(db, id)?;
                }
            }
            // An installer that was not asked for, or one from before a reinstall.
            _ => return Ok(report.phase == Phase::Installed && record.is_installed),
        }
        machines::save(db, &record)?;
        let text = match report.phase {
            Phase::Installing => "its installer started".to_owned(),
            Phase::Failed => format!("its install failed: {}", report.detail),
            Phase::Installed | Phase::Occupied | Phase::Untouched => report.detail.clone(),
        };
        if was != Some(report.phase) {
            events::record(db, id, Kind::Install, &text)?;
        }
    }
    installs::save(db, mac, report, earlier.as_ref()).map(|()| true)
}
