//! The CA certificates that cfssl has presented, for the CAs whose keys cfssl holds.

use anyhow::Result;

use super::secrets::CaName;
use super::{Db, execute, query_one};

/// Returns the certificates in PEM form.
pub fn get(db: &Db, name: CaName) -> Result<Option<String>> {
    let sql = "SELECT bundle FROM upstream_cas WHERE name = ?";
    query_one(db, sql, [name.to_string()], |row| row.get(0))
}

/// Stores or removes the certificates. It takes no write lock if nothing changes.
pub fn set(db: &Db, name: CaName, bundle: Option<&str>) -> Result<()> {
    if get(db, name)?.as_deref() == bundle {
        return Ok(());
    }
    let name = name.to_string();
    match bundle {
        Some(bundle) => execute(
            db,
            "REPLACE INTO upstream_cas VALUES (?, ?)",
            [&name, bundle],
        ),
        None => execute(db, "DELETE FROM upstream_cas WHERE name = ?", [name]),
    }
    .map(drop)
}
