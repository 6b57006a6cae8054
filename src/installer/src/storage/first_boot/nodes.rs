//! What the installed system's files, folders and links do to a filesystem that it reuses.

use std::path::{Path, PathBuf};

use glowplug_ignition::model::{Node, Storage};

use super::{FirstBoot, Meaning};
use crate::disk::acts::{Act, Cause, Harm};
use crate::disk::volume::{self, Part};
use crate::storage::files;
use crate::storage::layers::{INSTALL, Layer};

impl FirstBoot {
    /// `overwrite` removes a whole folder, on the filesystem or above its mount point. Without it,
    /// a file that is there already stops the boot.
    pub(super) fn add_nodes(&mut self, config: &Storage, index: usize, meaning: Meaning) {
        let wanted = &config.filesystems[index];
        let here = |nodes: &'_ [Node], wanted: fn(&Node) -> bool| -> Vec<(String, PathBuf)> {
            let inside = |node: &Node| {
                let (home, path) = files::home_of(&config.filesystems, &node.path)?;
                (home == index).then(|| (node.path.clone(), path))
            };
            nodes
                .iter()
                .filter(|node| wanted(node))
                .filter_map(inside)
                .collect()
        };
        let lists = [&config.directories, &config.files, &config.links];
        let [mut removed, files, links] = lists.map(|nodes| here(nodes, |node| node.overwrite));
        let new = here(&config.files, |file| {
            !file.overwrite && file.contents.source.is_some()
        });

        // A disk that the install has not taken is mounted only for the sake of something kept.
        let may_look = matches!(meaning.layer, Layer::OnDisk(INSTALL, _)) || !self.kept.is_empty();
        let is_asked = [&removed, &files, &links, &new]
            .iter()
            .any(|nodes| !nodes.is_empty());
        let extent = self
            .disks
            .extent(meaning.layer)
            .filter(|_| may_look && is_asked);
        let seen = extent.and_then(|extent| {
            let look = |volume: &volume::Volume| {
                let mut full = [&removed[..], &files, &links].concat();
                full.retain(|(_, path)| files::is_full_folder(volume, path));
                Ok((full, new.iter().find(|(_, path)| volume.exists(path))))
            };
            volume::inspect(
                &extent.disk,
                &Part::data(extent.range, &wanted.mount_options),
                look,
            )
            .ok()
        });
        if let Some((full, present)) = seen {
            removed = full;
            let failure = |(path, _): &(String, PathBuf)| {
                format!("{path} already exists on the filesystem that is reused; set overwrite")
            };
            self.failures
                .extend(present.filter(|_| meaning.is_sure).map(failure));
        }

        let is_above = |node: &&Node| {
            node.overwrite
                && wanted.path != node.path
                && Path::new(&wanted.path).starts_with(&node.path)
        };
        let above = lists
            .into_iter()
            .flatten()
            .filter(is_above)
            .map(|node| &node.path);
        for path in removed.iter().map(|(path, _)| path).chain(above) {
            self.add_removal(path, meaning.layer);
        }
    }

    fn add_removal(&mut self, path: &str, layer: Layer) {
        let (cause, what) = (
            Cause::FirstBoot("overwrite of a folder"),
            format!("all under {path}"),
        );
        self.acts.push(Act::new(
            Harm::Format,
            cause,
            what,
            self.disks.beneath(layer),
        ));
    }
}
