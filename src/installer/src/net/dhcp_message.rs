//! Encodes and parses DHCPv4 messages, including the IP and UDP headers that a client must build
//! itself while its port has no address.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use ipnet::Ipv4Net;

use glowplug_cluster::kube::names;

use super::addressing::{Addressing, Route};
use super::domain_list;
use super::plan::Mac;

pub const CLIENT_PORT: u16 = 68;
pub const SERVER_PORT: u16 = 67;
pub const DISCOVER: u8 = 1;
pub const OFFER: u8 = 2;
pub const REQUEST: u8 = 3;
pub const ACK: u8 = 5;
pub const NAK: u8 = 6;
pub const RELEASE: u8 = 7;

pub const OPTIONS_START: usize = 240;
pub const COOKIE: [u8; 4] = [99, 130, 83, 99];
/// Some relays drop messages shorter than this.
pub const MIN_BYTES: usize = 300;

pub mod option {
    pub const NETMASK: u8 = 1;
    pub const ROUTERS: u8 = 3;
    pub const NAME_SERVERS: u8 = 6;
    pub const DOMAIN: u8 = 15;
    pub const MTU: u8 = 26;
    pub const TIME_SERVERS: u8 = 42;
    pub const WANTED_ADDRESS: u8 = 50;
    pub const LEASE_TIME: u8 = 51;
    pub const OVERLOAD: u8 = 52;
    pub const KIND: u8 = 53;
    pub const SERVER: u8 = 54;
    pub const WANTED_OPTIONS: u8 = 55;
    pub const RENEWAL_TIME: u8 = 58;
    pub const CLIENT_ID: u8 = 61;
    pub const SEARCH_LIST: u8 = 119;
    pub const ROUTES: u8 = 121;
    pub const END: u8 = 255;
}
use option::*;

pub struct ClientMessage {
    pub kind: u8,
    pub id: u32,
    pub mac: Mac,
    pub seconds: u16,
    /// The address being renewed or released.
    pub held: Option<Ipv4Addr>,
    /// The address being accepted.
    pub offered: Option<Ipv4Addr>,
    /// The server whose offer is being accepted, or whose lease is being released.
    pub server: Option<Ipv4Addr>,
}

pub struct ServerMessage {
    pub kind: u8,
    pub address: Ipv4Addr,
    options: BTreeMap<u8, Vec<u8>>,
}

impl ClientMessage {
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = vec![0; OPTIONS_START];
        bytes[..3].copy_from_slice(&[1, 1, 6]);
        bytes[4..8].copy_from_slice(&self.id.to_be_bytes());
        bytes[8..10].copy_from_slice(&self.seconds.to_be_bytes());
        bytes[12..16].copy_from_slice(&self.held.unwrap_or(Ipv4Addr::UNSPECIFIED).octets());
        bytes[28..34].copy_from_slice(&self.mac.0);
        bytes[236..].copy_from_slice(&COOKIE);
        let mut add =
            |code: u8, value: &[u8]| bytes.extend([&[code, value.len() as u8], value].concat());
        add(KIND, &[self.kind]);
        add(CLIENT_ID, &[&[1], &self.mac.0[..]].concat());
        // RFC 2131 forbids this option in a release.
        if self.kind != RELEASE {
            add(
                WANTED_OPTIONS,
                &[
                    NETMASK,
                    ROUTES,
                    ROUTERS,
                    NAME_SERVERS,
                    DOMAIN,
                    SEARCH_LIST,
                    MTU,
                    TIME_SERVERS,
                    LEASE_TIME,
                    RENEWAL_TIME,
                ],
            );
        }
        if let Some(address) = self.offered {
            add(WANTED_ADDRESS, &address.octets());
        }
        if let Some(server) = self.server {
            add(SERVER, &server.octets());
        }
        bytes.push(END);
        bytes.resize(bytes.len().max(MIN_BYTES), 0);
        bytes
    }

    /// Parses `bytes`, if they are a reply to this message.
    pub fn parse_reply(&self, bytes: &[u8]) -> Option<ServerMessage> {
        let (fixed, rest) = bytes.split_at_checked(OPTIONS_START)?;
        if fixed[0] != 2
            || fixed[4..8] != self.id.to_be_bytes()
            || fixed[28..34] != self.mac.0
            || fixed[236..] != COOKIE
        {
            return None;
        }
        let mut options = BTreeMap::new();
        read_options(rest, &mut options)?;
        let overload = options
            .get(&OVERLOAD)
            .and_then(|value| value.first().copied())
            .unwrap_or(0);
        for (_, field) in [(1, 108..236), (2, 44..108)]
            .into_iter()
            .filter(|(bit, _)| overload & bit != 0)
        {
            read_options(&fixed[field], &mut options)?;
        }
        Some(ServerMessage {
            kind: *options.get(&KIND)?.first()?,
            address: address_in(&fixed[16..])?,
            options,
        })
    }
}

