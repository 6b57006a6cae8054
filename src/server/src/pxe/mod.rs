//! `--proxy-dhcp`: tells PXE firmware where to boot from, alongside the site's own DHCP server, and
//! serves it a boot loader. It assigns no addresses.

mod dhcp;
pub mod loaders;
mod tftp;

use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::sync::Arc;

use anyhow::{Context, Result};
use socket2::{Domain, Socket, Type};
use tokio::net::UdpSocket;
use tracing::{debug, info};

use glowplug_base::text;
use glowplug_installer::net::dhcp_message::{CLIENT_PORT, SERVER_PORT};

use super::fleet::Fleet;
use super::iso;
use super::shared::Server;
use super::store::machines;
use dhcp::{BootRequest, Firmware};

/// The port on which firmware asks for the boot file, once it has an address.
const BOOT_SERVER_PORT: u16 = 4011;
const TFTP_PORT: u16 = 69;

pub struct Ports {
    address: Ipv4Addr,
    discovery: UdpSocket,
    boot_server: UdpSocket,
    tftp: UdpSocket,
}

impl Ports {
    pub fn bind(interface: &str) -> Result<Self> {
        let mut entries =
            nix::ifaddrs::getifaddrs()?.filter(|entry| entry.interface_name == interface);
        let address = entries.find_map(|entry| Some(entry.address?.as_sockaddr_in()?.ip()));
        let address = address.with_context(|| {
            format!(
                "there is no interface {interface} with an IPv4 address; `ip address` lists them"
            )
        })?;
        let bind = |host: Ipv4Addr, port: u16| {
            let bind = || {
                let socket = Socket::new(Domain::IPV4, Type::DGRAM, None)?;
                if host.is_broadcast() {
                    socket.set_reuse_address(true)?;
                    socket.set_broadcast(true)?;
                    socket.bind_device(Some(interface.as_bytes()))?;
                }
                socket.set_nonblocking(true)?;
                socket.bind(&SocketAddrV4::new(host, port).into())?;
                UdpSocket::from_std(socket.into())
            };
            bind().with_context(|| {
                format!("listening on UDP port {port}, which must be free and may need root")
            })
        };
        Ok(Self {
            address,
            // This socket receives only broadcasts, so that a DHCP server on this machine still
            // gets its renewals.
            discovery: bind(Ipv4Addr::BROADCAST, SERVER_PORT)?,
            boot_server: bind(address, BOOT_SERVER_PORT)?,
            tftp: bind(address, TFTP_PORT)?,
        })
    }

    pub fn start(self, server: &Arc<Server>) {
        info!("answering PXE firmware as {}", self.address);
        let fleet = server.fleet();
        if (fleet.cluster.machines.iter()).any(|machine| machine.provisioning.secure_boot) {
            info!(
                "GRUB ignores proxy DHCP, so for secure_boot the DHCP server must give {} as next-server",
                self.address
            );
        }
        tokio::spawn(answer(server.clone(), self.discovery, self.address, true));
        tokio::spawn(answer(
            server.clone(),
            self.boot_server,
            self.address,
            false,
        ));
        tokio::spawn(tftp::serve(server.clone(), self.tftp, self.address));
    }
}

async fn answer(
    server: Arc<Server>,
    socket: UdpSocket,
    server_address: Ipv4Addr,
    is_discovery: bool,
) {
    let mut buffer = [0; 1500];
    loop {
        let Ok((count, from)) = socket.recv_from(&mut buffer).await else {
            continue;
        };
        let Some(request) = BootRequest::parse(&buffer[..count], is_discovery) else {
            continue;
        };
        let fleet = server.fleet();
        if fleet.with_mac(request.mac).is_none() {
            server.record_unknown(request.mac, from.ip());
            if !fleet.takes_inventory {
                continue;
            }
        }
        let to = match is_discovery {
            true => SocketAddr::from((Ipv4Addr::BROADCAST, CLIENT_PORT)),
            false => from,
        };
        match boot_file(&server, &fleet, &request)
            .and_then(|file| request.answer(server_address, &file))
        {
            Some(answer) => drop(socket.send_to(&answer, to).await),
            None => debug!("there is no loader for the firmware of {}", request.mac),
        }
    }
}

/// Chooses the file that the firmware should boot. iPXE is preferred wherever it can run, because
/// it is the fastest and can boot any installer.
fn boot_file(server: &Server, fleet: &Fleet, request: &BootRequest) -> Option<String> {
    let (endpoint, listed) = (&fleet.cluster.endpoint, fleet.with_mac(request.mac));
    let provisioning = listed.map(|(machine, _)| &machine.provisioning);
    let is_secure = provisioning.map_or(fleet.cluster.secure_boot, |provisioning| {
        provisioning.secure_boot
    });
    let ipxe = |name: &str| server.loaders.ipxe(name).map(|_| name.to_owned());
    // Only iPXE can send a machine straight on to its disk. With any other loader, a machine that
    // should boot from its disk gets no answer.
    let wants_glowplug = || {
        let record = listed.and_then(|(_, id)| server.store.read(|db| machines::get(db, id)).ok());
        record.is_none_or(|record| !record.boots_from_disk(text::unix_now()))
            && provisioning.is_none_or(|provisioning| provisioning.boots_glowplug())
    };
    let for_uefi = |architecture| ipxe(loaders::uefi(architecture)).filter(|_| !is_secure);
    match request.firmware()? {
        Firmware::Ipxe => Some(format!("{endpoint}/boot.ipxe")),
        Firmware::Bios => ipxe(loaders::BIOS),
        Firmware::Uefi(architecture) => for_uefi(architecture)
            .or_else(|| (server.loaders.shim(architecture)).filter(|_| wants_glowplug())),
        Firmware::Http(architecture) => match iso::path(architecture) {
            path if server.assets.folder.join(&path).exists() && wants_glowplug() => {
                Some(format!("{endpoint}/assets/{path}"))
            }
            _ => Some(format!("{endpoint}/loaders/{}", for_uefi(architecture)?)),
        },
    }
}
