//! Lists the TCP connections to an address of this machine.

use std::net::{IpAddr, SocketAddr};

const ESTABLISHED: &str = "01";
const SYN_RECEIVED: &str = "03";

/// Returns the address of each client that is connected or connecting to `server`.
pub fn clients_of(server: SocketAddr) -> Vec<SocketAddr> {
    let client = |line: &str| match Vec::from_iter(line.split_whitespace().take(4))[..] {
        [_, local, remote, ESTABLISHED | SYN_RECEIVED] if parse(local)? == server => parse(remote),
        _ => None,
    };
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"].map(std::fs::read_to_string);
    let lines = tables.iter().flatten().flat_map(|table| table.lines());
    lines.filter_map(client).collect()
}

/// Parses `ADDRESS:PORT` in hex. The kernel prints each 32-bit word of an address in the machine's
/// byte order.
fn parse(listed: &str) -> Option<SocketAddr> {
    let (address, port) = listed.split_once(':')?;
    let words = hex::decode(address).ok()?;
    let words = words.as_chunks().0.iter();
    let octets = Vec::from_iter(words.flat_map(|word| u32::from_be_bytes(*word).to_ne_bytes()));
    let address = match <[u8; 4]>::try_from(&octets[..]) {
        Ok(octets) => IpAddr::from(octets),
        Err(_) => IpAddr::from(<[u8; 16]>::try_from(octets).ok()?).to_canonical(),
    };
    Some((address, u16::from_str_radix(port, 16).ok()?).into())
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn a_connection_counts_only_at_its_own_address_and_a_listener_does_not() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = listener.local_addr().unwrap();
        assert_eq!(clients_of(server), []);
        let client = TcpStream::connect(server).unwrap();
        assert_eq!(clients_of(server), [client.local_addr().unwrap()]);
        assert_eq!(clients_of(([127, 0, 0, 2], server.port()).into()), []);
    }
}
