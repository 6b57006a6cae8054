//! A rollout, as a step for each turn of a machine.

use anyhow::{Context, Result};
use rusqlite::{Row, params};
use serde::{Deserialize, Serialize};

use super::{Db, all, execute, one};
use crate::pki::server::protocol::Limits;
use crate::text;

const OPEN: &str = "state IN ('waiting', 'working')";

/// What an order is made of.
#[derive(Deserialize, Serialize)]
pub struct Task {
    /// Unlike a row's number, it is not used again after a restore.
    pub id: String,
    pub settings: String,
    pub cached: Vec<String>,
    pub limits: Limits,
    pub reboots: bool,
    /// The boot that the machine was in when it took its turn.
    pub boot_id: Option<String>,
    /// How often it has been given out.
    pub starts: u32,
}

#[derive(Clone, PartialEq, Eq)]
pub struct Step {
    pub id: i64,
    pub rollout: i64,
    pub machine: i64,
    pub name: String,
    /// waiting, working, done, failed or dropped.
    pub state: String,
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
        state: row.get(4)?,
        detail: row.get(5)?,
        at: row.get(6)?,
    })
}

/// The one that has the turn, and those that come next.
pub fn open(db: &Db, count: u32) -> Result<Vec<Step>> {
    all(
        db,
        &format!("{SELECT} WHERE {OPEN} ORDER BY steps.id LIMIT ?"),
        [count],
        read,
    )
}

pub fn of(db: &Db, rollout: i64) -> Result<Vec<Step>> {
    all(
        db,
        &format!("{SELECT} WHERE rollout = ? ORDER BY steps.id"),
        [rollout],
        read,
    )
}

pub fn last_rollout(db: &Db) -> Result<Option<i64>> {
    one(
        db,
        "SELECT rollout FROM steps ORDER BY id DESC LIMIT 1",
        [],
        |row| row.get(0),
    )
}

/// Returns the rollout's number. The one before stays, for whoever still watches it.
pub fn start(db: &Db, tasks: &[(i64, Task)]) -> Result<i64> {
    let last = last_rollout(db)?.unwrap_or_default();
    execute(db, "DELETE FROM steps WHERE rollout < ?", [last])?;
    for (machine, task) in tasks {
        let values = params![
            last + 1,
            machine,
            serde_json::to_string(task)?,
            text::unix_now()
        ];
        execute(
            db,
            "INSERT INTO steps VALUES (NULL, ?, ?, ?, 'waiting', '', ?)",
            values,
        )?;
    }
    Ok(last + 1)
}

pub fn task(db: &Db, step: i64) -> Result<Task> {
    let task: Option<String> = one(db, "SELECT task FROM steps WHERE id = ?", [step], |row| {
        row.get(0)
    })?;
    Ok(serde_json::from_str(
        &task.context("there is no such step")?,
    )?)
}

pub fn set_task(db: &Db, step: i64, task: &Task) -> Result<()> {
    let values = params![step, serde_json::to_string(task)?];
    execute(db, "UPDATE steps SET task = ?2 WHERE id = ?1", values).map(drop)
}

pub fn set(db: &Db, step: i64, state: &str, detail: &str) -> Result<()> {
    let sql = "UPDATE steps SET state = ?2, detail = ?3 WHERE id = ?1";
    execute(db, sql, params![step, state, text::shorten(detail, 1000)])?;
    restart_clock(db)
}

/// Of the step that has the turn.
pub fn restart_clock(db: &Db) -> Result<()> {
    let sql =
        format!("UPDATE steps SET at = ? WHERE id = (SELECT min(id) FROM steps WHERE {OPEN})");
    execute(db, &sql, [text::unix_now()]).map(drop)
}

/// Returns how many there were. One that is at work goes on, unless `even_working`.
pub fn drop_open(db: &Db, even_working: bool) -> Result<usize> {
    let sql =
        format!("UPDATE steps SET state = 'dropped' WHERE {OPEN} AND (? OR state = 'waiting')");
    execute(db, &sql, [even_working])
}
