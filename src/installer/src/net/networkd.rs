//! Converts the network from the kernel arguments into networkd units for the installed system.
//! Ports are matched by MAC address, because their names are different there.

use std::net::IpAddr;

use glowplug_agent::system::network::{NETWORKD_PREFIX, RESOLVED_PATH};

use super::assignment::{Automatic, Ipv6};
use super::dhcp6_message::association_id;
use super::named_ports::{Bonded, NamedPorts};
use super::plan::NetworkPlan;
use super::profiles::{self, Profile, ProfileKind};

/// Returns the path and contents of each file.
pub fn files(plan: &NetworkPlan, named: &NamedPorts) -> Vec<(String, String)> {
    let mut files = Vec::new();
    let mut add_device = |name: &str, rest: String| {
        let text = format!("[NetDev]\nName={name}\n{rest}");
        files.push((format!("{NETWORKD_PREFIX}-{name}.netdev"), text));
    };
    for Bonded {
        bond, interface, ..
    } in &named.bonds
    {
        // Without a fixed MAC address, networkd generates one, and the machine loses its lease.
        let (mac, options) = (interface.mac, bond.networkd_options());
        let rest = format!("Kind=bond\nMACAddress={mac}\n\n[Bond]\n{options}");
        add_device(&bond.name, rest);
    }
    for (vlan, ..) in &named.vlans {
        add_device(&vlan.name, format!("Kind=vlan\n\n[VLAN]\nId={}\n", vlan.id));
    }
    let name_servers = dns_lines(&plan.name_servers);
    if named.assignments.is_empty()
        && named.bonds_and_vlans().next().is_none()
        && !name_servers.is_empty()
    {
        files.push((
            RESOLVED_PATH.to_owned(),
            format!("[Resolve]\n{name_servers}"),
        ));
    }
    for (name, profile) in profiles::of(plan, named) {
        let text = profile.unit(&name, &name_servers);
        files.push((format!("{NETWORKD_PREFIX}-{name}.network"), text));
    }
    files
}

fn dns_lines(servers: &[IpAddr]) -> String {
    servers
        .iter()
        .map(|server| format!("DNS={server}\n"))
        .collect()
}

impl Profile<'_> {
    fn unit(&self, name: &str, name_servers: &str) -> String {
        // A bond or VLAN has the same MAC address as its port, so ports are also matched by type.
        let (matching, mut upper_devices) = match self.kind {
            ProfileKind::Bond(_) | ProfileKind::Vlan(..) => {
                (format!("Name={name}\n"), String::new())
            }
            ProfileKind::Port => (
                format!("MACAddress={}\nType=ether\n", self.mac),
                String::new(),
            ),
            ProfileKind::Member { bond, is_primary } => (
                format!("PermanentMACAddress={}\nType=ether\n", self.mac),
                format!(
                    "Bond={bond}\n{}",
                    if is_primary { "PrimarySlave=yes\n" } else { "" }
                ),
            ),
        };
        upper_devices.extend(self.vlans.iter().map(|name| format!("VLAN={name}\n")));
        let mut text = format!("[Match]\n{matching}\n[Link]\n");
        // The first boot's initramfs may already have created the bond, with a generated MAC
        // address.
        if let ProfileKind::Bond(_) = self.kind {
            text += &format!("MACAddress={}\n", self.mac);
        }
        text.extend(self.mtu.map(|mtu| format!("MTUBytes={mtu}\n")));
        if !self.has_address() {
            // An interface without an address must not delay network-online.target.
            let is_needed = upper_devices.starts_with("VLAN=");
            let state = if is_needed { "carrier" } else { "no" };
            let rest = format!("[Network]\nLinkLocalAddressing=no\n{upper_devices}");
            return format!("{text}RequiredForOnline={state}\n\n{rest}");
        }
        text += &format!("\n[Network]\n{name_servers}");
        for (address, address_servers) in &self.addresses {
            text += &format!("Address={address}\n{}", dns_lines(address_servers));
        }
        text += &upper_devices;
        text.extend(self.automatic.map(|automatic| self.lease_lines(automatic)));
        for (destination, gateway) in &self.routes {
            text += "\n[Route]\n";
            if destination.prefix_len() > 0 || gateway.is_none() {
                text += &format!("Destination={destination}\n");
            }
            text.extend(gateway.map(|gateway| format!("Gateway={gateway}\nGatewayOnLink=yes\n")));
        }
        text
    }

    /// Returns the DHCP and router advertisement settings. `UseDomains` matches the system's
    /// default unit, which these units replace. The client's identifiers are the installer's.
    fn lease_lines(&self, Automatic { ipv4, ipv6 }: Automatic) -> String {
        let mut text = match (ipv4, ipv6) {
            (_, None) => "DHCP=ipv4\n",
            // A node has IP forwarding on, which would otherwise turn router advertisements off.
            (true, _) => "DHCP=yes\nIPv6AcceptRA=yes\n",
            (false, _) => "DHCP=ipv6\nIPv6AcceptRA=yes\n",
        }
        .to_owned();
        if ipv4 {
            let takes_mtu = self.mtu.is_none();
            text +=
                &format!("\n[DHCPv4]\nClientIdentifier=mac\nUseDomains=yes\nUseMTU={takes_mtu}\n");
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
    use crate::net::ports::Port;
    use glowplug_base::sys::cmdline::split;

    #[test]
    fn a_port_gets_the_mtu_of_its_vlan() {
        let line = "vlan=vlan7:eth1 ip=vlan7:dhcp,dhcp6:9000 rd.route=[fd00:9::/48]::vlan7";
        let plan = NetworkPlan::parse(&split(line), None).unwrap();
        let (port, mut assignment) = (Port::fake(1), plan.assignments[0].clone());
        let interface = port.placeholder("vlan7", 0);
        assignment.routes.push(plan.routes[0].route);
        let named = NamedPorts {
            assignments: vec![(interface.clone(), assignment)],
            vlans: vec![(plan.vlans[0].clone(), interface, port)],
            ..NamedPorts::default()
        };
        let [_, (_, port), (_, vlan)] = &files(&plan, &named)[..] else {
            panic!()
        };
        assert!(port.contains("MTUBytes=9000\nRequiredForOnline=carrier"));
        assert!(
            vlan.contains("\n[DHCPv4]\nClientIdentifier=mac\n"),
            "{vlan}"
        );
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
            assignments: vec![(Port::fake(1), plan.assignments[0].clone())],
            unused: vec![Port::fake(2)],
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
