//! Supports any raw image whose system runs cloud-init. Such a system has no releases to look up,
//! and is configured by user data.

pub mod cloud_config;
mod nocloud;

use anyhow::{Context, Result};

use super::addition::{Addition, ImagePartition};
use super::flatcar::Flatcar;
use super::setup::Setup;
use super::system::System;
use crate::disk::gpt::Table;
use crate::disk::volume;
use crate::storage::Layout;

/// Nothing is known about the partitions of such an image. Partitions with Flatcar's labels are
/// treated as Flatcar's, so an option that needs one of them is refused with the missing
/// partition's name.
pub struct CloudInit;

impl System for CloudInit {
    fn name(&self) -> &'static str {
        "a cloud-init image"
    }

    fn is_image(&self, _: &Table) -> bool {
        true
    }

    fn layout(&self) -> &'static Layout {
        Flatcar.layout()
    }

    fn additions(&self, setup: &Setup, table: &Table) -> Result<Vec<Addition>> {
        let (mut other_setup, mut additions) = (setup.clone(), Vec::new());
        if let Some(user_data) = other_setup.user_data.take() {
            volume::check_mountable("ext4").context("-c")?;
            let layout = self.layout();
            additions.push(Addition::Deferred {
                what: format!("a NoCloud seed in /var/{}", nocloud::FOLDER),
                add: Box::new(move |target, table| {
                    nocloud::place(target, table, layout, &user_data)
                }),
            });
        }
        additions.extend(Flatcar.additions(&other_setup, table)?);
        Ok(additions)
    }

    fn is_misled_by(&self, table: &Table) -> bool {
        Flatcar.claims(table)
    }

    fn record_location(&self) -> ImagePartition {
        Flatcar.record_location()
    }
}
