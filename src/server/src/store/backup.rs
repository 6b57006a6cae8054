//! Backs up the whole state as one file. The asset cache is left out, because it fills again.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use glowplug_base::failure::Failure::{self, Failed, Refused};
use glowplug_base::pki::leaf;
use glowplug_base::sys::files::{self, TemporaryFile};
use glowplug_base::text;

use super::events::{self, NO_MACHINE};
use super::folder::DATABASE;
use super::migrations::{migrate, read_migrated, version_of};
use super::secrets::{self, CaName};
use super::{Db, Folder, cluster_facts, connect, explain, transact};

/// Writes a consistent copy of the database, which only its owner can read.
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

/// Returns the digest of the key of the CA that nodes pin. It is equal for all states of one
/// cluster.
pub fn cluster_id(db: &Db) -> Result<Option<String>> {
    let pair = read_migrated(db, |db| secrets::ca(db, CaName::Server))?;
    Ok(pair.and_then(|pair| leaf::key_digest(&pair.key)))
}

/// Writes a backup. It replaces an earlier backup of the same cluster, but never any other file.
pub fn take(folder: &Folder, path: &Path) -> Result<(), Failure> {
    let check = || {
        // An older schema is accepted, because a backup matters most before an upgrade migrates the
        // state.
        let db = folder.open_from_version(1)?;
        ensure!(
            path != Path::new("-"),
            "a backup cannot go to standard output; name a file"
        );
        ensure!(
            files::folder_of(path).canonicalize().ok() != folder.0.canonicalize().ok()
                || !files::name_of(path).starts_with(DATABASE),
            "{} is the state itself; name a file outside the state folder",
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
    // A failure to record the event is ignored, so that a backup works when the state's disk is
    // full.
    let _ = events::command(&db, NO_MACHINE, &format!("backup {}", path.display()));
    copy(&db, path)
        .and_then(TemporaryFile::publish)
        .with_context(|| format!("writing {}", path.display()))
        .map_err(Failed)
}

fn check_replaceable(path: &Path, db: &Db) -> Result<()> {
    const ADVICE: &str = "move it away, or name another file";
    let Ok(file) = path.metadata() else {
        return Ok(());
    };
    // An empty file, such as mktemp creates, may be replaced.
    if file.is_file() && file.len() == 0 {
        return Ok(());
    }
    let earlier = || {
        ensure!(file.is_file() && !is_working_database(path)?);
        cluster_id(&open_backup(path)?)
    };
    let earlier = earlier().ok();
    let earlier = earlier
        .with_context(|| format!("{} exists, and is not a backup; {ADVICE}", path.display()))?;
    ensure!(
        earlier == cluster_id(db)?,
        "{} is a backup with different CAs from this state, and may be their only copy; \
         if this state is new by mistake, restore that backup; otherwise {ADVICE}",
        path.display()
    );
    Ok(())
}

/// Whether this is a server's live database. That is in WAL mode, which SQLite's header shows, and
/// a backup never is.
fn is_working_database(path: &Path) -> Result<bool> {
    const WRITE_VERSION_OFFSET: u64 = 18;
    let mut version = [0];
    fs::File::open(path)?.read_exact_at(&mut version, WRITE_VERSION_OFFSET)?;
    Ok(version == [2])
}

/// Replaces the state with a copy of the backup, after `adjust` has changed that copy. Returns the
/// result of `adjust`, and the path at which the replaced state is kept.
pub fn put_in_place<T>(
    folder: &Folder,
    path: &Path,
    adjust: impl FnOnce(&Db) -> Result<T>,
) -> Result<(T, Option<PathBuf>), Failure> {
    let backup = open_backup(path).with_context(|| format!("the backup {}", path.display()));
    let backup = backup.map_err(Refused)?;
    let _claim = folder.claim().map_err(Refused)?;
    let prepare = || {
        let draft = copy(&backup, &folder.database())?;
        let mut db = connect(draft.temporary_path())?;
        migrate(&mut db, version_of(&backup)?)?;
        let outcome = transact(&mut db, adjust)?;
        folder.chown_to_owner(draft.temporary_path())?;
        anyhow::Ok((draft, outcome))
    };
    let (draft, outcome) = prepare().map_err(Refused)?;
    let earlier = set_aside(folder).map_err(Failed)?;
    draft.publish().map_err(Failed)?;
    Ok((outcome, earlier))
}

fn open_backup(path: &Path) -> Result<Db> {
    ensure!(path.metadata()?.is_file(), "it is not a file");
    fs::File::open(path)?;
    let db = connect(path)
        .ok()
        .context("it is damaged, or not a backup")?;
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

/// Keeps the current database under another name, with its journal, even if it is damaged. The
/// original name stays until it is replaced, so that a server that starts after a crash here does
/// not create new CAs.
fn set_aside(folder: &Folder) -> Result<Option<PathBuf>> {
    let present = folder.database();
    // Opening and closing the database moves the journal's changes into it.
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
