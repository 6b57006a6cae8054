//! Removes the marks by which old contents would be recognised, and assembled or mounted again.

use std::iter::once;
use std::ops::Range;

use anyhow::Result;

use super::ranges::without;
use super::signatures::CEPH_LABEL_COPIES;
use super::target::Target;

/// Covers LUKS's second header at up to 4 MiB, and every format's marks near the start.
const START_BYTES: u64 = 5 << 20;
/// md, firmware RAID, ZFS and a backup GPT.
const END_BYTES: u64 = 2 << 20;
const BTRFS_COPIES: [u64; 2] = [64 << 20, 256 << 30];

/// Where the marks of whatever fills `range` may lie.
fn marked(range: &Range<u64>) -> Vec<Range<u64>> {
    // Ceph usually lies in a logical volume, which starts 1 MiB in.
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

/// No write enters a range in `spared`.
pub fn signatures(target: &Target, range: &Range<u64>, spared: &[Range<u64>]) -> Result<()> {
    without(marked(range), spared)
        .into_iter()
        .try_for_each(|part| target.zero(part))
}
