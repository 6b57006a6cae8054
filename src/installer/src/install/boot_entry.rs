//! Points UEFI firmware at an installed disk.

use anyhow::{Context, Result, ensure};

use glowplug_base::sys::efivars;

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

pub fn boot_next(table: &Table, release: &Release, rank: Rank) -> Result<()> {
    let loader = if release.architecture == "aarch64" {
        "\\efi\\boot\\bootaa64.efi"
    } else {
        "\\efi\\boot\\bootx64.efi"
    };
    let family = os::installed_on(table).unwrap_or(release.system).title();
    let label = format!("{family} {}", release.channel);
    uefi::boot_next(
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
