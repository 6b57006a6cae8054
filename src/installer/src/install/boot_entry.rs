//! Points UEFI firmware at an installed disk.

use anyhow::{Context, Result, ensure};
use tracing::warn;

use glowplug_base::sys::efivars;

use super::options::Install;
use crate::disk::gpt::{Partition, SYSTEM_PARTITION, Table};
use crate::disk::target::Target;
use crate::disk::uefi::{self, Entry, Rank};
use crate::os;
use crate::os::system::Release;

pub fn check(target: &Target, table: &Table) -> Result<()> {
    efivars::check_writable()?;
    ensure!(
        target.is_hardware(),
        "firmware cannot boot from an image file or a loop device"
    );
    system_partition(table).map(drop)
}

/// Makes the boot entry that the install's options ask for, if any.
pub fn after_install(install: &Install, target: &Target, table: &Table) -> Result<()> {
    const NO_ENTRY: &str = "the disk is installed, but has no UEFI entry";
    let release = &install.source.release;
    if install.uefi {
        return boot_next(table, release, Rank::First)
            .with_context(|| format!("{NO_ENTRY}; choose it in the firmware's boot menu"));
    }
    if install.add_boot_entry && efivars::is_uefi() && target.is_hardware() {
        // Most firmware finds the disk without an entry, so this does not fail the install.
        let added = check(target, table).and_then(|()| add(table, release, Rank::AfterCurrent));
        if let Err(error) = added {
            warn!("{NO_ENTRY}: {error:#}");
        }
    }
    Ok(())
}

pub fn boot_next(table: &Table, release: &Release, rank: Rank) -> Result<()> {
    uefi::boot_next(add(table, release, rank)?)
}

/// Creates or updates the disk's entry, and returns its number.
fn add(table: &Table, release: &Release, rank: Rank) -> Result<u16> {
    let loader = if release.architecture == "aarch64" {
        "\\efi\\boot\\bootaa64.efi"
    } else {
        "\\efi\\boot\\bootx64.efi"
    };
    let family = os::installed_on(table).unwrap_or(release.system).title();
    let label = format!("{family} {}", release.channel);
    uefi::add(
        &Entry {
            label,
            family,
            partition: system_partition(table)?,
            sector_size: table.sector_size,
            loader,
        },
        rank,
    )
}

fn system_partition(table: &Table) -> Result<&Partition> {
    table
        .partitions
        .iter()
        .find(|partition| partition.kind == SYSTEM_PARTITION)
        .context("the image has no EFI system partition")
}
