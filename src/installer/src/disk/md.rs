//! The superblock of a member of an md array, in version 1.

use std::ops::Range;

use anyhow::Result;

use super::signatures::MD_MAGIC;
use super::target::Target;

const BYTES: u64 = 4096;
const HAS_RECOVERY_OFFSET: u32 = 2;

pub struct Member {
    pub array_uuid: Vec<u8>,
    /// Without the name of the host that made it.
    pub array_name: String,
    /// -1 is linear.
    pub level: i32,
    pub active_members: usize,
    /// Its position in the array; spares have a very high one.
    pub role: u16,
    /// Whether it has yet to be filled from the others.
    pub is_rebuilding: bool,
    /// It grows with each change to the array, so a member that was left out has fewer.
    pub events: u64,
    /// What a partition or disk needs to take its place.
    pub least_bytes: u64,
    /// Where the array's bytes lie in it.
    pub data: Range<u64>,
}

pub fn member(target: &Target, range: &Range<u64>) -> Result<Option<Member>> {
    let len = range.end - range.start;
    for offset in [BYTES, 0, len.saturating_sub(8192) & !4095]
        .into_iter()
        .filter(|offset| offset + BYTES <= len)
    {
        if let Some(member) = parse(
            &target.read_at(range.start + offset, BYTES as usize)?,
            range,
        ) {
            return Ok(Some(member));
        }
    }
    Ok(None)
}

fn parse(block: &[u8], range: &Range<u64>) -> Option<Member> {
    let word = |at: usize| u32::from_le_bytes(std::array::from_fn(|index| block[at + index]));
    let bytes = |at: usize| {
        u64::from_le_bytes(std::array::from_fn(|index| block[at + index])).checked_mul(512)
    };
    if !block.starts_with(MD_MAGIC) || word(4) != 1 {
        return None;
    }
    let start = range
        .start
        .checked_add(bytes(128)?)
        .filter(|&start| start < range.end)?;
    Some(Member {
        array_uuid: block[16..32].to_vec(),
        array_name: String::from_utf8_lossy(&block[32..64])
            .trim_end_matches('\0')
            .rsplit(':')
            .next()?
            .to_owned(),
        level: word(72) as i32,
        active_members: word(92) as usize,
        role: u16::from_le_bytes(*block.get(256 + 2 * word(160) as usize..)?.first_chunk()?),
        is_rebuilding: word(8) & HAS_RECOVERY_OFFSET != 0,
        events: u64::from_le_bytes(std::array::from_fn(|index| block[200 + index])),
        // With version 1.0 the superblock comes after the data.
        least_bytes: bytes(80)?.checked_add((start - range.start).max(2 * BYTES))?,
        data: start..start.checked_add(bytes(136)?)?.min(range.end),
    })
}
