//! `--proxy-dhcp`: tells PXE firmware where to boot from, alongside the site's own DHCP server, and
//! serves it a boot loader. It assigns no addresses.

mod boot_file;
mod dhcp;
pub mod loaders;
mod ports;
mod relays;
mod tftp;

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;

use tokio::net::UdpSocket;
use tracing::{debug, info};

use glowplug_base::mac::Mac;
use glowplug_base::text;
use glowplug_installer::net::dhcp_message::{CLIENT_PORT, SERVER_PORT};

use super::shared::Server;
use super::store::events::{self, EventKind};
use super::store::machines::{self, Record};
use boot_file::Unanswered;
use dhcp::BootRequest;
pub use ports::{Interface, Ports};
use relays::RelaySocket;

/// How a machine's problem begins if proxy DHCP recorded it.
const UNANSWERED: &str = "its network boot got no answer: ";
const MAX_PACKET_BYTES: usize = 1500;

pub fn start(server: &Arc<Server>, ports: Ports) {
    let address = ports.address;
    info!("answering PXE firmware as {address}");
    let fleet = server.fleet();
    if (fleet.cluster.machines.iter()).any(|machine| machine.provisioning.secure_boot) {
        info!(
            "GRUB ignores proxy DHCP, so for secure_boot the DHCP server must give {address} as next-server"
        );
    }
    let proxy = || Proxy {
        server: server.clone(),
        address,
    };
    tokio::spawn(proxy().serve(ports.discovery, true));
    tokio::spawn(proxy().serve(ports.boot_server, false));
    if let Some(relays) = ports.relays {
        tokio::spawn(proxy().serve_relays(relays));
    }
    tokio::spawn(tftp::serve(server.clone(), ports.tftp, address));
}

struct Proxy {
    server: Arc<Server>,
    /// The address that firmware is sent to.
    address: Ipv4Addr,
}

impl Proxy {
    async fn serve(self, socket: UdpSocket, is_discovery: bool) {
        let mut buffer = [0; MAX_PACKET_BYTES];
        loop {
            let Ok((count, from)) = socket.recv_from(&mut buffer).await else {
                continue;
            };
            let Some(request) = BootRequest::parse(&buffer[..count], is_discovery) else {
                continue;
            };
            // Firmware that asks on port 4011 has an address, so that answer needs no relay.
            let to = match request.relay {
                _ if !is_discovery => from,
                Some(relay) => SocketAddr::from((relay, SERVER_PORT)),
                None => SocketAddr::from((Ipv4Addr::BROADCAST, CLIENT_PORT)),
            };
            let socket = &socket;
            let send = |answer: Vec<u8>| async move { socket.send_to(&answer, to).await };
            self.answer(&request, from.ip(), send).await;
        }
    }

    async fn serve_relays(self, socket: RelaySocket) {
        let mut buffer = [0; MAX_PACKET_BYTES];
        loop {
            let message = socket.receive(&mut buffer).await;
            if let Some(request) = message.and_then(|message| BootRequest::parse(message, true))
                && let Some(relay) = request.relay
            {
                let socket = &socket;
                let send = |answer: Vec<u8>| async move { socket.send(&answer, relay).await };
                self.answer(&request, relay.into(), send).await;
            }
        }
    }

    async fn answer<Sent: Future<Output = std::io::Result<usize>>>(
        &self,
        request: &BootRequest,
        from: IpAddr,
        send: impl FnOnce(Vec<u8>) -> Sent,
    ) {
        let (server, fleet) = (&self.server, self.server.fleet());
        let (machine, id) = fleet.with_mac(request.mac).unzip();
        if machine.is_none() {
            server.record_unknown(request.mac, from);
            if !fleet.takes_inventory {
                return;
            }
        }
        let record = id.and_then(|id| server.store.read(|db| machines::get(db, id)).ok());
        let boots_from_disk =
            (record.as_ref()).is_some_and(|record| record.boots_from_disk(text::unix_now()));
        let answer =
            boot_file::choose(server, &fleet, machine, boots_from_disk, request).and_then(|file| {
                request
                    .answer(self.address, &file)
                    .ok_or(Unanswered::LongUrl)
            });
        let outcome = match answer {
            Ok(answer) => send(answer).await.map(drop).map_err(Unanswered::NotSent),
            Err(reason) => Err(reason),
        };
        match (machine.zip(record), outcome) {
            (Some((_, record)), Ok(())) => clear_problem(server, &record),
            (_, Ok(()) | Err(Unanswered::BootsFromDisk)) => {}
            (Some((machine, record)), Err(reason)) => {
                record_problem(server, &record, machine.mac, &reason)
            }
            (None, Err(reason)) => debug!("{} gets no answer: {reason}", request.mac),
        }
    }
}

/// Records why a listed machine got no answer, as an event, which the log shows too. If the machine
/// awaits its install, that also becomes its problem. Firmware repeats its request, and anyone can
/// send one, so the writes are limited.
fn record_problem(server: &Server, record: &Record, mac: Mac, reason: &Unanswered) {
    let (id, problem) = (record.id, format!("{UNANSWERED}{reason}"));
    if record.problem.as_ref() == Some(&problem) || !server.unanswered_boots.allows(mac) {
        return;
    }
    server.store.write_best_effort(move |db| {
        events::record(db, id, EventKind::Boot, &problem)?;
        machines::change(db, id, |record| {
            let now = text::unix_now();
            if !record.boots_from_disk(now) {
                (record.problem, record.heard_at) = (Some(problem), Some(now));
            }
        })
    });
}

/// Firmware may try several ways to boot, and one that gets an answer is enough.
fn clear_problem(server: &Server, record: &Record) {
    let is_ours = |problem: &str| problem.starts_with(UNANSWERED);
    if record.problem.as_deref().is_some_and(is_ours) {
        let id = record.id;
        server.store.write_best_effort(move |db| {
            machines::change(db, id, |record| {
                record.problem.take_if(|problem| is_ours(problem));
            })
        });
    }
}
