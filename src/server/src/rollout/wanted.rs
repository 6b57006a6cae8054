//! Computes the config that the cluster file asks for on a machine, in a form that can be compared
//! with the config that the machine has.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};

use anyhow::Result;
use serde_json::Value;

use glowplug_agent::settings::manifests::Manifest;
use glowplug_agent::settings::{NodeSettings, digests};
use glowplug_cluster::identity::{ControlPlaneNames, Identity, Names};
use glowplug_cluster::running::Digests;
use glowplug_provision::cluster_file::{Cluster, Machine};
use glowplug_provision::machine::{InstallDigests, keeping_arguments, running_system};

use crate::store::last_load::BinaryDigests;
use crate::store::status_record::{DesiredConfig, IGNITION};
use crate::store::{Db, ignition_configs, stored_secrets};

pub struct DesiredState<'a> {
    cluster: &'a Cluster,
    glowplug: &'a BinaryDigests,
    setups: InstallDigests<'a>,
    /// The digest of the Ignition config for each setup, so that a shared config is built once.
    configs: HashMap<Digests, Option<String>>,
}

impl<'a> DesiredState<'a> {
    pub fn new(cluster: &'a Cluster, glowplug: &'a BinaryDigests) -> Self {
        Self {
            cluster,
            glowplug,
            setups: InstallDigests::new(cluster),
            configs: HashMap::new(),
        }
    }

    /// Stores the machine's Ignition config, and returns its setup with that config's digest.
    fn setup(&mut self, db: &Db, machine: &Machine) -> Result<Digests> {
        let mut setup = self.setups.of(machine);
        let mut inputs = setup.clone();
        inputs.retain(|key, _| !["network", "install_disk", "root_mirror"].contains(&key.as_str()));
        let digest = match self.configs.entry(inputs) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(unknown) => {
                let config = running_system::ignition(self.cluster, machine)?;
                let stored = config.map(|config| ignition_configs::add(db, &config));
                unknown.insert(stored.transpose()?)
            }
        };
        setup.extend(digest.clone().map(|digest| (IGNITION.to_owned(), digest)));
        Ok(setup)
    }

    pub fn of(&mut self, db: &Db, machine: &Machine, settings: &Value) -> Result<DesiredConfig> {
        let (os, node) = (&machine.provisioning.os, self.cluster.node_of(machine));
        let cached = os.is_cached.then(|| self.cluster.downloads_of(machine));
        let ports = [machine.mac]
            .into_iter()
            .chain(machine.provisioning.other_ports.iter().copied());
        let mut secrets = node.stored_secrets(machine.is_controller);
        // A machine's own settings are read without the cluster's manifests.
        let manifests = (self.cluster.node.controller.iter())
            .flat_map(|controller| &controller.extra_manifests);
        let of_manifests = manifests
            .filter(|_| machine.is_controller)
            .filter_map(Manifest::secret);
        secrets.extend(
            of_manifests
                .chain(&os.outbound.proxy_secret)
                .map(String::as_str),
        );
        let with_version = |name: &str| Ok((name.to_owned(), stored_secrets::version(db, name)?));
        let logins = (node.registries.values()).flat_map(|registry| &registry.secret);
        Ok(DesiredConfig {
            keeping: keeping_arguments(self.cluster, machine),
            logins: logins.chain(&os.outbound.proxy_secret).cloned().collect(),
            secrets: secrets
                .into_iter()
                .map(with_version)
                .collect::<Result<_>>()?,
            identity: Identity {
                domain: machine.member.domain.clone(),
                is_controller: machine.is_controller,
                macs: ports.map(|mac| mac.to_string()).collect(),
            },
            names: Some(names(machine, node)),
            settings: digests(settings),
            facts: node.facts(&machine.member.domain, machine.is_controller),
            glowplug: (self.glowplug.get(&os.architecture).cloned()).unwrap_or_default(),
            setup: self.setup(db, machine)?,
            network: running_system::network(machine),
            release: running_system::release(machine),
            cached: (cached.into_iter().flatten())
                .map(|download| download.cache_path)
                .collect(),
        })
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
