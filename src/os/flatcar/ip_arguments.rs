//! The network as kernel arguments for the installed system's first boot, when Ignition fetches
//! before any unit exists. Flatcar's initramfs reads fewer forms than glowplug does: it needs the
//! method, takes name servers only inside `ip=`, and knows a port only by the name that udev picks.

use std::net::IpAddr;

use crate::net::NetworkConfig;
use crate::net::plan::Assignment;

/// A port's argument is given once for each name that it may have, of which one will match.
pub fn of(NetworkConfig { plan, ports }: &NetworkConfig) -> Vec<String> {
    if plan.is_plain_dhcp() {
        return Vec::new();
    }
    // A later ip= beats an earlier one.
    let mut arguments = Vec::from_iter(plan.dhcp_everywhere.then(|| "ip=dhcp".to_owned()));
    for (vlan, _, parent) in &ports.vlans {
        arguments.extend(
            parent
                .possible_names()
                .iter()
                .map(|parent| format!("vlan={}:{parent}", vlan.name)),
        );
    }
    for (port, assignment) in &ports.assignments {
        arguments.extend(
            port.possible_names()
                .iter()
                .map(|name| ip(assignment, name, &plan.name_servers)),
        );
    }
    arguments.extend(
        plan.name_servers
            .iter()
            .map(|server| format!("nameserver={server}")),
    );
    arguments
}

fn ip(assignment: &Assignment, port: &str, name_servers: &[IpAddr]) -> String {
    let mtu = assignment
        .mtu
        .map(|mtu| format!(":{mtu}"))
        .unwrap_or_default();
    let Some(fixed) = &assignment.fixed else {
        return format!("ip={port}:dhcp{mtu}");
    };
    let field = |address: IpAddr| {
        if address.is_ipv4() {
            address.to_string()
        } else {
            format!("[{address}]")
        }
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
    use crate::sys::cmdline::split;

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
            of(&network),
            ["ip=192.0.2.5:198.51.100.1:198.51.100.1:255.255.255.255:w1:eth1:none"]
        );
    }

    #[test]
    fn every_form_becomes_the_one_that_flatcar_reads() {
        for (given, expected) in [
            ("ip=eth0:on:9000", "ip=eno1:dhcp:9000"),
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
