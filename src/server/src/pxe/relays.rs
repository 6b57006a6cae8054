//! Exchanges messages with DHCP relay agents, which send to port 67 of the server's own address.
//!
//! A UDP socket on that port would take the messages from a DHCP server on the same host, or keep
//! that server from starting. A raw socket only gets copies, so both can answer the same relay.

use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};

use socket2::{Domain, Protocol, SockFilter, Socket, Type};
use tokio::net::UdpSocket;

use glowplug_installer::net::dhcp_message::SERVER_PORT;

const UDP_HEADER_BYTES: usize = 8;

pub struct RelaySocket(UdpSocket);

impl RelaySocket {
    pub fn open(address: Ipv4Addr) -> io::Result<Self> {
        use libc::{BPF_B, BPF_H, BPF_IND, BPF_JEQ, BPF_JMP, BPF_LD, BPF_LDX, BPF_MSH, BPF_RET};
        let socket = Socket::new(Domain::IPV4, Type::RAW, Some(Protocol::UDP))?;
        // The filter skips the IP header, and drops the packet unless it is for port 67.
        socket.attach_filter(&[
            SockFilter::new((BPF_LDX | BPF_B | BPF_MSH) as u16, 0, 0, 0),
            SockFilter::new((BPF_LD | BPF_H | BPF_IND) as u16, 0, 0, 2),
            SockFilter::new((BPF_JMP | BPF_JEQ) as u16, 0, 1, SERVER_PORT.into()),
            SockFilter::new(BPF_RET as u16, 0, 0, u32::MAX),
            SockFilter::new(BPF_RET as u16, 0, 0, 0),
        ])?;
        socket.set_nonblocking(true)?;
        socket.bind(&SocketAddrV4::new(address, 0).into())?;
        UdpSocket::from_std(socket.into()).map(Self)
    }

    /// Waits for a packet, and returns the message that follows its IP and UDP headers.
    pub async fn receive<'a>(&self, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
        let count = self.0.recv(buffer).await.ok()?;
        let ip_header_bytes = usize::from(buffer.first()? & 15) * 4;
        buffer.get(ip_header_bytes + UDP_HEADER_BYTES..count)
    }

    /// Sends a message from port 67 to the same port of the relay agent (RFC 2131, section 4.1).
    pub async fn send(&self, message: &[u8], relay: Ipv4Addr) -> io::Result<usize> {
        let length = (UDP_HEADER_BYTES + message.len()) as u16;
        // A checksum of zero means that there is none.
        let header = [SERVER_PORT, SERVER_PORT, length, 0].map(u16::to_be_bytes);
        let datagram = [header.as_flattened(), message].concat();
        self.0.send_to(&datagram, (relay, 0)).await
    }
}
