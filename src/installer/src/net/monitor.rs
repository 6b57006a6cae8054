//! Starts on each port as it appears, keeps resolv.conf in step, and says when to go ahead.

use std::collections::{BTreeMap, HashSet};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use crossbeam_channel::{Receiver, Sender, unbounded};
use tracing::warn;

use glowplug_base::sys::files;

use super::assignment::Assignment;
use super::domain_list;
use super::link::{BOOT_PORT_METRIC, Configured, DEAD_END_PENALTY, Link, POLL};
use super::named_ports::NamedPorts;
use super::plan::NetworkPlan;
use super::ports;

/// Exists once packets can be sent.
pub const READY_FLAG: &str = "/run/network-ready";
/// How long an address on another port waits for the port that booted. If that one is slower
/// still, it takes over when it is ready.
const GRACE: Duration = Duration::from_secs(3);
/// The same for IPv6 where IPv4 may yet come, with its time servers.
const IPV6_GRACE: Duration = Duration::from_secs(6);

/// The result is sent the addresses so far, best first, once the network can be used.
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
    /// Those that are at work, or are to be left alone.
    started: HashSet<u32>,
    /// The named ports that have no address yet.
    pending: HashSet<u32>,
    /// By port, and by whether the address is IPv6.
    configured: BTreeMap<(u32, bool), Configured>,
    ready: Sender<Vec<Configured>>,
}

impl Monitor {
    fn run(mut self, report: &Sender<Configured>, reports: &Receiver<Configured>) {
        let (mut go_at, mut has_said) = (None::<Instant>, false);
        loop {
            self.start_new_ports(report);
            let wait = if has_said {
                Duration::from_secs(1)
            } else {
                POLL
            };
            if let Ok(new) = reports.recv_timeout(wait) {
                let grace = if new.is_second_choice {
                    IPV6_GRACE
                } else {
                    self.pending.remove(&new.port.index);
                    GRACE
                };
                go_at = go_at.into_iter().chain([Instant::now() + grace]).min();
                let key = (new.port.index, new.addressing.address.addr().is_ipv6());
                self.configured.insert(key, new);
                write("/etc/resolv.conf", &self.resolver());
            }
            if !has_said && go_at.is_some_and(|at| self.is_enough() || Instant::now() > at) {
                write(READY_FLAG, "");
                let _ = self
                    .ready
                    .send(self.ranked().into_iter().cloned().collect());
                has_said = true;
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

    /// Whether waiting longer could bring no better port.
    fn is_enough(&self) -> bool {
        let firsts = self.configured.values().filter(|it| !it.is_second_choice);
        let best = firsts.map(|it| it.metric).min().unwrap_or(u32::MAX);
        let has_no_favourite = self.plan.boot_mac.is_none() && best < DEAD_END_PENALTY;
        self.pending.is_empty() && (best < 2 * BOOT_PORT_METRIC || has_no_favourite)
    }

    fn ranked(&self) -> Vec<&Configured> {
        let mut all: Vec<_> = self.configured.values().collect();
        // The hundreds tell a favoured port from another, and that from a dead end.
        all.sort_by_key(|it| (it.metric / BOOT_PORT_METRIC, it.is_second_choice, it.metric));
        all
    }

    /// musl asks all servers at once and believes the first, so only the best port's are listed.
    fn resolver(&self) -> String {
        let mut best = self.ranked();
        let has_servers = |it: &&&Configured| !it.addressing.name_servers.is_empty();
        let Some(port) = best
            .iter()
            .find(has_servers)
            .or(best.first())
            .map(|it| &it.port)
        else {
            return String::new();
        };
        let (index, name) = (port.index, port.name.clone());
        best.retain(|it| it.port.index == index);
        // musl reads three, and each family is to have one of those.
        let most = if best.len() > 1 { 2 } else { usize::MAX };
        let own = (best.iter()).flat_map(|it| it.addressing.name_servers.iter().take(most));
        let line = |server: &IpAddr| match server {
            IpAddr::V6(own) if own.is_unicast_link_local() => format!("nameserver {own}%{name}\n"),
            _ => format!("nameserver {server}\n"),
        };
        let search = domain_list::search_line(best.iter().flat_map(|it| &it.addressing.search));
        let servers = self.plan.name_servers.iter().chain(own);
        servers.map(line).chain(search).collect()
    }
}

fn write(path: &str, text: &str) {
    if let Err(error) = files::replace(path.as_ref(), text.as_bytes(), 0o644) {
        warn!("{error:#}");
    }
}
