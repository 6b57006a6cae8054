//! Rollouts. Each step of a rollout upgrades one machine. A step is open while it is waiting or
//! working, and due once its machine may start it.

use anyhow::{Context, Result};
use rusqlite::{Row, params};
use serde::{Deserialize, Serialize};

use glowplug_base::text;
use glowplug_cluster::identity::Names;
use glowplug_cluster::protocol::Limits;
use glowplug_cluster::turn::{Network, OsRelease};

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
    #[serde(default)]
    pub system: SystemTask,
    /// The container images that the machine needs after the step.
    #[serde(default)]
    pub images: Vec<String>,
}

/// What a step changes in a machine's operating system.
#[derive(Clone, Default, Deserialize, Serialize)]
pub struct SystemTask {
    /// The digests of the new Ignition config and of the machine's present one.
    pub ignition: Option<String>,
    pub previous_ignition: Option<String>,
    pub network: Option<Network>,
    pub release: Option<OsRelease>,
    pub reboots: bool,
    /// The digests that change in the machine's setup once the step is done.
    pub setup: Vec<(String, Option<String>)>,
    /// Whether the machine has fetched this. An older glowplug does not know of it.
    pub is_delivered: bool,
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
    /// The time for new steps ran out. The same command, run again, takes this machine up.
    Postponed,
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
    pub is_due: bool,
}

/// The tasks of steps that may run together, each with its machine.
pub struct WaveOfTasks {
    pub tasks: Vec<(i64, Task)>,
    pub parallel: usize,
}

const SELECT: &str = "SELECT steps.id, rollout, machine, name, state, detail, at, is_due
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
        is_due: row.get(7)?,
    })
}

/// Selects the open steps of the current wave.
fn in_current_wave() -> String {
    format!("{OPEN} AND wave = (SELECT min(wave) FROM steps WHERE {OPEN})")
}

/// Returns the open steps that are due. There are some as long as a rollout is running.
pub fn due(db: &Db) -> Result<Vec<Step>> {
    let sql = format!(
        "{SELECT} WHERE {} AND is_due ORDER BY steps.id",
        in_current_wave()
    );
    query_all(db, &sql, [], read)
}

/// Returns the id of the last step that is due. The steps that wait behind it have the next ids.
pub fn last_due(db: &Db) -> Result<i64> {
    let sql = format!(
        "SELECT max(id) FROM steps WHERE {} AND is_due = 1",
        in_current_wave()
    );
    let id: Option<Option<i64>> = query_one(db, &sql, [], |row| row.get(0))?;
    Ok(id.flatten().unwrap_or_default())
}

/// Returns the machine's first open step.
pub fn next_of(db: &Db, machine: i64) -> Result<Option<Step>> {
    let sql = format!("{SELECT} WHERE machine = ? AND {OPEN} ORDER BY steps.id LIMIT 1");
    query_one(db, &sql, [machine], read)
}

/// Returns the step that this machine is working on.
pub fn working(db: &Db, machine: i64) -> Result<Option<Step>> {
    Ok(next_of(db, machine)?.filter(|step| step.state == StepState::Working))
}

/// Returns the task that this machine is working on.
pub fn working_task(db: &Db, machine: i64) -> Result<Option<Task>> {
    (working(db, machine)?.map(|step| task(db, step.id))).transpose()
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
pub fn start(db: &Db, waves: &[WaveOfTasks], not_after: Option<i64>, now: i64) -> Result<i64> {
    let last = last_rollout(db)?.unwrap_or_default();
    execute(db, "DELETE FROM steps WHERE rollout < ?", [last])?;
    let sql = "INSERT INTO steps VALUES (NULL, ?, ?, 'waiting', '', ?, ?, ?, 0, ?, ?)";
    for (number, wave) in (0_i64..).zip(waves) {
        for (machine, task) in &wave.tasks {
            let (parallel, task) = (wave.parallel as i64, Json(task));
            let values = params![last + 1, machine, now, number, parallel, not_after, task];
            execute(db, sql, values)?;
        }
    }
    advance(db, now).map(|()| last + 1)
}

/// Makes as many steps of the current wave due as its limit allows.
pub fn advance(db: &Db, now: i64) -> Result<()> {
    let wave = in_current_wave();
    let sql = format!(
        "UPDATE steps SET is_due = 1, at = ? WHERE id IN (
            SELECT id FROM steps WHERE {wave} AND is_due = 0 ORDER BY id
            LIMIT coalesce((SELECT parallel FROM steps WHERE {wave} LIMIT 1), 0)
                - (SELECT count(*) FROM steps WHERE {wave} AND is_due = 1))"
    );
    execute(db, &sql, [now]).map(drop)
}

/// Postpones every waiting step if the rollout's time for new steps has run out.
pub fn postpone_if_late(db: &Db, now: i64) -> Result<()> {
    let sql = format!("SELECT not_after FROM steps WHERE {OPEN} ORDER BY wave LIMIT 1");
    let not_after: Option<Option<i64>> = query_one(db, &sql, [], |row| row.get(0))?;
    if not_after
        .flatten()
        .is_some_and(|not_after| now >= not_after)
    {
        let sql =
            format!("UPDATE steps SET state = 'postponed' WHERE {OPEN} AND state = 'waiting'");
        execute(db, &sql, [])?;
    }
    Ok(())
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
    let sql = "UPDATE steps SET state = ?2, detail = ?3, at = ?4 WHERE id = ?1";
    let values = params![step, Word(state), text::shorten_lines(detail, 1000), now];
    execute(db, sql, values).map(drop)
}

/// Restarts the timeouts of the steps that are due.
pub fn restart_clock(db: &Db, now: i64) -> Result<()> {
    let sql = format!(
        "UPDATE steps SET at = ? WHERE {} AND is_due",
        in_current_wave()
    );
    execute(db, &sql, [now]).map(drop)
}

/// Forgets the steps that were postponed, and returns how many the last rollout had.
pub fn drop_postponed(db: &Db) -> Result<usize> {
    let sql = "UPDATE steps SET state = 'dropped' WHERE state = 'postponed' AND rollout = ?";
    execute(db, sql, [last_rollout(db)?])
}

/// Drops the waiting steps, and returns how many were dropped. A step in progress is dropped only
/// with `even_working`.
pub fn drop_open(db: &Db, even_working: bool) -> Result<usize> {
    let sql =
        format!("UPDATE steps SET state = 'dropped' WHERE {OPEN} AND (? OR state = 'waiting')");
    execute(db, &sql, [even_working])
}
