//! dracut's network arguments: `ip=`, `nameserver=`, `vlan=`, `ifname=` and `BOOTIF=`.

use std::collections::BTreeMap;
use std::net::IpAddr;

use anyhow::{Context, Result, bail, ensure};
use ipnet::IpNet;

use super::addressing::Addressing;
use crate::kube::names;
pub use crate::kube::names::Mac;
use crate::sys::cmdline::Parameter;
use crate::text;

#[derive(Clone, Debug, Default)]
pub struct NetworkPlan {
    pub boot_mac: Option<Mac>,
    pub assignments: Vec<Assignment>,
    /// `ip=dhcp`. It is also what happens when no port is named.
    pub dhcp_everywhere: bool,
    /// The ports that are to get no address.
    pub unused: Vec<String>,
    pub host_name: Option<String>,
    pub name_servers: Vec<IpAddr>,
    pub vlans: Vec<Vlan>,
    pub renames: BTreeMap<String, Mac>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Assignment {
    pub port: Option<String>,
    /// None for DHCP.
    pub fixed: Option<Addressing>,
    pub mtu: Option<u32>,
    pub host_name: Option<String>,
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
            plan.take(key, value)
                .with_context(|| format!("the kernel argument {key}={}", text::excerpt(value)))?;
        }
        Ok(plan)
    }

    fn take(&mut self, key: &str, value: &str) -> Result<()> {
        match key {
            "ip" => self.take_ip(value)?,
            "nameserver" => self.name_servers.push(address(value)?),
            "vlan" => self.vlans.push(vlan(value)?),
            "ifname" => {
                let (name, mac) = value.split_once(':').context("expected NAME:MAC")?;
                self.renames.insert(port_name(name)?, mac.parse()?);
            }
            "BOOTIF" => {
                // PXELINUX puts the hardware type first.
                self.boot_mac = Some(
                    value
                        .parse()
                        .or_else(|error| value.get(3..).ok_or(error)?.parse())?,
                );
            }
            "bond" | "team" | "bridge" | "rd.route" => {
                bail!(
                    "{key}= is not supported; install over one plain port or VLAN, and set it up in the installed system's config"
                )
            }
            _ => {}
        }

        Ok(())
    }

    fn take_ip(&mut self, value: &str) -> Result<()> {
        let fields = IpFields::split(value);
        let mut assignment = Assignment {
            port: fields.port().map(port_name).transpose()?,
            host_name: fields.long(HOST_NAME).map(names::dns_name).transpose()?,
            ..Assignment::default()
        };
        self.host_name = self.host_name.take().or(assignment.host_name.clone());
        let servers = fields.servers(&mut assignment.mtu)?;
        let method = fields.get(fields.method_at);
        let is_off = matches!(method, Some("none" | "off" | "static"));
        match fields.is_long && !fields.own.is_empty() {
            false if method.is_none_or(is_dhcp) => {
                self.name_servers.extend(servers.name_servers);
                self.dhcp_everywhere |= assignment.port.is_none();
                self.assignments
                    .extend(assignment.port.is_some().then_some(assignment));
            }
            false if is_off && (assignment.port.is_some() || assignment.host_name.is_some()) => {
                ensure!(
                    fields.long(GATEWAY).or(fields.long(MASK)).is_none(),
                    "the address is missing"
                );
                self.unused.extend(assignment.port);
            }
            true if is_off || method.is_none() => {
                assignment.fixed = Some(fields.fixed(servers)?);
                self.assignments.push(assignment);
            }
            _ => bail!(
                "expected dhcp, PORT:dhcp, PORT:off, or ADDRESS::GATEWAY:NETMASK:HOSTNAME:PORT:none"
            ),
        }
        Ok(())
    }

    /// Whether it asks for no more than any system does unasked.
    pub fn is_plain_dhcp(&self) -> bool {
        self.assignments.is_empty()
            && self.vlans.is_empty()
            && self.name_servers.is_empty()
            && self.unused.is_empty()
    }

    pub fn uses_dhcp(&self) -> bool {
        self.dhcp_everywhere
            || self.assignments.is_empty()
            || self
                .assignments
                .iter()
                .any(|assignment| assignment.fixed.is_none())
    }

    /// Whether no untagged port is given an address.
    pub fn has_only_vlans(&self) -> bool {
        let is_vlan = |port: &Option<String>| match port {
            Some(port) => self.vlans.iter().any(|vlan| vlan.name == *port),
            None => self.vlans.len() == 1,
        };
        !self.vlans.is_empty()
            && !self.dhcp_everywhere
            && self
                .assignments
                .iter()
                .all(|assignment| is_vlan(&assignment.port))
    }

    pub fn fixed_addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.assignments
            .iter()
            .filter_map(|assignment| Some(assignment.fixed.as_ref()?.address.addr()))
    }
}

