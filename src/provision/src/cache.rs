//! Downloads one file into the asset cache. The file gets its final name only once it is verified.
//! Until then it has a hidden name, and a later run can resume the download from there.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tracing::{info, warn};

use glowplug_base::fetch::{Fetcher, Location};
use glowplug_base::sys::{files, wait};
use glowplug_installer::image::signature::TrustedSignature;
use glowplug_installer::install::progress::Progress;

const RESERVATION_TIMEOUT: Duration = Duration::from_secs(60);

/// Lets one thread cancel another thread's download. The partial file is kept for a later run.
#[derive(Clone, Default)]
pub struct Cancellation(Arc<AtomicBool>);

impl Cancellation {
    pub fn cancel(&self) {
        self.0.store(true, Relaxed);
    }

    fn check(&self) -> Result<()> {
        ensure!(
            !self.0.load(Relaxed),
            "the download was cancelled, because the file is no longer needed"
        );
        Ok(())
    }
}

/// Locks one path of the cache against this process's other threads, until it is dropped.
pub struct Reservation(PathBuf);

impl Reservation {
    pub fn take(path: &Path) -> Result<Self> {
        ensure!(
            wait::until(RESERVATION_TIMEOUT, || Self::reserved_paths()
                .insert(path.to_owned())),
            "another download of {} is still running; this one will be retried later",
            path.display()
        );
        Ok(Self(path.to_owned()))
    }

    fn reserved_paths() -> MutexGuard<'static, BTreeSet<PathBuf>> {
        static RESERVED: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());
        RESERVED.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        Self::reserved_paths().remove(&self.0);
    }
}

pub enum Proof {
    /// A signature. The raw signature bytes are stored next to the file.
    Signed(Box<TrustedSignature>, Vec<u8>),
    Hash(String),
}

impl Proof {
    pub fn check(&self, path: &Path) -> Result<()> {
        let mut file = io::BufReader::with_capacity(1 << 20, File::open(path)?);
        match self {
            Self::Hash(hash) => glowplug_base::hash::check_hash(file, hash),
            Self::Signed(seal, _) => {
                let mut verifier = seal.verifier()?;
                io::copy(&mut file, &mut verifier)?;
                verifier.finish().map(drop)
            }
        }
    }
}

/// Identifies a file as it was when it passed a check, and what it was checked against. Any write
/// changes the file's ctime.
#[derive(PartialEq, Eq)]
struct Verification {
    inode: u64,
    changed_at: (i64, i64),
    signature: Option<Vec<u8>>,
    digest: Option<String>,
}

fn verified_files() -> MutexGuard<'static, BTreeMap<PathBuf, Verification>> {
    static VERIFIED: Mutex<BTreeMap<PathBuf, Verification>> = Mutex::new(BTreeMap::new());
    VERIFIED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Returns the hidden name that a file has until it is verified.
pub fn partial_path(path: &Path) -> PathBuf {
    path.with_file_name(format!(".{}.part", files::name_of(path)))
}

pub struct Asset {
    pub source: Location,
    pub path: PathBuf,
    pub proof: Proof,
    /// Whether it is an error if the mirror does not have this file.
    pub is_needed: bool,
}

impl Asset {
    /// Makes sure that the cache holds a verified copy. Returns whether the file had to be
    /// downloaded.
    pub fn ensure(&self, fetcher: &Fetcher, cancellation: &Cancellation) -> Result<bool> {
        let _reservation = Reservation::take(&self.path)?;
        cancellation.check()?;
        let is_cached = self.is_cached();
        let part = partial_path(&self.path);
        if is_cached {
            let _ = fs::remove_file(&part);
        } else {
            files::make_folders(files::folder_of(&self.path))?;
            let downloaded = self.download(fetcher, &part, cancellation);
            if downloaded.is_err() && part.metadata().is_ok_and(|part| part.len() == 0) {
                let _ = fs::remove_file(&part);
            }
            downloaded?;
        }
        if let Proof::Signed(_, signature) = &self.proof {
            files::refresh(&self.path.with_added_extension("sig"), signature, 0o644)?;
        }
        if !is_cached {
            fs::rename(&part, &self.path)
                .and_then(|()| files::sync_folder_of(&self.path))
                .with_context(|| format!("writing {}", self.path.display()))?;
        }
        Ok(!is_cached)
    }

    /// The file is hashed only if this process has not verified it, unchanged, against the same proof.
    fn is_cached(&self) -> bool {
        // This is read before the check, so that a file that changes meanwhile is checked again.
        let Some(verification) = self.verification() else {
            return false;
        };
        if verified_files().get(&self.path) == Some(&verification) {
            return true;
        }
        let is_valid = self.proof.check(&self.path).is_ok();
        verified_files().extend(is_valid.then(|| (self.path.clone(), verification)));
        is_valid
    }

    fn verification(&self) -> Option<Verification> {
        let file = self.path.metadata().ok()?;
        let (signature, digest) = match &self.proof {
            Proof::Signed(seal, signature) => {
                (Some(signature), seal.listed().map(|listed| &listed.sha256))
            }
            Proof::Hash(hash) => (None, Some(hash)),
        };
        Some(Verification {
            inode: file.ino(),
            changed_at: (file.ctime(), file.ctime_nsec()),
            signature: signature.cloned(),
            digest: digest.cloned(),
        })
    }

    fn download(&self, fetcher: &Fetcher, part: &Path, cancellation: &Cancellation) -> Result<()> {
        let mut file = File::options()
            .read(true)
            .append(true)
            .create(true)
            .open(part)
            .with_context(|| format!("opening {}", part.display()))?;
        file.set_permissions(fs::Permissions::from_mode(0o644))?;
        let is_resumed = file.metadata()?.len() > 0;
        if is_resumed {
            // The partial file may already be complete, may belong to a different file, or may be
            // longer than the wanted file.
            if let Ok(rest) = fetcher.open_after(&self.source, &mut file) {
                self.append(rest.reader, rest.len, &mut file, cancellation)?;
            }
            if self.proof.check(part).is_ok() {
                return Ok(file.sync_all()?);
            }
        }
        // If the server is down, this call fails and the partial file is kept for the next run.
        let response = fetcher.open(&self.source)?;
        if is_resumed {
            warn!(
                "the partial download of {} from an earlier run did not give a valid file; starting again",
                self.source
            );
            file.set_len(0)?;
        }
        self.append(response.reader, response.len, &mut file, cancellation)?;
        let checked = self
            .proof
            .check(part)
            .inspect_err(|_| drop(fs::remove_file(part)));
        checked.with_context(|| self.source.to_string())?;
        file.sync_all()
            .with_context(|| format!("writing {}", self.path.display()))
    }

    fn append(
        &self,
        mut reader: impl Read,
        len: Option<u64>,
        file: &mut File,
        cancellation: &Cancellation,
    ) -> Result<()> {
        let (start, mut buffer) = (file.seek(io::SeekFrom::End(0))?, vec![0; 1 << 20]);
        info!("fetching {}", self.source);
        Progress::show(
            "downloading",
            len.map(|len| len.saturating_sub(start)),
            None,
            |progress| {
                while let count @ 1.. = reader.read(&mut buffer)? {
                    file.write_all(&buffer[..count])
                        .with_context(|| format!("writing {}", self.path.display()))?;
                    progress.read.fetch_add(count as u64, Relaxed);
                    cancellation.check()?;
                }
                Ok(())
            },
        )
    }
}
