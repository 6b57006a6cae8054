//! Brings the network up, and waits until it can be used.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use crossbeam_channel::Receiver;

use glowplug_base::sys::netlink;

use super::assignment::Assignment;
use super::config::NetworkConfig;
use super::link::Configured;
use super::monitor;
use super::named_ports::{Drivers, NamedPorts};
use super::plan::NetworkPlan;
use super::ports::{self, Port};

pub struct Network {
    pub time_servers: Vec<String>,
    pub config: NetworkConfig,
}

pub fn bring_up(plan: NetworkPlan, drivers: &dyn Drivers, timeout: Duration) -> Result<Network> {
    let deadline = Instant::now() + timeout;
    let (mut config, ready) = begin(plan, drivers, deadline)?;
    let Ok(all) = ready.recv_deadline(deadline) else {
        let seconds = timeout.as_secs();
        bail!("no network after {seconds} s: {}", likely_cause(&config));
    };
    keep_ipv6_identity(&mut config, &all);
    let time_servers = all
        .iter()
        .flat_map(|configured| &configured.addressing.time_servers);
    Ok(Network {
        time_servers: time_servers.map(ToString::to_string).collect(),
        config,
    })
}

/// Like `bring_up`, but does not wait for an address. This is for an install that may not need the
/// network.
pub fn start(plan: NetworkPlan, drivers: &dyn Drivers, timeout: Duration) -> Result<Network> {
    Ok(Network {
        time_servers: Vec::new(),
        config: begin(plan, drivers, Instant::now() + timeout)?.0,
    })
}

fn begin(
    plan: NetworkPlan,
    drivers: &dyn Drivers,
    deadline: Instant,
) -> Result<(NetworkConfig, Receiver<Vec<Configured>>)> {
    netlink::set_up(1, None).context("bringing up the loopback interface")?;
    let ports = NamedPorts::find(&plan, Some(drivers), deadline)?;
    let ready = monitor::spawn(&plan, &ports)?;
    Ok((NetworkConfig { plan, ports }, ready))
}

/// Adds an assignment for the best port if it has only IPv6, even though no argument names it. The
/// system's default unit would contact DHCPv6 as a new client, and get a different address.
fn keep_ipv6_identity(config: &mut NetworkConfig, ranked: &[Configured]) {
    let (Some(automatic), Some(best)) = (config.plan.on_other_ports(), ranked.first()) else {
        return;
    };
    let assignments = &mut config.ports.assignments;
    if best.addressing.address.addr().is_ipv6()
        && (assignments.iter()).all(|(port, _)| port.index != best.port.index)
    {
        assignments.push((best.port.clone(), Assignment::automatic(automatic)));
    }
}

/// Computes the same config as `bring_up` on a running system, without changing that system's
/// network.
pub fn predict(plan: NetworkPlan) -> Result<NetworkConfig> {
    let ports = NamedPorts::find(&plan, None, Instant::now())?;
    Ok(NetworkConfig { plan, ports })
}

fn likely_cause(NetworkConfig { plan, ports }: &NetworkConfig) -> String {
    let all = ports::all();
    let is_unanswered = |bonded: &&super::named_ports::Bonded| {
        bonded.interface.lacks_lacp_partner() && bonded.members.iter().any(Port::has_carrier)
    };
    if let Some(bonded) = ports.bonds.iter().find(is_unanswered) {
        return format!(
            "the switch never answered LACP on {}; set its ports up as one LACP group, or use mode=active-backup",
            bonded.bond.name
        );
    }
    let automatic = ports
        .assignments
        .iter()
        .filter(|(_, assignment)| assignment.fixed.is_none());
    let automatic = automatic.map(|(_, assignment)| assignment.automatic);
    let automatic =
        (automatic.chain(plan.on_other_ports())).reduce(|combined, next| combined.and(next));
    let cause = match automatic.map(|automatic| (automatic.ipv4, automatic.ipv6.is_some())) {
        _ if all.is_empty() => return "no network port was found".into(),
        _ if !all.iter().any(Port::has_carrier) => {
            return "no port has a link; check the cables".into();
        }
        None => return "a port that ip= names has no link".into(),
        Some((_, false)) => "no DHCP server answered on a port with a link",
        Some((true, _)) => "no DHCP server answered on a port with a link, nor an IPv6 router",
        Some((false, _)) => "no IPv6 router or DHCPv6 server gave an address on a port with a link",
    };
    format!("{cause}; check it, or give an address with ip=")
}