/// The value of `ip=`: either METHOD, or PORT:METHOD[:MTU], or the long form,
/// `ADDRESS:PEER:GATEWAY:MASK:NAME:PORT:METHOD[:MTU | :DNS[:DNS[:NTP]]]`.
struct IpFields<'a> {
    all: Vec<&'a str>,
    own: &'a str,
    prefix: Option<&'a str>,
    is_long: bool,
    method_at: usize,
}

const PEER: usize = 1;
const GATEWAY: usize = 2;
const MASK: usize = 3;
const HOST_NAME: usize = 4;

impl<'a> IpFields<'a> {
    fn split(value: &'a str) -> Self {
        let mut in_brackets = false;
        let is_separator = |letter| {
            in_brackets = (in_brackets || letter == '[') && letter != ']';
            letter == ':' && !in_brackets
        };
        let all: Vec<_> = value.split(is_separator).collect();
        let (own, prefix) = all[0]
            .split_once('/')
            .map_or((all[0], None), |(own, prefix)| (own, Some(prefix)));
        let is_long = all.len() >= 4 && (all[0].is_empty() || address(own).is_ok());
        let method_at = if is_long { 6 } else { all.len().min(2) - 1 };
        Self {
            all,
            own,
            prefix,
            is_long,
            method_at,
        }
    }

    fn get(&self, index: usize) -> Option<&'a str> {
        self.all
            .get(index)
            .copied()
            .filter(|field| !field.is_empty())
    }

    /// A field that only the long form has.
    fn long(&self, index: usize) -> Option<&'a str> {
        self.get(index).filter(|_| self.is_long)
    }

    fn port(&self) -> Option<&'a str> {
        self.get(self.method_at.checked_sub(1)?)
    }

    /// What follows the method, which is servers or an MTU.
    fn servers(&self, mtu: &mut Option<u32>) -> Result<Addressing> {
        const EXPECTED: &str =
            "after the method come an MTU or name servers; a MAC address cannot be set";
        let mut servers = Addressing::default();
        let rest = self.all.iter().skip(self.method_at + 1).enumerate();
        for (position, field) in rest.filter(|(_, field)| !field.is_empty()) {
            let server = || address(field).context(EXPECTED);
            match field.parse::<u32>() {
                Ok(number) if position == 0 => *mtu = Some(number),
                _ if position == 2 && mtu.is_none() => servers.time_servers.push(server()?),
                _ => servers.name_servers.push(server()?),
            }
        }
        Ok(servers)
    }

    fn fixed(&self, servers: Addressing) -> Result<Addressing> {
        ensure!(
            self.get(PEER).is_none() || self.get(GATEWAY).is_some(),
            "a peer address is not supported; give a gateway"
        );
        let own = address(self.own)?;
        let gateway = self.get(GATEWAY).map(address).transpose()?;
        ensure!(
            gateway.is_none_or(|gateway| gateway.is_ipv4() == own.is_ipv4()),
            "the address and the gateway are of different families"
        );
        Ok(Addressing {
            address: with_mask(own, self.get(MASK).or(self.prefix))?,
            routes: gateway.map(Addressing::default_route).into_iter().collect(),
            ..servers
        })
    }
}

