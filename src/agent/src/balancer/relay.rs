//! Accepts connections, and moves bytes between each client and its API server. This is
//! asynchronous, so that an idle connection costs neither a thread nor a buffer.

use std::io::{self, ErrorKind};
use std::net::{Shutdown, SocketAddr};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use socket2::SockRef;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{sleep, timeout};
use tracing::{debug, warn};

use super::pool::Pool;

/// Further connections wait until one closes. Each takes two of the unit's file descriptors.
const MAX_CONNECTIONS: usize = 4000;
/// This is long enough for the kernel to send a lost SYN again.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(1200);
/// How long a connection waits for the first lookups and checks after a start.
const START_TIMEOUT: Duration = Duration::from_secs(2);
const START_POLL_INTERVAL: Duration = Duration::from_millis(5);
const ACCEPT_RETRY_INTERVAL: Duration = Duration::from_secs(1);
const BUFFER_BYTES: usize = 32 << 10;

pub struct Connection {
    client: TcpStream,
    server: TcpStream,
    last_traffic: Mutex<Instant>,
    _permit: OwnedSemaphorePermit,
}

impl Connection {
    pub fn quiet_for(&self) -> Duration {
        let last_traffic = self.last_traffic.lock();
        last_traffic
            .unwrap_or_else(PoisonError::into_inner)
            .elapsed()
    }

    /// Ends the connection. What has been sent is still delivered.
    pub fn close(&self) {
        for stream in [&self.client, &self.server] {
            let _ = SockRef::from(stream).shutdown(Shutdown::Both);
        }
    }

    /// Ends the connection, and drops what the server has not received. Otherwise a request that
    /// its client has given up on could arrive when the server is back.
    pub fn abort(&self) {
        let _ = SockRef::from(&self.server).set_linger(Some(Duration::ZERO));
        self.close();
    }

    /// Relays one direction until it ends.
    async fn relay(&self, from: &TcpStream, to: &TcpStream) {
        match self.copy(from, to).await {
            Ok(()) => drop(SockRef::from(to).shutdown(Shutdown::Write)),
            Err(_) => self.close(),
        }
    }

    async fn copy(&self, from: &TcpStream, to: &TcpStream) -> io::Result<()> {
        loop {
            from.readable().await?;
            let mut buffer = vec![0; BUFFER_BYTES];
            let mut unsent = match from.try_read(&mut buffer) {
                Ok(0) => return Ok(()),
                Ok(len) => &buffer[..len],
                Err(error) if error.kind() == ErrorKind::WouldBlock => continue,
                Err(error) => return Err(error),
            };
            while !unsent.is_empty() {
                to.writable().await?;
                match to.try_write(unsent) {
                    Ok(len) => unsent = &unsent[len..],
                    Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                    Err(error) => return Err(error),
                }
            }
            *self
                .last_traffic
                .lock()
                .unwrap_or_else(PoisonError::into_inner) = Instant::now();
            // These calls never yield while there is data, so a download could starve other clients.
            tokio::task::consume_budget().await;
        }
    }
}

pub async fn accept_all(listener: TcpListener, pool: Arc<Pool>) {
    let permits = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(permit) = permits.clone().acquire_owned().await {
        match listener.accept().await {
            Ok((client, _)) => drop(tokio::spawn(serve(client, permit, pool.clone()))),
            Err(error) => {
                warn!("accepting a connection: {error}");
                sleep(ACCEPT_RETRY_INTERVAL).await;
            }
        }
    }
}

async fn serve(client: TcpStream, permit: OwnedSemaphorePermit, pool: Arc<Pool>) {
    let Some((address, server)) = connect(&pool).await else {
        return;
    };
    for stream in [&client, &server] {
        let _ = stream.set_nodelay(true);
    }
    let connection = Arc::new(Connection {
        client,
        server,
        last_traffic: Mutex::new(Instant::now()),
        _permit: permit,
    });
    pool.add_connection(address, &connection);
    let upload = connection.clone();
    tokio::spawn(async move { upload.relay(&upload.client, &upload.server).await });
    connection
        .relay(&connection.server, &connection.client)
        .await;
}

/// Connects to the first API server that accepts.
async fn connect(pool: &Pool) -> Option<(SocketAddr, TcpStream)> {
    let deadline = Instant::now() + START_TIMEOUT;
    while pool.is_starting() && Instant::now() < deadline {
        sleep(START_POLL_INTERVAL).await;
    }
    for address in pool.candidates() {
        match timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await {
            Ok(Ok(server)) => return Some((address, server)),
            Ok(Err(error)) => debug!("connecting to {address}: {error}"),
            Err(_) => debug!("connecting to {address}: timed out"),
        }
    }
    None
}
