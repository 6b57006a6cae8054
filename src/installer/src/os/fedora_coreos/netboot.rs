//! How a cluster file provisions Fedora CoreOS, and the layout of its cache. As in Typhoon, all
//! versions' files share one folder.

use anyhow::{Result, ensure};

use glowplug_agent::system::os::fedora_coreos::barriers_path;
use glowplug_base::fetch::Fetcher;
use glowplug_base::sys::architecture::Architecture;
use glowplug_ignition::model::{Node, Section};

use super::layout::MIRROR_ADVICE;
use super::lookup::{self, Stream};
use super::version::{FILE_NAME_PREFIX, ID, STREAMS, Version};
use super::{FedoraCoreos, choice, node};
use crate::os::ignition_config::{self, SystemDetails};
use crate::os::provisioner::{
    CachedRelease, Config, Host, Installer, Netboot, OsSettings, Payload, Provisioner, ReleaseFile,
    ReleaseFileRole, Updates,
};
use crate::os::release::CURRENT;
use crate::os::system::Release;

const ADMIN: &str = "core";

static NETBOOT: Netboot = Netboot {
    system: &FedoraCoreos,
    channel_key: "os_stream",
    channels: &STREAMS,
    is_version: |version| version == CURRENT || Version::parse(version).is_some(),
    admin: ADMIN,
    config_url_keys: &["ignition.config.url"],
    live_image: None,
    cache_folder,
    cache_prefix: |version| format!("{FILE_NAME_PREFIX}{version}-"),
    board: Architecture::name,
    mirror_url: |url, architecture| match url.strip_suffix(cache_folder(Architecture::default())) {
        Some(assets) => format!("{assets}{}", cache_folder(architecture)),
        None => url.to_owned(),
    },
    cached,
    // The releases themselves are container images, which only a registry can serve.
    updates: Updates {
        paths: |os| vec![barriers_path(os.channel)],
        upstream: |_| choice::UPSTREAM.to_owned(),
        have_checksums: false,
    },
};

/// Each architecture has its own folder with its own copy of the stream, so that a cached stream
/// never names an image that has not been downloaded yet.
fn cache_folder(architecture: Architecture) -> &'static str {
    match architecture {
        Architecture::X86_64 => ID,
        Architecture::Aarch64 => "fedora-coreos-arm64",
    }
}

impl Provisioner for FedoraCoreos {
    fn id(&self) -> &'static str {
        ID
    }

    fn default_version(&self) -> &'static str {
        CURRENT
    }

    fn check(&self, os: &OsSettings) -> Result<()> {
        ensure!(
            os.oem.is_none(),
            "{ID} has no OEM images; give this machine a blank oem_type"
        );
        ensure!(
            os.root_mirror.is_none(),
            "{ID} mirrors the whole of its disk; give this machine a blank root_mirror, and put {MIRROR_ADVICE}"
        );
        choice::stream(Some(os.channel), os.version()).map(drop)
    }

    /// This folder holds the certificates as files, whereas /etc/ssl/certs holds only links.
    fn trusted_certs_dir(&self) -> Option<&'static str> {
        Some("/etc/pki/ca-trust/extracted/pem/directory-hash")
    }

    fn follows_mainline_linux(&self) -> bool {
        true
    }

    fn installed_config(&self, host: &Host<'_>, mut payload: Payload) -> Result<Config> {
        // Downloads overwrite existing files, because /opt is in /var, which may be a partition
        // that survives a reinstall.
        let fetched = payload
            .fetches
            .drain(..)
            .map(|fetch| ignition_config::fetched(&fetch).with(Node::overwrite, true));
        let details = SystemDetails {
            admin: ADMIN,
            updaters: &["rpm-ostreed.service", "zincati.service"],
            ca_folder: "/etc/pki/ca-trust/source/anchors",
            files: fetched.chain(node::files()).collect(),
            units: node::units(),
        };
        ignition_config::installed(host, &payload, details)
            .map(|config| Config::Ignition(config.into()))
    }

    fn installer(&self) -> Installer {
        Installer::Glowplug(&NETBOOT)
    }
}

fn cached(fetcher: &Fetcher, requested: &Release) -> Result<CachedRelease> {
    let stream = Stream::read(fetcher, requested)?;
    let mut files = Vec::new();
    for (sector_size, role) in [
        (512, ReleaseFileRole::Image),
        (4096, ReleaseFileRole::OtherImage),
    ] {
        if role == ReleaseFileRole::OtherImage
            && stream
                .as_ref()
                .is_some_and(|stream| !stream.has_image(sector_size))
        {
            continue;
        }
        let image = lookup::locate(fetcher, requested.clone(), stream.as_ref(), sector_size)?;
        files.push(ReleaseFile {
            path: lookup::file_name(&image.release, sector_size).into(),
            source: image.location,
            signatures: vec![image.signature],
            digest: image.digest,
            role,
        });
    }
    let path = format!("streams/{}.json", requested.channel);
    Ok(CachedRelease {
        files,
        listings: Vec::from_iter(stream.map(|stream| (path.into(), stream.bytes))),
        link: None,
    })
}
