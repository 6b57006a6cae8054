//! Brings the network up, and waits until it can be used.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use super::config::NetworkConfig;
use super::monitor;
use super::named_ports::{Drivers, NamedPorts};
use super::plan::NetworkPlan;
use super::ports::{self, Port};
use crate::sys::{files, netlink};

/// Exists once packets can be sent.
pub const READY_FLAG: &str = "/run/network-ready";

pub struct Network {
    pub time_servers: Vec<String>,
    pub config: NetworkConfig,
}

pub fn bring_up(plan: NetworkPlan, drivers: &dyn Drivers, timeout: Duration) -> Result<Network> {
    netlink::set_up(1, None).context("bringing up the loopback interface")?;
    let deadline = Instant::now() + timeout;
    let ports = NamedPorts::find(&plan, Some(drivers), deadline)?;
    let Ok(time_servers) = monitor::spawn(&plan, &ports)?.recv_deadline(deadline) else {
        bail!(
            "no network after {} s: {}",
            timeout.as_secs(),
            likely_cause(&plan)
        );
    };
    files::replace(READY_FLAG.as_ref(), b"", 0o644)?;
    Ok(Network {
        time_servers,
        config: NetworkConfig { plan, ports },
    })
}

/// The same config on a running system, whose network is left as it is.
pub fn foresee(plan: NetworkPlan) -> Result<NetworkConfig> {
    let ports = NamedPorts::find(&plan, None, Instant::now())?;
    Ok(NetworkConfig { plan, ports })
}

fn likely_cause(plan: &NetworkPlan) -> &'static str {
    match ports::all() {
        ports if ports.is_empty() => "no network port was found",
        ports if !ports.iter().any(Port::has_carrier) => "no port has a link; check the cables",
        _ if plan.uses_dhcp() => {
            "no DHCP server answered on a port with a link; check it, or give an address with ip="
        }
        _ => "a port that ip= names has no link",
    }
}
