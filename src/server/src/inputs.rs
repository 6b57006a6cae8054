//! The files that the server last read, by which it and a command tell that they were edited.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};

use glowplug_base::sys::wait;

use super::store::{Db, Folder, vault};

const LOAD_DEADLINE: Duration = Duration::from_secs(60);

/// Differs once a file has been written or replaced.
pub type Stamp = Option<(u64, u64, i64, i64)>;
/// The cluster file and the files that it names, as they were when they were read.
pub type Inputs = BTreeMap<PathBuf, Stamp>;

pub fn stamp(path: &Path) -> Stamp {
    let found = path.metadata().ok()?;
    Some((found.ino(), found.len(), found.ctime(), found.ctime_nsec()))
}

pub fn record(db: &Db, inputs: &Inputs) -> Result<()> {
    let whole = |(path, stamp): (&PathBuf, &Stamp)| {
        Some((std::path::absolute(path).ok()?.to_str()?.to_owned(), *stamp))
    };
    let inputs: BTreeMap<_, _> = inputs.iter().filter_map(whole).collect();
    vault::set(db, vault::INPUTS, Some(&serde_json::to_string(&inputs)?))
}

/// Whether the server has loaded or refused the files as they are now.
pub fn are_loaded(db: &Db) -> Result<bool> {
    let inputs = vault::get(db, vault::INPUTS)?.unwrap_or_default();
    let inputs: Inputs = serde_json::from_str(&inputs).unwrap_or_default();
    // This user may not see a file that the server does.
    let is_same = |(path, old): (&PathBuf, &Stamp)| stamp(path).is_none_or(|new| Some(new) == *old);
    Ok(inputs.iter().all(is_same))
}

/// So that a command which follows an edit at once acts on that edit.
pub fn await_loaded(db: &Db, folder: &Folder) -> Result<()> {
    wait::until(LOAD_DEADLINE, || {
        are_loaded(db).unwrap_or(true) || !folder.is_claimed()
    });
    ensure!(
        are_loaded(db)?,
        "no server has taken up the last edit of the cluster file; start glowplug-server run"
    );
    Ok(())
}
