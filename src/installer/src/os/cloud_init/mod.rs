//! Any raw image whose system runs cloud-init. It has no releases, and takes user data.

pub mod cloud_config;
mod nocloud;

use anyhow::{Context, Result};

use super::addition::{Addition, Site};
use super::flatcar::Flatcar;
use super::setup::Setup;
use super::system::System;
use crate::disk::gpt::Table;
use crate::disk::volume;
use crate::storage::Layout;

/// Nothing is known of its partitions. Any that are labelled as Flatcar's are taken to be like them,
/// so what needs one of those is refused by that partition's name.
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
        let (mut others, mut additions) = (setup.clone(), Vec::new());
        if let Some(user_data) = others.user_data.take() {
            volume::check_mountable("ext4").context("-c")?;
            let layout = self.layout();
            additions.push(Addition::Searched {
                what: format!("a NoCloud seed in /var/{}", nocloud::FOLDER),
                add: Box::new(move |target, table| {
                    nocloud::place(target, table, layout, &user_data)
                }),
            });
        }
        additions.extend(Flatcar.additions(&others, table)?);
        Ok(additions)
    }

    fn is_misled_by(&self, table: &Table) -> bool {
        Flatcar.claims(table)
    }

    fn record_site(&self) -> Site {
        Flatcar.record_site()
    }
}
