//! Reads and writes GUID partition tables. The `gpt` crate does the reading, but it renumbers
//! partitions when it writes. So this module does the writing: it copies unchanged entries as they
//! are, and rebuilds only the headers.

use std::io::Cursor;
use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use gpt::disk::LogicalBlockSize;
use gpt::header::Header;
use uuid::Uuid;

use glowplug_base::text;

use super::tag::Tag;

/// The primary table must fit within this many bytes from the start of the disk.
pub const HEAD_BYTES: usize = 2 << 20;
const ENTRY_BYTES: u64 = 128;
pub const HEADER_BYTES: usize = 92;
pub const SYSTEM_PARTITION: Uuid = uuid::uuid!("c12a7328-f81f-11d2-ba4b-00a0c93ec93b");

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Partition {
    pub number: u32,
    pub label: String,
    pub kind: Uuid,
    pub guid: Uuid,
    pub attributes: u64,
    /// The partition's location, in bytes from the start of the disk.
    pub range: Range<u64>,
}

#[derive(Clone)]
pub struct Table {
    pub sector_size: u64,
    pub partitions: Vec<Partition>,
    header: Header,
    /// The partitions as they are recorded in `head`, before any changes.
    stored: Vec<Partition>,
    /// The raw bytes from the MBR to the end of the partition entries.
    head: Vec<u8>,
}

/// The bytes of a table's primary and backup copies, ready to be written to a disk.
pub struct EncodedTable {
    pub head: Vec<u8>,
    pub backup_offset: u64,
    pub backup: Vec<u8>,
}

impl Table {
    /// Parses the primary table from the first `HEAD_BYTES` of a disk, or from all of a smaller
    /// disk.
    pub fn parse(start: &[u8]) -> Result<Self> {
        let has_header = |offset: usize| start.get(offset..offset + 8) == Some(b"EFI PART");
        let block_size = match (has_header(512), has_header(4096)) {
            (true, _) => LogicalBlockSize::Lb512,
            (_, true) => LogicalBlockSize::Lb4096,
            _ => bail!("it has no GPT"),
        };
        let sector_size = block_size.as_u64();
        let mut reader = Cursor::new(start);
        let header = gpt::header::read_header_from_arbitrary_device(&mut reader, block_size)
            .context("its GPT header is damaged")?;
        let head_sectors = check_header(&header, sector_size, start.len())?;

        let entries = gpt::partition::file_read_partitions(&mut reader, &header, block_size)
            .context("its GPT entries are damaged")?;
        let mut partitions = Vec::new();
        for (number, entry) in entries
            .into_iter()
            .filter(|(_, entry)| !entry.part_type_guid.guid.is_nil())
        {
            ensure!(
                header.first_usable <= entry.first_lba
                    && entry.first_lba <= entry.last_lba
                    && entry.last_lba <= header.last_usable,
                "its partition {number} lies outside the usable area"
            );
            let range = entry.first_lba * sector_size..(entry.last_lba + 1) * sector_size;
            partitions.push(Partition {
                number,
                label: entry.name,
                kind: entry.part_type_guid.guid,
                guid: entry.part_guid,
                attributes: entry.flags,
                range,
            });
        }
        if let Some((first, second)) = overlapping(&partitions) {
            bail!("its partitions {first} and {second} overlap");
        }
        let head = start[..(head_sectors * sector_size) as usize].to_vec();
        Ok(Self {
            sector_size,
            stored: partitions.clone(),
            partitions,
            header,
            head,
        })
    }

