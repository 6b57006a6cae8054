//! Recognises what is on a disk or partition by its magic bytes.

use std::ops::Range;

use anyhow::Result;

use glowplug_decoders::piece::is_zeros;

use super::signatures::{self, Position, Signature};
use super::tag::Tag;
use super::target::Target;
use super::{md, ranges};

/// Lists the kinds of content found in a range of the disk, most significant first.
pub fn contents(target: &Target, range: Range<u64>) -> Result<Vec<&'static str>> {
    let len = range.end - range.start;
    let mut kinds = matching(target, &range, signatures::COMMON)?;
    if kinds.is_empty() {
        kinds = matching(target, &range, signatures::RARE)?;
    }
    // Ceph's tools put its data in an LVM volume group that is named after Ceph.
    if kinds.contains(&"LVM")
        && !kinds.contains(&"Ceph")
        && target
            .read_at(range.start, len.min(1 << 20) as usize)?
            .windows(6)
            .any(|text| text == b"\0ceph-" || text == b"\"ceph.")
    {
        kinds.push("Ceph");
    }
    // These formats end their first sector with the same signature as an MBR.
    if kinds
        .iter()
        .any(|name| matches!(*name, "GPT" | "vfat" | "ntfs" | "exfat" | "BitLocker"))
    {
        kinds.retain(|&name| name != "MBR");
    }
    Ok(kinds)
}

fn matching(
    target: &Target,
    range: &Range<u64>,
    signatures: &[Signature],
) -> Result<Vec<&'static str>> {
    const LONGEST_MAGIC: u64 = 32;
    let (len, mut kinds) = (range.end - range.start, Vec::new());
    for &(name, positions, magics) in signatures {
        let offsets = positions.iter().filter_map(|&position| match position {
            Position::Start(offset) => Some(offset).filter(|&offset| offset < len),
            Position::End { back, unit } => (len - len % unit).checked_sub(back),
        });
        for offset in offsets {
            let bytes = target.read_at(
                range.start + offset,
                (len - offset).min(LONGEST_MAGIC) as usize,
            )?;
            if !kinds.contains(&name) && magics.iter().any(|magic| bytes.starts_with(magic)) {
                kinds.push(name);
            }
        }
    }
    Ok(kinds)
}

