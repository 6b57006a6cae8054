//! Configures each port as it appears, keeps resolv.conf up to date, and reports when the network
//! is ready.

use std::collections::{BTreeMap, HashSet};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use crossbeam_channel::{Receiver, Sender, unbounded};
use tracing::warn;

use glowplug_base::sys::files;

use super::assignment::Assignment;
use super::domain_list;
use super::link::{BOOT_PORT_METRIC, Configured, Link, NO_ROUTES_PENALTY, POLL};
use super::named_ports::NamedPorts;
use super::plan::NetworkPlan;
use super::ports;

/// This file exists once packets can be sent.
pub const READY_FLAG: &str = "/run/network-ready";
/// How long to wait for the boot port after another port gets an address. If the boot port is
/// slower than that, it takes over once it is ready.
const GRACE: Duration = Duration::from_secs(3);
/// How long to wait for IPv4, which may bring time servers, after a port gets an IPv6 address.
const IPV6_GRACE: Duration = Duration::from_secs(6);

/// Starts the monitor. Once the network is usable, the returned channel receives the addresses
/// configured so far, best first.
pub fn spawn(plan: &NetworkPlan, named: &NamedPorts) -> Result<Receiver<Vec<Configured>>> {
    let (report, reports) = unbounded();
    let mut pending = HashSet::new();
    for (metric, (port, assignment)) in (BOOT_PORT_METRIC..).zip(&named.assignments) {
        pending.insert(port.index);
        let link = Link {
            port: port.clone(),
            assignment: assignment.clone(),
            metric,
            report: report.clone(),
        };
        link.start()?;
    }
    let (ready, await_ready) = unbounded();
    let members = named.bonds.iter().flat_map(|bond| &bond.members);
    let left_alone = named.unused.iter().chain(members).map(|port| port.index);
    let monitor = Monitor {
        plan: plan.clone(),
        started: left_alone.chain(pending.iter().copied()).collect(),
        pending,
        configured: BTreeMap::new(),
        ready,
    };
    std::thread::Builder::new()
        .name("network".into())
        .spawn(move || monitor.run(&report, &reports))
        .context("starting a thread")?;
    Ok(await_ready)
}

struct Monitor {
    plan: NetworkPlan,
    /// The indexes of the ports that are already being configured, or that must be left alone.
    started: HashSet<u32>,
    /// The indexes of the named ports that have no address yet.
    pending: HashSet<u32>,
    /// The configured addresses, keyed by port index and by whether the address is IPv6.
    configured: BTreeMap<(u32, bool), Configured>,
    ready: Sender<Vec<Configured>>,
}

impl Monitor {
    fn run(mut self, report: &Sender<Configured>, reports: &Receiver<Configured>) {
        let (mut ready_at, mut has_reported_ready) = (None::<Instant>, false);
        loop {
            self.start_new_ports(report);
            let wait = if has_reported_ready {
                Duration::from_secs(1)
            } else {
                POLL
            };
            if let Ok(new) = reports.recv_timeout(wait) {
                let grace = if new.is_ipv6_fallback {
                    IPV6_GRACE
                } else {
                    self.pending.remove(&new.port.index);
                    GRACE
                };
                ready_at = ready_at.into_iter().chain([Instant::now() + grace]).min();
                let key = (new.port.index, new.addressing.address.addr().is_ipv6());
                self.configured.insert(key, new);
                write("/etc/resolv.conf", &self.resolver());
            }
            if !has_reported_ready
                && ready_at.is_some_and(|deadline| self.is_enough() || Instant::now() > deadline)
            {
                write(READY_FLAG, "");
                let _ = self
                    .ready
                    .send(self.ranked().into_iter().cloned().collect());
                has_reported_ready = true;
            }
        }
    }

    fn start_new_ports(&mut self, report: &Sender<Configured>) {
        let Some(automatic) = self.plan.on_other_ports() else {
            return;
        };
        for port in ports::all() {
            if self.started.insert(port.index) {
                let metric = if Some(port.mac) == self.plan.boot_mac {
                    BOOT_PORT_METRIC
                } else {
                    2 * BOOT_PORT_METRIC + port.index
                };
                let link = Link {
                    port,
                    assignment: Assignment::automatic(automatic),
                    metric,
                    report: report.clone(),
                };
                if let Err(error) = link.start() {
                    warn!("{error:#}");
                }
            }
        }
    }

    /// Whether there is no better port left to wait for.
    fn is_enough(&self) -> bool {
        let first_choices = self
            .configured
            .values()
            .filter(|configured| !configured.is_ipv6_fallback);
        let best = first_choices
            .map(|configured| configured.metric)
            .min()
            .unwrap_or(u32::MAX);
        let accepts_any_port = self.plan.boot_mac.is_none() && best < NO_ROUTES_PENALTY;
        self.pending.is_empty() && (best < 2 * BOOT_PORT_METRIC || accepts_any_port)
    }

    fn ranked(&self) -> Vec<&Configured> {
        let mut all: Vec<_> = self.configured.values().collect();
        // The hundreds of the metric separate preferred ports, other ports, and ports with no
        // routes.
        all.sort_by_key(|configured| {
            (
                configured.metric / BOOT_PORT_METRIC,
                configured.is_ipv6_fallback,
                configured.metric,
            )
        });
        all
    }

    /// Returns the contents of resolv.conf. musl queries all servers at once and accepts the first
    /// answer, so only the best port's servers are listed.
    fn resolver(&self) -> String {
        let mut best = self.ranked();
        let has_servers =
            |configured: &&&Configured| !configured.addressing.name_servers.is_empty();
        let Some(port) = best
            .iter()
            .find(has_servers)
            .or(best.first())
            .map(|configured| &configured.port)
        else {
            return String::new();
        };
        let (index, name) = (port.index, port.name.clone());
        best.retain(|configured| configured.port.index == index);
        // musl uses only three servers, and each address family must get at least one of them.
        let max_per_family = if best.len() > 1 { 2 } else { usize::MAX };
        let port_servers = (best.iter()).flat_map(|configured| {
            configured
                .addressing
                .name_servers
                .iter()
                .take(max_per_family)
        });
        let line = |server: &IpAddr| match server {
            IpAddr::V6(address) if address.is_unicast_link_local() => {
                format!("nameserver {address}%{name}\n")
            }
            _ => format!("nameserver {server}\n"),
        };
        let search = domain_list::search_line(
            best.iter()
                .flat_map(|configured| &configured.addressing.search),
        );
        let servers = self.plan.name_servers.iter().chain(port_servers);
        servers.map(line).chain(search).collect()
    }
}

fn write(path: &str, text: &str) {
    if let Err(error) = files::replace(path.as_ref(), text.as_bytes(), 0o644) {
        warn!("{error:#}");
    }
}
