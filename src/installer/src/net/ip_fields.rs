//! Splits the value of `ip=` into its fields.

use anyhow::{Context, Result, ensure};

use super::addressing::Addressing;
use super::syntax::{self, address, with_mask};

/// The value of `ip=`: either METHOD, or PORT:METHOD[:MTU], or the long form,
/// `ADDRESS:PEER:GATEWAY:MASK:NAME:PORT:METHOD[:MTU | :DNS[:DNS[:NTP]]]`.
pub struct IpFields<'a> {
    all: Vec<&'a str>,
    pub address: &'a str,
    prefix: Option<&'a str>,
    pub is_long: bool,
    method_index: usize,
}

const PEER: usize = 1;
pub const GATEWAY: usize = 2;
pub const MASK: usize = 3;
pub const HOST_NAME: usize = 4;

impl<'a> IpFields<'a> {
    pub fn split(value: &'a str) -> Self {
        let all = syntax::fields(value);
        let (address, prefix) = all[0]
            .split_once('/')
            .map_or((all[0], None), |(address, prefix)| (address, Some(prefix)));
        let is_long = all.len() >= 4 && (all[0].is_empty() || syntax::address(address).is_ok());
        let method_index = if is_long { 6 } else { all.len().min(2) - 1 };
        Self {
            all,
            address,
            prefix,
            is_long,
            method_index,
        }
    }

    fn get(&self, index: usize) -> Option<&'a str> {
        self.all
            .get(index)
            .copied()
            .filter(|field| !field.is_empty())
    }

    /// Returns a field that exists only in the long form.
    pub fn long(&self, index: usize) -> Option<&'a str> {
        self.get(index).filter(|_| self.is_long)
    }

    pub fn method(&self) -> Option<&'a str> {
        self.get(self.method_index)
    }

    pub fn port(&self) -> Option<&'a str> {
        self.get(self.method_index.checked_sub(1)?)
    }

    /// Parses the fields after the method, which hold either servers or an MTU.
    pub fn servers(&self, mtu: &mut Option<u32>) -> Result<Addressing> {
        const EXPECTED: &str = "expected an MTU or name servers after the method; IPv6 goes in brackets, and a MAC address cannot be set";
        let mut servers = Addressing::default();
        let rest = self.all.iter().skip(self.method_index + 1).enumerate();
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

    pub fn fixed(&self, servers: Addressing) -> Result<Addressing> {
        ensure!(
            self.get(PEER).is_none() || self.get(GATEWAY).is_some(),
            "a peer address is not supported; give a gateway"
        );
        let ip = address(self.address)?;
        let gateway = self.get(GATEWAY).map(address).transpose()?;
        ensure!(
            gateway.is_none_or(|gateway| gateway.is_ipv4() == ip.is_ipv4()),
            "the address and the gateway are of different families"
        );
        Ok(Addressing {
            address: with_mask(ip, self.get(MASK).or(self.prefix))?,
            routes: gateway.map(Addressing::default_route).into_iter().collect(),
            ..servers
        })
    }
}
