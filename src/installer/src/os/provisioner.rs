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
    /// Refuses a combination that one machine cannot be given.
    fn check(&self, _: &OsSettings) -> Result<()> {
        Ok(())
    }
    /// Where it keeps the CAs that it trusts, if a node's default is not that.
    fn trusted_certs_dir(&self) -> Option<&'static str> {
        None
    }
    /// What the installed system reads at its first boot.
    fn installed_config(&self, host: &Host<'_>, payload: Payload) -> Result<Config>;
    fn installer(&self) -> Installer;

    fn netboot(&self) -> Option<&'static Netboot> {
        match self.installer() {
            Installer::Glowplug(netboot) => Some(netboot),
            Installer::Own(_) => None,
        }
    }
}

pub enum Installer {
    /// From its own initramfs, or from the system's live image.
    Glowplug(&'static Netboot),
    Own(&'static NativeInstaller),
}

/// How a system that glowplug installs is booted over the network, and cached.
pub struct Netboot {
    pub system: &'static dyn System,
    /// The cluster file's key for a channel, and its values. Each is `CHANNEL` or `ID-CHANNEL`.
    pub channel_key: &'static str,
    pub channels: &'static [&'static str],
    /// Whether a version is of this system's form.
    pub is_version: fn(&str) -> bool,
    /// The account that is given the SSH keys.
    pub admin: &'static str,
    /// The kernel arguments that name an Ignition config. `render` writes the first.
    pub config_url_keys: &'static [&'static str],
    pub live_image: Option<LiveImage>,
    /// Under Matchbox's assets.
    pub cache_folder: fn(Architecture) -> &'static str,
    /// How the paths of a version's files start in that folder.
    pub cache_prefix: fn(&str) -> String,
    /// The system's own name for an architecture.
    pub board: fn(Architecture) -> &'static str,
    /// Where a mirror that the user named has that architecture's releases.
    pub mirror_url: fn(&str, Architecture) -> String,
    /// What the cache holds of a release.
    pub cached: fn(&Fetcher, &Release) -> Result<Cached>,
}

/// The system's own PXE image, in which glowplug can run.
pub struct LiveImage {
    /// Its kernel and initramfs.
    pub files: [&'static str; 2],
    /// The folder that holds those on the makers' own server.
    pub url: fn(&OsSettings) -> String,
    /// What makes it run Ignition.
    pub first_boot_argument: &'static str,
    /// Where it takes more CAs from.
    pub ca_folder: &'static str,
}

/// Paths start from the system's folder in the cache.
pub struct Cached {
    pub files: Vec<ReleaseFile>,
    /// The small files that tell versions, with their contents.
    pub listings: Vec<(PathBuf, Vec<u8>)>,
    pub link: Option<VersionLink>,
}

/// A name such as `current`, and the version that it stands for.
pub struct VersionLink {
    pub name: String,
    pub version: String,
    /// The part of a version that all of one channel share.
    pub channel_mark: fn(&str) -> Option<&str>,
}

pub struct ReleaseFile {
    pub source: Location,
    pub path: PathBuf,
    /// The first that is there counts.
    pub signatures: Vec<Location>,
    pub digest: Option<ListedDigest>,
    pub role: ReleaseFileRole,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ReleaseFileRole {
    Image,
    /// Only some machines would install it, so a mirror may lack it.
    OtherImage,
    Live,
}

/// An installer that erases the whole disk, and knows none of glowplug's arguments.
pub struct NativeInstaller {
    /// What drives it, for messages.
    pub recipe: &'static str,
    /// The part of a Matchbox profile's name between the cluster's and the machine's.
    pub profile: &'static str,
    /// What `mirror` says in place of fetching its files.
    pub mirror_warning: &'static str,
    /// What a machine boots, without the user's kernel arguments, and the recipe.
    pub stage: fn(&Host<'_>) -> (Boot, Config),
}

/// What a cluster file says of one machine's system.
#[derive(Clone)]
pub struct OsSettings {
    pub provisioner: &'static dyn Provisioner,
    pub architecture: Architecture,
    pub channel: &'static str,
    pub version: Option<String>,
    pub oem: Option<String>,
    pub protocol: &'static str,
    pub is_cached: bool,
    /// None if the installer is to choose the disk.
    pub disk: Option<String>,
    /// The second disk of a mirrored root.
    pub root_mirror: Option<String>,
    pub ssh_keys: Vec<String>,
    pub outbound: Outbound,
    pub snippets: Snippets,
    pub install_snippets: Snippets,
}

/// Many machines share each of them, and most share the list.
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
    /// Matchbox's, with no final slash.
    pub endpoint: &'a str,
    pub member: &'a Member,
    pub mac: Mac,
    pub os: &'a OsSettings,
}

/// What makes a machine a node, whichever system carries it.
pub struct Payload {
    /// Each path, mode and text.
    pub files: Vec<(String, u32, String)>,
    pub fetches: Vec<Fetch>,
    pub units: Vec<Unit>,
    /// The machine's own, with the cluster's addresses excepted.
    pub outbound: Outbound,
    /// A controller's, where glowplug's installer is not there to add it.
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
