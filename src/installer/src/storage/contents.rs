//! Decides, from what a device already holds, whether a snippet's volumes and filesystems are
//! created or reused.

use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};

use glowplug_ignition::model::{Filesystem, Luks, Section, Storage};
use glowplug_ignition::resource;

use super::desired::DesiredContent;
use super::files::Item;
use super::layers::Layer;
use super::plan::{Action, Array, Step, StoragePlan, Volume};
use super::programs;
use crate::disk::md;
use crate::disk::operations::Impact;
use crate::disk::probe::{self, Content};
use crate::disk::target::Target;
use crate::disk::volume::{self, FilesystemRange};

/// A callback that receives a read-only device and the range of it to inspect.
type Inspector<'a> = dyn FnMut(&Target, Range<u64>) -> Result<()> + 'a;

impl StoragePlan {
    /// Calls `inspector` on the layer's current contents, and returns whether that was possible.
    /// For an array that is not a mirror, only the start can be inspected.
    pub(super) fn inspect(
        &self,
        storage: &Storage,
        layer: Layer,
        needs_all: bool,
        inspector: &mut Inspector<'_>,
    ) -> Result<bool> {
        match layer {
            Layer::OnDisk(..) => self.disks.extent(layer).map_or(Ok(false), |extent| {
                inspector(&extent.disk, extent.range).map(|()| true)
            }),
            Layer::Raid(index) => match self.arrays[index] {
                Array::Existing {
                    first: Some(first),
                    is_mirror,
                    ..
                } if is_mirror || !needs_all => {
                    self.inspect(storage, first, true, &mut |target, range| {
                        inspector(
                            target,
                            md::member(target, &range)?
                                .context("its superblock has disappeared")?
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
                    let device = target.attach_loop(&range, false)?;
                    let open = programs::open_volume(
                        &storage.luks[index],
                        &self.volumes[index].key,
                        device.path(),
                        false,
                    )?;
                    let inside = Target::open_read_only(&open.path)?;
                    inspector(&inside, 0..inside.size)
                },
            ),
            Layer::Luks(_) => Ok(false),
        }
    }

    /// Returns what a layer will hold at the time that it is set up, and the action to take if no
    /// content is recognised.
    fn content(&self, storage: &Storage, layer: Layer) -> Result<(Option<Content>, Action)> {
        let fallback = match layer {
            Layer::OnDisk(..) if !self.may_reuse(layer) => return Ok((None, Action::Make)),
            Layer::OnDisk(..) => return Ok((self.disks.content(layer)?, Action::Make)),
            Layer::Raid(index) => match self.arrays[index] {
                Array::Existing {
                    is_mirror: true, ..
                } => Action::Make,
                Array::New(action) => return Ok((None, action)),
                _ => Action::ReuseOrMakeIfBlank,
            },
            Layer::Luks(index) if self.volumes[index].step.action == Action::Reuse => Action::Make,
            Layer::Luks(index) => return Ok((None, self.volumes[index].step.action)),
        };
        let mut content = None;
        let was_inspected = self.inspect(storage, layer, false, &mut |target, range| {
            probe::identify(target, range).map(|identified| content = identified)
        })?;
        Ok((
            content,
            if was_inspected || fallback != Action::Make {
                fallback
            } else {
                Action::ReuseOrMakeIfBlank
            },
        ))
    }

    fn decide(
        &mut self,
        storage: &Storage,
        layer: Layer,
        name: &str,
        desired: &DesiredContent<'_>,
    ) -> Result<(Action, Option<Content>)> {
        let (content, fallback) = self.content(storage, layer)?;
        let action = match &content {
            _ if desired.wipes => Action::Make,
            None => fallback,
            Some(content) if desired.is_satisfied_by(content) => Action::Reuse,
            Some(_) if self.is_cleared(layer) => Action::Make,
            Some(content) => bail!(desired.mismatch(content)),
        };
        match &content {
            Some(content) if action == Action::Reuse => {
                self.add_reuse(layer, name, &content.to_string(), desired.wipe_setting)
            }
            _ => {
                desired.check_uuid()?;
                self.add_format(layer, name, content.as_ref(), desired.setting())?;
                self.planned_content
                    .insert(layer, desired.planned_content());
            }
        }
        if desired.kind != "none" {
            let is_on_old_array = matches!(layer, Layer::Raid(index)
                if matches!(self.arrays[index], Array::Existing { .. }));
            let (verb, caveat) = match action {
                Action::Reuse => ("Reuse:", ""),
                Action::ReuseOrMakeIfBlank if is_on_old_array => {
                    ("Reuse:", ", or make it if none is there")
                }
                _ => ("Make:", ""),
            };
            self.lines
                .push(format!("{verb:<12}{} on {name}{caveat}", desired.name()));
        }
        Ok((action, content.filter(|_| action == Action::Reuse)))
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
        let (action, _) = self.decide(
            storage,
            layer,
            &wanted.device,
            &DesiredContent::of_volume(wanted),
        )?;
        self.volumes.push(Volume {
            step: Step { layer, action },
            key,
        });
        self.disks.volumes.push((wanted.name.clone(), layer));
        if action == Action::Reuse && wanted.has_persistent_options() {
            self.add_operation(
                Impact::Edit,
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
                &DesiredContent::of(wanted, self.disks.layout),
            )?,
        };
        if action != Action::Reuse && wanted.format != "none" {
            programs::find(&programs::mkfs_program(&wanted.format))?;
        }
        if !items.is_empty() {
            volume::check_mountable(
                reused
                    .as_ref()
                    .map_or(wanted.format.as_str(), |content| content.kind),
            )?;
        }
        if !items.is_empty()
            && action == Action::Reuse
            && self.disks.image_partition_at(layer).is_none()
        {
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

    /// Checks the files that will be written to a reused filesystem, and records the operations.
    fn add_edits(
        &mut self,
        storage: &Storage,
        layer: Layer,
        wanted: &Filesystem,
        items: &[Item],
    ) -> Result<()> {
        let find_folder_removals = |volume: Option<&volume::Volume>| {
            items
                .iter()
                .filter(|item| item.may_remove_a_folder(volume))
                .collect()
        };
        let mut folder_removals: Vec<_> = find_folder_removals(None);
        self.inspect(storage, layer, true, &mut |target, range| {
            volume::inspect(
                target,
                &FilesystemRange::data(range, &wanted.mount_options),
                |volume| {
                    folder_removals = find_folder_removals(Some(volume));
                    items
                        .iter()
                        .try_for_each(|item| item.check(volume).map(drop))
                },
            )
        })?;
        self.add_operation(
            Impact::Edit,
            "files",
            format!("the filesystem on {}", wanted.device),
            layer,
        );
        for item in folder_removals {
            self.add_operation(
                Impact::Format,
                "overwrite of a folder",
                format!("all under {}", item.name),
                layer,
            );
        }
        Ok(())
    }
}
