//! Machines that have been heard, and that the cluster file lacks. Anyone can make one up, so the
//! table is bounded, and one address cannot push out the others' rows.

use anyhow::Result;
use rusqlite::params;

use glowplug_base::text;

use super::{Db, all, execute, installs};

const MAX_ROWS: u32 = 1000;
const MAX_ROWS_FOR_ADDRESS: u32 = 250;

pub struct Unknown {
    pub mac: String,
    pub address: String,
    pub heard_at: i64,
}

pub fn hear(db: &Db, mac: &str, address: &str) -> Result<()> {
    let sql = "REPLACE INTO unknown VALUES (NULL, ?, ?, ?)";
    execute(db, sql, params![mac, address, text::unix_now()])?;
    let own = "SELECT mac FROM unknown WHERE address = ? ORDER BY id DESC LIMIT -1 OFFSET ?";
    let mut surplus: Vec<String> = all(db, own, params![address, MAX_ROWS_FOR_ADDRESS], |row| {
        row.get(0)
    })?;
    if surplus.is_empty() {
        let any = "SELECT mac FROM unknown ORDER BY id DESC LIMIT -1 OFFSET ?";
        surplus = all(db, any, [MAX_ROWS], |row| row.get(0))?;
    }
    surplus
        .iter()
        .try_for_each(|mac| remove(db, mac).and_then(|()| installs::forget(db, mac)))
}

pub fn remove(db: &Db, mac: &str) -> Result<()> {
    execute(db, "DELETE FROM unknown WHERE mac = ?", [mac]).map(drop)
}

pub fn every(db: &Db) -> Result<Vec<Unknown>> {
    all(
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
