//! What an install needs to know of an operating system.

use anyhow::{Result, bail};
use tracing::warn;

use glowplug_base::fetch::{Fetcher, Location};
use glowplug_base::sys::cmdline::Parameter;
use glowplug_base::sys::efivars::SecureBoot;
use glowplug_ignition::Config;
use glowplug_ignition::model::Storage;

use super::addition::{Addition, Site};
use super::release::ReleaseArgs;
use super::setup::Setup;
use crate::disk::gpt::{Partition, Table};
use crate::disk::target::Target;
use crate::image::signature::ListedDigest;
use crate::image::trust::Publisher;
use crate::net::plan::Uplink;
use crate::storage::{Kernel, Layout};

/// A `version` is empty where it is not known, as for an image file.
pub trait System: Sync {
    /// Short, for messages.
    fn name(&self) -> &'static str;
    /// In full, as the firmware's boot menu shows it.
    fn title(&self) -> &'static str {
        self.name()
    }

    // Finding a release, and its trust.

    /// `read` gives the text of a file on the running system, or nothing.
    fn choose_release(&self, _: &ReleaseArgs, _read: &dyn Fn(&str) -> String) -> Result<Release> {
        bail!("{} has no releases; name an image", self.name())
    }
    /// The image for a disk with sectors of this size, where the system has several.
    fn find_image(&self, _: &Fetcher, _: Release, _sector_size: u64) -> Result<ReleaseImage> {
        bail!("{} has no releases; name an image", self.name())
    }
    /// The version that an image's file name tells.
    fn version_in(&self, _file_name: &str) -> Option<String> {
        None
    }
    /// Whether a local image with no signature beside it is taken on the user's word.
    fn takes_unsigned_files(&self) -> bool {
        true
    }
    /// The same install in glowplug's kernel arguments, where these are its own installer's.
    fn translate_arguments(&self, _: &[Parameter]) -> Result<Option<Vec<Parameter>>> {
        Ok(None)
    }
    /// Whose signature counts where the user names no key.
    fn publisher(&self) -> Option<&'static Publisher> {
        None
    }

    // Its layout, and placing a config.

    fn is_image(&self, table: &Table) -> bool;
    fn layout(&self) -> &'static Layout;
    /// What must be added to the image for its first boot to bring about `setup`. `table` is the
    /// install disk's final one.
    fn additions(&self, setup: &Setup, table: &Table) -> Result<Vec<Addition>>;
    /// The folder that `-n` copies from the running system, and where its files go.
    fn network_folders(&self) -> [&'static str; 2] {
        ["/run/systemd/network", "/etc/systemd/network"]
    }
    /// What puts its root on a RAID 1 of the install disk and a second one.
    fn mirror_root(&self, _image: &Table, _second_disk: &str, _: &Setup) -> Result<RootMirror> {
        bail!("the root of {} cannot be mirrored", self.name())
    }

    // Recognising an install.

    /// Whether the system would take the disk for its own, beside the one that it booted from too.
    fn claims(&self, _: &Table) -> bool {
        false
    }
    /// Whether, on a disk that it claims, a partition with this label is part of the system.
    fn owns_partition(&self, _label: &str) -> bool {
        false
    }
    /// Whether another disk with this table would mislead its boot.
    fn is_misled_by(&self, table: &Table) -> bool {
        self.claims(table)
    }
    /// Whether a disk that it claims holds all that a finished install has.
    fn is_finished(&self, _: &Target, _: &Table) -> Result<bool> {
        Ok(false)
    }
    /// The partition that holds the record of the install.
    fn record_site(&self) -> Site;
    /// That partition on a disk that it claims.
    fn record_partition<'a>(&self, table: &'a Table) -> Option<&'a Partition> {
        table.labelled(self.record_site().label)
    }

    // What its configs and its kernel support.

    /// Fails if the first boot is sure to fail on the config.
    fn check_config(&self, _version: &str, _config: &Config, _: Uplink) -> Result<()> {
        Ok(())
    }
    /// Whether it turns a config of Ignition spec 2 into spec 3.
    fn converts_spec_2(&self, _version: &str) -> bool {
        false
    }
    fn kernel(&self, _version: &str) -> Kernel {
        None
    }
    /// Whether it cannot reach a disk that lies behind this driver.
    fn lacks_driver(&self, _version: &str, _driver: &str) -> bool {
        false
    }
    /// Fails if that firmware is sure to refuse its boot loaders.
    fn check_secure_boot(&self, _version: &str, _: &SecureBoot) -> Result<()> {
        warn!("Secure Boot is on, so the image will boot only if its loaders are signed");
        Ok(())
    }
}

pub struct RootMirror {
    /// It is applied as a snippet.
    pub now: Storage,
    pub at_first_boot: Storage,
}

#[derive(Clone)]
pub struct Release {
    pub system: &'static dyn System,
    pub version: String,
    pub channel: String,
    /// The system's own name for the architecture.
    pub board: String,
    /// As Rust names it.
    pub architecture: String,
    pub oem: Option<String>,
    /// The mirror.
    pub base: Location,
    /// A folder that may hold the image too.
    pub cache: Option<Location>,
}

pub struct ReleaseImage {
    /// With a name such as `current` replaced by its version.
    pub release: Release,
    pub location: Location,
    pub signature: Location,
    pub digest: Option<ListedDigest>,
}

impl Release {
    /// On a mirror that has a folder for each version.
    pub fn file(&self, name: &str) -> Location {
        self.base.child(&self.version).child(name)
    }

    /// With no `sector_size`, as for a file, it is the image for 512 bytes.
    pub fn find_image(self, fetcher: &Fetcher, sector_size: Option<u64>) -> Result<ReleaseImage> {
        self.system
            .find_image(fetcher, self, sector_size.unwrap_or(512))
    }
}
