//! The ISO that the server offers, one for each architecture. It is the same for every machine,
//! except for the token in the copy that a BMC is given.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use glowplug_agent::TOKEN_PATH;
use glowplug_base::sys::architecture::Architecture;
use glowplug_base::sys::{cmdline, files};
use glowplug_installer::boot::medium::NO_TOKEN;
use glowplug_installer::boot::server_arguments::{NETWORKS_PATH, is_network};
use glowplug_installer::media::boot_folder::{BootFolder, shim_and_grub};
use glowplug_installer::media::initrd;
use glowplug_installer::media::iso::{Contents, Iso};
use glowplug_provision::cluster_file::{Cluster, Machine};
use glowplug_provision::machine;

pub const NAME: &str = "glowplug.iso";
pub const MISSING: &str =
    "the server has no ISO; run it with --pxe and the folder that packaging/build-pxe made";

/// Returns the ISO's path within the asset cache.
pub fn path(architecture: Architecture) -> String {
    machine::glowplug_asset_path(architecture, NAME)
}

/// Returns the folder that keeps each inserted medium's ISO, as a hard link. The shared ISO may be
/// replaced while a BMC reads it.
pub fn media_folder(assets: &Path) -> PathBuf {
    assets.join(".media")
}

/// Returns the ISO of an inserted medium, and where in it the token belongs.
pub fn of_medium(assets: &Path, architecture: Architecture, id: &str) -> Result<(PathBuf, u64)> {
    // The token's file is the last one, and only padding follows it.
    const TAIL_BYTES: u64 = 2 << 20;
    let link = media_folder(assets).join(id);
    files::make_folders(&media_folder(assets))?;
    let _ = std::fs::hard_link(assets.join(path(architecture)), &link);
    let mut file = File::open(&link).ok().context(MISSING)?;
    let start = file.seek(SeekFrom::Start(
        file.metadata()?.len().saturating_sub(TAIL_BYTES),
    ))?;
    let tail = files::read_limited(file, TAIL_BYTES)?;
    let position = tail
        .windows(NO_TOKEN.len())
        .rposition(|window| window == NO_TOKEN);
    Ok((link, start + position.context(MISSING)? as u64))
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
        overlay: initrd::overlay(vec![
            (NETWORKS_PATH, networks.into_bytes()),
            (TOKEN_PATH, NO_TOKEN.to_vec()),
        ])?,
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
