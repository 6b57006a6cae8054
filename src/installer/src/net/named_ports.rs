//! Finds the ports that the kernel arguments name, and creates their bonds and VLANs.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use tracing::warn;

use glowplug_base::sys::{netlink, wait};

use super::assignment::{Assignment, Automatic};
use super::bond::Bond;
use super::bonding;
use super::plan::{NetworkPlan, StaticRoute, Vlan};
use super::ports::{self, Port};

/// What the network code needs from the kernel module loader.
pub trait Drivers {
    /// Loads a module. It is not an error if the module is built in or missing.
    fn load(&self, module: &str);
    /// Whether every device seen so far has had its driver loaded.
    fn are_settled(&self) -> bool;
}

#[derive(Clone, Default)]
pub struct NamedPorts {
    pub assignments: Vec<(Port, Assignment)>,
    pub bonds: Vec<Bonded>,
    /// Each VLAN, with its interface and its parent port.
    pub vlans: Vec<(Vlan, Port, Port)>,
    pub unused: Vec<Port>,
}

#[derive(Clone)]
pub struct Bonded {
    pub bond: Bond,
    /// The bond's own interface.
    pub interface: Port,
    pub members: Vec<Port>,
    pub primary: Option<Port>,
}

impl NamedPorts {
    /// If `drivers` is `None`, all ports are assumed to exist already, and no bond or VLAN is
    /// created.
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
        let mut named_ports = Self::default();
        if let Some(drivers) = drivers.filter(|_| !plan.bonds.is_empty()) {
            drivers.load("bonding");
            bonding::remove_default();
        }
        for bond in &plan.bonds {
            (named_ports.add_bond(&search, bond))
                .with_context(|| format!("the bond {}", bond.name))?;
        }
        for vlan in &plan.vlans {
            (named_ports.add_vlan(&search, vlan))
                .with_context(|| format!("the VLAN {}", vlan.name))?;
        }
        for assignment in &plan.assignments {
            let port = named_ports.port(&search, assignment.port.as_deref())?;
            named_ports.assignments.push((port, assignment.clone()));
        }
        if plan.assignments.is_empty() && plan.everywhere.is_none() {
            let either = |port| (port, Assignment::automatic(Automatic::EITHER));
            named_ports.assignments = named_ports.top_level().into_iter().map(either).collect();
        }
        for route in &plan.routes {
            (named_ports.add_route(&search, route))
                .with_context(|| format!("the route to {}", route.route.0))?;
        }
        for name in &plan.unused {
            match search.named(name) {
                Ok(port) if named_ports.bond_of(&port).is_some() => {}
                Ok(port) => named_ports.unused.push(port),
                Err(_) => warn!("there is no port {name}"),
            }
        }
        Ok(named_ports)
    }

    /// Whether the port is one of the plan's bonds or VLANs.
    pub(super) fn is_bond_or_vlan(&self, port: &Port) -> bool {
        self.bonds_and_vlans()
            .any(|interface| interface.index == port.index)
    }

    fn add_bond(&mut self, search: &Search<'_>, bond: &Bond) -> Result<()> {
        let mut members: Vec<Port> = Vec::new();
        for name in &bond.ports {
            let port = self.port(search, Some(name))?;
            ensure!(
                members.iter().all(|other| other.index != port.index),
                "{name} is another name for a port that is already listed; remove it"
            );
            members.push(port);
        }
        // The bond takes its first member's MAC address. The boot port goes first, because the DHCP
        // server knows its address.
        members.sort_by_key(|port| Some(port.mac) != search.plan.boot_mac);
        let primary = bond.primary.as_ref().map(|name| search.named(name));
        let primary = primary.transpose()?;
        ensure!(
            (primary.iter()).all(|port| members.iter().any(|member| member.index == port.index)),
            "primary must be one of its ports"
        );
        let interface = if search.drivers.is_some() {
            bonding::make(bond, &members, primary.as_ref())?;
            let interface = search.named(&bond.name)?;
            netlink::set_up(interface.index, bond.mtu)
                .context("its ports may not support this MTU")?;
            interface
        } else {
            members[0].placeholder(&bond.name, self.bonds_and_vlans().count())
        };
        self.bonds.push(Bonded {
            bond: bond.clone(),
            interface,
            members,
            primary,
        });
        Ok(())
    }

    fn add_vlan(&mut self, search: &Search<'_>, vlan: &Vlan) -> Result<()> {
        let parent = self.port(search, Some(&vlan.parent))?;
        let interface = if let Some(drivers) = search.drivers {
            drivers.load("8021q");
            // A VLAN's MTU cannot exceed its parent's MTU.
            let on_vlan = search.plan.assignments.iter();
            let on_vlan = on_vlan.filter(|assignment| {
                assignment
                    .port
                    .as_ref()
                    .is_none_or(|name| *name == vlan.name)
            });
            let mtu = on_vlan.filter_map(|assignment| assignment.mtu).max();
            netlink::set_up(parent.index, mtu.filter(|&mtu| mtu > parent.mtu()))
                .context("its port may not support this MTU")?;
            netlink::add_vlan(&vlan.name, parent.index, vlan.id)?;
            search.named(&vlan.name)?
        } else {
            parent.placeholder(&vlan.name, self.bonds_and_vlans().count())
        };
        self.vlans.push((vlan.clone(), interface, parent));
        Ok(())
    }

    /// Adds a static route. A route that names no port goes to the port whose subnet contains its
    /// gateway, or else to the only port with an address of its family.
    fn add_route(&mut self, search: &Search<'_>, wanted: &StaticRoute) -> Result<()> {
        let route = &wanted.route;
        let named = wanted
            .port
            .as_deref()
            .map(|name| self.port(search, Some(name)));
        let named = named.transpose()?;
        if let Some(automatic) = search.plan.on_other_ports() {
            let needs_port = self.assignments.is_empty() && named.is_none();
            let port = needs_port.then(|| self.port(search, None)).transpose()?;
            let is_new = |port: &Port| {
                self.assignments
                    .iter()
                    .all(|(other, _)| other.index != port.index)
            };
            let port = port.or(named.clone()).filter(is_new);
            (self.assignments).extend(port.map(|port| (port, Assignment::automatic(automatic))));
        }
        let reaches_gateway = |assignment: &Assignment| {
            let both = assignment.fixed.as_ref().zip(route.1);
            both.is_some_and(|(fixed, gateway)| fixed.address.contains(&gateway))
        };
        let mut candidates: Vec<_> = (self.assignments.iter_mut())
            .filter(|(port, _)| named.as_ref().is_none_or(|named| named.index == port.index))
            .filter(|(_, assignment)| assignment.can_carry(route))
            .collect();
        candidates.sort_by_key(|(_, assignment)| !reaches_gateway(assignment));
        let Some(((first, assignment), others)) = candidates.split_first_mut() else {
            bail!("its port gets no address of that family; add one with ip=");
        };
        ensure!(
            reaches_gateway(assignment) || others.iter().all(|(port, _)| port.index == first.index),
            "more than one port could carry it; end rd.route= with :PORT"
        );
        assignment.routes.push(*route);
        Ok(())
    }

    /// Returns the interfaces of the bonds and VLANs.
    pub fn bonds_and_vlans(&self) -> impl Iterator<Item = &Port> {
        let bonds = self.bonds.iter().map(|bonded| &bonded.interface);
        bonds.chain(self.vlans.iter().map(|(_, interface, _)| interface))
    }

    /// Returns the interface of every VLAN, and of every bond that has no VLAN on it.
    fn top_level(&self) -> Vec<Port> {
        let is_parent = |bond: &Port| {
            self.vlans
                .iter()
                .any(|(_, _, parent)| parent.index == bond.index)
        };
        let bonds = self.bonds.iter().map(|bonded| &bonded.interface);
        let vlans = self.vlans.iter().map(|(_, interface, _)| interface);
        (bonds.filter(|bond| !is_parent(bond)).chain(vlans).cloned()).collect()
    }

    pub fn bond_of(&self, port: &Port) -> Option<&Bonded> {
        let has_port =
            |bond: &&Bonded| bond.members.iter().any(|member| member.index == port.index);
        self.bonds.iter().find(has_port)
    }

    /// Returns the port that `name` refers to, or the default port if there is no name.
    fn port(&self, search: &Search<'_>, name: Option<&str>) -> Result<Port> {
        let port = match (name, &self.top_level()[..], search.plan.boot_mac) {
            (Some(name), ..) => match self
                .bonds_and_vlans()
                .find(|interface| interface.name == name)
            {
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
            "ip= or rd.route= names no port, and the machine does not have exactly one",
            only,
        )
    }

    fn await_port(&self, failure: &str, find: impl Fn(Vec<Port>) -> Option<Port>) -> Result<Port> {
        let remaining = || self.deadline.saturating_duration_since(Instant::now());
        let is_there = || find(ports::all()).is_some();
        wait::until(remaining(), || is_there() || self.is_settled());
        wait::until(remaining().min(Duration::from_secs(10)), is_there);
        find(ports::all()).with_context(|| {
            format!(
                "{failure}; name one of the ports above, by any of its names or its MAC address"
            )
        })
    }
}
