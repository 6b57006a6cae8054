//! Turns what the kernel arguments set up into networkd units for the installed system. Ports are
//! matched by MAC address, since their names differ there.

use std::collections::BTreeMap;
use std::net::IpAddr;

use super::named_ports::NamedPorts;
use super::plan::{Assignment, NetworkPlan};
use super::ports::Port;

/// The first unit that matches a port wins. systemd keeps the numbers below 70 for the
/// administrator, and from 70 its generator makes poorer units of the first boot's `ip=`. A
/// system's defaults come last.
const PREFIX: &str = "/etc/systemd/network/69-glowplug";
/// As in a system's default unit, whose place these take.
const LEASE_OPTIONS: &str = "\n[DHCPv4]\nUseDomains=yes\n";

/// One port's unit, by section.
#[derive(Default)]
struct Unit {
    matching: String,
    link: String,
    network: String,
    /// Whole sections.
    more: String,
}

/// Paths and their contents.
pub fn files(plan: &NetworkPlan, named: &NamedPorts) -> Vec<(String, String)> {
    let mut files = Vec::new();
    let mut units: BTreeMap<String, Unit> = BTreeMap::new();
    let name_servers = dns_lines(&plan.name_servers);
    for (port, assignment) in &named.assignments {
        unit_for(&mut units, port, named).assign(assignment, &name_servers);
    }
    for (vlan, port, parent) in &named.vlans {
        let (name, id) = (&vlan.name, vlan.id);
        files.push((
            format!("{PREFIX}-{name}.netdev"),
            format!("[NetDev]\nName={name}\nKind=vlan\n\n[VLAN]\nId={id}\n"),
        ));
        let unit = unit_for(&mut units, port, named);
        if unit.network.is_empty() {
            unit.network = format!("DHCP=ipv4\n{name_servers}");
            unit.more += LEASE_OPTIONS;
        }
        let is_unused = named.unused.iter().any(|port| port.index == parent.index);
        unit_for(&mut units, parent, named).add_vlan(name, plan.dhcp_everywhere && !is_unused);
    }
    if units.is_empty() && !name_servers.is_empty() {
        files.push((
            "/etc/systemd/resolved.conf.d/10-glowplug.conf".to_owned(),
            format!("[Resolve]\n{name_servers}"),
        ));
    }
    for port in &named.unused {
        let unit = unit_for(&mut units, port, named);
        if unit.network.is_empty() {
            unit.link += "RequiredForOnline=no\n";
            unit.network += "LinkLocalAddressing=no\n";
        }
    }
    for (name, unit) in units {
        files.push((format!("{PREFIX}-{name}.network"), unit.text()));
    }
    files
}

fn dns_lines(servers: &[IpAddr]) -> String {
    servers
        .iter()
        .map(|server| format!("DNS={server}\n"))
        .collect()
}

impl Unit {
    fn assign(&mut self, assignment: &Assignment, name_servers: &str) {
        self.link
            .extend(assignment.mtu.map(|mtu| format!("MTUBytes={mtu}\n")));
        self.network += name_servers;
        let Some(fixed) = &assignment.fixed else {
            self.network += "DHCP=ipv4\n";
            self.more += &format!("{LEASE_OPTIONS}UseMTU={}\n", assignment.mtu.is_none());
            return;
        };
        self.network += &format!("Address={}\n", fixed.address);
        self.network += &dns_lines(&fixed.name_servers);
        if let Some(router) = fixed.gateway() {
            self.more += &format!("\n[Route]\nGateway={router}\nGatewayOnLink=yes\n");
        }
    }

    fn add_vlan(&mut self, name: &str, uses_dhcp: bool) {
        if self.network.is_empty() {
            // A port that only carries VLANs must not hold back network-online.target.
            self.link += "RequiredForOnline=carrier\n";
            self.network += if uses_dhcp {
                "DHCP=ipv4\n"
            } else {
                "LinkLocalAddressing=no\n"
            };
        }
        self.network += &format!("VLAN={name}\n");
    }

    fn text(&self) -> String {
        let Self {
            matching,
            link,
            network,
            more,
        } = self;
        format!("[Match]\n{matching}\n[Link]\n{link}\n[Network]\n{network}{more}")
    }
}

fn unit_for<'a>(
    units: &'a mut BTreeMap<String, Unit>,
    port: &Port,
    named: &NamedPorts,
) -> &'a mut Unit {
    let (name, matching) = match named
        .vlans
        .iter()
        .any(|(_, vlan, _)| vlan.index == port.index)
    {
        true => (port.name.clone(), format!("Name={}\n", port.name)),
        // A VLAN shares its parent's address, but is of another type.
        false => (
            hex::encode(port.mac.0),
            format!("MACAddress={}\nType=ether\n", port.mac),
        ),
    };
    units.entry(name).or_insert_with(|| Unit {
        matching,
        ..Unit::default()
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::cmdline::split;

    #[test]
    fn units_come_before_generated_ones_and_reach_a_gateway_outside_the_subnet() {
        let plan = NetworkPlan::parse(
            &split("ip=192.0.2.5::198.51.100.1:32:w1:eth1:none ip=eth2:off"),
            None,
        )
        .unwrap();
        let named = NamedPorts {
            assignments: vec![(Port::made_up(1), plan.assignments[0].clone())],
            vlans: Vec::new(),
            unused: vec![Port::made_up(2)],
        };
        let files = files(&plan, &named);
        let [(path, fixed), (_, unused)] = &files[..] else {
            panic!()
        };
        let name = path.rsplit('/').next().unwrap();
        assert!(
            "50-users.network" < name && name < "70-eth1.network",
            "{name}"
        );
        assert!(fixed.ends_with(
            "Address=192.0.2.5/32\n\n[Route]\nGateway=198.51.100.1\nGatewayOnLink=yes\n"
        ));
        assert!(
            unused.contains("MACAddress=02:00:00:00:00:02") && !unused.contains("DHCP"),
            "{unused}"
        );
    }
}
