//! The threads that give one port its addresses, and keep them for as long as the process lives.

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
/// A port with no way out, as a BMC's is, ranks below all others.
pub const DEAD_END_PENALTY: u32 = 1000;
pub const POLL: Duration = Duration::from_millis(50);

/// A port that has an address. Routes with a lower metric win.
#[derive(Clone)]
pub struct Configured {
    pub port: Port,
    pub metric: u32,
    pub addressing: Addressing,
    /// It is IPv6, on a port that asks for IPv4 too.
    pub is_second_choice: bool,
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
        if let Some(wish) = automatic.ipv6 {
            // The kernel adds a router's routes itself.
            let name = &self.port.name;
            let setting = format!("/proc/sys/net/ipv6/conf/{name}/ra_defrtr_metric");
            let _ = std::fs::write(setting, self.metric.to_string());
            self.clone().spawn(move |link| {
                ipv6::hold(&link.port, wish, link.metric, |own| link.announce(own))
            })?;
        }
        if automatic.ipv4 {
            self.spawn(|link| dhcp::hold_lease(&link.port, |lease| link.apply(lease)))?;
        }
        Ok(())
    }

    /// `work` begins once the port can send.
    fn spawn(self, work: impl FnOnce(&Self) -> Result<()> + Send + 'static) -> Result<()> {
        let run = move || {
            let up = netlink::set_up(self.port.index, self.assignment.mtu);
            let outcome = up.context("bringing it up, with its MTU").and_then(|()| {
                while !self.port.has_carrier() || self.port.lacks_partner() {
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
        let is_dead_end = addressing.routes.is_empty() && self.metric > BOOT_PORT_METRIC;
        self.metric + if is_dead_end { DEAD_END_PENALTY } else { 0 }
    }

    fn apply(&self, addressing: &Addressing) -> Result<()> {
        let metric = self.metric_with(addressing);
        addressing.apply(self.port.index, metric, self.assignment.mtu)?;
        self.announce(addressing)
    }

    fn announce(&self, addressing: &Addressing) -> Result<()> {
        let (own, metric) = (&self.assignment, self.metric_with(addressing));
        addressing.add_routes(&own.routes, self.port.index, metric)?;
        info!("{}: {addressing}", self.port.name);
        let asks_for_ipv4 = own.fixed.is_none() && own.automatic.ipv4;
        let _ = self.report.send(Configured {
            port: self.port.clone(),
            metric,
            addressing: addressing.clone(),
            is_second_choice: asks_for_ipv4 && addressing.address.addr().is_ipv6(),
        });
        Ok(())
    }
}
