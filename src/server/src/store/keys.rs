//! Machines' keys, by their fingerprints.

use std::collections::HashMap;

use anyhow::Result;
use rusqlite::{Row, params};
use serde::Deserialize;

use super::columns::Word;
use super::{Db, execute, query_all, query_one};

/// The limit on pending keys for one machine. Anyone can add a pending key.
const MAX_PENDING: u32 = 8;
/// How long a request keeps a key pending. A node with valid certificates asks only once a day.
const PENDING_SECONDS: i64 = 2 * 86_400;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Admitted,
    Pending,
    /// The key was admitted once, and then revoked. Only an operator can admit it again.
    Former,
}

#[derive(Clone)]
pub struct Key {
    pub machine: i64,
    pub fingerprint: String,
    pub status: Status,
    pub address: String,
    /// When the key was admitted, or last asked to be.
    pub at: Option<i64>,
    /// How the key was admitted, or why it is not.
    pub reason: String,
    /// The domain that the key was admitted with, or asks for. An edit of the cluster file changes
    /// neither this nor `is_controller`.
    pub domain: String,
    pub is_controller: bool,
    /// The digest of the endorsement key of the TPM that the key's holder has proved to have.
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
    query_all(db, &sql, [machine], read)
}

pub fn by_machine(db: &Db) -> Result<HashMap<i64, Vec<Key>>> {
    let mut keys = HashMap::<_, Vec<_>>::new();
    for key in query_all(db, &format!("{SELECT} ORDER BY rowid"), [], read)? {
        keys.entry(key.machine).or_default().push(key);
    }
    Ok(keys)
}

pub fn admitted(db: &Db, machine: i64) -> Result<Option<Key>> {
    let sql = format!("{SELECT} WHERE machine = ? AND status = 'admitted'");
    query_one(db, &sql, [machine], read)
}

/// Returns the machines whose keys were admitted with this domain.
pub fn holders_of_domain(db: &Db, domain: &str) -> Result<Vec<i64>> {
    let sql = "SELECT machine FROM keys WHERE domain = ? AND status = 'admitted'";
    query_all(db, sql, [domain], |row| row.get(0))
}

/// Returns the key's row as an admitted key, or else as a former one, for any machine.
pub fn history(db: &Db, fingerprint: &str) -> Result<Option<Key>> {
    let sql =
        format!("{SELECT} WHERE fingerprint = ? AND status != 'pending' ORDER BY status LIMIT 1");
    query_one(db, &sql, [fingerprint], read)
}

pub fn any_was_admitted(db: &Db) -> Result<bool> {
    let sql = "SELECT 1 FROM keys WHERE status != 'pending' LIMIT 1";
    Ok(query_one(db, sql, [], |_| Ok(()))?.is_some())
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

/// Stores the key as admitted. The database refuses a second key for a machine, and a second
/// machine for a key.
pub fn admit(db: &Db, key: &Key) -> Result<()> {
    put(db, key, "admitted")?;
    // Any other key that keeps asking will reappear as a conflict.
    clear_pending(db, key.machine)
}

/// Stores the key as a former key, which only an operator can admit again.
pub fn revoke(db: &Db, key: &Key) -> Result<()> {
    let key = Key {
        at: None,
        ..key.clone()
    };
    put(db, &key, "former")
}

/// Records that the key has asked to be admitted. A key that was admitted before keeps its domain
/// and role. If there are too many pending keys, the address with the most loses its oldest.
pub fn record_pending(db: &Db, key: &Key) -> Result<()> {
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

/// Clears the machine's pending requests. Nodes that are still running will ask again.
pub fn clear_pending(db: &Db, machine: i64) -> Result<()> {
    let sql = "DELETE FROM keys WHERE machine = ? AND status = 'pending'";
    execute(db, sql, [machine])?;
    let sql = "UPDATE keys SET at = NULL WHERE machine = ? AND status = 'former'";
    execute(db, sql, [machine]).map(drop)
}

/// Revokes the machine's admitted key and returns it, and clears the pending requests.
pub fn forget(db: &Db, machine: i64) -> Result<Option<Key>> {
    let forgotten = admitted(db, machine)?;
    forgotten.iter().try_for_each(|key| revoke(db, key))?;
    clear_pending(db, machine).map(|()| forgotten)
}
