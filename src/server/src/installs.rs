//! What a machine boots, and what its installer's reports can change. A report is anyone's word,
//! so it can stop an install from being offered and can never bring one about.

use anyhow::Result;

use glowplug_base::text;
use glowplug_cluster::guard;
use glowplug_cluster::guard::approval::Approved;
use glowplug_cluster::guard::install::{Install, InstallPlan};
use glowplug_cluster::lifecycle::{BootOffer, Event, State};
use glowplug_installer::install::report::{Phase, Report};

use super::store::events::{self, EventKind};
use super::store::machines::{self, Record};
use super::store::{Db, installs, keys, node_status};
use super::{cluster_state, inputs};

pub enum Next {
    Disk,
    Installer(Approved<InstallPlan>),
    /// The guard has refused its install for now.
    Held {
        reason: String,
        is_first_install: bool,
    },
    /// The server is about to load an edit, which an erasing install must not miss.
    Later,
}

pub fn next_boot(db: &Db, record: &Record, now: i64) -> Result<Next> {
    match record.state(now).offer(record.listing.always_erases) {
        BootOffer::Disk => Ok(Next::Disk),
        BootOffer::Reinstall(_) if !inputs::are_loaded(db)? => Ok(Next::Later),
        offer => Ok(match judge(db, record, now)? {
            Ok(plan) => Next::Installer(plan),
            Err(reason) => Next::Held {
                reason,
                is_first_install: offer == BootOffer::FirstInstall,
            },
        }),
    }
}

/// The guard's verdict on installing the machine with what the file gives it.
fn judge(db: &Db, record: &Record, now: i64) -> Result<Result<Approved<InstallPlan>, String>> {
    let cluster = cluster_state::around(db, record, now)?;
    let verdict = guard::approve(&cluster, Install { machine: record.id });
    Ok(verdict.map_err(|refusal| format!("its install waits: {refusal:#}")))
}

/// Notes that the machine asks what to boot, and returns that.
pub fn boot(db: &Db, machine: i64, now: i64) -> Result<Next> {
    let record = machines::get(db, machine)?;
    let next = next_boot(db, &record, now)?;
    match &next {
        Next::Installer(_) => {
            start(db, machine, now)?;
            // That installer reports nothing, and would erase the disk again at each boot.
            if record.listing.always_erases {
                machines::apply(db, machine, Event::InstallFinished, now)?;
            }
            events::record(db, machine, EventKind::Install, "asked for its installer")?;
        }
        Next::Held { reason, .. } => {
            events::record(db, machine, EventKind::Install, reason)?;
            machines::change(db, machine, |record| record.problem = Some(reason.clone()))?;
        }
        Next::Disk | Next::Later => {}
    }
    // Anyone can ask, and the guard counts on an enrolled machine that has been heard.
    if !record.is_enrolled() {
        machines::change(db, machine, |record| record.heard_at = Some(now))?;
    }
    Ok(next)
}

/// From here on the machine has what the file wants, and only its new system's key counts.
fn start(db: &Db, machine: i64, now: i64) -> Result<()> {
    let (before, _) = machines::apply(db, machine, Event::InstallerStarted, now)?;
    if matches!(&before, State::Reinstalling(order) if order.booted_at.is_none()) {
        keys::stop_waiting(db, machine)?;
    }
    machines::change(db, machine, |record| record.problem = None)?;
    let has_system = matches!(&before, State::Reinstalling(order) if order.before.has_system());
    node_status::begin_install(db, machine, has_system)
}

/// Notes that an installer has fetched the machine's config, which may be newer than its boot.
pub fn config_fetched(db: &Db, machine: i64, now: i64) -> Result<()> {
    match machines::get(db, machine)?.state(now).booted_at() {
        Some(_) => node_status::begin_install(db, machine, false),
        None => Ok(()),
    }
}

/// Returns whether the report was taken. `machine` is None for a MAC that the file lacks.
pub fn take_report(
    db: &Db,
    machine: Option<i64>,
    mac: &str,
    mut report: Report,
    now: i64,
) -> Result<bool> {
    report.run = text::shorten(&report.run, 64);
    let earlier = installs::get(db, mac)?.filter(|earlier| earlier.run == report.run);
    let was = earlier.as_ref().map(|earlier| earlier.phase);
    // One that was delayed must not undo the last word.
    if was.is_some_and(|was| was != Phase::Installing && was != report.phase) {
        return Ok(true);
    }
    if let Some(id) = machine {
        let record = machines::get(db, id)?;
        let state = record.state(now);
        match state.offer(record.listing.always_erases) {
            BootOffer::FirstInstall => {}
            BootOffer::Reinstall(wanted) if Some(wanted) == report.install_id.as_deref() => {}
            // An installer that was not asked for, or one from before a reinstall.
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
            Phase::Untouched => (Some(Event::InstallFailed), report.detail.clone()),
            Phase::Failed => (
                Some(Event::InstallFailed),
                format!("its install failed: {}", report.detail),
            ),
        };
        if let Some(event) = event {
            machines::apply(db, id, event, now)?;
        }
        machines::change(db, id, |record| record.heard_at = Some(now))?;
        if was != Some(report.phase) {
            events::record(db, id, EventKind::Install, &text)?;
        }
    }
    installs::save(db, mac, report, earlier.as_ref()).map(|()| true)
}
