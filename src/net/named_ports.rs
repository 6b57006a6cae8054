//! Finds the ports that the kernel arguments name, and makes their VLANs.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tracing::warn;

use super::plan::{Assignment, NetworkPlan, Vlan};
use super::ports::{self, Port};
use crate::sys::{netlink, wait};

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
    /// Each VLAN, its own port, and the port below it.
    pub vlans: Vec<(Vlan, Port, Port)>,
    pub unused: Vec<Port>,
}

impl NamedPorts {
    /// Without `drivers`, every port is there already, and no VLAN is made.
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
        for vlan in &plan.vlans {
            let parent = search.named(&vlan.parent)?;
            let own = if let Some(drivers) = drivers {
                drivers.load("8021q");
                netlink::set_up(parent.index, None)?;
                netlink::add_vlan(&vlan.name, parent.index, vlan.id)
                    .with_context(|| format!("making the VLAN {}", vlan.name))?;
                search.named(&vlan.name)?
            } else {
                parent.unmade_vlan(&vlan.name, found.vlans.len() as u32)
            };
            found.vlans.push((vlan.clone(), own, parent));
        }
        for assignment in &plan.assignments {
            let port = match (&assignment.port, &found.vlans[..], plan.boot_mac) {
                (Some(name), vlans, _) => match vlans.iter().find(|own| own.0.name == *name) {
                    Some((_, port, _)) => port.clone(),
                    None => search.named(name)?,
                },
                (None, [(_, only, _)], _) => only.clone(),
                (None, _, Some(mac)) => search.named(&mac.to_string())?,
                (None, ..) => search.only()?,
            };
            found.assignments.push((port, assignment.clone()));
        }
        for name in &plan.unused {
            match search.named(name) {
                Ok(port) => found.unused.push(port),
                Err(_) => warn!("there is no port {name}"),
            }
        }
        Ok(found)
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
            "ip= names no port, and the machine has not exactly one",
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
