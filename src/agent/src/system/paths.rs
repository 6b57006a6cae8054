//! Works out what must be at each path that differs between two configs. The old config's work is
//! first taken back, and the new one's is then done as Ignition would do it.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use tracing::warn;

use glowplug_base::hash::sha256;
use glowplug_base::sys::files;
use glowplug_ignition::resource::{self, Remote};

use super::accounts::Accounts;
use super::difference::{Difference, changed_paths};
use super::items::{Contents, PathItem, PathKind};
use super::path_state::{Attributes, PathState};
use crate::root::Root;
use crate::systemd::units;

/// What an upgrade has replaced is kept here, to be put back when the config no longer has its path.
pub const ORIGINALS_FOLDER: &str = "/etc/glowplug/originals";
/// Flatcar and Fedora CoreOS keep the image's own /etc under these folders.
const VENDOR_FOLDERS: [&str; 2] = ["/usr/share/flatcar", "/usr"];

pub type Writes = Vec<(String, PathState)>;

pub struct PathPlanner<'a> {
    pub root: &'a Root,
    pub difference: &'a Difference,
    pub accounts: &'a Accounts,
    pub remote: &'a Remote<'a>,
}

impl PathPlanner<'_> {
    /// Returns the writes in a safe order: removals from the inside out, then the rest from the
    /// outside in, and hard links last.
    pub fn writes(&self) -> Result<Writes> {
        let changed = changed_paths(&self.difference.old, &self.difference.new);
        let (mut originals, mut writes) = (Writes::new(), Writes::new());
        for &path in &changed {
            let state = self.plan(path, &changed, &mut originals);
            writes.extend(
                state
                    .context(path.to_owned())?
                    .map(|state| (path.to_owned(), state)),
            );
        }
        let dropin_folders = writes.iter().filter_map(|(path, state)| {
            let folder = path.rsplit_once('/')?.0;
            let is_of_unit = Path::new(folder).parent() == Some(units::FOLDER.as_ref());
            (*state == PathState::Absent && is_of_unit && !self.is_declared(folder))
                .then(|| (folder.to_owned(), PathState::Absent))
        });
        writes.append(&mut dropin_folders.collect());
        writes.sort_by_key(|(path, state)| {
            let depth = path.matches('/').count() as isize;
            match state {
                PathState::Absent => (0, -depth),
                PathState::HardLink(_) => (2, depth),
                _ => (1, depth),
            }
        });
        if !originals.is_empty() {
            let private = PathState::Directory(Attributes::root(0o700));
            originals.insert(0, (ORIGINALS_FOLDER.to_owned(), private));
        }
        Ok([originals, writes].concat())
    }

    fn is_declared(&self, path: &str) -> bool {
        self.difference.new.paths.contains_key(path)
    }

    /// Returns `None` if the path stays as it is.
    fn plan(
        &self,
        path: &str,
        changed: &BTreeSet<&str>,
        originals: &mut Writes,
    ) -> Result<Option<PathState>> {
        let Difference { old, new, .. } = self.difference;
        let backup_path = format!("{ORIGINALS_FOLDER}/{}", sha256(path.as_bytes()));
        let (present, backup) = (self.read(path)?, self.read(&backup_path)?);
        let base = match old.paths.get(path) {
            Some(item) => self.without(item, &present, self.original(path, &backup)?)?,
            None => present.clone(),
        };
        let Some(item) = new.paths.get(path) else {
            originals
                .extend((backup != PathState::Absent).then_some((backup_path, PathState::Absent)));
            return Ok((base != present).then_some(base));
        };
        let Some(wanted) = self.with(item, &base)? else {
            warn!("{path} is left out until a reinstall makes the account that owns it");
            return Ok(None);
        };
        let is_foreign = !old.paths.contains_key(path) && present != PathState::Absent;
        ensure!(
            !is_foreign || new.may_overwrite.contains(path) || keeps(item, &present, &wanted),
            "something else is already there; give it `overwrite: true`, or remove that"
        );
        if matches!(present, PathState::Directory(_)) && item.kind != PathKind::Directory {
            let mut inside = files::entries(&self.root.entry(path)?).into_iter();
            ensure!(
                inside
                    .all(|entry| changed.contains(&*format!("{path}/{}", files::name_of(&entry)))),
                "it is a folder with files that the old config did not make; move them away"
            );
        }
        originals.extend(is_foreign.then(|| (backup_path, present.clone())));
        Ok((wanted != present).then_some(wanted))
    }

    fn read(&self, path: &str) -> Result<PathState> {
        PathState::read(self.root, path)
    }

    /// Returns what was at the path before any config touched it, as far as that is known.
    fn original(&self, path: &str, backup: &PathState) -> Result<PathState> {
        let mut original = backup.clone();
        for folder in VENDOR_FOLDERS {
            if original == PathState::Absent && path.starts_with("/etc/") {
                original = self.read(&format!("{folder}{path}"))?;
            }
        }
        Ok(original)
    }

    /// Returns what would be at the path if the old config had not had this item.
    fn without(
        &self,
        item: &PathItem,
        present: &PathState,
        original: PathState,
    ) -> Result<PathState> {
        let (
            PathKind::File {
                contents: None,
                appended,
            },
            PathState::File(attributes, text),
        ) = (&item.kind, present)
        else {
            return Ok(original);
        };
        let (mut text, added) = (text.clone(), self.joined(appended)?);
        let starts = (0..=text.len()).rev();
        if let Some(start) = starts
            .into_iter()
            .find(|&at| text[at..].starts_with(&added))
        {
            text.drain(start..start + added.len());
        }
        Ok(match original {
            PathState::File(attributes, _) => PathState::File(attributes, text),
            _ if text.is_empty() => original,
            _ => PathState::File(*attributes, text),
        })
    }

    /// Returns what Ignition would make of `base`, or `None` if the owner does not exist.
    fn with(&self, item: &PathItem, base: &PathState) -> Result<Option<PathState>> {
        let owned = |default: Attributes| {
            let user = item.user.as_ref().map(|user| self.accounts.user_id(user));
            let group = item
                .group
                .as_ref()
                .map(|group| self.accounts.group_id(group));
            Some(Attributes {
                mode: item.mode.unwrap_or(default.mode),
                user: user.unwrap_or(Some(default.user))?,
                group: group.unwrap_or(Some(default.group))?,
            })
        };
        Ok(match (&item.kind, base) {
            (PathKind::File { contents, appended }, _) => {
                let (attributes, start) = match (contents, base) {
                    (None, PathState::File(attributes, text)) => (*attributes, text.clone()),
                    _ => (Attributes::root(0o644), self.joined(contents.as_slice())?),
                };
                let text = [start, self.joined(appended)?].concat();
                owned(attributes).map(|attributes| PathState::File(attributes, text))
            }
            (PathKind::Directory, PathState::Directory(attributes)) => {
                owned(*attributes).map(PathState::Directory)
            }
            (PathKind::Directory, _) => owned(Attributes::root(0o755)).map(PathState::Directory),
            (PathKind::SymbolicLink(target), _) => owned(Attributes::root(Attributes::LINK_MODE))
                .map(|attributes| PathState::SymbolicLink(attributes, target.into())),
            (PathKind::HardLink(target), _) => Some(PathState::HardLink(target.clone())),
        })
    }

    fn joined(&self, parts: &[Contents]) -> Result<Vec<u8>> {
        let read = |part: &Contents| match part {
            Contents::Embedded(bytes) => Ok(bytes.clone()),
            Contents::Remote(source) if source.url().starts_with("http") => {
                resource::read(source, self.remote)
            }
            Contents::Remote(_) => bail!("a running machine fetches only http and https URLs"),
        };
        Ok(parts.iter().map(read).collect::<Result<Vec<_>>>()?.concat())
    }
}

/// Whether writing `wanted` loses nothing of what is present.
fn keeps(item: &PathItem, present: &PathState, wanted: &PathState) -> bool {
    match (present, wanted) {
        (PathState::File(_, old), PathState::File(_, new)) => {
            old == new || matches!(item.kind, PathKind::File { contents: None, .. })
        }
        (PathState::SymbolicLink(_, old), PathState::SymbolicLink(_, new)) => old == new,
        (PathState::Directory(_), PathState::Directory(_)) => true,
        _ => false,
    }
}
