//! Runs the threads that get one port's addresses, and maintain them for as long as the process
//! runs.

use std::time::Duration;

use anyhow::{Context, Result};
use crossbeam_channel::Sender;
use tracing::{info, warn};

use glowplug_base::sys::netlink;

use super::addressing::Addressing;
use super::assignment::Assignment;
use super::ports::Port;
use super::{dhcp, ipv6};

pub const BOOT_PORT_METRIC: u32 = 100;
/// Added to the metric of a port that has no routes, such as a BMC's port, so that it ranks below
/// all others.
pub const NO_ROUTES_PENALTY: u32 = 1000;
pub const POLL: Duration = Duration::from_millis(50);

/// A port that has an address. Routes with a lower metric win.
#[derive(Clone)]
pub struct Configured {
    pub port: Port,
    pub metric: u32,
    pub addressing: Addressing,
    /// Whether this is an IPv6 address on a port that also requests IPv4.
    pub is_ipv6_fallback: bool,
}

#[derive(Clone)]
pub struct Link {
    pub port: Port,
    pub assignment: Assignment,
    pub metric: u32,
    pub report: Sender<Configured>,
}

impl Link {
    pub fn start(self) -> Result<()> {
        let automatic = self.assignment.automatic;
        if let Some(fixed) = self.assignment.fixed.clone() {
            return self.spawn(move |link| link.apply(&fixed));
        }
        if let Some(mode) = automatic.ipv6 {
            // The kernel itself adds the routes from router advertisements, so it needs to know the
            // metric.
            let name = &self.port.name;
            let setting = format!("/proc/sys/net/ipv6/conf/{name}/ra_defrtr_metric");
            let _ = std::fs::write(setting, self.metric.to_string());
            self.clone().spawn(move |link| {
                ipv6::hold(&link.port, mode, link.metric, |addressing| {
                    link.announce(addressing)
                })
            })?;
        }
        if automatic.ipv4 {
            self.spawn(|link| dhcp::hold_lease(&link.port, |lease| link.apply(lease)))?;
        }
        Ok(())
    }

    /// Brings the port up in a new thread, and runs `work` once the port can send packets.
    fn spawn(self, work: impl FnOnce(&Self) -> Result<()> + Send + 'static) -> Result<()> {
        let run = move || {
            let up = netlink::set_up(self.port.index, self.assignment.mtu);
            let outcome = up
                .context("bringing it up and setting its MTU")
                .and_then(|()| {
                    while !self.port.has_carrier() || self.port.lacks_lacp_partner() {
                        std::thread::sleep(POLL);
                    }
                    work(&self)
                });
            if let Err(error) = outcome {
                warn!("{}: {error:#}", self.port.name);
            }
        };
        let thread = std::thread::Builder::new().name("port".into());
        thread.spawn(run).context("starting a thread").map(drop)
    }

    fn metric_with(&self, addressing: &Addressing) -> u32 {
        let has_no_routes = addressing.routes.is_empty() && self.metric > BOOT_PORT_METRIC;
        self.metric + if has_no_routes { NO_ROUTES_PENALTY } else { 0 }
    }

    fn apply(&self, addressing: &Addressing) -> Result<()> {
        let metric = self.metric_with(addressing);
        addressing.apply(self.port.index, metric, self.assignment.mtu)?;
        self.announce(addressing)
    }

    fn announce(&self, addressing: &Addressing) -> Result<()> {
        let (assignment, metric) = (&self.assignment, self.metric_with(addressing));
        addressing.add_routes(&assignment.routes, self.port.index, metric)?;
        info!("{}: {addressing}", self.port.name);
        let asks_for_ipv4 = assignment.fixed.is_none() && assignment.automatic.ipv4;
        let _ = self.report.send(Configured {
            port: self.port.clone(),
            metric,
            addressing: addressing.clone(),
            is_ipv6_fallback: asks_for_ipv4 && addressing.address.addr().is_ipv6(),
        });
        Ok(())
    }
}
