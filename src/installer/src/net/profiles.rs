//! The settings for each port, bond and VLAN of the installed system, independent of the program
//! that applies them.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;

use glowplug_base::mac::Mac;

use super::addressing::Route;
use super::assignment::{Assignment, Automatic};
use super::named_ports::{Bonded, NamedPorts};
use super::plan::{NetworkPlan, Vlan};
use super::ports::Port;

pub struct Profile<'a> {
    pub kind: ProfileKind<'a>,
    pub mac: Mac,
    pub mtu: Option<u32>,
    pub automatic: Option<Automatic>,
    /// Each static address, with the name servers that were specified with it.
    pub addresses: Vec<(IpNet, &'a [IpAddr])>,
    pub routes: Vec<Route>,
    /// The names of the VLANs on this interface.
    pub vlans: Vec<&'a str>,
}

#[derive(Clone, Copy)]
pub enum ProfileKind<'a> {
    Port,
    Member {
        bond: &'a str,
        is_primary: bool,
    },
    Bond(&'a Bonded),
    /// A VLAN and its parent port.
    Vlan(&'a Vlan, &'a Port),
}

struct Profiles<'a> {
    named: &'a NamedPorts,
    all: BTreeMap<String, Profile<'a>>,
}

/// Returns the profiles. A bond or VLAN is keyed by its name. A port is keyed by the hex digits of
/// its MAC address, because its name is different in the installed system.
pub fn of<'a>(plan: &NetworkPlan, named: &'a NamedPorts) -> BTreeMap<String, Profile<'a>> {
    let all = BTreeMap::new();
    let mut profiles = Profiles { named, all };
    for (port, assignment) in &named.assignments {
        profiles.of(port).assign(assignment);
    }
    for bonded in &named.bonds {
        profiles.add_bond(bonded);
        profiles.fall_back(&bonded.interface, plan.everywhere);
    }
    for (vlan, port, parent) in &named.vlans {
        profiles.of(port).kind = ProfileKind::Vlan(vlan, parent);
        profiles.fall_back(port, Some(plan.everywhere.unwrap_or_default()));
        // Raise the parent's MTU too, because it would otherwise limit the VLAN's MTU.
        let jumbo = profiles.of(port).mtu.filter(|&mtu| mtu > 1500);
        let below = profiles.of(parent);
        below.mtu = below.mtu.max(jumbo);
        below.vlans.push(&vlan.name);
        profiles.fall_back(parent, plan.everywhere);
    }
    for port in &named.unused {
        profiles.of(port);
    }
    profiles.all
}

impl<'a> Profiles<'a> {
    fn of(&mut self, port: &Port) -> &mut Profile<'a> {
        let name = match self.named.is_bond_or_vlan(port) {
            true => port.name.clone(),
            false => hex::encode(port.mac.0),
        };
        self.all.entry(name).or_insert_with(|| Profile {
            kind: ProfileKind::Port,
            mac: port.mac,
            mtu: None,
            automatic: None,
            addresses: Vec::new(),
            routes: Vec::new(),
            vlans: Vec::new(),
        })
    }

    fn add_bond(&mut self, bonded: &'a Bonded) {
        let profile = self.of(&bonded.interface);
        (profile.kind, profile.mtu) = (ProfileKind::Bond(bonded), profile.mtu.or(bonded.bond.mtu));
        for member in &bonded.members {
            self.of(member).kind = ProfileKind::Member {
                bond: &bonded.bond.name,
                is_primary: (bonded.primary.as_ref())
                    .is_some_and(|primary| primary.index == member.index),
            };
        }
    }

    /// Applies `automatic` to a port that no `ip=` argument names.
    fn fall_back(&mut self, port: &Port, automatic: Option<Automatic>) {
        let is_unused = self
            .named
            .unused
            .iter()
            .any(|unused| unused.index == port.index);
        let profile = self.of(port);
        if !profile.has_address() && !is_unused {
            profile.automatic = automatic;
        }
    }
}

impl<'a> Profile<'a> {
    fn assign(&mut self, assignment: &'a Assignment) {
        self.mtu = self.mtu.max(assignment.mtu);
        if let Some(fixed) = &assignment.fixed {
            self.addresses.push((fixed.address, &fixed.name_servers));
            self.routes.extend(&fixed.routes);
        } else {
            let new = assignment.automatic;
            self.automatic = Some(self.automatic.unwrap_or(new).and(new));
        }
        self.routes.extend(&assignment.routes);
    }

    pub fn has_address(&self) -> bool {
        self.automatic.is_some() || !self.addresses.is_empty()
    }
}
