//! The few netlink requests that are needed to configure a network interface.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsRawFd, OwnedFd};

use ipnet::IpNet;
use nix::sys::socket::{
    AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, recv, send, socket,
};

const IFA_RT_PRIORITY: u16 = 9;
const IFLA_VLAN_ID: u16 = 1;
const IFA_F_NODAD: u8 = 2;
const SOCK_DESTROY: u16 = 21;
const RTNH_F_ONLINK: u32 = 4;
const CREATE: libc::c_int = libc::NLM_F_CREATE | libc::NLM_F_REPLACE;

pub fn set_up(index: u32, mtu: Option<u32>) -> io::Result<()> {
    let mtu = mtu
        .map(|mtu| attribute(libc::IFLA_MTU, &mtu.to_ne_bytes()))
        .unwrap_or_default();
    request(
        libc::RTM_NEWLINK,
        0,
        &[link_header(index, libc::IFF_UP as u32), mtu].concat(),
    )
}

pub fn add_vlan(name: &str, parent: u32, id: u16) -> io::Result<()> {
    let data = attribute(
        libc::IFLA_INFO_DATA,
        &attribute(IFLA_VLAN_ID, &id.to_ne_bytes()),
    );
    let body = [
        link_header(0, 0),
        attribute(libc::IFLA_IFNAME, format!("{name}\0").as_bytes()),
        attribute(libc::IFLA_LINK, &parent.to_ne_bytes()),
        attribute(
            libc::IFLA_LINKINFO,
            &[attribute(libc::IFLA_INFO_KIND, b"vlan"), data].concat(),
        ),
    ];
    request(
        libc::RTM_NEWLINK,
        libc::NLM_F_CREATE | libc::NLM_F_EXCL,
        &body.concat(),
    )
}

/// Adds an address. `metric` applies to the route to the address's subnet.
pub fn add_address(index: u32, address: IpNet, metric: u32) -> io::Result<()> {
    request(
        libc::RTM_NEWADDR,
        CREATE,
        &[
            address_body(index, address),
            attribute(IFA_RT_PRIORITY, &metric.to_ne_bytes()),
        ]
        .concat(),
    )
}

/// Adds an address that the kernel removes after `seconds`, unless it is added again before then.
/// The address is deprecated from the start, so that IPv6 never chooses it as a source.
pub fn add_expiring_address(index: u32, address: IpNet, seconds: u32) -> io::Result<()> {
    // The fields of `struct ifa_cacheinfo` are the preferred and valid lifetimes, and two timestamps.
    let lifetimes = [0, seconds, 0, 0].map(u32::to_ne_bytes).concat();
    let body = [
        address_body(index, address),
        attribute(libc::IFA_CACHEINFO, &lifetimes),
    ];
    request(libc::RTM_NEWADDR, CREATE, &body.concat())
}

pub fn remove_address(index: u32, address: IpNet) -> io::Result<()> {
    request(libc::RTM_DELADDR, 0, &address_body(index, address))
}

/// Adds a route. The router is treated as on-link even if it is outside the subnet, which a /32
/// address requires.
pub fn add_route(
    index: u32,
    destination: IpNet,
    router: Option<IpAddr>,
    metric: u32,
) -> io::Result<()> {
    let (scope, flags) = if router.is_some() {
        (libc::RT_SCOPE_UNIVERSE, RTNH_F_ONLINK)
    } else {
        (libc::RT_SCOPE_LINK, 0)
    };
    let body = [
        vec![
            family(destination),
            destination.prefix_len(),
            0,
            0,
            libc::RT_TABLE_MAIN,
            libc::RTPROT_BOOT,
            scope,
            libc::RTN_UNICAST,
        ],
        flags.to_ne_bytes().to_vec(),
        attribute(libc::RTA_DST, &octets(destination.addr())),
        attribute(libc::RTA_OIF, &index.to_ne_bytes()),
        attribute(libc::RTA_PRIORITY, &metric.to_ne_bytes()),
        router
            .map(|router| attribute(libc::RTA_GATEWAY, &octets(router)))
            .unwrap_or_default(),
    ];
    request(libc::RTM_NEWROUTE, CREATE, &body.concat())
}

