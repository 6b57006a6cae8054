//! `glowplug.server=`: one ISO or GRUB config for every machine, which then asks glowplug-server for
//! its own arguments, as iPXE would have.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};

use glowplug_base::fetch::{Fetcher, Request, RetryError, Route, Status, Url};
use glowplug_base::sys::architecture::Architecture;
use glowplug_base::sys::cmdline::{self, Parameter};
use glowplug_base::text;

use crate::net::plan::{self, Mac};
use crate::net::ports;

/// A line for each machine that needs arguments to reach the server: its MAC address, then those.
pub const NETWORKS_PATH: &str = "/etc/glowplug/networks";
/// What the server gave, for PID 1 to read after a failure.
pub const GIVEN_PATH: &str = "/run/served-arguments";
pub const MAX_PORTS: usize = 64;

pub fn is_network((key, _): &Parameter) -> bool {
    plan::KEYS.contains(&key.as_str())
}

/// This machine's line of the table.
pub fn own_network() -> Vec<Parameter> {
    let (table, ports) = (std::fs::read_to_string(NETWORKS_PATH), ports::all());
    let own = table.iter().flat_map(|all| all.lines()).find_map(|line| {
        let (written, words) = line.split_once(' ')?;
        let mac: Mac = written.parse().ok()?;
        (ports.iter().any(|port| port.mac == mac)).then(|| format!("BOOTIF={mac} {words}"))
    });
    cmdline::split(&own.unwrap_or_default())
}

/// None if the machine is to boot from its disk. One that the cluster file lacks waits to be added.
pub fn ask(server: &Url, timeout: Duration) -> Result<Vec<Parameter>> {
    let mut url = server.clone();
    url.set_path("/arguments");
    let mut macs: Vec<_> = ports::all().iter().map(|it| it.mac.to_string()).collect();
    macs.truncate(MAX_PORTS);
    (url.query_pairs_mut())
        .extend_pairs(macs.iter().map(|mac| ("mac", mac)))
        .append_pair("arch", Architecture::OWN.name());
    let fetcher = Fetcher::new(timeout, Route::Direct, &[])?;
    let line = fetcher.patience().retry("asking the server", || {
        let reply = fetcher.exchange_any(&Request::get(&url), 4096)?;
        let said = String::from_utf8_lossy(&reply.body).trim().to_owned();
        match reply.status {
            status if status.is_success() => Ok(Ok(said)),
            Status::CONFLICT => Ok(Err(anyhow!(text::shorten(&said, 300)))),
            _ => Err(RetryError::transient(anyhow!(text::shorten(&said, 300)))),
        }
    });
    let line = line.flatten().context("glowplug.server")?;
    std::fs::write(GIVEN_PATH, &line)?;
    Ok(cmdline::split(&line))
}
