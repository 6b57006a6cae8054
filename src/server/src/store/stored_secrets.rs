//! The secrets that an operator stores for machines. The server's own keys are in `secrets`, where
//! no setting can name them.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use rusqlite::params;

use glowplug_agent::stored_secrets::login;
use glowplug_base::text;

use super::events::{self, NO_MACHINE};
use super::{Db, bmcs, execute, node_status, query_all, query_one};

/// Returns a secret's version and its contents.
pub fn get(db: &Db, name: &str) -> Result<Option<(String, Vec<u8>)>> {
    let sql = "SELECT version, contents FROM stored_secrets WHERE name = ?";
    query_one(db, sql, [name], |row| Ok((row.get(0)?, row.get(1)?)))
}

pub fn version(db: &Db, name: &str) -> Result<Option<String>> {
    let sql = "SELECT version FROM stored_secrets WHERE name = ?";
    query_one(db, sql, [name], |row| row.get(0))
}

/// Returns the id and the name of each listed machine for which the cluster file names the secret.
fn users(db: &Db, name: &str) -> Result<Vec<(i64, String)>> {
    let sql =
        "SELECT machines.id, machines.name FROM standings JOIN machines ON machines.id = machine,
        json_each(wanted, '$.secrets') WHERE position IS NOT NULL AND key = ? ORDER BY position";
    query_all(db, sql, [name], |row| Ok((row.get(0)?, row.get(1)?)))
}

/// Fails if a secret that the cluster file uses as a login holds something else.
pub fn check_logins(db: &Db, only: Option<&str>) -> Result<()> {
    let sql =
        "SELECT name, contents FROM stored_secrets WHERE name = coalesce(?1, name) AND name IN
        (SELECT value FROM standings JOIN machines ON machines.id = machine,
        json_each(wanted, '$.logins') WHERE position IS NOT NULL
        UNION SELECT settings ->> 'secret' FROM bmcs WHERE ?1 IS NOT NULL)";
    let logins: Vec<(String, Vec<u8>)> =
        query_all(db, sql, [only], |row| Ok((row.get(0)?, row.get(1)?)))?;
    (logins.iter()).try_for_each(|(name, contents)| login(name, contents).map(drop))
}

/// Stores a secret. Returns how many machines use it, or `None` if it already had these contents.
pub fn set(db: &Db, name: &str, contents: &[u8], now: i64) -> Result<Option<usize>> {
    bmcs::forget_refusals(db, name)?;
    if get(db, name)?.is_some_and(|(_, old)| old == contents) {
        return Ok(None);
    }
    let version = uuid::Uuid::new_v4().simple().to_string();
    // The old contents must not stay behind in the database's free pages.
    db.pragma_update(None, "secure_delete", true)?;
    let sql = "REPLACE INTO stored_secrets VALUES (?, ?, ?, ?)";
    execute(db, sql, params![name, version, now, contents])?;
    check_logins(db, Some(name))?;
    let users = users(db, name)?;
    for (machine, _) in &users {
        node_status::want_secret(db, *machine, name, &version)?;
    }
    events::command(db, NO_MACHINE, &format!("secret set {name}"))?;
    Ok(Some(users.len()))
}

pub fn delete(db: &Db, name: &str) -> Result<()> {
    ensure!(
        version(db, name)?.is_some(),
        "no secret has the name {name}; secret list shows the names"
    );
    let mut users = Vec::from_iter(users(db, name)?.into_iter().map(|(_, name)| name));
    let sql =
        "SELECT name FROM bmcs JOIN machines ON id = machine WHERE bmcs.settings ->> 'secret' = ?";
    users.append(&mut query_all(db, sql, [name], |row| row.get(0))?);
    ensure!(
        users.is_empty(),
        "the cluster file still names {name}, for {}; take it out there first",
        text::first_few(&users)
    );
    db.pragma_update(None, "secure_delete", true)?;
    execute(db, "DELETE FROM stored_secrets WHERE name = ?", [name])?;
    events::command(db, NO_MACHINE, &format!("secret delete {name}"))
}

#[derive(Default)]
pub struct Listed {
    /// `None` if the cluster file names the secret, and nobody has stored it.
    pub set_at: Option<i64>,
    pub machine_count: i64,
}

pub fn list(db: &Db) -> Result<BTreeMap<String, Listed>> {
    let pairs = |sql| query_all(db, sql, [], |row| Ok((row.get(0)?, row.get(1)?)));
    let mut listed: BTreeMap<String, Listed> = BTreeMap::new();
    for (name, set_at) in pairs("SELECT name, set_at FROM stored_secrets")? {
        listed.entry(name).or_default().set_at = Some(set_at);
    }
    let sql = "SELECT key, count(*) FROM standings JOIN machines ON machines.id = machine,
        json_each(wanted, '$.secrets') WHERE position IS NOT NULL GROUP BY key
        UNION ALL SELECT settings ->> 'secret', count(*) FROM bmcs GROUP BY 1";
    for (name, count) in pairs(sql)? {
        listed.entry(name).or_default().machine_count += count;
    }
    Ok(listed)
}
