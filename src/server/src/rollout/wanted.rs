//! Computes the config that the cluster file asks for on a machine, in a form that can be compared
//! with the config that the machine has.

use std::collections::BTreeMap;

use serde_json::Value;

use glowplug_agent::settings::{NodeSettings, digests};
use glowplug_cluster::identity::{ControlPlaneNames, Identity, Names};
use glowplug_provision::cluster_file::{Cluster, Machine};
use glowplug_provision::machine::InstallDigests;

use crate::store::last_load::BinaryDigests;
use crate::store::node_status::DesiredConfig;

pub struct DesiredState<'a> {
    cluster: &'a Cluster,
    glowplug: &'a BinaryDigests,
    setups: InstallDigests<'a>,
}

impl<'a> DesiredState<'a> {
    pub fn new(cluster: &'a Cluster, glowplug: &'a BinaryDigests) -> Self {
        Self {
            cluster,
            glowplug,
            setups: InstallDigests::new(cluster),
        }
    }

    pub fn of(&mut self, machine: &Machine, settings: &Value) -> DesiredConfig {
        let (os, node) = (&machine.provisioning.os, self.cluster.node_of(machine));
        let cached = os.is_cached.then(|| self.cluster.downloads_of(machine));
        let ports = [machine.mac]
            .into_iter()
            .chain(machine.provisioning.other_ports.iter().copied());
        DesiredConfig {
            identity: Identity {
                domain: machine.member.domain.clone(),
                is_controller: machine.is_controller,
                macs: ports.map(|mac| mac.to_string()).collect(),
            },
            names: Some(names(machine, node)),
            settings: digests(settings),
            facts: node.facts(&machine.member.domain, machine.is_controller),
            glowplug: (self.glowplug.get(&os.architecture).cloned()).unwrap_or_default(),
            setup: self.setups.of(machine),
            cached: (cached.into_iter().flatten())
                .map(|download| download.cache_path)
                .collect(),
        }
    }
}

fn names(machine: &Machine, node: &NodeSettings) -> Names {
    let controller = node.controller.as_ref().filter(|_| machine.is_controller);
    Names {
        addresses: machine.node_ips.clone(),
        api_url: node.credentials.api_url().unwrap_or_default().to_owned(),
        control_plane: controller.map(|controller| ControlPlaneNames {
            api: controller.plane.api_names().into_iter().collect(),
            etcd: controller.plane.etcd_servers.iter().cloned().collect(),
            issuer: (controller.plane.present_issuers().into_iter().next()).unwrap_or_default(),
            accepted_issuers: BTreeMap::new(),
        }),
    }
}
