//! The inputs, other than its own text, that a cluster file's meaning depends on.

use std::cell::RefCell;
use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;

use glowplug_base::sys::files;
use glowplug_cluster::kube::defaults::Baseline;
use glowplug_ignition::Config;

use super::flow_lists::TightCommas;
use super::served::ServedBy;

pub struct ReadOptions<'a> {
    pub by: ServedBy,
    /// The versions that were recorded when the cluster was first used, or `None` for a new
    /// cluster.
    pub recorded: Option<&'a Baseline>,
    pub includes: &'a dyn Includes,
}

/// Reads the cluster file and the files that it names. The default methods read from the disk.
pub trait Includes {
    /// This method is called with each file and folder before it is read.
    fn note(&self, _path: &Path) {}

    fn read(&self, path: &Path, limit: u64) -> Result<Vec<u8>> {
        files::read(path, limit)
    }

    /// Returns one snippet's config. `name` gives the same value for the same snippet in every run.
    fn snippet(
        &self,
        _name: &dyn Fn() -> String,
        translate: &dyn Fn() -> Result<Config>,
    ) -> Result<Config> {
        translate()
    }
}

pub struct OnDisk;

impl Includes for OnDisk {}

impl<'a> ReadOptions<'a> {
    pub fn for_matchbox(allows_secrets: bool, recorded: Option<&'a Baseline>) -> Self {
        Self {
            by: ServedBy::Matchbox { allows_secrets },
            recorded,
            includes: &OnDisk,
        }
    }
}

/// The context that every part of one cluster file is read with.
pub struct Sources<'a> {
    /// The folder that paths in the file are relative to.
    pub folder: &'a Path,
    pub reading: &'a ReadOptions<'a>,
    pub commas: TightCommas<'a>,
    /// A cache of the certificates for each `trusted_cas` item that has been read.
    pub cas: RefCell<HashMap<String, Vec<Arc<str>>>>,
}

impl<'a> Sources<'a> {
    pub fn new(source: &'a str, folder: &'a Path, reading: &'a ReadOptions<'a>) -> Self {
        Self {
            folder,
            reading,
            commas: TightCommas::of(source),
            cas: RefCell::default(),
        }
    }
}
