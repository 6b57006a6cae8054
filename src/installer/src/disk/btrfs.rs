//! Lets a btrfs filesystem be mounted while a copy of it is also mounted.
//!
//! Every install of a release has the same OEM filesystem ID, and kernels before 6.7 refuse to
//! mount a second filesystem with the same ID. While the filesystem is mounted, its superblocks get
//! a random ID, and the real ID is kept in `metadata_uuid`. The change is undone afterwards,
//! because GRUB may not support that field.

use std::ops::Range;

use anyhow::{Result, ensure};

use super::target::Target;

const SUPERBLOCK_OFFSETS: [u64; 3] = [64 << 10, 64 << 20, 256 << 30];
const SUPERBLOCK_BYTES: usize = 4096;
const FSID: Range<usize> = 0x20..0x30;
const MAGIC: Range<usize> = 0x40..0x48;
const CHECKSUM_TYPE: Range<usize> = 0xc4..0xc6;
const METADATA_UUID: Range<usize> = 0x23b..0x24b;
/// The METADATA_UUID flag is bit 10 of the incompatible features, given here as a byte offset and a
/// mask.
const HAS_METADATA_UUID: (usize, u8) = (0xbd, 1 << 2);

/// Runs `work` while the filesystem in `range` has a temporary, unique ID.
pub fn with_unique_id<T>(
    target: &Target,
    range: &Range<u64>,
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let original = target.read_at(range.start + SUPERBLOCK_OFFSETS[0], SUPERBLOCK_BYTES)?;
    if original[CHECKSUM_TYPE] != [0, 0] {
        // This module can only compute CRC32C, the checksum that Flatcar uses.
        return work();
    }
    let (flag_byte, flag) = HAS_METADATA_UUID;
    let random = fastrand::u128(..).to_le_bytes();
    edit_superblocks(target, range, |block| {
        if block[flag_byte] & flag == 0 {
            block.copy_within(FSID, METADATA_UUID.start);
        }
        block[flag_byte] |= flag;
        block[FSID].copy_from_slice(&random);
    })?;
    let outcome = work();
    edit_superblocks(target, range, |block| {
        block[flag_byte] &= original[flag_byte] | !flag;
        for field in [FSID, METADATA_UUID] {
            block[field.clone()].copy_from_slice(&original[field]);
        }
    })?;
    outcome
}

fn edit_superblocks(target: &Target, range: &Range<u64>, edit: impl Fn(&mut [u8])) -> Result<()> {
    target.sync()?;
    for offset in SUPERBLOCK_OFFSETS.map(|offset| range.start + offset) {
        if offset + SUPERBLOCK_BYTES as u64 > range.end {
            break;
        }
        let mut block = target.read_at(offset, SUPERBLOCK_BYTES)?;
        // The filesystem can be smaller than its partition.
        if block[MAGIC] != *b"_BHRfS_M" {
            continue;
        }
        ensure!(
            block[..4] == checksum(&block),
            "a btrfs superblock has a wrong checksum"
        );
        edit(&mut block);
        let sum = checksum(&block);
        block[..4].copy_from_slice(&sum);
        target.write_at(offset, &block)?;
    }
    target.sync()
}

fn checksum(block: &[u8]) -> [u8; 4] {
    const { crc::Crc::<u32>::new(&crc::CRC_32_ISCSI) }
        .checksum(&block[32..])
        .to_le_bytes()
}
