//! The files on the OEM and ROOT partitions that configure Flatcar's first boot.

use std::rc::Rc;

use anyhow::{Context, Result, ensure};

use glowplug_agent::systemd::units;
use glowplug_base::sys::cmdline;
use glowplug_ignition::model::Node;

use super::layout::{OEM, ROOT};
use super::{boot_disk, client_id, grub, ip_arguments, support};
use crate::disk::gpt::Table;
use crate::os::addition::{Change, File};
use crate::os::base_config::BaseConfig;
use crate::os::setup::Setup;

const BINARY_PATH: &str = "/glowplug/glowplug";
const USER_DATA_FOLDER: &str = "/var/lib/flatcar-install";

pub fn files(setup: &Setup, table: &Table) -> Result<Vec<File>> {
    ensure!(
        setup.platform.is_none(),
        "--platform is only for Fedora CoreOS; Flatcar has an image for each platform, so choose one with -o"
    );
    Ok(on_oem(setup, table)?
        .into_iter()
        .chain(on_root(setup))
        .collect())
}

fn on_oem(setup: &Setup, table: &Table) -> Result<Vec<File>> {
    let mut files = Vec::new();
    let mut add = |path, change, mode| files.push(File::new(OEM, path, change, mode));
    if let Some(user_config) = &setup.ignition {
        let renamed =
            boot_disk::renamed(user_config, &setup.config, table).context("the Ignition config")?;
        add(
            "/config.ign",
            Change::Replace(renamed.unwrap_or_else(|| user_config.clone())),
            0o600,
        );
    }
    let needs_network = support::needs_network(&setup.config);
    let mut network = ip_arguments::of(&setup.network, needs_network);
    let user_arguments = [&setup.kernel_arguments[..], &setup.first_boot_arguments].concat();
    if !cmdline::fits_with_default_arguments(&[&user_arguments[..], &network].concat())
        && !std::mem::take(&mut network).is_empty()
    {
        ensure!(
            !needs_network,
            "the Ignition config fetches files at the first boot, and the network configuration does not fit the kernel's command line; embed what it fetches"
        );
    }
    network.extend_from_slice(&setup.first_boot_arguments);
    let mut network_files = setup.network.networkd_files();
    if setup.asks_dhcp_by_mac && table.labelled(OEM.label).is_some() {
        network_files.extend(client_id::drop_ins());
        let mut arguments = [&setup.kernel_arguments[..], &network].concat();
        if let Some(argument) = client_id::first_boot_argument(&arguments) {
            arguments.push(argument.clone());
            network.extend(cmdline::fits_with_default_arguments(&arguments).then_some(argument));
        }
    }
    let lines = grub::lines(&setup.kernel_arguments, &network)?;
    if !lines.is_empty() {
        let append = move |contents: Option<&[u8]>| {
            Ok(glowplug_base::text::appended(
                contents.unwrap_or_default(),
                &lines,
            ))
        };
        add(grub::CONFIG_PATH, Change::Edit(Rc::new(append)), 0o644);
    }

    let mut base = BaseConfig::new(network_files, setup);
    if let Some(binary) = &setup.binary {
        add(BINARY_PATH, Change::Replace(binary.clone()), 0o755);
        let target = format!("{}{BINARY_PATH}", OEM.mount_points[0]);
        base.links.push(Node::link(units::BINARY_LINK, &target));
    }
    // Flatcar grows ROOT's filesystem only when it has grown the partition itself.
    let grows_root = setup.root_is_resized.then_some(&units::GROW_ROOT);
    base.units.extend(grows_root.map(Into::into));
    if !base.is_empty() {
        add(
            "/base/base.ign",
            Change::Edit(Rc::new(move |contents| base.merged_over(contents))),
            0o600,
        );
    }
    Ok(files)
}

fn on_root(setup: &Setup) -> Vec<File> {
    let mut files = Vec::new();
    if let Some(user_data) = &setup.user_data {
        let (path, contents) = (
            format!("{USER_DATA_FOLDER}/user_data"),
            Change::Replace(user_data.clone()),
        );
        files.push(File::new(ROOT, USER_DATA_FOLDER, Change::Folder, 0o700));
        files.push(File::new(ROOT, &path, contents, 0o600));
    }
    let copies = setup.copied_units.iter().cloned();
    files.extend(copies.map(|(path, change, attributes)| File {
        image_partition: ROOT,
        path,
        change,
        attributes,
    }));
    files
}
