//! Gets one port its IPv6 address and servers, from the router and from DHCPv6, and keeps them for
//! as long as the process lives. Whoever waits for them has the deadline.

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
    ALL_SERVERS, Answer, CLIENT_PORT, INFORMATION_REQUEST, Lease, Question, REBIND, RENEW, REQUEST,
    SERVER_PORT, SOLICIT,
};
use super::ports::Port;

const ALL_ROUTERS: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 2);
const FIRST_WAIT: Duration = Duration::from_secs(1);
const LONGEST_WAIT: Duration = Duration::from_secs(4);
/// How long one source is tried before what the others have given is used.
const ROUND: Duration = Duration::from_secs(6);

/// Calls `announce` whenever the port's addressing has changed. It is in force by then.
pub fn hold(
    port: &Port,
    wish: Ipv6,
    metric: u32,
    announce: impl Fn(&Addressing) -> Result<()>,
) -> Result<()> {
    let routers = packet::icmp6_on_port(&port.name).context("listening for routers")?;
    let client = Client {
        socket: packet::udp6_on_port(&port.name, CLIENT_PORT).context("DHCPv6")?,
        port,
    };
    let (mut information, mut announced) = (None, None);
    let mut router = ask_routers(&routers, port);
    for round in 0u64.. {
        // The first to answer may be a device that routes nothing.
        if round > 0
            && let Some(more) = hear_more(&routers, port, announced.is_none())
        {
            router.get_or_insert_default().add(more);
        }
        let heard = router.clone().unwrap_or_default();
        let wants_lease = wish == Ipv6::Leased || heard.is_managed;
        if let Some(answer) = wants_lease.then(|| client.acquire()).flatten()
            && let Some(lease) = answer.lease
        {
            let own = addressing(IpAddr::from(lease.address).into(), &heard, Some(&answer));
            netlink::add_address(port.index, own.address, metric)
                .with_context(|| format!("adding the address {}", own.address))?;
            announce(&own)?;
            client.keep(answer, lease);
            warn!(
                "{}: the lease of {} has ended; asking for another",
                port.name, lease.address
            );
            netlink::remove_address(port.index, own.address).context("giving up the address")?;
            announced = None;
            continue;
        }
        if (heard.has_more || heard.is_managed) && information.is_none() {
            information = client.ask(INFORMATION_REQUEST, None, ROUND, |_| true);
        }
        if router.is_none() || wish == Ipv6::Leased {
            continue;
        }
        // The kernel first makes sure that nobody else has the address.
        wait::until(LONGEST_WAIT, || !port.ipv6_addresses().is_empty());
        let Some(&address) = port.ipv6_addresses().first() else {
            continue;
        };
        let own = addressing(address, &heard, information.as_ref());
        if announced.replace(own.clone()).as_ref() != Some(&own) {
            announce(&own)?;
        }
        let is_whole = heard.router.is_some() && !own.name_servers.is_empty();
        if is_whole && !wants_lease && heard.has_more == information.is_some() {
            break;
        }
    }
    Ok(())
}

fn addressing(address: IpNet, router: &Advertisement, server: Option<&Answer>) -> Addressing {
    let server = server.cloned().unwrap_or_default();
    let mut name_servers = server.name_servers;
    name_servers.retain(|own| !router.name_servers.contains(own));
    name_servers.extend(&router.name_servers);
    let route = router.router.map(|it| Addressing::default_route(it.into()));
    Addressing {
        address,
        routes: route.into_iter().collect(),
        name_servers,
        search: [server.search, router.search.clone()].concat(),
        time_servers: server.time_servers,
        mtu: None,
    }
}

/// Sends until `read` makes something of an answer, or the time is up.
fn repeat<T>(
    socket: &UdpSocket,
    to: SocketAddrV6,
    limit: Duration,
    question: impl Fn(Duration) -> Vec<u8>,
    read: impl Fn(&[u8], Ipv6Addr) -> Option<T>,
) -> Option<T> {
    let (started, mut wait) = (Instant::now(), FIRST_WAIT);
    loop {
        let left = limit.checked_sub(started.elapsed())?;
        // Sending fails until the port has its link-local address.
        if socket.send_to(&question(started.elapsed()), to).is_ok() {
            wait = (wait * 2).min(LONGEST_WAIT);
        }
        let found = packet::await_sender(socket, left.min(wait / 2), |bytes, sender| {
            read(bytes, sender?)
        });
        if found.is_some() {
            return found;
        }
    }
}

fn ask_routers(socket: &UdpSocket, port: &Port) -> Option<Advertisement> {
    let to = SocketAddrV6::new(ALL_ROUTERS, 0, 0, port.index);
    let question = |_| SOLICITATION.to_vec();
    repeat(socket, to, ROUND, question, Advertisement::parse)
}

/// With one solicitation at most, so as not to flood a link that has no router.
fn hear_more(socket: &UdpSocket, port: &Port, solicits: bool) -> Option<Advertisement> {
    if solicits {
        let to = SocketAddrV6::new(ALL_ROUTERS, 0, 0, port.index);
        let _ = socket.send_to(&SOLICITATION, to);
    }
    packet::await_sender(socket, ROUND, |bytes, sender| {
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
        earlier: Option<&Answer>,
        limit: Duration,
        is_wanted: fn(&Answer) -> bool,
    ) -> Option<Answer> {
        let question = Question {
            kind,
            id: std::array::from_fn(|_| fastrand::u8(..)),
            mac: self.port.mac,
            earlier,
        };
        repeat(
            &self.socket,
            SocketAddrV6::new(ALL_SERVERS, SERVER_PORT, 0, self.port.index),
            limit,
            |elapsed| question.to_bytes(elapsed),
            |bytes, _| question.answer(bytes).filter(is_wanted),
        )
    }

    fn acquire(&self) -> Option<Answer> {
        let has_lease = |answer: &Answer| answer.lease.is_some();
        let offer = self.ask(SOLICIT, None, ROUND, has_lease)?;
        self.ask(REQUEST, Some(&offer), ROUND, has_lease)
    }

    /// Returns once the lease was refused or has run out.
    fn keep(&self, mut answer: Answer, Lease { address, .. }: Lease) {
        while let Some(lease) = answer.lease.filter(|lease| lease.address == address) {
            std::thread::sleep(lease.renewal);
            let half = (lease.end - lease.renewal) / 2;
            // Towards the end, any server may extend it.
            let mut tries = [RENEW, REBIND].into_iter();
            let renewed = tries.find_map(|kind| self.ask(kind, Some(&answer), half, |_| true));
            answer = renewed.unwrap_or_default();
            if answer.lease.is_some() {
                debug!("{}: renewed the lease of {address}", self.port.name);
            }
        }
    }
}
