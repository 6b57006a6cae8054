//! Tracks the files that the server last read, so that the server and commands can detect edits.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};

use glowplug_base::sys::wait;

use super::store::last_load::{self, FileStamps, Stamp};
use super::store::{Db, Folder};

const LOAD_DEADLINE: Duration = Duration::from_secs(60);

pub fn stamp(path: &Path) -> Stamp {
    let metadata = path.metadata().ok()?;
    Some((
        metadata.ino(),
        metadata.len(),
        metadata.ctime(),
        metadata.ctime_nsec(),
    ))
}

pub fn record(db: &Db, stamps: &FileStamps) -> Result<()> {
    // JSON cannot hold a path that is not UTF-8.
    let with_absolute_path = |(path, stamp): (&PathBuf, &Stamp)| {
        let path = std::path::absolute(path).ok()?;
        path.to_str().is_some().then_some((path, *stamp))
    };
    last_load::set_file_stamps(db, &stamps.iter().filter_map(with_absolute_path).collect())
}

/// Whether the server has loaded or refused the files as they are now.
pub fn are_loaded(db: &Db) -> Result<bool> {
    // The user who runs a command may be unable to see a file that the server can.
    let is_same = |(path, old): (&PathBuf, &Stamp)| stamp(path).is_none_or(|new| Some(new) == *old);
    Ok(last_load::file_stamps(db)?.iter().all(is_same))
}

/// Waits until the server has seen the last edit, so that a command run right after an edit acts on
/// that edit.
pub fn await_loaded(db: &Db, folder: &Folder) -> Result<()> {
    wait::until(LOAD_DEADLINE, || {
        are_loaded(db).unwrap_or(true) || !folder.is_claimed()
    });
    ensure!(
        are_loaded(db)?,
        "no server has loaded the last edit of the cluster file; start glowplug-server run"
    );
    Ok(())
}
