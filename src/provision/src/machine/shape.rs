//! What decides whether a machine's configs are valid. The configs of two machines with the same shape
//! differ only in the contents of the files that glowplug itself writes.

use std::sync::Arc;

use glowplug_base::sys::architecture::Architecture;
use glowplug_ignition::Config;
use glowplug_installer::boot::script::After;
use glowplug_installer::net::plan::Uplink;
use glowplug_installer::os::outbound::Outbound;
use glowplug_installer::os::provisioner::OsSettings;

use super::kernel_args::KernelArgs;
use super::payload;
use crate::cluster_file::{Cluster, Machine};

#[derive(PartialEq, Eq, Hash)]
pub struct Shape<'a> {
    is_controller: bool,
    architecture: Architecture,
    /// The system, its channel and protocol, and the version of Kubernetes.
    names: [&'a str; 4],
    /// The version, the OEM and the two disks.
    options: [&'a Option<String>; 4],
    /// Whether the image is cached, whether a live image boots, and whether /etc/hosts is written.
    switches: [bool; 3],
    ssh_keys: &'a [String],
    kept_labels: &'a [String],
    outbound: &'a Outbound,
    /// Machines share a snippet by reference, so its address identifies it.
    snippets: [Vec<*const Config>; 2],
    install_flags: Vec<String>,
    boot: (Option<After>, Uplink, bool),
    download_paths: Vec<String>,
}

impl<'a> Shape<'a> {
    pub fn of(cluster: &'a Cluster, machine: &'a Machine, arguments: &KernelArgs) -> Self {
        // These patterns name every field, so that a new one cannot be overlooked.
        let OsSettings {
            provisioner,
            architecture,
            channel,
            version,
            oem,
            protocol,
            is_cached,
            disk,
            root_mirror,
            ssh_keys,
            outbound,
            snippets,
            install_snippets,
        } = &machine.provisioning.os;
        let KernelArgs {
            all: _,
            version: _,
            overrides,
            after,
            uplink,
            needs_units,
        } = arguments;
        let kubernetes = &cluster.node_of(machine).baseline.kubernetes_version;
        let has_hosts = payload::hosts(cluster, machine).is_some();
        Self {
            is_controller: machine.is_controller,
            architecture: *architecture,
            names: [provisioner.id(), channel, protocol, kubernetes],
            options: [version, oem, disk, root_mirror],
            switches: [*is_cached, machine.provisioning.boots_live_image, has_hosts],
            ssh_keys,
            kept_labels: &machine.provisioning.kept_labels,
            outbound,
            snippets: [snippets, install_snippets]
                .map(|list| list.iter().map(Arc::as_ptr).collect()),
            install_flags: overrides.flags.clone(),
            boot: (*after, *uplink, *needs_units),
            download_paths: (cluster.downloads_of(machine))
                .map(|download| download.cache_path)
                .collect(),
        }
    }
}
