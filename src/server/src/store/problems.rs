//! What is currently wrong with the server itself.

use anyhow::Result;
use rusqlite::params;
use serde::Serialize;

use glowplug_base::text;

use super::columns::Word;
use super::{Db, backup_schedule, execute, query_one};

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ProblemKind {
    /// The last edit of the cluster file was refused.
    Cluster,
    /// A machine could not be given what it needs to boot.
    Boot,
    /// A download into the asset cache has failed.
    Assets,
}

pub fn get(db: &Db, kind: ProblemKind) -> Result<Option<String>> {
    let sql = "SELECT message FROM problems WHERE kind = ?";
    query_one(db, sql, [Word(kind)], |row| row.get(0))
}

/// Records or clears a problem. It takes no write lock if nothing changes.
pub fn set(db: &Db, kind: ProblemKind, message: Option<&str>) -> Result<()> {
    if get(db, kind)?.as_deref() == message {
        return Ok(());
    }
    match message {
        Some(message) => execute(
            db,
            "REPLACE INTO problems VALUES (?, ?)",
            params![Word(kind), message],
        ),
        None => execute(db, "DELETE FROM problems WHERE kind = ?", [Word(kind)]),
    }
    .map(drop)
}

pub fn every(db: &Db) -> Result<Vec<String>> {
    let kinds = [ProblemKind::Cluster, ProblemKind::Boot, ProblemKind::Assets];
    let messages = kinds.map(|kind| get(db, kind));
    let of_backups =
        backup_schedule::get(db)?.and_then(|schedule| schedule.problem(text::unix_now()));
    let messages = messages.into_iter().chain([Ok(of_backups)]);
    messages.filter_map(Result::transpose).collect()
}
