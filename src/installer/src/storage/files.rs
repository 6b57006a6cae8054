//! Writes files, folders and links to a snippet's filesystems, following Ignition's rules.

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
    /// The path as it appears in the config.
    pub name: String,
    /// The path within the item's filesystem.
    path: PathBuf,
    kind: ItemKind,
    overwrite: bool,
    mode: Option<u32>,
    owner: (Option<u32>, Option<u32>),
}

enum ItemKind {
    Folder,
    /// If the file has no source, an existing file is kept and `bytes` is appended to it.
    File {
        bytes: Vec<u8>,
        has_source: bool,
    },
    Link(PathBuf),
    HardLink(PathBuf),
}

/// Returns the items for each filesystem in the order in which they are written, with all contents
/// already fetched.
pub fn plan(storage: &Storage, layout: &Layout, remote: &Remote<'_>) -> Result<Vec<Vec<Item>>> {
    let mut items: Vec<Vec<Item>> = storage.filesystems.iter().map(|_| Vec::new()).collect();
    let lists = [&storage.directories, &storage.files, &storage.links];
    for (list, node) in lists
        .iter()
        .enumerate()
        .flat_map(|(list, nodes)| nodes.iter().map(move |node| (list, node)))
    {
        let (filesystem_index, item) =
            item(storage, layout, list, node, remote).with_context(|| node.path.clone())?;
        items[filesystem_index].push(item);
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
    let (filesystem_index, path) = require_filesystem(storage, &node.path)?;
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
            filesystem_of(&storage.filesystems, &node.target)
                .filter(|(other, _)| *other == filesystem_index)
                .context("a hard link's target must be on the same filesystem as the link")?
                .1,
        ),
        _ => ItemKind::Link(node.target.clone().into()),
    };
    let has_attributes = storage.filesystems[filesystem_index].format != "vfat";
    ensure!(
        has_attributes || matches!(kind, ItemKind::Folder | ItemKind::File { .. }),
        "vfat does not support links"
    );
    let owner = (
        account(layout, &node.user)?.filter(|_| has_attributes),
        account(layout, &node.group)?.filter(|_| has_attributes),
    );
    Ok((
        filesystem_index,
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

/// Fails if a file is on none of the snippets' filesystems, because it would be written only to
/// RAM.
pub fn check_files_persist(storage: &Storage) -> Result<()> {
    let lists = [&storage.files, &storage.directories, &storage.links];
    for node in lists.into_iter().flatten() {
        require_filesystem(storage, &node.path).with_context(|| node.path.clone())?;
    }
    Ok(())
}

fn require_filesystem(storage: &Storage, path: &str) -> Result<(usize, PathBuf)> {
    filesystem_of(&storage.filesystems, path).context(
        "it would land only in RAM, and be gone after the reboot: no filesystem of the snippets \
         is mounted at a parent path; add one, or move it to the installed system's config",
    )
}

/// Returns the index of the filesystem with the deepest mount point above `path`, and the path
/// within that filesystem.
pub fn filesystem_of(filesystems: &[Filesystem], path: &str) -> Option<(usize, PathBuf)> {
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
            "the numeric id of the account {} is not known at install time; give its id instead of its name",
            owner.name
        )
    })
}

pub fn is_non_empty_folder(volume: &Volume, path: &Path) -> bool {
    volume
        .entry(path)
        .is_ok_and(|(_folder, path)| !path.is_symlink() && !entries(&path).is_empty())
}

impl Item {
    /// Whether writing this item removes a non-empty folder. If there is no filesystem to inspect,
    /// a folder item that overwrites is assumed to do so.
    pub fn may_remove_a_folder(&self, volume: Option<&Volume>) -> bool {
        let is_non_empty = |volume| is_non_empty_folder(volume, &self.path);
        self.overwrite
            && self.path.file_name().is_some()
            && volume.map_or(matches!(self.kind, ItemKind::Folder), is_non_empty)
    }

    /// Fails if the existing entry at the item's path would make Ignition fail. Returns whether an
    /// existing entry is kept.
    pub fn check(&self, volume: &Volume) -> Result<bool> {
        let Some((_folder, path)) = volume.entry(&self.path).ok().filter(|_| !self.overwrite)
        else {
            return Ok(false);
        };
        let Ok(metadata) = fs::symlink_metadata(&path) else {
            return Ok(false);
        };
        let is_compatible = match &self.kind {
            ItemKind::Folder => metadata.is_dir(),
            ItemKind::File { has_source, .. } => metadata.is_file() && !has_source,
            ItemKind::Link(target) => {
                fs::read_link(&path).is_ok_and(|existing| existing == *target)
            }
            ItemKind::HardLink(target) => volume.entry(target).is_ok_and(|(_folder, target)| {
                fs::symlink_metadata(target).is_ok_and(|other| other.ino() == metadata.ino())
            }),
        };
        if !is_compatible {
            bail!(
                "{} already exists on the filesystem that is reused; set overwrite, or wipe_filesystem",
                self.name
            );
        }
        Ok(true)
    }

    pub fn write(&self, volume: &Volume) -> Result<()> {
        let keeps_existing = self.check(volume)?;
        volume.make_folder(folder_of(&self.path), Attributes::root(0o755))?;
        let write = || -> Result<()> {
            let (_folder, path) = volume.entry(&self.path)?;
            let is_root = self.path.file_name().is_none();
            match fs::symlink_metadata(&path) {
                Ok(metadata) if !keeps_existing && !is_root && metadata.is_dir() => {
                    fs::remove_dir_all(&path)?
                }
                Ok(_) if !keeps_existing && !is_root => fs::remove_file(&path)?,
                _ => {}
            }
            let default_mode = match &self.kind {
                ItemKind::HardLink(_) | ItemKind::Link(_) if keeps_existing => None,
                ItemKind::HardLink(target) => {
                    return Ok(volume
                        .entry(target)
                        .and_then(|(_folder, target)| fs::hard_link(target, &path))?);
                }
                ItemKind::Link(target) => {
                    std::os::unix::fs::symlink(target, &path).map(|()| None)?
                }
                ItemKind::Folder if keeps_existing || is_root => None,
                ItemKind::Folder => fs::create_dir(&path).map(|()| Some(0o755))?,
                ItemKind::File { bytes, .. } => {
                    fs::File::options()
                        .append(true)
                        .create(true)
                        .open(&path)?
                        .write_all(bytes)?;
                    (!keeps_existing).then_some(0o644)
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
