//! Wipes the signatures that would cause old contents to be recognised, and then assembled or
//! mounted again.

use std::iter::once;
use std::ops::Range;

use anyhow::Result;

use super::ranges::without;
use super::signatures::CEPH_LABEL_COPIES;
use super::target::Target;

/// Covers the secondary LUKS header, which can be up to 4 MiB in, and all signatures near the start
/// of a device.
const START_BYTES: u64 = 5 << 20;
/// Covers the signatures at the end of a device: md, firmware RAID, ZFS and a backup GPT.
const END_BYTES: u64 = 2 << 20;
const BTRFS_COPIES: [u64; 2] = [64 << 20, 256 << 30];

/// Returns the parts of `range` that may hold signatures.
fn signature_ranges(range: &Range<u64>) -> Vec<Range<u64>> {
    // Ceph usually lives in an LVM logical volume, which starts 1 MiB into the device.
    let ceph = CEPH_LABEL_COPIES.map(|offset| offset..offset + (2 << 20));
    let from_start = once(0..START_BYTES)
        .chain(ceph)
        .chain(BTRFS_COPIES.map(|offset| offset..offset + 4096));
    let inside =
        from_start.map(|part| range.start + part.start..range.end.min(range.start + part.end));
    inside
        .chain(once(
            range.end.saturating_sub(END_BYTES).max(range.start)..range.end,
        ))
        .filter(|part| !part.is_empty())
        .collect()
}

/// Zeroes the signatures in `range`, without writing to any range in `protected`.
pub fn signatures(target: &Target, range: &Range<u64>, protected: &[Range<u64>]) -> Result<()> {
    without(signature_ranges(range), protected)
        .into_iter()
        .try_for_each(|part| target.zero(part))
}
