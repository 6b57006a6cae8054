//! What an install needs to know of an operating system.

use anyhow::{Result, bail};
use tracing::warn;

use glowplug_base::fetch::{Fetcher, Location};
use glowplug_base::sys::cmdline::Parameter;
use glowplug_base::sys::efivars::SecureBoot;
use glowplug_base::warnings::Warnings;
use glowplug_cluster::kube::version::Version;
use glowplug_ignition::Config;
use glowplug_ignition::model::Storage;

use super::addition::{Addition, ImagePartition};
use super::release::ReleaseArgs;
use super::setup::Setup;
use crate::disk::gpt::{Partition, Table};
use crate::disk::probe;
use crate::disk::target::Target;
use crate::image::signature::ListedDigest;
use crate::image::trust::Publisher;
use crate::net::plan::Uplink;
use crate::storage::{Kernel, Layout};

/// An operating system that glowplug can install. Every `version` argument is empty if the version
/// is unknown, as it is for an image file.
pub trait System: Sync {
    /// The system's short name, for messages.
    fn name(&self) -> &'static str;
    /// The system's full name, as the firmware's boot menu shows it.
    fn title(&self) -> &'static str {
        self.name()
    }

    // These methods find a release and say whose signature it needs.

    /// Chooses the release that the options ask for. `read` returns the text of a file on the
    /// running system, or an empty string.
    fn choose_release(&self, _: &ReleaseArgs, _read: &dyn Fn(&str) -> String) -> Result<Release> {
        bail!("{} has no releases; name an image", self.name())
    }
    /// Finds the release's image. The sector size matters only if the system has an image for each
    /// size.
    fn find_image(&self, _: &Fetcher, _: Release, _sector_size: u64) -> Result<ReleaseImage> {
        bail!("{} has no releases; name an image", self.name())
    }
    /// The options that select a release's files, for the error when a file cannot be fetched.
    fn release_options_hint(&self) -> &'static str {
        "check -V and -b: the version and the mirror"
    }
    /// Returns the version in an image's file name, if the name is that of this system's images.
    fn version_in(&self, _file_name: &str) -> Option<String> {
        None
    }
    /// Whether a local image may be installed without a signature beside it.
    fn takes_unsigned_files(&self) -> bool {
        true
    }
    /// Translates the kernel arguments of the system's own installer into glowplug's. Returns
    /// `None` if the arguments are not meant for that installer.
    fn translate_arguments(&self, _: &[Parameter]) -> Result<Option<Vec<Parameter>>> {
        Ok(None)
    }
    /// The publisher whose signature is trusted if the user names no key.
    fn publisher(&self) -> Option<&'static Publisher> {
        None
    }

    // These methods describe the image's layout and add configs to it.

    fn is_image(&self, table: &Table) -> bool;
    fn layout(&self) -> &'static Layout;
    /// Returns what must be added to the image so that its first boot applies `setup`. `table` is
    /// the install disk's final partition table.
    fn additions(&self, setup: &Setup, table: &Table) -> Result<Vec<Addition>>;
    /// The folder that `-n` copies from the running system, and where its files go.
    fn network_folders(&self) -> [&'static str; 2] {
        ["/run/systemd/network", "/etc/systemd/network"]
    }
    /// Returns the storage changes that put the root on a RAID 1 of the install disk and a second
    /// disk.
    fn mirror_root(&self, _image: &Table, _second_disk: &str, _: &Setup) -> Result<RootMirror> {
        bail!("the root of {} cannot be mirrored", self.name())
    }

    /// Loads the kernel of a disk that has just been installed, with the arguments that its boot
    /// loader would give it, for kexec.
    fn load_kernel(&self, _: &Target, _: &Table) -> Result<()> {
        bail!("only its own boot loader can start {}", self.name())
    }

    // These methods recognise an existing install.

    /// Whether the system would treat a disk with this table as its own, even if it booted from
    /// another disk.
    fn claims(&self, _: &Table) -> bool {
        false
    }
    /// Whether a partition with this label belongs to the system, on a disk that the system claims.
    fn owns_partition(&self, _label: &str) -> bool {
        false
    }
    /// Whether a second disk with this table could make the system boot from the wrong partitions.
    fn is_misled_by(&self, table: &Table) -> bool {
        self.claims(table)
    }
    /// Whether a disk that the system claims holds a finished install.
    fn is_finished(&self, _: &Target, _: &Table) -> Result<bool> {
        Ok(false)
    }
    /// The partition that holds the record of the install.
    fn record_location(&self) -> ImagePartition;
    /// Finds the partition that holds the record, on a disk that the system claims.
    fn record_partition<'a>(&self, table: &'a Table) -> Option<&'a Partition> {
        table.labelled(self.record_location().label)
    }

    // These methods say which configs and hardware a release supports.

    /// Fails if the first boot is certain to fail on the config.
    fn check_config(
        &self,
        _version: &str,
        _config: &Config,
        _: Uplink,
        _: &Warnings,
    ) -> Result<()> {
        Ok(())
    }
    /// Whether the release converts an Ignition config of spec 2 to spec 3.
    fn converts_spec_2(&self, _version: &str) -> bool {
        false
    }
    fn kernel(&self, _version: &str) -> Kernel {
        None
    }
    /// The oldest containerd that the release may have, if that is known.
    fn containerd(&self, _version: &str) -> Option<Version> {
        None
    }
    /// Changes a node's finished config so that the machine stays on this release. A system whose
    /// nodes never update by themselves has nothing to change.
    fn pin_release(&self, _version: &str, _: &mut Config, _: &Warnings) {}
    /// Whether the release lacks this storage driver, and so cannot reach a disk that needs it.
    fn lacks_driver(&self, _version: &str, _driver: &str) -> bool {
        false
    }
    /// Fails if the firmware is certain to refuse the release's boot loaders.
    fn check_secure_boot(&self, _version: &str, _: &SecureBoot) -> Result<()> {
        warn!("Secure Boot is on, so the image will boot only if its loaders are signed");
        Ok(())
    }
}

