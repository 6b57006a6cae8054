//! The backups that the server writes by itself: those that the cluster file schedules, and those of a
//! rotation's keys.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tracing::{info, warn};

use glowplug_base::sys::files;
use glowplug_base::text;
use glowplug_cluster::rotation::Phase;
use glowplug_provision::cluster_file::backups::Backups;

use super::{encryption, snapshot, write_file};
use crate::shared::Server;
use crate::store::{self, Db, Folder, backup, backup_schedule, cluster_facts};

const INTERVAL: Duration = Duration::from_millis(500);
const RETRY_INTERVAL: Duration = Duration::from_secs(300);
const EXTENSION: &str = ".tar.zst.age";

/// Returns the path of this cluster's backup with this tag. The name has part of the cluster's id, so
/// that a state that is new by mistake never deletes the real cluster's backups.
fn path_for(db: &Db, settings: &Backups, tag: &str) -> Result<PathBuf> {
    let (name, id) = (
        cluster_facts::name(db)?,
        backup::cluster_id(db)?.unwrap_or_default(),
    );
    Ok(settings
        .to
        .join(format!("{name:.100}-{id:.8}-{tag}{EXTENSION}")))
}

/// Makes the folder, but not its parents, which may be a disk that is not mounted.
fn make_folder(folder: &Path) -> Result<()> {
    match fs::DirBuilder::new().mode(0o700).create(folder) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => {
            Err(error).with_context(|| format!("making {}", folder.display()))
        }
        _ => Ok(()),
    }
}

fn write(db: &Db, folder: &Folder, settings: &Backups, path: &Path) -> Result<()> {
    let recipients = encryption::recipients(&settings.encrypt_to)?;
    make_folder(&settings.to)?;
    write_file(db, snapshot::open(folder), path, &recipients).map(drop)
}

/// Returns where a rotation backs its keys up, and whether that is the folder of `backups`.
pub fn rotation_backup(db: &Db, folder: &Folder) -> Result<(PathBuf, bool)> {
    Ok(match backup_schedule::get(db)? {
        Some(schedule) => (path_for(db, &schedule.settings, "rotation")?, true),
        None => (folder.0.join("rotation-backup.tar.zst"), false),
    })
}

/// Backs up the state with a rotation's new keys. Each phase replaces the same file, so that a rotation
/// does not push the scheduled backups out.
pub(crate) fn back_up_keys(folder: &Folder, phase: Phase) -> Result<()> {
    let db = folder.open()?;
    let (path, _) = rotation_backup(&db, folder)?;
    match backup_schedule::get(&db)? {
        Some(schedule) => {
            // The keys of the last phase cannot read a snapshot from before the Secrets were rewritten.
            if phase == Phase::Drop
                && let Err(error) = snapshot::refresh(folder)
            {
                warn!("the rotation's backup gets no new snapshot of etcd: {error:#}");
            }
            write(&db, folder, &schedule.settings, &path)
        }
        // This file shares the database's disk, and so does not repeat the snapshot.
        None => write_file(&db, None, &path, &[]).map(drop),
    }
    .context("the new keys are not used until they are backed up")
}

/// Writes one scheduled backup, and deletes the oldest.
fn write_and_prune(db: &Db, folder: &Folder, settings: &Backups) -> Result<()> {
    let path_at = |time| path_for(db, settings, &text::date(time).replace([':', '-'], ""));
    let path = path_at(text::unix_now())?;
    write(db, folder, settings, &path)?;
    info!("wrote the backup {}", path.display());
    let (name, time_start) = (files::name_of(&path), |name: &str| {
        name.rfind('-').map_or(0, |dash| dash + 1)
    });
    let prefix = &name[..time_start(&name)];
    let shape = |name: &str| {
        Some(
            name.strip_prefix(prefix)?
                .replace(|letter: char| letter.is_ascii_digit(), "0"),
        )
    };
    let mut older = files::entries(&settings.to);
    // The new backup is kept even if the clock was set back.
    older.retain(|entry| *entry != path && shape(&files::name_of(entry)) == shape(&name));
    for old in older.iter().rev().skip(usize::from(settings.keep) - 1) {
        fs::remove_file(old).with_context(|| format!("removing {}", old.display()))?;
    }
    Ok(())
}

/// Returns whether a file was written. One that lacks a new snapshot still counts as a failure.
fn attempt(folder: &Folder, settings: &Backups) -> Result<bool> {
    let mut db = folder.open()?;
    let refreshed = snapshot::refresh(folder).context("the last one has no new snapshot of etcd");
    let written = write_and_prune(&db, folder, settings);
    let (is_written, now) = (written.is_ok(), text::unix_now());
    let failure = written
        .and(refreshed)
        .err()
        .map(|error| text::shorten(&format!("{error:#}"), 600));
    failure
        .iter()
        .for_each(|failure| warn!("backups are failing: {failure}"));
    let record = |schedule: &mut backup_schedule::Schedule| {
        if schedule.settings == *settings {
            schedule.written_at = is_written.then_some(now).or(schedule.written_at);
            schedule.succeeded_at = failure.is_none().then_some(now).or(schedule.succeeded_at);
            schedule.failure = failure;
        }
    };
    store::transact(&mut db, |db| backup_schedule::change(db, record)).map(|()| is_written)
}

/// This function never returns.
pub(crate) fn run(server: &Server) {
    let mut last_failure: Option<(Backups, Instant)> = None;
    loop {
        std::thread::sleep(INTERVAL);
        let Ok(Some(schedule)) = server.store.read(backup_schedule::get) else {
            continue;
        };
        let is_too_soon = last_failure.as_ref().is_some_and(|(settings, at)| {
            *settings == schedule.settings && at.elapsed() < RETRY_INTERVAL.min(settings.every)
        });
        if schedule.is_due(text::unix_now()) && !is_too_soon {
            let is_written = attempt(&server.store.folder, &schedule.settings).unwrap_or(false);
            last_failure = (!is_written).then(|| (schedule.settings, Instant::now()));
        }
    }
}
