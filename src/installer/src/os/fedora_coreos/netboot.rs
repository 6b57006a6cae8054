//! Fedora CoreOS in a cluster file, and its cache, whose files lie side by side as Typhoon has them.

use anyhow::{Result, ensure};

use glowplug_base::fetch::Fetcher;
use glowplug_base::sys::architecture::Architecture;
use glowplug_ignition::model::{Node, Section};

use super::layout::MIRROR_WAY_OUT;
use super::lookup::{self, Stream};
use super::version::{ID, NAME_START, STREAMS, Version};
use super::{FedoraCoreos, choice, node};
use crate::os::ignition_config::{self, SystemDetails};
use crate::os::provisioner::{
    Cached, Config, Host, Installer, Netboot, OsSettings, Payload, Provisioner, ReleaseFile,
    ReleaseFileRole,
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
    cache_prefix: |version| format!("{NAME_START}{version}-"),
    board: Architecture::name,
    mirror_url: |url, architecture| match url.strip_suffix(cache_folder(Architecture::default())) {
        Some(assets) => format!("{assets}{}", cache_folder(architecture)),
        None => url.to_owned(),
    },
    cached,
};

/// Each has its own copy of a stream, which so never names an image that is yet to come.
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
            "{ID} mirrors the whole of its disk; give this machine a blank root_mirror, and put {MIRROR_WAY_OUT}"
        );
        choice::stream(Some(os.channel), os.version()).map(drop)
    }

    /// It holds files, where /etc/ssl/certs holds links.
    fn trusted_certs_dir(&self) -> Option<&'static str> {
        Some("/etc/pki/ca-trust/extracted/pem/directory-hash")
    }

    fn installed_config(&self, host: &Host<'_>, mut payload: Payload) -> Result<Config> {
        // /opt lies in /var, which may be a partition that outlives a reinstall.
        let fetched = payload
            .fetches
            .drain(..)
            .map(|own| ignition_config::fetched(&own).with(Node::overwrite, true));
        let own = SystemDetails {
            admin: ADMIN,
            updaters: &["rpm-ostreed.service", "zincati.service"],
            ca_folder: "/etc/pki/ca-trust/source/anchors",
            files: fetched.chain(node::files()).collect(),
            units: node::units(),
        };
        ignition_config::installed(host, &payload, own)
            .map(|config| Config::Ignition(config.into()))
    }

    fn installer(&self) -> Installer {
        Installer::Glowplug(&NETBOOT)
    }
}

fn cached(fetcher: &Fetcher, asked: &Release) -> Result<Cached> {
    let stream = Stream::read(fetcher, asked)?;
    let mut files = Vec::new();
    for (sector_size, role) in [
        (512, ReleaseFileRole::Image),
        (4096, ReleaseFileRole::OtherImage),
    ] {
        if role == ReleaseFileRole::OtherImage
            && stream
                .as_ref()
                .is_some_and(|own| !own.has_image(sector_size))
        {
            continue;
        }
        let image = lookup::locate(fetcher, asked.clone(), stream.as_ref(), sector_size)?;
        files.push(ReleaseFile {
            path: lookup::file_name(&image.release, sector_size).into(),
            source: image.location,
            signatures: vec![image.signature],
            digest: image.digest,
            role,
        });
    }
    let path = format!("streams/{}.json", asked.channel);
    Ok(Cached {
        files,
        listings: Vec::from_iter(stream.map(|own| (path.into(), own.bytes))),
        link: None,
    })
}
