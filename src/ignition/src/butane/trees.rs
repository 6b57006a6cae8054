//! Turns Butane's `trees` into files, directories and links.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use glowplug_base::sys::files;

use super::local::Files;
use crate::model::{Config, Json, Key, Node, Part, Section, Storage, Tree};
use crate::problems::At;
use crate::resource::{self, MAX_CONFIG_BYTES};
use crate::validate::clean_path;

type List = Key<Storage, Vec<Node>>;

pub fn add(files: &Files<'_>, top: &At<'_, Config>, storage: &mut Storage) {
    let trees = top.get(Config::storage).each(Storage::trees);
    if !trees.is_empty() {
        let mut nodes = Nodes::of(storage);
        for tree in trees {
            tree.check(Tree::local, add_tree(files, &tree, &mut nodes));
        }
    }
}

/// Adds a node for everything in the tree. An entry in `files` or `links` with the same path may
/// add attributes to such a node.
fn add_tree(local: &Files<'_>, tree: &Tree, nodes: &mut Nodes<'_>) -> Result<()> {
    ensure!(!tree.local.is_empty(), "this is required");
    let (source, base) = (
        local.path(&tree.local)?,
        tree.path.as_deref().unwrap_or("/"),
    );
    ensure!(source.is_dir(), "{} is not a folder", source.display());
    ensure!(
        base.starts_with('/') || base.is_empty(),
        "the tree's path is not absolute"
    );
    let mut pending = vec![source.clone()];
    while let Some(path) = pending.pop() {
        let reading = || format!("reading {}", path.display());
        (local.note)(&path);
        let metadata = fs::symlink_metadata(&path).with_context(reading)?;
        let (list, mode, fields) = if metadata.is_dir() || path == source {
            fs::read_dir(&path).with_context(reading)?;
            pending.extend(files::entries(&path).into_iter().rev());
            if tree.dir_mode.is_none() && tree.user.is_blank() && tree.group.is_blank() {
                continue;
            }
            (
                Storage::directories,
                tree.dir_mode.or(Some(0o755)),
                Node::default(),
            )
        } else if metadata.is_symlink() {
            let link = Node::default().with(Node::target, utf8(&fs::read_link(&path)?)?);
            (Storage::links, None, link)
        } else {
            let (default_mode, file) = file(&path, &metadata, local.may_compress)?;
            (Storage::files, tree.file_mode.or(Some(default_mode)), file)
        };
        let destination = clean_path(&format!("{base}/{}", utf8(path.strip_prefix(&source)?)?));
        let entry = nodes.entry(list, &destination, tree);
        ensure!(
            entry.if_present(Node::target).is_none() && entry.contents.source.is_none(),
            "{destination:?} already has contents or a target from another entry"
        );
        entry.merge(vec![fields]);
        entry.mode = entry.mode.or(mode);
    }
    Ok(())
}

/// Returns the file's default mode, and a node that holds only the file's contents.
fn file(path: &Path, metadata: &fs::Metadata, may_compress: bool) -> Result<(i64, Node)> {
    ensure!(
        metadata.is_file(),
        "{} is neither a file, a folder nor a link",
        path.display()
    );
    let is_program = metadata.permissions().mode() & 0o111 != 0;
    let contents = resource::embed(&files::read(path, MAX_CONFIG_BYTES)?, may_compress);
    let node = Node::default().with(Node::contents, contents);
    Ok((if is_program { 0o755 } else { 0o644 }, node))
}

fn utf8(path: &Path) -> Result<&str> {
    path.to_str()
        .with_context(|| format!("the name {} is not UTF-8", path.display()))
}

/// A config's storage, with the position of each file, directory and link in its list.
struct Nodes<'a> {
    storage: &'a mut Storage,
    positions: HashMap<(&'static str, String), usize>,
}

impl<'a> Nodes<'a> {
    fn of(storage: &'a mut Storage) -> Self {
        let mut positions = HashMap::new();
        for list in [Storage::files, Storage::directories, Storage::links] {
            let key = |node: &Node| (list.name.json, node.path.clone());
            positions.extend((list.get)(storage).iter().map(key).zip(0..));
        }
        Self { storage, positions }
    }

    /// Returns the node at `path`, and creates it if needed. Only a new node gets the tree's owner.
    fn entry(&mut self, list: List, path: &str, tree: &Tree) -> &mut Node {
        let entries = (list.get_mut)(self.storage);
        let key = (list.name.json, path.to_owned());
        let position = *self.positions.entry(key).or_insert_with(|| {
            let mut entry = Node::default().with(Node::path, path);
            (entry.user, entry.group) = (tree.user.clone(), tree.group.clone());
            entries.push(entry);
            entries.len() - 1
        });
        &mut entries[position]
    }
}