    /// Parses the backup table from the last `HEAD_BYTES` of a disk.
    pub fn parse_backup(end: &[u8], sector_size: u64) -> Result<Self> {
        let (before, header) = end
            .split_at_checked(end.len().wrapping_sub(sector_size as usize))
            .context("it is too small")?;
        ensure!(
            patch_header(header.to_vec(), &[]) == header,
            "it has no backup GPT"
        );
        let read_u64 =
            |offset: usize| u64::from_le_bytes(std::array::from_fn(|index| header[offset + index]));
        let mut header = header.to_vec();
        header[HEADER_BYTES..].fill(0);
        let (backup_lba, entries_lba) = (read_u64(24), read_u64(72));
        let entry_bytes = backup_lba
            .checked_sub(entries_lba)
            .and_then(|sectors| sectors.checked_mul(sector_size));
        let entries = entry_bytes
            .and_then(|len| before.get(before.len().checked_sub(len as usize)?..))
            .context("its backup GPT is damaged")?;
        Self::parse(
            &[
                &protective_mbr(sector_size),
                &patch_header(header, &[(24, 1), (32, backup_lba), (72, 2)]),
                entries,
            ]
            .concat(),
        )
    }

    /// Creates an empty table with the usual 128 entries and a random disk GUID.
    pub fn blank(sector_size: u64, size: u64) -> Result<Self> {
        Self::with_guid(Uuid::new_v4(), sector_size, size)
    }

    pub fn with_guid(guid: Uuid, sector_size: u64, size: u64) -> Result<Self> {
        let entries = vec![0; 128 * ENTRY_BYTES as usize];
        let (entry_sectors, last_lba) = (
            entries.len() as u64 / sector_size,
            (size / sector_size).saturating_sub(1),
        );
        let mut header = [&b"EFI PART\0\0\x01\0"[..], &[HEADER_BYTES as u8]].concat();
        header.resize(sector_size as usize, 0);
        header[56..72].copy_from_slice(&guid.to_bytes_le());
        let lba_fields = [
            (24, 1),
            (32, last_lba),
            (40, 2 + entry_sectors),
            (48, last_lba.saturating_sub(entry_sectors + 1)),
            (72, 2),
        ];
        let fields = [
            &lba_fields[..],
            &[(80, ENTRY_BYTES << 32 | 128), (88, crc32(&entries).into())],
        ]
        .concat();
        Self::parse(
            &[
                protective_mbr(sector_size),
                patch_header(header, &fields),
                entries,
            ]
            .concat(),
        )
        .ok()
        .context("it is too small for a partition table")
    }

    /// Returns a copy of the table with its backup moved to the end of a disk of `size` bytes. The
    /// disk must be large enough for every partition.
    pub fn for_disk(&self, size: u64) -> Self {
        let mut table = self.clone();
        table.header.backup_lba = size / self.sector_size - 1;
        table.header.last_usable = table
            .header
            .backup_lba
            .saturating_sub(self.entries().len() as u64 / self.sector_size + 1);
        table
    }

    /// Returns a copy of the table that lists only `partitions` and that no firmware can boot from.
    pub fn unbootable_with(&self, partitions: &[Partition]) -> Self {
        let mut table = Self {
            partitions: partitions.to_vec(),
            ..self.clone()
        };
        table.head[..self.sector_size as usize].copy_from_slice(&protective_mbr(self.sector_size));
        table
    }

    pub fn usable(&self) -> Range<u64> {
        self.header.first_usable * self.sector_size
            ..(self.header.last_usable + 1) * self.sector_size
    }

    pub fn guid(&self) -> Uuid {
        self.header.disk_guid
    }

    pub fn slots(&self) -> u32 {
        self.header.num_parts
    }

    pub fn labelled(&self, label: &str) -> Option<&Partition> {
        self.partitions
            .iter()
            .find(|partition| partition.label == label)
    }

    /// Returns the raw bytes from the MBR to the end of the partition entries.
    pub fn head(&self) -> &[u8] {
        &self.head
    }

    /// Returns the size of the disk that the table was created for.
    pub fn disk_size(&self) -> u64 {
        (self.header.backup_lba + 1) * self.sector_size
    }

    /// Returns the byte range between the primary table and the backup.
    pub fn body(&self) -> Range<u64> {
        self.head.len() as u64..self.disk_size() - self.sector_size - self.entries().len() as u64
    }

