//! Files, folders and links on a snippet's filesystems, by Ignition's rules.

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use glowplug_base::sys::files::{entries, folder_of};
use glowplug_ignition::model::{Filesystem, Node, Owner, Storage};
use glowplug_ignition::resource::{self, Remote};

use super::layout::Layout;
use crate::disk::volume::{Attributes, Volume};

pub struct Item {
    /// As the config has it.
    pub name: String,
    /// Inside its filesystem.
    path: PathBuf,
    kind: ItemKind,
    overwrite: bool,
    mode: Option<u32>,
    owner: (Option<u32>, Option<u32>),
}

enum ItemKind {
    Folder,
    /// Without a source, a file that is there is kept, and these bytes are appended.
    File {
        bytes: Vec<u8>,
        has_source: bool,
    },
    Link(PathBuf),
    HardLink(PathBuf),
}

/// The items of each filesystem, in the order of writing, with all contents fetched.
pub fn plan(storage: &Storage, layout: &Layout, remote: &Remote<'_>) -> Result<Vec<Vec<Item>>> {
    let mut items: Vec<Vec<Item>> = storage.filesystems.iter().map(|_| Vec::new()).collect();
    let lists = [&storage.directories, &storage.files, &storage.links];
    for (list, node) in lists
        .iter()
        .enumerate()
        .flat_map(|(list, nodes)| nodes.iter().map(move |node| (list, node)))
    {
        let (home, item) =
            item(storage, layout, list, node, remote).with_context(|| node.path.clone())?;
        items[home].push(item);
    }
    for list in &mut items {
        list.sort_by_key(|item| {
            (
                matches!(item.kind, ItemKind::HardLink(_)),
                item.path.components().count(),
            )
        });
    }
    Ok(items)
}

fn item(
    storage: &Storage,
    layout: &Layout,
    list: usize,
    node: &Node,
    remote: &Remote<'_>,
) -> Result<(usize, Item)> {
    let (home, path) = require_home(storage, &node.path)?;
    let kind = match list {
        0 => ItemKind::Folder,
        1 => {
            let bytes = resource::file_contents(node, remote)?;
            ItemKind::File {
                bytes,
                has_source: node.contents.source.is_some(),
            }
        }
        _ if node.hard => ItemKind::HardLink(
            home_of(&storage.filesystems, &node.target)
                .filter(|(other, _)| *other == home)
                .context("a hard link's target must be on its own filesystem")?
                .1,
        ),
        _ => ItemKind::Link(node.target.clone().into()),
    };
    let has_attributes = storage.filesystems[home].format != "vfat";
    ensure!(
        has_attributes || matches!(kind, ItemKind::Folder | ItemKind::File { .. }),
        "vfat has no links"
    );
    let owner = (
        account(layout, &node.user)?.filter(|_| has_attributes),
        account(layout, &node.group)?.filter(|_| has_attributes),
    );
    Ok((
        home,
        Item {
            name: node.path.clone(),
            path,
            kind,
            overwrite: node.overwrite,
            mode: node
                .mode
                .filter(|_| has_attributes)
                .map(u32::try_from)
                .transpose()?,
            owner,
        },
    ))
}

/// Fails if a file lies on none of these filesystems, and so would land only in RAM.
pub fn check_files_last(storage: &Storage) -> Result<()> {
    let lists = [&storage.files, &storage.directories, &storage.links];
    for node in lists.into_iter().flatten() {
        require_home(storage, &node.path).with_context(|| node.path.clone())?;
    }
    Ok(())
}

fn require_home(storage: &Storage, path: &str) -> Result<(usize, PathBuf)> {
    home_of(&storage.filesystems, path).context(
        "it would land only in RAM, and be gone after the reboot: no filesystem of the snippets \
         has a path above it; add one, or move it to the installed system's config",
    )
}

/// The filesystem that is mounted deepest above `path`, and the path inside it.
pub fn home_of(filesystems: &[Filesystem], path: &str) -> Option<(usize, PathBuf)> {
    let mounted = filesystems.iter().enumerate().filter(|(_, filesystem)| {
        !filesystem.path.is_empty() && !matches!(filesystem.format.as_str(), "swap" | "none")
    });
    let inside = mounted.filter_map(|(index, filesystem)| {
        Some((
            index,
            Path::new("/").join(Path::new(path).strip_prefix(&filesystem.path).ok()?),
        ))
    });
    inside.min_by_key(|(_, inside)| inside.components().count())
}

