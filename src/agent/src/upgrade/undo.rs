//! Takes a node back to what it had before an upgrade.

use std::fmt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, anyhow};
use tracing::warn;

use glowplug_base::fetch::{RetryError, poll_until_ready_with_clock};
use glowplug_cluster::kube::kubelet::ENVIRONMENT_PATH;

use super::journal::{Entry, Journal};
use super::programs::ETCD_PATH;
use crate::host::{Host, RunningNode};
use crate::labels;
use crate::root::Root;
use crate::services::Restarts;
use crate::systemd::units;

const REDO_FOLDER: &str = "/var/lib/glowplug/redo";
const ETCD_PATIENCE: Duration = Duration::from_secs(90);

#[derive(Clone, Copy)]
pub enum Undone {
    Wholly,
    ExceptEtcd,
}

impl fmt::Display for Undone {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("the node went back to what it had")?;
        match self {
            Self::Wholly => Ok(()),
            Self::ExceptEtcd => out.write_str(", except for the new etcd, which has run"),
        }
    }
}

/// The paths of etcdctl and etcdutl start with etcd's.
fn is_etcd(entry: &Entry) -> bool {
    entry.path.to_string_lossy().starts_with(ETCD_PATH)
}

/// Leaves the journal open, since the node may still be cordoned.
pub fn run(host: &dyn Host, journal: &mut Journal, root: &Root) -> Result<Undone> {
    let node = host.running_node();
    let restarts = Restarts::new(root, node.map(|node| node.services()));
    let entries = || journal.entries.iter();
    if entries().any(|entry| entry.path == Path::new(ENVIRONMENT_PATH)) {
        labels::note(root)?;
    }
    let is_plain = |entry: &Entry| node.is_none() || !is_etcd(entry);
    restarts.note(entries().filter_map(|entry| entry.restarts.as_deref()))?;
    journal.undo(is_plain)?;
    if entries().any(|entry| entry.path.starts_with(units::FOLDER)) {
        restarts.reload()?;
    }
    restarts.carry_out()?;
    let undone = match node.filter(|_| entries().any(is_etcd)) {
        Some(node) => undo_etcd(host, node, journal, root)?,
        None => Undone::Wholly,
    };
    journal.forget_files()?;
    Ok(undone)
}

/// Once every member has run a new version, the old one refuses the data. So a new etcd that works
/// stays, and so does one where the old does no better.
fn undo_etcd(
    host: &dyn Host,
    node: &dyn RunningNode,
    journal: &Journal,
    root: &Root,
) -> Result<Undone> {
    let await_running_version = || {
        poll_until_ready_with_clock(host, ETCD_PATIENCE, || {
            match !node.services().has_job(units::ETCD.name) && node.etcd_is_healthy() {
                true => node.etcd_version().map_err(RetryError::transient),
                false => Err(RetryError::transient(anyhow!("etcd is not healthy"))),
            }
        })
    };
    if let Ok(running) = await_running_version() {
        let installed = host.program_version(&root.path(ETCD_PATH)?);
        if installed.is_ok_and(|installed| installed == running) {
            return Ok(Undone::ExceptEtcd);
        }
        // The upgrade ended before it restarted etcd, so the old one is still running.
        return journal.undo(is_etcd).map(|()| Undone::Wholly);
    }
    let restarts = Restarts::new(root, Some(node.services()));
    let restart = || {
        restarts
            .note([units::ETCD.name])
            .and_then(|()| restarts.carry_out())
    };
    let mut redo = Journal::open(root, REDO_FOLDER)?;
    let programs = journal.entries.iter().filter(|entry| is_etcd(entry));
    redo.keep(programs.map(|entry| (&entry.path, None)))?;
    journal.undo(is_etcd)?;
    restart()?;
    let mut undone = Undone::Wholly;
    if await_running_version().is_err() {
        warn!("the old etcd does not come up either, so the new one stays");
        redo.undo(|_| true)?;
        restart()?;
        undone = Undone::ExceptEtcd;
    }
    redo.close().map(|()| undone)
}