/// Reads options into `options`. If an option occurs more than once, its values are concatenated.
pub fn read_options(mut bytes: &[u8], options: &mut BTreeMap<u8, Vec<u8>>) -> Option<()> {
    loop {
        bytes = match bytes {
            [] | [END, ..] => return Some(()),
            [0, rest @ ..] => rest,
            [code, rest @ ..] => {
                let (value, rest) = rest.get(1..)?.split_at_checked(usize::from(rest[0]))?;
                options.entry(*code).or_default().extend(value);
                rest
            }
        };
    }
}

fn address_in(bytes: &[u8]) -> Option<Ipv4Addr> {
    bytes.first_chunk::<4>().copied().map(Ipv4Addr::from)
}

impl ServerMessage {
    fn addresses(&self, code: u8) -> impl Iterator<Item = Ipv4Addr> {
        self.options
            .get(&code)
            .into_iter()
            .flat_map(|value| value.chunks(4))
            .filter_map(address_in)
            .filter(|address| !address.is_unspecified())
    }

    fn seconds(&self, code: u8) -> Option<Duration> {
        self.addresses(code)
            .next()
            .map(|word| Duration::from_secs(word.to_bits().into()))
    }

    pub fn server(&self) -> Option<Ipv4Addr> {
        self.addresses(SERVER).next()
    }

    /// Whether the offered address can be used. For example, a BMC's internal port hands out
    /// link-local addresses, which reach nothing else.
    pub fn is_usable(&self) -> bool {
        let address = self.address;
        !(address.is_link_local()
            || address.is_unspecified()
            || address.is_loopback()
            || address.is_multicast()
            || address.is_broadcast())
    }

    /// Returns the time until the lease should be renewed, and the time until it expires.
    pub fn times(&self) -> (Duration, Duration) {
        let lease = self
            .seconds(LEASE_TIME)
            .unwrap_or(Duration::from_secs(3600))
            .max(Duration::from_secs(2));
        (
            self.seconds(RENEWAL_TIME)
                .filter(|&renewal| renewal < lease)
                .unwrap_or(lease / 2),
            lease,
        )
    }

    pub fn addressing(&self) -> Addressing {
        let masked = self
            .addresses(NETMASK)
            .next()
            .and_then(|mask| Ipv4Net::with_netmask(self.address, mask).ok());
        let by_router = || {
            self.addresses(ROUTERS)
                .take(1)
                .map(|router| Addressing::default_route(router.into()))
                .collect()
        };
        let value = |code: u8| self.options.get(&code).map_or(&[][..], Vec::as_slice);
        let domain = str::from_utf8(value(DOMAIN))
            .ok()
            .and_then(|domain| names::dns_name(domain.trim_end_matches('\0')).ok());
        Addressing {
            address: masked
                .unwrap_or(Ipv4Net::new_assert(self.address, 24))
                .into(),
            // Classless routes replace the routers option (RFC 3442).
            routes: classless_routes(value(ROUTES))
                .filter(|routes| !routes.is_empty())
                .unwrap_or_else(by_router),
            name_servers: self.addresses(NAME_SERVERS).map(IpAddr::V4).collect(),
            search: Some(domain_list::parse(value(SEARCH_LIST)))
                .filter(|list| !list.is_empty())
                .unwrap_or_else(|| domain.into_iter().collect()),
            time_servers: self.addresses(TIME_SERVERS).map(IpAddr::V4).collect(),
            mtu: value(MTU)
                .first_chunk()
                .map(|&mtu| u16::from_be_bytes(mtu).into())
                .filter(|&mtu| mtu >= 1280),
        }
    }
}

fn classless_routes(mut bytes: &[u8]) -> Option<Vec<Route>> {
    let mut routes = Vec::new();
    while let [length, rest @ ..] = bytes {
        let (prefix, rest) = rest.split_at_checked(usize::from(*length).div_ceil(8))?;
        let destination = Ipv4Net::new(address_in(&[prefix, &[0; 4]].concat())?, *length).ok()?;
        routes.push((
            destination.trunc().into(),
            Some(address_in(rest)?)
                .filter(|router| !router.is_unspecified())
                .map(IpAddr::V4),
        ));
        bytes = &rest[4..];
    }
    Some(routes)
}

