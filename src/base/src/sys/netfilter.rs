//! Holds new TCP connections back with a temporary nftables rule.

use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;

use nix::sys::socket::SockProtocol;

use super::netlink::{attribute, exchange, family, message, octets};

const TABLE_IS_OWNED: u32 = 2;
const REGISTER: u32 = 1;
const NETWORK_HEADER: u32 = 1;
const TRANSPORT_HEADER: u32 = 2;
const SYN: u8 = 0x02;
const ACK: u8 = 0x10;

/// While this value exists, the first packet of each new connection to an address is dropped, so
/// that its client sends it again a second later. The kernel removes the rule when the socket that
/// made it is closed, however the process ends.
pub struct NewConnectionsDropped {
    _socket: OwnedFd,
}

pub fn drop_new_connections(server: SocketAddr) -> io::Result<NewConnectionsDropped> {
    let table = format!("glowplug-{}", hex::encode(octets(server.ip())));
    // Each attribute is given by its number in linux/netfilter/nf_tables.h.
    let hook = [number(1, libc::NF_INET_LOCAL_IN as u32), number(2, 0)];
    let objects = [
        (
            libc::NFT_MSG_NEWTABLE,
            vec![name(1, &table), number(2, TABLE_IS_OWNED)],
        ),
        (
            libc::NFT_MSG_NEWCHAIN,
            vec![
                name(1, &table),
                name(3, "input"),
                nested(4, &hook),
                name(7, "filter"),
            ],
        ),
        (
            libc::NFT_MSG_NEWRULE,
            vec![name(1, &table), name(2, "input"), nested(4, &rule(server))],
        ),
    ];
    let subsystem = libc::NFNL_SUBSYS_NFTABLES;
    let bracket = |kind: libc::c_int| message(kind as u16, 0, &[0, 0, 0, subsystem as u8]);
    let mut batch = bracket(libc::NFNL_MSG_BATCH_BEGIN);
    for (kind, attributes) in objects {
        let body = [
            vec![family(server.ip().into()), 0, 0, 0],
            attributes.concat(),
        ]
        .concat();
        // Only the last message asks for an answer, so any error comes first.
        let answer = libc::NLM_F_ACK * i32::from(kind == libc::NFT_MSG_NEWRULE);
        let kind = (subsystem << 8 | kind) as u16;
        batch.extend(message(kind, libc::NLM_F_CREATE | answer, &body));
    }
    batch.extend(bracket(libc::NFNL_MSG_BATCH_END));
    let socket = exchange(SockProtocol::NetlinkNetFilter, &batch)?;
    Ok(NewConnectionsDropped { _socket: socket })
}

/// Builds `meta l4proto tcp ip daddr ADDRESS tcp dport PORT tcp flags syn / syn,ack drop`.
fn rule(server: SocketAddr) -> Vec<Vec<u8>> {
    let expression = |kind, fields: &[Vec<u8>]| nested(1, &[name(1, kind), nested(2, fields)]);
    let value = |kind, bytes: &[u8]| nested(kind, &[attribute(1, bytes)]);
    let load = |header, offset, len| {
        let place = [number(2, header), number(3, offset), number(4, len)];
        expression("payload", &[number(1, REGISTER), place.concat()])
    };
    let equals = |bytes: &[u8]| {
        let operator = number(2, libc::NFT_CMP_EQ as u32);
        expression("cmp", &[number(1, REGISTER), operator, value(3, bytes)])
    };
    let (address_offset, address_len) = if server.is_ipv4() { (16, 4) } else { (24, 16) };
    let protocol = number(2, libc::NFT_META_L4PROTO as u32);
    let registers = [number(1, REGISTER), number(2, REGISTER), number(3, 1)].concat();
    let verdict = nested(2, &[nested(2, &[number(1, libc::NF_DROP as u32)])]);
    vec![
        expression("meta", &[number(1, REGISTER), protocol]),
        equals(&[libc::IPPROTO_TCP as u8]),
        load(NETWORK_HEADER, address_offset, address_len),
        equals(&octets(server.ip())),
        load(TRANSPORT_HEADER, 2, 2),
        equals(&server.port().to_be_bytes()),
        load(TRANSPORT_HEADER, 13, 1),
        expression(
            "bitwise",
            &[registers, value(4, &[SYN | ACK]), value(5, &[0])],
        ),
        equals(&[SYN]),
        expression("immediate", &[number(1, 0), verdict]),
    ]
}

fn number(kind: u16, value: u32) -> Vec<u8> {
    attribute(kind, &value.to_be_bytes())
}

fn name(kind: u16, text: &str) -> Vec<u8> {
    attribute(kind, format!("{text}\0").as_bytes())
}

fn nested(kind: u16, attributes: &[Vec<u8>]) -> Vec<u8> {
    attribute(kind | libc::NLA_F_NESTED as u16, &attributes.concat())
}
