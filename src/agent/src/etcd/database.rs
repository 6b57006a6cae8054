//! Clears the alarms in an etcd database that no member has open. etcd's tools keep the alarms when
//! they restore a snapshot, and offer no way to drop them.
//!
//! The file is a bbolt database: a tree of pages, whose root bucket maps each bucket's name to that
//! bucket's first page. Only the two meta pages have checksums. So a bucket is emptied by making
//! its first page a leaf with no entries.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};

const ALARM_BUCKET: &[u8] = b"alarm";
const MAGIC: u64 = 0xED0C_DAED;
const FORMAT_VERSION: u64 = 2;
/// A page's header, an entry's header and a bucket's header all have this size.
const HEADER_BYTES: u64 = 16;
const BRANCH_PAGE: u64 = 1;
const LEAF_PAGE: u64 = 2;
/// The root bucket has about a dozen entries, so a longer walk means that the file is damaged.
const MAX_PAGES: usize = 64;

/// The offset and the width of a little-endian integer in a header.
type Field = (u64, usize);
const PAGE_KIND: Field = (8, 2);
const PAGE_ENTRY_COUNT: Field = (10, 2);
const META_MAGIC: Field = (16, 4);
const META_VERSION: Field = (20, 4);
const META_PAGE_SIZE: Field = (24, 4);
const META_ROOT_PAGE: Field = (32, 8);
const META_TRANSACTION: Field = (64, 8);
const BRANCH_CHILD_PAGE: Field = (8, 8);
const LEAF_KEY_OFFSET: Field = (4, 4);
const LEAF_KEY_LENGTH: Field = (8, 4);
/// This is 0 for a small bucket, whose only page follows its header.
const BUCKET_ROOT_PAGE: Field = (0, 8);

struct Database(File);

/// Removes every alarm, and returns whether there were any.
pub fn clear_alarms(path: &Path) -> Result<bool> {
    let database = Database(File::options().read(true).write(true).open(path)?);
    let Some(page) = database.find_bucket(ALARM_BUCKET)? else {
        return Ok(false);
    };
    let kind = database.read(page, PAGE_KIND)?;
    ensure!(
        [BRANCH_PAGE, LEAF_PAGE].contains(&kind),
        "the list of alarms is damaged"
    );
    let has_alarms = database.read(page, PAGE_ENTRY_COUNT)? > 0;
    if has_alarms {
        database.write(page, PAGE_KIND, LEAF_PAGE)?;
        database.write(page, PAGE_ENTRY_COUNT, 0)?;
    }
    Ok(has_alarms)
}

impl Database {
    fn read(&self, header: u64, (offset, width): Field) -> Result<u64> {
        let mut bytes = [0; 8];
        (self.0).read_exact_at(&mut bytes[..width], header.saturating_add(offset))?;
        Ok(u64::from_le_bytes(bytes))
    }

    fn write(&self, header: u64, (offset, width): Field, value: u64) -> Result<()> {
        Ok((self.0).write_all_at(&value.to_le_bytes()[..width], header + offset)?)
    }

    /// Returns the offset in the file of the bucket's first page.
    fn find_bucket(&self, name: &[u8]) -> Result<Option<u64>> {
        ensure!(
            self.read(0, META_MAGIC)? == MAGIC && self.read(0, META_VERSION)? == FORMAT_VERSION,
            "the database has an unknown format"
        );
        let page_size = self.read(0, META_PAGE_SIZE)?;
        let page_at = |header: u64, field: Field| {
            let page = self.read(header, field)?.checked_mul(page_size);
            page.context("a page number is out of range")
        };
        let is_second_newer =
            self.read(page_size, META_TRANSACTION)? > self.read(0, META_TRANSACTION)?;
        let meta = if is_second_newer { page_size } else { 0 };
        let (mut pages, mut visited) = (vec![page_at(meta, META_ROOT_PAGE)?], 0);
        while let Some(page) = pages.pop() {
            visited += 1;
            ensure!(visited <= MAX_PAGES, "the list of buckets is damaged");
            let is_branch = self.read(page, PAGE_KIND)? == BRANCH_PAGE;
            for position in 1..=self.read(page, PAGE_ENTRY_COUNT)? {
                let entry = page + position * HEADER_BYTES;
                if is_branch {
                    pages.push(page_at(entry, BRANCH_CHILD_PAGE)?);
                } else if let Some(bucket) = self.value_if_named(entry, name)? {
                    return Ok(Some(match page_at(bucket, BUCKET_ROOT_PAGE)? {
                        0 => bucket + HEADER_BYTES,
                        first_page => first_page,
                    }));
                }
            }
        }
        Ok(None)
    }

    /// Returns the offset of a leaf entry's value, if its key is `name`.
    fn value_if_named(&self, entry: u64, name: &[u8]) -> Result<Option<u64>> {
        let length = name.len() as u64;
        if self.read(entry, LEAF_KEY_LENGTH)? != length {
            return Ok(None);
        }
        let (start, mut key) = (entry + self.read(entry, LEAF_KEY_OFFSET)?, name.to_vec());
        self.0.read_exact_at(&mut key, start)?;
        Ok((key == name).then_some(start + length))
    }
}
