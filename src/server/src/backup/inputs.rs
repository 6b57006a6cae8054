//! Gathers the cluster file, and every file that it names.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};

use anyhow::Result;
use serde_json::Value;
use tracing::warn;

use glowplug_base::sys::files;
use glowplug_provision::cluster_file::MAX_CLUSTER_BYTES;

use crate::store::{Db, cluster_facts, good_inputs, last_load};

pub struct Input {
    /// The absolute path, with no `..` in it.
    pub path: PathBuf,
    pub contents: Contents,
}

pub enum Contents {
    File { bytes: Vec<u8>, mode: u32 },
    Folder,
    Link(PathBuf),
}

impl Input {
    pub fn is_folder(&self) -> bool {
        matches!(self.contents, Contents::Folder)
    }
}

/// Resolves `..` by the text alone. A restore makes no links on the way to a file, so the cluster
/// file's relative paths then lead to the same place.
fn without_dots(path: &Path) -> PathBuf {
    let mut plain = PathBuf::new();
    for part in path.components() {
        match part {
            Component::ParentDir => drop(plain.pop()),
            part => plain.push(part),
        }
    }
    plain
}

/// Returns the files that the server reads to reach cfssl.
fn cfssl_files(db: &Db) -> Result<Vec<PathBuf>> {
    let sections = cluster_facts::get(db)?.cfssl_settings;
    let sections: Value = serde_json::from_str(sections.as_deref().unwrap_or("{}"))?;
    let entries = |map: &Value| map.as_object().cloned().unwrap_or_default();
    let settings = entries(&sections)
        .into_iter()
        .flat_map(|(_, section)| entries(&section));
    let paths = settings.filter(|(key, _)| key.ends_with("_file"));
    Ok(paths
        .filter_map(|(_, path)| std::path::absolute(path.as_str()?).ok())
        .collect())
}

/// Returns the files, and the path of the cluster file among them. While an edit is refused, the
/// copies that the server still uses are taken instead of the files on the disk.
pub fn list(db: &Db) -> Result<(Vec<Input>, Option<PathBuf>)> {
    let (good, mut kept) = (last_load::good_paths(db)?, good_inputs::get(db)?);
    let cluster_file = good.first().map(|path| without_dots(path));
    let mut paths = BTreeSet::from_iter(good.into_iter().chain(cfssl_files(db)?));
    if cluster_file.is_none() {
        paths.extend(last_load::file_stamps(db)?.into_keys());
    }
    let mut inputs = Vec::new();
    for path in &paths {
        // Only a snippet's tree keeps a link as a link, and only a tree's folders are listed.
        let is_in_tree = path.parent().is_some_and(|parent| paths.contains(parent));
        let mode =
            (path.metadata()).map_or(0o644, |metadata| metadata.permissions().mode() & 0o777);
        let file = |bytes| Contents::File { bytes, mode };
        let contents = match kept.remove(&*path.to_string_lossy()) {
            Some(bytes) => Ok(file(bytes)),
            None if is_in_tree && path.is_symlink() => Ok(Contents::Link(fs::read_link(path)?)),
            None if path.is_dir() => Ok(Contents::Folder),
            None => files::read(path, MAX_CLUSTER_BYTES).map(file),
        };
        match contents {
            Ok(contents) => inputs.push(Input {
                path: without_dots(path),
                contents,
            }),
            Err(error) => warn!("the backup lacks a file that the cluster file names: {error:#}"),
        }
    }
    Ok((inputs, cluster_file))
}
