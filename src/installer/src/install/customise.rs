//! Step 5: applies the snippets and adds the configs. Only a verified image is ever mounted.

use anyhow::Result;
use tracing::info;

use glowplug_base::text;

use super::plan::InstallPlan;
use super::record::Record;
use super::write::Verified;
use crate::disk::target::Target;

/// Proof that the disk lacks only its partition table.
pub struct Customised<'a>(&'a Target);

impl<'a> Customised<'a> {
    pub fn target(&self) -> &'a Target {
        self.0
    }
}

pub fn run<'a>(verified: Verified<'a>, plan: &InstallPlan<'_>) -> Result<Customised<'a>> {
    plan.storage.apply()?;
    for other in &plan.destruction.other_installs {
        info!(
            "erasing the other install on {}",
            other.target.path.display()
        );
        other.run()?;
    }
    let record = Record {
        time: text::date(text::unix_now()),
        image_digest: verified.digest.clone(),
        ..plan.record.clone()
    };
    plan.additions.apply(
        verified.target(),
        &plan.image.table,
        serde_json::to_vec_pretty(&record)?,
    )?;
    Ok(Customised(verified.target()))
}