/// A list such as `dhcp,dhcp6` is met by a lease for IPv4.
fn is_dhcp(methods: &str) -> bool {
    let is_ipv4 = |method: &str| matches!(method, "dhcp" | "dhcp4" | "single-dhcp" | "on" | "any");
    methods.split(',').any(is_ipv4)
        && methods
            .split(',')
            .all(|method| is_ipv4(method) || matches!(method, "dhcp6" | "auto6" | "either6"))
}

fn address(written: &str) -> Result<IpAddr> {
    names::address(written.trim_matches(['[', ']']))
}

fn with_mask(own: IpAddr, mask: Option<&str>) -> Result<IpNet> {
    let mask = mask
        .or(own.is_ipv6().then_some("64"))
        .context("the netmask is missing")?;
    let network = match mask.parse::<u8>() {
        Ok(length) => IpNet::new(own, length),
        Err(_) => IpNet::with_netmask(own, address(mask)?),
    };
    network
        .ok()
        .with_context(|| format!("{mask} is not a netmask"))
}

/// It goes into a unit file and a file name.
fn port_name(written: &str) -> Result<String> {
    let is_name = written.len() <= 15
        && written.starts_with(|first: char| first.is_ascii_alphabetic())
        && written
            .chars()
            .all(|letter| letter.is_ascii_alphanumeric() || "._-".contains(letter));
    ensure!(
        is_name || written.parse::<Mac>().is_ok(),
        "{:?} is neither a port's name nor a MAC address",
        text::excerpt(written)
    );
    Ok(written.to_owned())
}

/// The id is the name's last digits, as in vlan5, vlan0005 or eth0.5.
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
    use crate::sys::cmdline::split;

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
        assert!(plan.dhcp_everywhere);
    }

    fn plan(line: &str) -> NetworkPlan {
        NetworkPlan::parse(&split(line), None).unwrap()
    }

    #[test]
    fn reads_unused_ports_host_names_and_lists_of_methods() {
        let read = plan("ip=eno1:dhcp,dhcp6 ip=::::w1.example.com:eno2:none ip=eno3:off");
        assert_eq!(
            read.assignments,
            [Assignment {
                port: Some("eno1".into()),
                ..Assignment::default()
            }]
        );
        assert_eq!(
            (read.unused.join(" "), read.host_name.unwrap()),
            ("eno2 eno3".into(), "w1.example.com".into())
        );

        let read = plan("ip=::::w1::dhcp:192.0.2.53");
        assert!(
            read.dhcp_everywhere && read.host_name.unwrap() == "w1" && read.name_servers.len() == 1
        );
        let read = plan("ip=192.0.2.5/25::192.0.2.1:::eno1:off:192.0.2.53::192.0.2.123");
        let fixed = read.assignments[0].fixed.as_ref().unwrap();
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
                plan(&format!("vlan=eno1.7:eno1 {more}")).has_only_vlans(),
                expected,
                "{more}"
            );
        }
        assert!(!plan("").has_only_vlans());
    }

    #[test]
    fn refuses_what_it_cannot_do() {
        for line in [
            "ip=dhcp6",
            "ip=192.0.2.5",
            "ip=192.0.2.5:::::eno1:none",
            "ip=192.0.2.5:::255.0.255.0::eno1:none",
            "ip=off",
            "ip=::192.0.2.1:24::eno1:none",
            "bond=bond0:eth0,eth1",
            "vlan=red:eno1",
            "vlan=vlan9999:eno1",
            "ip=a/b:dhcp",
            "BOOTIF=é",
        ] {
            assert!(NetworkPlan::parse(&split(line), None).is_err(), "{line}");
        }
    }
}
