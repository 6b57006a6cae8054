//! Takes each machine's `node_ip` from its fixed addresses, and checks the file's addresses against
//! each other and against the cluster's ranges. Without these checks, a mistake would show only
//! after the machine's disk was erased.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;

use anyhow::{Result, bail, ensure};
use serde_json::json;

use glowplug_agent::settings::network::Networks;
use glowplug_base::sys::cmdline;
use glowplug_base::yaml::Fields;
use glowplug_cluster::kube::{balancer, names};
use glowplug_installer::boot::option_names::option_name;
use glowplug_installer::boot::server_arguments::is_network;
use glowplug_installer::net::addressing::Addressing;
use glowplug_installer::net::assignment::Automatic;
use glowplug_installer::net::plan::NetworkPlan;

use super::{Cluster, Machine, api_address, hosts};

/// The paths at which a snippet can give the installed system more addresses.
const NETWORK_PATHS: [&str; 2] = ["/etc/systemd/network/", "/etc/NetworkManager/"];
/// The paths at which a snippet can let the installed system resolve names.
const RESOLVER_PATHS: [&str; 3] = ["/etc/hosts", "/etc/resolv.conf", "/etc/systemd/resolved"];
/// The install options with which the OS image does not come straight from its publisher.
const SOURCE_OPTIONS: [&str; 5] = ["base-url", "cache-url", "image", "image-url", "proxy"];

/// Sets the `node_ip` of each machine that has a fixed address, and reports every mistake.
/// `is_in_use` says that the cluster has been rendered or served before.
pub fn resolve(fields: &mut Fields<'_>, cluster: &mut Cluster, is_in_use: bool) {
    let plans: Vec<_> = cluster.machines.iter().map(network_plan).collect();
    for (machine, plan) in cluster.machines.iter_mut().zip(&plans) {
        if let Some(plan) = installed_plan(plan, machine)
            && machine.node_ips.is_empty()
            && !snippets_write(machine, &NETWORK_PATHS)
        {
            machine.node_ips = node_ips(plan, &cluster.node.networks);
            if !machine.node_ips.is_empty() {
                machine
                    .settings
                    .insert("node_ip".into(), json!(machine.node_ips));
            }
        }
    }
    let mut has_any_name_server = cluster.machines.is_empty();
    for (machine, plan) in cluster.machines.iter_mut().zip(&plans) {
        let has_names = installed_plan(plan, machine).is_none_or(resolves_names)
            || snippets_write(machine, &RESOLVER_PATHS)
            || snippets_write(machine, &NETWORK_PATHS);
        machine.provisioning.writes_hosts.get_or_insert(!has_names);
        has_any_name_server |= has_names;
    }
    if !has_any_name_server && cluster.has_controllers() {
        hosts::stop_forwarding(cluster);
    }
    let names_in_hosts;
    (names_in_hosts, cluster.hosts) = hosts::of(cluster);
    if names_in_hosts.is_empty() {
        cluster.hosts.clear();
    }
    let mut holders = HashMap::new();
    for (machine, plan) in cluster.machines.iter().zip(&plans) {
        let checked = claim(machine, plan.as_ref(), &mut holders)
            .and_then(|()| check_virtual_addresses(cluster, machine, plan.as_ref()))
            .and_then(|()| {
                installed_plan(plan, machine).map_or(Ok(()), |plan| {
                    check(cluster, machine, plan, &names_in_hosts)
                })
            })
            .and_then(|()| (cluster.node.networks).check(&machine.node_ips, machine.is_controller));
        if let Err(error) = checked {
            let reason = format_args!("{}: {error}", machine.member.name);
            fields.whole.reject_at(machine.line, reason);
        }
        let plan = installed_plan(plan, machine);
        if let Some(server) = plan.and_then(|plan| unroutable_server(cluster, machine, plan)) {
            fields.warnings().add(format_args!(
                "line {}: {} has no route to {server}; give it a gateway",
                machine.line, machine.member.name
            ));
        }
    }
    let host_address = |url: &str| names::host_and_port(url)?.0.parse().ok();
    let api = (cluster.node.direct_api_url()).and_then(|url| host_address(&url));
    let name_servers = plans.iter().flatten().flat_map(name_servers);
    let servers = (host_address(&cluster.endpoint).map(|address| (address, "the boot server")))
        .into_iter()
        .chain(api.map(|address| (address, "the API")))
        .chain(name_servers.map(|address| (address, "a name server")));
    for (address, role) in BTreeSet::from_iter(servers) {
        let Some((key, range)) = cluster.node.networks.range_with(address) else {
            continue;
        };
        let overlap = format!("{key} {range} contains {address}, the address of {role}");
        // A running cluster's ranges cannot change, and it works until the address is handed out.
        if is_in_use {
            fields
                .warnings()
                .add(format_args!("{overlap}; move that server"));
        } else {
            let field = fields.get(key).unwrap_or(fields.whole.clone());
            field.reject(format_args!("{overlap}; change the address or the range"));
        }
    }
}

