//! Keeps copies of the files that an upgrade replaces, so that it can roll back even after a crash.
//!
//! A journal is open from before the cordon until after the uncordon, and has entries while there
//! are files to restore. An upgrade may open a journal that another release wrote, so an entry's
//! fields may only be added, and new ones need defaults.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use glowplug_base::sys::files;

use crate::root::{self, Root};
use crate::system::effects::Effects;
use crate::system::enablement::{self, Links};
use crate::system::path_state::{MAX_FILE_BYTES, PathState};

#[derive(Default, Deserialize, Serialize)]
pub struct Entry {
    pub path: PathBuf,
    /// The file's original mode and owner, or `None` if the file did not exist.
    was: Option<(u32, u32)>,
    /// The unit that must restart when the file is restored.
    pub restarts: Option<String>,
    /// `--root` does not apply to the file that `--config` names.
    #[serde(default)]
    is_outside_root: bool,
    /// What was at a path that may hold more than a file. A file's contents are in the copy.
    #[serde(default)]
    exact_state: Option<PathState>,
    /// The links that enable units. An entry that has these restores nothing else.
    #[serde(default)]
    unit_links: Option<Links>,
    /// What to stop and restart in a rollback. An entry that has these restores nothing.
    #[serde(default)]
    pub effects: Option<Effects>,
}

pub struct Journal {
    root: Root,
    folder: PathBuf,
    pub entries: Vec<Entry>,
}

impl Journal {
    /// Loads the journal. It is already open if an earlier upgrade did not finish.
    pub fn open(root: &Root, folder: &str) -> Result<Self> {
        let mut journal = Self {
            root: root.clone(),
            folder: root.path(folder)?,
            entries: Vec::new(),
        };
        if let Some(index) = files::read_if_present(&journal.index(), 16 << 20)? {
            journal.entries = serde_json::from_slice(&index)
                .with_context(|| format!("{} is damaged; remove it", journal.folder.display()))?;
        }
        Ok(journal)
    }

    fn index(&self) -> PathBuf {
        self.folder.join("index.json")
    }

    fn ready_mark(&self) -> PathBuf {
        self.folder.join("must-be-ready")
    }

    fn write_index(&self) -> Result<()> {
        files::replace(&self.index(), &serde_json::to_vec(&self.entries)?, 0o600)
    }

    pub fn is_open(&self) -> bool {
        self.index().exists()
    }

    /// Whether the Node counted as ready before the unfinished upgrade, which may have made it
    /// unready.
    pub fn must_be_ready(&self) -> bool {
        self.is_open() && self.ready_mark().exists()
    }

    /// Opens the journal. Call this before cordoning the node.
    pub fn begin(&mut self, must_be_ready: bool) -> Result<()> {
        if !self.is_open() {
            files::remove_folder(&self.folder)?;
        }
        if must_be_ready {
            files::replace(&self.ready_mark(), b"", 0o600)?;
        }
        self.write_index()
    }

    /// Saves files before they change. Each path comes with the unit to restart. A file that is
    /// already in the journal keeps its first copy.
    pub fn save(
        &mut self,
        paths: impl IntoIterator<Item = (impl AsRef<Path>, Option<&'static str>)>,
    ) -> Result<()> {
        for (path, restarts) in paths {
            self.add(path.as_ref(), restarts, false)?;
        }
        self.write_index()
    }

    /// Saves whatever is at each path, be it a file, a folder or a link.
    pub fn save_exactly<'a>(&mut self, paths: impl Iterator<Item = &'a str>) -> Result<()> {
        for path in paths {
            let mut state = PathState::read(&self.root, path)?;
            if let PathState::File(_, contents) = &mut state {
                let copy = self.folder.join(self.entries.len().to_string());
                files::replace(&copy, &std::mem::take(contents), 0o600)?;
            }
            self.entries.push(Entry {
                path: path.into(),
                exact_state: Some(state),
                ..Entry::default()
            });
        }
        self.write_index()
    }

    pub fn save_unit_links(&mut self) -> Result<()> {
        self.entries.push(Entry {
            unit_links: Some(enablement::links(&self.root)?),
            ..Entry::default()
        });
        self.write_index()
    }

