//! Reads the `ClusterState` that the guard needs from the database.

use std::collections::HashSet;

use anyhow::Result;

use glowplug_cluster::kube::upgrade::VERSION_KEY;
use glowplug_cluster::lifecycle::State;
use glowplug_cluster::running::{ClusterState, Configuration, Machine};

use super::store::keys::{self, Key};
use super::store::machines::{self, Record};
use super::store::problems::{self, ProblemKind};
use super::store::{Db, bmcs, certificates, cluster_facts, installs, jobs, node_status, steps};

/// How long an installer may take from its boot to its first report.
const INSTALLER_START_SECONDS: i64 = 600;

/// Reads every machine that the cluster file lists, or once listed.
pub fn whole(db: &Db, now: i64) -> Result<ClusterState> {
    read(db, machines::every(db)?, now)
}

/// Reads only the controllers.
pub fn of_controllers(db: &Db, now: i64) -> Result<ClusterState> {
    read(db, machines::controllers(db)?, now)
}

/// Reads the machines that matter to one machine's install. The cost grows with the size of the
/// fleet only for a controller that has no running peer.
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
            .all(|(controller, _)| controller.id == machine.id)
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
    Ok(match certificates::last_expiry(db, record.id)? {
        Some(end) => end > now,
        // The server has signed nothing for this machine, so its certificates came from another
        // signer.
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
    // An installer that never reported has installed nothing. One that did report may have
    // finished, and its last report may have been lost.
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
    let switched_off = bmcs::switched_off(db)?;
    let machine = |record: Record| {
        let (state, status) = (record.state(now), node_status::get(db, record.id)?);
        let may_run = match record.is_listed() {
            true => listed_may_run(db, &record, &state, now)?,
            false => may_still_run(db, &record, now)?,
        };
        let wanted = status.as_ref().map(|status| status.wanted.configuration());
        let mut runs = (status.as_ref().filter(|_| may_run)).map(|status| status.running());
        if let Some((runs, wanted)) = runs.as_mut().zip(wanted.as_ref())
            && state.is_imported()
        {
            keep_what_import_knew(runs, wanted, &assumed);
        }
        let is_controller = runs
            .as_ref()
            .is_some_and(|config| config.identity.is_controller);
        Ok(Machine {
            id: record.id,
            etcd: record.etcd(),
            etcd_health: status
                .as_ref()
                .and_then(|status| status.present.as_ref()?.etcd_health),
            heard_at: record.heard_at,
            wanted: wanted.filter(|_| record.is_listed()),
            runs,
            missing_secrets: (status.iter().flat_map(|status| &status.wanted.secrets))
                .filter(|(_, version)| version.is_none())
                .map(|(name, _)| name.clone())
                .collect(),
            is_behind: status.is_some_and(|status| !status.drift().behind.is_empty()),
            is_rolling_controller: is_controller && steps::next_of(db, record.id)?.is_some(),
            is_switched_off: switched_off.contains(&record.id),
            name: record.listing.name,
            state,
        })
    };
    let not_loaded = "no server has loaded it since the restore; start glowplug-server run";
    Ok(ClusterState {
        machines: records.into_iter().map(machine).collect::<Result<_>>()?,
        had_etcd: facts.had_etcd,
        has_rollout: steps::last_due(db)? > 0,
        in_jobs: jobs::unfinished_names(db)?,
        file_problem: problems::get(db, ProblemKind::Cluster)?
            .or(facts.is_newly_restored.then(|| not_loaded.to_owned())),
        now,
    })
}

/// Reduces an imported machine's config to what `import` really knew. The machine has no glowplug
/// settings, and the operator may correct any value that `import` assumed.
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
