//! Copies the database into a backup, and puts a backup's database in its place.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rusqlite::MAIN_DB;

use glowplug_base::sys::files::TemporaryFile;
use glowplug_cluster::rotation::KeyKind;

use super::folder::DATABASE;
pub use super::migrations::read_migrated;
use super::migrations::{migrate, version_of};
use super::{Db, Folder, cluster_facts, connect, copy_in_memory, explain, integrity, transact};
use crate::rotation::keyring::Keyring;

/// The two bytes of SQLite's header that are 2 in WAL mode, and otherwise 1.
const JOURNAL_MODE_BYTES: std::ops::Range<usize> = 18..20;

/// Returns a consistent copy in memory, without the deleted data that free pages may hold.
pub fn compact_copy(db: &Db) -> Result<Db> {
    let copy = copy_in_memory(db).map_err(explain)?;
    copy.execute_batch("PRAGMA temp_store = MEMORY; VACUUM")?;
    Ok(copy)
}

pub fn to_bytes(mut db: Db) -> Result<Vec<u8>> {
    let mut bytes = db.serialize(MAIN_DB)?.to_vec();
    leave_wal_mode(&mut bytes);
    Ok(bytes)
}

fn leave_wal_mode(bytes: &mut [u8]) {
    bytes
        .get_mut(JOURNAL_MODE_BYTES)
        .unwrap_or_default()
        .fill(1);
}

/// Whether a file that starts with `header` is a server's live database. That is in WAL mode, and a
/// backup never is.
pub fn is_working_database(header: &[u8]) -> bool {
    header.get(JOURNAL_MODE_BYTES.start) == Some(&2)
}

/// Returns the digest of the key of the first CA that nodes pinned. It is equal for all states of one
/// cluster, before and after any rotation.
pub fn cluster_id(db: &Db) -> Result<Option<String>> {
    read_migrated(
        db,
        |db| Ok(Keyring::read(db, KeyKind::ServerCa)?.first_id()),
    )
}

pub fn from_bytes(mut bytes: Vec<u8>) -> Result<Db> {
    leave_wal_mode(&mut bytes);
    let mut db = Db::open_in_memory()?;
    (db.deserialize_read_exact(MAIN_DB, &bytes[..], bytes.len(), true)).context("it is damaged")?;
    checked(db)
}

pub fn open_file(path: &Path) -> Result<Db> {
    checked(
        connect(path)
            .ok()
            .context("it is damaged, or not a backup")?,
    )
}

fn checked(db: Db) -> Result<Db> {
    ensure!(version_of(&db).map_err(explain)? > 0, "it is empty");
    integrity::verify(&db, "integrity_check").map_err(explain)?;
    read_migrated(&db, cluster_facts::name)?;
    Ok(db)
}

/// A copy of a backup's database that is ready to become the state.
pub struct Replacement(TemporaryFile);

/// Copies the backup into the folder, migrates the copy, and has `adjust` change it. The caller must
/// have claimed the folder.
pub fn prepare<T>(
    folder: &Folder,
    backup: &Db,
    adjust: impl FnOnce(&Db) -> Result<T>,
) -> Result<(Replacement, T)> {
    let bytes = to_bytes(copy_in_memory(backup)?)?;
    let draft = TemporaryFile::with_contents(&folder.database(), &bytes, 0o600, None)?;
    let mut db = connect(draft.temporary_path())?;
    migrate(&mut db, version_of(backup)?)?;
    let outcome = transact(&mut db, adjust)?;
    folder.chown_to_owner(draft.temporary_path())?;
    Ok((Replacement(draft), outcome))
}

impl Replacement {
    /// Keeps the current database under the name `kept`, with its journal, even if it is damaged.
    /// Returns its new path, if there was one. The original name stays until it is replaced, so that a
    /// server that starts after a crash here does not create new CAs.
    pub fn put_in_place(self, folder: &Folder, kept: &str) -> Result<Option<PathBuf>> {
        let present = folder.database();
        // Opening and closing the database moves the journal's changes into it.
        drop(folder.peek(|_| Ok(())));
        let kept_path = present.exists().then(|| folder.0.join(kept));
        if let Some(kept_path) = &kept_path {
            fs::hard_link(&present, kept_path).context("keeping the present state")?;
        }
        for ending in ["-wal", "-shm"] {
            let part = folder.0.join(format!("{DATABASE}{ending}"));
            if part.exists() {
                fs::rename(part, folder.0.join(format!("{kept}{ending}")))?;
            }
        }
        self.0.publish().map(|()| kept_path)
    }
}
