//! Accepts connections, and puts a timeout on every stage of each. When a port reaches its limit,
//! the client with the most connections loses its oldest one, so that no client can starve the
//! others.

use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result};
use axum::Router;
use axum::http::{Request, StatusCode};
use axum::response::IntoResponse;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::task::AbortHandle;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tower_service::Service;

use super::response::{Peer, Problem};
use super::tls;
use crate::rates;
use crate::shared::Server;

/// The timeout for a TLS handshake, for a request's headers, and for the idle time between
/// requests.
const HEAD_DEADLINE: Duration = Duration::from_secs(15);
/// The timeout for reading a request's body and starting the response.
const ANSWER_DEADLINE: Duration = Duration::from_secs(30);
/// A client that accepts no data for this long is disconnected.
const STALL_DEADLINE: Duration = Duration::from_secs(60);
/// A download that takes longer can be resumed.
/// The longest that a connection stays open.
const CONNECTION_DEADLINE: Duration = Duration::from_secs(2 * 3600);
const MAX_HEAD_BYTES: usize = 16 << 10;
const BACKLOG: u32 = 4096;

/// Reserves the port on all IPv4 and IPv6 addresses, or only on IPv4 if the system has no IPv6.
pub fn bind_all(flag: &str, port: u16) -> Result<TcpSocket> {
    let address = match TcpSocket::new_v6() {
        Ok(_) => (std::net::Ipv6Addr::UNSPECIFIED, port).into(),
        Err(_) => (std::net::Ipv4Addr::UNSPECIFIED, port).into(),
    };
    bind(flag, address)
}

/// Reserves the address. Connections are refused until `listen` is called.
pub fn bind(flag: &str, address: SocketAddr) -> Result<TcpSocket> {
    let bind = || {
        let socket = match address {
            SocketAddr::V4(_) => TcpSocket::new_v4()?,
            SocketAddr::V6(_) => TcpSocket::new_v6()?,
        };
        if address.is_ipv6() {
            socket2::SockRef::from(&socket).set_only_v6(false)?;
        }
        socket.set_reuseaddr(true)?;
        socket.bind(address).map(|()| socket)
    };
    bind().with_context(|| {
        format!("listening on {address}; stop what holds that port, or change {flag}")
    })
}

pub fn listen(socket: TcpSocket) -> Result<TcpListener> {
    let address = socket.local_addr()?;
    (socket.listen(BACKLOG))
        .with_context(|| format!("listening on {address}; stop what holds that port"))
}

/// The open connections of each client address, in order of arrival.
#[derive(Default)]
struct ConnectionTable {
    senders: HashMap<IpAddr, BTreeMap<u64, AbortHandle>>,
    count: usize,
}

impl ConnectionTable {
    fn remove(&mut self, sender: IpAddr, number: u64) -> Option<AbortHandle> {
        let connections = self.senders.get_mut(&sender)?;
        let handle = connections.remove(&number)?;
        if connections.is_empty() {
            self.senders.remove(&sender);
        }
        self.count -= 1;
        Some(handle)
    }

    fn take_oldest_of_busiest(&mut self) -> Option<AbortHandle> {
        let oldest = |connections: &BTreeMap<u64, AbortHandle>| connections.keys().next().copied();
        let senders = self.senders.iter();
        let (&sender, connections) = senders.max_by_key(|(_, connections)| {
            (connections.len(), std::cmp::Reverse(oldest(connections)))
        })?;
        self.remove(sender, oldest(connections)?)
    }
}

fn lock(table: &Mutex<ConnectionTable>) -> MutexGuard<'_, ConnectionTable> {
    table.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Serves the routes on a port for ever. If `tls` is given, the port uses that server's
/// certificate.
pub async fn serve(
    port: TcpListener,
    routes: Router,
    tls: Option<Arc<Server>>,
    max_connections: usize,
) {
    let table = Arc::new(Mutex::new(ConnectionTable::default()));
    for number in 0.. {
        let Ok((stream, from)) = port.accept().await else {
            // The process is out of file descriptors. Some are freed as connections close.
            tokio::time::sleep(Duration::from_millis(20)).await;
            continue;
        };
        let (address, routes, shared) = (from.ip().to_canonical(), routes.clone(), table.clone());
        let (sender, acceptor) = (
            rates::sender(address),
            tls.as_ref().map(|server| server.tls().into()),
        );
        // The lock is held until the task is in the table, because the task may end at once.
        let mut table = lock(&table);
        if table.count >= max_connections {
            table.take_oldest_of_busiest().inspect(AbortHandle::abort);
        }
        let task = tokio::spawn(async move {
            let _ = timeout(
                CONNECTION_DEADLINE,
                connection(stream, address, routes, acceptor),
            )
            .await;
            lock(&shared).remove(sender, number);
        });
        table
            .senders
            .entry(sender)
            .or_default()
            .insert(number, task.abort_handle());
        table.count += 1;
    }
}

/// Has the kernel close the connection once the client has accepted no data for `deadline`.
fn close_when_stalled(stream: &TcpStream, deadline: Duration) -> std::io::Result<()> {
    socket2::SockRef::from(stream).set_tcp_user_timeout(Some(deadline))
}

async fn connection(stream: TcpStream, address: IpAddr, routes: Router, tls: Option<TlsAcceptor>) {
    let _ = stream.set_nodelay(true);
    let _ = close_when_stalled(&stream, STALL_DEADLINE);
    let mut peer = Peer {
        address,
        fingerprint: None,
    };
    match tls {
        None => Box::pin(requests(stream, peer, routes)).await,
        Some(tls) => {
            if let Ok(Ok(stream)) = timeout(HEAD_DEADLINE, Box::pin(tls.accept(stream))).await {
                peer.fingerprint = tls::fingerprint(stream.get_ref().1);
                Box::pin(requests(Box::new(stream), peer, routes)).await;
            }
        }
    }
}

async fn requests(stream: impl AsyncRead + AsyncWrite + Unpin, peer: Peer, routes: Router) {
    let answer = hyper::service::service_fn(move |mut request: Request<Incoming>| {
        request.extensions_mut().insert(peer.clone());
        let answer = timeout(ANSWER_DEADLINE, routes.clone().call(request));
        async move {
            let timed_out =
                || Problem::new(StatusCode::REQUEST_TIMEOUT, "the request took too long");
            answer
                .await
                .unwrap_or_else(|_| Ok::<_, Infallible>(timed_out().into_response()))
        }
    });
    let _ = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(HEAD_DEADLINE)
        .max_buf_size(MAX_HEAD_BYTES)
        // `OpenFile::mapped_body` relies on this: hyper must not copy a body into its own buffer.
        .writev(true)
        // Some firmware accepts header names only in title case, as Go's server writes them.
        .title_case_headers(true)
        .serve_connection(TokioIo::new(stream), answer)
        .await;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_client_that_stops_reading_is_disconnected() {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build();
        runtime.unwrap().block_on(async {
            let port = listen(bind("--listen", ([127, 0, 0, 1], 0).into()).unwrap()).unwrap();
            let _client = TcpStream::connect(port.local_addr().unwrap())
                .await
                .unwrap();
            let (mut stream, _) = port.accept().await.unwrap();
            close_when_stalled(&stream, Duration::from_millis(500)).unwrap();
            let mut endless = tokio::io::repeat(0);
            let sending = tokio::io::copy(&mut endless, &mut stream);
            let error = timeout(Duration::from_secs(30), sending)
                .await
                .unwrap()
                .unwrap_err();
            assert_eq!(error.kind(), std::io::ErrorKind::TimedOut);
        });
    }
}
