//! What the planner must know about an image's partitions before the image is written.

use glowplug_ignition::model::Storage;

use super::section;
use crate::disk::gpt::Partition;
use crate::disk::volume::FilesystemRange;

pub struct Layout {
    /// The label of the root partition, which is the only one that may grow.
    pub root: &'static str,
    /// The subvolume that holds the root's files, if the root is btrfs.
    pub root_subvolume: Option<&'static str>,
    /// The labels of the other partitions that the system needs to boot.
    pub needed: &'static [&'static str],
    /// Pairs of partition label and filesystem format. Each filesystem has the same label as its
    /// partition.
    pub formats: &'static [(&'static str, &'static str)],
    /// The label of a filesystem that matches whichever format a config names.
    pub any_format: Option<&'static str>,
    /// The labels that must be unique among the machine's filesystems. Another filesystem with the
    /// root's label is never erased automatically, because it holds someone's data.
    pub unique_labels: &'static [&'static str],
    /// If a config creates filesystems with all of these labels, the first boot moves the whole
    /// system onto them through memory. A system that supports this also provides `BOOT_DISK`.
    pub moves_to: Option<&'static [&'static str]>,
    /// The only accounts whose numeric IDs are known at install time, when the system is not
    /// running.
    pub accounts: &'static [(&'static str, u32)],
}

impl Layout {
    /// Whether the first boot moves the system onto the filesystems that this config creates.
    pub fn is_moved_by(&self, config: &Storage) -> bool {
        let is_made = |label: &&str| section::recreates_label(config, label);
        self.moves_to
            .is_some_and(|labels| labels.iter().all(is_made))
    }

    /// Describes one of the image's partitions so that it can be mounted.
    pub fn part(&self, partition: &Partition) -> FilesystemRange {
        FilesystemRange::of_image(
            partition,
            self.root_subvolume.filter(|_| partition.label == self.root),
        )
    }
}
