//! The format of a backup: a tar archive, compressed with zstd, and perhaps encrypted. Both writing and
//! reading stream it, and only the database is held in memory.
//!
//! | Entry, in this order | Holds |
//! |---|---|
//! | `manifest.json` | A `Manifest` |
//! | `state.db` | The database |
//! | `files/PATH` | The cluster file and all that it names, under their absolute paths |
//! | `etcd.db` | The snapshot, if there is one |
//!
//! A bare database is a backup too. It is what release 0.1 wrote, and what `restore` sets aside.

use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use tar::{EntryType, Header};

use glowplug_agent::etcd::snapshot::check_stream;
use glowplug_base::sys::files;

use super::inputs::{Contents, Input};
use super::{STANDARD_STREAM, encryption};
use crate::store::{Db, backup};

pub const FORMAT: u32 = 1;
pub const FILES: &str = "files";
pub const SNAPSHOT: &str = "etcd.db";
const MANIFEST: &str = "manifest.json";
const DATABASE: &str = "state.db";
const SQLITE_MAGIC: &[u8] = b"SQLite format 3\0";
const ZSTD_MAGIC: &[u8] = &[0x28, 0xb5, 0x2f, 0xfd];
/// This much of a file holds its magic number, and the label of an encrypted one.
const HEAD_BYTES: u64 = 512;
const MAX_MANIFEST_BYTES: u64 = 1 << 20;
const MAX_DATABASE_BYTES: u64 = 1 << 30;

#[derive(Deserialize, Serialize)]
pub struct Manifest {
    pub format: u32,
    pub cluster: Option<String>,
    pub cluster_id: Option<String>,
    pub taken_at: i64,
    pub cluster_file: Option<PathBuf>,
    pub file_count: usize,
    pub snapshot: Option<SnapshotInfo>,
}

#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct SnapshotInfo {
    pub taken_at: i64,
    pub bytes: u64,
}

fn header(kind: EntryType, mode: u32, size: u64, time: i64) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(size);
    header.set_mtime(time.try_into().unwrap_or_default());
    header
}

pub fn write(
    output: impl Write,
    manifest: &Manifest,
    database: &[u8],
    inputs: &[Input],
    snapshot: Option<File>,
) -> Result<()> {
    let mut compressed = zstd::Encoder::new(output, 1)?;
    compressed.include_checksum(true)?;
    let (mut tar, time) = (tar::Builder::new(compressed), manifest.taken_at);
    let file = |mode, bytes: &[u8]| header(EntryType::Regular, mode, bytes.len() as u64, time);
    for (name, bytes) in [
        (MANIFEST, &serde_json::to_vec(manifest)?[..]),
        (DATABASE, database),
    ] {
        tar.append_data(&mut file(0o600, bytes), name, bytes)?;
    }
    for input in inputs {
        let name = Path::new(FILES).join(input.path.strip_prefix("/")?);
        match &input.contents {
            Contents::File { bytes, mode } => {
                tar.append_data(&mut file(*mode, bytes), name, &bytes[..])
            }
            Contents::Folder => tar.append_data(
                &mut header(EntryType::Directory, 0o755, 0, time),
                name,
                io::empty(),
            ),
            Contents::Link(target) => tar.append_link(
                &mut header(EntryType::Symlink, 0o777, 0, time),
                name,
                target,
            ),
        }?;
    }
    if let Some((file, info)) = snapshot.zip(manifest.snapshot) {
        let mut header = header(EntryType::Regular, 0o600, info.bytes, info.taken_at);
        tar.append_data(
            &mut header,
            SNAPSHOT,
            BufReader::with_capacity(1 << 20, file),
        )?;
    }
    Ok(tar.into_inner()?.finish().map(drop)?)
}

/// Returns the start of the input, and the whole of it.
fn peek<'a>(mut input: impl Read + 'a) -> io::Result<(Vec<u8>, Box<dyn Read + 'a>)> {
    let mut head = Vec::new();
    (&mut input).take(HEAD_BYTES).read_to_end(&mut head)?;
    Ok((head.clone(), Box::new(io::Cursor::new(head).chain(input))))
}

fn read_entry<R: Read>(
    entries: &mut tar::Entries<'_, R>,
    name: &str,
    limit: u64,
) -> Result<Vec<u8>> {
    let entry = entries.next().transpose().context("it is damaged")?;
    let entry = entry.filter(|entry| *entry.path_bytes() == *name.as_bytes());
    files::read_limited(
        entry.context("it is not a backup, or its entries were put in another order")?,
        limit,
    )
    .context("it is damaged")
}

