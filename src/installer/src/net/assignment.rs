//! Describes how one port gets its address.

use super::addressing::{Addressing, Route};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Assignment {
    pub port: Option<String>,
    pub fixed: Option<Addressing>,
    /// The automatic methods, which apply only if `fixed` is `None`.
    pub automatic: Automatic,
    pub mtu: Option<u32>,
    pub host_name: Option<String>,
    /// The routes from `rd.route=` arguments.
    pub routes: Vec<Route>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Automatic {
    pub ipv4: bool,
    pub ipv6: Option<Ipv6>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Ipv6 {
    /// Use SLAAC, DHCPv6 or both, as the router advertises.
    Advertised,
    /// Use a DHCPv6 lease, regardless of what the router advertises.
    Leased,
}

impl Default for Automatic {
    fn default() -> Self {
        Self {
            ipv4: true,
            ipv6: None,
        }
    }
}

impl Automatic {
    pub const EITHER: Self = Self {
        ipv4: true,
        ipv6: Some(Ipv6::Advertised),
    };

    /// Parses one `ip=` method, or a comma-separated list of methods.
    pub fn parse(methods: &str) -> Option<Self> {
        let parse_method = |method: &str| {
            let (ipv4, ipv6) = match &*method.to_ascii_lowercase() {
                "dhcp" | "dhcp4" | "single-dhcp" | "on" | "any" => (true, None),
                "auto6" | "either6" => (false, Some(Ipv6::Advertised)),
                "dhcp6" => (false, Some(Ipv6::Leased)),
                _ => return None,
            };
            Some(Self { ipv4, ipv6 })
        };
        let all: Option<Vec<_>> = methods.split(',').map(parse_method).collect();
        all?.into_iter().reduce(Self::and)
    }

    pub fn and(self, other: Self) -> Self {
        Self {
            ipv4: self.ipv4 || other.ipv4,
            ipv6: self.ipv6.max(other.ipv6),
        }
    }
}

impl Assignment {
    pub fn automatic(automatic: Automatic) -> Self {
        Self {
            automatic,
            ..Self::default()
        }
    }

    pub fn has_ipv4(&self) -> bool {
        (self.fixed.as_ref()).map_or(self.automatic.ipv4, |fixed| fixed.address.addr().is_ipv4())
    }

    /// Whether this assignment can give the port an address in the route's address family.
    pub fn can_carry(&self, (destination, _): &Route) -> bool {
        match &self.fixed {
            _ if destination.addr().is_ipv4() => self.has_ipv4(),
            Some(_) => !self.has_ipv4(),
            None => self.automatic.ipv6.is_some(),
        }
    }
}
