//! Reads and writes exactly what is at a path. A link at the end of the path is never followed.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

use glowplug_base::sys::files::{self, TemporaryFile};

use crate::root::{Root, owner_if_root};

pub const MAX_FILE_BYTES: u64 = 1 << 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Attributes {
    pub mode: u32,
    pub user: u32,
    pub group: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum PathState {
    Absent,
    File(Attributes, Vec<u8>),
    Directory(Attributes),
    SymbolicLink(Attributes, PathBuf),
    /// Only written. When it is read, a hard link is a `File`.
    HardLink(String),
}

impl Attributes {
    pub const LINK_MODE: u32 = 0o777;

    pub fn root(mode: u32) -> Self {
        Self {
            mode,
            user: 0,
            group: 0,
        }
    }

    fn set_owner(self, path: &Path) -> std::io::Result<()> {
        let [user, group] = [self.user, self.group].map(|id| owner_if_root(Some(id)));
        std::os::unix::fs::lchown(path, user, group)
    }

    /// The mode comes last, because a change of owner clears the setuid bit.
    fn set(self, path: &Path) -> std::io::Result<()> {
        self.set_owner(path)?;
        fs::set_permissions(path, PermissionsExt::from_mode(self.mode))
    }
}

impl PathState {
    pub fn read(root: &Root, path: impl AsRef<Path>) -> Result<Self> {
        let real = root.entry(&path)?;
        let metadata = match real.symlink_metadata() {
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) =>
            {
                return Ok(Self::Absent);
            }
            metadata => metadata.with_context(|| format!("reading {}", real.display()))?,
        };
        let attributes = Attributes {
            mode: metadata.mode() & 0o7777,
            user: metadata.uid(),
            group: metadata.gid(),
        };
        Ok(match metadata.file_type() {
            kind if kind.is_dir() => Self::Directory(attributes),
            kind if kind.is_symlink() => Self::SymbolicLink(attributes, real.read_link()?),
            kind if kind.is_file() => Self::File(attributes, files::read(&real, MAX_FILE_BYTES)?),
            _ => bail!("{} is a device, a socket or a pipe", real.display()),
        })
    }

    /// A folder that is not empty is never removed.
    pub fn write(&self, root: &Root, path: impl AsRef<Path>) -> Result<()> {
        let real = root.entry(&path)?;
        self.write_at(root, &real)
            .with_context(|| format!("changing {}", real.display()))
    }

    fn write_at(&self, root: &Root, path: &Path) -> Result<()> {
        let is_folder = path.symlink_metadata().ok().map(|found| found.is_dir());
        if is_folder == Some(true) {
            // A killed run's draft must not keep a rollback from removing the folder.
            files::remove_abandoned_temporary_files(path);
        }
        match (self, is_folder) {
            (Self::Absent, None) => return Ok(()),
            (Self::Absent, Some(true)) if !files::entries(path).is_empty() => return Ok(()),
            (Self::Directory(_), Some(true)) => {}
            (_, Some(true)) => fs::remove_dir(path)?,
            (Self::Absent | Self::Directory(_) | Self::HardLink(_), Some(false)) => {
                fs::remove_file(path)?
            }
            _ => files::make_folders(files::folder_of(path))?,
        }
        match self {
            Self::Absent => {}
            Self::File(attributes, contents) => {
                let file = TemporaryFile::with_contents(path, contents, 0o600, None)?;
                attributes.set(file.temporary_path())?;
                file.publish()?;
            }
            Self::Directory(attributes) => {
                files::make_folders(path)?;
                attributes.set(path)?;
            }
            Self::SymbolicLink(attributes, target) => {
                files::replace_link_unsynced(path, target)?;
                attributes.set_owner(path)?;
            }
            Self::HardLink(target) => fs::hard_link(root.entry(target)?, path)?,
        }
        Ok(files::sync_folder_of(path)?)
    }

    pub fn contents(&self) -> Option<&[u8]> {
        match self {
            Self::File(_, contents) => Some(contents),
            _ => None,
        }
    }
}
