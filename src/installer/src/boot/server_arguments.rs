//! `glowplug.server=` lets every machine boot from the same ISO or GRUB config. Each machine then
//! asks glowplug-server for its own arguments, as iPXE would have done.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};

use glowplug_base::fetch::{Fetcher, Request, RetryError, Route, Status, Url};
use glowplug_base::sys::architecture::Architecture;
use glowplug_base::sys::cmdline::{self, Parameter};
use glowplug_base::text;

use crate::net::plan::{self, Mac};
use crate::net::ports;

/// A file with one line for each machine that needs network arguments to reach the server. The line
/// holds the machine's MAC address and then those arguments.
pub const NETWORKS_PATH: &str = "/etc/glowplug/networks";
/// The file that holds the server's arguments, so that PID 1 can read them after a failure.
pub const SERVER_ARGUMENTS_PATH: &str = "/run/served-arguments";
pub const MAX_PORTS: usize = 64;

pub fn is_network((key, _): &Parameter) -> bool {
    plan::KEYS.contains(&key.as_str())
}

/// Returns this machine's network arguments from `NETWORKS_PATH`.
pub fn network_of_this_machine() -> Vec<Parameter> {
    let (table, ports) = (std::fs::read_to_string(NETWORKS_PATH), ports::all());
    let arguments = table.iter().flat_map(|text| text.lines()).find_map(|line| {
        let (mac_text, words) = line.split_once(' ')?;
        let mac: Mac = mac_text.parse().ok()?;
        (ports.iter().any(|port| port.mac == mac)).then(|| format!("BOOTIF={mac} {words}"))
    });
    cmdline::split(&arguments.unwrap_or_default())
}

/// Asks the server for this machine's arguments. The list is empty if the machine should boot from
/// its disk. A machine that is not in the cluster file keeps retrying, so that it can be added.
pub fn ask(server: &Url, timeout: Duration) -> Result<Vec<Parameter>> {
    let mut url = server.clone();
    url.set_path("/arguments");
    let mut macs: Vec<_> = ports::all()
        .iter()
        .map(|port| port.mac.to_string())
        .collect();
    macs.truncate(MAX_PORTS);
    (url.query_pairs_mut())
        .extend_pairs(macs.iter().map(|mac| ("mac", mac)))
        .append_pair("arch", Architecture::NATIVE.name());
    let fetcher = Fetcher::new(timeout, Route::Direct, &[])?;
    let line = fetcher.backoff().retry("asking the server", || {
        let reply = fetcher.exchange_any_status(&Request::get(&url), 4096)?;
        let body = String::from_utf8_lossy(&reply.body).trim().to_owned();
        match reply.status {
            status if status.is_success() => Ok(Ok(body)),
            Status::CONFLICT => Ok(Err(anyhow!(text::shorten(&body, 300)))),
            _ => Err(RetryError::transient(anyhow!(text::shorten(&body, 300)))),
        }
    });
    let line = line.flatten().context("glowplug.server")?;
    std::fs::write(SERVER_ARGUMENTS_PATH, &line)?;
    Ok(cmdline::split(&line))
}
