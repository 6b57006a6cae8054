//! One file of the asset cache. It gets its name only once it is verified, and until then grows
//! under a hidden one, from which a later run goes on.

use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result};
use tracing::{info, warn};

use crate::fetch::{Fetcher, Location};
use crate::ignition::resource;
use crate::image::signature::Seal;
use crate::install::progress::Progress;
use crate::sys::files;

pub enum Proof {
    /// With the signature's own bytes, which go beside the file.
    Signed(Box<Seal>, Vec<u8>),
    Hash(String),
}

impl Proof {
    pub fn check(&self, path: &Path) -> Result<()> {
        let mut file = io::BufReader::with_capacity(1 << 20, File::open(path)?);
        match self {
            Self::Hash(hash) => resource::check_hash(file, hash),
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
    pub fn ensure(&self, fetcher: &Fetcher) -> Result<bool> {
        let is_good = self.proof.check(&self.path).is_ok();
        let part = self
            .path
            .with_file_name(format!(".{}.part", files::name_of(&self.path)));
        if is_good {
            let _ = fs::remove_file(&part);
        } else {
            files::make_folders(files::folder_of(&self.path))?;
            let completed = self.complete(fetcher, &part);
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

    fn complete(&self, fetcher: &Fetcher, part: &Path) -> Result<()> {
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
                self.append(rest.reader, rest.len, &mut file)?;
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
        self.append(whole.reader, whole.len, &mut file)?;
        let checked = self
            .proof
            .check(part)
            .inspect_err(|_| drop(fs::remove_file(part)));
        checked.with_context(|| self.source.to_string())?;
        file.sync_all()
            .with_context(|| format!("writing {}", self.path.display()))
    }

    fn append(&self, mut reader: impl Read, len: Option<u64>, file: &mut File) -> Result<()> {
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
                }
                Ok(())
            },
        )
    }
}
