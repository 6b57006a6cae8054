//! Describes the content that a config wants a device to hold.

use anyhow::{Result, ensure};

use glowplug_ignition::model::{Filesystem, Luks};

use super::layout::Layout;
use crate::disk::probe::Content;
use crate::disk::tag::Tag;

pub struct DesiredContent<'a> {
    pub kind: &'a str,
    pub label: &'a str,
    pub uuid: &'a str,
    pub wipes: bool,
    /// The label of a filesystem that matches regardless of its format.
    any_format: Option<&'static str>,
    /// The setting that allows a wipe.
    pub wipe_setting: &'static str,
}

impl<'a> DesiredContent<'a> {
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
            wipe_setting: "wipe_filesystem",
            any_format: layout.any_format,
        }
    }

    pub fn of_volume(wanted: &'a Luks) -> Self {
        Self {
            kind: "LUKS",
            label: &wanted.label,
            uuid: &wanted.uuid,
            wipes: wanted.wipe_volume,
            wipe_setting: "wipe_volume",
            any_format: None,
        }
    }

    pub fn is_satisfied_by(&self, content: &Content) -> bool {
        (content.kind == self.kind || self.any_format == Some(&content.label))
            && (self.label.is_empty() || content.has_tag(Tag::Label, self.label))
            && (self.uuid.is_empty() || content.has_tag(Tag::Uuid, self.uuid))
    }

    /// Fails if the UUID is in a form that mkfs or cryptsetup would reject.
    pub fn check_uuid(&self) -> Result<()> {
        let digits = self.uuid.replace('-', "");
        let (is_valid, form) = match self.kind {
            "vfat" => (
                digits.len() <= 8 && u32::from_str_radix(&digits, 16).is_ok(),
                "12AB-34CD",
            ),
            _ if ["clear", "random", "time"].contains(&self.uuid) => (true, ""),
            _ => (
                self.uuid.parse::<uuid::Uuid>().is_ok(),
                "a UUID like those from uuidgen",
            ),
        };
        ensure!(
            is_valid || self.uuid.is_empty(),
            "its uuid is not valid for {}; write it as {form}",
            self.kind
        );
        Ok(())
    }

    /// Returns the setting that causes the device to be formatted.
    pub fn setting(&self) -> &'static str {
        if self.wipes {
            self.wipe_setting
        } else {
            "format"
        }
    }

    pub fn mismatch(&self, content: &Content) -> String {
        format!(
            "it holds {content}, which does not match; set {} to erase that",
            self.wipe_setting
        )
    }

    pub fn name(&self) -> String {
        [self.kind, self.label].join(" ").trim().to_owned()
    }

    /// Returns what the device will hold once it has been formatted.
    pub fn planned_content(&self) -> Option<Content> {
        let kind = ["ext4", "xfs", "btrfs", "vfat", "swap", "LUKS"]
            .into_iter()
            .find(|kind| *kind == self.kind)?;
        Some(Content {
            kind,
            label: self.label.to_owned(),
            uuid: self.uuid.replace('-', ""),
        })
    }
}
