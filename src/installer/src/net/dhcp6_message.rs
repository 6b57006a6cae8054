//! Encodes and parses DHCPv6 messages (RFC 8415).

use std::net::{IpAddr, Ipv6Addr};
use std::time::Duration;

use glowplug_base::mac::Mac;

use super::advertisement::addresses;
use super::domain_list;

pub const CLIENT_PORT: u16 = 546;
pub const SERVER_PORT: u16 = 547;
pub const ALL_SERVERS: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 1, 2);

pub const SOLICIT: u8 = 1;
const ADVERTISE: u8 = 2;
pub const REQUEST: u8 = 3;
pub const RENEW: u8 = 5;
pub const REBIND: u8 = 6;
const REPLY: u8 = 7;
pub const RELEASE: u8 = 8;
pub const INFORMATION_REQUEST: u8 = 11;

const CLIENT_ID: u16 = 1;
const SERVER_ID: u16 = 2;
const ASSOCIATION: u16 = 3;
const ADDRESS: u16 = 5;
const WANTED_OPTIONS: u16 = 6;
const ELAPSED_TIME: u16 = 8;
const STATUS: u16 = 13;
const NAME_SERVERS: u16 = 23;
const SEARCH_LIST: u16 = 24;
const SNTP_SERVERS: u16 = 31;
const NTP_SERVER: u16 = 56;
/// A suboption of `NTP_SERVER`.
const NTP_ADDRESS: u16 = 1;

pub struct ClientMessage<'a> {
    pub kind: u8,
    pub id: [u8; 3],
    pub mac: Mac,
    /// The server's earlier message, whose lease is being accepted, renewed or released.
    pub earlier: Option<&'a ServerMessage>,
}

#[derive(Clone, Debug, Default)]
pub struct ServerMessage {
    server: Vec<u8>,
    pub lease: Option<Lease>,
    pub name_servers: Vec<IpAddr>,
    pub search: Vec<String>,
    pub time_servers: Vec<IpAddr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lease {
    pub address: Ipv6Addr,
    /// The time until the lease should be renewed.
    pub renewal: Duration,
    /// The time until the lease expires.
    pub end: Duration,
}

/// Returns the IAID. Like the DUID, it is derived from the MAC address alone, so the installed
/// system can identify itself as the same client.
pub fn association_id(Mac([_, _, last @ ..]): Mac) -> u32 {
    u32::from_be_bytes(last)
}

pub fn option(code: u16, value: &[u8]) -> Vec<u8> {
    let len = value.len() as u16;
    [&code.to_be_bytes()[..], &len.to_be_bytes(), value].concat()
}

/// Returns every value of the option `wanted`, stopping at the first truncated option.
fn values(mut bytes: &[u8], wanted: u16) -> impl Iterator<Item = &[u8]> {
    let all = std::iter::from_fn(move || {
        let (&[a, b, c, d], rest) = bytes.split_first_chunk()?;
        let value;
        (value, bytes) = rest.split_at_checked(u16::from_be_bytes([c, d]).into())?;
        Some((u16::from_be_bytes([a, b]), value))
    });
    all.filter(move |(code, _)| *code == wanted)
        .map(|(_, value)| value)
}

fn is_success(options: &[u8]) -> bool {
    values(options, STATUS).all(|status| status.starts_with(&[0, 0]))
}

impl ClientMessage<'_> {
    /// Returns the client's DUID, which is of the link-layer type for Ethernet.
    fn client(&self) -> Vec<u8> {
        [&[0, 3, 0, 1], &self.mac.0[..]].concat()
    }

    pub fn to_bytes(&self, elapsed: Duration) -> Vec<u8> {
        let hundredths = u16::try_from(elapsed.as_millis() / 10).unwrap_or(u16::MAX);
        let wanted = [NAME_SERVERS, SEARCH_LIST, SNTP_SERVERS, NTP_SERVER].map(u16::to_be_bytes);
        let mut bytes = [&[self.kind], &self.id[..]].concat();
        bytes.extend(option(CLIENT_ID, &self.client()));
        bytes.extend(option(ELAPSED_TIME, &hundredths.to_be_bytes()));
        if self.kind != RELEASE {
            bytes.extend(option(WANTED_OPTIONS, wanted.as_flattened()));
        }
        if let Some(earlier) = self.earlier.filter(|_| self.kind != REBIND) {
            bytes.extend(option(SERVER_ID, &earlier.server));
        }
        if self.kind != INFORMATION_REQUEST {
            let mut association = [&association_id(self.mac).to_be_bytes()[..], &[0; 8]].concat();
            if let Some(lease) = self.earlier.and_then(|earlier| earlier.lease) {
                let address = [&lease.address.octets()[..], &[0; 8]].concat();
                association.extend(option(ADDRESS, &address));
            }
            bytes.extend(option(ASSOCIATION, &association));
        }
        bytes
    }

