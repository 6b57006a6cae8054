//! The API servers that the balancer knows, how ready each is, and the connections to each.
//!
//! A node sends every new connection to the same API server for as long as that is ready. Each node
//! ranks the servers at random, which spreads a cluster's nodes over them. A node therefore needs
//! to check only one server often, and a large cluster does not flood `/readyz`.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use tracing::{info, warn};

use super::relay::Connection;
use crate::readiness::{Answer, CHECK_INTERVAL, Probe, Readiness};
use crate::root::Root;

/// The time between checks of a server that the node does not use, while the one that it uses is
/// ready.
const STANDBY_INTERVAL: Duration = Duration::from_secs(10);

pub struct Pool {
    root: Root,
    backends: Mutex<Backends>,
    /// Wakes the checks of the standby servers when another server's readiness changes.
    changed: Condvar,
}

#[derive(Default)]
struct Backends(Vec<Backend>);

struct Backend {
    address: SocketAddr,
    rank: u64,
    readiness: Readiness,
    /// A server that has left the list stays here until its connections are closed.
    is_listed: bool,
    connections: Vec<Weak<Connection>>,
}

impl Backend {
    fn open_connections(&self) -> impl Iterator<Item = Arc<Connection>> {
        self.connections.iter().filter_map(Weak::upgrade)
    }
}

impl Backends {
    fn find(&mut self, address: SocketAddr) -> Option<&mut Backend> {
        self.0.iter_mut().find(|backend| backend.address == address)
    }

    /// Returns the listed servers in the order in which a new connection tries them. Those that are
    /// not ready come last, because the checks may be what is failing.
    fn by_preference(&self) -> Vec<&Backend> {
        let mut listed = Vec::from_iter(self.0.iter().filter(|backend| backend.is_listed));
        listed.sort_by_key(|backend| (backend.readiness, backend.rank));
        listed
    }

    fn has_ready(&self) -> bool {
        (self.0.iter()).any(|backend| backend.is_listed && backend.readiness == Readiness::Ready)
    }

    fn check_interval(&self, address: SocketAddr) -> Duration {
        let first_choice = self.by_preference().first().map(|backend| backend.address);
        let is_used = |backend: &&Backend| {
            Some(backend.address) == first_choice || backend.open_connections().next().is_some()
        };
        let mut used = self.0.iter().filter(is_used);
        match used
            .all(|backend| backend.readiness == Readiness::Ready && backend.address != address)
        {
            true => STANDBY_INTERVAL,
            false => CHECK_INTERVAL,
        }
    }

    /// Closes the connections to servers that are down or no longer listed, so that their clients
    /// connect again. While no server is ready, the clients have nowhere better to go.
    fn close_useless_connections(&mut self) {
        if !self.has_ready() {
            return;
        }
        for backend in &mut self.0 {
            if backend.readiness == Readiness::Down || !backend.is_listed {
                backend
                    .open_connections()
                    .for_each(|connection| connection.abort());
                backend.connections.clear();
            }
        }
    }
}

impl Pool {
    pub fn new(root: &Root) -> Self {
        Self {
            root: root.clone(),
            backends: Mutex::default(),
            changed: Condvar::new(),
        }
    }

    fn lock(&self) -> MutexGuard<'_, Backends> {
        self.backends.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Replaces the list of servers, and starts checking the new ones.
    pub fn set(self: &Arc<Self>, mut addresses: BTreeSet<SocketAddr>) {
        let mut backends = self.lock();
        for backend in &mut backends.0 {
            backend.is_listed = addresses.remove(&backend.address);
        }
        for address in addresses {
            backends.0.push(Backend {
                address,
                rank: fastrand::u64(..),
                readiness: Readiness::Unchecked,
                is_listed: true,
                connections: Vec::new(),
            });
            let pool = self.clone();
            if let Err(error) = thread::Builder::new().spawn(move || pool.keep_checking(address)) {
                warn!("{address} cannot be checked: {error}");
            }
        }
        self.changed.notify_all();
    }

