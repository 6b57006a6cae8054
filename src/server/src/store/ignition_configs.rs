//! The Ignition configs that machines have or are to get. Most machines share theirs, so each is
//! stored once, under its digest.

use anyhow::Result;

use glowplug_base::hash::sha256;

use super::{Db, execute, query_one};

/// Stores a config, and returns its digest.
pub fn add(db: &Db, config: &str) -> Result<String> {
    let (sql, digest) = (
        "INSERT OR IGNORE INTO ignition_configs VALUES (?, ?)",
        sha256(config.as_bytes()),
    );
    execute(db, sql, [&digest, config])?;
    Ok(digest)
}

pub fn get(db: &Db, digest: Option<&str>) -> Result<Option<String>> {
    let sql = "SELECT config FROM ignition_configs WHERE digest = ?";
    query_one(db, sql, [digest], |row| row.get(0))
}

/// Deletes the configs that no machine and no step refers to.
pub fn prune(db: &Db) -> Result<()> {
    let sql = "DELETE FROM ignition_configs WHERE digest IN (SELECT digest FROM ignition_configs
        EXCEPT SELECT wanted ->> '$.setup.ignition' FROM standings
        EXCEPT SELECT installed_with ->> 'ignition' FROM standings
        EXCEPT SELECT before_install ->> '$[1].ignition' FROM standings
        EXCEPT SELECT task ->> '$.system.ignition' FROM steps)";
    execute(db, sql, []).map(drop)
}
