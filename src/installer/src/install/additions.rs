//! Adds files to the verified image, and checks beforehand that this will be possible.

use std::borrow::Cow;

use anyhow::{Context, Result, ensure};
use tracing::{info, warn};

use super::record;
use crate::disk::gpt::Table;
use crate::disk::target::Target;
use crate::disk::volume::{self, Volume};
use crate::os::addition::{Addition, Change, File, ImagePartition};
use crate::os::system::System;

pub struct Additions {
    system: &'static dyn System,
    pub all: Vec<Addition>,
    /// Whether a failure to write the record fails the install. If not, it only causes a warning.
    needs_record: bool,
}

impl Additions {
    /// Fails if the image lacks a partition that is to receive files, or if this machine cannot
    /// mount that partition.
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
        let record_location = system.record_location();
        additions.needs_record = has_id
            || additions
                .files()
                .any(|file| file.image_partition == record_location);
        for image_partition in additions.image_partitions() {
            let first = additions
                .files()
                .find(|file| file.image_partition == image_partition)
                .map(|file| file.path.as_path());
            let Some(path) = first.or(additions.needs_record.then_some(record::PATH.as_ref()))
            else {
                continue;
            };
            let (ImagePartition { system, label, .. }, path) = (image_partition, path.display());
            ensure!(
                image.labelled(label).is_some(),
                "the image has no {label} partition for {path}; is it a {system} image?"
            );
            volume::check_mountable(image_partition.filesystem)
                .with_context(|| format!("{path} cannot be put on {label}"))?;
        }
        Ok(additions)
    }

    fn files(&self) -> impl Iterator<Item = &File> {
        self.all.iter().filter_map(Addition::as_file)
    }

    /// Returns the partitions that receive files. The one that holds the record comes last.
    fn image_partitions(&self) -> Vec<ImagePartition> {
        let mut image_partitions = vec![self.system.record_location()];
        for file in self.files() {
            if !image_partitions.contains(&file.image_partition) {
                image_partitions.insert(image_partitions.len() - 1, file.image_partition);
            }
        }
        image_partitions
    }

    pub fn apply(&self, target: &Target, image: &Table, record: Vec<u8>) -> Result<()> {
        let record = File::new(
            self.system.record_location(),
            record::PATH,
            Change::Replace(record),
            0o644,
        );
        for image_partition in self.image_partitions() {
            let Some(partition) = image.labelled(image_partition.label) else {
                continue;
            };
            let mut files = self
                .files()
                .chain([&record])
                .filter(|file| file.image_partition == image_partition);
            let part = self.system.layout().part(partition);
            match volume::edit(target, &part, |volume| {
                files.try_for_each(|file| add(volume, file))
            }) {
                Err(error) if image_partition == record.image_partition && !self.needs_record => {
                    warn!("the install is not recorded on the disk: {error:#}")
                }
                outcome => outcome?,
            }
        }
        self.all.iter().try_for_each(|addition| match addition {
            Addition::Deferred { add, .. } => add(target, image),
            Addition::File(_) => Ok(()),
        })
    }
}

fn add(volume: &Volume, file: &File) -> Result<()> {
    let contents: Cow<'_, [u8]> = match &file.change {
        Change::Folder => return volume.make_folder(&file.path, file.attributes),
        Change::InVolume(edit) => return edit(volume),
        Change::Create(_) if volume.exists(&file.path) => return Ok(()),
        Change::Create(contents) | Change::Replace(contents) => contents.into(),
        Change::Edit(edit) => edit(volume.read(&file.path)?.as_deref())?.into(),
    };
    info!(
        "adding {} to {}",
        file.path.display(),
        file.image_partition.label
    );
    volume.write(&file.path, &contents, file.attributes)
}
