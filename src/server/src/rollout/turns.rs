//! Moves a rollout on. Each runs inside a transaction, so a kill of the server loses no step.

use anyhow::Result;

use glowplug_cluster::protocol::{Poll, Stage};

use crate::reports;
use crate::store::events::{self, EventKind};
use crate::store::steps::{self, Step, StepState, Task};
use crate::store::{Db, machines, node_status};

/// Machines ask at least once a minute.
const ASKING_SECONDS: i64 = 180;
/// A machine at work speaks every second, but a large one takes long to boot.
pub const SILENCE_SECONDS: i64 = 1200;

/// A reboot and a new glowplug each take one more, and a machine that keeps crashing takes them all.
const MAX_STARTS: u32 = 6;

/// Stores what a node says. Returns its task if it has the turn, and has not started on it.
pub fn hear(db: &Db, machine: i64, poll: Poll, may_start: bool, now: i64) -> Result<Option<Task>> {
    let boot_id = poll.standing.boot_id.clone();
    reports::hear_standing(db, machine, poll.standing, now)?;
    let Some(step) = steps::open(db, 1)?
        .pop()
        .filter(|step| step.machine == machine)
    else {
        return Ok(None);
    };
    let mut task = steps::task(db, step.id)?;
    match poll.progress {
        Some(progress) if progress.order == task.id => match progress.stage {
            Stage::Working => steps::set(db, step.id, StepState::Working, &progress.text, now)?,
            Stage::Failed => fail(db, &step, &progress.text, now)?,
            Stage::Done => {
                if let Some(names) = task.names {
                    node_status::give_names(db, machine, names)?;
                }
                steps::set(db, step.id, StepState::Done, &progress.text, now)?;
                let text = format!("rollout done: {}", progress.text);
                events::record(db, machine, EventKind::Rollout, &text)?;
            }
        },
        // It is still at an order that was given up on.
        Some(_) => {}
        None if !may_start => {}
        None if task.starts >= MAX_STARTS => {
            let cause = format!(
                "it began {MAX_STARTS} times, and was last at: {}",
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

fn fail(db: &Db, step: &Step, cause: &str, now: i64) -> Result<()> {
    steps::set(db, step.id, StepState::Failed, cause, now)?;
    steps::drop_open(db, true)?;
    events::record(
        db,
        step.machine,
        EventKind::Rollout,
        &format!("rollout failed: {cause}"),
    )
}

/// Why the step that has the turn will never end, if so.
fn overdue(db: &Db, step: &Step, now: i64) -> Result<Option<String>> {
    let (record, silence) = (machines::get(db, step.machine)?, now - step.at);
    Ok(match step.state {
        _ if !record.is_listed() || !record.is_enrolled() => {
            Some("it is no longer enrolled".to_owned())
        }
        StepState::Waiting if silence > ASKING_SECONDS => Some(format!(
            "it did not take its turn in {ASKING_SECONDS} s; see that it is up and runs glowplug-follow.service, and that the server's cache is whole"
        )),
        _ if silence > SILENCE_SECONDS => Some(format!("it fell silent at: {}", step.detail)),
        _ => None,
    })
}

pub fn give_up_if_overdue(db: &Db, now: i64) -> Result<()> {
    for step in steps::open(db, 1)? {
        if let Some(cause) = overdue(db, &step, now)? {
            fail(db, &step, &cause, now)?;
        }
    }
    Ok(())
}
