//! Keeps back the parts of a new config that only a reinstall can apply.

use std::collections::BTreeSet;
use std::path::Path;

use glowplug_ignition::model::{Config, Filesystem, Json, Node, Unit};

use super::os::flatcar::EXTENSIONS_PATH;

/// Returns the new config with the old one's disks, arrays, LUKS volumes and filesystems. If a
/// filesystem differs, its files and its mount unit stay as they are too. The files would otherwise
/// land on another filesystem, and the unit would fail the next boot. So does Flatcar's list of
/// extensions, because a machine that could not download a new one would never boot to roll it back.
pub fn applicable(old: &Config, new: &Config) -> Config {
    let mut config = new.clone();
    let (before, after) = (&old.storage, &mut config.storage);
    let only_in = |one: &'_ [Filesystem], other: &[Filesystem]| -> Vec<Filesystem> {
        let is_shared = |filesystem: &&Filesystem| {
            (other.iter()).any(|other| other.to_json() == filesystem.to_json())
        };
        let unshared = one.iter().filter(|filesystem| !is_shared(filesystem));
        unshared.cloned().collect()
    };
    let mut changed = only_in(&before.filesystems, &after.filesystems);
    changed.append(&mut only_in(&after.filesystems, &before.filesystems));

    let is_held_back = |node: &Node| {
        let mut mounts = changed.iter().map(|filesystem| &filesystem.path);
        mounts.any(|mount| mount.len() > 1 && Path::new(&node.path).starts_with(mount))
            || node.path == EXTENSIONS_PATH
    };
    keep_old(&before.files, &mut after.files, is_held_back);
    keep_old(&before.directories, &mut after.directories, is_held_back);
    keep_old(&before.links, &mut after.links, is_held_back);
    after.disks.clone_from(&before.disks);
    after.raid.clone_from(&before.raid);
    after.luks.clone_from(&before.luks);
    after.filesystems.clone_from(&before.filesystems);

    let lines = changed.iter().flat_map(|filesystem| {
        [
            format!("What={}", filesystem.device),
            format!("Where={}", filesystem.path),
        ]
    });
    let lines = BTreeSet::from_iter(lines);
    let mounts_changed = |unit: &&Unit| (unit.contents.lines()).any(|line| lines.contains(line));
    let units = old.systemd.units.iter().chain(&new.systemd.units);
    let names = BTreeSet::from_iter(units.filter(mounts_changed).map(|unit| &unit.name));
    keep_old(&old.systemd.units, &mut config.systemd.units, |unit| {
        names.contains(&unit.name)
    });
    config
}

fn keep_old<T: Clone>(old: &[T], new: &mut Vec<T>, is_held_back: impl Fn(&T) -> bool) {
    new.retain(|entry| !is_held_back(entry));
    new.extend(old.iter().filter(|entry| is_held_back(entry)).cloned());
}
