//! Chooses the file that firmware should boot, or says why there is none.

use std::fmt;

use glowplug_base::sys::architecture::Architecture;
use glowplug_provision::cluster_file::Machine;

use super::dhcp::{BootRequest, Firmware};
use super::loaders;
use crate::fleet::Fleet;
use crate::iso;
use crate::shared::Server;

/// Why firmware gets no answer.
pub enum Unanswered {
    /// The machine should boot from its disk, which it does after no answer.
    BootsFromDisk,
    /// The firmware has this architecture type, for which there is no loader.
    UnsupportedFirmware(u16),
    /// The `--ipxe` folder lacks this file.
    MissingIpxe(&'static str),
    /// Secure Boot rules iPXE out, and no `--pxe` folder has a signed loader.
    MissingShim(Architecture),
    /// Secure Boot rules iPXE out, and the asset cache has no ISO for HTTP boot.
    MissingIso(Architecture),
    LongUrl,
    NotSent(std::io::Error),
}

impl fmt::Display for Unanswered {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::BootsFromDisk => write!(out, "it boots from its disk"),
            Self::UnsupportedFirmware(architecture_type) => write!(
                out,
                "its firmware has the PXE architecture type {architecture_type}; set it to boot by BIOS or 64-bit UEFI"
            ),
            Self::MissingIpxe(name) => write!(
                out,
                "the --ipxe folder lacks its loader, {name}; add that and restart the server"
            ),
            Self::MissingShim(architecture) => write!(
                out,
                "secure_boot needs shim and GRUB for {}; give their folder with --pxe",
                architecture.short_name()
            ),
            Self::MissingIso(architecture) => write!(
                out,
                "HTTP boot with secure_boot needs the server's ISO for {}; give its files with --pxe",
                architecture.short_name()
            ),
            Self::LongUrl => write!(
                out,
                "the URL to boot does not fit in a DHCP message; shorten server_address"
            ),
            Self::NotSent(error) => write!(
                out,
                "the answer cannot be sent ({error}); check the server's route to its network"
            ),
        }
    }
}

/// iPXE is preferred wherever it can run, because it is the fastest and can boot any installer.
/// `machine` is None if the cluster file does not list it.
pub fn choose(
    server: &Server,
    fleet: &Fleet,
    machine: Option<&Machine>,
    boots_from_disk: bool,
    request: &BootRequest,
) -> Result<String, Unanswered> {
    let endpoint = &fleet.cluster.endpoint;
    let provisioning = machine.map(|machine| &machine.provisioning);
    let is_secure = provisioning.map_or(fleet.cluster.secure_boot, |provisioning| {
        provisioning.secure_boot
    });
    let ipxe = |name: &'static str| match server.loaders.ipxe(name) {
        Some(_) => Ok(name.to_owned()),
        None => Err(Unanswered::MissingIpxe(name)),
    };
    // Only iPXE can boot another installer, or send a machine straight on to its disk.
    let boots_glowplug = provisioning.is_none_or(|provisioning| provisioning.boots_glowplug());
    let wants_glowplug = boots_glowplug && !boots_from_disk;
    let firmware = request.firmware();
    match firmware.ok_or(Unanswered::UnsupportedFirmware(request.architecture()))? {
        Firmware::Ipxe => Ok(format!("{endpoint}/boot.ipxe")),
        Firmware::Bios => ipxe(loaders::BIOS),
        Firmware::Uefi(architecture) => {
            match (
                ipxe(loaders::uefi(architecture)),
                server.loaders.shim(architecture),
            ) {
                (Ok(name), _) if !is_secure => Ok(name),
                (_, Some(shim)) if wants_glowplug => Ok(shim),
                (_, Some(_)) if boots_from_disk => Err(Unanswered::BootsFromDisk),
                (Err(missing), _) if !is_secure => Err(missing),
                _ => Err(Unanswered::MissingShim(architecture)),
            }
        }
        Firmware::Http(architecture) => {
            let path = iso::path(architecture);
            let has_iso = server.assets.folder.join(&path).exists();
            match ipxe(loaders::uefi(architecture)) {
                _ if has_iso && wants_glowplug => Ok(format!("{endpoint}/assets/{path}")),
                Ok(name) if !is_secure => Ok(format!("{endpoint}/loaders/{name}")),
                _ if has_iso && boots_from_disk => Err(Unanswered::BootsFromDisk),
                Err(missing) if !is_secure => Err(missing),
                _ => Err(Unanswered::MissingIso(architecture)),
            }
        }
    }
}
