//! Machines' keys, by their fingerprints.

use anyhow::Result;
use rusqlite::{Row, params};

use super::{Db, all, certificates, execute, one};
use crate::text;

/// For one machine. Anyone can add one.
const MAX_PENDING: u32 = 8;
/// A node with good certificates asks once a day.
const PENDING_SECONDS: i64 = 2 * 86_400;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Admitted,
    Pending,
    /// It was admitted once. Only `approve` admits it again.
    Former,
}

#[derive(Clone)]
pub struct Key {
    pub machine: i64,
    pub fingerprint: String,
    pub status: Status,
    pub address: String,
    /// When it was admitted, or last asked to be.
    pub at: Option<i64>,
    /// How it was admitted, or why it is not.
    pub reason: String,
}

impl Key {
    pub fn is_waiting(&self, now: i64) -> bool {
        self.status != Status::Admitted && self.at.is_some_and(|at| now - at < PENDING_SECONDS)
    }
}

const SELECT: &str = "SELECT machine, fingerprint, status, address, at, reason FROM keys";

fn read(row: &Row<'_>) -> rusqlite::Result<Key> {
    Ok(Key {
        machine: row.get(0)?,
        fingerprint: row.get(1)?,
        status: match row.get_ref(2)?.as_str()? {
            "admitted" => Status::Admitted,
            "former" => Status::Former,
            _ => Status::Pending,
        },
        address: row.get(3)?,
        at: row.get(4)?,
        reason: row.get(5)?,
    })
}

pub fn of(db: &Db, machine: i64) -> Result<Vec<Key>> {
    all(
        db,
        &format!("{SELECT} WHERE machine = ? ORDER BY rowid"),
        [machine],
        read,
    )
}

pub fn every(db: &Db) -> Result<Vec<Key>> {
    all(db, &format!("{SELECT} ORDER BY rowid"), [], read)
}

/// Its row as an admitted key, or else as a former one, of any machine.
pub fn history(db: &Db, fingerprint: &str) -> Result<Option<Key>> {
    let sql =
        format!("{SELECT} WHERE fingerprint = ? AND status != 'pending' ORDER BY status LIMIT 1");
    one(db, &sql, [fingerprint], read)
}

pub fn any_was_admitted(db: &Db) -> Result<bool> {
    let sql = "SELECT 1 FROM keys WHERE status != 'pending' LIMIT 1";
    Ok(one(db, sql, [], |_| Ok(()))?.is_some())
}

/// The database refuses a second key for a machine, and a second machine for a key.
pub fn admit(db: &Db, machine: i64, fingerprint: &str, address: &str, how: &str) -> Result<()> {
    let sql = "INSERT INTO keys VALUES (?1, ?2, 'admitted', ?3, ?4, ?5)
        ON CONFLICT (machine, fingerprint) DO UPDATE SET status = 'admitted', address = ?3, at = ?4, reason = ?5";
    execute(
        db,
        sql,
        params![machine, fingerprint, address, text::unix_now(), how],
    )?;
    // Those that go on asking come back as conflicts.
    stop_waiting(db, machine)
}

/// Notes that it was heard `at` that time. To make room, the address with the most keys loses its stalest.
pub fn keep_waiting(
    db: &Db,
    machine: i64,
    fingerprint: &str,
    address: &str,
    at: i64,
    why: &str,
) -> Result<()> {
    let sql = "INSERT INTO keys VALUES (?1, ?2, 'pending', ?3, ?4, ?5)
        ON CONFLICT (machine, fingerprint) DO UPDATE SET address = ?3, at = ?4, reason = ?5";
    execute(db, sql, params![machine, fingerprint, address, at, why])?;
    let trim = "DELETE FROM keys WHERE rowid IN (SELECT rowid FROM (
            SELECT rowid, at, row_number() OVER (PARTITION BY address ORDER BY at DESC, rowid DESC) AS place
            FROM keys WHERE machine = ? AND status = 'pending'
        ) ORDER BY place, at DESC LIMIT -1 OFFSET ?)";
    execute(db, trim, params![machine, MAX_PENDING]).map(drop)
}

fn stop_waiting(db: &Db, machine: i64) -> Result<()> {
    execute(
        db,
        "DELETE FROM keys WHERE machine = ? AND status = 'pending'",
        [machine],
    )?;
    let sql = "UPDATE keys SET at = NULL WHERE machine = ? AND status = 'former'";
    execute(db, sql, [machine]).map(drop)
}

/// Leaves the machine with no key, and returns the one that it had.
pub fn forget(db: &Db, machine: i64) -> Result<Option<Key>> {
    let sql = format!("{SELECT} WHERE machine = ? AND status = 'admitted'");
    let forgotten = one(db, &sql, [machine], read)?;
    let sql = "UPDATE keys SET status = 'former' WHERE machine = ? AND status = 'admitted'";
    execute(db, sql, [machine])?;
    stop_waiting(db, machine)?;
    certificates::set_aside(db, machine)?;
    Ok(forgotten)
}
