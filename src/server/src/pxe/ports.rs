//! Opens the sockets of proxy DHCP and TFTP, and chooses the address that firmware is sent to.

use std::net::{IpAddr, Ipv4Addr, SocketAddrV4};

use anyhow::{Context, Result, ensure};
use socket2::{Domain, Socket, Type};
use tokio::net::UdpSocket;
use tracing::warn;

use glowplug_installer::net::dhcp_message::SERVER_PORT;

use super::relays::RelaySocket;
use crate::resolver;

/// The port on which firmware asks for the boot file, once it has an address.
const BOOT_SERVER_PORT: u16 = 4011;
const TFTP_PORT: u16 = 69;

pub struct Interface {
    name: String,
    addresses: Vec<Ipv4Addr>,
}

pub struct Ports {
    pub(super) address: Ipv4Addr,
    /// This socket receives only broadcasts, so that a DHCP server on this machine still gets its
    /// renewals.
    pub(super) discovery: UdpSocket,
    pub(super) relays: Option<RelaySocket>,
    pub(super) boot_server: UdpSocket,
    pub(super) tftp: UdpSocket,
}

impl Interface {
    pub fn find(name: &str) -> Result<Self> {
        // An address with a label, such as eth0:1, is listed under that label.
        let addresses: Vec<_> = nix::ifaddrs::getifaddrs()?
            .filter(|entry| {
                entry.interface_name == name || entry.interface_name.split(':').next() == Some(name)
            })
            .filter_map(|entry| Some(entry.address?.as_sockaddr_in()?.ip()))
            .collect();
        ensure!(
            !addresses.is_empty(),
            "there is no interface {name} with an IPv4 address; `ip address` lists them"
        );
        Ok(Self {
            name: name.to_owned(),
            addresses,
        })
    }

    /// Returns the address that `server_address` names, or else the interface's first.
    fn choose_address(&self, server_address: &str) -> Result<Ipv4Addr> {
        let first = self.addresses[0];
        if self.addresses.len() == 1 {
            return Ok(first);
        }
        let named = resolver::resolve_all(vec![server_address.to_owned()])?.concat();
        let mut addresses = self.addresses.iter().copied();
        let chosen = addresses.find(|&address| named.contains(&IpAddr::V4(address)));
        Ok(chosen.unwrap_or_else(|| {
            warn!(
                "server_address ({server_address}) is none of the addresses of {}, so PXE firmware is sent to the first one, {first}",
                self.name
            );
            first
        }))
    }

    pub fn bind(&self, server_address: &str) -> Result<Ports> {
        let address = self.choose_address(server_address)?;
        let bind = |host: Ipv4Addr, port: u16| {
            let bind = || {
                let socket = Socket::new(Domain::IPV4, Type::DGRAM, None)?;
                if host.is_broadcast() {
                    socket.set_reuse_address(true)?;
                    socket.set_broadcast(true)?;
                    socket.bind_device(Some(self.name.as_bytes()))?;
                }
                socket.set_nonblocking(true)?;
                socket.bind(&SocketAddrV4::new(host, port).into())?;
                UdpSocket::from_std(socket.into())
            };
            bind().with_context(|| {
                format!("listening on UDP port {port}, which must be free and may need root")
            })
        };
        Ok(Ports {
            address,
            discovery: bind(Ipv4Addr::BROADCAST, SERVER_PORT)?,
            boot_server: bind(address, BOOT_SERVER_PORT)?,
            tftp: bind(address, TFTP_PORT)?,
            relays: RelaySocket::open(address)
                .inspect_err(|error| {
                    warn!("requests from DHCP relays get no answer, which needs the capability CAP_NET_RAW: {error}")
                })
                .ok(),
        })
    }
}
