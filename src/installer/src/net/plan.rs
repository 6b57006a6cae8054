//! Parses dracut's network arguments: `ip=`, `bond=`, `vlan=`, `rd.route=`, `nameserver=`,
//! `ifname=` and `BOOTIF=`.

use std::collections::{BTreeMap, HashSet};
use std::net::IpAddr;

use anyhow::{Context, Result, bail, ensure};

use glowplug_base::sys::cmdline::Parameter;
use glowplug_base::text;
use glowplug_cluster::kube::names;

use super::addressing::Route;
use super::assignment::{Assignment, Automatic};
use super::bond::Bond;
use super::ip_fields::{GATEWAY, HOST_NAME, IpFields, MASK};
use super::syntax::{self, address, port_name, with_mask};
pub use glowplug_base::mac::Mac;

/// The kernel arguments that configure the network.
pub const KEYS: [&str; 6] = ["ip", "bond", "vlan", "rd.route", "nameserver", "ifname"];

#[derive(Clone, Debug, Default)]
pub struct NetworkPlan {
    pub boot_mac: Option<Mac>,
    pub assignments: Vec<Assignment>,
    /// The method for all ports, from an argument that names no port, such as `ip=dhcp`.
    pub everywhere: Option<Automatic>,
    /// The ports that must not get an address.
    pub unused: Vec<String>,
    pub host_name: Option<String>,
    pub name_servers: Vec<IpAddr>,
    pub bonds: Vec<Bond>,
    pub vlans: Vec<Vlan>,
    pub routes: Vec<StaticRoute>,
    pub renames: BTreeMap<String, Mac>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StaticRoute {
    pub route: Route,
    pub port: Option<String>,
}

/// What a system must set up before it can reach the network.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Uplink {
    Port,
    /// A bond in which any single port also works by itself.
    Bond,
    Lacp,
    Vlan,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Vlan {
    pub name: String,
    pub parent: String,
    pub id: u16,
}

impl NetworkPlan {
    pub fn parse(words: &[Parameter], mac_in_url: Option<Mac>) -> Result<Self> {
        let mut plan = Self {
            boot_mac: mac_in_url,
            ..Self::default()
        };
        for (key, value) in words {
            let value = value.as_deref().unwrap_or_default();
            plan.add_argument(key, value)
                .with_context(|| format!("the kernel argument {key}={}", text::excerpt(value)))?;
        }
        plan.check().map(|()| plan)
    }

    fn add_argument(&mut self, key: &str, value: &str) -> Result<()> {
        match key {
            "ip" => self.add_ip_argument(value)?,
            "nameserver" => self.name_servers.push(address(value)?),
            "vlan" => self.vlans.push(vlan(value)?),
            "ifname" => {
                let (name, mac) = value.split_once(':').context("expected NAME:MAC")?;
                self.renames.insert(port_name(name)?, mac.parse()?);
            }
            "BOOTIF" => {
                // PXELINUX puts the hardware type before the MAC address.
                self.boot_mac = Some(
                    value
                        .parse()
                        .or_else(|error| value.get(3..).ok_or(error)?.parse())?,
                );
            }
            "bond" => self.bonds.push(Bond::parse(value)?),
            "rd.route" => self.routes.push(route(value)?),
            "team" | "bridge" => {
                bail!(
                    "{key}= is not supported; install over a port, bond or VLAN, and set it up in the installed system's config"
                )
            }
            _ => {}
        }

        Ok(())
    }

