//! One file of the asset cache. It gets its name only once it is verified, and until then grows
//! under a hidden one, from which a later run goes on.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tracing::{info, warn};

use glowplug_base::fetch::{Fetcher, Location};
use glowplug_base::sys::{files, wait};
use glowplug_installer::image::signature::Seal;
use glowplug_installer::install::progress::Progress;

const RESERVATION_PATIENCE: Duration = Duration::from_secs(60);

/// Lets one thread end another's download. What has been fetched stays for a later run.
#[derive(Clone, Default)]
pub struct Cancellation(Arc<AtomicBool>);

impl Cancellation {
    pub fn cancel(&self) {
        self.0.store(true, Relaxed);
    }

    fn check(&self) -> Result<()> {
        ensure!(!self.0.load(Relaxed), "it is no longer wanted");
        Ok(())
    }
}

/// Keeps this process's other threads away from one path of the cache, until it is dropped.
pub struct Reservation(PathBuf);

impl Reservation {
    pub fn take(path: &Path) -> Result<Self> {
        ensure!(
            wait::until(RESERVATION_PATIENCE, || Self::all().insert(path.to_owned())),
            "another download of {} is still running; this one is tried again later",
            path.display()
        );
        Ok(Self(path.to_owned()))
    }

    fn all() -> MutexGuard<'static, BTreeSet<PathBuf>> {
        static RESERVED: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());
        RESERVED.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        Self::all().remove(&self.0);
    }
}

pub enum Proof {
    /// With the signature's own bytes, which go beside the file.
    Signed(Box<Seal>, Vec<u8>),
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

pub struct Asset {
    pub source: Location,
    pub path: PathBuf,
    pub proof: Proof,
    /// Whether it is a failure that the mirror lacks it.
    pub is_needed: bool,
}

impl Asset {
    /// Returns whether the file had to be fetched.
    pub fn ensure(&self, fetcher: &Fetcher, cancellation: &Cancellation) -> Result<bool> {
        let _reservation = Reservation::take(&self.path)?;
        cancellation.check()?;
        let is_good = self.proof.check(&self.path).is_ok();
        let part = self
            .path
            .with_file_name(format!(".{}.part", files::name_of(&self.path)));
        if is_good {
            let _ = fs::remove_file(&part);
        } else {
            files::make_folders(files::folder_of(&self.path))?;
            let completed = self.complete(fetcher, &part, cancellation);
            if completed.is_err() && part.metadata().is_ok_and(|part| part.len() == 0) {
                let _ = fs::remove_file(&part);
            }
            completed?;
        }
        if let Proof::Signed(_, signature) = &self.proof {
            files::refresh(&self.path.with_added_extension("sig"), signature, 0o644)?;
        }
        if !is_good {
            fs::rename(&part, &self.path)
                .and_then(|()| files::sync_folder_of(&self.path))
                .with_context(|| format!("writing {}", self.path.display()))?;
        }
        Ok(!is_good)
    }

    fn complete(&self, fetcher: &Fetcher, part: &Path, cancellation: &Cancellation) -> Result<()> {
        let mut file = File::options()
            .read(true)
            .append(true)
            .create(true)
            .open(part)
            .with_context(|| format!("opening {}", part.display()))?;
        file.set_permissions(fs::Permissions::from_mode(0o644))?;
        let is_resumed = file.metadata()?.len() > 0;
        if is_resumed {
            // What is there may be whole already, or be the start of another file, or longer than
            // this one.
            if let Ok(rest) = fetcher.open_after(&self.source, &mut file) {
                self.append(rest.reader, rest.len, &mut file, cancellation)?;
            }
            if self.proof.check(part).is_ok() {
                return Ok(file.sync_all()?);
            }
        }
        // A server that is down fails here, and what was fetched stays for the next run.
        let whole = fetcher.open(&self.source)?;
        if is_resumed {
            warn!(
                "what an earlier run fetched of {} does not lead to a good file; starting again",
                self.source
            );
            file.set_len(0)?;
        }
        self.append(whole.reader, whole.len, &mut file, cancellation)?;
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
