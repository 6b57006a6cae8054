//! All state as one file. The asset cache is left out, since it fills again.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rusqlite::backup::{Backup, StepResult};

use glowplug_base::failure::Failure::{self, Failed, Refused};
use glowplug_base::pki::leaf;
use glowplug_base::sys::files::{self, TemporaryFile};
use glowplug_base::text;

use super::events::{self, NO_MACHINE};
use super::migrations::{migrate, read_migrated, version_of};
use super::secrets::{self, CaName};
use super::{DATABASE, Db, Folder, cluster_facts, connect, explain, transact};

/// A consistent copy, which only its owner can read.
fn copy(db: &Db, path: &Path) -> Result<TemporaryFile> {
    let draft = TemporaryFile::new(path, 0o600)?;
    let target = draft
        .temporary_path()
        .to_str()
        .context("its path is not UTF-8")?;
    db.execute("VACUUM INTO ?", [target])
        .map_err(|error| explain(error.into()))?;
    Ok(draft)
}

/// A consistent copy that never reaches a disk.
pub fn copy_in_memory(db: &Db) -> Result<Db> {
    let mut copy = Db::open_in_memory()?;
    // All in one step, so that the server's writes do not make it start again.
    let outcome = Backup::new(db, &mut copy)?.step(-1)?;
    ensure!(
        outcome == StepResult::Done,
        "the state is locked; try again"
    );
    Ok(copy)
}

/// The digest of the key of the CA that nodes pin. Two states of one cluster have the same.
pub fn cluster_id(db: &Db) -> Result<Option<String>> {
    let pair = read_migrated(db, |db| secrets::ca(db, CaName::Server))?;
    Ok(pair.and_then(|pair| leaf::key_digest(&pair.key)))
}

/// Replaces an earlier backup of the same cluster, and no other file.
pub fn take(folder: &Folder, path: &Path) -> Result<(), Failure> {
    let check = || {
        // A backup is wanted most before a newer server migrates the state.
        let db = folder.open_from_version(1)?;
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
            files::folder_of(path).is_dir(),
            "{} is not a folder; make it first",
            files::folder_of(path).display()
        );
        check_replaceable(path, &db)?;
        Ok(db)
    };
    let db = check().map_err(Refused)?;
    // A full disk is when a backup is wanted most.
    let _ = events::command(&db, NO_MACHINE, &format!("backup {}", path.display()));
    copy(&db, path)
        .and_then(TemporaryFile::publish)
        .with_context(|| format!("writing {}", path.display()))
        .map_err(Failed)
}

fn check_replaceable(path: &Path, db: &Db) -> Result<()> {
    const WAY_OUT: &str = "move it away, or name another file";
    let Ok(file) = path.metadata() else {
        return Ok(());
    };
    // As mktemp leaves it.
    if file.is_file() && file.len() == 0 {
        return Ok(());
    }
    let earlier = || {
        ensure!(file.is_file() && !is_working_database(path)?);
        cluster_id(&checked(path)?)
    };
    let earlier = earlier().ok();
    let earlier = earlier
        .with_context(|| format!("{} exists, and is no backup; {WAY_OUT}", path.display()))?;
    ensure!(
        earlier == cluster_id(db)?,
        "{} is a backup with other CAs than this state has, and may be their only copy; \
         if this state is new by mistake, restore that backup; otherwise {WAY_OUT}",
        path.display()
    );
    Ok(())
}

/// A server's own database is in WAL mode, which SQLite's header shows. A backup never is.
fn is_working_database(path: &Path) -> Result<bool> {
    const WRITE_VERSION_OFFSET: u64 = 18;
    let mut version = [0];
    fs::File::open(path)?.read_exact_at(&mut version, WRITE_VERSION_OFFSET)?;
    Ok(version == [2])
}

/// Puts the backup in place of the state, once `adjust` has changed a copy of it. Returns what
/// `adjust` does, and where the state that was replaced now is.
pub fn put_in_place<T>(
    folder: &Folder,
    path: &Path,
    adjust: impl FnOnce(&Db) -> Result<T>,
) -> Result<(T, Option<PathBuf>), Failure> {
    let backup = checked(path).with_context(|| format!("the backup {}", path.display()));
    let backup = backup.map_err(Refused)?;
    let _claim = folder.claim().map_err(Refused)?;
    let prepare = || {
        let draft = copy(&backup, &folder.database())?;
        let mut db = connect(draft.temporary_path())?;
        migrate(&mut db, version_of(&backup)?)?;
        let outcome = transact(&mut db, adjust)?;
        folder.hand_over(draft.temporary_path())?;
        anyhow::Ok((draft, outcome))
    };
    let (draft, outcome) = prepare().map_err(Refused)?;
    let earlier = set_aside(folder).map_err(Failed)?;
    draft.publish().map_err(Failed)?;
    Ok((outcome, earlier))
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
    read_migrated(&db, cluster_facts::name)?;
    Ok(db)
}

/// Keeps the present database, even a damaged one, with its journal. The database itself stays
/// until it is replaced, so that a server that starts after a crash here makes no new CA.
fn set_aside(folder: &Folder) -> Result<Option<PathBuf>> {
    let present = folder.database();
    // Closing it moves the journal's changes into it.
    drop(folder.peek(|_| Ok(())));
    let name = format!("replaced-{}-{:08x}.db", text::unix_now(), fastrand::u32(..));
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
