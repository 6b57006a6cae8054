//! All state as one file. The asset cache is left out, since it fills again.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tempfile::NamedTempFile;

use super::events::{self, NO_MACHINE};
use super::{DATABASE, Db, Folder, connect, machines, migrate, steps, transact, vault, version_of};
use crate::failure::Failure::{self, Failed, Refused};
use crate::sys::files;
use crate::text;

/// A consistent copy, which only its owner can read.
fn copy(db: &Db, folder: &Path) -> Result<NamedTempFile> {
    let draft = tempfile::Builder::new()
        .prefix(".glowplug-backup-")
        .tempfile_in(folder);
    let draft = draft.with_context(|| format!("making a file in {}", folder.display()))?;
    db.execute(
        "VACUUM INTO ?",
        [draft.path().to_str().context("its path is not UTF-8")?],
    )?;
    draft.as_file().sync_all()?;
    Ok(draft)
}

fn publish(draft: NamedTempFile, path: &Path) -> Result<()> {
    draft.persist(path)?;
    Ok(files::sync_folder_of(path)?)
}

/// Replaces an earlier backup, and no other file.
pub fn take(folder: &Folder, path: &Path) -> Result<(), Failure> {
    let check = || {
        let db = folder.open()?;
        ensure!(
            path != Path::new("-"),
            "a backup cannot go to standard output; name a file"
        );
        ensure!(
            files::folder_of(path).canonicalize().ok() != folder.0.canonicalize().ok()
                || !files::name_of(path).starts_with(DATABASE),
            "{} is the state itself; name a file outside its folder",
            path.display()
        );
        ensure!(
            !path.exists()
                || (path.is_file() && connect(path).and_then(|old| version_of(&old)).is_ok()),
            "{} exists, and is no backup; move it away, or name another file",
            path.display()
        );
        Ok(db)
    };
    let db = check().map_err(Refused)?;
    // A full disk is when a backup is wanted most.
    let _ = events::command(&db, NO_MACHINE, &format!("backup {}", path.display()));
    copy(&db, files::folder_of(path))
        .and_then(|draft| publish(draft, path))
        .with_context(|| format!("writing {}", path.display()))
        .map_err(Failed)
}

pub struct Restored {
    pub cancelled_reinstalls: usize,
    /// Where the state that was replaced now is.
    pub earlier: Option<PathBuf>,
}

pub fn restore(folder: &Folder, path: &Path) -> Result<Restored, Failure> {
    let backup = checked(path).with_context(|| format!("the backup {}", path.display()));
    let backup = backup.map_err(Refused)?;
    let _claim = folder.claim().map_err(Refused)?;
    let prepare = || {
        let draft = copy(&backup, &folder.0)?;
        let mut db = connect(draft.path())?;
        migrate(&mut db, version_of(&backup)?)?;
        let cancelled = transact(&mut db, |db| {
            // The machines have moved on since.
            steps::drop_open(db, true)?;
            events::command(db, NO_MACHINE, &format!("restore {}", path.display()))?;
            machines::cancel_reinstalls(db)
        })?;
        folder.hand_over(draft.path())?;
        anyhow::Ok((draft, cancelled))
    };
    let (draft, cancelled_reinstalls) = prepare().map_err(Refused)?;
    let earlier = set_aside(folder).map_err(Failed)?;
    publish(draft, &folder.database()).map_err(Failed)?;
    Ok(Restored {
        cancelled_reinstalls,
        earlier,
    })
}

fn checked(path: &Path) -> Result<Db> {
    ensure!(path.metadata()?.is_file(), "it is not a file");
    fs::File::open(path)?;
    let db = connect(path).ok().context("it is damaged, or no backup")?;
    ensure!(version_of(&db)? > 0, "it is empty");
    let verdict: String = db.pragma_query_value(None, "integrity_check", |row| row.get(0))?;
    ensure!(
        verdict == "ok",
        "it is damaged: {}",
        text::excerpt(&verdict)
    );
    vault::require(&db, vault::CLUSTER_NAME)?;
    Ok(db)
}

/// Keeps the present database, even a damaged one, with its journal. The database itself stays
/// until it is replaced, so that a server that starts after a crash here makes no new CA.
fn set_aside(folder: &Folder) -> Result<Option<PathBuf>> {
    let present = folder.database();
    // Closing it moves the journal's changes into it.
    drop(folder.open());
    let name = format!("replaced-{}-{}.db", text::unix_now(), std::process::id());
    let kept = present.exists().then(|| folder.0.join(&name));
    if let Some(kept) = &kept {
        fs::hard_link(&present, kept).context("keeping the present state")?;
    }
    for ending in ["-wal", "-shm"] {
        let part = folder.0.join(format!("{DATABASE}{ending}"));
        if part.exists() {
            fs::rename(part, folder.0.join(format!("{name}{ending}")))?;
        }
    }
    Ok(kept)
}
