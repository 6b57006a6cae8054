//! Gets a DHCP lease on one port, and renews it for as long as the process runs.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tracing::{debug, warn};

use glowplug_base::sys::{netlink, packet};

use super::addressing::Addressing;
use super::dhcp_message::{
    self as message, ACK, CLIENT_PORT, ClientMessage, DISCOVER, NAK, OFFER, RELEASE, REQUEST,
    SERVER_PORT, ServerMessage,
};
use super::leases::HeldLease;
use super::ports::Port;

/// The first timeout is short, because a switch drops the first packets after a link comes up.
const FIRST_WAIT: Duration = Duration::from_secs(1);
const LONGEST_WAIT: Duration = Duration::from_secs(4);
const LONGEST_RENEWAL_PAUSE: Duration = Duration::from_secs(60);

/// Calls `apply` with each new lease. This function retries forever, so the code that waits for a
/// lease enforces the deadline.
pub fn hold_lease(port: &Port, apply: impl Fn(&Addressing) -> Result<()>) -> Result<()> {
    loop {
        let mut lease = acquire(port).context("DHCP")?;
        let addressing = lease.addressing();
        apply(&addressing)?;
        loop {
            let _held = track(port, &lease);
            let Some(renewed) = renew(port, &lease).context("renewing the lease")? else {
                break;
            };
            debug!("{}: renewed the lease of {}", port.name, renewed.address);
            lease = renewed;
        }
        warn!(
            "{}: the lease of {} has ended; requesting a new one",
            port.name, lease.address
        );
        netlink::remove_address(port.index, addressing.address).context("removing the address")?;
    }
}

fn track(port: &Port, lease: &ServerMessage) -> HeldLease {
    let (port_name, server) = (port.name.clone(), lease.server());
    let message = ClientMessage {
        kind: RELEASE,
        id: fastrand::u32(..),
        mac: port.mac,
        seconds: 0,
        held: Some(lease.address),
        offered: None,
        server,
    };
    // A server does not answer a release.
    HeldLease::new(port.index, lease.address.into(), move || {
        let to = SocketAddr::from((server.unwrap_or(Ipv4Addr::BROADCAST), SERVER_PORT));
        let socket = packet::udp_on_interface(&port_name, CLIENT_PORT)?;
        socket.send_to(&message.to_bytes(), to).map(drop)
    })
}

fn acquire(port: &Port) -> Result<ServerMessage> {
    // A packet socket also receives replies that a server sends to the address that it is offering.
    let socket = packet::Socket::ipv4(port.index)?;
    let started = Instant::now();
    let exchange =
        |question: &ClientMessage, wait: Duration, is_wanted: &dyn Fn(&ServerMessage) -> bool| {
            // Sending fails while the link is down. The error is ignored, because the next round
            // retries.
            let _ = socket.broadcast(&message::broadcast_packet(&question.to_bytes()));
            packet::receive_matching(&socket, wait, |packet| {
                question
                    .parse_reply(message::message_in(packet)?)
                    .filter(is_wanted)
            })
        };
    // All attempts use the same transaction ID, so that a slow server's offer is still accepted.
    let (id, mut wait) = (fastrand::u32(..), FIRST_WAIT);
    loop {
        let seconds = u16::try_from(started.elapsed().as_secs()).unwrap_or(u16::MAX);
        let discover = ClientMessage {
            kind: DISCOVER,
            id,
            mac: port.mac,
            seconds,
            held: None,
            offered: None,
            server: None,
        };
        if let Some(offer) = exchange(&discover, wait, &|answer| {
            answer.kind == OFFER && answer.is_usable() && answer.server().is_some()
        }) {
            let request = ClientMessage {
                kind: REQUEST,
                offered: Some(offer.address),
                server: offer.server(),
                ..discover
            };
            // A second server may NAK the first server's offer, so only the offering server's reply
            // counts.
            let is_final_reply = |answer: &ServerMessage| {
                matches!(answer.kind, ACK | NAK)
                    && answer
                        .server()
                        .is_none_or(|server| Some(server) == offer.server())
            };
            match exchange(&request, LONGEST_WAIT, &is_final_reply) {
                Some(answer) if answer.kind == ACK && answer.is_usable() => return Ok(answer),
                _ => std::thread::sleep(wait),
            }
        }
        wait = (wait * 2).min(LONGEST_WAIT);
    }
}

/// Sleeps until the renewal is due, and then renews the lease. Returns `None` if the renewal was
/// refused or the lease expired.
fn renew(port: &Port, lease: &ServerMessage) -> Result<Option<ServerMessage>> {
    let (started, (renewal, end)) = (Instant::now(), lease.times());
    std::thread::sleep(renewal);
    let socket = packet::udp_on_interface(&port.name, CLIENT_PORT)?;
    let question = ClientMessage {
        kind: REQUEST,
        id: fastrand::u32(..),
        mac: port.mac,
        seconds: 0,
        held: Some(lease.address),
        offered: None,
        server: None,
    };
    while let Some(remaining) = end.checked_sub(started.elapsed()) {
        // Near the end of the lease, the request is broadcast so that any server can extend it.
        let server = lease
            .server()
            .filter(|_| remaining > end / 8)
            .unwrap_or(Ipv4Addr::BROADCAST);
        let _ = socket.send_to(
            &question.to_bytes(),
            SocketAddr::from((server, SERVER_PORT)),
        );
        let wait = (remaining / 2).clamp(FIRST_WAIT, LONGEST_RENEWAL_PAUSE);
        if let Some(answer) = packet::receive_matching(&socket, wait, |bytes| {
            question
                .parse_reply(bytes)
                .filter(|answer| matches!(answer.kind, ACK | NAK))
        }) {
            return Ok(
                Some(answer).filter(|answer| answer.kind == ACK && answer.address == lease.address)
            );
        }
    }
    Ok(None)
}