/// Wraps a message in a UDP/IP packet from 0.0.0.0 to the broadcast address.
pub fn broadcast_packet(message: &[u8]) -> Vec<u8> {
    let [total, udp] = [28, 8].map(|headers| ((message.len() + headers) as u16).to_be_bytes());
    let mut packet = vec![
        0x45,
        0,
        total[0],
        total[1],
        0,
        0,
        0,
        0,
        64,
        libc::IPPROTO_UDP as u8,
        0,
        0,
        0,
        0,
        0,
        0,
        255,
        255,
        255,
        255,
    ];
    let sum: u32 = packet
        .chunks(2)
        .map(|pair| u32::from(pair[0]) << 8 | u32::from(pair[1]))
        .sum();
    let folded = (sum & 0xffff) + (sum >> 16);
    packet[10..12].copy_from_slice(&(!((folded & 0xffff) + (folded >> 16)) as u16).to_be_bytes());
    packet.extend(
        [
            CLIENT_PORT.to_be_bytes(),
            SERVER_PORT.to_be_bytes(),
            udp,
            [0, 0],
        ]
        .concat(),
    );
    packet.extend(message);
    packet
}

/// Returns the payload of an IP packet, if the packet is addressed to the DHCP client port.
pub fn message_in(packet: &[u8]) -> Option<&[u8]> {
    let udp = packet.get(usize::from(packet.first()? & 15) * 4..)?;
    let is_for_client =
        *packet.get(9)? == libc::IPPROTO_UDP as u8 && *udp.get(2..4)? == CLIENT_PORT.to_be_bytes();
    udp.get(8..).filter(|_| is_for_client)
}

#[cfg(test)]
mod tests {
    use super::*;

    const QUESTION: ClientMessage = ClientMessage {
        kind: DISCOVER,
        id: 7,
        mac: Mac([2; 6]),
        seconds: 0,
        held: None,
        offered: None,
        server: None,
    };

    fn answer_bytes(options: &[u8]) -> Vec<u8> {
        let mut bytes = [&QUESTION.to_bytes()[..OPTIONS_START], options].concat();
        bytes[0] = 2;
        bytes[16..20].copy_from_slice(&[192, 0, 2, 9]);
        bytes
    }

    const OPTIONS: &[u8] = &[
        53, 1, 5, 0, 1, 4, 255, 255, 254, 0, 3, 4, 192, 0, 2, 1, 6, 2, 192, 0, 6, 2, 2, 53, 51, 4,
        0, 0, 0, 60,
    ];

    #[test]
    fn reads_split_options_and_prefers_classless_routes() {
        let answer = QUESTION.parse_reply(&answer_bytes(OPTIONS)).unwrap();
        assert_eq!(
            answer.addressing().to_string(),
            "address 192.0.2.9/23, gateway 192.0.2.1, DNS 192.0.2.53"
        );
        assert_eq!(
            answer.times(),
            (Duration::from_secs(30), Duration::from_secs(60))
        );
        let routed = QUESTION
            .parse_reply(&answer_bytes(
                &[OPTIONS, &[121, 11, 8, 10, 0, 0, 0, 0, 0, 192, 0, 2, 2]].concat(),
            ))
            .unwrap();
        assert_eq!(
            routed.addressing().routes,
            [
                ("10.0.0.0/8".parse().unwrap(), None),
                Addressing::default_route([192, 0, 2, 2].into())
            ]
        );
        assert!(
            ClientMessage { id: 8, ..QUESTION }
                .parse_reply(&answer_bytes(OPTIONS))
                .is_none()
        );
    }

    #[test]
    fn a_search_list_in_two_pieces_overrides_the_domain() {
        let search = |more: &[u8]| {
            let options = [OPTIONS, b"\x0f\x03lan", more].concat();
            let answer = QUESTION.parse_reply(&answer_bytes(&options)).unwrap();
            answer.addressing().search.join(" ")
        };
        assert_eq!(search(b""), "lan");
        assert_eq!(
            search(b"\x77\x05\x01a\x03la\x77\x06b\0\x01c\xc0\x02"),
            "a.lab c.lab"
        );
    }

    #[test]
    fn damaged_answers_give_a_valid_address_or_none() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut read = 0;
        for _ in 0..20_000 {
            let mut options = [OPTIONS, &[121, 6, 8, 10, 1, 2, 3, 4, 52, 1, 3]].concat();
            for _ in 0..3 {
                let index = rng.usize(..options.len());
                options[index] = rng.u8(..);
            }
            let packet = broadcast_packet(&answer_bytes(&options[..rng.usize(..=options.len())]));
            if let Some(answer) = QUESTION.parse_reply(&packet[28..]) {
                let (renewal, end) = answer.times();
                assert!(
                    answer.addressing().address.addr() == answer.address
                        && !renewal.is_zero()
                        && renewal < end
                );
                read += 1;
            }
        }
        assert!(read > 1000);
    }
}
