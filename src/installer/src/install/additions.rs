//! Adds files to the verified image, and checks beforehand that this will be possible.

use std::borrow::Cow;

use anyhow::{Context, Result, ensure};
use tracing::{info, warn};

use super::record;
use crate::disk::gpt::Table;
use crate::disk::target::Target;
use crate::disk::volume::{self, Volume};
use crate::os::addition::{Addition, Change, File, Site};
use crate::os::system::System;

pub struct Additions {
    system: &'static dyn System,
    pub all: Vec<Addition>,
    /// Otherwise an image whose record cannot be written is installed without one.
    needs_record: bool,
}

impl Additions {
    /// Fails if the image lacks a partition that is to get files, or this machine could not mount
    /// it.
    pub fn new(
        system: &'static dyn System,
        all: Vec<Addition>,
        has_id: bool,
        image: &Table,
    ) -> Result<Self> {
        let mut additions = Self {
            system,
            all,
            needs_record: has_id,
        };
        let record_site = system.record_site();
        additions.needs_record = has_id || additions.files().any(|file| file.site == record_site);
        for site in additions.sites() {
            let first = additions
                .files()
                .find(|file| file.site == site)
                .map(|file| file.path.as_path());
            let Some(path) = first.or(additions.needs_record.then_some(record::PATH.as_ref()))
            else {
                continue;
            };
            let (Site { system, label, .. }, path) = (site, path.display());
            ensure!(
                image.labelled(label).is_some(),
                "the image has no {label} partition for {path}; is it a {system} image?"
            );
            volume::check_mountable(site.filesystem)
                .with_context(|| format!("{path} cannot be put on {label}"))?;
        }
        Ok(additions)
    }

    fn files(&self) -> impl Iterator<Item = &File> {
        self.all.iter().filter_map(Addition::as_file)
    }

    /// The record's comes last.
    fn sites(&self) -> Vec<Site> {
        let mut sites = vec![self.system.record_site()];
        for file in self.files() {
            if !sites.contains(&file.site) {
                sites.insert(sites.len() - 1, file.site);
            }
        }
        sites
    }

    pub fn apply(&self, target: &Target, image: &Table, record: Vec<u8>) -> Result<()> {
        let record = File::new(
            self.system.record_site(),
            record::PATH,
            Change::Replace(record),
            0o644,
        );
        for site in self.sites() {
            let Some(partition) = image.labelled(site.label) else {
                continue;
            };
            let mut here = self
                .files()
                .chain([&record])
                .filter(|file| file.site == site);
            let part = self.system.layout().part(partition);
            match volume::edit(target, &part, |volume| {
                here.try_for_each(|file| add(volume, file))
            }) {
                Err(error) if site == record.site && !self.needs_record => {
                    warn!("the install is not recorded on the disk: {error:#}")
                }
                outcome => outcome?,
            }
        }
        self.all.iter().try_for_each(|addition| match addition {
            Addition::Searched { add, .. } => add(target, image),
            Addition::File(_) => Ok(()),
        })
    }
}

fn add(volume: &Volume, file: &File) -> Result<()> {
    let contents: Cow<'_, [u8]> = match &file.change {
        Change::Folder => return volume.make_folder(&file.path, file.attributes),
        Change::Within(edit) => return edit(volume),
        Change::Create(_) if volume.exists(&file.path) => return Ok(()),
        Change::Create(contents) | Change::Replace(contents) => contents.into(),
        Change::Edit(edit) => edit(volume.read(&file.path)?.as_deref())?.into(),
    };
    info!("adding {} to {}", file.path.display(), file.site.label);
    volume.write(&file.path, &contents, file.attributes)
}
