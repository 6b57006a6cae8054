//! The ISO that the server offers, one for each architecture. It is the same for every machine.

use std::path::Path;

use anyhow::Result;

use glowplug_base::sys::architecture::Architecture;
use glowplug_base::sys::{cmdline, files};
use glowplug_installer::boot::server_arguments::{NETWORKS_PATH, is_network};
use glowplug_installer::media::boot_folder::{BootFolder, shim_and_grub};
use glowplug_installer::media::initrd;
use glowplug_installer::media::iso::{Contents, Iso};
use glowplug_provision::cluster_file::{Cluster, Machine};
use glowplug_provision::machine;

pub const NAME: &str = "glowplug.iso";

/// Returns the ISO's path within the asset cache.
pub fn path(architecture: Architecture) -> String {
    machine::glowplug_asset_path(architecture, NAME)
}

/// Writes the ISO, but only if its contents would change, because a BMC may be reading it.
pub fn refresh(cluster: &Cluster, folder: &BootFolder, assets: &Path) -> Result<()> {
    let [shim, _] = shim_and_grub(folder.architecture);
    if !folder.path.join(shim).exists() {
        return Ok(());
    }
    let networks: String = cluster.machines.iter().filter_map(network_line).collect();
    let iso = Iso::plan(Contents {
        folder,
        arguments: machine::shared_loader_arguments(cluster),
        overlay: initrd::overlay(NETWORKS_PATH, networks.into_bytes())?,
        embedded: &[],
    })?;
    let path = assets.join(path(folder.architecture));
    let (mark, id) = (path.with_file_name(".iso-id"), iso.id.clone());
    if !path.exists() || files::read_if_present(&mark, 4096)? != Some(id.clone().into()) {
        iso.write(&path)?;
        files::replace(&mark, id.as_bytes(), 0o644)?;
    }
    Ok(())
}

fn network_line(machine: &Machine) -> Option<String> {
    let provisioning = &machine.provisioning;
    let words = provisioning
        .kernel_args
        .iter()
        .chain(&provisioning.network_args);
    let words = words
        .flat_map(|argument| cmdline::split(argument))
        .filter(is_network);
    let words = words.map(|(key, value)| format!(" {key}={}", value.unwrap_or_default()));
    // Only iPXE could expand a variable.
    let line =
        Some(words.collect::<String>()).filter(|line| !line.is_empty() && !line.contains("${"));
    Some(format!("{}{}\n", machine.mac, line?))
}
