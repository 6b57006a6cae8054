//! `glowplug vip`, with which the controllers keep each address of `api_vip` on one that is healthy.
//!
//! `election` has the rules and their timing, `lease` keeps the lease in etcd, and `interface` puts
//! the address on the network.

mod connections;
mod election;
mod interface;
mod lease;

use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tracing::{info, warn};

use glowplug_base::failure::Failure::{self, Failed, Refused};
use glowplug_base::sys::daemon::StopSignals;
use glowplug_base::sys::{netfilter, netlink, wait};
use glowplug_cluster::kube::names;

use crate::api::{Access, User};
use crate::etcd::local::LocalMember;
use crate::readiness::{CHECK_INTERVAL, Probe, Readiness};
use crate::root::Root;
use election::{Election, Step};
pub(crate) use interface::Interface;
use lease::Lease;

const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// Moving the address resets its connections, so a handover waits this long for them to end.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(1);
/// An announcement can be lost, so it is repeated at the first few renewals, and then now and again.
const FIRST_ANNOUNCEMENTS: u64 = 3;
const RENEWALS_PER_ANNOUNCEMENT: u64 = 10;

/// What this process's threads share.
#[derive(Default)]
struct Flags {
    is_api_ready: AtomicBool,
    is_stopping: AtomicBool,
}

/// Takes part in the election for each address until the process is told to stop.
pub fn run(addresses: &[IpAddr], root: &Root) -> Result<(), Failure> {
    let prepare = || {
        let api_server = Access::read(root, User::Admin)?.server;
        let (_, api_port) = names::host_and_port(&api_server).context("invalid URL of the API")?;
        Ok((
            StopSignals::hold_back()?,
            LocalMember::open(root)?,
            api_server,
            api_port,
        ))
    };
    let (signals, member, api_server, api_port) = prepare().map_err(Refused)?;
    let flags = &Flags::default();
    thread::scope(|scope| {
        scope.spawn(|| watch_api_server(Probe::new(root, &api_server), flags));
        for &address in addresses {
            let candidate = Candidate {
                address,
                api_port,
                lease: Lease::new(&member, address),
                election: Election::default(),
                held_on: None,
                renewals: 0,
            };
            scope.spawn(move || candidate.run(flags));
        }
        let waited = signals.wait();
        flags.is_stopping.store(true, Relaxed);
        waited.map_err(|error| Failed(error.into()))
    })
}

fn watch_api_server(mut probe: Probe, flags: &Flags) {
    let mut readiness = Readiness::Unchecked;
    while !flags.is_stopping.load(Relaxed) {
        let started = Instant::now();
        let checked = probe.check();
        let before = readiness;
        readiness = before.after(&checked);
        if let Err(error) = &checked
            && readiness != before
        {
            warn!("this controller's API server is not ready: {error:#}");
        }
        (flags.is_api_ready).store(readiness <= Readiness::Suspect, Relaxed);
        let pause = CHECK_INTERVAL.saturating_sub(started.elapsed());
        wait::until(pause, || flags.is_stopping.load(Relaxed));
    }
}

/// This controller's part in the election for one address.
struct Candidate<'a> {
    address: IpAddr,
    api_port: u16,
    lease: Lease<'a>,
    election: Election,
    /// The interface that the address was last added to.
    held_on: Option<Interface>,
    renewals: u64,
}

impl Candidate<'_> {
    fn run(mut self, flags: &Flags) {
        let mut last_error = String::new();
        loop {
            let (started, is_stopping) = (Instant::now(), flags.is_stopping.load(Relaxed));
            let error = self
                .step(!is_stopping && flags.is_api_ready.load(Relaxed))
                .err();
            let error = error.map(|error| format!("{error:#}")).unwrap_or_default();
            if !error.is_empty() && error != last_error {
                warn!("{}: {error}", self.address);
            }
            last_error = error;
            if is_stopping {
                return;
            }
            thread::sleep(POLL_INTERVAL.saturating_sub(started.elapsed()));
        }
    }

    fn step(&mut self, is_healthy: bool) -> Result<()> {
        // A controller that is not on the address's network must not win the election.
        let interface = Interface::for_address(self.address);
        let is_eligible = is_healthy && interface.is_ok();
        if !is_eligible {
            self.let_go(HANDOVER_TIMEOUT)?;
        }
        let record = self.lease.read()?;
        match self.election.next(&record, is_eligible, Instant::now()) {
            Step::Follow => self.let_go(Duration::ZERO).and(interface.map(drop)),
            Step::Keep => Ok(()),
            Step::Release => self.lease.replace(&record, election::RELEASED).map(drop),
            Step::Claim => {
                let (value, sent_at) = (self.election.new_claim(), Instant::now());
                match self.lease.replace(&record, &value)? {
                    true => self.hold(interface?, sent_at),
                    false => Ok(()),
                }
            }
        }
    }

    /// Adds or refreshes the address, for as long as a claim that was sent at `sent_at` allows.
    fn hold(&mut self, interface: Interface, sent_at: Instant) -> Result<()> {
        let lifetime = || election::address_lifetime(sent_at.elapsed());
        let seconds = lifetime().context("etcd took too long to renew the lease")?;
        if self.held_on.as_ref() != Some(&interface) {
            self.let_go(Duration::ZERO)?;
            info!("taking {} on {}", self.address, interface.name);
        }
        let interface = self.held_on.insert(interface);
        interface.add(self.address, seconds)?;
        // The process may have been paused between reading the clock and adding the address.
        let Some(remaining) = lifetime() else {
            return self.let_go(Duration::ZERO);
        };
        if remaining < seconds {
            interface.add(self.address, remaining)?;
        }
        self.election.renewed(sent_at);
        self.renewals += 1;
        if self.renewals <= FIRST_ANNOUNCEMENTS
            || self.renewals.is_multiple_of(RENEWALS_PER_ANNOUNCEMENT)
        {
            interface.announce(self.address)?;
        }
        Ok(())
    }

    /// Removes the address, once it has no connection or `patience` has run out.
    fn let_go(&mut self, patience: Duration) -> Result<()> {
        if let Some(interface) = &self.held_on {
            let server = SocketAddr::new(self.address, self.api_port);
            // A client that connects from now on tries again, and then reaches the next holder.
            let _barrier = netfilter::drop_new_connections(server)
                .inspect_err(|error| warn!("new connections cannot be held back: {error}"));
            wait::until(patience, || connections::clients_of(server).is_empty());
            // A client that keeps its connection open would otherwise learn of the move only when
            // its next request failed. The address must go even if the kernel cannot do this.
            for client in connections::clients_of(server) {
                let _ = netlink::reset_connection(server, client);
            }
            interface.remove(self.address)?;
            info!("gave up {}", self.address);
            (self.held_on, self.renewals) = (None, 0);
        }
        Ok(())
    }
}