/// Resets a TCP connection of any process. The kernel must have CONFIG_INET_DIAG_DESTROY.
pub fn reset_connection(local: SocketAddr, remote: SocketAddr) -> io::Result<()> {
    const EVERY_STATE: [u8; 4] = [0xff; 4];
    const ANY_INTERFACE: [u8; 4] = [0; 4];
    const NO_COOKIE: [u8; 8] = [0xff; 8];
    let padded = |end: SocketAddr| [octets(end.ip()), vec![0; 12]].concat()[..16].to_vec();
    // This is a `struct inet_diag_req_v2`.
    let body = [
        &[family(local.ip().into()), libc::IPPROTO_TCP as u8, 0, 0][..],
        &EVERY_STATE,
        &local.port().to_be_bytes(),
        &remote.port().to_be_bytes(),
        &padded(local),
        &padded(remote),
        &ANY_INTERFACE,
        &NO_COOKIE,
    ];
    let message = message(SOCK_DESTROY, libc::NLM_F_ACK, &body.concat());
    exchange(SockProtocol::NetlinkSockDiag, &message).map(drop)
}

/// Builds a `struct ifinfomsg` that sets `flags` and leaves the other flags unchanged.
fn link_header(index: u32, flags: u32) -> Vec<u8> {
    [0, index, flags, flags].map(u32::to_ne_bytes).concat()
}

fn address_body(index: u32, address: IpNet) -> Vec<u8> {
    let header = [
        [
            family(address),
            address.prefix_len(),
            IFA_F_NODAD,
            libc::RT_SCOPE_UNIVERSE,
        ],
        index.to_ne_bytes(),
    ]
    .concat();
    [
        header,
        attribute(libc::IFA_LOCAL, &octets(address.addr())),
        attribute(libc::IFA_ADDRESS, &octets(address.addr())),
    ]
    .concat()
}

pub(super) fn family(network: IpNet) -> u8 {
    (if network.addr().is_ipv4() {
        libc::AF_INET
    } else {
        libc::AF_INET6
    }) as u8
}

pub(super) fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

pub(super) fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let mut bytes = [
        &(value.len() as u16 + 4).to_ne_bytes(),
        &kind.to_ne_bytes(),
        value,
    ]
    .concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

fn request(kind: u16, flags: libc::c_int, body: &[u8]) -> io::Result<()> {
    let message = message(kind, flags | libc::NLM_F_ACK, body);
    exchange(SockProtocol::NetlinkRoute, &message).map(drop)
}

pub(super) fn message(kind: u16, flags: libc::c_int, body: &[u8]) -> Vec<u8> {
    [
        &(body.len() as u32 + 16).to_ne_bytes()[..],
        &kind.to_ne_bytes(),
        &((flags | libc::NLM_F_REQUEST) as u16).to_ne_bytes(),
        &[0; 8],
        body,
    ]
    .concat()
}

/// Sends messages on a new socket, checks the first answer, and returns the socket. The kernel
/// handles the messages during `send`, so there is no need to wait for the answer.
pub(super) fn exchange(protocol: SockProtocol, messages: &[u8]) -> io::Result<OwnedFd> {
    let flags = SockFlag::SOCK_CLOEXEC;
    let netlink = socket(AddressFamily::Netlink, SockType::Raw, flags, protocol)?;
    send(netlink.as_raw_fd(), messages, MsgFlags::empty())?;
    let mut answer = [0; 20];
    recv(netlink.as_raw_fd(), &mut answer, MsgFlags::MSG_DONTWAIT)?;
    match i32::from_ne_bytes([answer[16], answer[17], answer[18], answer[19]]) {
        0 => Ok(netlink),
        negated => Err(io::Error::from_raw_os_error(-negated)),
    }
}
