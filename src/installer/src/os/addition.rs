//! A change that an install makes inside the image's filesystems.

use std::fmt;
use std::path::PathBuf;
use std::rc::Rc;

use anyhow::Result;

use crate::disk::gpt::Table;
use crate::disk::target::Target;
use crate::disk::volume::{Attributes, Volume};

pub enum Addition {
    File(File),
    /// An addition whose place can be found only by looking into the image. It is made after the
    /// image has been verified and written.
    Deferred {
        what: String,
        add: Box<AddToImage>,
    },
}

pub type AddToImage = dyn Fn(&Target, &Table) -> Result<()>;
pub type EditVolume = dyn Fn(&Volume) -> Result<()>;
/// Returns a file's new contents. The argument is its contents in the image, if it exists there.
pub type Edit = dyn Fn(Option<&[u8]>) -> Result<Vec<u8>>;

/// A partition that a system's image is expected to have.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct ImagePartition {
    /// The name of the system whose images have this partition.
    pub system: &'static str,
    pub label: &'static str,
    /// The type of filesystem that the system normally has here. The type in a given image is not
    /// known until that image has been written.
    pub filesystem: &'static str,
    /// The paths at which the running system may have mounted the partition.
    pub mount_points: &'static [&'static str],
}

pub struct File {
    pub image_partition: ImagePartition,
    pub path: PathBuf,
    pub change: Change,
    pub attributes: Attributes,
}

#[derive(Clone)]
pub enum Change {
    Folder,
    Replace(Vec<u8>),
    /// Creates the file, unless the image already has one at that path.
    Create(Vec<u8>),
    Edit(Rc<Edit>),
    /// Edits a file whose name can be found only by looking into the filesystem. `File::path` is
    /// then used only in messages.
    InVolume(Rc<EditVolume>),
}

impl File {
    pub fn new(image_partition: ImagePartition, path: &str, change: Change, mode: u32) -> Self {
        Self {
            image_partition,
            path: path.into(),
            change,
            attributes: Attributes::root(mode),
        }
    }
}

impl Addition {
    pub fn as_file(&self) -> Option<&File> {
        match self {
            Self::File(file) => Some(file),
            Self::Deferred { .. } => None,
        }
    }
}

impl fmt::Display for Addition {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(file) => write!(
                out,
                "{} on {}",
                file.path.display(),
                file.image_partition.label
            ),
            Self::Deferred { what, .. } => write!(out, "{what}"),
        }
    }
}
