//! The machines' BMCs: their settings, their pinned certificates, and what each last said.

use std::collections::{HashMap, HashSet};

use anyhow::{Result, ensure};
use rusqlite::{Row, params};

use glowplug_cluster::guard::approval::{Approved, Shutdown};
use glowplug_provision::cluster_file::bmc::Bmc;

use super::columns::{Json, Word};
use super::{Db, execute, media, query_all, query_one};
use crate::bmc::Power;

pub struct BmcRecord {
    pub machine: i64,
    pub settings: Bmc,
    pub confirmed_system: Option<String>,
    pub power: Option<Power>,
    pub problem: Option<String>,
    /// When `power` and `problem` were first found. It is `None` until a command has asked the BMC.
    pub since: Option<i64>,
}

const SELECT: &str = "SELECT machine, settings, confirmed_system, power, problem, since FROM bmcs";

fn read(row: &Row<'_>) -> rusqlite::Result<BmcRecord> {
    Ok(BmcRecord {
        machine: row.get(0)?,
        settings: row.get::<_, Json<_>>(1)?.0,
        confirmed_system: row.get(2)?,
        power: row.get::<_, Option<Word<_>>>(3)?.map(|word| word.0),
        problem: row.get(4)?,
        since: row.get(5)?,
    })
}

pub fn get(db: &Db, machine: i64) -> Result<Option<BmcRecord>> {
    query_one(db, &format!("{SELECT} WHERE machine = ?"), [machine], read)
}

pub fn every(db: &Db) -> Result<Vec<BmcRecord>> {
    query_all(db, SELECT, [], read)
}

/// Stores the cluster file's BMCs. What was known about an old address does not carry over.
pub fn sync(db: &Db, mut listed: HashMap<i64, &Bmc>) -> Result<()> {
    for known in every(db)? {
        match listed.get(&known.machine) {
            Some(bmc) if **bmc == known.settings => drop(listed.remove(&known.machine)),
            Some(bmc) if bmc.address == known.settings.address => {}
            _ => {
                execute(db, "DELETE FROM bmcs WHERE machine = ?", [known.machine])?;
                media::forget(db, known.machine)?;
            }
        }
    }
    let sql = "INSERT INTO bmcs (machine, settings) VALUES (?1, ?2) ON CONFLICT (machine) DO UPDATE SET settings = ?2";
    (listed.iter())
        .try_for_each(|(machine, bmc)| execute(db, sql, params![machine, Json(bmc)]).map(drop))
}

/// Writes nothing if the BMC said the same before.
pub fn set_status(
    db: &Db,
    machine: i64,
    power: Option<Power>,
    problem: Option<&str>,
    now: i64,
) -> Result<()> {
    let sql = "UPDATE bmcs SET power = ?2, problem = ?3, since = ?4
        WHERE machine = ?1 AND (since IS NULL OR (power, problem) IS NOT (?2, ?3))";
    execute(db, sql, params![machine, power.map(Word), problem, now]).map(drop)
}

pub fn confirm(db: &Db, machine: i64, system: &str) -> Result<()> {
    let sql = "SELECT name FROM bmcs JOIN machines ON id = machine WHERE confirmed_system = ? AND id != ?";
    let other: Option<String> = query_one(db, sql, params![system, machine], |row| row.get(0))?;
    ensure!(
        other.is_none(),
        "that system was confirmed as {}; correct bmc's address",
        other.unwrap_or_default()
    );
    let sql = "UPDATE bmcs SET confirmed_system = ? WHERE machine = ?";
    execute(db, sql, params![system, machine]).map(drop)
}

/// Returns the digest that is pinned for a BMC's host, and the secret that it has refused.
pub fn host(db: &Db, origin: &str) -> Result<Option<(String, Option<String>)>> {
    let sql = "SELECT sha256, refused_secret FROM bmc_hosts WHERE origin = ?";
    query_one(db, sql, [origin], |row| Ok((row.get(0)?, row.get(1)?)))
}

pub fn pin(db: &Db, origin: &str, sha256: &str) -> Result<()> {
    let sql = "INSERT INTO bmc_hosts VALUES (?1, ?2, NULL) ON CONFLICT DO UPDATE SET sha256 = ?2 WHERE sha256 != ?2";
    execute(db, sql, [origin, sha256]).map(drop)
}

pub fn set_refused(db: &Db, origin: &str, secret: &str) -> Result<()> {
    let sql = "UPDATE bmc_hosts SET refused_secret = ?2 WHERE origin = ?1";
    execute(db, sql, [origin, secret]).map(drop)
}

/// Lets every BMC that has refused this secret be sent it once more.
pub fn forget_refusals(db: &Db, secret: &str) -> Result<()> {
    let sql = "UPDATE bmc_hosts SET refused_secret = NULL WHERE refused_secret = ?";
    execute(db, sql, [secret]).map(drop)
}

/// Has the machine count as switched off until it is heard after `deadline`.
pub fn order_shutdown(db: &Db, shutdown: &Approved<Shutdown>, deadline: i64) -> Result<()> {
    execute(
        db,
        "REPLACE INTO shutdowns VALUES (?, ?)",
        [shutdown.machine, deadline],
    )
    .map(drop)
}

/// The machine is off by now, or will not be switched off after all. Its next poll counts again.
pub fn end_shutdown(db: &Db, machine: i64, now: i64) -> Result<()> {
    execute(
        db,
        "UPDATE shutdowns SET at = min(at, ?) WHERE machine = ?",
        [now, machine],
    )
    .map(drop)
}

/// Returns the machines that have not been heard since they were switched off.
pub fn switched_off(db: &Db) -> Result<HashSet<i64>> {
    let shutdowns: Vec<(i64, i64)> =
        query_all(db, "SELECT machine, at FROM shutdowns", [], |row| {
            Ok((row.get(0)?, row.get(1)?))
        })?;
    let mut machines = HashSet::new();
    for (machine, at) in shutdowns {
        let heard_at = super::machines::get(db, machine)?.heard_at;
        machines.extend((heard_at <= Some(at)).then_some(machine));
    }
    Ok(machines)
}
