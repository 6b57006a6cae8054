//! Machines' keys, by their fingerprints.

use std::collections::HashMap;

use anyhow::Result;
use rusqlite::{Row, params};
use serde::Deserialize;

use super::columns::Word;
use super::{Db, all, execute, one};

/// For one machine. Anyone can add one.
const MAX_PENDING: u32 = 8;
/// A node with good certificates asks once a day.
const PENDING_SECONDS: i64 = 2 * 86_400;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Admitted,
    Pending,
    /// It was admitted once. Only an operator admits it again.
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
    /// What it was admitted as, or asks to be. An edit of the cluster file changes neither.
    pub domain: String,
    pub is_controller: bool,
    /// The digest of the endorsement key of the TPM that it has proved to have.
    pub tpm: Option<String>,
}

impl Key {
    pub fn is_waiting(&self, now: i64) -> bool {
        self.status != Status::Admitted && self.at.is_some_and(|at| now - at < PENDING_SECONDS)
    }
}

const SELECT: &str = "SELECT machine, fingerprint, status, address, at, reason, domain, is_controller, tpm FROM keys";

fn read(row: &Row<'_>) -> rusqlite::Result<Key> {
    Ok(Key {
        machine: row.get(0)?,
        fingerprint: row.get(1)?,
        status: row.get::<_, Word<_>>(2)?.0,
        address: row.get(3)?,
        at: row.get(4)?,
        reason: row.get(5)?,
        domain: row.get(6)?,
        is_controller: row.get(7)?,
        tpm: row.get(8)?,
    })
}

pub fn of(db: &Db, machine: i64) -> Result<Vec<Key>> {
    let sql = format!("{SELECT} WHERE machine = ? ORDER BY rowid");
    all(db, &sql, [machine], read)
}

pub fn by_machine(db: &Db) -> Result<HashMap<i64, Vec<Key>>> {
    let mut keys = HashMap::<_, Vec<_>>::new();
    for key in all(db, &format!("{SELECT} ORDER BY rowid"), [], read)? {
        keys.entry(key.machine).or_default().push(key);
    }
    Ok(keys)
}

pub fn admitted(db: &Db, machine: i64) -> Result<Option<Key>> {
    let sql = format!("{SELECT} WHERE machine = ? AND status = 'admitted'");
    one(db, &sql, [machine], read)
}

/// The machines whose keys were admitted with this domain.
pub fn holders_of_domain(db: &Db, domain: &str) -> Result<Vec<i64>> {
    let sql = "SELECT machine FROM keys WHERE domain = ? AND status = 'admitted'";
    all(db, sql, [domain], |row| row.get(0))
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

fn put(db: &Db, key: &Key, status: &str) -> Result<()> {
    let sql = "INSERT INTO keys (machine, fingerprint, status, address, at, reason, domain, is_controller, tpm)
        VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9) ON CONFLICT (machine, fingerprint) DO UPDATE
        SET status = ?3, address = ?4, at = ?5, reason = ?6, domain = ?7, is_controller = ?8, tpm = ?9";
    let values = params![
        key.machine,
        key.fingerprint,
        status,
        key.address,
        key.at,
        key.reason,
        key.domain,
        key.is_controller,
        key.tpm
    ];
    execute(db, sql, values).map(drop)
}

/// The database refuses a second key for a machine, and a second machine for a key.
pub fn admit(db: &Db, key: &Key) -> Result<()> {
    put(db, key, "admitted")?;
    // Those that go on asking come back as conflicts.
    stop_waiting(db, key.machine)
}

/// Stores it as a key that only an operator admits again.
pub fn revoke(db: &Db, key: &Key) -> Result<()> {
    let key = Key {
        at: None,
        ..key.clone()
    };
    put(db, &key, "former")
}

/// Notes that it has asked. A key that has been admitted before keeps what it was admitted as.
/// To make room, the address with the most keys loses its stalest.
pub fn keep_waiting(db: &Db, key: &Key) -> Result<()> {
    let sql = "UPDATE keys SET address = ?, at = ?, reason = ? WHERE machine = ? AND fingerprint = ? AND status != 'pending'";
    let values = params![
        key.address,
        key.at,
        key.reason,
        key.machine,
        key.fingerprint
    ];
    if execute(db, sql, values)? == 0 {
        put(db, key, "pending")?;
    }
    let trim = "DELETE FROM keys WHERE rowid IN (SELECT rowid FROM (
            SELECT rowid, at, row_number() OVER (PARTITION BY address ORDER BY at DESC, rowid DESC) AS place
            FROM keys WHERE machine = ? AND status = 'pending'
        ) ORDER BY place, at DESC LIMIT -1 OFFSET ?)";
    execute(db, trim, params![key.machine, MAX_PENDING]).map(drop)
}

/// Forgets which keys have asked. Those that still run ask again.
pub fn stop_waiting(db: &Db, machine: i64) -> Result<()> {
    let sql = "DELETE FROM keys WHERE machine = ? AND status = 'pending'";
    execute(db, sql, [machine])?;
    let sql = "UPDATE keys SET at = NULL WHERE machine = ? AND status = 'former'";
    execute(db, sql, [machine]).map(drop)
}

/// Leaves the machine with no key, and returns the one that it had.
pub fn forget(db: &Db, machine: i64) -> Result<Option<Key>> {
    let forgotten = admitted(db, machine)?;
    forgotten.iter().try_for_each(|key| revoke(db, key))?;
    stop_waiting(db, machine).map(|()| forgotten)
}
