//! Recognises an earlier install on a disk.

use anyhow::Result;

use crate::disk::probe;
use crate::disk::target::Target;
use crate::os;

/// Whether the disk is a system's, even if the install on it is damaged. A disk that cannot be read
/// is not.
pub fn holds_install(target: &Target) -> bool {
    let holds = || -> Result<bool> {
        if let Some(table) = target.primary_table()? {
            return Ok(os::installed_on(&table).is_some());
        }
        let backup = target.table()?;
        Ok(backup.is_some_and(|table| os::installed_on(&table).is_some()) && !is_reused(target)?)
    };
    holds().unwrap_or(false)
}

/// Whether the disk has been formatted whole or given an MBR. Either can leave what an earlier
/// install wrote in the last sectors.
fn is_reused(target: &Target) -> Result<bool> {
    let contents = probe::contents(target, 0..target.size)?;
    let is_formatted = contents.iter().any(|kind| !matches!(*kind, "GPT" | "MBR"));
    Ok(is_formatted || probe::has_mbr_partitions(target)?)
}
