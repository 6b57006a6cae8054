//! Erases all of a disk, or all but some partitions, so that no data can be read back.

use std::ops::Range;

use anyhow::Result;

use glowplug_base::sys::secure_erase::{self, Method};
use glowplug_base::sys::wait;

use super::gpt::{Partition, Table};
use super::inventory::Device;
use super::ranges;
use super::target::Target;

const MARKER: &[u8] = b"glowplug: this disk is being erased";
const ZEROING_STEP: u64 = 1 << 30;

/// Erases the whole disk, and says how. `on_progress` gets a percentage.
pub fn whole(target: &Target, on_progress: &dyn Fn(u8)) -> Result<&'static str> {
    let everything = Vec::from_iter(std::iter::once(0..target.size));
    target.permit(everything.clone());
    // A drive's word is not taken for it: these markers must be gone afterwards.
    let offsets = [0, target.size / 2, target.size.saturating_sub(4096)];
    (offsets.iter()).try_for_each(|&offset| target.write_at(offset, MARKER))?;
    target.sync()?;
    let read = |offset| {
        target
            .sync()
            .and_then(|()| target.read_at(offset, MARKER.len()))
    };
    // A drive's own erase may reach all of its logical units.
    let is_whole_drive =
        target.is_hardware() && !(target.device.as_ref()).is_some_and(Device::shares_its_drive);
    for method in Method::ALL.into_iter().filter(|_| is_whole_drive) {
        if target.start_secure_erase(method).is_ok()
            && wait::until(secure_erase::TIMEOUT, || read(0).is_ok())
            && (offsets.iter()).all(|&offset| read(offset).is_ok_and(|bytes| bytes != MARKER))
        {
            // A drive that has erased its key reads as noise, which an install would take for data.
            super::wipe::signatures(target, &(0..target.size), &[])?;
            return target.sync().map(|()| method.name());
        }
    }
    zero(target, &everything, on_progress).map(|()| "writing zeros")
}

/// The table is cut down first, so that the kept partitions are never without one.
pub fn around(
    target: &Target,
    table: &Table,
    kept: &[Partition],
    on_progress: &dyn Fn(u8),
) -> Result<()> {
    let kept_ranges = Vec::from_iter(kept.iter().map(|partition| partition.range.clone()));
    let outside = ranges::without(
        Vec::from_iter(std::iter::once(0..target.size)),
        &kept_ranges,
    );
    target.permit(outside.clone());
    target.write_table(&table.unbootable_with(kept))?;
    zero(
        target,
        &ranges::without(outside, &table.copies()),
        on_progress,
    )
}

fn zero(target: &Target, ranges: &[Range<u64>], on_progress: &dyn Fn(u8)) -> Result<()> {
    for range in ranges {
        for start in range.clone().step_by(ZEROING_STEP as usize) {
            on_progress((start * 100 / target.size) as u8);
            target.overwrite(start..range.end.min(start + ZEROING_STEP))?;
        }
    }
    target.sync()
}
