//! Describes the network as kernel arguments for the installed system's first boot, when Ignition
//! fetches files before any network unit exists. Flatcar's initramfs accepts fewer forms than
//! glowplug does: it requires the method, accepts name servers only inside `ip=`, and knows a port
//! only by the name that udev picks.

use std::net::IpAddr;

use crate::net::assignment::{Assignment, Automatic};
use crate::net::syntax::{bracketed as field, route_argument};
use crate::net::{Bonded, NetworkConfig};

/// Returns the kernel arguments. A port's argument is repeated for each name that udev may give the
/// port, and one of them will match.
pub fn of(NetworkConfig { plan, ports }: &NetworkConfig, is_needed: bool) -> Vec<String> {
    // A bond that the initramfs creates stays after the initramfs has ended. So unless the first
    // boot needs the network, bonds are left to the network units.
    if plan.is_plain_dhcp() || !(is_needed || ports.bonds.is_empty()) {
        return Vec::new();
    }
    // The catch-all `ip=` comes first, because a later `ip=` overrides an earlier one.
    let mut arguments = Vec::from_iter(
        plan.everywhere
            .map(|automatic| format!("ip={}", method(automatic))),
    );
    arguments.extend(ports.bonds.iter().map(bond));
    // systemd's network generator drops a bond's options, so the bond gets the module's defaults.
    // The options are therefore also passed as module parameters.
    let options = ports
        .bonds
        .iter()
        .take(1)
        .flat_map(|bonded| &bonded.bond.options);
    let parameter =
        |(key, value): &(&str, String)| format!("bonding.{key}={}", value.replace(';', ","));
    arguments.extend(options.map(parameter));
    for (vlan, _, parent) in &ports.vlans {
        let parents = parent.possible_names().into_iter();
        arguments.extend(parents.map(|parent| format!("vlan={}:{parent}", vlan.name)));
    }
    // If a port has two `ip=` arguments, only the later one applies, so IPv4 is sorted last.
    let mut assignments = Vec::from_iter(&ports.assignments);
    assignments.sort_by_key(|(_, assignment)| assignment.has_ipv4());
    for (port, assignment) in assignments {
        let bonded = ports
            .bonds
            .iter()
            .find(|bonded| bonded.interface.index == port.index);
        let mut names = port.possible_names();
        // An initramfs without bond support can use the bond's first port by itself. An initramfs
        // with bond support ignores the arguments for that port.
        names.extend(
            bonded
                .iter()
                .flat_map(|bonded| bonded.members[0].possible_names()),
        );
        for name in names {
            let mut argument = ip(assignment, &name, &plan.name_servers);
            if let Some(Bonded { bond, .. }) = bonded.filter(|bonded| bonded.bond.name == name)
                && assignment.fixed.is_none()
            {
                // The generator would invent a MAC address for the bond. It accepts one only after
                // an MTU.
                let mtu = assignment.mtu.or(bond.mtu).unwrap_or(1500);
                argument = format!(
                    "ip={name}:{}:{mtu}:{}",
                    method(assignment.automatic),
                    port.mac
                );
            }
            arguments.push(argument);
            // The generator fails on a route that has no gateway.
            let routes = assignment.routes.iter().filter(|route| route.1.is_some());
            arguments.extend(routes.map(|route| route_argument(route, &name)));
        }
    }
    arguments.extend(
        plan.name_servers
            .iter()
            .map(|server| format!("nameserver={server}")),
    );
    arguments
}

fn bond(Bonded { bond, members, .. }: &Bonded) -> String {
    let mut names = Vec::new();
    for name in members.iter().flat_map(|port| port.possible_names()) {
        // Two ports in the same slot may share a possible name.
        names.extend((!names.contains(&name)).then_some(name));
    }
    let (mode, mtu) = (&bond.options[0].1, bond.mtu.map(|mtu| format!(":{mtu}")));
    let (names, mtu) = (names.join(","), mtu.unwrap_or_default());
    format!("bond={}:{names}:mode={mode}{mtu}", bond.name)
}

/// Flatcar's initramfs fails on `auto6` and `either6`. With `dhcp6` it follows router
/// advertisements too.
fn method(Automatic { ipv4, ipv6 }: Automatic) -> &'static str {
    match (ipv4, ipv6) {
        (_, None) => "dhcp",
        (true, _) => "any",
        (false, _) => "dhcp6",
    }
}

