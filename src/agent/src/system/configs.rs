//! Finds the config that a machine has, and separates the part of a config that lasts beyond the
//! first boot.

use anyhow::{Context, Result, ensure};
use tracing::warn;

use glowplug_base::sys::files;
use glowplug_base::warnings::Warnings;
use glowplug_cluster::kube::etcd;
use glowplug_ignition::load::ReadBy;
use glowplug_ignition::resource::Remote;
use glowplug_ignition::version::{self, Spec};
use glowplug_ignition::{Config, resolve};

use crate::fetches;
use crate::root::Root;
use crate::settings::DEFAULT_PATH;
use crate::settings::downloads::{INSTALLED_PATH, Program};
use crate::systemd::units;

/// The config that was last applied. It is in /etc because /var may survive a reinstall.
pub const RECORD_PATH: &str = "/etc/glowplug/ignition.json";
/// Flatcar keeps the config of its first boot. Fedora CoreOS deletes it.
const FIRST_BOOT_PATHS: [&str; 2] = ["/oem/config.ign", "/usr/share/oem/config.ign"];
/// A config grows when the configs that it refers to are merged in.
pub const MAX_BYTES: u64 = 64 << 20;

/// Whether this file or unit is used only at the first boot, or follows from the node's settings.
pub fn follows_from_settings(name: &str) -> bool {
    let is_of_program = |program: Program| {
        let (path, unpacker) = program.destination();
        path == name || unpacker.is_some_and(|unit| unit.name == name)
    };
    let others = [
        DEFAULT_PATH,
        INSTALLED_PATH,
        RECORD_PATH,
        "/etc/hostname",
        etcd::ENVIRONMENT_PATH,
        fetches::PATH,
        fetches::ENVIRONMENT_PATH,
        units::BINARY_LINK,
        units::FETCH.name,
    ];
    others.contains(&name) || Program::ALL.into_iter().any(is_of_program)
}

/// Removes everything that `follows_from_settings`. What is left is the same for most machines.
pub fn lasting_part(mut config: Config) -> Config {
    let (storage, systemd) = (&mut config.storage, &mut config.systemd);
    (storage.files).retain(|file| !follows_from_settings(&file.path));
    (storage.links).retain(|link| !follows_from_settings(&link.path));
    (systemd.units).retain(|unit| !follows_from_settings(&unit.name));
    config
}

pub fn parse(json: &[u8]) -> Result<Config> {
    let config = glowplug_ignition::parse(json)?;
    ensure!(
        version::of(&config)? != Spec::Legacy,
        "only a config of Ignition spec 3 can be applied to a running machine; reinstall the machine"
    );
    Ok(config)
}

pub(super) fn resolved(config: Config, remote: &Remote<'_>) -> Result<Config> {
    Warnings::logged(|warnings| resolve::resolve(config, remote, ReadBy::Ignition, warnings))
}

/// Returns the config that the machine has. `believed` is used if it has no copy of its own.
pub(super) fn present(root: &Root, believed: Option<&str>, remote: &Remote<'_>) -> Result<Config> {
    let read = |path: &str| files::read_if_present(&root.path(path)?, MAX_BYTES);
    let mut copies = [RECORD_PATH].into_iter().chain(FIRST_BOOT_PATHS);
    let own = copies.find_map(|path| read(path).transpose()).transpose()?;
    let json = own
        .as_deref()
        .or(believed.map(str::as_bytes))
        .with_context(|| {
            format!(
                "this machine has no copy of the Ignition config that it was installed with; \
             save that config as {RECORD_PATH}, or reinstall the machine"
            )
        })?;
    let config = parse(json).context("the machine's present Ignition config")?;
    Ok(resolved(config.clone(), remote).unwrap_or_else(|error| {
        warn!("the files from the configs that the old config refers to will stay: {error:#}");
        config
    }))
}
