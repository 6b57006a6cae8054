//! Bounded reads, and writes that are whole or absent after a crash.

use std::collections::BTreeSet;
use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use crate::text;

const DRAFT_PREFIX: &str = ".glowplug-draft-";

/// Reads to the end, but no more than `limit` bytes.
pub fn read_limited(input: impl Read, limit: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if input.take(limit + 1).read_to_end(&mut bytes)? as u64 > limit {
        return Err(io::Error::new(
            ErrorKind::FileTooLarge,
            format!("it is over the limit of {}", text::size(limit)),
        ));
    }
    Ok(bytes)
}

pub fn read(path: &Path, limit: u64) -> Result<Vec<u8>> {
    File::open(path)
        .and_then(|file| read_limited(file, limit))
        .with_context(|| format!("reading {}", path.display()))
}

pub fn read_if_present(path: &Path, limit: u64) -> Result<Option<Vec<u8>>> {
    match File::open(path).and_then(|file| read_limited(file, limit)) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other
            .map(Some)
            .with_context(|| format!("reading {}", path.display())),
    }
}

/// Reads the first of `paths` that has anything in it, waiting for somebody to deliver one.
pub fn await_first(paths: &[PathBuf], limit: u64, patience: Duration) -> Result<Vec<u8>> {
    let (mut found, mut has_said) = (Ok(None), false);
    let name = paths
        .first()
        .map(|path| path.display().to_string())
        .unwrap_or_default();
    super::wait::until(patience, || {
        found = paths
            .iter()
            .filter_map(|path| read_if_present(path, limit).transpose())
            .find(|read| !read.as_ref().is_ok_and(Vec::is_empty))
            .transpose();
        let is_missing = matches!(found, Ok(None));
        if is_missing && !patience.is_zero() && !std::mem::replace(&mut has_said, true) {
            tracing::warn!(
                "{name} is missing or empty; waiting {} s for it",
                patience.as_secs()
            );
        }
        !is_missing
    });
    found?.with_context(|| format!("{name} is missing or empty; copy it to this machine"))
}

/// A folder's entries in order of name; none if it cannot be read.
pub fn entries(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
        .collect();
    paths.sort();
    paths
}

pub fn name_of(path: &Path) -> String {
    path.file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned()
}

pub fn folder_of(path: &Path) -> &Path {
    path.parent()
        .filter(|parent| !parent.as_os_str().is_empty())
        .unwrap_or(Path::new("."))
}

/// Makes a folder and its parents with mode 0755, whatever the umask.
pub fn make_folders(folder: &Path) -> Result<()> {
    if folder.is_dir() {
        return Ok(());
    }
    make_folders(folder_of(folder))?;
    match fs::create_dir(folder) {
        Err(_) if folder.is_dir() => Ok(()),
        made => made
            .and_then(|()| fs::set_permissions(folder, Permissions::from_mode(0o755)))
            .and_then(|()| sync_folder_of(folder))
            .with_context(|| format!("making the folder {}", folder.display())),
    }
}

pub fn sync_folder_of(path: &Path) -> io::Result<()> {
    File::open(folder_of(path))?.sync_all()
}

/// A file that gets its name only when it is whole. Until then its name starts with a dot, which
/// the kubelet's manifest watcher skips. It is locked while its writer lives, and the next run
/// to write in its folder removes it otherwise.
pub struct TemporaryFile {
    file: tempfile::NamedTempFile,
    path: PathBuf,
}

impl TemporaryFile {
    pub fn new(path: &Path, mode: u32) -> Result<Self> {
        make_folders(folder_of(path))?;
        sweep_once(folder_of(path));
        let file = locked_draft(folder_of(path))
            .with_context(|| format!("making a file beside {}", path.display()))?;
        file.as_file()
            .set_permissions(Permissions::from_mode(mode))
            .context("setting a file's mode")?;
        Ok(Self {
            file,
            path: path.to_owned(),
        })
    }

    /// A draft that is whole and on the disk. The owner is both a user and a group.
    pub fn flushed(path: &Path, contents: &[u8], mode: u32, owner: Option<u32>) -> Result<Self> {
        Self::filled(path, contents, mode, owner)
    }

    /// The same, from an input of any size.
    pub fn filled(path: &Path, input: impl Read, mode: u32, owner: Option<u32>) -> Result<Self> {
        let mut draft = Self::new(path, mode)?;
        if owner.is_some() {
            std::os::unix::fs::fchown(draft.file.as_file(), owner, owner)
                .with_context(|| format!("setting the owner of {}", path.display()))?;
        }
        draft.append(input)?;
        draft.flush().map(|()| draft)
    }

    /// For a library that writes the file itself.
    pub fn temporary_path(&self) -> &Path {
        self.file.path()
    }

    /// Returns how many bytes there were.
    pub fn append(&mut self, mut input: impl Read) -> Result<u64> {
        io::copy(&mut input, self.file.as_file_mut())
            .with_context(|| format!("writing {}", self.path.display()))
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.file
            .as_file_mut()
            .write_all(bytes)
            .with_context(|| format!("writing {}", self.path.display()))
    }

    fn flush(&self) -> Result<()> {
        self.file
            .as_file()
            .sync_all()
            .with_context(|| format!("writing {}", self.path.display()))
    }

    /// For many files at once. The caller flushes the folder, or the filesystem.
    pub fn publish_unsynced(self) -> Result<()> {
        self.file
            .persist(&self.path)
            .map(drop)
            .with_context(|| format!("writing {}", self.path.display()))
    }

