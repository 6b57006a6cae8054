//! Predicts what the config's files, folders and links do to a filesystem that the installed system
//! reuses.

use std::path::{Path, PathBuf};

use glowplug_ignition::model::{Node, Storage};

use super::{Candidate, FirstBoot};
use crate::disk::operations::{Cause, Impact, Operation};
use crate::disk::volume::{self, FilesystemRange};
use crate::storage::files;
use crate::storage::layers::{INSTALL, Layer};

impl FirstBoot {
    /// With `overwrite`, Ignition removes a whole folder, whether it is on the filesystem or above
    /// the mount point. Without `overwrite`, a file that already exists stops the boot.
    pub(super) fn add_nodes(&mut self, config: &Storage, index: usize, candidate: Candidate) {
        let wanted = &config.filesystems[index];
        let nodes_on_filesystem =
            |nodes: &'_ [Node], is_wanted: fn(&Node) -> bool| -> Vec<(String, PathBuf)> {
                let inside = |node: &Node| {
                    let (filesystem_index, path) =
                        files::filesystem_of(&config.filesystems, &node.path)?;
                    (filesystem_index == index).then(|| (node.path.clone(), path))
                };
                nodes
                    .iter()
                    .filter(|node| is_wanted(node))
                    .filter_map(inside)
                    .collect()
            };
        let lists = [&config.directories, &config.files, &config.links];
        let [mut removed, files, links] =
            lists.map(|nodes| nodes_on_filesystem(nodes, |node| node.overwrite));
        let new_files = nodes_on_filesystem(&config.files, |file| {
            !file.overwrite && file.contents.source.is_some()
        });

        // A disk that the install has not claimed is mounted only if there are kept partitions to
        // protect.
        let may_mount =
            matches!(candidate.layer, Layer::OnDisk(INSTALL, _)) || !self.kept.is_empty();
        let has_nodes_to_check = [&removed, &files, &links, &new_files]
            .iter()
            .any(|nodes| !nodes.is_empty());
        let extent = self
            .disks
            .extent(candidate.layer)
            .filter(|_| may_mount && has_nodes_to_check);
        let inspected = extent.and_then(|extent| {
            let inspector = |volume: &volume::Volume| {
                let mut non_empty = [&removed[..], &files, &links].concat();
                non_empty.retain(|(_, path)| files::is_non_empty_folder(volume, path));
                Ok((
                    non_empty,
                    new_files.iter().find(|(_, path)| volume.exists(path)),
                ))
            };
            volume::inspect(
                &extent.disk,
                &FilesystemRange::data(extent.range, &wanted.mount_options),
                inspector,
            )
            .ok()
        });
        if let Some((non_empty, existing)) = inspected {
            removed = non_empty;
            let failure = |(path, _): &(String, PathBuf)| {
                format!("{path} already exists on the filesystem that is reused; set overwrite")
            };
            self.failures
                .extend(existing.filter(|_| candidate.is_certain).map(failure));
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
            self.add_removal(path, candidate.layer);
        }
    }

    fn add_removal(&mut self, path: &str, layer: Layer) {
        let (cause, what) = (
            Cause::FirstBoot("overwrite of a folder"),
            format!("all under {path}"),
        );
        self.operations.push(Operation::new(
            Impact::Format,
            cause,
            what,
            self.disks.underlying(layer),
        ));
    }
}
