//! The network as kernel arguments for the installed system's first boot, when Ignition fetches
//! before any unit exists. Flatcar's initramfs reads fewer forms than glowplug does: it needs the
//! method, takes name servers only inside `ip=`, and knows a port only by the name that udev picks.

use std::net::IpAddr;

use crate::net::assignment::{Assignment, Automatic};
use crate::net::words::{bracketed as field, route_argument};
use crate::net::{Bonded, NetworkConfig};

/// A port's argument is given once for each name that it may have, of which one will match.
pub fn of(NetworkConfig { plan, ports }: &NetworkConfig, is_needed: bool) -> Vec<String> {
    // A bond that the initramfs makes outlives it, so it is best left to the units.
    if plan.is_plain_dhcp() || !(is_needed || ports.bonds.is_empty()) {
        return Vec::new();
    }
    // A later ip= beats an earlier one.
    let mut arguments = Vec::from_iter(plan.everywhere.map(|it| format!("ip={}", method(it))));
    arguments.extend(ports.bonds.iter().map(bond));
    // systemd's generator drops a bond's options, which leaves it the module's defaults.
    let options = ports.bonds.iter().take(1).flat_map(|it| &it.bond.options);
    let parameter =
        |(key, value): &(&str, String)| format!("bonding.{key}={}", value.replace(';', ","));
    arguments.extend(options.map(parameter));
    for (vlan, _, parent) in &ports.vlans {
        let parents = parent.possible_names().into_iter();
        arguments.extend(parents.map(|parent| format!("vlan={}:{parent}", vlan.name)));
    }
    // Of two for one port only the later counts, so that is IPv4's.
    let mut assignments = Vec::from_iter(&ports.assignments);
    assignments.sort_by_key(|(_, own)| own.has_ipv4());
    for (port, assignment) in assignments {
        let bonded = ports.bonds.iter().find(|it| it.own.index == port.index);
        let mut names = port.possible_names();
        // An initramfs that knows no bonds gets by on one port. One that does ignores this.
        names.extend(bonded.iter().flat_map(|it| it.members[0].possible_names()));
        for name in names {
            let mut argument = ip(assignment, &name, &plan.name_servers);
            if let Some(Bonded { bond, .. }) = bonded.filter(|it| it.bond.name == name)
                && assignment.fixed.is_none()
            {
                // The generator would invent an address, and takes one only after an MTU.
                let mtu = assignment.mtu.or(bond.mtu).unwrap_or(1500);
                argument = format!(
                    "ip={name}:{}:{mtu}:{}",
                    method(assignment.automatic),
                    port.mac
                );
            }
            arguments.push(argument);
            // The generator fails on one with no gateway.
            let routes = assignment.routes.iter().filter(|it| it.1.is_some());
            arguments.extend(routes.map(|it| route_argument(it, &name)));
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
        // Two ports may both answer to the name of their slot.
        names.extend((!names.contains(&name)).then_some(name));
    }
    let (mode, mtu) = (&bond.options[0].1, bond.mtu.map(|mtu| format!(":{mtu}")));
    let (names, mtu) = (names.join(","), mtu.unwrap_or_default());
    format!("bond={}:{names}:mode={mode}{mtu}", bond.name)
}

/// Flatcar's initramfs dies on auto6 and either6, and follows the router for dhcp6 too.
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
    let own = fixed.address;
    // `ip=` cannot say that a gateway outside the subnet is on the link. As the peer, it gets a
    // route of its own.
    let needs_route = |gateway: &IpAddr| {
        !own.contains(gateway)
            && !matches!(gateway, IpAddr::V6(gateway) if gateway.is_unicast_link_local())
    };
    let [peer, gateway] = [fixed.gateway().filter(needs_route), fixed.gateway()]
        .map(|address| address.map(field).unwrap_or_default());
    let mask = if own.addr().is_ipv4() {
        own.netmask().to_string()
    } else {
        own.prefix_len().to_string()
    };
    // Two name servers take the place of the MTU, which matters less.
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
        field(own.addr())
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::net::plan::NetworkPlan;
    use crate::net::ports::Port;
    use glowplug_base::sys::cmdline::split;

    /// Flatcar's initramfs stops at an ip= with no address.
    #[test]
    fn an_unused_port_is_left_out() {
        let line = "ip=192.0.2.5::198.51.100.1:32:w1:eth1:none ip=eth2:off";
        let mut network = NetworkConfig {
            plan: NetworkPlan::parse(&split(line), None).unwrap(),
            ..NetworkConfig::default()
        };
        network.ports.assignments = vec![(Port::made_up(1), network.plan.assignments[0].clone())];
        network.ports.unused = vec![Port::made_up(2)];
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
        let own = Port::made_up(1).unmade("b", 0);
        network.ports.assignments = vec![(own.clone(), network.plan.assignments[0].clone())];
        network.ports.bonds = vec![Bonded {
            bond: network.plan.bonds[0].clone(),
            own,
            members: vec![Port::made_up(1), Port::made_up(2)],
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
        for (given, expected) in [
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
            let plan = NetworkPlan::parse(&split(given), None).unwrap();
            assert_eq!(
                ip(&plan.assignments[0], "eno1", &plan.name_servers),
                expected
            );
        }
    }
}
