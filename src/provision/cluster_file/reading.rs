//! All that a cluster file's meaning depends on, apart from its own text.

use std::cell::RefCell;
use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use super::flow_lists::TightCommas;
use super::served::ServedBy;
use crate::kube::defaults::Baseline;

pub struct Reading<'a> {
    pub by: ServedBy,
    /// The cluster's versions at its first use. None for a new cluster.
    pub recorded: Option<&'a Baseline>,
    /// It is told of each other file before that is read.
    pub note: &'a dyn Fn(&Path),
}

impl<'a> Reading<'a> {
    pub fn for_matchbox(allows_secrets: bool, recorded: Option<&'a Baseline>) -> Self {
        Self {
            by: ServedBy::Matchbox { allows_secrets },
            recorded,
            note: &|_| (),
        }
    }
}

/// What each part of one file is read with.
pub struct Sources<'a> {
    /// Where the other files lie.
    pub folder: &'a Path,
    pub reading: &'a Reading<'a>,
    pub commas: TightCommas<'a>,
    /// The certificates of each item of `trusted_cas` so far.
    pub cas: RefCell<HashMap<String, Vec<Arc<str>>>>,
}

impl<'a> Sources<'a> {
    pub fn new(source: &'a str, folder: &'a Path, reading: &'a Reading<'a>) -> Self {
        Self {
            folder,
            reading,
            commas: TightCommas::of(source),
            cas: RefCell::default(),
        }
    }
}
