//! Advances a rollout. Call these functions inside a transaction, so that no step is lost if the
//! server is killed.

use anyhow::{Result, ensure};

use glowplug_cluster::protocol::{Poll, Stage};
use glowplug_cluster::turn::Turn;

use crate::reports;
use crate::store::events::{self, EventKind};
use crate::store::steps::{self, Step, StepState, Task};
use crate::store::{Db, ignition_configs, machines, node_status};

/// How long a machine has to start its step. Machines poll at least once a minute.
const START_TIMEOUT_SECONDS: i64 = 180;
/// How long a machine may stay silent during its step. It normally reports every second, but a
/// large machine takes a long time to reboot.
pub const SILENCE_SECONDS: i64 = 1200;

/// How often a step may be started. Each reboot and a new glowplug binary use one more start, and a
/// machine that keeps crashing uses them all.
const MAX_STARTS: u32 = 12;

/// Stores a node's poll. Returns the node's task if its step is due, and the node is not already
/// working on it.
pub fn handle_poll(
    db: &Db,
    machine: i64,
    poll: Poll,
    may_start: bool,
    now: i64,
) -> Result<Option<Task>> {
    let boot_id = poll.standing.boot_id.clone();
    reports::record_poll(db, machine, &poll, now)?;
    steps::postpone_if_late(db, now)?;
    let Some(step) = steps::next_of(db, machine)?.filter(|step| step.is_due) else {
        return Ok(None);
    };
    let mut task = steps::task(db, step.id)?;
    match poll.progress {
        Some(progress) if progress.order == task.id => match progress.stage {
            Stage::Working => steps::set(db, step.id, StepState::Working, &progress.text, now)?,
            Stage::Failed => fail(db, &step, &progress.text, now)?,
            Stage::Done => finish(db, &step, task, &progress.text, now)?,
        },
        // The node is still working on an order that the server has abandoned.
        Some(_) => {}
        None if !may_start => {}
        None if task.starts >= MAX_STARTS => {
            let cause = format!(
                "it started its step {MAX_STARTS} times, and was last at: {}",
                step.detail
            );
            fail(db, &step, &cause, now)?;
        }
        None => {
            task.starts += 1;
            task.boot_id = task.boot_id.or(boot_id);
            steps::set_task(db, step.id, &task)?;
            steps::set(db, step.id, StepState::Working, "starting", now)?;
            return Ok(Some(task));
        }
    }
    Ok(None)
}

/// Returns the rest of the turn of a machine that is working on its step.
pub fn deliver_turn(db: &Db, machine: i64) -> Result<Option<Turn>> {
    let Some(step) = steps::working(db, machine)? else {
        return Ok(None);
    };
    let mut task = steps::task(db, step.id)?;
    task.system.is_delivered = true;
    steps::set_task(db, step.id, &task)?;
    let system = task.system;
    let ignition = ignition_configs::get(db, system.ignition.as_deref())?;
    ensure!(
        ignition.is_some() == system.ignition.is_some(),
        "the state lacks this step's Ignition config"
    );
    Ok(Some(Turn {
        order: Some(task.id),
        forbids_reboot: !(system.reboots || task.reboots),
        ignition,
        previous_ignition: ignition_configs::get(db, system.previous_ignition.as_deref())?,
        network: system.network,
        release: system.release,
        images: task.images,
    }))
}

fn finish(db: &Db, step: &Step, task: Task, outcome: &str, now: i64) -> Result<()> {
    if let Some(names) = task.names {
        node_status::set_names(db, step.machine, names)?;
    }
    if task.system.is_delivered && !task.system.setup.is_empty() {
        node_status::set_setup(db, step.machine, task.system.setup)?;
    }
    steps::set(db, step.id, StepState::Done, outcome, now)?;
    steps::advance(db, now)?;
    let text = format!("rollout done: {outcome}");
    events::record(db, step.machine, EventKind::Rollout, &text)
}

/// Stops the rollout. The other machines that are at their turn still finish it.
fn fail(db: &Db, step: &Step, cause: &str, now: i64) -> Result<()> {
    steps::set(db, step.id, StepState::Failed, cause, now)?;
    steps::drop_open(db, false)?;
    events::record(
        db,
        step.machine,
        EventKind::Rollout,
        &format!("rollout failed: {cause}"),
    )
}

/// Stops showing that the last rollout failed, and returns the name of the first machine at which it
/// did. The cause stays in that machine's events.
pub fn dismiss_failure(db: &Db, now: i64) -> Result<Option<String>> {
    let mut failed = steps::of(db, steps::last_rollout(db)?.unwrap_or_default())?;
    failed.retain(|step| step.state == StepState::Failed);
    for step in &failed {
        steps::set(db, step.id, StepState::Dropped, &step.detail, now)?;
    }
    Ok(failed.into_iter().next().map(|step| step.name))
}

/// Returns why a due step can no longer finish, or None if it still can.
fn overdue(db: &Db, step: &Step, now: i64) -> Result<Option<String>> {
    let (record, silence) = (machines::get(db, step.machine)?, now - step.at);
    Ok(match step.state {
        _ if !record.is_listed() || !record.is_enrolled() => {
            Some("it is no longer enrolled".to_owned())
        }
        StepState::Waiting if silence > START_TIMEOUT_SECONDS => Some(format!(
            "it did not start its step within {START_TIMEOUT_SECONDS} s; check that it is up and runs glowplug-follow.service, and that the server's cache is complete"
        )),
        _ if silence > SILENCE_SECONDS => Some(format!("it stopped reporting at: {}", step.detail)),
        _ => None,
    })
}

pub fn apply_deadlines(db: &Db, now: i64) -> Result<()> {
    steps::postpone_if_late(db, now)?;
    // After the clock has gone back, a step's timeout would otherwise be that much longer.
    if steps::due(db)?.iter().any(|step| step.at > now) {
        steps::restart_clock(db, now)?;
    }
    for step in steps::due(db)? {
        if let Some(cause) = overdue(db, &step, now)? {
            fail(db, &step, &cause, now)?;
        }
    }
    Ok(())
}
