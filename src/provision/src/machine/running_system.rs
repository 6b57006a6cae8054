//! What a rollout can give a running machine's operating system, in place of a reinstall.

use anyhow::Result;

use glowplug_agent::system::configs;
use glowplug_base::sys::cmdline;
use glowplug_base::warnings::Warnings;
use glowplug_cluster::turn::{Network, OsRelease};
use glowplug_installer::boot::server_arguments::is_network;
use glowplug_installer::os::provisioner::Config;
use glowplug_installer::os::release::CURRENT;

use super::kernel_args::KernelArgs;
use super::stages;
use crate::cluster_file::{Cluster, Machine};

/// Returns the lasting part of the machine's Ignition config, or `None` if its system has none.
pub fn ignition(cluster: &Cluster, machine: &Machine) -> Result<Option<String>> {
    // The same warnings were given when the cluster file was loaded.
    let warnings = &Warnings::default();
    let arguments = KernelArgs::read(&machine.provisioning, &cluster.kernel_args, None, warnings)?;
    Ok(
        match stages::of(cluster, machine, &arguments, warnings)?.installed_config {
            Config::Ignition(config) => Some(configs::lasting_part(*config).to_string()),
            Config::Generic(_) => None,
        },
    )
}

/// Returns the kernel arguments that describe the machine's network.
pub(super) fn network_arguments(machine: &Machine) -> Vec<String> {
    let provisioning = &machine.provisioning;
    let words = cmdline::split(&provisioning.kernel_args.join(" "));
    let own = (words.into_iter().filter(is_network))
        .map(|(key, value)| format!("{key}={}", value.unwrap_or_default()));
    provisioning
        .network_args
        .iter()
        .cloned()
        .chain(own)
        .collect()
}

/// Returns `None` if only an install boot can tell what the network is.
pub fn network(machine: &Machine) -> Option<Network> {
    let arguments = network_arguments(machine).join(" ");
    (machine.provisioning.boots_glowplug() && !arguments.contains("${")).then(|| Network {
        arguments,
        boot_mac: Some(machine.mac.to_string()),
    })
}

/// Returns `None` unless the file names a version. A name such as `current` moves no machine.
pub fn release(machine: &Machine) -> Option<OsRelease> {
    let os = &machine.provisioning.os;
    let netboot = (os.provisioner.netboot()).filter(|_| !os.version().starts_with(CURRENT))?;
    let folder = (netboot.cache_folder)(os.architecture);
    let paths = os.is_cached.then(|| (netboot.updates.paths)(os));
    Some(OsRelease {
        version: os.version().to_owned(),
        cached: (paths
            .into_iter()
            .flatten()
            .map(|path| format!("{folder}/{path}")))
        .collect(),
    })
}
