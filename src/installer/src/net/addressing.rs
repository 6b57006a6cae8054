//! A port's IP address and related settings, whether leased or static.

use std::fmt;
use std::net::IpAddr;

use anyhow::{Context, Result};
use ipnet::IpNet;
use tracing::warn;

use glowplug_base::sys::netlink;

/// A destination network and its router. The router is `None` if the destination is on the link.
pub type Route = (IpNet, Option<IpAddr>);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Addressing {
    pub address: IpNet,
    pub routes: Vec<Route>,
    pub name_servers: Vec<IpAddr>,
    pub search: Vec<String>,
    pub time_servers: Vec<IpAddr>,
    pub mtu: Option<u32>,
}

impl Addressing {
    pub fn default_route(router: IpAddr) -> Route {
        (IpNet::new_assert(router, 0).trunc(), Some(router))
    }

    pub fn gateway(&self) -> Option<IpAddr> {
        self.routes.iter().find_map(|(_, router)| *router)
    }

    /// Configures the port with this `index`. An `mtu` from the user overrides the MTU from a
    /// lease.
    pub fn apply(&self, index: u32, metric: u32, mtu: Option<u32>) -> Result<()> {
        if let Some(mtu) = mtu.or(self.mtu)
            && let Err(error) = netlink::set_up(index, Some(mtu))
        {
            warn!("the port rejected the MTU {mtu}: {error}");
        }
        netlink::add_address(index, self.address, metric)
            .with_context(|| format!("adding the address {}", self.address))?;
        self.add_routes(&self.routes, index, metric)
    }

    /// Adds those `routes` that are in the same address family as this address.
    pub fn add_routes(&self, routes: &[Route], index: u32, metric: u32) -> Result<()> {
        let is_same_family =
            |route: &&Route| route.0.addr().is_ipv4() == self.address.addr().is_ipv4();
        for &(destination, router) in routes.iter().filter(is_same_family) {
            // Some servers mark an on-link route by giving the client's own address as the router.
            netlink::add_route(
                index,
                destination,
                router.filter(|&router| router != self.address.addr()),
                metric,
            )
            .with_context(|| format!("adding the route to {destination}"))?;
        }
        Ok(())
    }
}

impl fmt::Display for Addressing {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "address {}", self.address)?;
        let mut routers = self
            .routes
            .iter()
            .filter(|(destination, _)| destination.prefix_len() == 0)
            .filter_map(|(_, router)| *router);
        routers.try_for_each(|router| write!(out, ", gateway {router}"))?;
        (self.name_servers.iter()).try_for_each(|server| write!(out, ", DNS {server}"))?;
        (self.search.iter()).try_for_each(|domain| write!(out, ", search {domain}"))
    }
}
