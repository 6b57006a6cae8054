//! Parses IPv6 router advertisements. The kernel applies the addresses and routes in them, and
//! ignores the rest.

use std::net::{IpAddr, Ipv6Addr};

use super::domain_list;

/// A router solicitation. The kernel fills in the checksum.
pub const SOLICITATION: [u8; 8] = [133, 0, 0, 0, 0, 0, 0, 0];
const NAME_SERVERS: u8 = 25;
const SEARCH_LIST: u8 = 31;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Advertisement {
    /// The router's address, or `None` if it offers no default route.
    pub router: Option<Ipv6Addr>,
    /// The M flag, which says that DHCPv6 assigns addresses.
    pub is_managed: bool,
    /// The O flag, which says that DHCPv6 provides other settings.
    pub has_other_config: bool,
    pub name_servers: Vec<IpAddr>,
    pub search: Vec<String>,
}

impl Advertisement {
    /// Fills in missing values from another router's advertisement.
    pub fn add(&mut self, other: Self) {
        self.router = self.router.or(other.router);
        self.is_managed |= other.is_managed;
        self.has_other_config |= other.has_other_config;
        if self.name_servers.is_empty() {
            (self.name_servers, self.search) = (other.name_servers, other.search);
        }
    }

    /// Parses an ICMPv6 message. The sender must be link-local, which shows that it is on this
    /// link, because routers do not forward such packets.
    pub fn parse(message: &[u8], sender: Ipv6Addr) -> Option<Self> {
        let (head, mut options) = message.split_first_chunk::<16>()?;
        if head[..2] != [134, 0] || !sender.is_unicast_link_local() {
            return None;
        }
        let mut advertisement = Self {
            router: (head[6..8] != [0, 0]).then_some(sender),
            is_managed: head[5] & 0x80 != 0,
            has_other_config: head[5] & 0x40 != 0,
            ..Self::default()
        };
        while let [kind, length_in_8_bytes, ..] = *options {
            let (option, rest) = options.split_at_checked(usize::from(length_in_8_bytes) * 8)?;
            let (head, value) = option.split_first_chunk::<8>()?;
            match kind {
                // A lifetime of zero withdraws the option's servers or domains.
                _ if head[4..] == [0; 4] => {}
                NAME_SERVERS => advertisement.name_servers.extend(addresses(value)),
                SEARCH_LIST => advertisement.search.extend(domain_list::parse(value)),
                _ => {}
            }
            options = rest;
        }
        Some(advertisement)
    }
}

pub fn addresses(bytes: &[u8]) -> impl Iterator<Item = IpAddr> {
    let all = bytes.as_chunks::<16>().0.iter().copied().map(IpAddr::from);
    all.filter(|address| !address.is_unspecified() && !address.is_multicast())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flags_and_live_servers_are_read_from_a_neighbour_alone() {
        let [router, server]: [Ipv6Addr; 2] =
            ["fe80::1", "fd00::53"].map(|address| address.parse().unwrap());
        let message = |lifetime: u8, last: &[u8]| {
            let head = [134, 0, 0, 0, 64, 0x40, 7, 8, 0, 0, 0, 0, 0, 0, 0, 0];
            let servers = [25, 3, 0, 0, 0, 0, 0, lifetime];
            [&head[..], &servers, &server.octets(), last].concat()
        };
        let search = b"\x1f\x02\0\0\0\0\0\x09\x03lab\0\0\0\0";
        assert_eq!(
            Advertisement::parse(&message(9, search), router),
            Some(Advertisement {
                router: Some(router),
                is_managed: false,
                has_other_config: true,
                name_servers: vec![server.into()],
                search: vec!["lab".into()],
            })
        );
        let withdrawn = Advertisement::parse(&message(0, &[]), router).unwrap();
        assert!(withdrawn.name_servers.is_empty());
        assert_eq!(Advertisement::parse(&message(9, &[]), server), None);
        assert_eq!(Advertisement::parse(&message(9, &[1, 0]), router), None);
    }
}
