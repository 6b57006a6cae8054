//! The ISOs that BMCs have been given. Each has a secret URL, and a token that admits one key.

use anyhow::Result;
use rusqlite::{Row, params};

use glowplug_base::hash::sha256;
use glowplug_cluster::lifecycle::WINDOW_SECONDS;

use super::{Db, execute, query_all, query_one};

pub struct Medium {
    pub machine: i64,
    pub id: String,
    pub token: Option<String>,
    pub inserted_at: i64,
}

const SELECT: &str = "SELECT machine, id, token, inserted_at FROM media WHERE id IS NOT NULL";

fn read(row: &Row<'_>) -> rusqlite::Result<Medium> {
    Ok(Medium {
        machine: row.get(0)?,
        id: row.get(1)?,
        token: row.get(2)?,
        inserted_at: row.get(3)?,
    })
}

/// Voids the machine's earlier ISO, and returns the id of a new one.
pub fn add(db: &Db, machine: i64, has_token: bool, now: i64) -> Result<String> {
    let random = || uuid::Uuid::new_v4().simple().to_string();
    let (id, token) = (random(), has_token.then(|| random() + &random()));
    execute(
        db,
        "REPLACE INTO media VALUES (?, ?, ?, ?)",
        params![machine, id, token, now],
    )?;
    Ok(id)
}

pub fn with_id(db: &Db, id: &str) -> Result<Option<Medium>> {
    query_one(db, &format!("{SELECT} AND id = ?"), [id], read)
}

pub fn inserted(db: &Db) -> Result<Vec<Medium>> {
    query_all(db, SELECT, [], read)
}

/// Ends the ISO's URL. Its token stays valid for the machine's first boot.
pub fn withdraw(db: &Db, id: &str) -> Result<()> {
    execute(db, "UPDATE media SET id = NULL WHERE id = ?", [id]).map(drop)
}

pub fn is_token_of(db: &Db, machine: i64, token: &str, now: i64) -> Result<bool> {
    let sql = "SELECT token FROM media WHERE machine = ? AND token IS NOT NULL AND abs(? - inserted_at) < ?";
    let stored: Option<String> =
        query_one(db, sql, [machine, now, WINDOW_SECONDS], |row| row.get(0))?;
    // Digests are compared, so that the time that this takes says nothing about the token.
    Ok(stored.is_some_and(|stored| sha256(stored.as_bytes()) == sha256(token.as_bytes())))
}

pub fn void_token(db: &Db, machine: i64) -> Result<()> {
    execute(
        db,
        "UPDATE media SET token = NULL WHERE machine = ?",
        [machine],
    )
    .map(drop)
}

pub fn forget(db: &Db, machine: i64) -> Result<()> {
    execute(db, "DELETE FROM media WHERE machine = ?", [machine]).map(drop)
}

pub fn forget_all(db: &Db) -> Result<()> {
    execute(db, "DELETE FROM media", []).map(drop)
}
