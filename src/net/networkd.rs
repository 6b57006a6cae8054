//! Turns what the kernel arguments set up into networkd units for the installed system. Ports are
//! matched by MAC address, since their names differ there.

use std::collections::BTreeMap;
use std::net::IpAddr;

use super::addressing::Route;
use super::assignment::{Assignment, Automatic, Ipv6};
use super::dhcp6_message::association_id;
use super::named_ports::{Bonded, NamedPorts};
use super::plan::NetworkPlan;
use super::ports::Port;
use crate::kube::names::Mac;

/// The first unit that matches a port wins. systemd keeps the numbers below 70 for the
/// administrator, and from 70 its generator makes poorer units of the first boot's `ip=`. A
/// system's defaults come last.
const PREFIX: &str = "/etc/systemd/network/69-glowplug";

/// One port's unit.
struct Unit {
    matching: String,
    mac: Mac,
    is_bond: bool,
    mtu: Option<u32>,
    automatic: Option<Automatic>,
    /// The lines that give it fixed addresses, and those that put a bond or VLANs on it.
    addresses: String,
    uppers: String,
    routes: Vec<Route>,
}

struct Units<'a> {
    named: &'a NamedPorts,
    all: BTreeMap<String, Unit>,
}

/// Paths and their contents.
pub fn files(plan: &NetworkPlan, named: &NamedPorts) -> Vec<(String, String)> {
    let mut files = Vec::new();
    let mut units = Units {
        named,
        all: BTreeMap::new(),
    };
    let mut add_device = |name: &str, rest: String| {
        let text = format!("[NetDev]\nName={name}\n{rest}");
        files.push((format!("{PREFIX}-{name}.netdev"), text));
    };
    for (port, assignment) in &named.assignments {
        units.of(port).assign(assignment);
    }
    for bonded @ Bonded { bond, own, .. } in &named.bonds {
        // Otherwise networkd invents an address, and the machine loses its lease.
        let (mac, options) = (own.mac, bond.networkd_options());
        let rest = format!("Kind=bond\nMACAddress={mac}\n\n[Bond]\n{options}");
        add_device(&bond.name, rest);
        units.add_bond(bonded);
        units.fall_back(own, plan.everywhere);
    }
    for (vlan, port, parent) in &named.vlans {
        add_device(&vlan.name, format!("Kind=vlan\n\n[VLAN]\nId={}\n", vlan.id));
        units.fall_back(port, Some(plan.everywhere.unwrap_or_default()));
        // networkd would cut the VLAN's MTU down to its port's.
        let jumbo = units.of(port).mtu.filter(|&mtu| mtu > 1500);
        let below = units.of(parent);
        below.mtu = below.mtu.max(jumbo);
        below.uppers += &format!("VLAN={}\n", vlan.name);
        units.fall_back(parent, plan.everywhere);
    }
    let name_servers = dns_lines(&plan.name_servers);
    if units.all.is_empty() && !name_servers.is_empty() {
        files.push((
            "/etc/systemd/resolved.conf.d/10-glowplug.conf".to_owned(),
            format!("[Resolve]\n{name_servers}"),
        ));
    }
    for port in &named.unused {
        units.of(port);
    }
    for (name, unit) in units.all {
        files.push((format!("{PREFIX}-{name}.network"), unit.text(&name_servers)));
    }
    files
}

fn dns_lines(servers: &[IpAddr]) -> String {
    servers
        .iter()
        .map(|server| format!("DNS={server}\n"))
        .collect()
}

impl Units<'_> {
    fn of(&mut self, port: &Port) -> &mut Unit {
        let (digits, mac) = (hex::encode(port.mac.0), port.mac);
        // A bond or VLAN shares a port's address, but is of another type.
        let (name, matching) = if self.named.made().any(|own| own.index == port.index) {
            (port.name.clone(), format!("Name={}\n", port.name))
        } else if self.named.bond_of(port).is_some() {
            (digits, format!("PermanentMACAddress={mac}\nType=ether\n"))
        } else {
            (digits, format!("MACAddress={mac}\nType=ether\n"))
        };
        self.all.entry(name).or_insert_with(|| Unit {
            matching,
            mac,
            is_bond: false,
            mtu: None,
            automatic: None,
            addresses: String::new(),
            uppers: String::new(),
            routes: Vec::new(),
        })
    }

    fn add_bond(&mut self, bonded: &Bonded) {
        let own = self.of(&bonded.own);
        (own.is_bond, own.mtu) = (true, own.mtu.or(bonded.bond.mtu));
        for member in &bonded.members {
            let uppers = &mut self.of(member).uppers;
            *uppers += &format!("Bond={}\n", bonded.bond.name);
            if (bonded.primary.as_ref()).is_some_and(|it| it.index == member.index) {
                *uppers += "PrimarySlave=yes\n";
            }
        }
    }

    /// For a port that no `ip=` names.
    fn fall_back(&mut self, port: &Port, automatic: Option<Automatic>) {
        let is_unused = self.named.unused.iter().any(|it| it.index == port.index);
        let unit = self.of(port);
        if !unit.has_address() && !is_unused {
            unit.automatic = automatic;
        }
    }
}

