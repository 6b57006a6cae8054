//! Reports what loading a cluster file would do, without changing anything.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;

use anyhow::{Context, Result};

use glowplug_cluster::kube::defaults::Baseline;
use glowplug_cluster::lifecycle::State;
use glowplug_provision::cluster_file::served::ServedBy;
use glowplug_provision::cluster_file::{Cluster, OnDisk, ReadOptions};

use super::installs::{self, Next};
use super::loader::{self, Loader};
use super::rollout::start::{self, Request, Summary};
use super::store::machines::{self, Record};
use super::store::{Db, Folder, copy_in_memory, versions};

/// Runs the checks that need no state.
pub fn check(path: &Path) -> Result<Cluster> {
    read(path, None)
}

/// Lists the cluster's images. Where the file names no versions, those of the state apply.
pub fn images(path: &Path, folder: &Folder) -> Result<BTreeSet<String>> {
    read(path, versions::of(folder)?.as_ref())?.images()
}

fn read(path: &Path, recorded: Option<&Baseline>) -> Result<Cluster> {
    let options = ReadOptions {
        by: ServedBy::USUAL_SERVER,
        recorded,
        includes: &OnDisk,
    };
    loader::read_cluster(path, &options)
}

/// Loads the file into a copy of the state, just as the server would load it into the real one.
pub fn plan(path: &Path, folder: &Folder, now: i64) -> Result<Summary> {
    let mut db = copy_in_memory(&folder.open()?)?;
    let before = machines::every(&db)?;
    let before: HashMap<_, _> = before.iter().map(|record| (record.id, record)).collect();
    let mut loader = Loader::like_last_server(&db, path)?;
    let candidate = loader.read(folder)?;
    loader.load(&mut db, folder, candidate, now)?;
    let mut lines = Vec::new();
    for record in machines::every(&db)? {
        let changes = listing_changes(&db, before.get(&record.id).copied(), &record, now)?;
        lines.extend(
            changes
                .iter()
                .map(|change| format!("{}: {change}", record.listing.name)),
        );
    }
    let mut summary = start::dry_run(&mut db, &Request::default(), now)
        .context("a rollout of this file would be refused")?;
    summary.lines.splice(..0, lines);
    Ok(summary)
}

/// Describes what the file does to a machine, apart from changing its settings.
fn listing_changes(db: &Db, old: Option<&Record>, new: &Record, now: i64) -> Result<Vec<String>> {
    let mut changes = Vec::new();
    match (old.filter(|old| old.is_listed()), new.is_listed()) {
        (None, false) => return Ok(changes),
        (Some(_), false) => {
            changes.push("leaves the cluster file, and gets no more certificates".to_owned())
        }
        (None, true) if old.is_some() => changes.push("is listed again".to_owned()),
        (None, true) => changes.push("is new".to_owned()),
        (Some(Record { listing: old, .. }), true) => {
            changes.extend(
                (old.name != new.listing.name).then(|| format!("is renamed from {}", old.name)),
            );
            changes.extend((old.mac != new.listing.mac).then(|| {
                format!(
                    "its MAC address changes from {} to {}",
                    old.mac, new.listing.mac
                )
            }));
        }
    }
    let is_due = |record: &Record| matches!(record.state(now), State::Reinstalling(_));
    if old.is_some_and(is_due) && !is_due(new) {
        changes.push("its reinstall is cancelled".to_owned());
    }
    if new.is_listed()
        && let Next::Held { reason, .. } = installs::next_boot(db, new, now)?
    {
        changes.push(reason);
    }
    Ok(changes)
}
