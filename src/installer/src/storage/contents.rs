//! Decides whether a snippet's volumes and filesystems are made or reused, by what is there.

use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};

use glowplug_ignition::model::{Filesystem, Luks, Section, Storage};
use glowplug_ignition::resource;

use super::files::Item;
use super::layers::Layer;
use super::plan::{Action, Array, Step, StoragePlan, Volume};
use super::programs;
use super::wish::Wish;
use crate::disk::acts::Harm;
use crate::disk::md;
use crate::disk::probe::{self, Found};
use crate::disk::target::Target;
use crate::disk::volume::{self, Part};

/// Is given a device that cannot write, and the range of it to look at.
type Look<'a> = dyn FnMut(&Target, Range<u64>) -> Result<()> + 'a;

impl StoragePlan {
    /// Shows what a layer holds now, and says whether that was possible. Of an array that is no
    /// mirror, only the start can be shown.
    pub(super) fn inspect(
        &self,
        storage: &Storage,
        layer: Layer,
        needs_all: bool,
        look: &mut Look<'_>,
    ) -> Result<bool> {
        match layer {
            Layer::OnDisk(..) => self
                .disks
                .extent(layer)
                .map_or(Ok(false), |it| look(&it.disk, it.range).map(|()| true)),
            Layer::Raid(index) => match self.arrays[index] {
                Array::Existing {
                    first: Some(first),
                    is_mirror,
                    ..
                } if is_mirror || !needs_all => {
                    self.inspect(storage, first, true, &mut |target, range| {
                        look(
                            target,
                            md::member(target, &range)?
                                .context("its superblock has gone")?
                                .data,
                        )
                    })
                }
                _ => Ok(false),
            },
            Layer::Luks(index) if self.volumes[index].step.action == Action::Reuse => self.inspect(
                storage,
                self.volumes[index].step.layer,
                true,
                &mut |target, range| {
                    let device = target.window(&range, false)?;
                    let open = programs::open_volume(
                        &storage.luks[index],
                        &self.volumes[index].key,
                        device.path(),
                        false,
                    )?;
                    let inside = Target::peek(&open.path)?;
                    look(&inside, 0..inside.size)
                },
            ),
            Layer::Luks(_) => Ok(false),
        }
    }

    /// What a layer will hold when its turn comes, and what is done with it if that is nothing
    /// known.
    fn content(&self, storage: &Storage, layer: Layer) -> Result<(Option<Found>, Action)> {
        let otherwise = match layer {
            Layer::OnDisk(..) if !self.may_reuse(layer) => return Ok((None, Action::Make)),
            Layer::OnDisk(..) => return Ok((self.disks.content(layer)?, Action::Make)),
            Layer::Raid(index) => match self.arrays[index] {
                Array::Existing {
                    is_mirror: true, ..
                } => Action::Make,
                Array::New(action) => return Ok((None, action)),
                _ => Action::ReuseOrFill,
            },
            Layer::Luks(index) if self.volumes[index].step.action == Action::Reuse => Action::Make,
            Layer::Luks(index) => return Ok((None, self.volumes[index].step.action)),
        };
        let mut found = None;
        let is_seen = self.inspect(storage, layer, false, &mut |target, range| {
            probe::identify(target, range).map(|seen| found = seen)
        })?;
        Ok((
            found,
            if is_seen || otherwise != Action::Make {
                otherwise
            } else {
                Action::ReuseOrFill
            },
        ))
    }

    fn decide(
        &mut self,
        storage: &Storage,
        layer: Layer,
        name: &str,
        wish: &Wish<'_>,
    ) -> Result<(Action, Option<Found>)> {
        let (found, otherwise) = self.content(storage, layer)?;
        let action = match &found {
            _ if wish.wipes => Action::Make,
            None => otherwise,
            Some(found) if wish.is_met_by(found) => Action::Reuse,
            Some(_) if self.is_cleared(layer) => Action::Make,
            Some(found) => bail!(wish.mismatch(found)),
        };
        match &found {
            Some(found) if action == Action::Reuse => {
                self.add_reuse(layer, name, &found.to_string(), wish.flag)
            }
            _ => {
                wish.check_uuid()?;
                self.add_format(layer, name, found.as_ref(), wish.setting())?;
                self.made.insert(layer, wish.made());
            }
        }
        if wish.kind != "none" {
            let is_on_old_array = matches!(layer, Layer::Raid(index)
                if matches!(self.arrays[index], Array::Existing { .. }));
            let (verb, doubt) = match action {
                Action::Reuse => ("Reuse:", ""),
                Action::ReuseOrFill if is_on_old_array => {
                    ("Reuse:", ", or make it if none is there")
                }
                _ => ("Make:", ""),
            };
            self.lines
                .push(format!("{verb:<12}{} on {name}{doubt}", wish.name()));
        }
        Ok((action, found.filter(|_| action == Action::Reuse)))
    }