    fn add_ip_argument(&mut self, value: &str) -> Result<()> {
        let fields = IpFields::split(value);
        let mut assignment = Assignment {
            port: fields.port().map(port_name).transpose()?,
            host_name: fields.long(HOST_NAME).map(names::dns_name).transpose()?,
            ..Assignment::default()
        };
        self.host_name = self.host_name.take().or(assignment.host_name.clone());
        let servers = fields.servers(&mut assignment.mtu)?;
        let method = fields.method();
        let automatic = method.map_or(Some(Automatic::default()), Automatic::parse);
        let is_off = matches!(method, Some("none" | "off" | "static"));
        match (fields.is_long && !fields.address.is_empty(), automatic) {
            (false, Some(automatic)) => {
                self.name_servers.extend(servers.name_servers);
                assignment.automatic = automatic;
                match (&assignment.port, self.everywhere) {
                    (Some(_), _) => self.assignments.push(assignment),
                    (None, earlier) => {
                        self.everywhere = Some(earlier.unwrap_or(automatic).and(automatic))
                    }
                }
            }
            (false, _)
                if is_off && (assignment.port.is_some() || assignment.host_name.is_some()) =>
            {
                ensure!(
                    fields.long(GATEWAY).or(fields.long(MASK)).is_none(),
                    "the address is missing"
                );
                self.unused.extend(assignment.port);
            }
            (true, _) if is_off || method.is_none() => {
                assignment.fixed = Some(fields.fixed(servers)?);
                self.assignments.push(assignment);
            }
            _ => bail!(
                "expected dhcp, auto6 or dhcp6, PORT:METHOD, PORT:off, or ADDRESS::GATEWAY:NETMASK:HOSTNAME:PORT:none"
            ),
        }
        Ok(())
    }

    /// Rejects plans that would be invalid on any machine, whatever ports it has.
    fn check(&self) -> Result<()> {
        let (mut names, mut members) = (HashSet::new(), BTreeMap::new());
        let bonds = self.bonds.iter().map(|bond| &bond.name);
        for name in bonds.chain(self.vlans.iter().map(|vlan| &vlan.name)) {
            ensure!(
                names.insert(name),
                "bond= or vlan= creates {name} twice; remove one of them"
            );
        }
        for (bond, port) in
            (self.bonds.iter()).flat_map(|bond| bond.ports.iter().map(move |port| (bond, port)))
        {
            ensure!(
                !names.contains(port) && members.insert(port, &bond.name).is_none(),
                "bond= has {port} twice, or that port is itself a bond or VLAN; give each port to one bond"
            );
        }
        for assignment in &self.assignments {
            ensure!(
                assignment.mtu.is_none_or(|mtu| mtu >= 1280) || assignment.has_ipv4(),
                "ip= has an MTU under 1280, the minimum for IPv6; raise it"
            );
        }
        let assigned = self
            .assignments
            .iter()
            .filter_map(|assignment| assignment.port.as_ref());
        let routed = self.routes.iter().filter_map(|route| route.port.as_ref());
        for port in assigned
            .chain(routed)
            .chain(self.vlans.iter().map(|vlan| &vlan.parent))
        {
            if let Some(bond) = members.get(port) {
                bail!(
                    "{port} is a port of {bond}; give ip=, vlan= and rd.route= that bond instead"
                );
            }
        }
        Ok(())
    }

    /// Whether the plan asks for nothing beyond what any system does by default.
    pub fn is_plain_dhcp(&self) -> bool {
        !self.names_ports()
            && self.name_servers.is_empty()
            && self.unused.is_empty()
            && self
                .everywhere
                .is_none_or(|automatic| automatic.ipv6.is_none())
    }

    pub fn names_ports(&self) -> bool {
        !(self.assignments.is_empty()
            && self.bonds.is_empty()
            && self.vlans.is_empty()
            && self.routes.is_empty())
    }

    /// Returns how the ports that no argument names get an address, or `None` if they get none.
    pub fn on_other_ports(&self) -> Option<Automatic> {
        let configures_no_port =
            self.assignments.is_empty() && self.bonds.is_empty() && self.vlans.is_empty();
        self.everywhere
            .or(configures_no_port.then_some(Automatic::EITHER))
    }

    /// Whether the plan needs more than an initramfs can be relied on to set up, which is one
    /// address for each plain port.
    pub fn needs_units(&self) -> bool {
        let mut ports = HashSet::new();
        self.uplink() != Uplink::Port
            || !self.routes.is_empty()
            || !self
                .assignments
                .iter()
                .all(|assignment| ports.insert(&assignment.port))
    }

