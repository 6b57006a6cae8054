//! Ignition's rules for files, directories and links, which it calls nodes.

use std::collections::HashSet;

use super::common::{clean_path, require};
use crate::model::{Node, Owner, Section, Storage};
use crate::problems::At;
use crate::version::Spec;

#[derive(Clone, Copy, PartialEq)]
pub enum NodeKind {
    Directory,
    File,
    Link,
}

pub struct Entry<'a> {
    pub kind: NodeKind,
    /// The absolute path in the installed system.
    pub path: String,
    pub node: At<'a, Node>,
}

pub fn of<'a>(storage: &At<'a, Storage>) -> impl Iterator<Item = (NodeKind, At<'a, Node>)> {
    let lists = [
        (NodeKind::Directory, Storage::directories),
        (NodeKind::File, Storage::files),
        (NodeKind::Link, Storage::links),
    ];
    lists.into_iter().flat_map(|(kind, list)| {
        let nodes = storage.each(list).into_iter();
        nodes.map(move |node| (kind, node))
    })
}

pub fn check(entries: Vec<Entry<'_>>, unit_paths: &HashSet<String>, spec: Spec) {
    let directories: HashSet<_> = entries
        .iter()
        .filter(|entry| entry.kind == NodeKind::Directory)
        .map(|entry| entry.path.as_str())
        .collect();
    for Entry { kind, path, node } in &entries {
        node.error_if(
            unit_paths.contains(path),
            Node::path,
            "a unit of this config is written there too",
        );
        node.error_if(
            path == "/" && *kind != NodeKind::Directory,
            Node::path,
            "the path / can only be a directory",
        );
        node.error_if(
            path.contains('\0') || path.split('/').any(|name| name.len() > 255),
            Node::path,
            "a name in a path has at most 255 bytes, and no NUL",
        );
        attributes(node, spec);
        if *kind == NodeKind::Link {
            link(node, &directories);
        }
    }
    check_path_conflicts(entries);
}

fn check_path_conflicts(mut entries: Vec<Entry<'_>>) {
    // The sort below puts everything under a path directly after that path.
    entries.retain(|entry| entry.path.len() > 1);
    entries.sort_by(|left, right| left.path.split('/').cmp(right.path.split('/')));
    for pair in entries
        .windows(2)
        .filter(|pair| pair[0].path == pair[1].path)
    {
        pair[1]
            .node
            .error("this is a duplicate: another entry has its path; merge the two");
    }
    let mut leaf: Option<&Entry<'_>> = None;
    for entry in &entries {
        let is_above = |leaf: &&Entry<'_>| {
            let rest = entry.path.strip_prefix(&leaf.path);
            rest.is_some_and(|rest| rest.starts_with('/'))
        };
        let reason = match leaf.filter(is_above).map(|leaf| leaf.kind) {
            Some(NodeKind::Link) => {
                "it lies beneath a link of this config; name the link's target instead"
            }
            Some(_) => "it lies beneath a file of this config; make that a directory",
            None => {
                leaf = Some(entry).filter(|entry| entry.kind != NodeKind::Directory);
                continue;
            }
        };
        entry.node.get(Node::path).error(reason);
    }
}

fn attributes(entry: &At<'_, Node>, spec: Spec) {
    for key in [Node::user, Node::group] {
        let owner = entry.get(key);
        entry.error_if(
            owner.has(Owner::id) && owner.has(Owner::name),
            key,
            "give an id or a name, not both",
        );
    }
    if let Some(mode) = entry.mode {
        entry.error_if(
            !(0..=0o7777).contains(&mode),
            Node::mode,
            "a mode must be from 0 to 07777",
        );
        entry.warn_if(
            (0o1000..=0o7777).contains(&mode) && spec < Spec::V3(6), Node::mode,
            format_args!(
                "this is 0{mode:o} in octal, and Ignition drops setuid, setgid and sticky bits before spec 3.6"
            ),
        );
    }
}

fn link(link: &At<'_, Node>, directories: &HashSet<&str>) {
    require(link, Node::target);
    if link.hard {
        // Ignition joins a relative target to the link itself, not to its directory.
        let base = if link.target.starts_with('/') {
            ""
        } else {
            link.value.path.as_str()
        };
        let target = clean_path(&format!("{base}/{}", link.value.target.as_str()));
        link.error_if(
            directories.contains(target.as_str()),
            Node::target,
            "a hard link cannot lead to a directory",
        );
        link.warn_if(
            link.has(Node::user) || link.has(Node::group),
            Node::hard,
            "a hard link's owner is ignored",
        );
    }
}