/// Whether each of the partitions holds recognisable data, such as a filesystem.
pub(super) fn all_have_contents(target: &Target, partitions: &[&Partition]) -> Result<bool> {
    for partition in partitions {
        if probe::contents(target, partition.range.clone())?.is_empty() {
            return Ok(false);
        }
    }
    Ok(true)
}

pub struct RootMirror {
    /// The storage that the install creates, in the same way as a snippet's.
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
    /// The architecture as Rust names it, such as `x86_64`.
    pub architecture: String,
    pub oem: Option<String>,
    /// The mirror's URL or folder.
    pub base: Location,
    /// A folder to search for the image before the mirror.
    pub cache: Option<Location>,
}

pub struct ReleaseImage {
    /// The release, with a name such as `current` replaced by the actual version.
    pub release: Release,
    pub location: Location,
    pub signature: Location,
    /// The signature's contents, if they were already fetched in the search for the image.
    pub fetched_signature: Option<Vec<u8>>,
    pub digest: Option<ListedDigest>,
}

impl ReleaseImage {
    /// An image whose signature is beside it, and for which no digest is listed.
    pub fn at(release: Release, location: Location) -> Self {
        Self {
            release,
            signature: location.signature(),
            location,
            fetched_signature: None,
            digest: None,
        }
    }
}

impl Release {
    /// Returns a file's location on a mirror that has a folder for each version.
    pub fn file(&self, name: &str) -> Location {
        self.base.child(&self.version).child(name)
    }

    /// Finds the release's image. Without a `sector_size`, as when the target is a file, this is
    /// the image for 512-byte sectors.
    pub fn find_image(self, fetcher: &Fetcher, sector_size: Option<u64>) -> Result<ReleaseImage> {
        self.system
            .find_image(fetcher, self, sector_size.unwrap_or(512))
    }
}
