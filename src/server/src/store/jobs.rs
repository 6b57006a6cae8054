//! The jobs of `reinstall --now` and `remove`. The running server carries them out.

use anyhow::Result;
use rusqlite::{Row, params};
use serde::{Deserialize, Serialize};

use glowplug_base::text;

use super::columns::{Json, Word};
use super::{Db, execute, query_all, query_one};

#[derive(Clone, Deserialize, Serialize)]
pub struct Order {
    /// Identifies the command, which may have ordered jobs for several machines.
    pub batch: String,
    pub parallel: usize,
    pub goal: Goal,
    /// The name and the MAC addresses of the machine that the operator confirmed.
    pub name: String,
    pub macs: Vec<String>,
    pub is_controller: bool,
    pub allows_quorum_loss: bool,
    /// `None` if the machine is not to be drained.
    pub drain_seconds: Option<u32>,
    /// How long the machine may take to start its installer, and then to be ready.
    pub timeout_seconds: u32,
}

#[derive(Clone, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Goal {
    Reinstall,
    Remove(Option<Wipe>),
}

#[derive(Clone, Deserialize, Serialize)]
pub struct Wipe {
    /// The installer's reports must carry this id.
    pub id: String,
    /// A line about each disk, as the operator saw it.
    pub disks: Vec<String>,
    /// The kernel arguments that name the partitions to spare.
    pub keeping: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    Waiting,
    Draining,
    /// The machine's key is about to be forgotten.
    Leaving,
    Restarting,
    Installing,
    Uncordoning,
    /// Its etcd member and its Node are being removed.
    Deleting,
    Wiping,
    Done,
    Failed,
    Cancelled,
}

#[derive(Clone)]
pub struct Job {
    pub id: i64,
    pub machine: i64,
    pub order: Order,
    pub stage: Stage,
    pub detail: String,
    pub at: i64,
}

impl Stage {
    pub fn is_open(self) -> bool {
        !matches!(self, Self::Done | Self::Failed | Self::Cancelled)
    }

    /// Whether the cluster is short of a machine that it still counts on. A wipe may take a day, and
    /// holds nothing else up.
    pub fn is_disruptive(self) -> bool {
        self.is_open() && !matches!(self, Self::Waiting | Self::Wiping)
    }
}

impl Job {
    /// Returns the wipe that a network boot of the machine would start now.
    pub fn offered_wipe(&self) -> Option<&Wipe> {
        match (&self.order.goal, self.stage) {
            (Goal::Remove(wipe), Stage::Restarting | Stage::Deleting | Stage::Wiping) => {
                wipe.as_ref()
            }
            _ => None,
        }
    }

    pub fn command(&self) -> String {
        match self.order.goal {
            Goal::Reinstall => format!("reinstall {} --now", self.order.name),
            Goal::Remove(None) => format!("remove {}", self.order.name),
            Goal::Remove(Some(_)) => format!("remove {} --wipe", self.order.name),
        }
    }
}

const SELECT: &str = "SELECT id, machine, job_order, stage, detail, at FROM jobs";
const IS_OPEN: &str = "stage NOT IN ('done', 'failed', 'cancelled')";

fn read(row: &Row<'_>) -> rusqlite::Result<Job> {
    Ok(Job {
        id: row.get(0)?,
        machine: row.get(1)?,
        order: row.get::<_, Json<_>>(2)?.0,
        stage: row.get::<_, Word<_>>(3)?.0,
        detail: row.get(4)?,
        at: row.get(5)?,
    })
}

pub fn of(db: &Db, machine: i64) -> Result<Option<Job>> {
    query_one(db, &format!("{SELECT} WHERE machine = ?"), [machine], read)
}

pub fn every(db: &Db) -> Result<Vec<Job>> {
    query_all(db, &format!("{SELECT} ORDER BY id"), [], read)
}

pub fn open(db: &Db) -> Result<Vec<Job>> {
    query_all(
        db,
        &format!("{SELECT} WHERE {IS_OPEN} ORDER BY id"),
        [],
        read,
    )
}

/// Returns the names of the machines that wait for their jobs, or are out of service for them.
pub fn unfinished_names(db: &Db) -> Result<Vec<String>> {
    let sql =
        format!("SELECT job_order ->> 'name' FROM jobs WHERE {IS_OPEN} AND stage != 'wiping'");
    query_all(db, &sql, [], |row| row.get(0))
}

pub fn add(db: &Db, machine: i64, order: &Order, now: i64) -> Result<()> {
    let sql = "REPLACE INTO jobs VALUES (NULL, ?, ?, 'waiting', 'waiting for its turn', ?)";
    execute(db, sql, params![machine, Json(order), now]).map(drop)
}

/// Returns false, and changes nothing, if the job has ended.
pub fn set(db: &Db, id: i64, stage: Stage, detail: &str, now: i64) -> Result<bool> {
    let sql = format!(
        "UPDATE jobs SET at = iif(stage = ?2, at, ?4), stage = ?2, detail = ?3 WHERE id = ?1 AND {IS_OPEN}"
    );
    Ok(execute(
        db,
        &sql,
        params![id, Word(stage), text::shorten_lines(detail, 4000), now],
    )? > 0)
}

/// Stops showing how the machine's last job ended.
pub fn forget_ended(db: &Db, machine: i64) -> Result<()> {
    execute(
        db,
        &format!("DELETE FROM jobs WHERE machine = ? AND NOT {IS_OPEN}"),
        [machine],
    )
    .map(drop)
}

pub fn forget_all(db: &Db) -> Result<()> {
    execute(db, "DELETE FROM jobs", []).map(drop)
}