    /// Parses `bytes`, if they are a reply to this message.
    pub fn parse_reply(&self, bytes: &[u8]) -> Option<ServerMessage> {
        let (&[kind, id @ ..], options) = bytes.split_first_chunk::<4>()?;
        let expected = if self.kind == SOLICIT {
            ADVERTISE
        } else {
            REPLY
        };
        let is_ours = values(options, CLIENT_ID).next()? == self.client();
        if (kind, id) != (expected, self.id) || !is_ours || !is_success(options) {
            return None;
        }
        let ntp =
            values(options, NTP_SERVER).flat_map(|suboptions| values(suboptions, NTP_ADDRESS));
        let time_servers = ntp.chain(values(options, SNTP_SERVERS));
        Some(ServerMessage {
            server: values(options, SERVER_ID).next()?.to_vec(),
            lease: values(options, ASSOCIATION).find_map(|association| self.lease_in(association)),
            name_servers: values(options, NAME_SERVERS).flat_map(addresses).collect(),
            search: (values(options, SEARCH_LIST).flat_map(domain_list::parse)).collect(),
            time_servers: time_servers.flat_map(addresses).collect(),
        })
    }

    fn lease_in(&self, association: &[u8]) -> Option<Lease> {
        let number = |bytes: &[u8]| bytes.first_chunk().copied().map(u32::from_be_bytes);
        let seconds =
            |bytes: &[u8]| number(bytes).map(|seconds| Duration::from_secs(seconds.into()));
        let (head, options) = association.split_at_checked(12)?;
        if number(head)? != association_id(self.mac) || !is_success(options) {
            return None;
        }
        values(options, ADDRESS).find_map(|value| {
            let address = Ipv6Addr::from(*value.first_chunk::<16>()?);
            let end = seconds(value.get(20..)?).filter(|end| !end.is_zero())?;
            let renewal =
                seconds(&head[4..]).filter(|renewal| !renewal.is_zero() && *renewal < end);
            let is_special = address.is_unspecified()
                || address.is_loopback()
                || address.is_multicast()
                || address.is_unicast_link_local();
            (!is_special).then_some(Lease {
                address,
                renewal: renewal.unwrap_or(end / 2),
                end,
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SOLICITATION: ClientMessage = ClientMessage {
        kind: SOLICIT,
        id: [1, 2, 3],
        mac: Mac([2; 6]),
        earlier: None,
    };

    fn advertised(inside: &[u8]) -> Vec<u8> {
        let association = [&[2, 2, 2, 2, 0, 0, 0, 0, 0, 0, 0, 0], inside].concat();
        [
            vec![ADVERTISE, 1, 2, 3],
            option(CLIENT_ID, &SOLICITATION.client()),
            option(SERVER_ID, b"server"),
            option(ASSOCIATION, &association),
        ]
        .concat()
    }

    #[test]
    fn only_a_live_address_for_this_client_is_a_lease() {
        let address: Ipv6Addr = "fd00::9".parse().unwrap();
        let with_lifetime = |end: u8| {
            let value = [&address.octets()[..], &[0, 0, 0, 0, 0, 0, 0, end]].concat();
            option(ADDRESS, &value)
        };
        let lease = |inside: &[u8]| SOLICITATION.parse_reply(&advertised(inside)).unwrap().lease;
        let [renewal, end] = [30, 60].map(Duration::from_secs);
        assert_eq!(
            lease(&with_lifetime(60)),
            Some(Lease {
                address,
                renewal,
                end
            })
        );
        assert_eq!(lease(&with_lifetime(0)), None);
        assert_eq!(
            lease(&[with_lifetime(60), option(STATUS, &[0, 2])].concat()),
            None
        );
        let other_client = ClientMessage {
            mac: Mac([4; 6]),
            ..SOLICITATION
        };
        assert!(
            other_client
                .parse_reply(&advertised(&with_lifetime(60)))
                .is_none()
        );
    }
}
