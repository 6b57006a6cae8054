//! Looks up this machine's name and address, and checks whether a port is open.

use std::ffi::{CStr, CString};
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::ptr;

/// The resolver's canonical name for `name`, which is what `hostname -f` prints.
pub fn canonical_name(name: &str) -> Option<String> {
    let name = CString::new(name).ok()?;
    // SAFETY: `addrinfo` is plain data, for which zeros mean "no preference".
    let mut hints: libc::addrinfo = unsafe { std::mem::zeroed() };
    hints.ai_flags = libc::AI_CANONNAME;
    let mut results = ptr::null_mut();
    // SAFETY: on success `results` points to a list whose name is null or a C string. The list is
    // freed once, after the name has been copied.
    unsafe {
        if libc::getaddrinfo(name.as_ptr(), ptr::null(), &hints, &mut results) != 0 {
            return None;
        }
        let canonical = (*results).ai_canonname;
        let canonical = (!canonical.is_null())
            .then(|| CStr::from_ptr(canonical).to_string_lossy().into_owned());
        libc::freeaddrinfo(results);
        canonical
    }
}

/// Returns the source address of packets to `destination`, without sending any.
pub fn source_address(destination: IpAddr) -> Option<IpAddr> {
    let socket = UdpSocket::bind(if destination.is_ipv4() {
        "0.0.0.0:0"
    } else {
        "[::]:0"
    })
    .ok()?;
    socket.connect(SocketAddr::new(destination, 9)).ok()?;
    Some(socket.local_addr().ok()?.ip())
}

/// Whether a program listens on the TCP port. Fails if the host does not answer at all.
pub fn is_listening(host: &str, port: u16) -> std::io::Result<bool> {
    let mut outcome = Err(std::io::ErrorKind::NotFound.into());
    for address in std::net::ToSocketAddrs::to_socket_addrs(&(host, port))? {
        match std::net::TcpStream::connect_timeout(&address, std::time::Duration::from_secs(3)) {
            Ok(_) => return Ok(true),
            Err(error) if error.kind() == std::io::ErrorKind::ConnectionRefused => {
                outcome = Ok(false)
            }
            Err(error) => outcome = outcome.or(Err(error)),
        }
    }
    outcome
}
