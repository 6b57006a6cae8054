//! Decides which certificates a key may get: those that `glowplug node` would request on its
//! machine, and no others.
//!
//! A machine may have both the names that it has now and those that the cluster file gives it, so
//! an edit never stops its renewals. Its domain and role are those that its key was admitted with.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::{Context, Result, bail};

use glowplug_agent::Identity;
use glowplug_agent::issuer::settings::Purpose;
use glowplug_base::pki::leaf::Request;
use glowplug_base::text;
use glowplug_cluster::identity::Names;
use glowplug_cluster::kube::names;
use glowplug_provision::cluster_file::{Cluster, Machine};

use super::csr::Csr;
use crate::cluster_state;
use crate::store::keys::{self, Key};
use crate::store::{Db, certificates, node_status, steps};

/// Returns every name that is requested, in cfssl's `hosts` field or in the CSR itself.
pub fn requested_names(csr: &Csr, hosts: &[String]) -> BTreeSet<String> {
    let plain = |host: &String| names::host(host).unwrap_or_else(|_| host.clone());
    hosts
        .iter()
        .map(plain)
        .chain(csr.names.iter().cloned())
        .collect()
}

/// What the stored state allows a key to have, in addition to what the cluster file allows.
#[derive(Default)]
pub struct Entitlement {
    /// The fixed addresses that the machine has, or that its current rollout step gives it.
    pub addresses: Vec<IpAddr>,
    /// Whether the machine runs without a `node_ip`, and so detects its address itself.
    pub finds_its_address: bool,
    /// Further names for a controller's serving certificates.
    pub serving_names: BTreeSet<String>,
    /// The names and addresses of the API and of the controllers, which a worker may not have.
    pub reserved: BTreeSet<String>,
    /// The reserved names whose addresses must be looked up in DNS.
    pub unresolved: BTreeSet<String>,
}

impl Entitlement {
    pub fn read(db: &Db, key: &Key, now: i64) -> Result<Self> {
        let status = node_status::get(db, key.machine)?;
        let present = status.as_ref().and_then(|status| status.names());
        let upcoming = steps::working_task(db, key.machine)?.and_then(|task| task.names);
        let name_sets = || present.into_iter().chain(&upcoming);
        // If the machine's names are unknown, its settings still show whether it has a `node_ip`.
        let lacks_node_ip = (status.as_ref().filter(|_| present.is_none()))
            .is_some_and(|status| !status.running().settings.contains_key("node_ip"));
        let mut entitlement = Self {
            addresses: name_sets()
                .flat_map(|names| names.addresses.clone())
                .collect(),
            finds_its_address: lacks_node_ip
                || name_sets().any(|names: &Names| names.addresses.is_empty()),
            ..Self::default()
        };
        if present.is_none() || key.is_controller {
            let held = certificates::valid_names(db, key.machine, now)?;
            // If the server does not know the machine's settings, its certificates show its
            // addresses.
            let addresses = held.iter().filter_map(|name| name.parse::<IpAddr>().ok());
            entitlement
                .addresses
                .extend(addresses.filter(|_| present.is_none()));
            entitlement
                .serving_names
                .extend(held.into_iter().filter(|_| key.is_controller));
        }
        for plane in name_sets().filter_map(|names| names.control_plane.as_ref()) {
            (entitlement.serving_names).extend(plane.api.iter().chain(&plane.etcd).cloned());
        }
        if !key.is_controller {
            // A worker that the file turns into a controller keeps its own names until it is
            // reinstalled.
            let promoted = status.filter(|status| status.wanted.identity.is_controller);
            let own_hosts = promoted
                .map(|status| status.running().hosts())
                .unwrap_or_default();
            entitlement.reserve_control_plane(db, key.machine, &own_hosts, now)?;
        }
        Ok(entitlement)
    }

