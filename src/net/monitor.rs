//! The threads that give each port its address, and keep it for as long as the process lives.

use std::collections::{BTreeMap, HashSet};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use crossbeam_channel::{Receiver, Sender, unbounded};
use tracing::{info, warn};

use super::addressing::Addressing;
use super::dhcp;
use super::named_ports::NamedPorts;
use super::plan::{Assignment, NetworkPlan};
use super::ports::{self, Port};
use crate::sys::{files, netlink};

/// How long a lease on another port waits for the port that booted. If that one is slower still,
/// it takes over when it is ready.
const GRACE: Duration = Duration::from_secs(3);
const POLL: Duration = Duration::from_millis(50);

/// A port that has its address. Routes with a lower metric win.
struct Configured {
    metric: u32,
    addressing: Addressing,
}

const BOOT_PORT_METRIC: u32 = 100;

/// The result is sent the time servers, once the network can be used.
pub fn spawn(plan: &NetworkPlan, named: &NamedPorts) -> Result<Receiver<Vec<String>>> {
    let (report, reports) = unbounded();
    let mut pending = HashSet::new();
    for (metric, (port, assignment)) in (BOOT_PORT_METRIC..).zip(&named.assignments) {
        pending.insert(port.index);
        start(port.clone(), assignment.clone(), metric, report.clone())?;
    }
    let (ready, await_ready) = unbounded();
    let unused = named.unused.iter().map(|port| port.index);
    let monitor = Monitor {
        plan: plan.clone(),
        vlans: named.vlans.iter().map(|(_, port, _)| port.index).collect(),
        started: unused.chain(pending.iter().copied()).collect(),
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

type Report = (u32, Configured);

/// Gives a port its address from a thread of its own, which stays to renew a lease.
fn start(port: Port, assignment: Assignment, metric: u32, report: Sender<Report>) -> Result<()> {
    let work = move || {
        let apply = |addressing: &Addressing| -> Result<()> {
            // A port with no way out, as a BMC's is, ranks below all others.
            let is_dead_end = addressing.routes.is_empty() && metric > BOOT_PORT_METRIC;
            let metric = metric + if is_dead_end { 1000 } else { 0 };
            addressing.apply(port.index, metric)?;
            info!("{}: {addressing}", port.name);
            let _ = report.send((
                port.index,
                Configured {
                    metric,
                    addressing: addressing.clone(),
                },
            ));
            Ok(())
        };
        let outcome = netlink::set_up(port.index, assignment.mtu)
            .map_err(Into::into)
            .and_then(|()| {
                while !port.has_carrier() {
                    std::thread::sleep(POLL);
                }
                assignment
                    .fixed
                    .as_ref()
                    .map_or_else(|| dhcp::hold_lease(&port, apply), apply)
            });
        if let Err(error) = outcome {
            warn!("{}: {error:#}", port.name);
        }
    };
    std::thread::Builder::new()
        .name("port".into())
        .spawn(work)
        .context("starting a thread")
        .map(drop)
}

/// Starts DHCP on ports as they appear, keeps resolv.conf in step, and says when to go ahead.
struct Monitor {
    plan: NetworkPlan,
    vlans: HashSet<u32>,
    /// Those that are at work, or are to be left alone.
    started: HashSet<u32>,
    /// The named ports that have no address yet.
    pending: HashSet<u32>,
    configured: BTreeMap<u32, Configured>,
    ready: Sender<Vec<String>>,
}

impl Monitor {
    fn run(mut self, report: &Sender<Report>, reports: &Receiver<Report>) {
        let (mut first_address, mut has_said) = (None, false);
        loop {
            self.start_new_ports(report);
            let wait = if has_said {
                Duration::from_secs(1)
            } else {
                POLL
            };
            if let Ok((index, configured)) = reports.recv_timeout(wait) {
                first_address.get_or_insert_with(Instant::now);
                self.pending.remove(&index);
                self.configured.insert(index, configured);
                self.write_resolver();
            }
            if !has_said
                && first_address.is_some_and(|first| self.is_enough() || first.elapsed() > GRACE)
            {
                let servers = self
                    .by_metric()
                    .into_iter()
                    .flat_map(|addressing| &addressing.time_servers);
                has_said = self
                    .ready
                    .send(servers.map(ToString::to_string).collect())
                    .is_ok();
            }
        }
    }

    fn start_new_ports(&mut self, report: &Sender<Report>) {
        let wanted = |port: &Port| {
            self.plan.dhcp_everywhere
                || (self.plan.assignments.is_empty()
                    && (self.vlans.is_empty() || self.vlans.contains(&port.index)))
        };
        for port in ports::all().into_iter().filter(wanted) {
            if self.started.insert(port.index) {
                let metric = if Some(port.mac) == self.plan.boot_mac {
                    BOOT_PORT_METRIC
                } else {
                    2 * BOOT_PORT_METRIC + port.index
                };
                if let Err(error) = start(port, Assignment::default(), metric, report.clone()) {
                    warn!("{error:#}");
                }
            }
        }
    }

    /// Whether waiting longer could bring no better port.
    fn is_enough(&self) -> bool {
        let best = self
            .configured
            .values()
            .map(|configured| configured.metric)
            .min()
            .unwrap_or(u32::MAX);
        let has_no_favourite = self.plan.boot_mac.is_none() && best < 1000;
        self.pending.is_empty() && (best < 2 * BOOT_PORT_METRIC || has_no_favourite)
    }

    fn by_metric(&self) -> Vec<&Addressing> {
        let mut all: Vec<_> = self.configured.values().collect();
        all.sort_by_key(|configured| configured.metric);
        all.into_iter()
            .map(|configured| &configured.addressing)
            .collect()
    }

    /// musl asks all servers at once and believes the first, so only the best port's are listed.
    fn write_resolver(&self) {
        let best = self
            .by_metric()
            .into_iter()
            .find(|addressing| !addressing.name_servers.is_empty());
        let servers = self
            .plan
            .name_servers
            .iter()
            .chain(best.iter().flat_map(|addressing| &addressing.name_servers));
        let mut text: String = servers
            .map(|server| format!("nameserver {server}\n"))
            .collect();
        text.extend(
            best.and_then(|addressing| addressing.domain.as_ref())
                .map(|domain| format!("search {domain}\n")),
        );
        if let Err(error) = files::replace("/etc/resolv.conf".as_ref(), text.as_bytes(), 0o644) {
            warn!("{error:#}");
        }
    }
}
