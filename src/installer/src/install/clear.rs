//! Step 3: removes the old system, so that a half-written disk is never mistaken for a bootable
//! one.

use anyhow::Result;
use tracing::info;

use super::guards::AllowedOperations;
use super::old_disk::Clearing;
use super::verify_first::Checked;
use crate::disk::mark::Origin;
use crate::disk::target::Target;

/// Proof that the disk has no partitions left except the kept ones.
pub struct Cleared<'a>(&'a Target);

impl<'a> Cleared<'a> {
    pub fn target(&self) -> &'a Target {
        self.0
    }
}

pub fn run<'a>(
    _: &Checked,
    allowed: &AllowedOperations,
    clearing: &'a Clearing,
    origin: Origin,
) -> Result<Cleared<'a>> {
    allowed.take_disks()?;
    info!("erasing {}", clearing.target.path.display());
    clearing.target.write_mark(origin)?;
    clearing.run()?;
    clearing.target.reread_partitions();
    Ok(Cleared(&clearing.target))
}
