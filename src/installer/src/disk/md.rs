//! Parses the version 1 superblock of an md array's member.

use std::ops::Range;

use anyhow::Result;

use super::signatures::MD_MAGIC;
use super::target::Target;

const SUPERBLOCK_BYTES: u64 = 4096;
const HAS_RECOVERY_OFFSET: u32 = 2;

pub struct Member {
    pub array_uuid: Vec<u8>,
    /// The array's name, without the name of the host that created it.
    pub array_name: String,
    /// The RAID level, where -1 means linear.
    pub level: i32,
    pub active_members: usize,
    /// The member's position in the array. A spare has a very high value.
    pub role: u16,
    /// Whether the member is still being rebuilt from the other members.
    pub is_rebuilding: bool,
    /// A counter that increases with each change to the array, so a member that dropped out has a
    /// lower value.
    pub events: u64,
    /// The minimum size of a partition or disk that replaces this member.
    pub min_bytes: u64,
    /// The byte range in which this member stores the array's data.
    pub data: Range<u64>,
}

pub fn member(target: &Target, range: &Range<u64>) -> Result<Option<Member>> {
    let len = range.end - range.start;
    for offset in [SUPERBLOCK_BYTES, 0, len.saturating_sub(8192) & !4095]
        .into_iter()
        .filter(|offset| offset + SUPERBLOCK_BYTES <= len)
    {
        if let Some(member) = parse(
            &target.read_at(range.start + offset, SUPERBLOCK_BYTES as usize)?,
            range,
        ) {
            return Ok(Some(member));
        }
    }
    Ok(None)
}

fn parse(block: &[u8], range: &Range<u64>) -> Option<Member> {
    let read_u32 =
        |offset: usize| u32::from_le_bytes(std::array::from_fn(|index| block[offset + index]));
    let read_sectors_as_bytes = |offset: usize| {
        u64::from_le_bytes(std::array::from_fn(|index| block[offset + index])).checked_mul(512)
    };
    if !block.starts_with(MD_MAGIC) || read_u32(4) != 1 {
        return None;
    }
    let start = range
        .start
        .checked_add(read_sectors_as_bytes(128)?)
        .filter(|&start| start < range.end)?;
    Some(Member {
        array_uuid: block[16..32].to_vec(),
        array_name: String::from_utf8_lossy(&block[32..64])
            .trim_end_matches('\0')
            .rsplit(':')
            .next()?
            .to_owned(),
        level: read_u32(72) as i32,
        active_members: read_u32(92) as usize,
        role: u16::from_le_bytes(
            *block
                .get(256 + 2 * read_u32(160) as usize..)?
                .first_chunk()?,
        ),
        is_rebuilding: read_u32(8) & HAS_RECOVERY_OFFSET != 0,
        events: u64::from_le_bytes(std::array::from_fn(|index| block[200 + index])),
        // With version 1.0 the superblock comes after the data.
        min_bytes: read_sectors_as_bytes(80)?
            .checked_add((start - range.start).max(2 * SUPERBLOCK_BYTES))?,
        data: start
            ..start
                .checked_add(read_sectors_as_bytes(136)?)?
                .min(range.end),
    })
}
