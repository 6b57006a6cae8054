//! Where a disk's or a file's bytes really lie, so that two names for the same bytes can be told.

use std::fs;
use std::ops::Range;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use super::inventory::{Device, Machine};
use super::ranges::overlap;

/// Deeper than any real stack; a loop device can be made to lie on itself.
const MAX_DEPTH: usize = 16;

#[derive(Clone, Debug, PartialEq, Eq)]
enum Medium {
    /// By its filesystem and inode.
    File(u64, u64),
    Device(u64),
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Span {
    medium: Medium,
    range: Range<u64>,
}

#[derive(Clone, Debug)]
pub struct Footprint {
    /// Followed down through partitions, loop devices and second paths, which keep bytes in order.
    exact: Span,
    /// The file or device node of `exact`.
    pub base: PathBuf,
    /// What carries it at places that are not known: an array's members, or a file's filesystem.
    beneath: Vec<Span>,
}

impl Span {
    fn overlaps(&self, other: &Self) -> bool {
        self.medium == other.medium && overlap(&self.range, &other.range)
    }
}

impl Footprint {
    /// None for a path that leads nowhere.
    pub fn of(machine: &Machine, path: &Path) -> Option<Self> {
        Self::of_path(machine, path, 0)
    }

    /// Of a device that no act can name.
    pub fn unknown() -> Self {
        Self {
            exact: Span {
                medium: Medium::Device(0),
                range: 0..0,
            },
            base: PathBuf::new(),
            beneath: Vec::new(),
        }
    }

    fn of_path(machine: &Machine, path: &Path, depth: usize) -> Option<Self> {
        let found = fs::metadata(path).ok().filter(|_| depth < MAX_DEPTH)?;
        if found.file_type().is_block_device() {
            return Some(Self::of_device(
                machine,
                &machine.device(found.rdev())?,
                depth,
            ));
        }
        let exact = Span {
            medium: Medium::File(found.dev(), found.ino()),
            range: 0..found.len().max(1),
        };
        let beneath = spans(machine, &devices_under(machine, path, found.dev()), depth);
        Some(Self {
            exact,
            base: path.to_owned(),
            beneath,
        })
    }

    fn of_device(machine: &Machine, device: &Device, depth: usize) -> Self {
        let lower = |lower: &Device| Self::of_device(machine, lower, depth + 1);
        let in_order = match (
            device.offset_in_parent().zip(device.parent()),
            device.backing_file(),
        ) {
            (Some((offset, parent)), _) => Some((lower(&parent), offset)),
            (_, Some(file)) => {
                Self::of_path(machine, &file, depth + 1).zip(Some(device.offset_in_backing_file()))
            }
            _ if device.is_multipath() => device.members().first().map(|path| (lower(path), 0)),
            _ => None,
        };
        if let Some((lower, offset)) = in_order {
            return lower.part(&(offset..offset + device.size()));
        }
        let first = machine
            .disks()
            .into_iter()
            .find(|other| other.is_path_to(device));
        let first = first.as_ref().unwrap_or(device);
        let exact = Span {
            medium: Medium::Device(first.number()),
            range: 0..device.size(),
        };
        Self {
            exact,
            base: first.path(),
            beneath: spans(machine, &device.members(), depth),
        }
    }

    /// `range` counts from this one's start.
    pub fn part(&self, range: &Range<u64>) -> Self {
        let (mut part, start) = (self.clone(), self.exact.range.start);
        part.exact.range = start.saturating_add(range.start)..start.saturating_add(range.end);
        part
    }

    /// The bytes of `base`.
    pub fn range(&self) -> Range<u64> {
        self.exact.range.clone()
    }

    /// A loop device leaves out a file's last bytes, if they fill no sector.
    pub fn is_same(&self, other: &Self) -> bool {
        let sectors = |own: &Self| (own.exact.range.start, own.exact.range.end / 512);
        self.exact.medium == other.exact.medium && sectors(self) == sectors(other)
    }

    /// Two files or volumes that only share what lies beneath them do not overlap.
    pub fn overlaps(&self, other: &Self) -> bool {
        let carries = |lower: &Self, upper: &Self| {
            upper.beneath.iter().any(|span| span.overlaps(&lower.exact))
        };
        self.exact.overlaps(&other.exact) || carries(self, other) || carries(other, self)
    }
}

fn spans(machine: &Machine, devices: &[Device], depth: usize) -> Vec<Span> {
    let footprints = devices
        .iter()
        .map(|device| Footprint::of_device(machine, device, depth + 1));
    footprints
        .flat_map(|lower| lower.beneath.into_iter().chain([lower.exact]))
        .collect()
}

/// The devices of the filesystem that holds `path`.
fn devices_under(machine: &Machine, path: &Path, number: u64) -> Vec<Device> {
    if let Some(device) = machine.device(number) {
        return vec![device];
    }
    // btrfs reports a made-up number, and may span several devices.
    let path = path.canonicalize().unwrap_or_default();
    let mounts = machine
        .mounts()
        .into_iter()
        .filter(|mount| path.starts_with(&mount.point));
    let source = mounts
        .max_by_key(|mount| mount.point.components().count())
        .map(|mount| mount.source);
    let source = source
        .filter(|source| source.starts_with("/dev/"))
        .and_then(|source| fs::metadata(source).ok());
    source
        .and_then(|found| machine.device(found.rdev()))
        .map(|first| machine.btrfs_members(first))
        .unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn on(number: u64, range: Range<u64>, beneath: &[&Footprint]) -> Footprint {
        let beneath = beneath.iter().map(|lower| lower.exact.clone()).collect();
        Footprint {
            exact: Span {
                medium: Medium::Device(number),
                range,
            },
            base: PathBuf::new(),
            beneath,
        }
    }

    #[test]
    fn neighbours_on_one_disk_overlap_it_but_not_each_other() {
        let disk = on(1, 0..1000, &[]);
        let (first, second) = (disk.part(&(100..500)), disk.part(&(500..900)));
        let (volume, neighbour) = (on(2, 0..50, &[&first]), on(3, 0..50, &[&first]));
        assert!(
            first.overlaps(&disk)
                && !first.overlaps(&second)
                && first.part(&(399..401)).overlaps(&second)
        );
        assert!(volume.overlaps(&disk) && first.overlaps(&volume));
        assert!(!volume.overlaps(&second) && !volume.overlaps(&neighbour));
    }
}
