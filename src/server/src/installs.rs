//! Decides what a machine boots, and applies its installer's reports. A report is not
//! authenticated, so it can stop an install from being offered, but can never cause one.

use anyhow::Result;

use glowplug_base::text;
use glowplug_cluster::guard;
use glowplug_cluster::guard::approval::Approved;
use glowplug_cluster::guard::install::{Install, InstallPlan};
use glowplug_cluster::lifecycle::{BootOffer, Event, State};
use glowplug_installer::install::report::{Phase, Report};

use super::store::events::{self, EventKind};
use super::store::jobs::{self, Wipe};
use super::store::machines::{self, Record};
use super::store::{Db, installs, keys, node_status};
use super::{cluster_state, inputs};

pub enum Next {
    Disk,
    Installer(Approved<InstallPlan>),
    Wipe(Wipe),
    /// The guard has refused the machine's install for now.
    Held {
        reason: String,
        is_first_install: bool,
    },
    /// The server is about to load an edit. A reinstall erases the disk, so it must wait for that
    /// edit.
    Later,
}

pub fn next_boot(db: &Db, record: &Record, now: i64) -> Result<Next> {
    match record.state(now).offer(record.listing.always_erases) {
        BootOffer::Disk => Ok(match offered_wipe(db, record, now)? {
            Some(_) if !inputs::are_loaded(db)? => Next::Later,
            Some(wipe) => Next::Wipe(wipe),
            None => Next::Disk,
        }),
        BootOffer::Reinstall(_) if !inputs::are_loaded(db)? => Ok(Next::Later),
        offer => Ok(match check_install(db, record, now)? {
            Ok(plan) => Next::Installer(plan),
            Err(reason) => Next::Held {
                reason,
                is_first_install: offer == BootOffer::FirstInstall,
            },
        }),
    }
}

/// Returns the machine's wipe, until that has reported its end. An edit that gives the machine other
/// hardware withdraws it.
fn offered_wipe(db: &Db, record: &Record, now: i64) -> Result<Option<Wipe>> {
    let Some(job) = jobs::of(db, record.id)?.filter(|_| record.is_retired()) else {
        return Ok(None);
    };
    let report = installs::get(db, &record.listing.mac)?;
    let is_due = report.is_none_or(|report| report.phase == Phase::Installing)
        && crate::jobs::check_still_meant(db, &job, now).is_ok();
    Ok(job.offered_wipe().filter(|_| is_due).cloned())
}

/// Asks the guard whether the machine may be installed with the config that the file gives it.
fn check_install(
    db: &Db,
    record: &Record,
    now: i64,
) -> Result<Result<Approved<InstallPlan>, String>> {
    let cluster = cluster_state::around(db, record, now)?;
    let verdict = guard::approve(&cluster, Install { machine: record.id });
    Ok(verdict.map_err(|refusal| format!("its install waits: {refusal:#}")))
}

/// Records that the machine has asked what to boot, and returns the answer.
pub fn boot(db: &Db, machine: i64, now: i64) -> Result<Next> {
    let record = machines::get(db, machine)?;
    let next = next_boot(db, &record, now)?;
    match &next {
        Next::Installer(_) => {
            start(db, machine, now)?;
            // This kind of installer sends no reports, and would erase the disk again at each boot.
            if record.listing.always_erases {
                machines::apply(db, machine, Event::InstallFinished, now)?;
            }
            events::record(db, machine, EventKind::Install, "asked for its installer")?;
        }
        Next::Held { reason, .. } => {
            events::record(db, machine, EventKind::Install, reason)?;
            machines::change(db, machine, |record| record.problem = Some(reason.clone()))?;
        }
        Next::Disk | Next::Wipe(_) | Next::Later => {}
    }
    // Anyone can send this request, and the guard relies on `heard_at` of an enrolled machine.
    if !record.is_enrolled() {
        machines::change(db, machine, |record| record.heard_at = Some(now))?;
    }
    Ok(next)
}

/// Records that the installer has started. From now on the machine has the desired config, and only
/// its new system's key counts.
fn start(db: &Db, machine: i64, now: i64) -> Result<()> {
    let (before, _) = machines::apply(db, machine, Event::InstallerStarted, now)?;
    if matches!(&before, State::Reinstalling(order) if order.booted_at.is_none()) {
        keys::clear_pending(db, machine)?;
    }
    machines::change(db, machine, |record| record.problem = None)?;
    let has_system = matches!(&before, State::Reinstalling(order) if order.before.has_system());
    node_status::begin_install(db, machine, has_system)
}

/// Records that an installer has fetched the machine's config. The cluster file may have changed
/// since the installer booted.
pub fn config_fetched(db: &Db, machine: i64, now: i64) -> Result<()> {
    match machines::get(db, machine)?.state(now).booted_at() {
        Some(_) => node_status::begin_install(db, machine, false),
        None => Ok(()),
    }
}

/// Returns whether the report was accepted. `machine` is None for a MAC address that the cluster
/// file does not list.
pub fn record_report(
    db: &Db,
    machine: Option<i64>,
    mac: &str,
    mut report: Report,
    now: i64,
) -> Result<bool> {
    report.run = text::shorten(&report.run, 64);
    let earlier = installs::get(db, mac)?.filter(|earlier| earlier.run == report.run);
    let previous_phase = earlier.as_ref().map(|earlier| earlier.phase);
    // A delayed report must not overwrite the run's final result.
    if previous_phase.is_some_and(|previous_phase| {
        previous_phase != Phase::Installing && previous_phase != report.phase
    }) {
        return Ok(true);
    }
    if let Some(id) = machine {
        let record = machines::get(db, id)?;
        let state = record.state(now);
        if offered_wipe(db, &record, now)?.is_some_and(|wipe| Some(wipe.id) == report.install_id) {
            return installs::save(db, mac, report, earlier.as_ref()).map(|()| true);
        }
        match state.offer(record.listing.always_erases) {
            BootOffer::FirstInstall => {}
            BootOffer::Reinstall(wanted) if Some(wanted) == report.install_id.as_deref() => {}
            // The report comes from an installer that the server did not offer, or from before a
            // reinstall.
            _ => {
                return Ok(match report.phase {
                    Phase::Installed => state.has_system(),
                    phase => phase == Phase::Occupied && state == State::Occupied,
                });
            }
        }
        if state.booted_at().is_none() {
            start(db, id, now)?;
        }
        let (event, text) = match report.phase {
            Phase::Installing => (None, "its installer started".to_owned()),
            Phase::Installed => (Some(Event::InstallFinished), report.detail.clone()),
            Phase::Occupied => (Some(Event::DiskOccupied), report.detail.clone()),
            Phase::Untouched | Phase::Wiped => (Some(Event::InstallFailed), report.detail.clone()),
            Phase::Failed => (
                Some(Event::InstallFailed),
                format!("its install failed: {}", report.detail),
            ),
        };
        if let Some(event) = event {
            machines::apply(db, id, event, now)?;
        }
        machines::change(db, id, |record| record.heard_at = Some(now))?;
        if previous_phase != Some(report.phase) {
            events::record(db, id, EventKind::Install, &text)?;
        }
    }
    installs::save(db, mac, report, earlier.as_ref()).map(|()| true)
}
