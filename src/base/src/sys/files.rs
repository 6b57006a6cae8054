//! Reads with a size limit, and atomic writes: after a crash, a new file is complete or absent.

use std::collections::BTreeSet;
use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use crate::text;

const TEMPORARY_PREFIX: &str = ".glowplug-draft-";

/// Reads to the end of the input. Fails if the input is longer than `limit` bytes.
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
        result => result
            .map(Some)
            .with_context(|| format!("reading {}", path.display())),
    }
}

/// Reads the first of `paths` that exists and is not empty, waiting up to `timeout` for one to
/// appear.
pub fn wait_for_first(paths: &[PathBuf], limit: u64, timeout: Duration) -> Result<Vec<u8>> {
    let (mut contents, mut has_warned) = (Ok(None), false);
    let name = paths
        .first()
        .map(|path| path.display().to_string())
        .unwrap_or_default();
    super::wait::until(timeout, || {
        contents = paths
            .iter()
            .filter_map(|path| read_if_present(path, limit).transpose())
            .find(|read| !read.as_ref().is_ok_and(Vec::is_empty))
            .transpose();
        let is_missing = matches!(contents, Ok(None));
        if is_missing && !timeout.is_zero() && !std::mem::replace(&mut has_warned, true) {
            tracing::warn!(
                "{name} is missing or empty; waiting {} s for it",
                timeout.as_secs()
            );
        }
        !is_missing
    });
    contents?.with_context(|| format!("{name} is missing or empty; copy it to this machine"))
}

/// Returns a folder's entries sorted by name, or an empty list if the folder cannot be read.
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
        result => result
            .and_then(|()| fs::set_permissions(folder, Permissions::from_mode(0o755)))
            .and_then(|()| sync_folder_of(folder))
            .with_context(|| format!("making the folder {}", folder.display())),
    }
}

pub fn sync_folder_of(path: &Path) -> io::Result<()> {
    File::open(folder_of(path))?.sync_all()
}

/// A file that is renamed to its final path only when it is complete. Its temporary name starts
/// with a dot, so the kubelet's manifest watcher skips it. The writer holds a lock on the file. If
/// the writer dies, the next run that writes in the folder removes the file.
pub struct TemporaryFile {
    file: tempfile::NamedTempFile,
    path: PathBuf,
}

impl TemporaryFile {
    pub fn new(path: &Path, mode: u32) -> Result<Self> {
        make_folders(folder_of(path))?;
        clean_up_once(folder_of(path));
        let file = create_locked(folder_of(path))
            .with_context(|| format!("making a file beside {}", path.display()))?;
        file.as_file()
            .set_permissions(Permissions::from_mode(mode))
            .context("setting a file's mode")?;
        Ok(Self {
            file,
            path: path.to_owned(),
        })
    }

    /// Creates a temporary file with `contents`, and flushes it to disk. `owner` is used as both
    /// the user ID and the group ID.
    pub fn with_contents(
        path: &Path,
        contents: &[u8],
        mode: u32,
        owner: Option<u32>,
    ) -> Result<Self> {
        Self::from_reader(path, contents, mode, owner)
    }

    /// Like `with_contents`, but streams an input of any size.
    pub fn from_reader(
        path: &Path,
        input: impl Read,
        mode: u32,
        owner: Option<u32>,
    ) -> Result<Self> {
        let mut temporary = Self::new(path, mode)?;
        if owner.is_some() {
            std::os::unix::fs::fchown(temporary.file.as_file(), owner, owner)
                .with_context(|| format!("setting the owner of {}", path.display()))?;
        }
        temporary.append(input)?;
        temporary.flush().map(|()| temporary)
    }

    /// Returns the temporary path, for a library that writes the file itself.
    pub fn temporary_path(&self) -> &Path {
        self.file.path()
    }

    /// Appends the input, and returns the number of bytes written.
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

    /// Renames the file without flushing, which is faster for many files. The caller must flush the
    /// folder or the filesystem.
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

fn create_locked(folder: &Path) -> io::Result<tempfile::NamedTempFile> {
    loop {
        let temporary = tempfile::Builder::new()
            .prefix(TEMPORARY_PREFIX)
            .tempfile_in(folder)?;
        // Another run's cleanup may lock or remove the file between its creation and this lock.
        let is_locked = matches!(
            temporary.as_file().try_lock(),
            Err(TryLockError::WouldBlock)
        );
        if !is_locked && temporary.as_file().metadata()?.nlink() > 0 {
            return Ok(temporary);
        }
    }
}

/// Removes abandoned temporary files, but only on the first call for each folder, so that writing
/// many files does not list the folder each time.
fn clean_up_once(folder: &Path) {
    static CLEANED: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());
    let mut cleaned = CLEANED.lock().unwrap_or_else(PoisonError::into_inner);
    if cleaned.insert(folder.to_owned()) {
        remove_abandoned_temporary_files(folder);
    }
}

