//! The rules of spec 2, and those of the converter that Flatcar uses to turn spec 2 into spec 3.1
//! at boot.

use std::collections::HashSet;

use super::common::{clean_path, require};
use super::nodes::{self, Entry, NodeKind};
use super::{disks, shared, units};
use crate::model::{
    Config, Disk, Filesystem, Key, Node, Part, Passwd, Section, Storage, Systemd, User,
};
use crate::problems::At;
use crate::version::Spec;

pub fn config(top: &At<'_, Config>, minor: u8) {
    let storage = top.get(Config::storage);
    shared::check(top, Spec::Legacy);
    top.get(Config::passwd)
        .each(Passwd::users)
        .iter()
        .for_each(creation);
    let disks = storage.each(Storage::disks);
    for partition in disks.iter().flat_map(|disk| disk.each(Disk::partitions)) {
        // Before spec 2.3, `start` and `size` count as set even when they are absent.
        if minor < 3 || partition.start.is_some() || partition.size.is_some() {
            partition.error(
                "Flatcar converts only partitions of spec 2.3 or later, with startMiB and sizeMiB",
            );
        }
    }
    let names = filesystems(&storage);
    let mut entries: Vec<_> = nodes::of(&storage)
        .map(|(kind, node)| entry(kind, node, &names))
        .collect();
    // The converter turns networkd units into plain files.
    let plain = Node::default();
    let network_units = top.get(Config::networkd).each(Systemd::units);
    for (path, at) in network_units.iter().flat_map(units::networkd) {
        let (kind, node) = (NodeKind::File, at.holding(&plain));
        entries.push(Entry { kind, path, node });
    }
    // Duplicates are allowed here, because the converter merges units that have the same name.
    let units = top.get(Config::systemd).each(Systemd::units);
    nodes::check(entries, &units::systemd(&units), Spec::Legacy);
}

/// Checks that a user's settings are either under `create` or beside it, but not both.
fn creation(user: &At<'_, User>) {
    fn refuse<T: Part>(user: &At<'_, User>, keys: &[Key<User, T>]) {
        const CONFLICTS_WITH_CREATE: &str =
            "this cannot be set beside create; move it under create";
        for &key in keys {
            user.error_if(user.is_set(key), key, CONFLICTS_WITH_CREATE);
        }
    }
    if let Some(create) = user.nested(User::create) {
        refuse(user, &[User::gecos]);
        refuse(user, &[User::groups]);
        refuse(user, &[User::home_dir]);
        refuse(
            user,
            &[User::no_create_home, User::no_log_init, User::no_user_group],
        );
        refuse(user, &[User::primary_group, User::shell]);
        refuse(user, &[User::system]);
        refuse(user, &[User::uid]);
        shared::account(&create);
    }
}

/// Checks a node and works out its full path. `names` lists the filesystems that are mounted
/// somewhere other than the root.
fn entry<'a>(kind: NodeKind, node: At<'a, Node>, names: &HashSet<&str>) -> Entry<'a> {
    require(&node, Node::filesystem);
    let (filesystem, path) = (node.filesystem.as_str(), &node.path);
    node.error_if(
        !path.starts_with('/'),
        Node::path,
        "an absolute path is required",
    );
    node.error_if(
        node.appends && node.overwrite,
        Node::overwrite,
        "this cannot be combined with append",
    );
    let mount_point = match filesystem {
        "oem" if names.contains(filesystem) => "/usr/share/oem".to_owned(),
        _ if names.contains(filesystem) => format!("/tmp/{filesystem}-ign"),
        _ => String::new(),
    };
    node.warn_if(
        mount_point.is_empty() && !matches!(filesystem, "root" | ""),
        Node::filesystem,
        "no filesystem of this config has that name, so Flatcar writes it on the root",
    );
    let path = clean_path(&format!("{mount_point}/{path}"));
    Entry { kind, path, node }
}

/// Checks the filesystems, and returns the names of those that are mounted somewhere other than the
/// root.
fn filesystems<'a>(storage: &At<'a, Storage>) -> HashSet<&'a str> {
    let (mut names, mut devices) = (HashSet::new(), HashSet::new());
    for entry in storage.each(Storage::filesystems) {
        let (name, has_path) = (
            entry.value.name.as_str(),
            entry.if_present(Filesystem::path).is_some(),
        );
        entry.error_if(
            has_path,
            Filesystem::path,
            "Flatcar converts only filesystems that have a mount",
        );
        let Some(mount) = entry.nested(Filesystem::mount) else {
            entry.error_if(!has_path, Filesystem::mount, "this is required");
            continue;
        };
        mount.error_if(
            !mount.has(Filesystem::format) && !disks::needs_format(&mount),
            Filesystem::format,
            "this is required",
        );
        disks::filesystem(&mount, Spec::Legacy);
        if let Some(create) = &mount.create {
            mount.error_if(
                !create.force,
                Filesystem::create,
                "Flatcar converts this only with force",
            );
            const CONFLICTS_WITH_CREATE: &str = "this cannot be set beside create";
            mount.error_if(
                mount.wipe_filesystem,
                Filesystem::wipe_filesystem,
                CONFLICTS_WITH_CREATE,
            );
            mount.error_if(
                !mount.options.is_empty(),
                Filesystem::options,
                CONFLICTS_WITH_CREATE,
            );
        }
        if name != "root" {
            names.insert(name);
            mount.error_if(
                !devices.insert(mount.value.device.as_str()),
                Filesystem::device,
                "another filesystem has this device",
            );
        }
    }
    names
}
