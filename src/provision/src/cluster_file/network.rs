//! Reads `network`, which describes a machine's ports, bond, VLANs, addresses and routes, and turns
//! it into dracut's kernel arguments.

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use ipnet::IpNet;

use glowplug_base::mac::Mac;
use glowplug_base::sys::cmdline;
use glowplug_base::text;
use glowplug_base::yaml::{Field, Fields};
use glowplug_cluster::kube::names;
use glowplug_installer::net::assignment::{Assignment, Automatic};
use glowplug_installer::net::bond;
use glowplug_installer::net::plan::NetworkPlan;
use glowplug_installer::net::syntax::{self, bracketed};

const BOND: &str = "bond0";
const DEFAULT_MTU: u32 = 1500;

#[derive(Clone, Default)]
pub struct Network {
    pub ports: Vec<Mac>,
    /// The bond's options, each as NAME=VALUE.
    bond: Option<Vec<String>>,
    /// The main subnet. It is on `vlan` if that is set, and untagged otherwise.
    first: Subnet,
    vlan: Option<u16>,
    more_vlans: Vec<(u16, Subnet)>,
    name_servers: Vec<IpAddr>,
}

#[derive(Clone, Default)]
struct Subnet {
    fixed: Vec<IpNet>,
    methods: Vec<String>,
    gateways: Vec<IpAddr>,
    routes: Vec<(IpNet, Option<IpAddr>)>,
    mtu: Option<u32>,
}

fn list<'a, T>(fields: &mut Fields<'a>, key: &'a str, parse: fn(&str) -> Result<T>) -> Vec<T> {
    let items = fields.one_or_more(key);
    items.iter().filter_map(|item| item.parse(parse)).collect()
}

impl Network {
    /// Reads the section. A class may hold only part of a network, so `arguments` validates the
    /// whole.
    pub fn read(field: &Field<'_>) -> Self {
        field.fields(|fields| {
            let vlans = fields.get("vlans").map(|field| field.entries());
            let vlan = |(id, field): (&str, Field<'_>)| {
                Some((field.check(vlan_id(id))?, field.fields(Subnet::read)))
            };
            Self {
                ports: list(fields, "ports", str::parse),
                bond: fields.get("bond").map(|field| bond_options(&field)),
                vlan: fields.parse("vlan", vlan_id),
                more_vlans: vlans.into_iter().flatten().filter_map(vlan).collect(),
                name_servers: list(fields, "name_servers", syntax::address),
                first: Subnet::read(fields),
            }
        })
    }

    /// Returns the MTU that the ports need, if that is above the default.
    fn largest_mtu(&self) -> Result<Option<u32>> {
        let vlans = self
            .more_vlans
            .iter()
            .filter_map(|(_, subnet)| subnet.mtu)
            .max();
        let is_untagged =
            self.vlan.is_none() && (self.first.mtu.is_some() || !self.first.is_unconfigured());
        ensure!(
            !is_untagged || vlans <= self.first.mtu.or(Some(DEFAULT_MTU)),
            "a VLAN's mtu is above the untagged network's, which also sets the port's mtu; raise that one"
        );
        Ok(vlans.max(self.first.mtu).filter(|&mtu| mtu > DEFAULT_MTU))
    }

    /// Returns the kernel arguments for the machine that boots from the port `mac`.
    pub fn arguments(&self, mac: Mac) -> Result<Vec<String>> {
        ensure!(
            self.ports.len() < 2 || self.bond.is_some(),
            "it has several ports; join them with a bond, such as bond: 802.3ad"
        );
        ensure!(
            !self.ports.is_empty() || self.bond.is_none(),
            "it has a bond; list the MAC addresses of the bond's members under ports"
        );
        let jumbo = self.largest_mtu()?;
        let name = |mac: &Mac| mac.to_string().replace(':', "-");
        let (mut arguments, mut base) = (Vec::new(), name(self.ports.first().unwrap_or(&mac)));
        if let Some(options) = &self.bond {
            let ports = Vec::from_iter(self.ports.iter().map(name)).join(",");
            let mut primary = options
                .iter()
                .filter_map(|option| option.strip_prefix("primary="));
            ensure!(
                primary.all(|port| ports.contains(port)),
                "the bond's primary is not one of its ports; list it under ports"
            );
            let (options, mtu) = (options.join(","), mtu_suffix(jumbo));
            arguments.push(format!("bond={BOND}:{ports}:{options}{mtu}"));
            base = BOND.to_owned();
        }
        if self.vlan.is_none() && (self.more_vlans.is_empty() || !self.first.is_unconfigured()) {
            arguments.extend(self.first.arguments(&base, None)?);
        }
        let more = self.more_vlans.iter().map(|(id, subnet)| (*id, subnet));
        for (id, subnet) in self
            .vlan
            .map(|id| (id, &self.first))
            .into_iter()
            .chain(more)
        {
            arguments.push(format!("vlan=vlan{id}:{base}"));
            arguments.extend(subnet.arguments(&format!("vlan{id}"), jumbo.and(Some(DEFAULT_MTU)))?);
        }
        let servers = self.name_servers.iter();
        arguments.extend(servers.map(|server| format!("nameserver={server}")));
        NetworkPlan::parse(&cmdline::split(&arguments.join(" ")), None).map(|_| arguments)
    }
}