fn account(layout: &Layout, owner: &Owner) -> Result<Option<u32>> {
    if owner.name.is_empty() {
        return Ok(owner.id.map(u32::try_from).transpose()?);
    }
    let known = layout
        .accounts
        .iter()
        .find(|(name, _)| *name == owner.name)
        .map(|(_, id)| Some(*id));
    known.with_context(|| {
        format!(
            "the number of the account {} is not known at install time; give its id",
            owner.name
        )
    })
}

pub fn is_full_folder(volume: &Volume, path: &Path) -> bool {
    volume
        .entry(path)
        .is_ok_and(|(_folder, path)| !path.is_symlink() && !entries(&path).is_empty())
}

impl Item {
    /// Whether writing it removes a folder with something in it. With no filesystem to look at,
    /// that is assumed of a folder.
    pub fn may_remove_a_folder(&self, volume: Option<&Volume>) -> bool {
        let is_full = |volume| is_full_folder(volume, &self.path);
        self.overwrite
            && self.path.file_name().is_some()
            && volume.map_or(matches!(self.kind, ItemKind::Folder), is_full)
    }

    /// Fails if what is at the item's path would make Ignition fail. Returns whether something
    /// stays there.
    pub fn check(&self, volume: &Volume) -> Result<bool> {
        let Some((_folder, path)) = volume.entry(&self.path).ok().filter(|_| !self.overwrite)
        else {
            return Ok(false);
        };
        let Ok(found) = fs::symlink_metadata(&path) else {
            return Ok(false);
        };
        let is_fine = match &self.kind {
            ItemKind::Folder => found.is_dir(),
            ItemKind::File { has_source, .. } => found.is_file() && !has_source,
            ItemKind::Link(target) => fs::read_link(&path).is_ok_and(|present| present == *target),
            ItemKind::HardLink(target) => volume.entry(target).is_ok_and(|(_folder, target)| {
                fs::symlink_metadata(target).is_ok_and(|other| other.ino() == found.ino())
            }),
        };
        if !is_fine {
            bail!(
                "{} already exists on the filesystem that is reused; set overwrite, or wipe_filesystem",
                self.name
            );
        }
        Ok(true)
    }

    pub fn write(&self, volume: &Volume) -> Result<()> {
        let stays = self.check(volume)?;
        volume.make_folder(folder_of(&self.path), Attributes::root(0o755))?;
        let write = || -> Result<()> {
            let (_folder, path) = volume.entry(&self.path)?;
            let is_top = self.path.file_name().is_none();
            match fs::symlink_metadata(&path) {
                Ok(found) if !stays && !is_top && found.is_dir() => fs::remove_dir_all(&path)?,
                Ok(_) if !stays && !is_top => fs::remove_file(&path)?,
                _ => {}
            }
            let default_mode = match &self.kind {
                ItemKind::HardLink(_) | ItemKind::Link(_) if stays => None,
                ItemKind::HardLink(target) => {
                    return Ok(volume
                        .entry(target)
                        .and_then(|(_folder, target)| fs::hard_link(target, &path))?);
                }
                ItemKind::Link(target) => {
                    std::os::unix::fs::symlink(target, &path).map(|()| None)?
                }
                ItemKind::Folder if stays || is_top => None,
                ItemKind::Folder => fs::create_dir(&path).map(|()| Some(0o755))?,
                ItemKind::File { bytes, .. } => {
                    fs::File::options()
                        .append(true)
                        .create(true)
                        .open(&path)?
                        .write_all(bytes)?;
                    (!stays).then_some(0o644)
                }
            };
            std::os::unix::fs::lchown(&path, self.owner.0, self.owner.1)?;
            match self.mode.or(default_mode) {
                Some(mode) if !matches!(self.kind, ItemKind::Link(_) | ItemKind::HardLink(_)) => {
                    Ok(fs::set_permissions(&path, Permissions::from_mode(mode))?)
                }
                _ => Ok(()),
            }
        };
        write().with_context(|| format!("writing {}", self.name))
    }
}
