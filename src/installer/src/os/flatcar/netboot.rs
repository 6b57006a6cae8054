//! How a cluster file provisions Flatcar: its PXE image, and its cache, which has the layout that
//! Matchbox's get-flatcar script creates.

use std::path::Path;

use anyhow::Result;

use glowplug_base::fetch::Fetcher;
use glowplug_base::sys::architecture::Architecture;
use glowplug_ignition::model::{Section, Unit};

use super::choice::{board, channel_url};
use super::lookup::{self, MAX_VERSION_FILE_BYTES, VERSION_FILE, image_name};
use super::{Flatcar, updates};
use crate::os::ignition_config::{self, SystemDetails};
use crate::os::provisioner::{
    CachedRelease, Config, Host, Installer, LiveImage, Netboot, OsSettings, Payload, Provisioner,
    ReleaseFile, ReleaseFileRole, Updates, VersionLink,
};
use crate::os::release::CURRENT;
use crate::os::system::Release;

const ADMIN: &str = "core";
/// The folder for extra CAs. Go programs also read every file in it.
const CA_FOLDER: &str = "/etc/ssl/certs";
const PXE_KERNEL: &str = "flatcar_production_pxe.vmlinuz";
const PXE_INITRD: &str = "flatcar_production_pxe_image.cpio.gz";
/// Some releases sign the PXE kernel only under the name that it has in the disk image.
const IMAGE_KERNEL: &str = "flatcar_production_image.vmlinuz";

static NETBOOT: Netboot = Netboot {
    system: &Flatcar,
    channel_key: "os_channel",
    channels: &[
        "flatcar-stable",
        "flatcar-beta",
        "flatcar-alpha",
        "flatcar-lts",
    ],
    is_version: |version| {
        version
            .split('+')
            .next()
            .is_some_and(|number| number.split('.').count() <= 3)
    },
    admin: ADMIN,
    config_url_keys: &[
        "flatcar.config.url",
        "coreos.config.url",
        "ignition.config.url",
    ],
    live_image: Some(LiveImage {
        files: [PXE_KERNEL, PXE_INITRD],
        url: release_url,
        first_boot_argument: "flatcar.first_boot=yes",
        ca_folder: CA_FOLDER,
    }),
    cache_folder: |architecture| match architecture {
        Architecture::X86_64 => "flatcar",
        Architecture::Aarch64 => "flatcar-arm64",
    },
    cache_prefix: str::to_owned,
    board,
    mirror_url,
    cached,
    updates: Updates {
        paths: updates::payloads,
        upstream: |architecture| format!("{}/{}", updates::PAYLOADS_URL, board(architecture)),
        have_checksums: true,
    },
};

impl Provisioner for Flatcar {
    fn id(&self) -> &'static str {
        "flatcar"
    }

    fn default_version(&self) -> &'static str {
        CURRENT
    }

    fn installed_config(&self, host: &Host<'_>, payload: Payload) -> Result<Config> {
        let details = SystemDetails {
            admin: ADMIN,
            updaters: &["update-engine.service"],
            ca_folder: CA_FOLDER,
            files: Vec::new(),
            // Without this, every node would reboot after an update without being drained.
            units: vec![Unit::named("locksmithd.service").with(Unit::mask, true)],
        };
        ignition_config::installed(host, &payload, details)
            .map(|config| Config::Ignition(config.into()))
    }

    fn installer(&self) -> Installer {
        Installer::Glowplug(&NETBOOT)
    }
}

fn release_url(os: &OsSettings) -> String {
    format!(
        "{}/{}",
        channel_url(os.protocol, os.channel, board(os.architecture)),
        os.version()
    )
}

/// Returns the mirror's URL for an architecture. An image's name does not include its architecture,
/// so the two architectures never share a URL.
fn mirror_url(url: &str, architecture: Architecture) -> String {
    let boards = Architecture::ALL.map(board);
    let url = url.trim_end_matches('/');
    match (boards.iter().find(|name| url.contains(*name)), architecture) {
        (Some(named), _) => url.replace(named, board(architecture)),
        (None, Architecture::X86_64) => url.trim_end_matches("-arm64").to_owned(),
        (None, Architecture::Aarch64) => format!("{}-arm64", url.trim_end_matches("-arm64")),
    }
}

fn cached(fetcher: &Fetcher, requested: &Release) -> Result<CachedRelease> {
    let release = lookup::resolve(fetcher, requested.clone())?;
    let generic = Release {
        oem: None,
        ..release.clone()
    };
    let path = |name: &str| Path::new(&release.version).join(name);
    let file = |names: &[&str], role| ReleaseFile {
        source: release.file(names[0]),
        path: path(names[0]),
        signatures: names
            .iter()
            .map(|name| release.file(name).signature())
            .collect(),
        digest: None,
        role,
    };
    let listing = fetcher.read_if_present(&release.file(VERSION_FILE), MAX_VERSION_FILE_BYTES)?;
    Ok(CachedRelease {
        files: vec![
            file(&[&image_name(&release)], ReleaseFileRole::Image),
            file(&[&image_name(&generic)], ReleaseFileRole::OtherImage),
            file(&[PXE_KERNEL, IMAGE_KERNEL], ReleaseFileRole::Live),
            file(&[PXE_INITRD], ReleaseFileRole::Live),
        ],
        listings: Vec::from_iter(listing.map(|bytes| (path(VERSION_FILE), bytes))),
        link: (requested.version != release.version).then(|| VersionLink {
            name: requested.version.clone(),
            version: release.version.clone(),
            channel_part: |version| version.split('.').nth(1),
        }),
    })
}
