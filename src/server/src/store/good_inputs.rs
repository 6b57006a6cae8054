//! The last cluster file that was loaded, and what it included from other files. If the cluster
//! file is broken when the server starts, the server loads these instead.

use std::collections::BTreeMap;

use anyhow::Result;
use rusqlite::params;

use super::{Db, execute, query_all};

/// The contents of each input, by a file's absolute path or by a snippet's digest.
pub type Contents = BTreeMap<String, Vec<u8>>;

pub fn get(db: &Db) -> Result<Contents> {
    let sql = "SELECT name, contents FROM good_inputs";
    let rows = query_all(db, sql, [], |row| Ok((row.get(0)?, row.get(1)?)))?;
    Ok(rows.into_iter().collect())
}

pub fn set(db: &Db, contents: &Contents) -> Result<()> {
    if get(db)? == *contents {
        return Ok(());
    }
    execute(db, "DELETE FROM good_inputs", [])?;
    for (name, bytes) in contents {
        execute(
            db,
            "INSERT INTO good_inputs VALUES (?, ?)",
            params![name, bytes],
        )?;
    }
    Ok(())
}