impl Unit {
    fn assign(&mut self, assignment: &Assignment) {
        self.mtu = self.mtu.max(assignment.mtu);
        if let Some(fixed) = &assignment.fixed {
            self.addresses += &format!("Address={}\n", fixed.address);
            self.addresses += &dns_lines(&fixed.name_servers);
            self.routes.extend(&fixed.routes);
        } else {
            let new = assignment.automatic;
            self.automatic = Some(self.automatic.unwrap_or(new).and(new));
        }
        self.routes.extend(&assignment.routes);
    }

    fn has_address(&self) -> bool {
        self.automatic.is_some() || !self.addresses.is_empty()
    }

    fn text(&self, name_servers: &str) -> String {
        let mut text = format!("[Match]\n{}\n[Link]\n", self.matching);
        // A bond from the first boot's initramfs is there already, with an invented address.
        text.extend(self.is_bond.then(|| format!("MACAddress={}\n", self.mac)));
        text.extend(self.mtu.map(|mtu| format!("MTUBytes={mtu}\n")));
        if !self.has_address() {
            // It must not hold back network-online.target.
            let is_needed = self.uppers.starts_with("VLAN=");
            let state = if is_needed { "carrier" } else { "no" };
            let rest = format!("[Network]\nLinkLocalAddressing=no\n{}", self.uppers);
            return format!("{text}RequiredForOnline={state}\n\n{rest}");
        }
        text += &format!("\n[Network]\n{name_servers}{}", self.addresses);
        text += &self.uppers;
        text.extend(self.automatic.map(|own| self.lease_lines(own)));
        for (destination, gateway) in &self.routes {
            text += "\n[Route]\n";
            if destination.prefix_len() > 0 || gateway.is_none() {
                text += &format!("Destination={destination}\n");
            }
            text.extend(gateway.map(|it| format!("Gateway={it}\nGatewayOnLink=yes\n")));
        }
        text
    }

    /// `UseDomains` is as in a system's default unit, whose place these take.
    fn lease_lines(&self, Automatic { ipv4, ipv6 }: Automatic) -> String {
        let mut text = match (ipv4, ipv6) {
            (_, None) => "DHCP=ipv4\n",
            // Forwarding, which a node has on, would switch advertisements off.
            (true, _) => "DHCP=yes\nIPv6AcceptRA=yes\n",
            (false, _) => "DHCP=ipv6\nIPv6AcceptRA=yes\n",
        }
        .to_owned();
        if ipv4 {
            let takes_mtu = self.mtu.is_none();
            text += &format!("\n[DHCPv4]\nUseDomains=yes\nUseMTU={takes_mtu}\n");
        }
        if ipv6.is_some() {
            text += &format!(
                "\n[IPv6AcceptRA]\nUseDomains=yes\n\n\
                 [DHCPv6]\nUseDomains=yes\nDUIDType=link-layer\nIAID={}\n",
                association_id(self.mac)
            );
        }
        if ipv6 == Some(Ipv6::Leased) {
            text += "WithoutRA=solicit\n";
        }
        text
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::cmdline::split;

    #[test]
    fn a_port_gets_the_mtu_of_its_vlan() {
        let line = "vlan=vlan7:eth1 ip=vlan7:dhcp6:9000 rd.route=[fd00:9::/48]::vlan7";
        let plan = NetworkPlan::parse(&split(line), None).unwrap();
        let (port, mut assignment) = (Port::made_up(1), plan.assignments[0].clone());
        let own = port.unmade("vlan7", 0);
        assignment.routes.push(plan.routes[0].route);
        let named = NamedPorts {
            assignments: vec![(own.clone(), assignment)],
            vlans: vec![(plan.vlans[0].clone(), own, port)],
            ..NamedPorts::default()
        };
        let [_, (_, port), (_, vlan)] = &files(&plan, &named)[..] else {
            panic!()
        };
        assert!(port.contains("MTUBytes=9000\nRequiredForOnline=carrier"));
        assert!(vlan.ends_with("WithoutRA=solicit\n\n[Route]\nDestination=fd00:9::/48\n"));
    }

    #[test]
    fn units_come_before_generated_ones_and_reach_a_gateway_outside_the_subnet() {
        let plan = NetworkPlan::parse(
            &split("ip=192.0.2.5::198.51.100.1:32:w1:eth1:none ip=eth2:off"),
            None,
        )
        .unwrap();
        let named = NamedPorts {
            assignments: vec![(Port::made_up(1), plan.assignments[0].clone())],
            unused: vec![Port::made_up(2)],
            ..NamedPorts::default()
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
