//! Where the node's files are: on this machine, or under `--root`.

use std::fs;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use glowplug_base::sys::files::{self, TemporaryFile};
use glowplug_cluster::kube::manifests;

use super::file::File;

/// The folder for state that must not survive a reboot.
pub const RUNTIME_FOLDER: &str = "/run/glowplug";
const MAX_FILE_BYTES: u64 = 4 << 20;
/// The kernel's limit on symbolic links in one path.
const MAX_LINKS: usize = 40;

#[derive(Clone)]
pub struct Root(pub Option<PathBuf>);

impl Root {
    /// Whether these are the running machine's own files, so that its services use them.
    pub fn is_live(&self) -> bool {
        self.0.is_none()
    }

    /// Resolves a path on the node to a real path. No symbolic link can lead out of the root.
    pub fn path(&self, absolute: impl AsRef<Path>) -> Result<PathBuf> {
        self.0.as_ref().map_or_else(
            || Ok(absolute.as_ref().to_owned()),
            |root| resolve(root, absolute.as_ref()),
        )
    }

    /// Resolves like `path`, but does not follow a final link, so that the link itself can be
    /// replaced or removed.
    pub(super) fn entry(&self, absolute: impl AsRef<Path>) -> Result<PathBuf> {
        let path = absolute.as_ref();
        Ok(self
            .path(files::folder_of(path))?
            .join(files::name_of(path)))
    }

    /// Reads a file. Returns `None` only if the name does not exist; a broken link is an error.
    pub(super) fn read_if_present(&self, absolute: &str) -> Result<Option<Vec<u8>>> {
        let limit = match absolute.starts_with(manifests::FOLDER) {
            true => manifests::MAX_BYTES,
            false => MAX_FILE_BYTES,
        };
        let contents = files::read_if_present(&self.path(absolute)?, limit)?;
        ensure!(
            contents.is_some() || !self.entry(absolute)?.is_symlink(),
            "it is a broken symbolic link"
        );
        // A parent folder may be a broken link too, for example to a disk that is not mounted yet.
        for folder in Path::new(absolute)
            .ancestors()
            .skip(1)
            .filter(|_| contents.is_none())
        {
            let is_dangling = self.entry(folder)?.is_symlink() && !self.path(folder)?.exists();
            ensure!(
                !is_dangling,
                "{} is a broken symbolic link",
                folder.display()
            );
        }
        Ok(contents)
    }

    /// Reads a file. An unreadable file counts as missing, so that it gets replaced.
    pub fn read(&self, absolute: &str) -> Option<Vec<u8>> {
        self.read_if_present(absolute).ok().flatten()
    }

    /// Whether the file already has the desired contents, mode and owner.
    pub(super) fn has(&self, file: &File) -> bool {
        self.has_mode_and_owner(&file.path, file.mode, file.owner)
            && self.read(&file.path) == file.contents
    }

    /// Whether the file has this mode and owner. A missing file passes.
    pub(super) fn has_mode_and_owner(&self, absolute: &str, mode: u32, owner: Option<u32>) -> bool {
        self.path(absolute)
            .ok()
            .and_then(|path| fs::metadata(path).ok())
            .is_none_or(|metadata| {
                metadata.mode() & 0o7777 == mode
                    && owner_if_root(owner).is_none_or(|owner| metadata.uid() == owner)
            })
    }

    /// Writes the files to disk under temporary names. `put` gives them their real names.
    pub(super) fn draft(&self, files: &[File]) -> Result<Vec<TemporaryFile>> {
        let draft = |file: &File| {
            let contents = file.contents.as_ref()?;
            Some(self.entry(&file.path).and_then(|path| {
                TemporaryFile::with_contents(&path, contents, file.mode, owner_if_root(file.owner))
            }))
        };
        files.iter().filter_map(draft).collect()
    }

    /// Removes the files that must not exist, and renames the drafts into place.
    pub(super) fn put(&self, files: &[File], drafts: Vec<TemporaryFile>) -> Result<()> {
        for file in files.iter().filter(|file| file.contents.is_none()) {
            let path = self.entry(&file.path)?;
            fs::remove_file(&path).with_context(|| format!("removing {}", path.display()))?;
        }
        files::publish_all(drafts)
    }

    /// Locks out other runs until the returned file is dropped.
    pub fn lock(&self, timeout: Duration) -> Result<fs::File> {
        let Some(folder) = &self.0 else {
            return self.lock_file(&Path::new(RUNTIME_FOLDER).join("node.lock"), timeout);
        };
        files::make_folders(folder)?;
        locked(fs::File::open(folder), timeout).with_context(|| folder.display().to_string())
    }

    pub(super) fn lock_file(&self, path: &Path, timeout: Duration) -> Result<fs::File> {
        let folder = files::folder_of(path);
        files::make_folders(folder)?;
        // Anyone who can open a file can lock it, so only root may open this one.
        let opened = fs::File::options()
            .append(true)
            .create(true)
            .mode(0o600)
            .open(path);
        locked(opened, timeout).with_context(|| folder.display().to_string())
    }
}

fn locked(opened: std::io::Result<fs::File>, timeout: Duration) -> Result<fs::File> {
    let file = opened?;
    files::lock(&file, timeout).map(|()| file)
}

/// Follows links as if `root` were `/`. Components that do not exist yet are kept as written.
fn resolve(root: &Path, path: &Path) -> Result<PathBuf> {
    let (mut inside, mut rest, mut links) = (PathBuf::new(), path.to_owned(), 0);
    loop {
        let mut components = rest.components();
        let Some(first) = components.next() else {
            return Ok(root.join(inside));
        };
        let mut next = components.as_path().to_owned();
        match first {
            Component::Normal(name) if root.join(&inside).join(name).is_symlink() => {
                links += 1;
                ensure!(
                    links <= MAX_LINKS,
                    "the symbolic links in the path {} form a loop under --root",
                    path.display()
                );
                next = fs::read_link(root.join(&inside).join(name))?.join(next);
            }
            Component::Normal(name) => inside.push(name),
            Component::ParentDir => drop(inside.pop()),
            Component::RootDir => inside.clear(),
            Component::CurDir | Component::Prefix(_) => {}
        }
        rest = next;
    }
}

/// Returns `owner` if this process may change a file's owner, which only root may. Other users can
/// only be working under `--root`.
pub fn owner_if_root(owner: Option<u32>) -> Option<u32> {
    owner.filter(|_| nix::unistd::geteuid().is_root())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn links_resolve_as_if_the_root_were_the_top() {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir(folder.path().join("etc")).unwrap();
        for (link, target) in [
            ("absolute", "/data/a"),
            ("up", "../../../data/b"),
            ("chain", "./absolute/../c"),
            ("ring", "/etc/ring"),
        ] {
            std::os::unix::fs::symlink(target, folder.path().join("etc").join(link)).unwrap();
        }
        let root = Root(Some(folder.path().into()));
        for (path, inside) in [
            ("/etc/absolute/x", "data/a/x"),
            ("/etc/up/x", "data/b/x"),
            ("/etc/chain", "data/c"),
        ] {
            assert_eq!(root.path(path).unwrap(), folder.path().join(inside));
        }
        assert_eq!(
            root.entry("/etc/chain").unwrap(),
            folder.path().join("etc/chain")
        );
        assert!(root.path("/etc/ring/x").is_err() && root.read_if_present("/etc/up").is_err());
    }
}
