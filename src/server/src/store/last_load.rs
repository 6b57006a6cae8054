//! What is known of the last attempt to load the cluster file.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result};

use glowplug_base::sys::architecture::Architecture;
use glowplug_provision::cluster_file::served::ServedBy;

use super::columns::Json;
use super::{Db, execute, missing, query_one};

/// A file's inode, size and change time, which differ once it has been written or replaced. None
/// if the file is missing.
pub type Stamp = Option<(u64, u64, i64, i64)>;
/// The stamps of the cluster file and of the files that it names, from when they were read.
pub type FileStamps = BTreeMap<PathBuf, Stamp>;
/// The digest of the nodes' `glowplug` binary for each architecture.
pub type BinaryDigests = BTreeMap<Architecture, String>;

/// Returns the stamps of the files that the server last loaded or refused.
pub fn file_stamps(db: &Db) -> Result<FileStamps> {
    let sql = "SELECT file_stamps FROM last_load WHERE file_stamps IS NOT NULL";
    let stamps = query_one(db, sql, [], |row| Ok(row.get::<_, Json<_>>(0)?.0))?;
    Ok(stamps.unwrap_or_default())
}

pub fn set_file_stamps(db: &Db, stamps: &FileStamps) -> Result<()> {
    let sql = "UPDATE last_load SET file_stamps = ?1 WHERE file_stamps IS NOT ?1";
    execute(db, sql, [Json(stamps)]).map(drop)
}

/// Returns the ports and binaries of the server that last loaded the cluster file.
pub fn server(db: &Db) -> Result<(ServedBy, BinaryDigests)> {
    let sql = "SELECT server FROM last_load WHERE server IS NOT NULL";
    let server = query_one(db, sql, [], |row| Ok(row.get::<_, Json<_>>(0)?.0))?;
    server.with_context(|| missing("record of the last server"))
}

pub fn set_server(db: &Db, served_by: ServedBy, binaries: &BinaryDigests) -> Result<()> {
    let sql = "UPDATE last_load SET server = ?1 WHERE server IS NOT ?1";
    execute(db, sql, [Json((served_by, binaries))]).map(drop)
}

/// Returns the paths of the last good cluster file and, after it, of all that it names.
pub fn good_paths(db: &Db) -> Result<Vec<PathBuf>> {
    let sql = "SELECT good_paths FROM last_load WHERE good_paths IS NOT NULL";
    let paths = query_one(db, sql, [], |row| Ok(row.get::<_, Json<_>>(0)?.0))?;
    Ok(paths.unwrap_or_default())
}

pub fn set_good_paths(db: &Db, paths: &[String]) -> Result<()> {
    let sql = "UPDATE last_load SET good_paths = ?1 WHERE good_paths IS NOT ?1";
    execute(db, sql, [Json(paths)]).map(drop)
}
