//! Adds a virtual address to a network interface, announces it, and removes it.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddrV6};

use anyhow::{Context, Result};
use ipnet::IpNet;
use nix::errno::Errno;
use nix::ifaddrs::{InterfaceAddress, getifaddrs};
use nix::net::if_::InterfaceFlags;
use nix::sys::socket::SockaddrStorage;

use glowplug_base::sys::{host, netlink, packet};

const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);

#[derive(PartialEq, Eq)]
pub struct Interface {
    pub name: String,
    index: u32,
    mac: [u8; 6],
}

fn ip_of(address: Option<&SockaddrStorage>) -> Option<IpAddr> {
    let ipv4 = address?.as_sockaddr_in().map(|address| address.ip().into());
    ipv4.or(address?
        .as_sockaddr_in6()
        .map(|address| address.ip().into()))
}

fn network_of(entry: &InterfaceAddress) -> Option<IpNet> {
    IpNet::with_netmask(
        ip_of(entry.address.as_ref())?,
        ip_of(entry.netmask.as_ref())?,
    )
    .ok()
}

impl Interface {
    /// Finds the interface whose subnet has `address`. An address from DHCPv6 or a routed host has
    /// no subnet, so an interface also counts if it has such an address and leads to `address`.
    pub fn for_address(address: IpAddr) -> Result<Self> {
        let mut entries = Vec::from_iter(getifaddrs().context("listing the network interfaces")?);
        entries.retain(|entry| entry.flags.contains(InterfaceFlags::IFF_RUNNING));
        let networks = || {
            let networks = entries
                .iter()
                .filter_map(|entry| Some((entry, network_of(entry)?)));
            networks.filter(|(_, network)| network.addr() != address)
        };
        let has_subnet = |(_, network): &(_, IpNet)| network.contains(&address);
        let source = host::source_address(address);
        // Once the address is here, the route to it starts from the address itself.
        let is_routed_host = |entry: &&InterfaceAddress| {
            network_of(entry).is_some_and(|network| {
                Some(network.addr()) == source && network.prefix_len() == network.max_prefix_len()
            })
        };
        let on_network = (networks().find(has_subnet).map(|(entry, _)| entry))
            .or_else(|| entries.iter().find(is_routed_host));
        let with_mac = |name: &String| {
            let mut namesakes = entries.iter().filter(|entry| entry.interface_name == *name);
            let link = namesakes.find_map(|entry| entry.address.as_ref()?.as_link_addr())?;
            Some(Self {
                name: name.clone(),
                index: link.ifindex().try_into().ok()?,
                mac: link.addr()?,
            })
        };
        on_network
            .and_then(|entry| with_mac(&entry.interface_name))
            .context("no connected interface of this controller is on that subnet")
    }

    /// Adds the address, or restarts its lifetime. The kernel removes it after `seconds`.
    pub fn add(&self, address: IpAddr, seconds: u32) -> Result<()> {
        netlink::add_expiring_address(self.index, address.into(), seconds)
            .with_context(|| format!("adding it to {}", self.name))
    }

    pub fn remove(&self, address: IpAddr) -> Result<()> {
        let is_gone =
            |code: i32| [Errno::EADDRNOTAVAIL, Errno::ENODEV].contains(&Errno::from_raw(code));
        match netlink::remove_address(self.index, address.into()) {
            Err(error) if error.raw_os_error().is_some_and(is_gone) => Ok(()),
            removed => removed.with_context(|| format!("removing it from {}", self.name)),
        }
    }

    /// Tells the neighbours that the address is now here. They would otherwise keep sending to the
    /// old holder for half a minute.
    pub fn announce(&self, address: IpAddr) -> Result<()> {
        let send = || match address {
            IpAddr::V4(address) => {
                packet::Socket::arp(self.index)?.broadcast(&gratuitous_arp(address, self.mac))
            }
            IpAddr::V6(address) => {
                let everyone = SocketAddrV6::new(ALL_NODES, 0, 0, self.index);
                let message = neighbour_advertisement(address, self.mac);
                packet::icmp6_on_interface(&self.name)?
                    .send_to(&message, everyone)
                    .map(drop)
            }
        };
        send().with_context(|| format!("announcing it on {}", self.name))
    }
}

/// Builds an ARP request that has the address as both its sender and its target (RFC 5227).
fn gratuitous_arp(address: Ipv4Addr, mac: [u8; 6]) -> Vec<u8> {
    // The header gives Ethernet and IPv4, the lengths of their addresses, and the operation.
    const REQUEST: [u8; 8] = [0, 1, 8, 0, 6, 4, 0, 1];
    [
        &REQUEST[..],
        &mac,
        &address.octets(),
        &[0; 6],
        &address.octets(),
    ]
    .concat()
}

/// Builds an unsolicited advertisement (RFC 4861). The kernel fills in its checksum.
fn neighbour_advertisement(address: Ipv6Addr, mac: [u8; 6]) -> Vec<u8> {
    const ADVERTISEMENT: u8 = 136;
    const OVERRIDE: u8 = 0x20;
    const TARGET_MAC_OPTION: [u8; 2] = [2, 1];
    let header = [ADVERTISEMENT, 0, 0, 0, OVERRIDE, 0, 0, 0];
    [&header[..], &address.octets(), &TARGET_MAC_OPTION, &mac].concat()
}