fn read_manifest<R: Read>(entries: &mut tar::Entries<'_, R>) -> Result<Manifest> {
    let manifest: serde_json::Value =
        serde_json::from_slice(&read_entry(entries, MANIFEST, MAX_MANIFEST_BYTES)?)
            .context("it is damaged")?;
    ensure!(
        manifest["format"] == FORMAT,
        "a newer glowplug-server wrote it; use that program"
    );
    serde_json::from_value(manifest).context("it is damaged")
}

pub fn is_encrypted(path: &Path) -> Result<bool> {
    Ok(peek(File::open(path)?)?.0.starts_with(encryption::MAGIC))
}

/// Returns the id of the cluster whose backup this file is. Fails if it is no backup.
pub fn cluster_id_of(path: &Path) -> Result<Option<String>> {
    let (head, input) = peek(File::open(path)?)?;
    if head.starts_with(encryption::MAGIC) {
        encryption::label_in(&head)
    } else if head.starts_with(SQLITE_MAGIC) {
        ensure!(!backup::is_working_database(&head));
        backup::cluster_id(&backup::open_file(path)?)
    } else {
        Ok(
            read_manifest(&mut tar::Archive::new(zstd::Decoder::new(input)?).entries()?)?
                .cluster_id,
        )
    }
}

/// A backup that has been read and checked to its end.
pub struct Backup {
    /// None for a bare database.
    pub manifest: Option<Manifest>,
    pub db: Db,
}

/// Reads a backup. Once its database has passed its check, `destination` may name a folder, into
/// which `FILES` and `SNAPSHOT` are then unpacked.
pub fn read(
    path: &Path,
    identity: Option<&Path>,
    destination: impl FnOnce() -> Result<Option<PathBuf>>,
) -> Result<Backup> {
    let identities = identity
        .map(encryption::identities)
        .transpose()
        .context("--identity")?;
    let (mut head, mut input) = match path == Path::new(STANDARD_STREAM) {
        true => peek(io::stdin().lock())?,
        false => {
            ensure!(!path.metadata()?.is_dir(), "it is not a file");
            peek(File::open(path)?)?
        }
    };
    if head.starts_with(encryption::MAGIC) {
        let encrypted = BufReader::with_capacity(1 << 20, input);
        let decrypted = encryption::decrypt(encrypted, &identities.unwrap_or_default())?;
        (head, input) = peek(decrypted).context("it is damaged")?;
    } else if head.starts_with(SQLITE_MAGIC) && path.is_file() {
        // SQLite opens this itself, so that it also reads a journal beside it.
        let db = backup::open_file(path)?;
        return destination().map(|_| Backup { manifest: None, db });
    }
    if head.starts_with(SQLITE_MAGIC) {
        let db = backup::from_bytes(
            files::read_limited(input, MAX_DATABASE_BYTES).context("it is damaged")?,
        )?;
        return destination().map(|_| Backup { manifest: None, db });
    }
    match head.starts_with(ZSTD_MAGIC) {
        true => read_archive(input, destination),
        false if head.is_empty() => bail!("it is empty"),
        false => bail!(
            "it is damaged, or not a backup; for a file from age -a, pipe age -d to restore -"
        ),
    }
}

fn read_archive(
    input: impl Read,
    destination: impl FnOnce() -> Result<Option<PathBuf>>,
) -> Result<Backup> {
    let mut tar = tar::Archive::new(zstd::Decoder::new(input)?);
    let mut entries = tar.entries()?;
    let manifest = read_manifest(&mut entries)?;
    let db = backup::from_bytes(read_entry(&mut entries, DATABASE, MAX_DATABASE_BYTES)?)?;
    let (folder, mut has_snapshot) = (destination()?, false);
    for entry in entries {
        let mut entry = entry.context("it is damaged")?;
        let (is_snapshot, size) = (*entry.path_bytes() == *SNAPSHOT.as_bytes(), entry.size());
        ensure!(
            (is_snapshot && entry.header().entry_type().is_file())
                || entry.path()?.starts_with(FILES),
            "it has an entry that belongs in no backup"
        );
        has_snapshot |= is_snapshot;
        let mut unpack = || match &folder {
            Some(folder) => {
                ensure!(
                    entry.unpack_in(folder)?,
                    "an entry's path leads out of the archive"
                );
                match is_snapshot {
                    true => check_stream(File::open(folder.join(SNAPSHOT))?, size),
                    false => Ok(()),
                }
            }
            None if is_snapshot => check_stream(&mut entry, size),
            None => Ok(()),
        };
        unpack().context(if is_snapshot {
            "its snapshot of etcd"
        } else {
            "its files"
        })?;
    }
    // Only the end of the stream has zstd's checksum, and age's proof that nothing was cut off.
    io::copy(&mut tar.into_inner(), &mut io::sink()).context("it is damaged")?;
    ensure!(has_snapshot == manifest.snapshot.is_some(), "it is damaged");
    Ok(Backup {
        manifest: Some(manifest),
        db,
    })
}
