//! Finds the ports that the kernel arguments name, and makes their bonds and VLANs.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use tracing::warn;

use glowplug_base::sys::{netlink, wait};

use super::assignment::{Assignment, Automatic};
use super::bond::Bond;
use super::bonding;
use super::plan::{NetworkPlan, StaticRoute, Vlan};
use super::ports::{self, Port};

/// What the network needs of whoever loads kernel modules.
pub trait Drivers {
    /// One that is built in, or absent, is no error.
    fn load(&self, module: &str);
    /// Whether every device seen so far has had its driver loaded.
    fn are_settled(&self) -> bool;
}

#[derive(Clone, Default)]
pub struct NamedPorts {
    pub assignments: Vec<(Port, Assignment)>,
    pub bonds: Vec<Bonded>,
    /// Each VLAN, its own port, and the port below it.
    pub vlans: Vec<(Vlan, Port, Port)>,
    pub unused: Vec<Port>,
}

#[derive(Clone)]
pub struct Bonded {
    pub bond: Bond,
    pub own: Port,
    pub members: Vec<Port>,
    pub primary: Option<Port>,
}

impl NamedPorts {
    /// Without `drivers`, every port is there already, and no bond or VLAN is made.
    pub(super) fn find(
        plan: &NetworkPlan,
        drivers: Option<&dyn Drivers>,
        deadline: Instant,
    ) -> Result<Self> {
        let search = Search {
            plan,
            drivers,
            deadline,
        };
        let mut found = Self::default();
        if let Some(drivers) = drivers.filter(|_| !plan.bonds.is_empty()) {
            drivers.load("bonding");
            bonding::remove_default();
        }
        for bond in &plan.bonds {
            (found.add_bond(&search, bond)).with_context(|| format!("the bond {}", bond.name))?;
        }
        for vlan in &plan.vlans {
            (found.add_vlan(&search, vlan)).with_context(|| format!("the VLAN {}", vlan.name))?;
        }
        for assignment in &plan.assignments {
            let port = found.port(&search, assignment.port.as_deref())?;
            found.assignments.push((port, assignment.clone()));
        }
        if plan.assignments.is_empty() && plan.everywhere.is_none() {
            let either = |port| (port, Assignment::automatic(Automatic::EITHER));
            found.assignments = found.uppermost().into_iter().map(either).collect();
        }
        for route in &plan.routes {
            (found.add_route(&search, route))
                .with_context(|| format!("the route to {}", route.route.0))?;
        }
        for name in &plan.unused {
            match search.named(name) {
                Ok(port) if found.bond_of(&port).is_some() => {}
                Ok(port) => found.unused.push(port),
                Err(_) => warn!("there is no port {name}"),
            }
        }
        Ok(found)
    }

    /// Whether it is a bond or a VLAN.
    pub(super) fn is_made(&self, port: &Port) -> bool {
        self.made().any(|own| own.index == port.index)
    }

    fn add_bond(&mut self, search: &Search<'_>, bond: &Bond) -> Result<()> {
        let mut members: Vec<Port> = Vec::new();
        for name in &bond.ports {
            let port = self.port(search, Some(name))?;
            ensure!(
                members.iter().all(|other| other.index != port.index),
                "{name} is a second name for one of its ports; leave it out"
            );
            members.push(port);
        }
        // The bond takes the first one's address, and a DHCP server knows the one that booted.
        members.sort_by_key(|port| Some(port.mac) != search.plan.boot_mac);
        let primary = bond.primary.as_ref().map(|name| search.named(name));
        let primary = primary.transpose()?;
        ensure!(
            (primary.iter()).all(|port| members.iter().any(|it| it.index == port.index)),
            "primary must be one of its ports"
        );
        let own = if search.drivers.is_some() {
            bonding::make(bond, &members, primary.as_ref())?;
            let own = search.named(&bond.name)?;
            netlink::set_up(own.index, bond.mtu).context("its ports may not take this MTU")?;
            own
        } else {
            members[0].unmade(&bond.name, self.made().count())
        };
        self.bonds.push(Bonded {
            bond: bond.clone(),
            own,
            members,
            primary,
        });
        Ok(())
    }

    fn add_vlan(&mut self, search: &Search<'_>, vlan: &Vlan) -> Result<()> {
        let parent = self.port(search, Some(&vlan.parent))?;
        let own = if let Some(drivers) = search.drivers {
            drivers.load("8021q");
            // A VLAN's MTU cannot be above its parent's.
            let on_it = search.plan.assignments.iter();
            let on_it = on_it.filter(|it| it.port.as_ref().is_none_or(|it| *it == vlan.name));
            let mtu = on_it.filter_map(|it| it.mtu).max();
            netlink::set_up(parent.index, mtu.filter(|&mtu| mtu > parent.mtu()))
                .context("its port may not take this MTU")?;
            netlink::add_vlan(&vlan.name, parent.index, vlan.id)?;
            search.named(&vlan.name)?
        } else {
            parent.unmade(&vlan.name, self.made().count())
        };
        self.vlans.push((vlan.clone(), own, parent));
        Ok(())
    }

