//! `network`: a machine's ports, bond, VLANs, addresses and routes, which become dracut's arguments.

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
use glowplug_installer::net::words::{self, bracketed};

const BOND: &str = "bond0";
const USUAL_MTU: u32 = 1500;

#[derive(Clone, Default)]
pub struct Network {
    pub ports: Vec<Mac>,
    /// Its options, each as NAME=VALUE.
    bond: Option<Vec<String>>,
    /// It is on `vlan`, if there is one.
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
    /// A class may have a part of one, so the whole is judged by `arguments`.
    pub fn read(field: &Field<'_>) -> Self {
        field.fields(|fields| {
            let vlans = fields.get("vlans").map(|all| all.entries());
            let vlan = |(id, field): (&str, Field<'_>)| {
                Some((field.check(vlan_id(id))?, field.fields(Subnet::read)))
            };
            Self {
                ports: list(fields, "ports", str::parse),
                bond: fields.get("bond").map(|field| bond_options(&field)),
                vlan: fields.parse("vlan", vlan_id),
                more_vlans: vlans.into_iter().flatten().filter_map(vlan).collect(),
                name_servers: list(fields, "name_servers", words::address),
                first: Subnet::read(fields),
            }
        })
    }

    /// The one that the ports need, where that is above the usual.
    fn largest_mtu(&self) -> Result<Option<u32>> {
        let vlans = self.more_vlans.iter().filter_map(|(_, it)| it.mtu).max();
        let is_untagged =
            self.vlan.is_none() && (self.first.mtu.is_some() || !self.first.is_bare());
        ensure!(
            !is_untagged || vlans <= self.first.mtu.or(Some(USUAL_MTU)),
            "a VLAN's mtu is above the untagged network's, which is its port's; raise that one"
        );
        Ok(vlans.max(self.first.mtu).filter(|&mtu| mtu > USUAL_MTU))
    }

    /// For the machine that boots by the port `mac`.
    pub fn arguments(&self, mac: Mac) -> Result<Vec<String>> {
        ensure!(
            self.ports.len() < 2 || self.bond.is_some(),
            "it has several ports; join them with a bond, such as bond: 802.3ad"
        );
        ensure!(
            !self.ports.is_empty() || self.bond.is_none(),
            "it has a bond; list that one's MAC addresses under ports"
        );
        let jumbo = self.largest_mtu()?;
        let name = |mac: &Mac| mac.to_string().replace(':', "-");
        let (mut all, mut base) = (Vec::new(), name(self.ports.first().unwrap_or(&mac)));
        if let Some(options) = &self.bond {
            let ports = Vec::from_iter(self.ports.iter().map(name)).join(",");
            let mut primary = options.iter().filter_map(|it| it.strip_prefix("primary="));
            ensure!(
                primary.all(|own| ports.contains(own)),
                "the bond's primary is none of its ports; list it under ports"
            );
            let (options, mtu) = (options.join(","), last_field(jumbo));
            all.push(format!("bond={BOND}:{ports}:{options}{mtu}"));
            base = BOND.to_owned();
        }
        if self.vlan.is_none() && (self.more_vlans.is_empty() || !self.first.is_bare()) {
            all.extend(self.first.arguments(&base, None)?);
        }
        let more = self.more_vlans.iter().map(|(id, subnet)| (*id, subnet));
        for (id, subnet) in self
            .vlan
            .map(|id| (id, &self.first))
            .into_iter()
            .chain(more)
        {
            all.push(format!("vlan=vlan{id}:{base}"));
            all.extend(subnet.arguments(&format!("vlan{id}"), jumbo.and(Some(USUAL_MTU)))?);
        }
        let servers = self.name_servers.iter();
        all.extend(servers.map(|server| format!("nameserver={server}")));
        NetworkPlan::parse(&cmdline::split(&all.join(" ")), None).map(|_| all)
    }
}

