//! Machines that have contacted the server, but that the cluster file does not list. Anyone can
//! invent one, so the table is bounded, and one address cannot push out the rows of others.

use anyhow::Result;
use rusqlite::params;

use glowplug_base::text;

use super::{Db, execute, installs, query_all};

const MAX_ROWS: u32 = 1000;
const MAX_ROWS_FOR_ADDRESS: u32 = 250;

pub struct Unknown {
    pub mac: String,
    pub address: String,
    pub heard_at: i64,
}

pub fn record(db: &Db, mac: &str, address: &str) -> Result<()> {
    let sql = "REPLACE INTO unknown VALUES (NULL, ?, ?, ?)";
    execute(db, sql, params![mac, address, text::unix_now()])?;
    let surplus_of_address =
        "SELECT mac FROM unknown WHERE address = ? ORDER BY id DESC LIMIT -1 OFFSET ?";
    let mut surplus: Vec<String> = query_all(
        db,
        surplus_of_address,
        params![address, MAX_ROWS_FOR_ADDRESS],
        |row| row.get(0),
    )?;
    if surplus.is_empty() {
        let surplus_of_table = "SELECT mac FROM unknown ORDER BY id DESC LIMIT -1 OFFSET ?";
        surplus = query_all(db, surplus_of_table, [MAX_ROWS], |row| row.get(0))?;
    }
    surplus
        .iter()
        .try_for_each(|mac| remove(db, mac).and_then(|()| installs::forget(db, mac)))
}

pub fn remove(db: &Db, mac: &str) -> Result<()> {
    execute(db, "DELETE FROM unknown WHERE mac = ?", [mac]).map(drop)
}

pub fn every(db: &Db) -> Result<Vec<Unknown>> {
    query_all(
        db,
        "SELECT mac, address, heard_at FROM unknown ORDER BY mac",
        [],
        |row| {
            Ok(Unknown {
                mac: row.get(0)?,
                address: row.get(1)?,
                heard_at: row.get(2)?,
            })
        },
    )
}
