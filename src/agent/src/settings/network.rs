//! The cluster's networks and a node's addresses. Each setting holds at most one IPv4 value and one
//! IPv6 value.

use std::net::IpAddr;

use anyhow::{Context, Result, bail, ensure};
use ipnet::IpNet;

use glowplug_base::text;
use glowplug_base::yaml::{Field, Fields};
use glowplug_cluster::kube::control_plane::ControlPlane;
use glowplug_cluster::kube::flags::ExtraArgs;
use glowplug_cluster::kube::names;

const DEFAULT_POD_CIDR: &str = "10.2.0.0/16";
const DEFAULT_SERVICE_CIDR: &str = "10.3.0.0/16";
const MASK_SIZE_FLAG: &str = "node-cidr-mask-size";
/// The controller manager cuts an IPv6 `pod_cidr` into at most 2^16 node ranges.
const MAX_IPV6_RANGE_BITS: u8 = 16;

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

pub fn addresses(fields: &mut Fields<'_>, key: &'static str) -> Vec<IpAddr> {
    fields
        .get(key)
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
    extra_args: &ExtraArgs,
) -> Option<Vec<IpNet>> {
    let pods = match &pod_cidr_field {
        Some(field) if field.node.to_json() != serde_json::json!([]) => {
            parse_per_family(field, names::cidr, IpNet::addr)?
        }
        _ => Vec::from_iter(names::cidr(DEFAULT_POD_CIDR)),
    };
    let checked = check_pods(&pods, services, has_flannel)
        .and_then(|()| node_mask_sizes(&pods, extra_args))
        .map(|_| pods);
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
    }
    ensure!(
        !has_flannel || pods.iter().any(is_ipv4),
        "flannel is set up for IPv4 or dual-stack, not for IPv6 alone; set networking to cilium or none"
    );
    Ok(())
}

/// Returns each pod range with the prefix length of the part that a node gets, as the controller
/// manager works it out from its flags. The list is empty if nodes get no ranges from it.
fn node_mask_sizes(pods: &[IpNet], extra_args: &ExtraArgs) -> Result<Vec<(IpNet, u8)>> {
    let flags = extra_args.of("kube_controller_manager");
    let allocates = flags.get("allocate-node-cidrs").is_none_or(|values| {
        (values.last()).is_some_and(|value| text::boolean(value) != Some(false))
    });
    if !allocates {
        return Ok(Vec::new());
    }
    let mut unused: Vec<_> = (flags.iter())
        .filter(|(name, _)| name.starts_with(MASK_SIZE_FLAG))
        .filter_map(|(name, values)| Some((name, values.last()?)))
        .collect();
    let mut sizes = Vec::new();
    for &range in pods {
        let (family, default) = if range.addr().is_ipv4() {
            ("ipv4", 24)
        } else {
            ("ipv6", 64)
        };
        let applies = |name: &str| {
            name == format!("{MASK_SIZE_FLAG}-{family}")
                || (name == MASK_SIZE_FLAG && pods.len() == 1)
        };
        let size = match unused.iter().position(|(name, _)| applies(name)) {
            Some(index) => {
                let (name, value) = unused.remove(index);
                let size = value.parse().ok();
                size.filter(|size| (1..=range.max_prefix_len()).contains(size))
                    .with_context(|| {
                        format!("extra_args: {name} must be a prefix length, such as {default}")
                    })?
            }
            None => default,
        };
        let shortest = if range.addr().is_ipv4() {
            0
        } else {
            size.saturating_sub(MAX_IPV6_RANGE_BITS)
        };
        ensure!(
            (shortest..=size).contains(&range.prefix_len()),
            "each node gets a /{size}, so pod_cidr must be from /{shortest} to /{size}"
        );
        sizes.push((range, size));
    }
    if let Some((name, _)) = unused.first() {
        bail!(
            "extra_args: the controller manager would stop on {name} with pod_cidr {}; \
             give only {MASK_SIZE_FLAG}-ipv4 or {MASK_SIZE_FLAG}-ipv6, for the families that pod_cidr has",
            names::joined(pods)
        );
    }
    Ok(sizes)
}

/// Fails if `pod_cidr` does not have a range for each of `node_count` nodes. A node without one
/// runs no pods.
pub fn check_room_for(node_count: usize, plane: &ControlPlane) -> Result<()> {
    for (range, size) in node_mask_sizes(&plane.pod_cidrs, &plane.extra_args)? {
        let room = 1_u64 << (size - range.prefix_len());
        let needed_bits = node_count.next_power_of_two().ilog2();
        ensure!(
            node_count as u64 <= room,
            "pod_cidr {range} has room for only {room} of the {node_count} machines, since each gets a /{size}; \
             choose a /{} or larger outside service_cidr before the cluster is built, because it can never change",
            u32::from(size).saturating_sub(needed_bits)
        );
    }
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
        let pods = fields.get("pod_cidr");
        let pods = pods.and_then(|field| parse_per_family(&field, names::cidr, IpNet::addr));
        Self {
            pods: pods.unwrap_or_default(),
            services: if is_in_use {
                services.to_vec()
            } else {
                Vec::new()
            },
            is_family_known,
        }
    }

    /// Returns the setting and the range that contain `address`, if one does.
    pub fn range_with(&self, address: IpAddr) -> Option<(&'static str, IpNet)> {
        let pods = self.pods.iter().map(|&range| ("pod_cidr", range));
        let services = self.services.iter().map(|&range| ("service_cidr", range));
        pods.chain(services)
            .find(|(_, range)| range.contains(&address))
    }

    /// Rejects addresses that are inside one of the cluster's ranges, or in the wrong address
    /// family.
    pub fn check(&self, addresses: &[IpAddr], is_controller: bool) -> Result<()> {
        for &address in addresses {
            if let Some((key, range)) = self.range_with(address) {
                bail!(
                    "{key} {range} overlaps the node's address, {address}; change the address or the range"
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