impl Subnet {
    fn read(fields: &mut Fields<'_>) -> Self {
        let mut own = Self {
            gateways: list(fields, "gateways", words::address),
            mtu: fields.parse("mtu", words::mtu),
            ..Self::default()
        };
        for item in fields.one_or_more("addresses") {
            item.parse(|written| {
                match Automatic::parse(written) {
                    Some(_) => own.methods.push(written.to_lowercase()),
                    None => own.fixed.push(fixed_address(written)?),
                }
                Ok(())
            });
        }
        for item in fields.one_or_more("routes") {
            own.routes.extend(item.fields(|fields| {
                let gateway = fields.parse("via", words::address);
                Some((fields.require("to")?.parse(with_length)?.trunc(), gateway))
            }));
        }
        own
    }

    fn is_bare(&self) -> bool {
        self.fixed.is_empty() && self.methods.is_empty() && self.routes.is_empty()
    }

    /// `usual_mtu` keeps a VLAN from taking on its port's.
    fn arguments(&self, port: &str, usual_mtu: Option<u32>) -> Result<Vec<String>> {
        let (mtu, mut gateways) = (last_field(self.mtu.or(usual_mtu)), self.gateways.clone());
        let mut all = Vec::new();
        for own in &self.fixed {
            let is_own = |it: &IpAddr| it.is_ipv4() == own.addr().is_ipv4();
            // A machine's own comes after its class's.
            let gateway = gateways.extract_if(.., |it| is_own(it)).last();
            ensure!(
                gateway != Some(own.addr()),
                "{own} is the gateway's own address; give the machine another"
            );
            let gateway = gateway.map(bracketed);
            let (address, gateway) = (bracketed(own.addr()), gateway.unwrap_or_default());
            let length = own.prefix_len();
            all.push(format!(
                "ip={address}::{gateway}:{length}::{port}:none{mtu}"
            ));
        }
        ensure!(
            gateways.is_empty(),
            "the gateway {} has no fixed address of its family to go with; add one under addresses, or leave it out",
            names::joined(&gateways)
        );
        match self.methods.join(",") {
            none if none.is_empty() && !all.is_empty() => {}
            none if none.is_empty() => all.push(format!("ip={port}:dhcp,auto6{mtu}")),
            methods => all.push(format!("ip={port}:{methods}{mtu}")),
        }
        let automatic = Automatic::parse(&self.methods.join(","));
        let automatic = automatic.or(self.fixed.is_empty().then_some(Automatic::EITHER));
        for route @ (destination, _) in &self.routes {
            let is_near = |own: &IpNet| own.addr().is_ipv4() == destination.addr().is_ipv4();
            ensure!(
                self.fixed.iter().any(is_near)
                    || automatic.is_some_and(|it| Assignment::automatic(it).can_carry(route)),
                "the route to {destination} has no address of its family to go with; add one under addresses"
            );
        }
        let routes = self.routes.iter();
        all.extend(routes.map(|route| words::route_argument(route, port)));
        Ok(all)
    }
}

fn last_field(mtu: Option<u32>) -> String {
    mtu.map(|mtu| format!(":{mtu}")).unwrap_or_default()
}

/// A mode alone, or a map of the kernel's options.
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
        // The kernel's default suits hardly any switch.
        fields.require("mode");
        let given = bond::option_names().filter_map(|name| option(name, &fields.get(name)?));
        given.collect()
    })
}

fn vlan_id(written: &str) -> Result<u16> {
    let id = written.parse().ok().filter(|id| (1..4095).contains(id));
    id.context("a VLAN's id is a number from 1 to 4094")
}

fn with_length(written: &str) -> Result<IpNet> {
    written.parse().ok().with_context(|| {
        let written = text::excerpt(written);
        format!("{written:?} is not an address with its prefix length, such as 10.0.0.5/24")
    })
}

fn fixed_address(written: &str) -> Result<IpNet> {
    let own = with_length(written).context("expected dhcp, auto6, dhcp6 or an address")?;
    ensure!(
        own.addr().is_ipv6() || own.prefix_len() > 30 || own.addr() != own.network(),
        "{own} is a network; give the machine's own address in it"
    );
    names::node_address(&own.addr().to_string()).map(|_| own)
}
