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
    /// For a place that is found only by looking into the image, once that is verified.
    Searched {
        what: String,
        add: Box<Placing>,
    },
}

pub type Placing = dyn Fn(&Target, &Table) -> Result<()>;
pub type Search = dyn Fn(&Volume) -> Result<()>;
/// Is given the file that the image has, if any.
pub type Edit = dyn Fn(Option<&[u8]>) -> Result<Vec<u8>>;

/// One of the image's partitions.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Site {
    /// The system whose images have it.
    pub system: &'static str,
    pub label: &'static str,
    /// What the system has there. The image's own is not known until it has been written.
    pub filesystem: &'static str,
    /// Where the running system may have mounted it.
    pub mount_points: &'static [&'static str],
}

pub struct File {
    pub site: Site,
    pub path: PathBuf,
    pub change: Change,
    pub attributes: Attributes,
}

#[derive(Clone)]
pub enum Change {
    Folder,
    Replace(Vec<u8>),
    /// Leaves a file that the image already has.
    Create(Vec<u8>),
    Edit(Rc<Edit>),
    /// For a file whose name is found only by looking into the filesystem. The path is for messages.
    Within(Rc<Search>),
}

impl File {
    pub fn new(site: Site, path: &str, change: Change, mode: u32) -> Self {
        Self {
            site,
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
            Self::Searched { .. } => None,
        }
    }
}

impl fmt::Display for Addition {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(file) => write!(out, "{} on {}", file.path.display(), file.site.label),
            Self::Searched { what, .. } => write!(out, "{what}"),
        }
    }
}
