//! Moves a rollout on. Each runs inside a transaction, so a kill of the server loses no step.

use anyhow::Result;

use crate::pki::server::protocol::{Poll, Stage};
use crate::server::store::events::{self, Kind};
use crate::server::store::keys::{self, Status};
use crate::server::store::steps::{self, Step, Task};
use crate::server::store::{Db, machines, standings};
use crate::text;

/// Machines ask at least once a minute.
const ASKING_SECONDS: i64 = 180;
/// A machine at work speaks every second, but a large one takes long to boot.
pub const SILENCE_SECONDS: i64 = 1200;

/// A reboot and a new glowplug each take one more, and a machine that keeps crashing takes them all.
const MAX_STARTS: u32 = 6;

/// Stores what a node says. Returns its task if it has the turn, and has not started on it.
pub fn hear(db: &Db, machine: i64, poll: Poll, may_start: bool) -> Result<Option<Task>> {
    let boot_id = poll.standing.boot_id.clone();
    standings::hear(db, machine, poll.standing)?;
    machines::change(db, machine, |own| own.heard_at = Some(text::unix_now()))?;
    let Some(step) = steps::open(db, 1)?
        .pop()
        .filter(|own| own.machine == machine)
    else {
        return Ok(None);
    };
    let mut task = steps::task(db, step.id)?;
    match poll.progress {
        Some(progress) if progress.order == task.id => match progress.stage {
            Stage::Working => steps::set(db, step.id, "working", &progress.text)?,
            Stage::Done => end(db, &step, "done", &progress.text)?,
            Stage::Failed => end(db, &step, "failed", &progress.text)?,
        },
        // It is still at an order that was given up on.
        Some(_) => {}
        None if !may_start => {}
        None if task.starts >= MAX_STARTS => {
            let cause = format!(
                "it began {MAX_STARTS} times, and was last at: {}",
                step.detail
            );
            end(db, &step, "failed", &cause)?;
        }
        None => {
            task.starts += 1;
            task.boot_id = task.boot_id.or(boot_id);
            steps::set_task(db, step.id, &task)?;
            steps::set(db, step.id, "working", "starting")?;
            return Ok(Some(task));
        }
    }
    Ok(None)
}

fn end(db: &Db, step: &Step, state: &str, said: &str) -> Result<()> {
    steps::set(db, step.id, state, said)?;
    if state == "failed" {
        steps::drop_open(db, true)?;
    }
    events::record(
        db,
        step.machine,
        Kind::Rollout,
        &format!("rollout {state}: {said}"),
    )
}

/// Why the step that has the turn will never end, if so.
pub fn overdue(db: &Db, step: &Step) -> Result<Option<String>> {
    let is_listed = machines::get(db, step.machine)?.listing.position.is_some();
    let has_key = keys::of(db, step.machine)?
        .iter()
        .any(|key| key.status == Status::Admitted);
    let silence = text::unix_now() - step.at;
    Ok(match step.state.as_str() {
        _ if !is_listed || !has_key => Some("it is no longer enrolled".to_owned()),
        "waiting" if silence > ASKING_SECONDS => Some(format!(
            "it did not take its turn in {ASKING_SECONDS} s; see that it is up and runs glowplug-follow.service, and that the server's cache is whole"
        )),
        _ if silence > SILENCE_SECONDS => Some(format!("it fell silent at: {}", step.detail)),
        _ => None,
    })
}

pub fn give_up_if_overdue(db: &Db) -> Result<()> {
    for step in steps::open(db, 1)? {
        if let Some(cause) = overdue(db, &step)? {
            end(db, &step, "failed", &cause)?;
        }
    }
    Ok(())
}
