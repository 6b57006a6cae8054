//! Rollouts. Each step of a rollout upgrades one machine.

use anyhow::{Context, Result};
use rusqlite::{Row, params};
use serde::{Deserialize, Serialize};

use glowplug_base::text;
use glowplug_cluster::identity::Names;
use glowplug_cluster::protocol::Limits;

use super::columns::{Json, Word};
use super::{Db, execute, query_all, query_one};

const OPEN: &str = "state IN ('waiting', 'working')";

/// The data from which a step's upgrade order is built.
#[derive(Deserialize, Serialize)]
pub struct Task {
    /// A unique id. Unlike a row number, it is not reused after a restore.
    pub id: String,
    pub settings: String,
    pub cached: Vec<String>,
    pub limits: Limits,
    pub reboots: bool,
    /// The machine's boot id when it started the step.
    pub boot_id: Option<String>,
    /// How many times the order has been sent to the machine.
    pub starts: u32,
    /// The names that the settings give the machine.
    pub names: Option<Names>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum StepState {
    Waiting,
    Working,
    Done,
    Failed,
    /// The rollout ended before this step did.
    Dropped,
}

#[derive(Clone, PartialEq, Eq)]
pub struct Step {
    pub id: i64,
    pub rollout: i64,
    pub machine: i64,
    pub name: String,
    pub state: StepState,
    pub detail: String,
    pub at: i64,
}

const SELECT: &str = "SELECT steps.id, rollout, machine, name, state, detail, at
    FROM steps JOIN machines ON machines.id = machine";

fn read(row: &Row<'_>) -> rusqlite::Result<Step> {
    Ok(Step {
        id: row.get(0)?,
        rollout: row.get(1)?,
        machine: row.get(2)?,
        name: row.get(3)?,
        state: row.get::<_, Word<_>>(4)?.0,
        detail: row.get(5)?,
        at: row.get(6)?,
    })
}

/// Returns up to `count` unfinished steps, starting with the current one.
pub fn open(db: &Db, count: u32) -> Result<Vec<Step>> {
    query_all(
        db,
        &format!("{SELECT} WHERE {OPEN} ORDER BY steps.id LIMIT ?"),
        [count],
        read,
    )
}

/// Whether the machine has a step that is waiting or working.
pub fn has_open(db: &Db, machine: i64) -> Result<bool> {
    let sql = format!("SELECT 1 FROM steps WHERE machine = ? AND {OPEN}");
    Ok(query_one(db, &sql, [machine], |_| Ok(()))?.is_some())
}

/// Returns the task that this machine is working on.
pub fn working_task(db: &Db, machine: i64) -> Result<Option<Task>> {
    let first = open(db, 1)?.pop();
    let step = first.filter(|step| step.machine == machine && step.state == StepState::Working);
    step.map(|step| task(db, step.id)).transpose()
}

pub fn of(db: &Db, rollout: i64) -> Result<Vec<Step>> {
    query_all(
        db,
        &format!("{SELECT} WHERE rollout = ? ORDER BY steps.id"),
        [rollout],
        read,
    )
}

pub fn last_rollout(db: &Db) -> Result<Option<i64>> {
    query_one(
        db,
        "SELECT rollout FROM steps ORDER BY id DESC LIMIT 1",
        [],
        |row| row.get(0),
    )
}

/// Stores a new rollout and returns its number. The previous rollout is kept, for any command that
/// is still watching it.
pub fn start(db: &Db, tasks: &[(i64, Task)], now: i64) -> Result<i64> {
    let last = last_rollout(db)?.unwrap_or_default();
    execute(db, "DELETE FROM steps WHERE rollout < ?", [last])?;
    for (machine, task) in tasks {
        let values = params![last + 1, machine, Json(task), now];
        execute(
            db,
            "INSERT INTO steps VALUES (NULL, ?, ?, ?, 'waiting', '', ?)",
            values,
        )?;
    }
    Ok(last + 1)
}

pub fn task(db: &Db, step: i64) -> Result<Task> {
    let task: Option<String> =
        query_one(db, "SELECT task FROM steps WHERE id = ?", [step], |row| {
            row.get(0)
        })?;
    Ok(serde_json::from_str(
        &task.context("there is no such step")?,
    )?)
}

pub fn set_task(db: &Db, step: i64, task: &Task) -> Result<()> {
    let values = params![step, Json(task)];
    execute(db, "UPDATE steps SET task = ?2 WHERE id = ?1", values).map(drop)
}

pub fn set(db: &Db, step: i64, state: StepState, detail: &str, now: i64) -> Result<()> {
    let sql = "UPDATE steps SET state = ?2, detail = ?3 WHERE id = ?1";
    execute(
        db,
        sql,
        params![step, Word(state), text::shorten_lines(detail, 1000)],
    )?;
    restart_clock(db, now)
}

/// Restarts the timeout of the current step.
pub fn restart_clock(db: &Db, now: i64) -> Result<()> {
    let sql =
        format!("UPDATE steps SET at = ? WHERE id = (SELECT min(id) FROM steps WHERE {OPEN})");
    execute(db, &sql, [now]).map(drop)
}

/// Drops the waiting steps, and returns how many were dropped. A step in progress is dropped only
/// with `even_working`.
pub fn drop_open(db: &Db, even_working: bool) -> Result<usize> {
    let sql =
        format!("UPDATE steps SET state = 'dropped' WHERE {OPEN} AND (? OR state = 'waiting')");
    execute(db, &sql, [even_working])
}