    /// One that names no port goes where its gateway is, or else where its family is.
    fn add_route(&mut self, search: &Search<'_>, wanted: &StaticRoute) -> Result<()> {
        let route = &wanted.route;
        let named = wanted.port.as_deref().map(|it| self.port(search, Some(it)));
        let named = named.transpose()?;
        if let Some(automatic) = search.plan.on_other_ports() {
            let needs_port = self.assignments.is_empty() && named.is_none();
            let port = needs_port.then(|| self.port(search, None)).transpose()?;
            let is_new = |port: &Port| self.assignments.iter().all(|it| it.0.index != port.index);
            let port = port.or(named.clone()).filter(is_new);
            (self.assignments).extend(port.map(|port| (port, Assignment::automatic(automatic))));
        }
        let is_near = |own: &Assignment| {
            let both = own.fixed.as_ref().zip(route.1);
            both.is_some_and(|(fixed, gateway)| fixed.address.contains(&gateway))
        };
        let mut fitting: Vec<_> = (self.assignments.iter_mut())
            .filter(|(port, _)| named.as_ref().is_none_or(|it| it.index == port.index))
            .filter(|(_, own)| own.can_carry(route))
            .collect();
        fitting.sort_by_key(|(_, own)| !is_near(own));
        let Some(((first, own), others)) = fitting.split_first_mut() else {
            bail!("its port gets no address of that family; add one with ip=");
        };
        ensure!(
            is_near(own) || others.iter().all(|(port, _)| port.index == first.index),
            "more than one port could carry it; end rd.route= with :PORT"
        );
        own.routes.push(*route);
        Ok(())
    }

    /// The bonds' and VLANs' own ports.
    pub fn made(&self) -> impl Iterator<Item = &Port> {
        let bonds = self.bonds.iter().map(|it| &it.own);
        bonds.chain(self.vlans.iter().map(|(_, own, _)| own))
    }

    /// Every VLAN, and each bond that carries none.
    fn uppermost(&self) -> Vec<Port> {
        let is_parent = |bond: &Port| self.vlans.iter().any(|it| it.2.index == bond.index);
        let bonds = self.bonds.iter().map(|it| &it.own);
        let vlans = self.vlans.iter().map(|(_, own, _)| own);
        (bonds.filter(|it| !is_parent(it)).chain(vlans).cloned()).collect()
    }

    pub fn bond_of(&self, port: &Port) -> Option<&Bonded> {
        let has_it = |bond: &&Bonded| bond.members.iter().any(|it| it.index == port.index);
        self.bonds.iter().find(has_it)
    }

    /// The one that a name means, or that is meant where there is none.
    fn port(&self, search: &Search<'_>, name: Option<&str>) -> Result<Port> {
        let port = match (name, &self.uppermost()[..], search.plan.boot_mac) {
            (Some(name), ..) => match self.made().find(|own| own.name == name) {
                Some(port) => port.clone(),
                None => search.named(name)?,
            },
            (None, [only], _) => only.clone(),
            (None, _, Some(mac)) => search.named(&mac.to_string())?,
            (None, ..) => search.only()?,
        };
        if let Some(Bonded { bond, .. }) = self.bond_of(&port) {
            bail!(
                "{} is a port of {}; name that bond instead",
                name.unwrap_or(&port.name),
                bond.name
            );
        }
        Ok(port)
    }
}

struct Search<'a> {
    plan: &'a NetworkPlan,
    drivers: Option<&'a dyn Drivers>,
    deadline: Instant,
}

impl Search<'_> {
    fn is_settled(&self) -> bool {
        self.drivers.is_none_or(Drivers::are_settled)
    }

    fn named(&self, name: &str) -> Result<Port> {
        let renamed = self.plan.renames.get(name);
        let name = renamed.map_or(name.to_owned(), ToString::to_string);
        self.await_port(&format!("there is no port {name}"), |ports| {
            ports::named(ports, &name)
        })
    }

    fn only(&self) -> Result<Port> {
        let only = |mut ports: Vec<Port>| {
            ports
                .pop()
                .filter(|_| ports.is_empty() && self.is_settled())
        };
        self.await_port(
            "ip= or rd.route= names no port, and the machine has not exactly one",
            only,
        )
    }

    fn await_port(&self, failure: &str, find: impl Fn(Vec<Port>) -> Option<Port>) -> Result<Port> {
        let left = || self.deadline.saturating_duration_since(Instant::now());
        let is_there = || find(ports::all()).is_some();
        wait::until(left(), || is_there() || self.is_settled());
        wait::until(left().min(Duration::from_secs(10)), is_there);
        find(ports::all()).with_context(|| {
            format!(
                "{failure}; name one of the ports above, by any of its names or its MAC address"
            )
        })
    }
}
