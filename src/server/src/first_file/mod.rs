//! `glowplug-server init`: makes a first cluster file from a spreadsheet's rows.

mod sheet;
mod template;

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use tracing::warn;

use glowplug_base::fetch::Url;
use glowplug_base::hash::sha256_digits;
use glowplug_base::mac::Mac;
use glowplug_base::sys::threads;
use glowplug_base::text;
use glowplug_provision::cluster_file::served::ServedBy;
use glowplug_provision::cluster_file::{Cluster, OnDisk, ReadOptions};

use crate::bmc::access::system_path;
use crate::bmc::connection::{self, Connection};
use crate::bmc::system::System;
pub use sheet::MAX_BYTES;
use sheet::Row;
pub use template::{BMC_SECRET, unknown_entry};

const BMC_TIMEOUT: Duration = Duration::from_secs(60);
const PARALLEL: usize = 16;

/// What a BMC has said about a row's machine.
struct Discovery {
    /// The first has a link, if any has.
    macs: Vec<Mac>,
    sha256: String,
}

fn discover(address: &Url, (user, password): (&str, &str)) -> Result<Discovery> {
    let deadline = Instant::now() + BMC_TIMEOUT;
    let sha256 = sha256_digits(&connection::certificate_of(address, deadline)?);
    let mut connection = Connection::open(address, &sha256, deadline)?;
    connection.log_in(user, password);
    let mut systems = System::all(&connection, system_path(address))?;
    let mut ports = match systems.pop() {
        Some(system) if systems.is_empty() => system.ports,
        Some(system) => bail!(
            "it has several systems; end its address in this machine's, such as {}",
            text::excerpt(&system.resource.path)
        ),
        None => Vec::new(),
    };
    ensure!(
        !ports.is_empty(),
        "it reports no MAC address; put one in the row"
    );
    ports.sort_by_key(|port| !port.has_link);
    let macs = ports.into_iter().map(|port| port.mac).collect();
    Ok(Discovery { macs, sha256 })
}

/// Asks the BMC of each row that has no MAC address. The rows that share a BMC go one at a time, and
/// stop at a failure, so that it sees a wrong password only once.
fn discover_all(rows: &[Row], login: Option<(&str, &str)>) -> Result<Vec<Option<Discovery>>> {
    let mut wanted =
        Vec::from_iter((rows.iter().enumerate()).filter_map(|(index, row)| {
            Some((row.bmc.as_ref().filter(|_| row.mac.is_none())?, index))
        }));
    let mut discoveries = Vec::from_iter(rows.iter().map(|_| None));
    let Some(&(_, first)) = wanted.first() else {
        return Ok(discoveries);
    };
    let login = login.with_context(|| {
        format!(
            "line {}: it has no MAC address; add one, or give --bmc-login FILE to have its BMC asked",
            rows[first].line
        )
    })?;
    wanted.sort();
    let hosts = Vec::from_iter(wanted.chunk_by(|one, other| one.0.origin() == other.0.origin()));
    let found = threads::limited(&hosts, PARALLEL, |of_host| {
        let ask = |&(address, index): &(&Url, usize)| {
            let Row { line, name, .. } = &rows[index];
            let cannot = |error| {
                warn!(
                    "line {line}: {name} has no MAC address, and its BMC at {}: {error:#}",
                    address.authority()
                )
            };
            Some((index, discover(address, login).map_err(cannot).ok()?))
        };
        Vec::from_iter(of_host.iter().map_while(ask))
    })?;
    for (index, discovery) in found.into_iter().flatten() {
        discoveries[index] = Some(discovery);
    }
    Ok(discoveries)
}

/// Returns the cluster file. A row whose BMC cannot give its MAC address gets a blank there.
pub fn from_csv(bytes: &[u8], login: Option<(&str, &str)>) -> Result<String> {
    let rows = sheet::read(bytes)?;
    let file = template::cluster_file(&rows, &discover_all(&rows, login)?);
    if let Err(error) = check_filled_in(&file) {
        warn!("the cluster file needs more than its name and the server's address: {error:#}");
    }
    Ok(file)
}

/// Reads the file as `check` would, with its first two blanks filled in.
fn check_filled_in(file: &str) -> Result<()> {
    let filled_in = (file.replace("\ncluster_name:", "\ncluster_name: example"))
        .replace("\nserver_address:", "\nserver_address: 192.0.2.1");
    let options = ReadOptions {
        by: ServedBy::USUAL_SERVER,
        recorded: None,
        includes: &OnDisk,
    };
    Cluster::parse(filled_in.as_bytes(), ".".as_ref(), &options).map(drop)
}
