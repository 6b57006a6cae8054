//! Computes digests of the settings that only an install applies. A changed digest shows that an
//! edit needs a reinstall.

use std::collections::HashMap;
use std::sync::Arc;

use glowplug_agent::settings::digest;
use glowplug_base::sys::architecture::Architecture;
use glowplug_base::sys::cmdline;
use glowplug_cluster::running::Digests;
use glowplug_ignition::Config;
use glowplug_installer::boot::server_arguments::is_network;

use super::payload;
use crate::cluster_file::{Cluster, Machine};

pub struct InstallDigests<'a> {
    cluster: &'a Cluster,
    /// A cache of snippet digests, because most machines share their snippets.
    snippet_digests: HashMap<*const [Arc<Config>], String>,
}

impl<'a> InstallDigests<'a> {
    pub fn new(cluster: &'a Cluster) -> Self {
        Self {
            cluster,
            snippet_digests: HashMap::new(),
        }
    }

    /// Returns the digests, indexed by setting name. The values are stored, so their format must
    /// never change.
    pub fn of(&mut self, machine: &Machine) -> Digests {
        let (provisioning, os) = (&machine.provisioning, &machine.provisioning.os);
        let [snippets, install_snippets] = [&os.snippets, &os.install_snippets].map(|list| {
            let digest_of_list =
                || digest(&list.iter().map(ToString::to_string).collect::<String>());
            (self
                .snippet_digests
                .entry(Arc::as_ptr(list))
                .or_insert_with(digest_of_list))
            .clone()
        });
        let kernel_args = provisioning.kernel_args.join(" ");
        let network_in_kernel_args = cmdline::split(&kernel_args).into_iter().filter(is_network);
        let network_in_kernel_args = network_in_kernel_args
            .map(|(key, value)| format!("{key}={}", value.unwrap_or_default()));
        let network: Vec<_> = provisioning
            .network_args
            .iter()
            .cloned()
            .chain(network_in_kernel_args)
            .collect();
        let outbound = payload::outbound(self.cluster, machine);
        let channel_key = os
            .provisioner
            .netboot()
            .map_or("os_channel", |netboot| netboot.channel_key);
        let digest_if = |is_set: bool, value: &dyn Fn() -> String| is_set.then(|| digest(&value()));
        let values = [
            ("os", Some(os.provisioner.id().to_owned())),
            (channel_key, Some(os.channel.to_owned())),
            ("os_version", Some(os.version().to_owned())),
            ("oem_type", Some(os.oem.clone().unwrap_or_default())),
            ("install_disk", os.disk.clone()),
            ("kernel_args", Some(digest(&kernel_args))),
            ("ssh_authorized_key", Some(digest(&os.ssh_keys.join("\n")))),
            ("snippets", Some(snippets)),
            ("install_snippets", Some(install_snippets)),
            (
                "proxy",
                digest_if(!outbound.proxies.is_empty(), &|| outbound.proxies.to_file()),
            ),
            (
                "trusted_cas",
                digest_if(!outbound.cas.is_empty(), &|| outbound.cas.concat()),
            ),
            (
                "network",
                digest_if(!network.is_empty(), &|| network.join(" ")),
            ),
            ("root_mirror", os.root_mirror.as_deref().map(digest)),
            (
                "architecture",
                (os.architecture != Architecture::default())
                    .then(|| os.architecture.name().to_owned()),
            ),
            // Only an install writes the sysctls that Cilium needs.
            (
                "networking",
                payload::has_cilium(self.cluster).then(|| "cilium".to_owned()),
            ),
        ];
        (values.into_iter())
            .filter_map(|(key, value)| Some((key.to_owned(), value?)))
            .collect()
    }
}
