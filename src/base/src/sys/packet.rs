//! Sockets that are bound to one network interface, for DHCP, ARP and neighbour discovery.

use std::io;
use std::net::{Ipv6Addr, SocketAddrV6, UdpSocket};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{
    self, AddressFamily, LinkAddr, MsgFlags, SockFlag, SockProtocol, SockType, SockaddrIn,
    SockaddrIn6, SockaddrLike, SockaddrStorage, sockopt,
};

/// Sends and receives the packets of one protocol on an interface, which needs no address.
pub struct Socket {
    descriptor: OwnedFd,
    broadcast_address: LinkAddr,
}

impl Socket {
    pub fn ipv4(index: u32) -> io::Result<Self> {
        Self::open(index, libc::ETH_P_IP)
    }

    pub fn arp(index: u32) -> io::Result<Self> {
        Self::open(index, libc::ETH_P_ARP)
    }

    fn open(index: u32, protocol: libc::c_int) -> io::Result<Self> {
        let raw = libc::sockaddr_ll {
            sll_family: libc::AF_PACKET as u16,
            sll_protocol: (protocol as u16).to_be(),
            sll_ifindex: index as i32,
            sll_hatype: 0,
            sll_pkttype: 0,
            sll_halen: 6,
            sll_addr: [0xff; 8],
        };
        // SAFETY: the pointer is to a whole `sockaddr_ll`, of the length given.
        let broadcast_address =
            unsafe { LinkAddr::from_raw((&raw const raw).cast(), Some(size_of_val(&raw) as u32)) };
        let broadcast_address = broadcast_address.ok_or(io::ErrorKind::InvalidInput)?;
        let descriptor = socket::socket(
            AddressFamily::Packet,
            SockType::Datagram,
            SockFlag::SOCK_CLOEXEC,
            None,
        )?;
        socket::bind(descriptor.as_raw_fd(), &broadcast_address)?;
        Ok(Self {
            descriptor,
            broadcast_address,
        })
    }

    pub fn broadcast(&self, packet: &[u8]) -> io::Result<()> {
        socket::sendto(
            self.descriptor.as_raw_fd(),
            packet,
            &self.broadcast_address,
            MsgFlags::MSG_DONTWAIT,
        )?;
        Ok(())
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

/// Opens a socket bound to an interface: a raw socket if `protocol` is given, or else a UDP socket.
fn on_interface(
    interface: &str,
    family: AddressFamily,
    protocol: Option<SockProtocol>,
) -> io::Result<OwnedFd> {
    let kind = protocol.map_or(SockType::Datagram, |_| SockType::Raw);
    let descriptor = socket::socket(family, kind, SockFlag::SOCK_CLOEXEC, protocol)?;
    socket::setsockopt(&descriptor, sockopt::BindToDevice, &interface.into())?;
    Ok(descriptor)
}

pub fn udp6_on_interface(interface: &str, port: u16) -> io::Result<UdpSocket> {
    let descriptor = on_interface(interface, AddressFamily::Inet6, None)?;
    let address = SockaddrIn6::from(SocketAddrV6::new(Ipv6Addr::UNSPECIFIED, port, 0, 0));
    socket::bind(descriptor.as_raw_fd(), &address)?;
    Ok(descriptor.into())
}

/// Opens a raw socket whose datagrams are ICMPv6 messages.
pub fn icmp6_on_interface(interface: &str) -> io::Result<UdpSocket> {
    let descriptor = on_interface(interface, AddressFamily::Inet6, Some(SockProtocol::IcmpV6))?;
    // Routers require a hop limit of 255, which proves that the packet came from the local link.
    socket::setsockopt(&descriptor, sockopt::Ipv6MulticastHops, &255)?;
    Ok(descriptor.into())
}

pub fn udp_on_interface(interface: &str, port: u16) -> io::Result<UdpSocket> {
    let descriptor = on_interface(interface, AddressFamily::Inet, None)?;
    socket::setsockopt(&descriptor, sockopt::Broadcast, &true)?;
    // A lease may be released while another socket waits for its renewal.
    socket::setsockopt(&descriptor, sockopt::ReuseAddr, &true)?;
    socket::bind(descriptor.as_raw_fd(), &SockaddrIn::new(0, 0, 0, 0, port))?;
    Ok(descriptor.into())
}

/// Waits up to `limit` for a datagram that `parse` accepts, and returns the parsed value.
pub fn receive_matching<T>(
    socket: &impl AsFd,
    limit: Duration,
    parse: impl Fn(&[u8]) -> Option<T>,
) -> Option<T> {
    receive_matching_with_sender(socket, limit, |bytes, _| parse(bytes))
}

/// Like `receive_matching`, but also passes `parse` the sender of an IPv6 datagram.
pub fn receive_matching_with_sender<T>(
    socket: &impl AsFd,
    limit: Duration,
    parse: impl Fn(&[u8], Option<Ipv6Addr>) -> Option<T>,
) -> Option<T> {
    let started = Instant::now();
    let mut buffer = [0; 4096];
    loop {
        let remaining =
            PollTimeout::try_from(limit.checked_sub(started.elapsed())? + Duration::from_millis(1))
                .ok()?;
        let _ = poll(
            &mut [PollFd::new(socket.as_fd(), PollFlags::POLLIN)],
            remaining,
        );
        let mut parts = [io::IoSliceMut::new(&mut buffer)];
        let (descriptor, flags) = (socket.as_fd().as_raw_fd(), MsgFlags::MSG_DONTWAIT);
        let Ok(received) = socket::recvmsg::<SockaddrStorage>(descriptor, &mut parts, None, flags)
        else {
            continue;
        };
        let sender = (received.address).and_then(|address| Some(address.as_sockaddr_in6()?.ip()));
        let len = received.bytes;
        if let Some(parsed) = parse(&buffer[..len], sender) {
            return Some(parsed);
        }
    }
}
