//! What a config wants a device to hold.

use anyhow::{Result, ensure};

use glowplug_ignition::model::{Filesystem, Luks};

use super::layout::Layout;
use crate::disk::probe::Found;
use crate::disk::tag::Tag;

pub struct Wish<'a> {
    pub kind: &'a str,
    pub label: &'a str,
    pub uuid: &'a str,
    pub wipes: bool,
    /// The label of a filesystem that matches whatever its format.
    any_format: Option<&'static str>,
    /// The setting that allows a wipe.
    pub flag: &'static str,
}

impl<'a> Wish<'a> {
    pub fn of(wanted: &'a Filesystem, layout: &Layout) -> Self {
        let Filesystem {
            format,
            label,
            uuid,
            wipe_filesystem,
            ..
        } = wanted;
        Self {
            kind: format,
            label,
            uuid,
            wipes: *wipe_filesystem,
            flag: "wipe_filesystem",
            any_format: layout.any_format,
        }
    }

    pub fn of_volume(wanted: &'a Luks) -> Self {
        Self {
            kind: "LUKS",
            label: &wanted.label,
            uuid: &wanted.uuid,
            wipes: wanted.wipe_volume,
            flag: "wipe_volume",
            any_format: None,
        }
    }

    pub fn is_met_by(&self, found: &Found) -> bool {
        (found.kind == self.kind || self.any_format == Some(&found.label))
            && (self.label.is_empty() || found.bears(Tag::Label, self.label))
            && (self.uuid.is_empty() || found.bears(Tag::Uuid, self.uuid))
    }

    /// Fails on a UUID that no maker takes.
    pub fn check_uuid(&self) -> Result<()> {
        let digits = self.uuid.replace('-', "");
        let (is_valid, form) = match self.kind {
            "vfat" => (
                digits.len() <= 8 && u32::from_str_radix(&digits, 16).is_ok(),
                "12AB-34CD",
            ),
            _ if ["clear", "random", "time"].contains(&self.uuid) => (true, ""),
            _ => (self.uuid.parse::<uuid::Uuid>().is_ok(), "uuidgen prints"),
        };
        ensure!(
            is_valid || self.uuid.is_empty(),
            "its uuid is not valid for {}; write it as {form}",
            self.kind
        );
        Ok(())
    }

    /// The setting that asks for a device to be formatted.
    pub fn setting(&self) -> &'static str {
        if self.wipes { self.flag } else { "format" }
    }

    pub fn mismatch(&self, found: &Found) -> String {
        format!(
            "it holds {found}, which does not match; set {} to erase that",
            self.flag
        )
    }

    pub fn name(&self) -> String {
        [self.kind, self.label].join(" ").trim().to_owned()
    }

    /// What the device holds once this has been made on it.
    pub fn made(&self) -> Option<Found> {
        let kind = ["ext4", "xfs", "btrfs", "vfat", "swap", "LUKS"]
            .into_iter()
            .find(|kind| *kind == self.kind)?;
        Some(Found {
            kind,
            label: self.label.to_owned(),
            uuid: self.uuid.replace('-', ""),
        })
    }
}
