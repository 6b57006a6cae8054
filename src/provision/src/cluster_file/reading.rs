//! All that a cluster file's meaning depends on, apart from its own text.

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
    /// The cluster's versions at its first use. None for a new cluster.
    pub recorded: Option<&'a Baseline>,
    pub includes: &'a dyn Includes,
}

/// How the cluster file, and the files that it names, are read. The defaults read from the disk.
pub trait Includes {
    /// It is told of each file and folder before that is read.
    fn note(&self, _path: &Path) {}

    fn read(&self, path: &Path, limit: u64) -> Result<Vec<u8>> {
        files::read(path, limit)
    }

    /// Gives one snippet's config. Its `name` is the same for the same snippet in every run.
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

/// What each part of one file is read with.
pub struct Sources<'a> {
    /// Where the other files lie.
    pub folder: &'a Path,
    pub reading: &'a ReadOptions<'a>,
    pub commas: TightCommas<'a>,
    /// The certificates of each item of `trusted_cas` so far.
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
