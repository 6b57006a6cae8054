//! Finds, writes and removes the two copies of a disk's GPT.

use std::ops::Range;

use anyhow::Result;

use super::gpt::{self, HEAD_BYTES, Table};
use super::mark::Origin;
use super::target::Target;

const MAGIC: &[u8] = b"EFI PART";
/// How far past its last partition an image's backup table may be.
const MAX_BACKUP_DISTANCE: u64 = 128 << 20;
/// A marker that follows the backup header while an install writes the primary table. A disk with
/// this marker and no primary table has never booted. A disk with neither may hold a system whose
/// primary table was damaged.
const UNFINISHED: &[u8] = b"glowplug: unfinished";

impl Target {
    /// Returns the disk's primary GPT, if it is valid.
    pub fn primary_table(&self) -> Result<Option<Table>> {
        Ok(self.if_fits_disk(Table::parse(&self.head()?)))
    }

    /// Returns the primary GPT, or the backup if the primary is missing or invalid.
    pub fn table(&self) -> Result<Option<Table>> {
        if let Some(primary) = self.primary_table()? {
            return Ok(Some(primary));
        }
        self.first_valid_backup(self.backup_headers()?)
    }

    /// Searches for a backup table that nothing points to, at the offsets where the disk may have
    /// ended before it was enlarged. The table may be long out of date, and the search takes 1,500
    /// reads.
    pub fn stray_table(&self) -> Result<Option<Table>> {
        let sector = self.sector_size.unwrap_or(512);
        let ends = (1..1024)
            .map(|mib| mib << 20)
            .chain((1..=512).map(|gib| gib << 30));
        let mut headers = Vec::new();
        for offset in ends
            .take_while(|&end| end < self.size)
            .map(|end| end - sector)
        {
            headers.extend(
                self.is_backup_header(offset / sector, sector)?
                    .then_some((offset, sector)),
            );
        }
        self.first_valid_backup(headers)
    }

    fn first_valid_backup(&self, headers: Vec<(u64, u64)>) -> Result<Option<Table>> {
        for (offset, sector_size) in headers {
            let end = offset + sector_size;
            let len = end.min(HEAD_BYTES as u64);
            let table = Table::parse_backup(&self.read_at(end - len, len as usize)?, sector_size);
            if let Some(table) = self.if_fits_disk(table) {
                return Ok(Some(table));
            }
        }
        Ok(None)
    }

    fn is_backup_header(&self, number: u64, sector: u64) -> Result<bool> {
        let header = self.read_at(number * sector, 32)?;
        // A header that records a different sector as its own location belongs to an image inside a
        // partition.
        let belongs_to_disk =
            header[24..] == number.to_le_bytes() || number + 1 == self.size / sector;
        Ok(header.starts_with(MAGIC) && belongs_to_disk)
    }

    fn head(&self) -> Result<Vec<u8>> {
        self.read_at(0, self.size.min(HEAD_BYTES as u64) as usize)
    }

    fn if_fits_disk(&self, table: Result<Table>) -> Option<Table> {
        table.ok().filter(|table| {
            table
                .partitions
                .iter()
                .all(|partition| partition.range.end <= self.size)
        })
    }

    /// Returns the offset and sector size of each backup header. If an image was copied to the
    /// disk, there is a header where the image ended, and the remains of the primary table show
    /// where that is.
    fn backup_headers(&self) -> Result<Vec<(u64, u64)>> {
        let (head, mut headers) = (self.head()?, Vec::new());
        for sector in [512, 4096] {
            let hints = gpt::hints(&head, sector);
            let mut sectors =
                [vec![(self.size / sector).saturating_sub(1)], hints.backups].concat();
            if headers.is_empty() && self.primary_table()?.is_none() {
                sectors.extend(self.first_header_after(hints.last_used, sector)?);
            }
            for number in sectors
                .into_iter()
                .filter(|&number| number > 1 && number < self.size / sector)
            {
                if self.is_backup_header(number, sector)?
                    && !headers.contains(&(number * sector, sector))
                {
                    headers.push((number * sector, sector));
                }
            }
        }
        Ok(headers)
    }

