//! Takes a node back to what it had before an upgrade.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use tracing::warn;

use super::journal::{Entry, Journal};
use crate::kube::kubelet::ENVIRONMENT_PATH;
use crate::node::etcd::local::Local;
use crate::node::root::Root;
use crate::node::{labels, services};
use crate::sys::wait;

/// How the paths of etcd's three programs start.
const ETCD_PROGRAMS: &str = "/opt/bin/etcd";
const REDO_FOLDER: &str = "/var/lib/glowplug/redo";
const ETCD_PATIENCE: Duration = Duration::from_secs(90);

fn is_etcd(entry: &Entry) -> bool {
    entry.path.to_string_lossy().starts_with(ETCD_PROGRAMS)
}

pub fn run(journal: &mut Journal, root: &Root) -> Result<()> {
    if journal
        .entries
        .iter()
        .any(|own| own.path == Path::new(ENVIRONMENT_PATH))
    {
        labels::note(root)?;
    }
    let units = journal.entries.iter().filter(|own| !is_etcd(own));
    services::note_restarts(root, units.filter_map(|own| own.restarts.as_deref()))?;
    journal.undo(|own| !is_etcd(own))?;
    services::restart_noted()?;
    if journal.entries.iter().any(is_etcd) {
        undo_etcd(journal, &Local::open(root)?)?;
    }
    journal.close()
}

/// Once every member has run a new version, the old one refuses the data. So a new etcd that works
/// stays, and so does one where the old does no better.
fn undo_etcd(journal: &Journal, etcd: &Local) -> Result<()> {
    let comes_up = || wait::until(ETCD_PATIENCE, || etcd.is_healthy(&etcd.client_url));
    if comes_up() {
        return Ok(());
    }
    let mut redo = Journal::open(REDO_FOLDER.as_ref())?;
    let programs = journal.entries.iter().filter(|own| is_etcd(own));
    redo.keep(programs.map(|own| (own.path.clone(), None)))?;
    journal.undo(is_etcd)?;
    etcd.start()?;
    if !comes_up() {
        warn!("the old etcd does not come up either, so the new one stays");
        redo.undo(|_| true)?;
        etcd.start()?;
    }
    redo.close()
}
