//! Deletes the large files in the asset cache that no machine needs, because the cache shares the
//! database's disk. Only files that the server itself downloaded are ever deleted. Others may have been
//! carried to a site with no internet.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tracing::info;

use glowplug_base::sys::files;
use glowplug_base::text;
use glowplug_provision::mirror;

use super::overview::{self, State};
use super::store::{Db, Folder, steps};

const FILE_NAME: &str = ".downloads.json";
const MAX_BYTES: u64 = 16 << 20;

/// The paths are relative to the cache.
#[derive(Default, Deserialize, Serialize)]
pub struct Downloads {
    /// The files that the server has downloaded, or begun to.
    own: BTreeSet<PathBuf>,
    /// The files of each part, by its name.
    parts: BTreeMap<String, BTreeSet<PathBuf>>,
}

impl Downloads {
    /// A record that cannot be read counts as empty, so that nothing is deleted.
    pub fn read(cache: &Path) -> Self {
        let bytes = files::read(&cache.join(FILE_NAME), MAX_BYTES).unwrap_or_default();
        serde_json::from_slice(&bytes).unwrap_or_default()
    }

    fn save(&self, cache: &Path) -> Result<()> {
        files::refresh(&cache.join(FILE_NAME), &serde_json::to_vec(self)?, 0o644)
    }

    /// Records a part's files before they are fetched. The part also keeps its earlier files, which
    /// are served until the new ones are complete.
    pub fn begin(&mut self, cache: &Path, part: &str, paths: &BTreeSet<PathBuf>) -> Result<()> {
        let missing = paths.iter().filter(|path| !cache.join(path).exists());
        self.own.extend(missing.cloned());
        (self.parts.entry(part.to_owned()).or_default()).extend(paths.iter().cloned());
        self.save(cache)
    }

    pub fn complete(&mut self, cache: &Path, part: &str, paths: BTreeSet<PathBuf>) -> Result<()> {
        self.parts.insert(part.to_owned(), paths);
        self.save(cache)
    }

    /// Returns the server's own files that none of the wanted parts has. It returns none while the
    /// files of a wanted part are unknown.
    pub fn unneeded(&self, wanted: &[String]) -> BTreeSet<PathBuf> {
        let needed: Option<Vec<_>> = wanted.iter().map(|part| self.parts.get(part)).collect();
        let is_unneeded = |path: &&PathBuf| {
            (needed.as_ref()).is_some_and(|parts| parts.iter().all(|paths| !paths.contains(*path)))
        };
        self.own.iter().filter(is_unneeded).cloned().collect()
    }

    pub fn delete(&mut self, cache: &Path, unneeded: &BTreeSet<PathBuf>) -> Result<()> {
        // A part stops counting as complete before it loses a file.
        for (part, _) in (self.parts.iter()).filter(|(_, paths)| !paths.is_disjoint(unneeded)) {
            mirror::forget_part(cache, part)?;
        }
        self.parts.retain(|_, paths| paths.is_disjoint(unneeded));
        for path in unneeded {
            mirror::remove_asset(&cache.join(path))?;
            self.own.remove(path);
            info!(
                "no machine needs {}, so it was deleted from the cache",
                path.display()
            );
            // This fails unless the folder is empty.
            let _ = fs::remove_dir(files::folder_of(&cache.join(path)));
        }
        self.save(cache)
    }
}

/// Whether a rollout or an install may still use files that the cluster file no longer asks for.
pub fn may_use_older_files(db: &Db, folder: &Folder) -> Result<bool> {
    let rows = overview::rows(db, folder, text::unix_now())?;
    let is_setting_up = |row: &overview::Row| row.is_provisioning || row.state == State::Pending;
    Ok(steps::last_due(db)? > 0 || rows.iter().any(is_setting_up))
}