    pub fn save_effects(&mut self, effects: &Effects) -> Result<()> {
        self.entries.push(Entry {
            effects: Some(effects.clone()),
            ..Entry::default()
        });
        self.write_index()
    }

    pub fn save_outside_root(&mut self, path: &Path) -> Result<()> {
        self.add(path, None, true)?;
        self.write_index()
    }

    fn root_for(&self, is_outside_root: bool) -> &Root {
        if is_outside_root {
            &Root(None)
        } else {
            &self.root
        }
    }

    fn add(&mut self, path: &Path, restarts: Option<&str>, is_outside_root: bool) -> Result<()> {
        if self.entries.iter().any(|entry| entry.path == path) {
            return Ok(());
        }
        let source = self.root_for(is_outside_root).path(path)?;
        let metadata = source.metadata().ok();
        if metadata.is_some() {
            let copy = self.folder.join(self.entries.len().to_string());
            files::copy(&source, &copy, 0o600, None)?;
        }
        self.entries.push(Entry {
            path: path.to_owned(),
            was: metadata.map(|metadata| (metadata.mode() & 0o7777, metadata.uid())),
            restarts: restarts.map(str::to_owned),
            is_outside_root,
            ..Entry::default()
        });
        Ok(())
    }

    /// Restores the `chosen` entries in reverse order. This is safe to repeat.
    pub fn undo(&self, chosen: impl Fn(&Entry) -> bool) -> Result<()> {
        let numbered = self.entries.iter().enumerate().rev();
        for (number, entry) in numbered.filter(|(_, entry)| chosen(entry)) {
            let copy = self.folder.join(number.to_string());
            if let Some(links) = &entry.unit_links {
                enablement::restore_links(&self.root, links)?;
            }
            if let Some(mut state) = entry.exact_state.clone() {
                if let PathState::File(_, contents) = &mut state {
                    *contents = files::read(&copy, MAX_FILE_BYTES)?;
                }
                state.write(&self.root, &entry.path)?;
            }
            if entry.exact_state.is_some() || entry.path.as_os_str().is_empty() {
                continue;
            }
            let target = self.root_for(entry.is_outside_root).entry(&entry.path)?;
            match entry.was {
                Some((mode, owner)) => {
                    files::copy(&copy, &target, mode, root::owner_if_root(Some(owner)))?
                }
                None if target.symlink_metadata().is_ok() => std::fs::remove_file(&target)
                    .and_then(|()| files::sync_folder_of(&target))
                    .with_context(|| format!("removing {}", target.display()))?,
                None => {}
            }
        }
        Ok(())
    }

    /// Drops all entries, so that no file can be rolled back. The journal stays open.
    pub fn forget_files(&mut self) -> Result<()> {
        files::replace(&self.index(), b"[]", 0o600)?;
        self.entries.clear();
        Ok(())
    }

    pub fn close(&mut self) -> Result<()> {
        if self.is_open() {
            std::fs::remove_file(self.index())
                .and_then(|()| files::sync_folder_of(&self.index()))
                .with_context(|| format!("removing {}", self.index().display()))?;
        }
        self.entries.clear();
        files::remove_folder(&self.folder)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_later_run_puts_back_the_first_state_of_each_file() {
        let folder = tempfile::tempdir().unwrap();
        let root = Root(Some(folder.path().into()));
        let [copies, old, new] = ["undo", "old", "new"].map(|name| folder.path().join(name));
        files::replace(&old, b"first", 0o750).unwrap();
        let mut journal = Journal::open(&root, "/undo").unwrap();
        for contents in [b"second", b"third!"] {
            journal
                .save([("/old", Some("a.service")), ("/new", None)])
                .unwrap();
            files::replace(&old, contents, 0o644).unwrap();
            files::replace(&new, contents, 0o644).unwrap();
        }
        let mut journal = Journal::open(&root, "/undo").unwrap();
        for _ in 0..2 {
            journal.undo(|_| true).unwrap();
            assert_eq!(std::fs::read(&old).unwrap(), b"first");
            assert_eq!(old.metadata().unwrap().mode() & 0o777, 0o750);
            assert!(!new.exists());
        }
        assert_eq!(journal.entries[0].restarts.as_deref(), Some("a.service"));
        journal.close().unwrap();
        assert!(!Journal::open(&root, "/undo").unwrap().is_open() && !copies.exists());
    }
}
