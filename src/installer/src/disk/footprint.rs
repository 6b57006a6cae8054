//! Tracks where the bytes of a disk or file are really stored, so that two names for the same bytes
//! can be detected.

use std::fs;
use std::ops::Range;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use super::inventory::{Device, Machine};
use super::ranges::overlap;

/// Limits recursion, because a loop device can be made to back itself. No real stack of devices is
/// this deep.
const MAX_DEPTH: usize = 16;

#[derive(Clone, Debug, PartialEq, Eq)]
enum Medium {
    /// A file, identified by its filesystem's device number and its inode.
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
    /// The exact location, traced down through partitions, loop devices and multipath devices, all
    /// of which keep bytes in order.
    exact: Span,
    /// The path of the file or device node that `exact` refers to.
    pub base: PathBuf,
    /// The underlying storage in which the exact location is unknown, such as an array's members or
    /// the filesystem that holds a file.
    underlying: Vec<Span>,
}

impl Span {
    fn overlaps(&self, other: &Self) -> bool {
        self.medium == other.medium && overlap(&self.range, &other.range)
    }
}

impl Footprint {
    /// Returns `None` if the path cannot be resolved.
    pub fn of(machine: &Machine, path: &Path) -> Option<Self> {
        Self::of_path(machine, path, 0)
    }

    /// Returns an empty footprint, for a device that no operation can refer to.
    pub fn unknown() -> Self {
        Self {
            exact: Span {
                medium: Medium::Device(0),
                range: 0..0,
            },
            base: PathBuf::new(),
            underlying: Vec::new(),
        }
    }

    fn of_path(machine: &Machine, path: &Path, depth: usize) -> Option<Self> {
        let metadata = fs::metadata(path).ok().filter(|_| depth < MAX_DEPTH)?;
        if metadata.file_type().is_block_device() {
            return Some(Self::of_device(
                machine,
                &machine.device(metadata.rdev())?,
                depth,
            ));
        }
        let exact = Span {
            medium: Medium::File(metadata.dev(), metadata.ino()),
            range: 0..metadata.len().max(1),
        };
        let underlying = spans(
            machine,
            &devices_under(machine, path, metadata.dev()),
            depth,
        );
        Some(Self {
            exact,
            base: path.to_owned(),
            underlying,
        })
    }

    fn of_device(machine: &Machine, device: &Device, depth: usize) -> Self {
        let lower = |lower: &Device| Self::of_device(machine, lower, depth + 1);
        let backing = match (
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
        if let Some((lower, offset)) = backing {
            return lower.part(&(offset..offset + device.size()));
        }
        let first_path = machine
            .disks()
            .into_iter()
            .find(|other| other.is_path_to(device));
        let first_path = first_path.as_ref().unwrap_or(device);
        let exact = Span {
            medium: Medium::Device(first_path.number()),
            range: 0..device.size(),
        };
        Self {
            exact,
            base: first_path.path(),
            underlying: spans(machine, &device.members(), depth),
        }
    }

    /// Returns the footprint of `range`, which is relative to the start of this footprint.
    pub fn part(&self, range: &Range<u64>) -> Self {
        let (mut part, start) = (self.clone(), self.exact.range.start);
        part.exact.range = start.saturating_add(range.start)..start.saturating_add(range.end);
        part
    }

    /// Returns the byte range within `base`.
    pub fn range(&self) -> Range<u64> {
        self.exact.range.clone()
    }

    /// Whether both footprints cover the same bytes. The ends are compared in whole sectors,
    /// because a loop device drops a partial sector at the end of its file.
    pub fn is_same(&self, other: &Self) -> bool {
        let sectors =
            |footprint: &Self| (footprint.exact.range.start, footprint.exact.range.end / 512);
        self.exact.medium == other.exact.medium && sectors(self) == sectors(other)
    }

    /// Whether the footprints share bytes, or one is stored inside the other. Two files or volumes
    /// that merely use the same underlying device do not overlap.
    pub fn overlaps(&self, other: &Self) -> bool {
        let stores = |lower: &Self, upper: &Self| {
            upper
                .underlying
                .iter()
                .any(|span| span.overlaps(&lower.exact))
        };
        self.exact.overlaps(&other.exact) || stores(self, other) || stores(other, self)
    }
}

fn spans(machine: &Machine, devices: &[Device], depth: usize) -> Vec<Span> {
    let footprints = devices
        .iter()
        .map(|device| Footprint::of_device(machine, device, depth + 1));
    footprints
        .flat_map(|lower| lower.underlying.into_iter().chain([lower.exact]))
        .collect()
}

/// Returns the devices of the filesystem that holds `path`.
fn devices_under(machine: &Machine, path: &Path, number: u64) -> Vec<Device> {
    if let Some(device) = machine.device(number) {
        return vec![device];
    }
    // btrfs reports a virtual device number, and may span several devices.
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
        .and_then(|metadata| machine.device(metadata.rdev()))
        .map(|first| machine.btrfs_members(first))
        .unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn on_device(number: u64, range: Range<u64>, underlying: &[&Footprint]) -> Footprint {
        let underlying = underlying.iter().map(|lower| lower.exact.clone()).collect();
        Footprint {
            exact: Span {
                medium: Medium::Device(number),
                range,
            },
            base: PathBuf::new(),
            underlying,
        }
    }

    #[test]
    fn neighbours_on_one_disk_overlap_it_but_not_each_other() {
        let disk = on_device(1, 0..1000, &[]);
        let (first, second) = (disk.part(&(100..500)), disk.part(&(500..900)));
        let (volume, neighbour) = (
            on_device(2, 0..50, &[&first]),
            on_device(3, 0..50, &[&first]),
        );
        assert!(
            first.overlaps(&disk)
                && !first.overlaps(&second)
                && first.part(&(399..401)).overlaps(&second)
        );
        assert!(volume.overlaps(&disk) && first.overlaps(&volume));
        assert!(!volume.overlaps(&second) && !volume.overlaps(&neighbour));
    }
}