    /// Returns the byte ranges of the primary table and of the backup.
    pub fn copies(&self) -> [Range<u64>; 2] {
        [0..self.body().start, self.body().end..self.disk_size()]
    }

    fn entries(&self) -> &[u8] {
        &self.head[(self.header.part_start * self.sector_size) as usize..]
    }

    pub fn encode(&self) -> EncodedTable {
        let mut entries = self.entries().to_vec();
        let slot = |partition: &Partition| {
            (partition.number as usize - 1) * ENTRY_BYTES as usize
                ..partition.number as usize * ENTRY_BYTES as usize
        };
        for removed in self
            .stored
            .iter()
            .filter(|stored| !self.partitions.contains(stored))
        {
            entries[slot(removed)].fill(0);
        }
        for new in self
            .partitions
            .iter()
            .filter(|partition| !self.stored.contains(partition))
        {
            entries[slot(new)].copy_from_slice(&new.to_entry(self.sector_size));
        }

        let (
            sector,
            Header {
                backup_lba,
                last_usable,
                part_start,
                ..
            },
        ) = (self.sector_size as usize, &self.header);
        let backup_entries = backup_lba - (entries.len() / sector) as u64;
        let checksum = crc32(&entries[..self.slots() as usize * ENTRY_BYTES as usize]).into();
        let header = |this_lba: u64, other_lba: u64, entries_lba: u64| {
            patch_header(
                self.head[sector..2 * sector].to_vec(),
                &[
                    (24, this_lba),
                    (32, other_lba),
                    (48, *last_usable),
                    (72, entries_lba),
                    (88, checksum),
                ],
            )
        };
        let mut head = [&self.head[..self.head.len() - entries.len()], &entries].concat();
        head[sector..2 * sector].copy_from_slice(&header(1, *backup_lba, *part_start));
        extend_protective_entry(&mut head[446..510], *backup_lba);
        EncodedTable {
            head,
            backup_offset: backup_entries * self.sector_size,
            backup: [entries, header(*backup_lba, 1, backup_entries)].concat(),
        }
    }
}

/// Clues from a possibly damaged primary table about where its backup is. Both fields hold sector
/// numbers.
pub struct Hints {
    pub backups: Vec<u64>,
    pub last_used: Option<u64>,
}

pub fn hints(head: &[u8], sector_size: u64) -> Hints {
    let read_u64 = |bytes: &[u8], offset: usize| {
        bytes
            .get(offset..)?
            .first_chunk()
            .copied()
            .map(u64::from_le_bytes)
    };
    let protective = head
        .get(446..462)
        .filter(|entry| entry[4] == 0xee)
        .and_then(|entry| read_u64(entry, 8));
    let entries = head
        .get(2 * sector_size as usize..)
        .unwrap_or_default()
        .chunks_exact(ENTRY_BYTES as usize)
        .take(128);
    Hints {
        backups: read_u64(head, sector_size as usize + 32)
            .into_iter()
            .chain(protective.map(|start_and_size| start_and_size >> 32))
            .collect(),
        last_used: entries
            .filter_map(|entry| read_u64(entry, 40))
            .max()
            .filter(|&last| last > 0),
    }
}

impl Partition {
    /// Whether this partition starts where `old` started and contains all of it.
    pub fn covers(&self, old: &Range<u64>) -> bool {
        self.range.start == old.start && self.range.end >= old.end
    }

    pub fn has_tag(&self, tag: Tag, value: &str) -> bool {
        (tag == Tag::PartitionLabel && self.label == value)
            || (tag == Tag::PartitionGuid && value.parse() == Ok(self.guid))
    }

