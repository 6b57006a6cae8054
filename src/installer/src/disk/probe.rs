//! Recognises what is on a disk or partition by its magic bytes.

use std::ops::Range;

use anyhow::Result;

use super::signatures::{self, At, Signature};
use super::tag::Tag;
use super::target::Target;
use super::{md, ranges};

/// The kinds of content found in a range of the disk, most telling first.
pub fn contents(target: &Target, range: Range<u64>) -> Result<Vec<&'static str>> {
    let len = range.end - range.start;
    let mut found = matching(target, &range, signatures::TELLING)?;
    if found.is_empty() {
        found = matching(target, &range, signatures::RARE)?;
    }
    // Ceph's own tools put its data in a volume group whose name says so.
    if found.contains(&"LVM")
        && !found.contains(&"Ceph")
        && target
            .read_at(range.start, len.min(1 << 20) as usize)?
            .windows(6)
            .any(|text| text == b"\0ceph-" || text == b"\"ceph.")
    {
        found.push("Ceph");
    }
    // These end their first sector as an MBR does.
    if found
        .iter()
        .any(|name| matches!(*name, "GPT" | "vfat" | "ntfs" | "exfat" | "BitLocker"))
    {
        found.retain(|&name| name != "MBR");
    }
    Ok(found)
}

fn matching(
    target: &Target,
    range: &Range<u64>,
    signatures: &[Signature],
) -> Result<Vec<&'static str>> {
    const LONGEST_MAGIC: u64 = 32;
    let (len, mut found) = (range.end - range.start, Vec::new());
    for &(name, places, magics) in signatures {
        let offsets = places.iter().filter_map(|&place| match place {
            At::Start(offset) => Some(offset).filter(|&offset| offset < len),
            At::End { back, unit } => (len - len % unit).checked_sub(back),
        });
        for offset in offsets {
            let bytes = target.read_at(
                range.start + offset,
                (len - offset).min(LONGEST_MAGIC) as usize,
            )?;
            if !found.contains(&name) && magics.iter().any(|magic| bytes.starts_with(magic)) {
                found.push(name);
            }
        }
    }
    Ok(found)
}

/// Whether the range holds only zeros. Data near either end is found at once; a blank range is read
/// whole.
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

/// Where the disk has a byte that is not zero, outside `ignored`. Reading a large disk whole takes
/// hours, so this reads its first and last MiB and up to `samples` more, evenly spread. The answer is
/// the start of that MiB.
pub fn find_data(target: &Target, samples: u64, ignored: &[Range<u64>]) -> Result<Option<u64>> {
    const MIB: u64 = 1 << 20;
    let stride = target
        .size
        .div_ceil(samples.max(1))
        .max(1)
        .next_multiple_of(MIB);
    // The first partition of a table that is gone would start at 1 MiB.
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

fn is_zeros(bytes: &[u8]) -> bool {
    bytes.iter().fold(0, |any, byte| any | byte) == 0
}

/// The most telling content of a range, with its names.
#[derive(Clone)]
pub struct Found {
    pub kind: &'static str,
    pub label: String,
    /// In lower-case hex, with no hyphens.
    pub uuid: String,
}

pub fn identify(target: &Target, range: Range<u64>) -> Result<Option<Found>> {
    let kind = contents(target, range.clone())?.first().copied();
    kind.map(|kind| with_names(target, range, kind)).transpose()
}

/// The same, but a mirror's member whose superblock lies at its end shows what the mirror holds.
pub fn filesystem(target: &Target, range: Range<u64>) -> Result<Option<Found>> {
    let kind = contents(target, range.clone())?
        .into_iter()
        .find(|&kind| kind != "md RAID");
    kind.map(|kind| with_names(target, range, kind)).transpose()
}

fn with_names(target: &Target, range: Range<u64>, mut kind: &'static str) -> Result<Found> {
    let start = target.read_at(
        range.start,
        (range.end - range.start).min(68 << 10) as usize,
    )?;
    let field = |place: Range<usize>| start.get(place).unwrap_or_default();
    let text = |place: Range<usize>| {
        String::from_utf8_lossy(
            field(place)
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
    // The three share their magic. Extents, 64-bit numbers and flexible groups came with ext4.
    if let ("ext4", &[compatible, _, _, _, low, high]) = (kind, field(1116..1122))
        && u16::from_le_bytes([low, high]) & 0x2c0 == 0
    {
        kind = if compatible & 4 == 0 { "ext2" } else { "ext3" };
    }
    Ok(Found { kind, label, uuid })
}

impl Found {
    pub fn is_table(&self) -> bool {
        matches!(self.kind, "GPT" | "MBR" | "a partition table")
    }

    pub fn bears(&self, tag: Tag, value: &str) -> bool {
        // udev gives a member no link by its array's name.
        (tag == Tag::Label && self.label == value && self.kind != "md RAID")
            || (tag == Tag::Uuid && self.uuid.eq_ignore_ascii_case(&value.replace('-', "")))
    }
}

impl std::fmt::Display for Found {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let label = if self.label.is_empty() {
            String::new()
        } else {
            format!(" labelled {}", glowplug_base::text::excerpt(&self.label))
        };
        write!(out, "{}{label}", self.kind)
    }
}

/// Whether the first sector lists partitions, and is not the protective or hybrid MBR of a GPT.
pub fn has_mbr_partitions(target: &Target) -> Result<bool> {
    if target.size < 512 {
        return Ok(false);
    }
    let sector = target.read_at(0, 512)?;
    let types: Vec<u8> = sector[446..510].chunks(16).map(|entry| entry[4]).collect();
    Ok(sector.ends_with(b"\x55\xaa") && types != [0; 4] && !types.contains(&0xee))
}

/// The primary and logical partitions of a disk that has an MBR and no GPT.
pub fn mbr_partitions(target: &Target) -> Result<Vec<(String, Range<u64>)>> {
    const MAX_TABLES: usize = 128;
    let (sector_size, mut found) = (target.sector_size.unwrap_or(512), Vec::new());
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
            let [start, len] = [8, 12].map(|at| {
                u64::from(u32::from_le_bytes(std::array::from_fn(|index| {
                    entry[at + index]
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
                _ if len > 0 && table + start + len <= target.size => found.push((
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
    Ok(found)
}
