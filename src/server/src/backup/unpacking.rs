//! Holds a backup's files and snapshot in the state folder until the whole backup has passed its
//! checks. Nothing is ever written outside that folder.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::Result;

use glowplug_base::sys::files;

use super::archive::{FILES, SNAPSHOT};
use crate::store::Folder;

const SCRATCH: &str = ".restoring";

/// While this exists, no server can start on the folder.
pub struct Unpacking {
    folder: Folder,
    scratch: PathBuf,
    claim: File,
}

impl Unpacking {
    pub fn begin(folder: &Folder) -> Result<Self> {
        let (claim, scratch) = (folder.claim()?, folder.0.join(SCRATCH));
        files::remove_folder(&scratch)?;
        std::os::unix::fs::DirBuilderExt::mode(&mut fs::DirBuilder::new(), 0o700)
            .create(&scratch)?;
        Ok(Self {
            folder: folder.clone(),
            scratch,
            claim,
        })
    }

    pub fn path(&self) -> &Path {
        &self.scratch
    }

    /// Moves everything into place, and returns the folder of the files, if there were any. A snapshot
    /// that the state had is set aside, unless it is of the same cluster and the backup has no newer one.
    pub fn finish(&self, tag: &str, is_same_cluster: bool) -> Result<Option<PathBuf>> {
        self.give_to_owner(&self.scratch)?;
        nix::unistd::syncfs(&self.claim)?;
        let (unpacked, present) = (self.scratch.join(SNAPSHOT), self.folder.snapshot());
        let taken_at = |path: &Path| path.metadata().and_then(|file| file.modified()).ok();
        if present.exists() && (!is_same_cluster || taken_at(&unpacked) > taken_at(&present)) {
            fs::rename(
                &present,
                self.folder.0.join(format!("replaced-{tag}-{SNAPSHOT}")),
            )?;
        }
        if unpacked.exists() && !present.exists() {
            fs::rename(unpacked, present)?;
        }
        let (unpacked, target) = (self.scratch.join(FILES), self.folder.0.join("restored"));
        if !unpacked.exists() {
            return Ok(None);
        }
        if target.exists() {
            fs::rename(
                &target,
                self.folder.0.join(format!("replaced-{tag}-restored")),
            )?;
        }
        fs::rename(unpacked, &target)?;
        Ok(Some(target))
    }

    fn give_to_owner(&self, path: &Path) -> Result<()> {
        self.folder.chown_to_owner(path)?;
        match path.is_symlink() {
            true => Ok(()),
            false => (files::entries(path).iter()).try_for_each(|entry| self.give_to_owner(entry)),
        }
    }
}

impl Drop for Unpacking {
    fn drop(&mut self) {
        let _ = files::remove_folder(&self.scratch);
    }
}
