//! The options of an install. The command line, the kernel arguments, Typhoon's script and the
//! cluster file each produce an `InstallArgs`. `Install` is the validated form.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use clap::{Args, ValueEnum};

use glowplug_base::fetch::{Fetcher, Location, Proxies, Route, Url, web_url};
use glowplug_ignition::Config;

use crate::disk::choose::Majors;
use crate::disk::selector::Selector;
use crate::disk::target::{Access, Target};
use crate::net::NetworkConfig;
use crate::os;
use crate::os::release::{ReleaseArgs, checked_word};
use crate::os::system::Release;

/// The options of `glowplug install` as a separate command, so that PID 1 can parse them.
#[derive(clap::Parser)]
#[command(args_override_self = true, disable_help_flag = true)]
pub struct InstallCommand {
    #[command(flatten)]
    pub args: InstallArgs,
    #[arg(short, long)]
    verbose: bool,
}

#[derive(Args, Clone, Debug, Default)]
pub struct InstallArgs {
    /// Disk to erase: a device, a link to one, an image file, a selector such as
    /// transport=nvme,size>400G, or auto for the machine's only disk or the one that holds an
    /// install
    #[arg(short = 'd', long, value_name = "DISK")]
    pub disk: Option<String>,
    /// Choose the smallest unused disk of more than 10 GB; overrides -d
    #[arg(short = 's', long)]
    pub smallest: bool,
    /// With -s, consider only disks with these major numbers, such as 8,259
    #[arg(short = 'I', long, value_name = "MAJORS")]
    pub include_majors: Option<String>,
    /// With -s, skip disks with these major numbers
    #[arg(short = 'e', long, value_name = "MAJORS")]
    pub exclude_majors: Option<String>,
    /// When to verify the whole image before the first write; auto does so if the disk holds data
    #[arg(
        long,
        value_enum,
        ignore_case = true,
        default_value = "auto",
        value_name = "WHEN"
    )]
    pub verify_first: VerifyFirst,
    /// What to do with a disk that holds a finished install
    #[arg(
        long,
        value_enum,
        ignore_case = true,
        default_value = "replace",
        value_name = "WHAT"
    )]
    pub if_installed: IfInstalled,
    /// An id to record with the install; with --if-installed keep, an install with a different id
    /// is replaced
    #[arg(long, value_name = "TEXT")]
    pub install_id: Option<String>,
    /// With --if-installed keep, replace a damaged install unless it has this --install-id
    #[arg(long)]
    pub replace_damaged: bool,
    /// Erase nothing: refuse to install unless every disk that would be written is blank
    #[arg(long)]
    pub first_install: bool,
    /// Keep the partitions whose GPT name matches this name or pattern; may be repeated
    #[arg(long, value_name = "LABEL")]
    pub keep_partition: Vec<String>,
    /// Keep the partitions with these numbers, such as 5, 5-7, 6- or -7; may be repeated
    #[arg(long, value_name = "RANGE", value_parser = number_range, allow_hyphen_values = true)]
    pub keep_number: Vec<RangeInclusive<u32>>,
    /// Butane or Ignition file whose storage section is applied during the install; may be repeated
    #[arg(long, value_name = "FILE")]
    pub snippet: Vec<String>,
    /// Folder that Butane's `local` paths are relative to
    #[arg(long, value_name = "DIR")]
    pub files_dir: Option<PathBuf>,
    /// Erase Ceph or ZFS data even if the disk is given by a name that can change between boots,
    /// such as /dev/sda
    #[arg(long)]
    pub erase_data: bool,
    /// If a disk is in use, also unmount its filesystems, turn off its swap, and stop arrays or
    /// volumes that extend to other disks
    #[arg(long)]
    pub release_in_use: bool,
    /// Erase anything on other disks that the system could boot by mistake: another install of it,
    /// or a filesystem with one of its labels
    #[arg(long)]
    pub clear_other_installs: bool,
    /// Install even if the release has no driver for the disk's controller
    #[arg(long)]
    pub ignore_missing_driver: bool,
    /// Install even if this machine's Secure Boot would refuse to start the system
    #[arg(long)]
    pub ignore_secure_boot: bool,
    /// Second disk to erase, as a device or a selector; ROOT goes on a RAID 1 of the two disks
    #[arg(long, value_name = "DISK")]
    pub root_mirror: Option<String>,
    /// Read the image back from the disk and compare it before making the disk bootable
    #[arg(long)]
    pub read_back: bool,
    /// Only save the verified image and its signature in the current folder
    #[arg(short = 'D', long)]
    pub download_only: bool,
    /// Check everything and print the plan, but write nothing
    #[arg(short = 'y', long)]
    pub dry_run: bool,
    /// Report the steps, progress, hardware and outcome to this glowplug-server URL
    #[arg(long, value_name = "URL", value_parser = web_url)]
    pub report: Option<Url>,

    #[command(flatten)]
    pub release: ReleaseArgs,
    /// Install this image instead of a release; it is verified if FILE.sig exists
    #[arg(short = 'f', long, value_name = "FILE")]
    pub image: Option<String>,
    /// Install any raw GPT image; it must have a signature at URL.sig, made by the key given with
    /// -k
    #[arg(long, value_name = "URL", conflicts_with_all = ["image", "download_only"])]
    pub image_url: Option<String>,
    /// Trust this OpenPGP key instead of the operating system's signing key
    #[arg(short = 'k', long, value_name = "FILE")]
    pub key: Option<String>,

    /// Ignition or Butane config for the first boot
    #[arg(
        short = 'i',
        long,
        value_name = "FILE",
        help_heading = "Installed system"
    )]
    pub ignition: Option<String>,
    /// Cloud-config, which goes to coreos-cloudinit on Flatcar and becomes a NoCloud seed on any
    /// other system
    #[arg(
        short = 'c',
        long,
        value_name = "FILE",
        help_heading = "Installed system"
    )]
    pub cloud_config: Option<String>,
    /// Copy the running system's network configuration: the units in /run/systemd/network, or
    /// NetworkManager's connections for Fedora CoreOS
    #[arg(short = 'n', long, help_heading = "Installed system")]
    pub copy_network: bool,
    /// Settings for `glowplug node`; glowplug and its units are installed with them
    #[arg(long, value_name = "FILE", help_heading = "Installed system")]
    pub node_config: Option<String>,
    /// Kernel argument for the installed system; may be repeated
    #[arg(long, value_name = "ARG", help_heading = "Installed system")]
    pub kernel_arg: Vec<String>,
    /// Kernel argument for the installed system's first boot only; may be repeated
    #[arg(long, value_name = "ARG", help_heading = "Installed system")]
    pub first_boot_arg: Vec<String>,
    /// Ignition platform for Fedora CoreOS, such as qemu [default: metal]
    #[arg(long, value_name = "ID", help_heading = "Installed system")]
    pub platform: Option<String>,
    /// Add a UEFI boot entry for the disk, and boot it next
    #[arg(short = 'u', long, help_heading = "Installed system")]
    pub uefi: bool,
    /// Under UEFI, add a boot entry for the disk after the entry that started this boot
    #[arg(long, help_heading = "Installed system")]
    pub add_boot_entry: bool,

    #[command(flatten)]
    pub network: NetworkArgs,
    /// Ignored, as in flatcar-install.
    #[arg(short = 't', hide = true)]
    pub unused: Option<String>,
    /// Extra words, which are ignored as in flatcar-install.
    #[arg(hide = true)]
    pub ignored: Vec<String>,
}

