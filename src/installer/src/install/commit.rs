//! Step 6: writes the partition table, which makes the disk bootable.

use anyhow::Result;

use super::customise::Customised;
use crate::disk::gpt::Table;

pub fn run(customised: Customised<'_>, table: &Table) -> Result<()> {
    customised.target().commit_table(table)
}
