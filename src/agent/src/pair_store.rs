//! Stores a key and its certificate so that they change together.
//!
//! ```text
//! node.pem     -> .node/node.pem
//! node-key.pem -> .node/node-key.pem
//! .node        -> .node-4f1c9a02     the one link that is swapped
//! ```

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use glowplug_base::pki::leaf::Pair;
use glowplug_base::sys::files::{self, TemporaryFile};

use super::root::{self, Root};

pub const KEY_MODE: u32 = 0o600;

/// Where a certificate and its key are kept, and who owns the key.
#[derive(Clone, Copy)]
pub struct PairPaths {
    pub folder: &'static str,
    pub name: &'static str,
    pub owner: Option<u32>,
}

impl PairPaths {
    pub fn certificate(&self) -> String {
        format!("{}/{}", self.folder, self.file_names()[0])
    }

    pub fn key(&self) -> String {
        format!("{}/{}", self.folder, self.file_names()[1])
    }

    fn file_names(&self) -> [String; 2] {
        [
            format!("{}.pem", self.name),
            format!("{}-key.pem", self.name),
        ]
    }

    fn link_name(&self) -> String {
        format!(".{}", self.name)
    }
}

pub fn read(root: &Root, paths: &PairPaths) -> Option<Pair> {
    Some(Pair {
        certificate: root.read(&paths.certificate())?,
        key: root.read(&paths.key())?,
    })
}

/// Replaces a pair atomically: at every moment, both names lead to the old pair or both to the new.
pub fn replace(root: &Root, paths: &PairPaths, pair: &Pair) -> Result<()> {
    let folder = root.path(paths.folder)?;
    let links = paths
        .file_names()
        .map(|name| (folder.join(&name), Path::new(&paths.link_name()).join(name)));
    let unlinked: Vec<_> = links
        .iter()
        .filter(|(path, target)| fs::read_link(path).ok().as_ref() != Some(target))
        .collect();
    let switched = (|| {
        if !unlinked.is_empty() {
            // Regular files, such as the cfssl scripts leave, first become links to a copy of
            // themselves.
            if let Some(present) = read(root, paths) {
                switch(&folder, paths, &present)?;
            }
            files::make_folders(&folder)?;
            // Creating the next generation syncs this folder, so these links are on disk before the
            // swap.
            unlinked
                .iter()
                .try_for_each(|(path, target)| files::replace_link_unsynced(path, target))?;
        }
        switch(&folder, paths, pair)
    })();
    // The kubelet watches the links' targets, and reloads only when the old targets are removed.
    switched.and(sweep(&folder, paths))
}

fn switch(folder: &Path, paths: &PairPaths, pair: &Pair) -> Result<()> {
    let generation = PathBuf::from(format!("{}-{:08x}", paths.link_name(), fastrand::u32(..)));
    let [certificate, key] = paths
        .file_names()
        .map(|name| folder.join(&generation).join(name));
    files::publish_all(vec![
        TemporaryFile::with_contents(&certificate, &pair.certificate, 0o644, None)?,
        TemporaryFile::with_contents(&key, &pair.key, KEY_MODE, root::owner_if_root(paths.owner))?,
    ])?;
    files::replace_link(&folder.join(paths.link_name()), &generation)
}

/// Removes every generation but the current one.
pub fn sweep(folder: &Path, paths: &PairPaths) -> Result<()> {
    let current = fs::read_link(folder.join(paths.link_name()))
        .map(|target| folder.join(files::name_of(&target)))
        .ok();
    let is_generation = |path: &PathBuf| {
        let name = files::name_of(path);
        let suffix = name.strip_prefix(&format!("{}-", paths.link_name()));
        suffix.is_some_and(|suffix| {
            suffix.len() == 8 && suffix.bytes().all(|byte| byte.is_ascii_hexdigit())
        })
    };
    for old in files::entries(folder)
        .into_iter()
        .filter(is_generation)
        .filter(|path| Some(path) != current.as_ref())
    {
        fs::remove_dir_all(&old).with_context(|| format!("removing {}", old.display()))?;
    }
    Ok(())
}