#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Network")]
pub struct NetworkArgs {
    /// How long to keep retrying when a download makes no progress
    #[arg(long, value_name = "SECONDS", default_value_t = DEFAULT_TIMEOUT)]
    pub timeout: u32,
    /// Also trust the CAs in this PEM file for HTTPS; may be repeated
    #[arg(long, value_name = "FILE")]
    pub ca_file: Vec<String>,
    /// HTTP proxy [default: from http_proxy, https_proxy and no_proxy]
    #[arg(long, value_name = "URL")]
    pub proxy: Option<String>,
}

const DEFAULT_TIMEOUT: u32 = 180;

impl Default for NetworkArgs {
    fn default() -> Self {
        Self {
            timeout: DEFAULT_TIMEOUT,
            ca_file: Vec::new(),
            proxy: None,
        }
    }
}

impl NetworkArgs {
    pub fn fetcher(&self) -> Result<Fetcher> {
        let route = match location("--proxy", &self.proxy)? {
            None => Route::Environment,
            Some(Location::Url(url)) => Route::Through(Proxies::for_both_schemes(url)),
            Some(Location::Path(_)) => {
                bail!("--proxy takes a URL, such as http://proxy.example.com:3128")
            }
        };
        let ca_files = self
            .ca_file
            .iter()
            .map(|file| file.parse())
            .collect::<Result<Vec<_>>>()
            .context("--ca-file")?;
        Fetcher::new(Duration::from_secs(self.timeout.into()), route, &ca_files)
    }
}