    fn to_entry(&self, sector_size: u64) -> Vec<u8> {
        let numbers = [
            self.range.start / sector_size,
            self.range.end / sector_size - 1,
            self.attributes,
        ]
        .map(u64::to_le_bytes);
        let mut entry = [
            &self.kind.to_bytes_le()[..],
            &self.guid.to_bytes_le(),
            &numbers.concat(),
        ]
        .concat();
        entry.extend(self.label.encode_utf16().flat_map(u16::to_le_bytes));
        entry.resize(ENTRY_BYTES as usize, 0);
        entry
    }
}

impl std::fmt::Display for Partition {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            out,
            "{} {} ({}) at {} MiB",
            self.number,
            text::excerpt(&self.label),
            text::size(self.range.end - self.range.start),
            self.range.start >> 20
        )
    }
}

/// Returns the number of sectors from the MBR to the end of the entries.
fn check_header(header: &Header, sector_size: u64, head_bytes: usize) -> Result<u64> {
    // The `gpt` crate panics on any other entry size.
    ensure!(
        u64::from(header.part_size) == ENTRY_BYTES,
        "its GPT entries do not have the standard size of {ENTRY_BYTES} bytes"
    );
    ensure!(
        header.header_size_le as usize == HEADER_BYTES,
        "its GPT header does not have the standard size of {HEADER_BYTES} bytes"
    );
    let entry_sectors = (u64::from(header.num_parts) * ENTRY_BYTES).div_ceil(sector_size);
    let head_sectors = header.part_start.saturating_add(entry_sectors);
    ensure!(
        head_sectors <= head_bytes as u64 / sector_size,
        "its GPT entries lie beyond its first 2 MiB"
    );
    ensure!(
        header.part_start >= 2
            && head_sectors <= header.first_usable
            && header.first_usable <= header.last_usable
            && header.last_usable.saturating_add(entry_sectors) < header.backup_lba
            && header.backup_lba < 1 << 48,
        "its GPT header is damaged: the areas that it describes overlap"
    );
    Ok(head_sectors)
}

/// Returns the numbers of the first two partitions that overlap.
pub fn overlapping(partitions: &[Partition]) -> Option<(u32, u32)> {
    let mut in_order: Vec<_> = partitions.iter().collect();
    in_order.sort_by_key(|partition| partition.range.start);
    let pair = in_order
        .windows(2)
        .find(|pair| pair[0].range.end > pair[1].range.start)?;
    Some((pair[0].number, pair[1].number))
}

/// Sets 64-bit header fields, given as (offset, value) pairs, and recomputes the header's checksum.
fn patch_header(mut header: Vec<u8>, fields: &[(usize, u64)]) -> Vec<u8> {
    for &(offset, value) in fields {
        header[offset..offset + 8].copy_from_slice(&value.to_le_bytes());
    }
    header[16..20].fill(0);
    let checksum = crc32(&header[..HEADER_BYTES]);
    header[16..20].copy_from_slice(&checksum.to_le_bytes());
    header
}

fn protective_mbr(sector_size: u64) -> Vec<u8> {
    let mut sector = vec![0; sector_size as usize];
    sector[446..462].copy_from_slice(&[
        0, 0, 2, 0, 0xee, 0xff, 0xff, 0xff, 1, 0, 0, 0, 0xff, 0xff, 0xff, 0xff,
    ]);
    sector[510..512].copy_from_slice(&[0x55, 0xaa]);
    sector
}

/// Extends a protective MBR's entry to cover the whole disk. A hybrid MBR, which has more than one
/// entry, is left unchanged.
fn extend_protective_entry(entries: &mut [u8], last_sector: u64) {
    let mut used = entries.chunks_exact_mut(16).filter(|entry| entry[4] != 0);
    if let (Some(entry), None) = (used.next(), used.next())
        && entry[4] == 0xee
    {
        entry[12..].copy_from_slice(&u32::try_from(last_sector).unwrap_or(u32::MAX).to_le_bytes());
    }
}

pub fn crc32(bytes: &[u8]) -> u32 {
    let mut crc = flate2::Crc::new();
    crc.update(bytes);
    crc.sum()
}