fn ip(assignment: &Assignment, port: &str, name_servers: &[IpAddr]) -> String {
    let mtu = assignment
        .mtu
        .map(|mtu| format!(":{mtu}"))
        .unwrap_or_default();
    let Some(fixed) = &assignment.fixed else {
        return format!("ip={port}:{}{mtu}", method(assignment.automatic));
    };
    let network = fixed.address;
    // `ip=` cannot say that a gateway outside the subnet is on the link. Naming that gateway as the
    // peer gives it a route.
    let needs_route = |gateway: &IpAddr| {
        !network.contains(gateway)
            && !matches!(gateway, IpAddr::V6(gateway) if gateway.is_unicast_link_local())
    };
    let [peer, gateway] = [fixed.gateway().filter(needs_route), fixed.gateway()]
        .map(|address| address.map(field).unwrap_or_default());
    let mask = if network.addr().is_ipv4() {
        network.netmask().to_string()
    } else {
        network.prefix_len().to_string()
    };
    // The last fields hold either up to two name servers or the MTU. The name servers matter more.
    let servers: String = name_servers
        .iter()
        .chain(&fixed.name_servers)
        .take(2)
        .map(|&server| format!(":{}", field(server)))
        .collect();
    let (host, last) = (
        assignment.host_name.as_deref().unwrap_or_default(),
        if servers.is_empty() { mtu } else { servers },
    );
    format!(
        "ip={}:{peer}:{gateway}:{mask}:{host}:{port}:none{last}",
        field(network.addr())
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::net::plan::NetworkPlan;
    use crate::net::ports::Port;
    use glowplug_base::sys::cmdline::split;

    /// Flatcar's initramfs fails on an `ip=` that has no address.
    #[test]
    fn an_unused_port_is_left_out() {
        let line = "ip=192.0.2.5::198.51.100.1:32:w1:eth1:none ip=eth2:off";
        let mut network = NetworkConfig {
            plan: NetworkPlan::parse(&split(line), None).unwrap(),
            ..NetworkConfig::default()
        };
        network.ports.assignments = vec![(Port::fake(1), network.plan.assignments[0].clone())];
        network.ports.unused = vec![Port::fake(2)];
        assert_eq!(
            of(&network, false),
            ["ip=192.0.2.5:198.51.100.1:198.51.100.1:255.255.255.255:w1:eth1:none"]
        );
    }

    #[test]
    fn a_bond_keeps_its_options_and_address_and_is_left_out_unless_needed() {
        let line = "bond=b:eth1,eth2:mode=4,lacp_rate=fast ip=b:auto6";
        let mut network = NetworkConfig {
            plan: NetworkPlan::parse(&split(line), None).unwrap(),
            ..NetworkConfig::default()
        };
        let bond_port = Port::fake(1).placeholder("b", 0);
        network.ports.assignments = vec![(bond_port.clone(), network.plan.assignments[0].clone())];
        network.ports.bonds = vec![Bonded {
            bond: network.plan.bonds[0].clone(),
            interface: bond_port,
            members: vec![Port::fake(1), Port::fake(2)],
            primary: None,
        }];
        assert_eq!(
            of(&network, true).join(" "),
            "bond=b:eth1,eth2:mode=802.3ad bonding.mode=802.3ad bonding.miimon=100 \
             bonding.lacp_rate=fast ip=b:dhcp6:1500:02:00:00:00:00:01 ip=eth1:dhcp6"
        );
        assert!(of(&network, false).is_empty());
    }

    #[test]
    fn every_form_becomes_the_one_that_flatcar_reads() {
        for (line, expected) in [
            ("ip=eth0:on:9000", "ip=eno1:dhcp:9000"),
            ("ip=eth0:auto6", "ip=eno1:dhcp6"),
            ("ip=eth0:either6,dhcp", "ip=eno1:any"),
            (
                "ip=10.0.0.5::10.9.0.1:32::eth0:off",
                "ip=10.0.0.5:10.9.0.1:10.9.0.1:255.255.255.255::eno1:none",
            ),
            (
                "ip=[fd00::5]::[fe80::1]:::eth0:off",
                "ip=[fd00::5]::[fe80::1]:64::eno1:none",
            ),
            (
                "ip=10.0.0.5:::24::::9000",
                "ip=10.0.0.5:::255.255.255.0::eno1:none:9000",
            ),
            (
                "ip=10.0.0.5::10.0.0.1:23:Node1:eth0:static:10.0.0.3:10.0.0.4 nameserver=10.0.0.2",
                "ip=10.0.0.5::10.0.0.1:255.255.254.0:node1:eno1:none:10.0.0.2:10.0.0.3",
            ),
            (
                "ip=[fd00::5]::[fd00::1]:::eth0:off nameserver=fd00::2",
                "ip=[fd00::5]::[fd00::1]:64::eno1:none:[fd00::2]",
            ),
        ] {
            let plan = NetworkPlan::parse(&split(line), None).unwrap();
            assert_eq!(
                ip(&plan.assignments[0], "eno1", &plan.name_servers),
                expected
            );
        }
    }
}