#[derive(ValueEnum, Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum VerifyFirst {
    #[default]
    Auto,
    Always,
    Never,
}

#[derive(ValueEnum, Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum IfInstalled {
    #[default]
    Replace,
    Keep,
}

/// The value of `--disk` that leaves the choice to the installer.
pub const AUTO_DISK: &str = "auto";

pub enum DiskChoice {
    /// The machine's only disk, or the one that holds its install.
    Auto,
    Named(PathBuf),
    Smallest(Majors),
    Selected(Selector),
}

impl DiskChoice {
    /// Whether this choice would still select `disk` if the kernel found the disks in another
    /// order.
    pub fn identifies(&self, disk: &Target) -> bool {
        match (self, &disk.device) {
            (Self::Auto, _) => false,
            (Self::Named(path), _) => !disk.has_kernel_name(&path.to_string_lossy()),
            (Self::Selected(selector), Some(device)) => !selector.uses_kernel_name(&device.info()),
            (Self::Selected(_) | Self::Smallest(_), _) => true,
        }
    }

    fn parse(flag: &str, value: &str) -> Result<Self> {
        if !Selector::is_selector(value) {
            return Ok(Self::Named(value.into()));
        }
        let selector = Selector::parse(value).map(Self::Selected);
        selector.with_context(|| format!("{flag} (write ./NAME for a file)"))
    }
}

/// Where the image comes from, and whose signature it needs.
pub struct Source {
    pub release: Release,
    /// Whether the user named the system with `--os`.
    pub names_system: bool,
    pub image: Option<Location>,
    /// Whether a local image needs a signature too.
    pub must_be_signed: bool,
    pub key: Option<Location>,
}

pub struct Install {
    pub disk: DiskChoice,
    pub root_mirror: Option<DiskChoice>,
    pub source: Source,
    pub ignition: Option<Location>,
    /// The Ignition config's text, if the caller already has it. `ignition` is then only its name
    /// in messages.
    pub ignition_text: Option<String>,
    pub cloud_config: Option<Location>,
    pub node_config: Option<Location>,
    pub kernel_arguments: Vec<String>,
    pub first_boot_arguments: Vec<String>,
    pub platform: Option<String>,
    pub uefi: bool,
    pub add_boot_entry: bool,
    pub kept_labels: Vec<String>,
    pub kept_numbers: Vec<RangeInclusive<u32>>,
    pub snippets: Vec<Location>,
    /// The remainder of the install boot's own config. It is applied before the snippets.
    pub boot_config: Option<Config>,
    pub files_dir: Option<PathBuf>,
    pub erase_data: bool,
    pub release_in_use: bool,
    pub clear_other_installs: bool,
    pub ignore_missing_driver: bool,
    pub ignore_secure_boot: bool,
    pub read_back: bool,
    pub if_installed: IfInstalled,
    pub install_id: Option<String>,
    pub replace_damaged: bool,
    pub first_install: bool,
    /// Whether the install is unattended, so that nobody would read a warning before the machine
    /// reboots.
    pub is_unattended: bool,
    /// Whether to load the new system's kernel afterwards, so that the reboot can skip the firmware.
    pub loads_kernel: bool,
    pub enrolment_token: Option<Vec<u8>>,
    /// Whether to wait for an Ignition config that does not exist yet.
    pub awaits_config: bool,
    /// The network that PID 1 was told to set up.
    pub network: NetworkConfig,
    pub copy_network: bool,
    pub verify_first: VerifyFirst,
    pub dry_run: bool,
    pub real_disk_guard: Option<RealDiskGuard>,
}

/// Forbids writes to real disks, so that only image files and loop devices can be written.
pub struct RealDiskGuard {
    /// Whether the install disk may be written even if it is a real disk.
    pub allows_target: bool,
    pub reason: String,
}

impl Install {
    pub fn keeps_partitions(&self) -> bool {
        !self.kept_labels.is_empty() || !self.kept_numbers.is_empty()
    }

    pub fn access(&self) -> Access {
        Access {
            writable: !self.dry_run,
            may_release_active: self.release_in_use,
        }
    }
}

