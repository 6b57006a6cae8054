//! Writes a backup: the server's state, the cluster file with all that it names, and a snapshot of
//! etcd, as one `archive`. The asset cache is left out, because it fills again.

pub mod archive;
pub mod encryption;
mod inputs;
pub mod schedule;
pub mod snapshot;
pub mod unpacking;

use std::fs::File;
use std::io::{IsTerminal, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use tracing::warn;

use glowplug_base::failure::Failure::{self, Failed, Refused};
use glowplug_base::sys::files::{self, TemporaryFile};
use glowplug_base::text;

use crate::store::events::{self, NO_MACHINE};
use crate::store::{Db, Folder, backup, cluster_facts};
use archive::Manifest;
use encryption::Recipient;

/// The name that stands for standard input or output.
pub const STANDARD_STREAM: &str = "-";

/// Writes a backup with a new snapshot, or with the last one if no controller can send another. It
/// replaces an earlier backup of the same cluster, but never any other file.
pub fn take(folder: &Folder, path: &Path, recipients: &[Recipient]) -> Result<Manifest, Failure> {
    // An older schema is accepted, because a backup matters most before an upgrade migrates the state.
    let db = folder.open_from_version(1).map_err(Refused)?;
    check_target(folder, path, &db, !recipients.is_empty()).map_err(Refused)?;
    if let Err(error) = snapshot::refresh(folder) {
        warn!("the backup gets no new snapshot of etcd: {error:#}");
    }
    // A failure to record the event is ignored, so that a backup works when the state's disk is full.
    let _ = events::command(&db, NO_MACHINE, &format!("backup {}", path.display()));
    match path == Path::new(STANDARD_STREAM) {
        true => write(
            &db,
            snapshot::open(folder),
            std::io::stdout().lock(),
            recipients,
        ),
        false => write_file(&db, snapshot::open(folder), path, recipients),
    }
    .map_err(Failed)
}

fn write_file(
    db: &Db,
    snapshot: Option<File>,
    path: &Path,
    recipients: &[Recipient],
) -> Result<Manifest> {
    files::remove_abandoned_temporary_files(files::folder_of(path));
    let draft = TemporaryFile::new(path, 0o600)?;
    let output = File::options().write(true).open(draft.temporary_path())?;
    let manifest = write(db, snapshot, output, recipients)
        .with_context(|| format!("writing {}", path.display()))?;
    draft.publish().map(|()| manifest)
}

fn write(
    db: &Db,
    snapshot: Option<File>,
    output: impl Write,
    recipients: &[Recipient],
) -> Result<Manifest> {
    let copy = backup::compact_copy(db)?;
    let (inputs, cluster_file, cluster) = backup::read_migrated(&copy, |db| {
        let (inputs, cluster_file) = inputs::list(db)?;
        Ok((inputs, cluster_file, cluster_facts::get(db)?.name))
    })?;
    let manifest = Manifest {
        format: archive::FORMAT,
        cluster,
        cluster_id: backup::cluster_id(&copy)?,
        taken_at: text::unix_now(),
        cluster_file,
        file_count: inputs.iter().filter(|input| !input.is_folder()).count(),
        snapshot: snapshot.as_ref().map(snapshot::describe).transpose()?,
    };
    let label = manifest.cluster_id.as_deref().unwrap_or_default();
    encryption::write_to(output, recipients, label, |output| {
        archive::write(
            output,
            &manifest,
            &backup::to_bytes(copy)?,
            &inputs,
            snapshot,
        )
    })?;
    Ok(manifest)
}

fn check_target(folder: &Folder, path: &Path, db: &Db, encrypts: bool) -> Result<()> {
    const ADVICE: &str = "move it away, or name another file";
    if path == Path::new(STANDARD_STREAM) {
        ensure!(
            !std::io::stdout().is_terminal(),
            "standard output is a terminal; send it to a file or a program"
        );
        return Ok(());
    }
    ensure!(
        !folder.owns(path),
        "{} is the state itself; name a file outside the state folder",
        path.display()
    );
    ensure!(
        files::folder_of(path).is_dir(),
        "{} is not a folder; make it first",
        files::folder_of(path).display()
    );
    // An empty file, such as mktemp creates, may be replaced.
    let Some(file) = path
        .metadata()
        .ok()
        .filter(|file| !file.is_file() || file.len() > 0)
    else {
        return Ok(());
    };
    let earlier = file
        .is_file()
        .then(|| archive::cluster_id_of(path).ok())
        .flatten();
    let earlier = earlier
        .with_context(|| format!("{} exists, and is not a backup; {ADVICE}", path.display()))?;
    ensure!(
        earlier == backup::cluster_id(db)?,
        "{} is a backup with different CAs from this state, and may be their only copy; \
         if this state is new by mistake, restore that backup; otherwise {ADVICE}",
        path.display()
    );
    ensure!(
        encrypts || !archive::is_encrypted(path)?,
        "{} is encrypted, and this backup would put the keys there in the clear; pass --encrypt-to, or name another file",
        path.display()
    );
    Ok(())
}
