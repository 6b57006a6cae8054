//! Copies of the files that an upgrade replaces, from which it goes back, even after a crash.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::node::root;
use crate::sys::files;

#[derive(Deserialize, Serialize)]
pub struct Entry {
    pub path: PathBuf,
    /// Its mode and owner. None if there was no such file.
    was: Option<(u32, u32)>,
    /// The unit that reads it only at its start.
    pub restarts: Option<String>,
}

pub struct Journal {
    folder: PathBuf,
    pub entries: Vec<Entry>,
}

impl Journal {
    /// It has entries if an earlier upgrade did not finish.
    pub fn open(folder: &Path) -> Result<Self> {
        let mut journal = Self {
            folder: folder.to_owned(),
            entries: Vec::new(),
        };
        if let Some(index) = files::read_if_present(&journal.index(), 16 << 20)? {
            journal.entries = serde_json::from_slice(&index)
                .with_context(|| format!("{} is damaged; remove it", folder.display()))?;
        }
        Ok(journal)
    }

    fn index(&self) -> PathBuf {
        self.folder.join("index.json")
    }

    /// Called before the files change. One that it has already stays as it was then.
    pub fn keep(
        &mut self,
        paths: impl IntoIterator<Item = (PathBuf, Option<&'static str>)>,
    ) -> Result<()> {
        for (path, restarts) in paths {
            if self.entries.iter().any(|own| own.path == path) {
                continue;
            }
            let was = path
                .metadata()
                .ok()
                .map(|own| (own.mode() & 0o7777, own.uid()));
            if was.is_some() {
                files::copy(
                    &path,
                    &self.folder.join(self.entries.len().to_string()),
                    0o600,
                    None,
                )?;
            }
            let restarts = restarts.map(str::to_owned);
            self.entries.push(Entry {
                path,
                was,
                restarts,
            });
        }
        files::replace(&self.index(), &serde_json::to_vec(&self.entries)?, 0o600)
    }

    /// Puts back those that are `chosen`, the last first. It may be done again.
    pub fn undo(&self, chosen: impl Fn(&Entry) -> bool) -> Result<()> {
        for (number, entry) in self
            .entries
            .iter()
            .enumerate()
            .rev()
            .filter(|(_, own)| chosen(own))
        {
            let copy = self.folder.join(number.to_string());
            match entry.was {
                Some((mode, owner)) => {
                    files::copy(&copy, &entry.path, mode, root::givable(Some(owner)))?
                }
                None if entry.path.symlink_metadata().is_ok() => std::fs::remove_file(&entry.path)
                    .and_then(|()| files::sync_folder_of(&entry.path))
                    .with_context(|| format!("removing {}", entry.path.display()))?,
                None => {}
            }
        }
        Ok(())
    }

    /// Once its index is gone, nothing goes back.
    pub fn close(&mut self) -> Result<()> {
        if self.index().exists() {
            std::fs::remove_file(self.index())
                .and_then(|()| files::sync_folder_of(&self.index()))?;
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
        let [copies, old, new] = ["undo", "old", "new"].map(|name| folder.path().join(name));
        files::replace(&old, b"first", 0o750).unwrap();
        let mut journal = Journal::open(&copies).unwrap();
        for contents in [b"second", b"third!"] {
            journal
                .keep([(old.clone(), Some("a.service")), (new.clone(), None)])
                .unwrap();
            files::replace(&old, contents, 0o644).unwrap();
            files::replace(&new, contents, 0o644).unwrap();
        }
        let mut journal = Journal::open(&copies).unwrap();
        for _ in 0..2 {
            journal.undo(|_| true).unwrap();
            assert_eq!(std::fs::read(&old).unwrap(), b"first");
            assert_eq!(old.metadata().unwrap().mode() & 0o777, 0o750);
            assert!(!new.exists());
        }
        assert_eq!(journal.entries[0].restarts.as_deref(), Some("a.service"));
        journal.close().unwrap();
        assert!(Journal::open(&copies).unwrap().entries.is_empty() && !copies.exists());
    }
}
