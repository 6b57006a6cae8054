//! Flatcar's PXE image, and its cache in the layout of Matchbox's own get-flatcar script.

use anyhow::Result;

use super::Flatcar;
use super::choice::{board, channel_url};
use super::lookup::image_name;
use crate::os::ignition_config;
use crate::os::provisioner::{
    Config, Host, Installer, Netboot, OsSettings, Payload, Provisioner, ReleaseFile,
};
use crate::os::release::CURRENT;
use crate::os::system::Release;
use crate::sys::architecture::Architecture;

const ADMIN: &str = "core";
const PXE_KERNEL: &str = "flatcar_production_pxe.vmlinuz";
const PXE_INITRD: &str = "flatcar_production_pxe_image.cpio.gz";
/// Some releases sign the PXE kernel only under the name that it has in the disk image.
const IMAGE_KERNEL: &str = "flatcar_production_image.vmlinuz";

static NETBOOT: Netboot = Netboot {
    system: &Flatcar,
    channels: &[
        "flatcar-stable",
        "flatcar-beta",
        "flatcar-alpha",
        "flatcar-lts",
    ],
    admin: ADMIN,
    config_url_keys: &["flatcar.config.url", "coreos.config.url"],
    first_boot_argument: "flatcar.first_boot=yes",
    live_files: [PXE_KERNEL, PXE_INITRD],
    release_url,
    cache_folder: |architecture| match architecture {
        Architecture::X86_64 => "flatcar",
        Architecture::Aarch64 => "flatcar-arm64",
    },
    board,
    mirror_url,
    release_files,
    version_file: "version.txt",
    channel_mark: |version| version.split('.').nth(1),
};

impl Provisioner for Flatcar {
    fn id(&self) -> &'static str {
        "flatcar"
    }

    fn default_version(&self) -> &'static str {
        CURRENT
    }

    fn installed_config(&self, host: &Host<'_>, payload: Payload) -> Result<Config> {
        // Otherwise every node reboots by itself after an update, undrained.
        let masked = ["locksmithd.service"];
        ignition_config::installed(host, &payload, ADMIN, &masked)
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

/// An image does not tell its architecture, so one URL is never taken for both.
fn mirror_url(url: &str, architecture: Architecture) -> String {
    let boards = Architecture::ALL.map(board);
    let url = url.trim_end_matches('/');
    match (boards.iter().find(|it| url.contains(*it)), architecture) {
        (Some(named), _) => url.replace(named, board(architecture)),
        (None, Architecture::X86_64) => url.trim_end_matches("-arm64").to_owned(),
        (None, Architecture::Aarch64) => format!("{}-arm64", url.trim_end_matches("-arm64")),
    }
}

fn release_files(release: &Release) -> Vec<ReleaseFile> {
    let generic = Release {
        oem: None,
        ..release.clone()
    };
    let files = [
        (image_name(release), None),
        (image_name(&generic), None),
        (PXE_KERNEL.to_owned(), Some(IMAGE_KERNEL)),
        (PXE_INITRD.to_owned(), None),
    ];
    files
        .map(|(name, signed_as)| ReleaseFile { name, signed_as })
        .into()
}
