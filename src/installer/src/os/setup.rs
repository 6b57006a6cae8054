//! Everything that the install passes on to the installed system, whichever system that is.

use std::path::PathBuf;

use glowplug_agent::systemd::units::Unit;
use glowplug_ignition::Config;
use glowplug_ignition::model::Storage;

use super::addition::Change;
use crate::disk::volume::Attributes;
use crate::net::NetworkConfig;

#[derive(Clone, Default)]
pub struct Setup {
    /// The user's Ignition config, as it is to be placed on the disk.
    pub ignition: Option<Vec<u8>>,
    /// The parsed Ignition config, with the configs that it refers to merged in if they could be
    /// fetched. It is empty if the user gave no config.
    pub config: Config,
    /// A cloud-config or a script.
    pub user_data: Option<Vec<u8>>,
    pub kernel_arguments: Vec<String>,
    pub first_boot_arguments: Vec<String>,
    /// Ignition's name for the platform that the machine runs on, if that is not bare metal.
    pub platform: Option<String>,
    /// The network that PID 1 was told to set up.
    pub network: NetworkConfig,
    /// Whether the system's default network settings are to identify it by its MAC address.
    pub asks_dhcp_by_mac: bool,
    /// The running system's network units, by their paths in the installed one.
    pub copied_units: Vec<(PathBuf, Change, Attributes)>,
    /// The path, contents and mode of each extra file. These files and `units` are written at the
    /// first boot, after any reformatting of the root, and the user's config is merged over them.
    pub files: Vec<(String, Vec<u8>, u32)>,
    pub units: Vec<Unit>,
    /// The arrays and filesystems that the first boot creates in addition to those in the user's
    /// config.
    pub storage: Storage,
    /// The glowplug binary, if the installed system is to run it as a node. It is empty in a
    /// dry run.
    pub binary: Option<Vec<u8>>,
    /// The node's version of Kubernetes, if its settings choose the kubelet.
    pub kubernetes_version: Option<String>,
    /// Whether the root's partition is larger than its filesystem.
    pub root_is_resized: bool,
}