/// Returns the machine's network, if the file describes one. Invalid kernel arguments are reported
/// when the machine's boot is worked out, and those with iPXE's variables cannot be checked.
fn network_plan(machine: &Machine) -> Option<NetworkPlan> {
    let provisioning = &machine.provisioning;
    let arguments = [&provisioning.kernel_args[..], &provisioning.network_args].concat();
    let mut words = cmdline::split(&arguments.join(" "));
    words.retain(is_network);
    let has_variable =
        |(_, value): &cmdline::Parameter| value.iter().any(|value| value.contains("${"));
    let is_known = !words.is_empty() && !words.iter().any(has_variable);
    is_known.then(|| NetworkPlan::parse(&words, None).ok())?
}

/// Returns the plan if the installed system gets it. Only glowplug's own installer passes it on.
fn installed_plan<'a>(plan: &'a Option<NetworkPlan>, machine: &Machine) -> Option<&'a NetworkPlan> {
    plan.as_ref()
        .filter(|_| machine.provisioning.boots_glowplug())
}

fn fixed(plan: &NetworkPlan) -> impl Iterator<Item = &Addressing> + Clone {
    (plan.assignments.iter()).filter_map(|assignment| assignment.fixed.as_ref())
}

/// Whether DHCP or a router may give the machine an address of the same family as `peer`.
fn is_automatic(plan: &NetworkPlan, peer: IpAddr) -> bool {
    let without_fixed = (plan.assignments.iter()).filter(|assignment| assignment.fixed.is_none());
    let by_default = plan.assignments.is_empty().then_some(Automatic::EITHER);
    without_fixed
        .map(|assignment| assignment.automatic)
        .chain(plan.everywhere.or(by_default))
        .any(|automatic| match peer {
            IpAddr::V4(_) => automatic.ipv4,
            IpAddr::V6(_) => automatic.ipv6.is_some(),
        })
}

fn is_link_local(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    }
}

/// Returns the machine's fixed addresses of the same family as `peer`, except link-local ones.
fn fixed_in_family_of(
    plan: &NetworkPlan,
    peer: IpAddr,
) -> impl Iterator<Item = &Addressing> + Clone {
    fixed(plan).filter(move |fixed| {
        let address = fixed.address.addr();
        address.is_ipv4() == peer.is_ipv4() && !is_link_local(address)
    })
}

/// Returns a fixed address for each of the cluster's families: the one with a gateway, or else the
/// first. The list is empty if the default route of a family may come from DHCP or from a router.
/// The node then finds its addresses itself.
fn node_ips(plan: &NetworkPlan, networks: &Networks) -> Vec<IpAddr> {
    let mut addresses = Vec::new();
    for family in networks.services.iter().map(|range| range.addr()) {
        let mut candidates = fixed_in_family_of(plan, family);
        match candidates.clone().find(|fixed| fixed.gateway().is_some()) {
            Some(routed) => addresses.push(routed.address.addr()),
            None if is_automatic(plan, family) => return Vec::new(),
            None => addresses.extend(candidates.next().map(|fixed| fixed.address.addr())),
        }
    }
    addresses
}

/// Returns the key under which the file gives the machine's fixed addresses.
fn network_key(machine: &Machine) -> &'static str {
    match machine.provisioning.network_args[..] {
        [] => "kernel_args",
        _ => "network",
    }
}

/// Records the machine as the holder of its addresses. Fails if another machine holds one.
fn claim<'a>(
    machine: &'a Machine,
    plan: Option<&NetworkPlan>,
    holders: &mut HashMap<IpAddr, &'a Machine>,
) -> Result<()> {
    let fixed = plan.into_iter().flat_map(NetworkPlan::fixed_addresses);
    let fixed = fixed.map(|address| (network_key(machine), address));
    let node_ips = machine.node_ips.iter().map(|&address| ("node_ip", address));
    for (key, address) in fixed.chain(node_ips) {
        let holder = holders.entry(address).or_insert(machine);
        ensure!(
            holder.mac == machine.mac || is_link_local(address),
            "{key}: {address} is also the address of {}, on line {}; each machine needs its own",
            holder.member.name,
            holder.line
        );
    }
    Ok(())
}

