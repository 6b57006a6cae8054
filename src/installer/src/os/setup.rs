//! What the installed system is to be given, whichever system it is.

use std::path::PathBuf;

use glowplug_agent::systemd::units::Unit;
use glowplug_ignition::Config;
use glowplug_ignition::model::Storage;

use super::addition::Change;
use crate::disk::volume::Attributes;
use crate::net::NetworkConfig;

#[derive(Clone, Default)]
pub struct Setup {
    /// The Ignition config, as it was given.
    pub ignition: Option<Vec<u8>>,
    /// The same, with all that it refers to merged in where that could be had; or empty.
    pub config: Config,
    /// A cloud-config or a script.
    pub user_data: Option<Vec<u8>>,
    pub kernel_arguments: Vec<String>,
    pub first_boot_arguments: Vec<String>,
    /// Where the machine runs, by Ignition's name, if not on bare metal.
    pub platform: Option<String>,
    /// What PID 1 was told to set up.
    pub network: NetworkConfig,
    /// The running system's network units, by their paths in the installed one.
    pub copied_units: Vec<(PathBuf, Change, Attributes)>,
    /// Each path, contents and mode. These and the units are written at the first boot, after any
    /// reformatting of the root, and the user's config is merged over them.
    pub files: Vec<(String, Vec<u8>, u32)>,
    pub units: Vec<Unit>,
    /// Arrays and filesystems that the first boot makes, beside those of the user's config.
    pub storage: Storage,
    /// glowplug itself, where the node runs it.
    pub binary: Option<Vec<u8>>,
    /// Whether the root's partition is larger than its filesystem.
    pub root_is_resized: bool,
}
