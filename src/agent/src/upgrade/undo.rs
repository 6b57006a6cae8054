//! Rolls a node back to its state before an upgrade.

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
use crate::system::{derived, restart};
use crate::systemd::units;

const REDO_FOLDER: &str = "/var/lib/glowplug/redo";
const ETCD_TIMEOUT: Duration = Duration::from_secs(90);

#[derive(Clone, Copy)]
pub enum Rollback {
    Complete,
    ExceptEtcd,
}

impl fmt::Display for Rollback {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("the node was rolled back")?;
        match self {
            Self::Complete => Ok(()),
            Self::ExceptEtcd => out.write_str(", except for the new etcd, which has already run"),
        }
    }
}

/// Also matches etcdctl and etcdutl, whose paths start with etcd's.
fn is_etcd(entry: &Entry) -> bool {
    entry.path.to_string_lossy().starts_with(ETCD_PATH)
}

/// Restores the journal's files and restarts their services. The journal stays open, because the
/// node may still be cordoned.
pub fn run(host: &dyn Host, journal: &mut Journal, root: &Root) -> Result<Rollback> {
    restore(host, host.running_node(), journal, root)
}

/// Restores the journal's files on a node that is about to reboot, or has restarted nothing.
pub fn files_only(host: &dyn Host, journal: &mut Journal, root: &Root) -> Result<Rollback> {
    restore(host, None, journal, root)
}

fn restore(
    host: &dyn Host,
    node: Option<&dyn RunningNode>,
    journal: &mut Journal,
    root: &Root,
) -> Result<Rollback> {
    let restarts = Restarts::new(root, node.map(|node| node.services()));
    let entries = || journal.entries.iter();
    if entries().any(|entry| entry.path == Path::new(ENVIRONMENT_PATH)) {
        labels::mark_pending(root)?;
    }
    let is_restored_first = |entry: &Entry| node.is_none() || !is_etcd(entry);
    restarts.schedule(entries().filter_map(|entry| entry.restarts.as_deref()))?;
    let saved_effects = entries().find_map(|entry| entry.effects.as_ref());
    let effects = node.zip(saved_effects);
    effects.map_or(Ok(()), |(node, effects)| {
        restart::before_writing(effects, node, root)
    })?;
    journal.undo(is_restored_first)?;
    if let Some(node) = host.running_node() {
        derived::relabel(entries().map(|entry| &*entry.path), node, root)?;
        if saved_effects.is_some_and(|effects| effects.updates_trust_store) {
            derived::update_trust_store(node, root)?;
        }
    }
    if let Some((node, effects)) = effects {
        restart::after_writing(effects, node, root)?;
    }
    if entries().any(|entry| entry.path.starts_with(units::FOLDER)) {
        restarts.reload()?;
    }
    restarts.carry_out()?;
    let rollback = match node.filter(|_| entries().any(is_etcd)) {
        Some(node) => undo_etcd(host, node, journal, root)?,
        None => Rollback::Complete,
    };
    journal.forget_files()?;
    Ok(rollback)
}

/// Rolls etcd back only if that helps. Once every member has run a new version, the old version
/// refuses the data. So the new etcd stays if it is healthy, or if the old one does not start
/// either.
fn undo_etcd(
    host: &dyn Host,
    node: &dyn RunningNode,
    journal: &Journal,
    root: &Root,
) -> Result<Rollback> {
    let await_running_version = || {
        poll_until_ready_with_clock(host, ETCD_TIMEOUT, || {
            match !node.services().has_job(units::ETCD.name) && node.etcd_is_healthy() {
                true => node.etcd_version().map_err(RetryError::transient),
                false => Err(RetryError::transient(anyhow!("etcd is not healthy"))),
            }
        })
    };
    if let Ok(running) = await_running_version() {
        let installed = host.program_version(&root.path(ETCD_PATH)?);
        if installed.is_ok_and(|installed| installed == running) {
            return Ok(Rollback::ExceptEtcd);
        }
        // The upgrade ended before it restarted etcd, so the old one is still running.
        return journal.undo(is_etcd).map(|()| Rollback::Complete);
    }
    let restarts = Restarts::new(root, Some(node.services()));
    let restart = || {
        restarts
            .schedule([units::ETCD.name])
            .and_then(|()| restarts.carry_out())
    };
    let mut redo = Journal::open(root, REDO_FOLDER)?;
    let programs = journal.entries.iter().filter(|entry| is_etcd(entry));
    redo.save(programs.map(|entry| (&entry.path, None)))?;
    journal.undo(is_etcd)?;
    restart()?;
    let mut rollback = Rollback::Complete;
    if await_running_version().is_err() {
        warn!("the old etcd does not start either, so the new one stays");
        redo.undo(|_| true)?;
        restart()?;
        rollback = Rollback::ExceptEtcd;
    }
    redo.close().map(|()| rollback)
}
