//! Gets one port's IPv6 address and servers from router advertisements and DHCPv6, and maintains
//! them for as long as the process runs. The code that waits for an address enforces the deadline.

use std::net::{IpAddr, Ipv6Addr, SocketAddrV6, UdpSocket};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use ipnet::IpNet;
use tracing::{debug, warn};

use glowplug_base::sys::{netlink, packet, wait};

use super::addressing::Addressing;
use super::advertisement::{Advertisement, SOLICITATION};
use super::assignment::Ipv6;
use super::dhcp6_message::{
    ALL_SERVERS, CLIENT_PORT, ClientMessage, INFORMATION_REQUEST, Lease, REBIND, RELEASE, RENEW,
    REQUEST, SERVER_PORT, SOLICIT, ServerMessage,
};
use super::leases::HeldLease;
use super::ports::Port;

const ALL_ROUTERS: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 2);
const FIRST_WAIT: Duration = Duration::from_secs(1);
const LONGEST_WAIT: Duration = Duration::from_secs(4);
/// How long to wait for one source before going on with what the other sources have provided.
const ROUND_TIMEOUT: Duration = Duration::from_secs(6);
const RELEASE_TIMEOUT: Duration = Duration::from_secs(2);

/// Calls `announce` whenever the port's addressing changes, after the change has been applied.
pub fn hold(
    port: &Port,
    mode: Ipv6,
    metric: u32,
    announce: impl Fn(&Addressing) -> Result<()>,
) -> Result<()> {
    let routers = packet::icmp6_on_interface(&port.name).context("listening for routers")?;
    let client = Client {
        socket: packet::udp6_on_interface(&port.name, CLIENT_PORT).context("DHCPv6")?,
        port,
    };
    let (mut information, mut announced) = (None, None);
    let mut router = ask_routers(&routers, port);
    for round in 0u64.. {
        // The first advertisement may come from a device that is not a default router, so keep
        // listening.
        if round > 0
            && let Some(advertisement) = await_advertisement(&routers, port, announced.is_none())
        {
            router.get_or_insert_default().add(advertisement);
        }
        let advertised = router.clone().unwrap_or_default();
        let wants_lease = mode == Ipv6::Leased || advertised.is_managed;
        if let Some(answer) = wants_lease.then(|| client.acquire()).flatten()
            && let Some(lease) = answer.lease
        {
            let current = addressing(
                IpAddr::from(lease.address).into(),
                &advertised,
                Some(&answer),
            );
            netlink::add_address(port.index, current.address, metric)
                .with_context(|| format!("adding the address {}", current.address))?;
            announce(&current)?;
            client.keep_renewing(answer, lease);
            warn!(
                "{}: the lease of {} has ended; requesting a new one",
                port.name, lease.address
            );
            netlink::remove_address(port.index, current.address).context("removing the address")?;
            announced = None;
            continue;
        }
        if (advertised.has_other_config || advertised.is_managed) && information.is_none() {
            information = client.ask(INFORMATION_REQUEST, None, ROUND_TIMEOUT, |_| true);
        }
        if router.is_none() || mode == Ipv6::Leased {
            continue;
        }
        // Wait for the kernel to finish duplicate address detection.
        wait::until(LONGEST_WAIT, || !port.ipv6_addresses().is_empty());
        let Some(&address) = port.ipv6_addresses().first() else {
            continue;
        };
        let current = addressing(address, &advertised, information.as_ref());
        if announced.replace(current.clone()).as_ref() != Some(&current) {
            announce(&current)?;
        }
        let is_complete = advertised.router.is_some() && !current.name_servers.is_empty();
        if is_complete && !wants_lease && advertised.has_other_config == information.is_some() {
            break;
        }
    }
    Ok(())
}

fn addressing(
    address: IpNet,
    router: &Advertisement,
    server: Option<&ServerMessage>,
) -> Addressing {
    let server = server.cloned().unwrap_or_default();
    let mut name_servers = server.name_servers;
    name_servers.retain(|name_server| !router.name_servers.contains(name_server));
    name_servers.extend(&router.name_servers);
    let route = router
        .router
        .map(|gateway| Addressing::default_route(gateway.into()));
    Addressing {
        address,
        routes: route.into_iter().collect(),
        name_servers,
        search: [server.search, router.search.clone()].concat(),
        time_servers: server.time_servers,
        mtu: None,
    }
}

