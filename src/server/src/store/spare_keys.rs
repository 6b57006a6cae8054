//! The keys that a rotation has made but not switched to, and those that it has replaced.

use std::collections::BTreeMap;

use anyhow::Result;
use rusqlite::params;
use serde::{Deserialize, Serialize};

use glowplug_cluster::rotation::KeyKind;

use super::columns::{Json, Word};
use super::{Db, execute, query_all};

#[derive(Clone, Copy, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// The running rotation will switch to it.
    Next,
    /// The running rotation has switched away from it.
    Previous,
    /// An earlier rotation dropped it. Only an encryption key keeps its files.
    Former,
}

/// One generation of a key.
#[derive(Clone)]
pub struct KeyVersion {
    /// The digest of the public key, or an encryption key's name.
    pub id: String,
    /// The contents of its files, by their names in `secrets`.
    pub files: BTreeMap<String, String>,
}

/// Returns the spare keys of this kind, oldest first.
pub fn of(db: &Db, kind: KeyKind) -> Result<Vec<(Role, KeyVersion)>> {
    let sql = "SELECT role, id, files FROM spare_keys WHERE kind = ? ORDER BY rowid";
    query_all(db, sql, [kind.name()], |row| {
        let version = KeyVersion {
            id: row.get(1)?,
            files: row.get::<_, Json<_>>(2)?.0,
        };
        Ok((row.get::<_, Word<_>>(0)?.0, version))
    })
}

pub fn set(db: &Db, kind: KeyKind, role: Role, version: &KeyVersion) -> Result<()> {
    let sql = "INSERT INTO spare_keys VALUES (?1, ?2, ?3, ?4) ON CONFLICT DO UPDATE SET role = ?3, files = ?4";
    let values = params![kind.name(), version.id, Word(role), Json(&version.files)];
    execute(db, sql, values).map(drop)
}

pub fn remove(db: &Db, kind: KeyKind, id: &str) -> Result<()> {
    let sql = "DELETE FROM spare_keys WHERE kind = ? AND id = ?";
    execute(db, sql, [kind.name(), id]).map(drop)
}