    /// Returns the simplest kind of uplink among the interfaces that get an address.
    pub fn uplink(&self) -> Uplink {
        let of_bond = |bond: &Bond| match bond.is_lacp() {
            true => Uplink::Lacp,
            false => Uplink::Bond,
        };
        let has_no_vlan = |bond: &&Bond| self.vlans.iter().all(|vlan| vlan.parent != bond.name);
        let mut top_level: Vec<_> = self.bonds.iter().filter(has_no_vlan).map(of_bond).collect();
        top_level.extend(self.vlans.iter().map(|_| Uplink::Vlan));
        let of_assignment = |assignment: &Assignment| match (&assignment.port, &top_level[..]) {
            (Some(port), _) if self.vlans.iter().any(|vlan| vlan.name == *port) => Uplink::Vlan,
            (Some(port), _) => {
                let bond = self.bonds.iter().find(|bond| bond.name == *port);
                bond.map_or(Uplink::Port, of_bond)
            }
            (None, [only]) => *only,
            (None, _) => Uplink::Port,
        };
        let all = match (self.everywhere, self.assignments.is_empty()) {
            (Some(_), _) => self.bonds.iter().map(of_bond).collect(),
            (None, true) => top_level.clone(),
            (None, false) => self.assignments.iter().map(of_assignment).collect(),
        };
        let simplest = all.into_iter().min_by_key(|uplink| *uplink as u8);
        simplest.unwrap_or(Uplink::Port)
    }

    pub fn fixed_addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.assignments
            .iter()
            .filter_map(|assignment| Some(assignment.fixed.as_ref()?.address.addr()))
    }
}

/// Parses `NETWORK/MASK:GATEWAY[:PORT]`. If there is no gateway, the network is on the port's link.
fn route(value: &str) -> Result<StaticRoute> {
    const FORM: &str = "expected NETWORK/MASK:GATEWAY[:PORT], with IPv6 in brackets";
    let fields = syntax::fields(value);
    let field = |index: usize| fields.get(index).copied().filter(|field| !field.is_empty());
    ensure!(fields.len() <= 3 && field(1).or(field(2)).is_some(), FORM);
    let (network, mask) = fields[0].split_once('/').context(FORM)?;
    let destination = with_mask(address(network)?, Some(mask.trim_end_matches(']')))?.trunc();
    let gateway = field(1).map(address).transpose()?;
    ensure!(
        gateway.is_none_or(|gateway| gateway.is_ipv4() == destination.addr().is_ipv4()),
        "the network and the gateway are of different families"
    );
    Ok(StaticRoute {
        route: (destination, gateway),
        port: field(2).map(port_name).transpose()?,
    })
}