/// Whether the range holds only zeros. Data near either end is found quickly, but a blank range has
/// to be read in full.
pub fn is_blank(target: &Target, range: &Range<u64>) -> Result<bool> {
    const STEP: u64 = 1 << 20;
    let last = range.end.saturating_sub(STEP).max(range.start);
    for offset in [last]
        .into_iter()
        .chain(range.clone().step_by(STEP as usize))
    {
        let bytes = target.read_at(offset, (range.end - offset).min(STEP) as usize)?;
        if !is_zeros(&bytes) {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Looks for a non-zero byte outside `ignored`, and returns the start of the MiB that contains it.
/// Reading all of a large disk takes hours, so this reads only the first two MiB, the last MiB, and
/// up to `samples` more that are evenly spread.
pub fn find_data(target: &Target, samples: u64, ignored: &[Range<u64>]) -> Result<Option<u64>> {
    const MIB: u64 = 1 << 20;
    let stride = target
        .size
        .div_ceil(samples.max(1))
        .max(1)
        .next_multiple_of(MIB);
    // If a partition table has been lost, its first partition would start at 1 MiB.
    let ends = [0, MIB, target.size.saturating_sub(MIB)];
    let spread = (stride..target.size).step_by(stride as usize);
    for start in ends.into_iter().chain(spread) {
        let sample = start..target.size.min(start + MIB);
        for part in ranges::without(Vec::from([sample]), ignored) {
            if !part.is_empty()
                && !is_zeros(&target.read_at(part.start, (part.end - part.start) as usize)?)
            {
                return Ok(Some(start));
            }
        }
    }
    Ok(None)
}

/// The most significant content of a range, with its label and UUID.
#[derive(Clone)]
pub struct Content {
    pub kind: &'static str,
    pub label: String,
    /// The UUID in lower-case hex, without hyphens.
    pub uuid: String,
}

pub fn identify(target: &Target, range: Range<u64>) -> Result<Option<Content>> {
    let kind = contents(target, range.clone())?.first().copied();
    kind.map(|kind| read_label_and_uuid(target, range, kind))
        .transpose()
}

/// Like `identify`, but ignores md RAID superblocks. A mirror's member with its superblock at the
/// end then shows what the mirror contains.
pub fn filesystem(target: &Target, range: Range<u64>) -> Result<Option<Content>> {
    let kind = contents(target, range.clone())?
        .into_iter()
        .find(|&kind| kind != "md RAID");
    kind.map(|kind| read_label_and_uuid(target, range, kind))
        .transpose()
}

fn read_label_and_uuid(
    target: &Target,
    range: Range<u64>,
    mut kind: &'static str,
) -> Result<Content> {
    let start = target.read_at(
        range.start,
        (range.end - range.start).min(68 << 10) as usize,
    )?;
    let field = |bytes: Range<usize>| start.get(bytes).unwrap_or_default();
    let text = |bytes: Range<usize>| {
        String::from_utf8_lossy(
            field(bytes)
                .split(|&byte| byte == 0)
                .next()
                .unwrap_or_default(),
        )
        .trim_end()
        .to_owned()
    };
    let (label, uuid) = match kind {
        "ext4" => (text(1144..1160), hex::encode(field(1128..1144))),
        "xfs" => (text(108..120), hex::encode(field(32..48))),
        "btrfs" => (text(65835..66091), hex::encode(field(65568..65584))),
        "swap" => (text(1052..1068), hex::encode(field(1036..1052))),
        "LUKS" => (text(24..72), text(168..208).replace('-', "")),
        "md RAID" => (
            md::member(target, &range)?
                .map(|member| member.array_name)
                .unwrap_or_default(),
            String::new(),
        ),
        "vfat" => {
            let id = if field(82..87) == b"FAT32" { 67 } else { 39 };
            (
                text(id + 4..id + 15),
                hex::encode(field(id..id + 4).iter().rev().copied().collect::<Vec<_>>()),
            )
        }
        _ => Default::default(),
    };
    // ext2, ext3 and ext4 share their magic bytes. Only ext4 has extents, 64-bit block numbers or
    // flexible block groups.
    if let ("ext4", &[compatible, _, _, _, low, high]) = (kind, field(1116..1122))
        && u16::from_le_bytes([low, high]) & 0x2c0 == 0
    {
        kind = if compatible & 4 == 0 { "ext2" } else { "ext3" };
    }
    Ok(Content { kind, label, uuid })
}

impl Content {
    pub fn is_table(&self) -> bool {
        matches!(self.kind, "GPT" | "MBR" | "a partition table")
    }

    pub fn has_tag(&self, tag: Tag, value: &str) -> bool {
        // udev does not create a by-label link from an array's name to its members.
        (tag == Tag::Label && self.label == value && self.kind != "md RAID")
            || (tag == Tag::Uuid && self.uuid.eq_ignore_ascii_case(&value.replace('-', "")))
    }
}

impl std::fmt::Display for Content {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let label = if self.label.is_empty() {
            String::new()
        } else {
            format!(" labelled {}", glowplug_base::text::excerpt(&self.label))
        };
        write!(out, "{}{label}", self.kind)
    }
}

/// Whether the first sector lists partitions and is not a GPT's protective or hybrid MBR.
pub fn has_mbr_partitions(target: &Target) -> Result<bool> {
    if target.size < 512 {
        return Ok(false);
    }
    let sector = target.read_at(0, 512)?;
    let types: Vec<u8> = sector[446..510].chunks(16).map(|entry| entry[4]).collect();
    Ok(sector.ends_with(b"\x55\xaa") && types != [0; 4] && !types.contains(&0xee))
}

/// Lists the primary and logical partitions of a disk that has an MBR and no GPT.
pub fn mbr_partitions(target: &Target) -> Result<Vec<(String, Range<u64>)>> {
    const MAX_TABLES: usize = 128;
    let (sector_size, mut partitions) = (target.sector_size.unwrap_or(512), Vec::new());
    let (mut next, mut extended) = (
        contents(target, 0..target.size)?
            .contains(&"MBR")
            .then_some(0),
        0,
    );
    for _ in 0..MAX_TABLES {
        let Some(table) = next.take().filter(|offset| offset + 512 <= target.size) else {
            break;
        };
        for entry in target.read_at(table + 446, 64)?.chunks(16) {
            let [start, len] = [8, 12].map(|field| {
                u64::from(u32::from_le_bytes(std::array::from_fn(|index| {
                    entry[field + index]
                }))) * sector_size
            });
            match entry[4] {
                0 | 0xee => {}
                0x05 | 0x0f | 0x85 => {
                    (next, extended) = (
                        Some(extended + start).filter(|&offset| offset > table),
                        if table == 0 { start } else { extended },
                    )
                }
                _ if len > 0 && table + start + len <= target.size => partitions.push((
                    format!(
                        "of type {:02x} ({})",
                        entry[4],
                        glowplug_base::text::size(len)
                    ),
                    table + start..table + start + len,
                )),
                _ => {}
            }
        }
    }
    Ok(partitions)
}