impl InstallArgs {
    /// Works out where the image comes from. `read` returns the text of a file on the running
    /// system, or an empty string.
    pub fn source(&self, read: impl Fn(&str) -> String) -> Result<Source> {
        let image = location("-f", &self.image)?
            .filter(|_| !self.download_only)
            .or(location("--image-url", &self.image_url)?);
        let (mut system, names_system) = (
            os::named(self.release.os.as_deref())?,
            self.release.os.is_some(),
        );
        if !names_system {
            // The image's file name may identify the system, and so the keys to try.
            let name = image.as_ref().map(Location::file_name).unwrap_or_default();
            match os::systems().find(|candidate| candidate.version_in(&name).is_some()) {
                Some(candidate) => system = candidate,
                None => os::check_default_version(
                    self.release.os_version.as_deref().unwrap_or_default(),
                )?,
            }
        }
        Ok(Source {
            release: system.choose_release(&self.release, &read)?,
            names_system,
            image,
            must_be_signed: self.image_url.is_some()
                || (names_system && !system.takes_unsigned_files()),
            key: location("-k", &self.key)?,
        })
    }

    pub fn install(&self, source: Source) -> Result<Install> {
        let disk = match self.disk.as_deref().filter(|disk| !disk.is_empty()) {
            _ if self.smallest => DiskChoice::Smallest(Majors {
                include: majors("-I", &self.include_majors)?,
                exclude: majors("-e", &self.exclude_majors)?,
            }),
            Some(AUTO_DISK) => DiskChoice::Auto,
            Some(disk) => DiskChoice::parse("-d", disk)?,
            None => bail!(
                "no target disk: name one with -d, choose the smallest with -s, or only download with -D"
            ),
        };
        let mirror = self.root_mirror.as_deref();
        Ok(Install {
            disk,
            root_mirror: mirror
                .map(|disk| DiskChoice::parse("--root-mirror", disk))
                .transpose()?,
            source,
            ignition: location("-i", &self.ignition)?,
            ignition_text: None,
            cloud_config: location("-c", &self.cloud_config)?,
            node_config: location("--node-config", &self.node_config)?,
            kernel_arguments: self.kernel_arg.clone(),
            first_boot_arguments: self.first_boot_arg.clone(),
            platform: (self.platform.as_ref())
                .map(|id| checked_word("platform", id))
                .transpose()?,
            uefi: self.uefi,
            add_boot_entry: self.add_boot_entry,
            kept_numbers: self.keep_number.clone(),
            kept_labels: self.keep_partition.clone(),
            snippets: self
                .snippet
                .iter()
                .map(|file| file.parse())
                .collect::<Result<_>>()
                .context("--snippet")?,
            boot_config: None,
            files_dir: self.files_dir.clone(),
            erase_data: self.erase_data,
            release_in_use: self.release_in_use,
            clear_other_installs: self.clear_other_installs,
            ignore_missing_driver: self.ignore_missing_driver,
            ignore_secure_boot: self.ignore_secure_boot,
            read_back: self.read_back,
            if_installed: self.if_installed,
            install_id: self.install_id.clone().filter(|id| !id.is_empty()),
            replace_damaged: self.replace_damaged,
            first_install: self.first_install,
            enrolment_token: None,
            is_unattended: self.first_install
                || self.report.is_some()
                || self.if_installed == IfInstalled::Keep,
            awaits_config: false,
            loads_kernel: false,
            network: NetworkConfig::default(),
            copy_network: self.copy_network,
            verify_first: self.verify_first,
            dry_run: self.dry_run,
            real_disk_guard: None,
        })
    }
}

/// Parses an option that names a file or URL. As in flatcar-install, an empty value counts as
/// absent. Clap does not parse these options, because its errors would repeat a password in a URL.
pub fn location(flag: &'static str, value: &Option<String>) -> Result<Option<Location>> {
    value
        .as_deref()
        .filter(|text| !text.is_empty())
        .map(str::parse)
        .transpose()
        .context(flag)
}

fn number_range(value: &str) -> Result<RangeInclusive<u32>> {
    let (first, last) = value.split_once('-').unwrap_or((value, value));
    let bound = |text: &str, default: u32| match text.trim() {
        "" => Some(default),
        number => number.parse().ok(),
    };
    let range = bound(first, 1)
        .zip(bound(last, u32::MAX))
        .map(|(first, last)| first..=last);
    let has_number = value.contains(|letter: char| letter.is_ascii_digit());
    let range = range.filter(|range| has_number && *range.start() > 0 && !range.is_empty());
    range.context("expected partition numbers, such as 5, 5-7, 6- or -7")
}

fn majors(flag: &str, list: &Option<String>) -> Result<Vec<u64>> {
    let items = list
        .iter()
        .flat_map(|list| list.split(','))
        .map(str::trim)
        .filter(|item| !item.is_empty());
    items
        .map(|item| {
            item.parse().ok().with_context(|| {
                format!("{flag}: {item:?} is not a major number; write a list such as 8,259")
            })
        })
        .collect()
}
