//! What planning must know of an image's partitions before it has been written.

use glowplug_ignition::model::Storage;

use crate::disk::gpt::Partition;
use crate::disk::volume::Part;

pub struct Layout {
    /// The label of the one partition that may grow.
    pub root: &'static str,
    /// Where the root's files lie, if it is btrfs.
    pub root_subvolume: Option<&'static str>,
    /// The others without which the system does not boot.
    pub needed: &'static [&'static str],
    /// Labels, and the filesystems there, which are labelled alike.
    pub formats: &'static [(&'static str, &'static str)],
    /// The label of a filesystem for which a config may name any format.
    pub any_format: Option<&'static str>,
    /// The labels that no second filesystem of the machine may have. One with the root's is never
    /// erased by itself, since it holds someone's data.
    pub unique_labels: &'static [&'static str],
    /// The labels of the filesystems that a config must make, for the first boot to move the whole
    /// system there through memory. Such a system has `BOOT_DISK` too.
    pub moves_to: Option<&'static [&'static str]>,
    /// With no live system, only these accounts' numbers are known.
    pub accounts: &'static [(&'static str, u32)],
}

impl Layout {
    /// Whether the first boot moves the system onto what this config makes.
    pub fn is_moved_by(&self, config: &Storage) -> bool {
        let is_made = |label: &&str| {
            config
                .filesystems
                .iter()
                .any(|it| it.label == *label && it.wipe_filesystem)
        };
        self.moves_to
            .is_some_and(|labels| labels.iter().all(is_made))
    }

    /// One of the image's partitions, for mounting.
    pub fn part(&self, partition: &Partition) -> Part {
        Part::of_image(
            partition,
            self.root_subvolume.filter(|_| partition.label == self.root),
        )
    }
}