/// Removes the temporary files that a killed run left in a folder. Files that are still locked by
/// their writer are kept.
pub fn remove_abandoned_temporary_files(folder: &Path) {
    for path in entries(folder)
        .iter()
        .filter(|path| name_of(path).starts_with(TEMPORARY_PREFIX))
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

/// Renames already flushed temporary files in order, and then flushes their folders. Consecutive
/// files in the same folder share one flush.
pub fn publish_all(files: Vec<TemporaryFile>) -> Result<()> {
    let mut paths: Vec<_> = files
        .iter()
        .map(|temporary| temporary.path.clone())
        .collect();
    files
        .into_iter()
        .try_for_each(TemporaryFile::publish_unsynced)?;
    paths.dedup_by(|path, previous| path.parent() == previous.parent());
    paths.iter().try_for_each(|path| {
        sync_folder_of(path).with_context(|| format!("writing {}", path.display()))
    })
}

/// Creates a file in place, and does not flush it. Use this only in a folder that nobody reads yet.
pub fn create_unsynced(path: &Path, contents: &[u8], mode: u32) -> Result<()> {
    let create = || {
        let mut file = File::create_new(path)?;
        file.set_permissions(Permissions::from_mode(mode))?;
        file.write_all(contents)
    };
    create().with_context(|| format!("writing {}", path.display()))
}

pub fn replace(path: &Path, contents: &[u8], mode: u32) -> Result<()> {
    publish_all(vec![TemporaryFile::with_contents(
        path, contents, mode, None,
    )?])
}

/// Like `replace`, but takes the contents from another file.
pub fn copy(from: &Path, to: &Path, mode: u32, owner: Option<u32>) -> Result<()> {
    let input = File::open(from).with_context(|| format!("reading {}", from.display()))?;
    publish_all(vec![TemporaryFile::from_reader(to, input, mode, owner)?])
}

/// Removes a folder and everything in it. A missing folder is not an error.
pub fn remove_folder(folder: &Path) -> Result<()> {
    match fs::remove_dir_all(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        result => result.with_context(|| format!("removing {}", folder.display())),
    }
}

pub fn remove_if_present(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed.with_context(|| format!("removing {}", path.display())),
    }
}

/// Like `replace`, but does nothing if the file already has these contents.
pub fn refresh(path: &Path, contents: &[u8], mode: u32) -> Result<()> {
    clean_up_once(folder_of(path));
    if read(path, contents.len() as u64).is_ok_and(|existing| existing == contents) {
        Ok(())
    } else {
        replace(path, contents, mode)
    }
}

/// Atomically replaces whatever is at `path` with a symbolic link to `target`.
pub fn replace_link(path: &Path, target: &Path) -> Result<()> {
    replace_link_unsynced(path, target)?;
    sync_folder_of(path).with_context(|| format!("linking {}", path.display()))
}

/// Like `replace_link`, but the caller must flush the folder.
pub fn replace_link_unsynced(path: &Path, target: &Path) -> Result<()> {
    clean_up_once(folder_of(path));
    let make = |temporary: &Path| std::os::unix::fs::symlink(target, temporary);
    let temporary = tempfile::Builder::new()
        .prefix(TEMPORARY_PREFIX)
        .make_in(folder_of(path), make);
    temporary
        .and_then(|temporary| Ok(temporary.persist(path)?))
        .with_context(|| format!("linking {}", path.display()))
}

/// Takes the file's advisory lock, which lasts until it is closed.
pub fn lock(file: &File, timeout: Duration) -> Result<()> {
    let started = Instant::now();
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(()),
            Err(TryLockError::Error(error)) => return Err(error).context("locking it"),
            Err(TryLockError::WouldBlock) if started.elapsed() < timeout => {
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
    fn only_abandoned_temporary_files_are_removed() {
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

        let in_use =
            TemporaryFile::with_contents(&folder.path().join("second"), b"2", 0o644, None).unwrap();
        remove_abandoned_temporary_files(folder.path());
        in_use.publish().unwrap();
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