/// Checks that no address of `api_vip` is one that the machine has or depends on, and that a
/// controller with only fixed addresses is on its subnet.
fn check_virtual_addresses(
    cluster: &Cluster,
    machine: &Machine,
    plan: Option<&NetworkPlan>,
) -> Result<()> {
    let controller = cluster.node.controller.iter();
    for &address in controller.flat_map(|controller| &controller.plane.virtual_addresses) {
        let boot_server = names::host_and_port(&cluster.endpoint);
        let boot_server = boot_server.and_then(|(host, _)| host.parse().ok());
        let mut taken: Vec<_> = (machine.node_ips.iter().map(|&own| (own, "its own address")))
            .chain(boot_server.map(|server| (server, "its boot server")))
            .collect();
        if let Some(plan) = plan {
            let gateways = fixed(plan).filter_map(Addressing::gateway);
            taken.extend(plan.fixed_addresses().map(|own| (own, "its own address")));
            let subnets = fixed(plan).map(|fixed| fixed.address);
            for subnet in subnets.filter(|subnet| subnet.prefix_len() < 31) {
                taken.extend(
                    [subnet.network(), subnet.broadcast()].map(|end| (end, "an end of its subnet")),
                );
            }
            taken.extend(gateways.map(|gateway| (gateway, "its gateway")));
            taken.extend(name_servers(plan).map(|server| (server, "its name server")));
        }
        if let Some((_, role)) = taken.iter().find(|(taken, _)| *taken == address) {
            bail!("api_vip {address} is also {role}; choose an address that nothing else uses");
        }
        if let Some(plan) = plan.filter(|_| machine.is_controller) {
            ensure!(
                fixed(plan).any(|fixed| fixed.address.contains(&address))
                    || is_automatic(plan, address)
                    || snippets_write(machine, &NETWORK_PATHS),
                "api_vip {address} is in none of this controller's subnets; choose an address in a subnet that all controllers share"
            );
        }
    }
    Ok(())
}

fn has_family(plan: &NetworkPlan, peer: IpAddr) -> bool {
    is_automatic(plan, peer) || fixed_in_family_of(plan, peer).next().is_some()
}

fn resolves_names(plan: &NetworkPlan) -> bool {
    let families = [IpAddr::from([0; 4]), IpAddr::from([0; 16])];
    families.iter().any(|&family| is_automatic(plan, family))
        || name_servers(plan).any(|server| has_family(plan, server))
}

fn check(
    cluster: &Cluster,
    machine: &Machine,
    plan: &NetworkPlan,
    names_in_hosts: &BTreeSet<String>,
) -> Result<()> {
    let (key, networks) = (network_key(machine), &cluster.node.networks);
    let routers = plan.routes.iter().filter_map(|route| route.route.1);
    let gateways = fixed(plan).filter_map(Addressing::gateway).chain(routers);
    for address in plan.fixed_addresses().chain(gateways) {
        if let Some((range_key, range)) = networks.range_with(address) {
            bail!("{key}: {range_key} {range} contains {address}; change the address or the range");
        }
    }
    if !snippets_write(machine, &NETWORK_PATHS) {
        for &address in &machine.node_ips {
            ensure!(
                is_automatic(plan, address) || plan.fixed_addresses().any(|fixed| fixed == address),
                "node_ip {address} is not one of the addresses under {key}; correct it, or leave node_ip out"
            );
        }
        if let Some(range) = networks
            .services
            .first()
            .filter(|_| networks.is_family_known)
        {
            ensure!(
                has_family(plan, range.addr()),
                "{key} gives it no address of the same family as service_cidr {range}; add one"
            );
        }
    }
    for peer in peers(cluster, machine) {
        let is_left_to_snippets = |paths| !peer.is_for_install && snippets_write(machine, paths);
        let is_reachable = |host: &String| match host.parse() {
            _ if is_left_to_snippets(&NETWORK_PATHS) => true,
            Ok(address) => has_family(plan, address),
            Err(_)
                if !peer.is_for_install
                    && machine.provisioning.writes_hosts == Some(true)
                    && names_in_hosts.contains(host) =>
            {
                true
            }
            Err(_) => resolves_names(plan) || is_left_to_snippets(&RESOLVER_PATHS),
        };
        let Peer { role, hosts, .. } = &peer;
        match hosts.first().filter(|_| !hosts.iter().any(is_reachable)) {
            None => {}
            Some(host) if host.parse::<IpAddr>().is_ok() => {
                bail!("{key} gives it no address of the same family as {host}, {role}; add one")
            }
            Some(host) => bail!(
                "{key} gives it no name server that it can reach, and it must look up {host}, {role}; add {}",
                if key == "network" {
                    "name_servers"
                } else {
                    "nameserver=ADDRESS"
                }
            ),
        }
    }
    Ok(())
}

