//! The cluster's networks and a node's addresses, each with one value for an address family.

use std::net::IpAddr;

use anyhow::{Result, ensure};
use ipnet::IpNet;

use glowplug_base::yaml::{Field, Fields};
use glowplug_cluster::kube::names;

const DEFAULT_POD_CIDR: &str = "10.2.0.0/16";
const DEFAULT_SERVICE_CIDR: &str = "10.3.0.0/16";

/// A list, or values with commas between them. Nothing where a mistake was noted.
fn by_family<T>(
    field: &Field<'_>,
    parse: fn(&str) -> Result<T>,
    address: fn(&T) -> IpAddr,
) -> Option<Vec<T>> {
    let split = |written: &str| -> Result<Vec<T>> {
        written.split(',').map(str::trim).map(parse).collect()
    };
    let items = field.one_or_more();
    let items: Vec<_> = items.iter().map(|item| item.parse(split)).collect();
    let values = items.into_iter().collect::<Option<Vec<_>>>()?;
    let values: Vec<_> = values.into_iter().flatten().collect();
    match &values[..] {
        [] => None,
        [_] => Some(values),
        [one, other] if address(one).is_ipv4() != address(other).is_ipv4() => Some(values),
        _ => {
            field.reject("give one value, or one for IPv4 and one for IPv6");
            None
        }
    }
}

pub fn addresses(fields: &mut Fields<'_>) -> Vec<IpAddr> {
    fields
        .get("node_ip")
        .and_then(|field| by_family(&field, names::node_address, |&own| own))
        .unwrap_or_default()
}

/// Never empty.
pub fn service_cidrs(fields: &mut Fields<'_>) -> Vec<IpNet> {
    fields
        .get("service_cidr")
        .and_then(|field| by_family(&field, names::cidr, IpNet::addr))
        .unwrap_or_else(|| Vec::from_iter(names::cidr(DEFAULT_SERVICE_CIDR)))
}

pub fn pod_cidrs(
    fields: &mut Fields<'_>,
    given: Option<Field<'_>>,
    services: &[IpNet],
    has_flannel: bool,
) -> Option<Vec<IpNet>> {
    let pods = match &given {
        Some(field) if field.node.to_json() != serde_json::json!([]) => {
            by_family(field, names::cidr, IpNet::addr)?
        }
        _ => Vec::from_iter(names::cidr(DEFAULT_POD_CIDR)),
    };
    let checked = check_pods(&pods, services, has_flannel).map(|()| pods);
    match given {
        Some(field) => field.check(checked),
        None => fields
            .get("service_cidr")
            .unwrap_or(fields.whole.clone())
            .check(checked),
    }
}

fn check_pods(pods: &[IpNet], services: &[IpNet], has_flannel: bool) -> Result<()> {
    let is_ipv4 = |cidr: &IpNet| cidr.addr().is_ipv4();
    ensure!(
        pods.iter().map(is_ipv4).eq(services.iter().map(is_ipv4)),
        "pod_cidr {} and service_cidr {} are of different families; give both the same ones, in the same order",
        names::joined(pods),
        names::joined(services)
    );
    for (pods, services) in pods.iter().zip(services) {
        ensure!(
            !pods.contains(services) && !services.contains(pods),
            "pod_cidr {pods} and service_cidr {services} overlap; change one"
        );
        let node_prefix = if is_ipv4(pods) { 24 } else { 64 };
        ensure!(
            (node_prefix - 16..=node_prefix).contains(&pods.prefix_len()),
            "each node gets a /{node_prefix}, so pod_cidr must be from /{} to /{node_prefix}",
            node_prefix - 16
        );
    }
    ensure!(
        !has_flannel || pods.iter().any(is_ipv4),
        "flannel is set up for IPv4, alone or beside IPv6; set networking to cilium or none"
    );
    Ok(())
}

/// What a node's addresses must keep clear of, as far as its settings tell.
pub struct Networks {
    pub pods: Vec<IpNet>,
    pub services: Vec<IpNet>,
    /// False where `services` is only the default that a worker assumes.
    pub knows_family: bool,
}

impl Networks {
    pub(super) fn of_worker(fields: &mut Fields<'_>, services: &[IpNet]) -> Self {
        let knows_family = fields.get("service_cidr").is_some();
        let is_in_use = knows_family || fields.get("cluster_dns").is_none();
        Self {
            pods: Vec::new(),
            services: if is_in_use {
                services.to_vec()
            } else {
                Vec::new()
            },
            knows_family,
        }
    }

    /// Refuses addresses that lie in a range of the cluster, or that are of the wrong family.
    pub fn check(&self, addresses: &[IpAddr], is_controller: bool) -> Result<()> {
        for (key, cidrs) in [("pod_cidr", &self.pods), ("service_cidr", &self.services)] {
            for (cidr, own) in cidrs
                .iter()
                .flat_map(|cidr| addresses.iter().map(move |own| (cidr, own)))
            {
                ensure!(
                    !cidr.contains(own),
                    "{key} {cidr} overlaps the node's address, {own}; choose a range that no machine uses"
                );
            }
        }
        // The API server advertises the first, and stops unless that is of the Services' family.
        let usable = &addresses[..addresses.len().min(if is_controller { 1 } else { 2 })];
        if let (Some(cidr), Some(own)) = (self.services.first(), usable.first()) {
            ensure!(
                !self.knows_family
                    || usable
                        .iter()
                        .any(|own| own.is_ipv4() == cidr.addr().is_ipv4()),
                "service_cidr {cidr} and the node's address, {own}, are of different families; start node_ip with one of the same"
            );
        }
        Ok(())
    }
}