impl Subnet {
    fn read(fields: &mut Fields<'_>) -> Self {
        let mut subnet = Self {
            gateways: list(fields, "gateways", syntax::address),
            mtu: fields.parse("mtu", syntax::mtu),
            ..Self::default()
        };
        for item in fields.one_or_more("addresses") {
            item.parse(|written| {
                match Automatic::parse(written) {
                    Some(_) => subnet.methods.push(written.to_lowercase()),
                    None => subnet.fixed.push(fixed_address(written)?),
                }
                Ok(())
            });
        }
        for item in fields.one_or_more("routes") {
            subnet.routes.extend(item.fields(|fields| {
                let gateway = fields.parse("via", syntax::address);
                Some((
                    fields.require("to")?.parse(address_with_prefix)?.trunc(),
                    gateway,
                ))
            }));
        }
        subnet
    }

    fn is_unconfigured(&self) -> bool {
        self.fixed.is_empty() && self.methods.is_empty() && self.routes.is_empty()
    }

    /// Returns the subnet's kernel arguments. `default_mtu` stops a VLAN from inheriting its port's
    /// MTU.
    fn arguments(&self, port: &str, default_mtu: Option<u32>) -> Result<Vec<String>> {
        let (mtu, mut gateways) = (mtu_suffix(self.mtu.or(default_mtu)), self.gateways.clone());
        let mut arguments = Vec::new();
        for fixed in &self.fixed {
            let is_same_family = |gateway: &IpAddr| gateway.is_ipv4() == fixed.addr().is_ipv4();
            // The last gateway wins, because a machine's gateway comes after its class's.
            let gateway = gateways
                .extract_if(.., |gateway| is_same_family(gateway))
                .last();
            ensure!(
                gateway != Some(fixed.addr()),
                "{fixed} is the gateway's own address; give the machine another"
            );
            let gateway = gateway.map(bracketed);
            let (address, gateway) = (bracketed(fixed.addr()), gateway.unwrap_or_default());
            let length = fixed.prefix_len();
            arguments.push(format!(
                "ip={address}::{gateway}:{length}::{port}:none{mtu}"
            ));
        }
        ensure!(
            gateways.is_empty(),
            "the gateway {} has no fixed address of its family to go with; add one under addresses, or leave it out",
            names::joined(&gateways)
        );
        match self.methods.join(",") {
            methods if methods.is_empty() && !arguments.is_empty() => {}
            methods if methods.is_empty() => arguments.push(format!("ip={port}:dhcp,auto6{mtu}")),
            methods => arguments.push(format!("ip={port}:{methods}{mtu}")),
        }
        let automatic = Automatic::parse(&self.methods.join(","));
        let automatic = automatic.or(self.fixed.is_empty().then_some(Automatic::EITHER));
        for route @ (destination, _) in &self.routes {
            let is_same_family =
                |fixed: &IpNet| fixed.addr().is_ipv4() == destination.addr().is_ipv4();
            ensure!(
                self.fixed.iter().any(is_same_family)
                    || automatic
                        .is_some_and(|automatic| Assignment::automatic(automatic).can_carry(route)),
                "the route to {destination} has no address of its family to go with; add one under addresses"
            );
        }
        let routes = self.routes.iter();
        arguments.extend(routes.map(|route| syntax::route_argument(route, port)));
        Ok(arguments)
    }
}

fn mtu_suffix(mtu: Option<u32>) -> String {
    mtu.map(|mtu| format!(":{mtu}")).unwrap_or_default()
}

/// Reads `bond`, which is either just a mode or a map of the kernel's bonding options.
fn bond_options(field: &Field<'_>) -> Vec<String> {
    let option = |name: &str, field: &Field<'_>| {
        let value = field.parse(|written| match name {
            "primary" => Ok(written.parse::<Mac>()?.to_string().replace(':', "-")),
            _ => bond::option_value(name, written),
        });
        Some(format!("{name}={}", value?))
    };
    if !field.is_map() {
        return Vec::from_iter(option("mode", field));
    }
    field.fields(|fields| {
        // The mode is required, because the kernel's default works with hardly any switch.
        fields.require("mode");
        let options = bond::option_names().filter_map(|name| option(name, &fields.get(name)?));
        options.collect()
    })
}

fn vlan_id(written: &str) -> Result<u16> {
    let id = written.parse().ok().filter(|id| (1..4095).contains(id));
    id.context("a VLAN's id is a number from 1 to 4094")
}

fn address_with_prefix(written: &str) -> Result<IpNet> {
    written.parse().ok().with_context(|| {
        let written = text::excerpt(written);
        format!("{written:?} is not an address with its prefix length, such as 10.0.0.5/24")
    })
}

fn fixed_address(written: &str) -> Result<IpNet> {
    let address =
        address_with_prefix(written).context("expected dhcp, auto6, dhcp6 or an address")?;
    ensure!(
        address.addr().is_ipv6()
            || address.prefix_len() > 30
            || ![address.network(), address.broadcast()].contains(&address.addr()),
        "{address} is a network or its broadcast address; give the machine's own address in it"
    );
    names::node_address(&address.addr().to_string()).map(|_| address)
}