    /// Checks one server until it has left the list and has no connection left.
    fn keep_checking(&self, address: SocketAddr) {
        let mut probe = Probe::new(&self.root, &format!("https://{address}"));
        loop {
            let started = Instant::now();
            let checked = probe.check();
            let mut backends = self.lock();
            self.record(&mut backends, address, &checked);
            backends.close_useless_connections();
            let is_gone = |backend: &mut Backend| {
                !backend.is_listed && backend.open_connections().next().is_none()
            };
            if backends.find(address).is_none_or(is_gone) {
                return backends.0.retain(|backend| backend.address != address);
            }
            // A new connection may make this server a used one at any time, so the interval is
            // worked out again after each short wait.
            while let Some(pause) = backends
                .check_interval(address)
                .checked_sub(started.elapsed())
            {
                let waited = self
                    .changed
                    .wait_timeout(backends, pause.min(CHECK_INTERVAL));
                backends = waited.unwrap_or_else(PoisonError::into_inner).0;
            }
        }
    }

    fn record(&self, backends: &mut Backends, address: SocketAddr, checked: &Result<Answer>) {
        let Some(backend) = backends.find(address) else {
            return;
        };
        let readiness = backend.readiness.after(checked);
        if std::mem::replace(&mut backend.readiness, readiness) == readiness {
            return;
        }
        match checked {
            Ok(Answer::Ready) => info!("{address} is ready"),
            Ok(Answer::ShuttingDown) => info!("{address} is shutting down"),
            Err(error) if readiness == Readiness::Down => warn!("{address} is down: {error:#}"),
            Err(error) => info!("{address} failed a check: {error:#}"),
        }
        self.changed.notify_all();
    }

    /// Whether a new connection should wait a moment, because the first checks are still running.
    pub fn is_starting(&self) -> bool {
        let backends = self.lock();
        let best = backends
            .by_preference()
            .first()
            .map(|backend| backend.readiness);
        best.is_none_or(|readiness| readiness == Readiness::Unchecked)
    }

    pub fn candidates(&self) -> Vec<SocketAddr> {
        let backends = self.lock();
        Vec::from_iter(
            backends
                .by_preference()
                .iter()
                .map(|backend| backend.address),
        )
    }

    pub fn add_connection(&self, address: SocketAddr, connection: &Arc<Connection>) {
        match self.lock().find(address) {
            Some(backend) => {
                backend
                    .connections
                    .retain(|connection| connection.strong_count() > 0);
                backend.connections.push(Arc::downgrade(connection));
            }
            None => connection.abort(),
        }
    }

    pub fn close_quiet_connections(&self, quiet_period: Duration) {
        let backends = self.lock();
        let connections = backends.0.iter().flat_map(Backend::open_connections);
        connections
            .filter(|connection| connection.quiet_for() >= quiet_period)
            .for_each(|connection| connection.close());
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use Readiness::{Down, Ready, ShuttingDown, Suspect};

    /// Each server's port and rank are its position in the list.
    fn backends(states: &[Readiness]) -> Backends {
        let backend = |(port, &readiness): (u16, &Readiness)| Backend {
            address: ([192, 0, 2, 1], port).into(),
            rank: port.into(),
            readiness,
            is_listed: true,
            connections: Vec::new(),
        };
        Backends((0..).zip(states).map(backend).collect())
    }

    #[test]
    fn ready_servers_come_first_and_the_others_are_still_tried() {
        let backends = backends(&[Down, ShuttingDown, Suspect, Ready, Ready]);
        let ports = backends
            .by_preference()
            .into_iter()
            .map(|backend| backend.address.port());
        assert_eq!(Vec::from_iter(ports), [3, 4, 2, 1, 0]);
    }

    #[test]
    fn a_standby_is_checked_often_only_while_the_first_choice_is_unwell() {
        let are_frequent = |states: &[Readiness]| {
            let backends = backends(states);
            let intervals =
                (backends.0.iter()).map(|backend| backends.check_interval(backend.address));
            Vec::from_iter(intervals.map(|interval| interval == CHECK_INTERVAL))
        };
        assert_eq!(are_frequent(&[Down, Ready, Ready]), [false, true, false]);
        assert_eq!(are_frequent(&[Suspect, Down, Down]), [true; 3]);
    }
}