    pub fn publish(self) -> Result<()> {
        self.flush()?;
        publish_all(vec![self])
    }
}

fn locked_draft(folder: &Path) -> io::Result<tempfile::NamedTempFile> {
    loop {
        let draft = tempfile::Builder::new()
            .prefix(DRAFT_PREFIX)
            .tempfile_in(folder)?;
        // Another run's sweep may come between the making and the locking.
        let is_taken = matches!(draft.as_file().try_lock(), Err(TryLockError::WouldBlock));
        if !is_taken && draft.as_file().metadata()?.nlink() > 0 {
            return Ok(draft);
        }
    }
}

/// Once for each folder, so that writing many files does not list it for each.
fn sweep_once(folder: &Path) {
    static SWEPT: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());
    let mut swept = SWEPT.lock().unwrap_or_else(PoisonError::into_inner);
    if swept.insert(folder.to_owned()) {
        remove_drafts(folder);
    }
}

/// Removes the drafts that a killed run left in a folder.
pub fn remove_drafts(folder: &Path) {
    for path in entries(folder)
        .iter()
        .filter(|path| name_of(path).starts_with(DRAFT_PREFIX))
    {
        let file = File::options()
            .read(true)
            .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK)
            .open(path);
        let is_in_use =
            |file: &File| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock));
        if path.is_symlink() || file.as_ref().is_ok_and(|file| !is_in_use(file)) {
            let _ = fs::remove_file(path);
        }
    }
}

/// Names flushed drafts in order. One flush of each folder then serves them all.
pub fn publish_all(drafts: Vec<TemporaryFile>) -> Result<()> {
    let mut paths: Vec<_> = drafts.iter().map(|draft| draft.path.clone()).collect();
    drafts
        .into_iter()
        .try_for_each(TemporaryFile::publish_unsynced)?;
    paths.dedup_by(|one, other| one.parent() == other.parent());
    paths.iter().try_for_each(|path| {
        sync_folder_of(path).with_context(|| format!("writing {}", path.display()))
    })
}

pub fn replace(path: &Path, contents: &[u8], mode: u32) -> Result<()> {
    publish_all(vec![TemporaryFile::flushed(path, contents, mode, None)?])
}

/// As `replace`, with another file's contents.
pub fn copy(from: &Path, to: &Path, mode: u32, owner: Option<u32>) -> Result<()> {
    let input = File::open(from).with_context(|| format!("reading {}", from.display()))?;
    publish_all(vec![TemporaryFile::filled(to, input, mode, owner)?])
}

/// With all that is in it. That there is none is no error.
pub fn remove_folder(folder: &Path) -> Result<()> {
    match fs::remove_dir_all(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        other => other.with_context(|| format!("removing {}", folder.display())),
    }
}

/// As `replace`, unless the file has these contents already.
pub fn refresh(path: &Path, contents: &[u8], mode: u32) -> Result<()> {
    sweep_once(folder_of(path));
    if read(path, contents.len() as u64).is_ok_and(|present| present == contents) {
        Ok(())
    } else {
        replace(path, contents, mode)
    }
}

/// Points the link at `path` to `target` in one step, whatever was there.
pub fn replace_link(path: &Path, target: &Path) -> Result<()> {
    replace_link_unsynced(path, target)?;
    sync_folder_of(path).with_context(|| format!("linking {}", path.display()))
}

/// As `replace_link`, for a caller that flushes the folder.
pub fn replace_link_unsynced(path: &Path, target: &Path) -> Result<()> {
    sweep_once(folder_of(path));
    let make = |draft: &Path| std::os::unix::fs::symlink(target, draft);
    let draft = tempfile::Builder::new()
        .prefix(DRAFT_PREFIX)
        .make_in(folder_of(path), make);
    draft
        .and_then(|draft| Ok(draft.persist(path)?))
        .with_context(|| format!("linking {}", path.display()))
}

/// Takes the file's advisory lock, which lasts until it is closed.
pub fn lock(file: &File, patience: Duration) -> Result<()> {
    let started = Instant::now();
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(()),
            Err(TryLockError::Error(error)) => return Err(error).context("locking it"),
            Err(TryLockError::WouldBlock) if started.elapsed() < patience => {
                std::thread::sleep(Duration::from_millis(20));
            }
            Err(TryLockError::WouldBlock) => {
                bail!(
                    "it is in use: another process, perhaps another glowplug, holds its lock; let that one finish"
                )
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dead_runs_drafts_are_swept_and_nothing_else() {
        let folder = tempfile::tempdir().unwrap();
        let names = || {
            entries(folder.path())
                .iter()
                .map(|path| name_of(path))
                .collect::<Vec<_>>()
        };
        for name in [
            ".glowplug-draft-dead00",
            ".glowplug-backup",
            ".glowplug-rendered.json",
        ] {
            fs::write(folder.path().join(name), "").unwrap();
        }
        std::os::unix::fs::symlink("nowhere", folder.path().join(".glowplug-draft-link00"))
            .unwrap();
        replace(&folder.path().join("first"), b"1", 0o644).unwrap();
        assert_eq!(
            names(),
            [".glowplug-backup", ".glowplug-rendered.json", "first"]
        );

        let living =
            TemporaryFile::flushed(&folder.path().join("second"), b"2", 0o644, None).unwrap();
        remove_drafts(folder.path());
        living.publish().unwrap();
        assert_eq!(
            names(),
            [
                ".glowplug-backup",
                ".glowplug-rendered.json",
                "first",
                "second"
            ]
        );
    }
}