    fn reserve_control_plane(
        &mut self,
        db: &Db,
        requester: i64,
        own_hosts: &[String],
        now: i64,
    ) -> Result<()> {
        let (cluster, mut with_address) =
            (cluster_state::of_controllers(db, now)?, BTreeSet::new());
        for machine in cluster
            .machines
            .iter()
            .filter(|machine| machine.id != requester)
        {
            let configs = machine.running().into_iter().chain(&machine.wanted);
            for config in configs.filter(|config| config.identity.is_controller) {
                self.reserved.extend(config.hosts());
                self.reserved.extend(
                    config
                        .control_plane()
                        .iter()
                        .flat_map(|plane| plane.api.clone()),
                );
                if config
                    .names
                    .as_ref()
                    .is_some_and(|names| !names.addresses.is_empty())
                {
                    with_address.insert(config.identity.domain.clone());
                } else if machine.running().is_some() {
                    self.reserved
                        .extend(certificates::valid_names(db, machine.id, now)?);
                    self.reserved
                        .extend(keys::admitted(db, machine.id)?.map(|key| key.address));
                }
            }
        }
        let serves = |host: &String| {
            let mut running = cluster.running_controllers();
            running.any(|(_, runs)| {
                runs.hosts().contains(host)
                    || runs
                        .control_plane()
                        .is_some_and(|plane| plane.api.contains(host))
            })
        };
        self.reserved
            .retain(|host| !own_hosts.contains(host) || serves(host));
        let is_in_dns = |name: &&String| {
            name.parse::<IpAddr>().is_err()
                && !["kubernetes", "localhost"].contains(&name.as_str())
                && !name.starts_with("kubernetes.default")
                && !with_address.contains(*name)
        };
        self.unresolved = self.reserved.iter().filter(is_in_dns).cloned().collect();
        Ok(())
    }
}

/// The machine that asks for a certificate.
pub struct Requester<'a> {
    pub machine: &'a Machine,
    pub key: &'a Key,
    pub entitlement: &'a Entitlement,
    /// The addresses that the cluster file or DNS gives the machine.
    pub listed_addresses: &'a [IpAddr],
}

pub fn grant(
    cluster: &Cluster,
    requester: &Requester<'_>,
    purpose: Purpose,
    csr: &Csr,
    asked: BTreeSet<String>,
) -> Result<Request> {
    let name = &requester.machine.member.name;
    let needed = requester
        .requests(cluster, purpose, &asked)?
        .into_iter()
        .find(|request| {
            csr.common_names == [request.common_name.as_str()]
                && csr.organisations == request.organisation.as_slice()
        });
    let needed = needed.with_context(|| {
        let subject = format!(
            "CN={}, O={}",
            csr.common_names.join("+"),
            csr.organisations.join("+")
        );
        format!(
            "{name} may not have the subject {}",
            text::excerpt(&subject)
        )
    })?;
    if let Some(extra) = asked.difference(&needed.hosts).next() {
        let advice = match extra.parse::<IpAddr>() {
            Ok(_) => "; if that is its address, give it as node_ip in the cluster file",
            Err(_) => "",
        };
        bail!(
            "{name} may not have the name {}{advice}",
            text::excerpt(extra)
        );
    }
    if let Some(reserved) = asked.intersection(&requester.entitlement.reserved).next() {
        bail!(
            "{name} may not have the name {reserved}, which belongs to the API or to a controller; give the worker an address and a domain of its own"
        );
    }
    Ok(Request {
        hosts: asked,
        ..needed
    })
}

impl Requester<'_> {
    /// Returns each certificate that the node needs, with all the names that it may request.
    fn requests(
        &self,
        cluster: &Cluster,
        purpose: Purpose,
        asked: &BTreeSet<String>,
    ) -> Result<Vec<Request>> {
        let address_of_family = |is_ipv4: bool| {
            let mut addresses = self
                .entitlement
                .addresses
                .iter()
                .chain(self.listed_addresses)
                .copied();
            addresses.find(|address| {
                address.is_ipv4() == is_ipv4 && asked.contains(&address.to_string())
            })
        };
        let identity = |name: &str| Identity {
            name: name.to_owned(),
            addresses: [true, false]
                .into_iter()
                .filter_map(address_of_family)
                .collect(),
            provider_id: None,
        };
        let domain = &self.key.domain;
        let mut requests = glowplug_agent::requests(None, &identity(domain), purpose)?;
        let controller = cluster.node_of(self.machine).controller.as_ref();
        let controller = controller.or(cluster.node.controller.as_ref());
        let Some(controller) = controller.filter(|_| self.key.is_controller) else {
            return Ok(requests);
        };
        // If the file no longer lists this domain, any member will do, because all controllers
        // share these subjects.
        let member = controller
            .members
            .iter()
            .find(|member| member.domain == *domain);
        let member = member
            .or(controller.members.first())
            .context("the cluster file has no controller")?;
        let mut shared =
            glowplug_agent::requests(Some(controller), &identity(&member.domain), purpose)?;
        shared.retain(|request| {
            !request
                .common_name
                .ends_with(&format!(":{}", member.domain))
        });
        for request in shared
            .iter_mut()
            .filter(|request| !request.hosts.is_empty())
        {
            request.hosts.insert(domain.clone());
            if request.hosts.contains("localhost") {
                request
                    .hosts
                    .extend(self.entitlement.serving_names.iter().cloned());
            }
        }
        requests.append(&mut shared);
        Ok(requests)
    }
}