fn name_servers(plan: &NetworkPlan) -> impl Iterator<Item = IpAddr> {
    let in_ip_arguments = fixed(plan).flat_map(|fixed| &fixed.name_servers);
    plan.name_servers.iter().chain(in_ip_arguments).copied()
}

/// Returns a server that the machine has no route to. That usually means a forgotten gateway.
fn unroutable_server(cluster: &Cluster, machine: &Machine, plan: &NetworkPlan) -> Option<IpAddr> {
    let peers = peers(cluster, machine);
    let hosts = peers.iter().flat_map(|peer| &peer.hosts);
    let by_address =
        (hosts.filter_map(|host| host.parse().ok())).filter(|host: &IpAddr| !host.is_loopback());
    let routes = fixed(plan).flat_map(|fixed| &fixed.routes);
    let routes = routes.chain(plan.routes.iter().map(|route| &route.route));
    let subnets = fixed(plan).map(|fixed| fixed.address);
    let reached: Vec<_> = subnets.chain(routes.map(|route| route.0)).collect();
    name_servers(plan).chain(by_address).find(|&server| {
        let is_routed = reached.iter().any(|range| range.contains(&server));
        fixed_in_family_of(plan, server).next().is_some()
            && !is_routed
            && !is_automatic(plan, server)
    })
}

fn snippets_write(machine: &Machine, paths: &[&str]) -> bool {
    let snippets = machine.provisioning.os.snippets.iter();
    let mut files = snippets.flat_map(|snippet| &snippet.storage.files);
    files.any(|file| paths.iter().any(|path| file.path.starts_with(path)))
}

/// A service that a machine must reach.
struct Peer {
    role: &'static str,
    /// Any one of these is enough.
    hosts: Vec<String>,
    /// Whether the install boot must reach the service. No snippet applies to that boot's network.
    is_for_install: bool,
}

fn peers(cluster: &Cluster, machine: &Machine) -> Vec<Peer> {
    let (node, os) = (cluster.node_of(machine), &machine.provisioning.os);
    let at = |role, url: &str, is_for_install| {
        let (host, _) = names::host_and_port(url)?;
        Some(Peer {
            role,
            hosts: vec![host],
            is_for_install,
        })
    };
    let mut peers = Vec::from_iter(at("the boot server", &cluster.endpoint, true));
    let proxies = os.outbound.proxies.url_strings().into_iter().flatten();
    peers.extend(proxies.filter_map(|url| at("the proxy", url, true)));
    let words = cmdline::split(&machine.provisioning.kernel_args.join(" "));
    let mut options = words.iter().filter_map(|(key, _)| option_name(key));
    let has_other_source = options.any(|name| SOURCE_OPTIONS.contains(&name.as_str()));
    if !os.is_cached && os.outbound.proxies.is_empty() && !has_other_source {
        peers.push(Peer {
            role: "unless you set cached_install",
            hosts: vec!["the OS's download server".to_owned()],
            is_for_install: true,
        });
    }
    let api_urls = match node.credentials.api_url() {
        Some(balancer::URL) => api_address::backends(cluster),
        url => Vec::from_iter(url.map(str::to_owned)),
    };
    peers.push(Peer {
        role: "the API",
        hosts: Vec::from_iter(
            api_urls
                .iter()
                .filter_map(|url| Some(names::host_and_port(url)?.0)),
        ),
        is_for_install: false,
    });
    let signer = node
        .credentials
        .signer()
        .filter(|_| cluster.served.is_none());
    let signers = signer.iter().flat_map(|signer| signer.urls());
    peers.extend(signers.filter_map(|url| at("a signer", url.as_str(), false)));
    let controller = node.controller.iter().filter(|_| machine.is_controller);
    peers.extend(
        controller
            .flat_map(|controller| &controller.members)
            .map(|member| Peer {
                role: "a member of etcd",
                hosts: vec![member.domain.clone()],
                is_for_install: false,
            }),
    );
    peers
}
