//! What `render` and `mirror` need to know of an operating system.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;

use glowplug_agent::fetches::Fetch;
use glowplug_agent::systemd::units::Unit;
use glowplug_base::fetch::{Fetcher, Location};
use glowplug_base::mac::Mac;
use glowplug_base::sys::architecture::Architecture;
use glowplug_cluster::kube::etcd::Member;

use super::outbound::Outbound;
use super::system::{Release, System};
use crate::image::signature::ListedDigest;

pub trait Provisioner: Sync {
    /// The value of `os` in a cluster file.
    fn id(&self) -> &'static str;
    fn default_version(&self) -> &'static str;
    /// Fails if the system does not support this machine's combination of settings.
    fn check(&self, _: &OsSettings) -> Result<()> {
        Ok(())
    }
    /// The folder of the system's trusted CAs, if it differs from a node's default.
    fn trusted_certs_dir(&self) -> Option<&'static str> {
        None
    }
    /// Whether the system's releases move to each new version of Linux within weeks.
    fn follows_mainline_linux(&self) -> bool {
        false
    }
    /// Returns the config that the installed system reads at its first boot.
    fn installed_config(&self, host: &Host<'_>, payload: Payload) -> Result<Config>;
    fn installer(&self) -> Installer;

    fn netboot(&self) -> Option<&'static Netboot> {
        match self.installer() {
            Installer::Glowplug(netboot) => Some(netboot),
            Installer::Native(_) => None,
        }
    }
}

pub enum Installer {
    /// glowplug installs the system, from its own initramfs or from the system's live image.
    Glowplug(&'static Netboot),
    /// The system's own installer does the install.
    Native(&'static NativeInstaller),
}

/// How a system that glowplug installs is booted over the network, and cached.
pub struct Netboot {
    pub system: &'static dyn System,
    /// The cluster file's key that selects a channel.
    pub channel_key: &'static str,
    /// The values of that key. Each has the form `CHANNEL` or `ID-CHANNEL`.
    pub channels: &'static [&'static str],
    /// Whether a version has the format that this system uses.
    pub is_version: fn(&str) -> bool,
    /// The account that is given the SSH keys.
    pub admin: &'static str,
    /// The kernel arguments that name an Ignition config. `render` writes the first.
    pub config_url_keys: &'static [&'static str],
    pub live_image: Option<LiveImage>,
    /// The cache's folder for an architecture, relative to Matchbox's assets.
    pub cache_folder: fn(Architecture) -> &'static str,
    /// The prefix that the paths of one version's files share in the cache's folder.
    pub cache_prefix: fn(&str) -> String,
    /// The system's own name for an architecture.
    pub board: fn(Architecture) -> &'static str,
    /// Turns the URL of the user's mirror into the URL of one architecture's releases.
    pub mirror_url: fn(&str, Architecture) -> String,
    /// Lists the files that the cache needs for a release.
    pub cached: fn(&Fetcher, &Release) -> Result<CachedRelease>,
    pub updates: Updates,
}

/// The files with which the system's updater moves a running machine to another release.
pub struct Updates {
    /// Lists a machine's files, relative to the cache's folder or a mirror. Only the first is sure
    /// to exist.
    pub paths: fn(&OsSettings) -> Vec<String>,
    /// The URL that the paths are relative to if there is no mirror.
    pub upstream: fn(Architecture) -> String,
    /// Whether each file has its digest beside it. If not, the files are small lists.
    pub have_checksums: bool,
}

/// The system's own PXE image, in which glowplug can run.
pub struct LiveImage {
    /// The file names of the kernel and the initramfs.
    pub files: [&'static str; 2],
    /// The URL of the upstream folder that holds `files`.
    pub url: fn(&OsSettings) -> String,
    /// The kernel argument that makes the live image run Ignition.
    pub first_boot_argument: &'static str,
    /// The folder from which the live image reads extra CAs.
    pub ca_folder: &'static str,
}

/// A release's files in the cache. Paths are relative to the system's folder there.
pub struct CachedRelease {
    pub files: Vec<ReleaseFile>,
    /// The path and contents of each small file that lists versions.
    pub listings: Vec<(PathBuf, Vec<u8>)>,
    pub link: Option<VersionLink>,
}

/// A name such as `current`, and the version that it stands for.
pub struct VersionLink {
    pub name: String,
    pub version: String,
    /// Extracts the part of a version that all releases of one channel share.
    pub channel_part: fn(&str) -> Option<&str>,
}

pub struct ReleaseFile {
    pub source: Location,
    pub path: PathBuf,
    /// The places where the signature may be. The first that exists is used.
    pub signatures: Vec<Location>,
    pub digest: Option<ListedDigest>,
    pub role: ReleaseFileRole,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ReleaseFileRole {
    Image,
    /// An image that only some machines install, so a mirror may lack it.
    OtherImage,
    Live,
}

/// An installer that erases the whole disk, and knows none of glowplug's arguments.
pub struct NativeInstaller {
    /// The name, for messages, of the kind of file that drives the installer, such as "kickstart".
    pub recipe: &'static str,
    /// The part of a Matchbox profile's name between the cluster's name and the machine's name.
    pub profile: &'static str,
    /// The warning that `mirror` prints, since it does not fetch this installer's files.
    pub mirror_warning: &'static str,
    /// Returns what a machine boots, without the user's kernel arguments, and the installer's
    /// config.
    pub stage: fn(&Host<'_>) -> (Boot, Config),
}

/// One machine's operating system settings from the cluster file.
#[derive(Clone)]
pub struct OsSettings {
    pub provisioner: &'static dyn Provisioner,
    pub architecture: Architecture,
    pub channel: &'static str,
    pub version: Option<String>,
    pub oem: Option<String>,
    pub protocol: &'static str,
    pub is_cached: bool,
    /// The install disk, or `None` if the installer chooses it.
    pub disk: Option<String>,
    /// The second disk of a mirrored root.
    pub root_mirror: Option<String>,
    pub ssh_keys: Vec<String>,
    pub outbound: Outbound,
    pub snippets: Snippets,
    pub install_snippets: Snippets,
}

/// Many machines share each snippet, and most share the whole list, so both are reference-counted.
pub type Snippets = Arc<[Arc<glowplug_ignition::Config>]>;

impl OsSettings {
    pub fn version(&self) -> &str {
        self.version
            .as_deref()
            .unwrap_or(self.provisioner.default_version())
    }
}

/// One machine of a cluster.
pub struct Host<'a> {
    pub cluster_name: &'a str,
    /// Matchbox's URL, without a trailing slash.
    pub endpoint: &'a str,
    pub member: &'a Member,
    pub mac: Mac,
    pub os: &'a OsSettings,
}

/// The files and units that make a machine a node, on any operating system.
pub struct Payload {
    /// The path, mode and text of each file.
    pub files: Vec<(String, u32, String)>,
    pub fetches: Vec<Fetch>,
    pub units: Vec<Unit>,
    /// The machine's proxies and CAs. The cluster's own addresses bypass the proxies.
    pub outbound: Outbound,
    /// A controller's etcd environment file. It is used only where glowplug's installer does not
    /// run, and so cannot add it.
    pub etcd_environment: Option<String>,
}

pub struct Boot {
    pub kernel: String,
    pub initrd: String,
    pub arguments: Vec<String>,
}

pub enum Config {
    Ignition(Box<glowplug_ignition::Config>),
    Generic(String),
}
