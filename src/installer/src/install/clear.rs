//! Step 3: takes the old system away, so that a half-written disk is never mistaken for one.

use anyhow::Result;
use tracing::info;

use super::guards::Judged;
use super::old_disk::Clearing;
use super::verify_first::Checked;
use crate::disk::mark::Origin;
use crate::disk::target::Target;

/// A disk with no partitions but the kept ones.
pub struct Cleared<'a>(&'a Target);

impl<'a> Cleared<'a> {
    pub fn target(&self) -> &'a Target {
        self.0
    }
}

pub fn run<'a>(
    _: &Checked,
    judged: &Judged,
    clearing: &'a Clearing,
    origin: Origin,
) -> Result<Cleared<'a>> {
    judged.take_disks()?;
    info!("erasing {}", clearing.target.path.display());
    clearing.target.write_mark(origin)?;
    clearing.run()?;
    clearing.target.announce_partitions();
    Ok(Cleared(&clearing.target))
}
