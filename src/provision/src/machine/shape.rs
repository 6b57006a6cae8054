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
    system: &'a str,
    channel: &'a str,
    version: &'a Option<String>,
    oem: &'a Option<String>,
    protocol: &'a str,
    is_cached: bool,
    boots_live_image: bool,
    disk: &'a Option<String>,
    root_mirror: &'a Option<String>,
    kubernetes_version: &'a str,
    writes_hosts: bool,
    ssh_keys: &'a [String],
    kept_labels: &'a [String],
    outbound: &'a Outbound,
    /// Machines share a snippet by reference, so its address identifies it.
    snippets: [Vec<*const Config>; 2],
    install_flags: Vec<String>,
    after: Option<After>,
    uplink: Uplink,
    needs_units: bool,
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
        Self {
            is_controller: machine.is_controller,
            architecture: *architecture,
            system: provisioner.id(),
            channel,
            version,
            oem,
            protocol,
            is_cached: *is_cached,
            boots_live_image: machine.provisioning.boots_live_image,
            disk,
            root_mirror,
            kubernetes_version: &cluster.node_of(machine).baseline.kubernetes_version,
            writes_hosts: payload::hosts(cluster, machine).is_some(),
            ssh_keys,
            kept_labels: &machine.provisioning.kept_labels,
            outbound,
            snippets: [snippets, install_snippets]
                .map(|list| list.iter().map(Arc::as_ptr).collect()),
            install_flags: overrides.flags.clone(),
            after: *after,
            uplink: *uplink,
            needs_units: *needs_units,
            download_paths: (cluster.downloads_of(machine))
                .map(|download| download.cache_path)
                .collect(),
        }
    }
}
