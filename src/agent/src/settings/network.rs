//! The cluster's networks and a node's addresses. Each setting holds at most one IPv4 value and one
//! IPv6 value.

use std::net::IpAddr;

use anyhow::{Result, ensure};
use ipnet::IpNet;

use glowplug_base::yaml::{Field, Fields};
use glowplug_cluster::kube::names;

const DEFAULT_POD_CIDR: &str = "10.2.0.0/16";
const DEFAULT_SERVICE_CIDR: &str = "10.3.0.0/16";

/// Parses a list or a comma-separated string, with at most one value for each address family.
/// Returns `None` if the list is empty or an error was reported.
fn parse_per_family<T>(
    field: &Field<'_>,
    parse: fn(&str) -> Result<T>,
    address: fn(&T) -> IpAddr,
) -> Option<Vec<T>> {
    let split =
        |input: &str| -> Result<Vec<T>> { input.split(',').map(str::trim).map(parse).collect() };
    let items = field.one_or_more();
    let items: Vec<_> = items.iter().map(|item| item.parse(split)).collect();
    let values = items.into_iter().collect::<Option<Vec<_>>>()?;
    let values: Vec<_> = values.into_iter().flatten().collect();
    match &values[..] {
        [] => None,
        [_] => Some(values),
        [first, second] if address(first).is_ipv4() != address(second).is_ipv4() => Some(values),
        _ => {
            field.reject("give one value, or one for IPv4 and one for IPv6");
            None
        }
    }
}

pub fn addresses(fields: &mut Fields<'_>) -> Vec<IpAddr> {
    fields
        .get("node_ip")
        .and_then(|field| parse_per_family(&field, names::node_address, |&address| address))
        .unwrap_or_default()
}

/// Returns `service_cidr` or its default. The result is never empty.
pub fn service_cidrs(fields: &mut Fields<'_>) -> Vec<IpNet> {
    fields
        .get("service_cidr")
        .and_then(|field| parse_per_family(&field, names::cidr, IpNet::addr))
        .unwrap_or_else(|| Vec::from_iter(names::cidr(DEFAULT_SERVICE_CIDR)))
}

pub fn pod_cidrs(
    fields: &mut Fields<'_>,
    pod_cidr_field: Option<Field<'_>>,
    services: &[IpNet],
    has_flannel: bool,
) -> Option<Vec<IpNet>> {
    let pods = match &pod_cidr_field {
        Some(field) if field.node.to_json() != serde_json::json!([]) => {
            parse_per_family(field, names::cidr, IpNet::addr)?
        }
        _ => Vec::from_iter(names::cidr(DEFAULT_POD_CIDR)),
    };
    let checked = check_pods(&pods, services, has_flannel).map(|()| pods);
    match pod_cidr_field {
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
        "pod_cidr {} and service_cidr {} are of different families; give both the same address families, in the same order",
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
        "flannel is set up for IPv4 or dual-stack, not for IPv6 alone; set networking to cilium or none"
    );
    Ok(())
}

/// The cluster's ranges that a node's addresses must stay out of, as far as the node's settings
/// reveal them.
pub struct Networks {
    pub pods: Vec<IpNet>,
    pub services: Vec<IpNet>,
    /// Whether the cluster's address family is known. It is false if `services` is only the default
    /// that a worker assumes.
    pub is_family_known: bool,
}

impl Networks {
    pub(super) fn for_worker(fields: &mut Fields<'_>, services: &[IpNet]) -> Self {
        let is_family_known = fields.get("service_cidr").is_some();
        let is_in_use = is_family_known || fields.get("cluster_dns").is_none();
        Self {
            pods: Vec::new(),
            services: if is_in_use {
                services.to_vec()
            } else {
                Vec::new()
            },
            is_family_known,
        }
    }

    /// Rejects addresses that are inside one of the cluster's ranges, or in the wrong address
    /// family.
    pub fn check(&self, addresses: &[IpAddr], is_controller: bool) -> Result<()> {
        for (key, cidrs) in [("pod_cidr", &self.pods), ("service_cidr", &self.services)] {
            for (cidr, address) in cidrs
                .iter()
                .flat_map(|cidr| addresses.iter().map(move |address| (cidr, address)))
            {
                ensure!(
                    !cidr.contains(address),
                    "{key} {cidr} overlaps the node's address, {address}; change node_ip or the range"
                );
            }
        }
        // The API server advertises the first address, and exits unless that address is in the same
        // family as the Service range.
        let usable = &addresses[..addresses.len().min(if is_controller { 1 } else { 2 })];
        if let (Some(cidr), Some(address)) = (self.services.first(), usable.first()) {
            ensure!(
                !self.is_family_known
                    || usable
                        .iter()
                        .any(|address| address.is_ipv4() == cidr.addr().is_ipv4()),
                "service_cidr {cidr} and the node's address, {address}, are of different families; put an address of service_cidr's family first in node_ip"
            );
        }
        Ok(())
    }
}