/// Parses `NAME:PORT`. The VLAN ID is the digits at the end of the name, as in vlan5, vlan0005 or
/// eth0.5.
fn vlan(value: &str) -> Result<Vlan> {
    let (name, parent) = value
        .split_once(':')
        .context("expected NAME:PORT, such as vlan5:eno1")?;
    let id = name
        .rsplit_once('.')
        .map(|(_, id)| id)
        .or(name.strip_prefix("vlan"))
        .and_then(|id| id.parse().ok());
    let id = id
        .filter(|id| (1..4095).contains(id))
        .context("the name must end in an id from 1 to 4094, as in vlan5 or eno1.5")?;
    Ok(Vlan {
        name: port_name(name)?,
        parent: port_name(parent)?,
        id,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use glowplug_base::sys::cmdline::split;

    #[test]
    fn reads_dracuts_forms() {
        let line = "ip=192.0.2.5::192.0.2.1:255.255.255.0:Node1:eno1.7:none:192.0.2.53 ip=eno2:dhcp:9000 vlan=eno1.7:eno1 \
                    ip=[2001:db8::5]::[2001:db8::1]:48::eno3:off nameserver=[2001:db8::53] BOOTIF=01-52-54-00-AA-bb-cc ip=::::::dhcp";
        let plan = NetworkPlan::parse(&split(line), None).unwrap();
        let described = |index: usize| plan.assignments[index].fixed.as_ref().unwrap().to_string();
        assert_eq!(
            described(0),
            "address 192.0.2.5/24, gateway 192.0.2.1, DNS 192.0.2.53"
        );
        assert_eq!(plan.assignments[0].host_name.as_deref(), Some("node1"));
        assert_eq!(
            plan.assignments[1],
            Assignment {
                port: Some("eno2".into()),
                mtu: Some(9000),
                ..Assignment::default()
            }
        );
        assert_eq!(described(2), "address 2001:db8::5/48, gateway 2001:db8::1");
        assert_eq!(
            plan.vlans,
            [Vlan {
                name: "eno1.7".into(),
                parent: "eno1".into(),
                id: 7
            }]
        );
        assert_eq!(plan.boot_mac.unwrap().to_string(), "52:54:00:aa:bb:cc");
        assert_eq!(plan.everywhere, Some(Automatic::default()));
    }

    fn plan(line: &str) -> NetworkPlan {
        NetworkPlan::parse(&split(line), None).unwrap()
    }

    #[test]
    fn reads_unused_ports_host_names_and_lists_of_methods() {
        let parsed = plan("ip=eno1:dhcp,dhcp6 ip=::::w1.example.com:eno2:none ip=eno3:off");
        assert_eq!(
            parsed.assignments,
            [Assignment {
                port: Some("eno1".into()),
                automatic: Automatic::parse("dhcp6").unwrap().and(Automatic::default()),
                ..Assignment::default()
            }]
        );
        assert_eq!(
            (parsed.unused.join(" "), parsed.host_name.unwrap()),
            ("eno2 eno3".into(), "w1.example.com".into())
        );

        let parsed = plan("ip=::::w1::dhcp:192.0.2.53");
        assert!(
            parsed.everywhere.is_some()
                && parsed.host_name.unwrap() == "w1"
                && parsed.name_servers.len() == 1
        );
        let parsed = plan("ip=192.0.2.5/25::192.0.2.1:::eno1:off:192.0.2.53::192.0.2.123");
        let fixed = parsed.assignments[0].fixed.as_ref().unwrap();
        assert_eq!(
            fixed.to_string(),
            "address 192.0.2.5/25, gateway 192.0.2.1, DNS 192.0.2.53"
        );
        assert_eq!(fixed.time_servers[0].to_string(), "192.0.2.123");
    }

    #[test]
    fn a_vlan_is_the_only_way_out_unless_another_port_has_an_address() {
        for (more, expected) in [
            ("", true),
            ("ip=eno1.7:dhcp ip=eno1:off", true),
            ("ip=192.0.2.5:::24:::none", true),
            ("ip=eno1.7:dhcp ip=eno2:dhcp", false),
            ("ip=dhcp", false),
        ] {
            assert_eq!(
                plan(&format!("vlan=eno1.7:eno1 {more}")).uplink() == Uplink::Vlan,
                expected,
                "{more}"
            );
        }
        for (line, expected) in [
            ("", Uplink::Port),
            ("bond=b:e,f:mode=4", Uplink::Lacp),
            ("bond=b:e,f:mode=1 ip=dhcp", Uplink::Bond),
            ("bond=b:e,f:mode=4 vlan=b.7:b", Uplink::Vlan),
            ("bond=b:e,f:mode=4 ip=b:auto6 ip=g:dhcp", Uplink::Port),
        ] {
            assert_eq!(plan(line).uplink(), expected, "{line}");
        }
    }

    #[test]
    fn routes_take_either_place_for_the_mask() {
        let line = "rd.route=[fd00:9::/48]:[fe80::1]:eno1 rd.route=[fd00:9::1]/48:[fe80::1]:eno1 \
                    rd.route=10.9.0.0/255.255.0.0::eno1";
        let [first, second, third] = &plan(line).routes[..] else {
            panic!()
        };
        assert_eq!(first, second);
        assert_eq!(third.route, ("10.9.0.0/16".parse().unwrap(), None));
    }

    #[test]
    fn refuses_what_it_cannot_do() {
        for line in [
            "ip=dhcp7",
            "ip=192.0.2.5",
            "ip=192.0.2.5:::::eno1:none",
            "ip=192.0.2.5:::255.0.255.0::eno1:none",
            "ip=off",
            "ip=::192.0.2.1:24::eno1:none",
            "team=team0:eth0,eth1",
            "bond=b:eth0,eth0",
            "bond=b:eth0 bond=b:eth1",
            "bond=b:eth0 ip=eth0:dhcp",
            "bond=b:eth0 vlan=vlan5:eth0",
            "rd.route=10.9.0.0/16",
            "rd.route=10.9.0.0:10.0.0.1",
            "rd.route=10.9.0.0/16:[fd00::1]",
            "vlan=red:eno1",
            "vlan=vlan9999:eno1",
            "ip=a/b:dhcp",
            "BOOTIF=é",
        ] {
            assert!(NetworkPlan::parse(&split(line), None).is_err(), "{line}");
        }
    }
}