    fn first_header_after(&self, last_used: Option<u64>, sector: u64) -> Result<Option<u64>> {
        let Some(start) = last_used
            .filter(|&last| last < self.size / sector)
            .map(|last| (last + 1) * sector)
        else {
            return Ok(None);
        };
        for offset in (start..self.size.min(start + MAX_BACKUP_DISTANCE)).step_by(1 << 20) {
            let bytes = self.read_at(offset, (self.size - offset).min(1 << 20) as usize)?;
            if let Some(index) = bytes
                .chunks(sector as usize)
                .position(|block| block.starts_with(MAGIC))
            {
                return Ok(Some(offset / sector + index as u64));
            }
        }
        Ok(None)
    }

    pub fn write_table(&self, table: &Table) -> Result<()> {
        self.write_layout(&table.encode(), table.sector_size)
    }

    /// Like `write_table`, but preserves the marker of an unfinished install.
    pub fn write_interim_table(&self, table: &Table) -> Result<()> {
        let mut layout = table.encode();
        self.preserve_mark(&mut layout)?;
        self.write_layout(&layout, table.sector_size)
    }

    fn preserve_mark(&self, layout: &mut gpt::EncodedTable) -> Result<()> {
        if let Some(mark) = self.read_mark()?.map(Origin::mark) {
            let start = layout.backup.len() - mark.len();
            layout.backup[start..].copy_from_slice(&mark);
        }
        Ok(())
    }

    /// Like `write_table`, but for the final table that makes the disk bootable. The last write
    /// removes the markers of an unfinished install.
    pub fn commit_table(&self, table: &Table) -> Result<()> {
        let (mut layout, sector) = (table.encode(), table.sector_size as usize);
        let header_offset = layout.backup.len() - sector;
        let header = layout.backup[header_offset..].to_vec();
        layout.backup[header_offset + gpt::HEADER_BYTES..][..UNFINISHED.len()]
            .copy_from_slice(UNFINISHED);
        self.preserve_mark(&mut layout)?;
        self.write_layout(&layout, table.sector_size)?;
        self.write_at(layout.backup_offset + header_offset as u64, &header)?;
        self.sync()
    }

    /// Whether there is a backup header at the location that `table` records.
    pub fn has_backup_of(&self, table: &Table) -> Result<bool> {
        let (end, sector) = (table.disk_size(), table.sector_size);
        Ok(end <= self.size && self.is_backup_header(end / sector - 1, sector)?)
    }

    /// Whether `commit_table` was interrupted.
    pub fn has_unfinished_commit(&self) -> Result<bool> {
        for (offset, _) in self.backup_headers()? {
            if self.read_at(offset + gpt::HEADER_BYTES as u64, UNFINISHED.len())? == UNFINISHED {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Writes both copies so that one of them is intact at every moment. The primary copy, which
    /// the machine boots from, is written last.
    fn write_layout(&self, layout: &gpt::EncodedTable, sector_size: u64) -> Result<()> {
        let (mbr_and_header, entries) = layout.head.split_at(2 * sector_size as usize);
        self.sync()?;
        self.write_at(layout.backup_offset, &layout.backup)?;
        self.sync()?;
        self.write_at(mbr_and_header.len() as u64, entries)?;
        // GRUB does not verify checksums, so a header must never reach the disk before its entries.
        self.sync()?;
        self.write_at(0, mbr_and_header)?;
        self.sync()
    }

    /// Returns the byte ranges of the MBR and of every GPT header. The backups come first, because
    /// firmware restores a primary table from a backup.
    pub fn table_sectors(&self) -> Result<Vec<Range<u64>>> {
        let has_large_sectors = self.size >= 8192 && self.read_at(4096, MAGIC.len())? == MAGIC;
        let primary = 0..self.size.min(if has_large_sectors { 8192 } else { 1024 });
        let backups = self
            .backup_headers()?
            .into_iter()
            .map(|(offset, sector)| offset..offset + sector);
        Ok(backups.chain([primary]).collect())
    }

    /// Zeroes the ranges from `table_sectors` one at a time. The disk stays bootable until the last
    /// range is zeroed.
    pub fn remove_headers(&self, sectors: &[Range<u64>]) -> Result<()> {
        sectors.iter().try_for_each(|range| {
            self.write_at(range.start, &vec![0; (range.end - range.start) as usize])?;
            self.sync()
        })
    }
}
