//! The files on the boot partition that configure Fedora CoreOS's first boot.

use std::rc::Rc;

use anyhow::{Context, Result, ensure};

use glowplug_agent::system::configs::RECORD_PATH;
use glowplug_agent::system::network::CONNECTIONS_FOLDER;
use glowplug_agent::systemd::units::BINARY_LINK;
use glowplug_base::sys::cmdline;
use glowplug_ignition::model::{Node, Section};
use glowplug_ignition::resource;

use super::layout::BOOT;
use super::version::NAME;
use super::{boot_entry, node};
use crate::disk::volume::{Attributes, Volume};
use crate::net::client_id;
use crate::os::addition::{Change, File};
use crate::os::base_config::BaseConfig;
use crate::os::setup::Setup;

pub const NETWORK_FOLDER: &str = "/coreos-firstboot-network";
const EMPTY_CONFIG: &[u8] = br#"{"ignition":{"version":"3.0.0"}}"#;
pub const FIRST_BOOT_FLAG: &str = "/ignition.firstboot";

pub fn files(setup: &Setup) -> Result<Vec<File>> {
    ensure!(
        setup.user_data.is_none(),
        "-c: {NAME} runs no cloud-config; give an Ignition or Butane config with -i"
    );
    ensure!(
        setup
            .copied_units
            .iter()
            .all(|(path, ..)| path.starts_with(NETWORK_FOLDER)),
        "-n: the image is {NAME}, which has no networkd; add --os fedora-coreos"
    );
    let mut files = Vec::new();
    let mut add = |path: &str, change, mode| files.push(File::new(BOOT, path, change, mode));
    if let Some(config) = config(setup).context("the Ignition config")? {
        add("/ignition", Change::Folder, 0o700);
        add("/ignition/config.ign", Change::Replace(config), 0o600);
    }

    let [permanent, mut first_boot] =
        [&setup.kernel_arguments, &setup.first_boot_arguments].map(|arguments| {
            Vec::from_iter(
                arguments
                    .iter()
                    .flat_map(|argument| argument.split(' '))
                    .filter(|argument| !argument.is_empty())
                    .map(str::to_owned),
            )
        });
    // The first boot would discard the network that the installer passes on if the config writes
    // any NetworkManager connection. `coreos.force_persist_ip` prevents that.
    let keyfiles = setup.network.keyfiles();
    let writes_connections =
        (setup.config.storage.files.iter()).any(|file| file.path.starts_with(CONNECTIONS_FOLDER));
    if writes_connections
        && !(keyfiles.is_empty() && setup.copied_units.is_empty())
        && !first_boot
            .iter()
            .any(|argument| argument.ends_with("_persist_ip"))
    {
        first_boot.push("coreos.force_persist_ip".to_owned());
    }
    ensure!(
        cmdline::fits_with_default_arguments(&[&permanent[..], &first_boot].concat()),
        "the kernel arguments do not fit the kernel's command line; give fewer"
    );
    ensure!(
        !cmdline::in_grub_quotes(&permanent)?.contains('$'),
        "--kernel-arg: in a boot entry, GRUB would expand a $; remove the $"
    );
    let platform = setup.platform.clone().filter(|id| id != "metal");
    if !permanent.is_empty() || platform.is_some() {
        let edit = move |boot: &Volume| boot_entry::edit(boot, platform.as_deref(), &permanent);
        add(boot_entry::FOLDER, Change::InVolume(Rc::new(edit)), 0o644);
    }
    if !first_boot.is_empty() {
        let line = format!(
            "set ignition_network_kcmdline=\"{}\"\n",
            cmdline::in_grub_quotes(&first_boot)?
        );
        let append = move |contents: Option<&[u8]>| {
            let contents = contents
                .context("the image has no ignition.firstboot, so it has been booted before")?;
            Ok(glowplug_base::text::appended(contents, &line))
        };
        add(FIRST_BOOT_FLAG, Change::Edit(Rc::new(append)), 0o644);
    }

    // NetworkManager ignores a connection file that other users can read.
    for (name, text) in keyfiles {
        add(
            &format!("{NETWORK_FOLDER}/{name}"),
            Change::Replace(text.into_bytes()),
            0o600,
        );
    }
    let copies = setup
        .copied_units
        .iter()
        .filter(|(_, change, _)| !matches!(change, Change::Folder));
    files.extend(copies.cloned().map(|(path, change, _)| File {
        image_partition: BOOT,
        path,
        change,
        attributes: Attributes::root(0o600),
    }));
    Ok(files)
}

/// Returns the user's config unchanged, or merged over a base config if the install adds anything.
fn config(setup: &Setup) -> Result<Option<Vec<u8>>> {
    let mut base = BaseConfig::new(Vec::new(), setup);
    if let Some(binary) = &setup.binary {
        let is_wanted = |path: &str| setup.config.file(path).is_none();
        base.files.extend(
            node::files()
                .into_iter()
                .filter(|file| is_wanted(&file.path)),
        );
        if is_wanted(BINARY_LINK) {
            // The binary is compressed into the config because /boot has little room to spare, and
            // the first boot deletes the config again.
            let file = Node::file(BINARY_LINK, 0o755, resource::packed(binary)?);
            base.files.push(file.with(Node::overwrite, true));
        }
        base.units.extend(node::units());
        // The first boot deletes the config, and an upgrade must know what that config made.
        let config = setup.ignition.as_deref().unwrap_or(EMPTY_CONFIG);
        (base.files).push(Node::file(RECORD_PATH, 0o600, resource::packed(config)?));
    }
    if base.is_empty() {
        return Ok(setup.ignition.clone());
    }
    // NetworkManager asks for IPv4 by MAC address anyway, so this alone is no reason for a config.
    if setup.asks_dhcp_by_mac {
        let (path, text) = client_id::NETWORK_MANAGER_DEFAULTS;
        (base.files).push(Node::file(path, 0o644, resource::plain(text.as_bytes())));
    }
    base.merged_under(setup.ignition.as_deref()).map(Some)
}
