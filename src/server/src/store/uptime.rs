//! When the server was running, and so could have heard from a machine.

use std::ops::Range;

use anyhow::Result;

use super::{Db, execute, query_all, query_one};

/// How often a running server stores its heartbeat.
pub const HEARTBEAT_SECONDS: i64 = 60;
/// A server whose last heartbeat is older than this is not running.
const HEARTBEAT_TIMEOUT_SECONDS: i64 = HEARTBEAT_SECONDS + 20;
const KEPT_DOWNTIMES: u32 = 1000;

pub struct Uptime {
    alive_at: i64,
    downtimes: Vec<Range<i64>>,
}

impl Uptime {
    pub fn read(db: &Db) -> Result<Self> {
        let sql = "SELECT began_at, ended_at FROM downtimes";
        Ok(Self {
            alive_at: alive_at(db)?,
            downtimes: query_all(db, sql, [], |row| Ok(row.get(0)?..row.get(1)?))?,
        })
    }

    /// Returns for how many seconds the server has been running since the time `since`. Every
    /// judgement that a machine or an installer has been silent for too long uses this.
    pub fn seconds_since(&self, since: i64, now: i64) -> i64 {
        let until = now.min(self.alive_at + HEARTBEAT_TIMEOUT_SECONDS);
        let overlap = |down: &Range<i64>| (down.end.min(until) - down.start.max(since)).max(0);
        (until - since - self.downtimes.iter().map(overlap).sum::<i64>()).max(0)
    }
}

fn alive_at(db: &Db) -> Result<i64> {
    let time = query_one(db, "SELECT alive_at FROM heartbeat", [], |row| row.get(0))?;
    Ok(time.unwrap_or_default())
}

/// Whether the last heartbeat is recent. It is not after the server was stopped or suspended, or
/// after its clock was set.
pub fn is_unbroken(db: &Db, now: i64) -> Result<bool> {
    Ok((0..=HEARTBEAT_TIMEOUT_SECONDS).contains(&(now - alive_at(db)?)))
}

/// Stores that the server is running, and that every polling machine has polled since `polled_at`.
pub fn beat(db: &Db, polled_at: i64, now: i64) -> Result<()> {
    let sql = "UPDATE heartbeat SET alive_at = ?, polled_at = ?";
    execute(db, sql, [now, polled_at]).map(drop)
}

/// Stores that the server was down from its last heartbeat until now.
pub fn record_downtime(db: &Db, now: i64) -> Result<()> {
    // Periods lie in the future if the clock has gone back.
    execute(db, "DELETE FROM downtimes WHERE began_at >= ?", [now])?;
    let sql = "UPDATE downtimes SET ended_at = ?1 WHERE ended_at > ?1";
    execute(db, sql, [now])?;
    let sql = "INSERT INTO downtimes SELECT alive_at, ?1 FROM heartbeat WHERE alive_at < ?1";
    execute(db, sql, [now])?;
    let sql = "DELETE FROM downtimes WHERE rowid <= (SELECT max(rowid) FROM downtimes) - ?";
    execute(db, sql, [KEPT_DOWNTIMES])?;
    beat(db, 0, now)
}
