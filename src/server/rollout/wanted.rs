//! What the cluster file asks of a machine, in a form that can be compared with what it has.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use serde_json::Value;

use crate::ignition::Config;
use crate::node::settings::{digest, digests};
use crate::provision::cluster_file::{Cluster, Machine};
use crate::server::store::standings::Wanted;
use crate::sys::architecture::Architecture;

/// Of the nodes' binaries.
pub type Digests = BTreeMap<Architecture, String>;

pub struct Wishes<'a> {
    cluster: &'a Cluster,
    glowplug: &'a Digests,
    /// Most machines share their snippets.
    snippets: HashMap<*const [Arc<Config>], String>,
}

impl<'a> Wishes<'a> {
    pub fn new(cluster: &'a Cluster, glowplug: &'a Digests) -> Self {
        Self {
            cluster,
            glowplug,
            snippets: HashMap::new(),
        }
    }

    pub fn of(&mut self, machine: &Machine, settings: &Value) -> Wanted {
        let (os, node) = (&machine.provisioning.os, self.cluster.node_of(machine));
        let [snippets, install_snippets] = [&os.snippets, &os.install_snippets].map(|own| {
            let whole = || digest(&own.iter().map(ToString::to_string).collect::<String>());
            self.snippets
                .entry(Arc::as_ptr(own))
                .or_insert_with(whole)
                .clone()
        });
        let setup = [
            ("os", os.provisioner.id().to_owned()),
            ("os_channel", os.channel.to_owned()),
            ("os_version", os.version().to_owned()),
            ("oem_type", os.oem.clone().unwrap_or_default()),
            // Stored records have /dev/sda for a machine that was installed with no install_disk.
            (
                "install_disk",
                os.disk.as_deref().unwrap_or("/dev/sda").to_owned(),
            ),
            (
                "kernel_args",
                digest(&machine.provisioning.kernel_args.join(" ")),
            ),
            ("ssh_authorized_key", digest(&os.ssh_keys.join("\n"))),
            ("snippets", snippets),
            ("install_snippets", install_snippets),
        ];
        let cached = os.is_cached.then(|| self.cluster.downloads_of(machine));
        let network = &machine.provisioning.network_args;
        // Only where they are set, so that a machine from before these keys lacks nothing.
        let outbound = &os.outbound;
        let optional = [
            (!outbound.proxies.is_empty()).then(|| ("proxy", outbound.proxies.to_file())),
            (!outbound.cas.is_empty()).then(|| ("trusted_cas", outbound.cas.concat())),
            (!network.is_empty()).then(|| ("network", network.join(" "))),
            (os.root_mirror.clone()).map(|disk| ("root_mirror", disk)),
        ];
        let optional = optional.into_iter().flatten();
        let setup = setup
            .into_iter()
            .chain(optional.map(|(key, value)| (key, digest(&value))));
        Wanted {
            settings: digests(settings),
            facts: node.facts(&machine.member.domain, machine.is_controller),
            glowplug: self
                .glowplug
                .get(&os.architecture)
                .cloned()
                .unwrap_or_default(),
            setup: setup.map(|(key, value)| (key.to_owned(), value)).collect(),
            cached: cached
                .into_iter()
                .flatten()
                .map(|own| own.cache_path)
                .collect(),
        }
    }
}