    pub(super) fn add_volume(
        &mut self,
        storage: &Storage,
        wanted: &Luks,
        remote: &resource::Remote<'_>,
    ) -> Result<()> {
        ensure!(
            !wanted.has(Luks::clevis) && !wanted.cex.enabled,
            "clevis and cex cannot be set up at install time; use a key file, or the installed system's config"
        );
        let key = resource::read(&wanted.key_file, remote).context("its key file")?;
        ensure!(
            !key.is_empty(),
            "it needs a key file: a key made at install time would be lost at the reboot"
        );
        programs::find("cryptsetup")?;
        let layer = self.claim(storage, &wanted.device)?;
        let (action, _) = self.decide(storage, layer, &wanted.device, &Wish::of_volume(wanted))?;
        self.volumes.push(Volume {
            step: Step { layer, action },
            key,
        });
        self.disks.volumes.push((wanted.name.clone(), layer));
        if action == Action::Reuse && wanted.has_lasting_options() {
            self.add_act(
                Harm::Edit,
                "open_options",
                format!("the LUKS header of {}", wanted.device),
                layer,
            );
        }
        self.inspect(
            storage,
            Layer::Luks(self.volumes.len() - 1),
            true,
            &mut |_, _| Ok(()),
        )
        .context(
            "its key file does not open the volume that is there; correct the key, or \
                 set wipe_volume",
        )
        .map(drop)
    }

    pub(super) fn add_filesystem(
        &mut self,
        storage: &Storage,
        wanted: &Filesystem,
        items: Vec<Item>,
    ) -> Result<()> {
        let layer = self.claim(storage, &wanted.device)?;
        let (action, reused) = match wanted.format.as_str() {
            "" => (Action::Reuse, None),
            _ => self.decide(
                storage,
                layer,
                &wanted.device,
                &Wish::of(wanted, self.disks.layout),
            )?,
        };
        if action != Action::Reuse && wanted.format != "none" {
            programs::find(&programs::maker_of(&wanted.format))?;
        }
        if !items.is_empty() {
            volume::check_mountable(
                reused
                    .as_ref()
                    .map_or(wanted.format.as_str(), |found| found.kind),
            )?;
        }
        if !items.is_empty() && action == Action::Reuse && self.disks.shipped_at(layer).is_none() {
            self.add_edits(storage, layer, wanted, &items)?;
        }
        self.lines.extend(
            items
                .iter()
                .map(|item| format!("Write:      {} on {}", item.name, wanted.device)),
        );
        self.filesystems.push((Step { layer, action }, items));
        Ok(())
    }

    /// Checks the files that are to be written on a filesystem that is reused.
    fn add_edits(
        &mut self,
        storage: &Storage,
        layer: Layer,
        wanted: &Filesystem,
        items: &[Item],
    ) -> Result<()> {
        let removing = |volume: Option<&volume::Volume>| {
            items
                .iter()
                .filter(|item| item.may_remove_a_folder(volume))
                .collect()
        };
        let mut emptied: Vec<_> = removing(None);
        self.inspect(storage, layer, true, &mut |target, range| {
            volume::inspect(
                target,
                &Part::data(range, &wanted.mount_options),
                |volume| {
                    emptied = removing(Some(volume));
                    items
                        .iter()
                        .try_for_each(|item| item.check(volume).map(drop))
                },
            )
        })?;
        self.add_act(
            Harm::Edit,
            "files",
            format!("the filesystem on {}", wanted.device),
            layer,
        );
        for item in emptied {
            self.add_act(
                Harm::Format,
                "overwrite of a folder",
                format!("all under {}", item.name),
                layer,
            );
        }
        Ok(())
    }
}
