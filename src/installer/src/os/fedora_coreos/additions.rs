//! The files on the boot partition by which Fedora CoreOS's first boot is configured.

use std::rc::Rc;

use anyhow::{Context, Result, ensure};

use glowplug_agent::systemd::units::BINARY_LINK;
use glowplug_base::sys::cmdline;
use glowplug_ignition::model::{Node, Section};
use glowplug_ignition::resource;

use super::layout::BOOT;
use super::version::NAME;
use super::{boot_entry, node};
use crate::disk::volume::{Attributes, Volume};
use crate::os::addition::{Change, File};
use crate::os::base_config::BaseConfig;
use crate::os::setup::Setup;

pub const NETWORK_FOLDER: &str = "/coreos-firstboot-network";
pub const CONNECTIONS: &str = "/etc/NetworkManager/system-connections";
const FIRST_BOOT_FLAG: &str = "/ignition.firstboot";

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

    let [lasting, mut once] = [&setup.kernel_arguments, &setup.first_boot_arguments].map(|all| {
        Vec::from_iter(
            all.iter()
                .flat_map(|own| own.split(' '))
                .filter(|own| !own.is_empty())
                .map(str::to_owned),
        )
    });
    // The first boot would drop its network for any connection that the config writes.
    let keyfiles = setup.network.keyfiles();
    let has_own =
        (setup.config.storage.files.iter()).any(|file| file.path.starts_with(CONNECTIONS));
    if has_own
        && !(keyfiles.is_empty() && setup.copied_units.is_empty())
        && !once.iter().any(|own| own.ends_with("_persist_ip"))
    {
        once.push("coreos.force_persist_ip".to_owned());
    }
    ensure!(
        cmdline::fits_beside_own(&[&lasting[..], &once].concat()),
        "the kernel arguments do not fit the kernel's command line; give fewer"
    );
    ensure!(
        !cmdline::in_grub_quotes(&lasting)?.contains('$'),
        "--kernel-arg: in a boot entry, GRUB would expand a $; leave it out"
    );
    let platform = setup.platform.clone().filter(|id| id != "metal");
    if !lasting.is_empty() || platform.is_some() {
        let edit = move |boot: &Volume| boot_entry::edit(boot, platform.as_deref(), &lasting);
        add(boot_entry::FOLDER, Change::Within(Rc::new(edit)), 0o644);
    }
    if !once.is_empty() {
        let line = format!(
            "set ignition_network_kcmdline=\"{}\"\n",
            cmdline::in_grub_quotes(&once)?
        );
        let append = move |present: Option<&[u8]>| {
            let present = present
                .context("the image has no ignition.firstboot, so it has been booted before")?;
            Ok(glowplug_base::text::appended(present, &line))
        };
        add(FIRST_BOOT_FLAG, Change::Edit(Rc::new(append)), 0o644);
    }

    // NetworkManager ignores a file that others can read.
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
        site: BOOT,
        path,
        change,
        attributes: Attributes::root(0o600),
    }));
    Ok(files)
}

/// The user's as it was given, unless something must be added to it.
fn config(setup: &Setup) -> Result<Option<Vec<u8>>> {
    let mut base = BaseConfig::new(Vec::new(), setup);
    if let Some(binary) = &setup.binary {
        // /boot has little room to spare, and the first boot takes the config away again.
        let own =
            Node::file(BINARY_LINK, 0o755, resource::packed(binary)?).with(Node::overwrite, true);
        let is_wanted = |ours: &Node| setup.config.file(&ours.path).is_none();
        base.files
            .extend(node::files().into_iter().chain([own]).filter(is_wanted));
        base.units.extend(node::units());
    }
    if base.is_empty() {
        return Ok(setup.ignition.clone());
    }
    base.under(setup.ignition.as_deref()).map(Some)
}