/// Resends a message until `read` accepts a reply or `limit` expires.
fn send_until_reply<T>(
    socket: &UdpSocket,
    to: SocketAddrV6,
    limit: Duration,
    question: impl Fn(Duration) -> Vec<u8>,
    read: impl Fn(&[u8], Ipv6Addr) -> Option<T>,
) -> Option<T> {
    let (started, mut wait) = (Instant::now(), FIRST_WAIT);
    loop {
        let remaining = limit.checked_sub(started.elapsed())?;
        // Sending fails until the port has its link-local address.
        if socket.send_to(&question(started.elapsed()), to).is_ok() {
            wait = (wait * 2).min(LONGEST_WAIT);
        }
        let reply = packet::receive_matching_with_sender(
            socket,
            remaining.min(wait / 2),
            |bytes, sender| read(bytes, sender?),
        );
        if reply.is_some() {
            return reply;
        }
    }
}

fn ask_routers(socket: &UdpSocket, port: &Port) -> Option<Advertisement> {
    let to = SocketAddrV6::new(ALL_ROUTERS, 0, 0, port.index);
    let question = |_| SOLICITATION.to_vec();
    send_until_reply(socket, to, ROUND_TIMEOUT, question, Advertisement::parse)
}

/// Waits for another advertisement. At most one solicitation is sent, to avoid flooding a link that
/// has no router.
fn await_advertisement(socket: &UdpSocket, port: &Port, solicits: bool) -> Option<Advertisement> {
    if solicits {
        let to = SocketAddrV6::new(ALL_ROUTERS, 0, 0, port.index);
        let _ = socket.send_to(&SOLICITATION, to);
    }
    packet::receive_matching_with_sender(socket, ROUND_TIMEOUT, |bytes, sender| {
        Advertisement::parse(bytes, sender?)
    })
}

struct Client<'a> {
    socket: UdpSocket,
    port: &'a Port,
}

impl Client<'_> {
    fn ask(
        &self,
        kind: u8,
        earlier: Option<&ServerMessage>,
        limit: Duration,
        is_wanted: fn(&ServerMessage) -> bool,
    ) -> Option<ServerMessage> {
        let question = ClientMessage {
            kind,
            id: std::array::from_fn(|_| fastrand::u8(..)),
            mac: self.port.mac,
            earlier,
        };
        send_until_reply(
            &self.socket,
            SocketAddrV6::new(ALL_SERVERS, SERVER_PORT, 0, self.port.index),
            limit,
            |elapsed| question.to_bytes(elapsed),
            |bytes, _| question.parse_reply(bytes).filter(is_wanted),
        )
    }

    fn acquire(&self) -> Option<ServerMessage> {
        let has_lease = |answer: &ServerMessage| answer.lease.is_some();
        let offer = self.ask(SOLICIT, None, ROUND_TIMEOUT, has_lease)?;
        self.ask(REQUEST, Some(&offer), ROUND_TIMEOUT, has_lease)
    }

    fn track(&self, answer: &ServerMessage, address: Ipv6Addr) -> HeldLease {
        let (socket, port, answer) = (self.socket.try_clone(), self.port.clone(), answer.clone());
        HeldLease::new(port.index, address.into(), move || {
            let client = Client {
                socket: socket?,
                port: &port,
            };
            let reply = client.ask(RELEASE, Some(&answer), RELEASE_TIMEOUT, |_| true);
            reply.map(drop).ok_or(std::io::ErrorKind::TimedOut.into())
        })
    }

    /// Keeps renewing the lease, and returns once a renewal is refused or the lease expires.
    fn keep_renewing(&self, mut answer: ServerMessage, Lease { address, .. }: Lease) {
        while let Some(lease) = answer.lease.filter(|lease| lease.address == address) {
            let _held = self.track(&answer, address);
            std::thread::sleep(lease.renewal);
            let half = (lease.end - lease.renewal) / 2;
            // Near the end of the lease, REBIND lets any server extend it.
            let mut tries = [RENEW, REBIND].into_iter();
            let renewed = tries.find_map(|kind| self.ask(kind, Some(&answer), half, |_| true));
            answer = renewed.unwrap_or_default();
            if answer.lease.is_some() {
                debug!("{}: renewed the lease of {address}", self.port.name);
            }
        }
    }
}
