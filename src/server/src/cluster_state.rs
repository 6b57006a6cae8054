//! Reads what the guard needs from the database.

use std::collections::HashSet;

use anyhow::Result;

use glowplug_cluster::kube::upgrade::VERSION_KEY;
use glowplug_cluster::lifecycle::State;
use glowplug_cluster::running::{ClusterState, Configuration, Machine};

use super::store::keys::{self, Key};
use super::store::machines::{self, Record};
use super::store::problems::{self, ProblemKind};
use super::store::{Db, certificates, cluster_facts, installs, node_status, steps};

/// How long an installer may take from its boot to its first report.
const INSTALLER_START_SECONDS: i64 = 600;

/// Every machine that the cluster file lists, or once did.
pub fn whole(db: &Db, now: i64) -> Result<ClusterState> {
    read(db, machines::every(db)?, now)
}

/// The controllers alone.
pub fn of_controllers(db: &Db, now: i64) -> Result<ClusterState> {
    read(db, machines::controllers(db)?, now)
}

/// All that matters to one machine's install. Only the install of a controller that has no running
/// peer depends on the size of the fleet.
pub fn around(db: &Db, machine: &Record, now: i64) -> Result<ClusterState> {
    let mut cluster = of_controllers(db, now)?;
    let mut ids = keys::holders_of_domain(db, &machine.listing.domain)?;
    ids.push(machine.id);
    if machine.has_stored_reinstall() {
        ids.append(&mut node_status::on_other_hardware(db)?);
    }
    let mut others = ids
        .into_iter()
        .map(|id| machines::get(db, id))
        .collect::<Result<Vec<_>>>()?;
    if machine.listing.is_controller
        && cluster
            .running_controllers()
            .all(|(it, _)| it.id == machine.id)
    {
        others.append(&mut machines::installed(db)?);
    }
    let mut seen: HashSet<_> = cluster.machines.iter().map(|known| known.id).collect();
    others.retain(|record| seen.insert(record.id));
    cluster
        .machines
        .append(&mut read(db, others, now)?.machines);
    Ok(cluster)
}

/// Whether a machine that has left the cluster file can still act as a node of the cluster.
pub fn may_still_run(db: &Db, record: &Record, now: i64) -> Result<bool> {
    Ok(match certificates::last_end(db, record.id)? {
        Some(end) => end > now,
        // Another signer has given it its certificates.
        None => matches!(record.state(now), State::Enrolled | State::Imported),
    })
}

/// Whether a listed machine has a system of this cluster, as far as the server can tell.
pub fn may_have_system(state: &State, keys: &[Key], now: i64) -> bool {
    state.has_system() || keys.iter().any(|key| key.is_waiting(now))
}

fn listed_may_run(db: &Db, record: &Record, state: &State, now: i64) -> Result<bool> {
    let State::Listed {
        booted_at: Some(booted_at),
        ..
    } = state
    else {
        return Ok(state.has_system() || may_have_system(state, &keys::of(db, record.id)?, now));
    };
    // An installer that has never reported has installed nothing. One that has may have finished unheard.
    Ok(now - booted_at < INSTALLER_START_SECONDS
        || installs::get(db, &record.listing.mac)?.is_some()
        || keys::of(db, record.id)?
            .iter()
            .any(|key| key.is_waiting(now)))
}

fn read(db: &Db, records: Vec<Record>, now: i64) -> Result<ClusterState> {
    let facts = cluster_facts::get(db)?;
    let assumed: HashSet<_> = facts
        .assumed_by_import
        .iter()
        .flatten()
        .map(String::as_str)
        .collect();
    let machine = |record: Record| {
        let (state, entry) = (record.state(now), node_status::get(db, record.id)?);
        let may_run = match record.is_listed() {
            true => listed_may_run(db, &record, &state, now)?,
            false => may_still_run(db, &record, now)?,
        };
        let wanted = entry.as_ref().map(|entry| entry.wanted.configuration());
        let mut runs = (entry.as_ref().filter(|_| may_run)).map(|entry| entry.running());
        if let Some((runs, wanted)) = runs.as_mut().zip(wanted.as_ref())
            && state.is_imported()
        {
            keep_what_import_knew(runs, wanted, &assumed);
        }
        let is_controller = runs.as_ref().is_some_and(|it| it.identity.is_controller);
        Ok(Machine {
            id: record.id,
            etcd: record.etcd(),
            etcd_health: entry
                .as_ref()
                .and_then(|entry| entry.present.as_ref()?.etcd_health),
            heard_at: record.heard_at,
            wanted: wanted.filter(|_| record.is_listed()),
            runs,
            is_behind: entry.is_some_and(|entry| !entry.gap().behind.is_empty()),
            is_rolling_controller: is_controller && steps::has_open(db, record.id)?,
            name: record.listing.name,
            state,
        })
    };
    let not_loaded = "no server has loaded it since the restore; start glowplug-server run";
    Ok(ClusterState {
        machines: records.into_iter().map(machine).collect::<Result<_>>()?,
        had_etcd: facts.had_etcd,
        file_problem: problems::get(db, ProblemKind::Cluster)?
            .or(facts.is_newly_restored.then(|| not_loaded.to_owned())),
        now,
    })
}

/// An imported machine has no settings of glowplug's, and the operator corrects what import assumed.
fn keep_what_import_knew(
    runs: &mut Configuration,
    wanted: &Configuration,
    assumed: &HashSet<&str>,
) {
    runs.settings.clear();
    runs.facts
        .fixed
        .retain(|key, _| !assumed.contains(key.as_str()));
    if assumed.contains(VERSION_KEY) {
        runs.facts.baseline = wanted.facts.baseline.clone();
    }
}
