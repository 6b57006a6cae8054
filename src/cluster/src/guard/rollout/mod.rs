//! Chooses the machines that a rollout upgrades, and checks that it is safe to. `order` then puts
//! the steps in order, and `pace` decides which of them run together.

pub mod order;
pub mod pace;
#[cfg(test)]
mod tests;

use std::collections::{BTreeSet, HashSet};

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::action::{self, Action};
use super::compatibility::{self, Peer};
use crate::kube::upgrade::{MAX_KUBELET_LAG, VERSION_KEY, check_no_downgrade, check_step};
use crate::lifecycle::State;
use crate::running::{ClusterState, Configuration, Machine};
use order::{RolloutStep, RolloutTarget};
use pace::{Pace, Wave};

pub struct RollOut<'a> {
    /// The machines to upgrade. An empty list means every machine.
    pub machines: &'a [i64],
    /// The machines to leave out.
    pub skipped: &'a [i64],
    /// The machines to reboot, even if they are not behind.
    pub reboots: &'a HashSet<i64>,
    pub pace: &'a Pace,
}

pub struct RolloutPlan {
    pub waves: Vec<Wave>,
    /// The machines that are skipped because they are not enrolled.
    pub not_enrolled: Vec<String>,
    /// The workers that are skipped because they cannot take the change, each with the reason.
    pub blocked: Vec<String>,
}

impl RolloutPlan {
    pub fn steps(&self) -> impl Iterator<Item = &RolloutStep> {
        self.waves.iter().flat_map(|wave| &wave.steps)
    }
}

impl Action for RollOut<'_> {
    type ActionPlan = RolloutPlan;

    fn check(self, cluster: &ClusterState) -> Result<RolloutPlan> {
        action::check_file(cluster)?;
        ensure!(
            cluster.in_jobs.is_empty(),
            "{} is being reinstalled or removed; wait for that to end",
            glowplug_base::text::first_few(&cluster.in_jobs)
        );
        check_names_are_known(cluster)?;
        let (targets, not_enrolled) = self.choose(cluster)?;
        check_secrets_exist(&targets)?;
        let (controllers, workers): (Vec<_>, Vec<_>) =
            (targets.into_iter()).partition(|target| target.runs.identity.is_controller);
        check_api_names_are_free(cluster, &controllers)?;
        let peers = check_controllers(cluster, &controllers)?;
        // A worker that cannot take the change must not block the others. The check relies on what
        // the worker reported, which may be false.
        let (mut upgradable, mut blocked) = (Vec::new(), Vec::new());
        for worker in workers {
            match check_worker(cluster, &worker, &peers).context(worker.machine.name.clone()) {
                Ok(()) => upgradable.push(worker),
                Err(error) if self.machines.is_empty() => blocked.push(format!("{error:#}")),
                Err(error) => return Err(error),
            }
        }
        check_running_kubelets(cluster, &controllers, &upgradable)?;
        let steps = order::steps(cluster, &controllers, &upgradable, self.reboots)?;
        let workers = upgradable.iter().map(|worker| worker.machine.id).collect();
        match blocked.first().filter(|_| steps.is_empty()) {
            Some(reason) => Err(anyhow!("{reason}")),
            None => Ok(RolloutPlan {
                waves: self.pace.waves(steps, &workers),
                not_enrolled,
                blocked,
            }),
        }
    }
}

impl RollOut<'_> {
    /// Returns the machines to upgrade, and the names of those that are skipped because they are
    /// not enrolled.
    fn choose<'a>(
        &self,
        cluster: &'a ClusterState,
    ) -> Result<(Vec<RolloutTarget<'a>>, Vec<String>)> {
        let chosen = match self.machines {
            [] => cluster.machines.iter().collect(),
            ids => action::machines(cluster, ids)?,
        };
        let (mut targets, mut not_enrolled) = (Vec::new(), Vec::new());
        let skipped: HashSet<_> = self.skipped.iter().collect();
        for machine in chosen {
            let wanted = machine.wanted.as_ref();
            let Some(wanted) = wanted.filter(|_| !skipped.contains(&machine.id)) else {
                continue;
            };
            match (&machine.state, &machine.runs) {
                (State::Enrolled, Some(runs)) => targets.push(RolloutTarget {
                    machine,
                    runs,
                    wanted,
                }),
                _ if !self.machines.is_empty() => bail!(
                    "{} is not enrolled; it will get the cluster file's settings when it is installed",
                    machine.name
                ),
                (State::Retired { .. }, _) => {}
                _ => not_enrolled.push(machine.name.clone()),
            }
        }
        Ok((targets, not_enrolled))
    }
}

fn check_secrets_exist(targets: &[RolloutTarget<'_>]) -> Result<()> {
    let machines = || targets.iter().map(|target| target.machine);
    let missing = BTreeSet::from_iter(machines().flat_map(|machine| &machine.missing_secrets));
    match machines().find(|machine| !machine.missing_secrets.is_empty()) {
        Some(first) => bail!(
            "secrets that the cluster file names are not stored, such as for {}: {}; store each with glowplug-server secret set NAME",
            first.name,
            glowplug_base::text::first_few(&Vec::from_iter(missing.into_iter().cloned()))
        ),
        None => Ok(()),
    }
}

/// Refuses to change the API's name or the token issuer if the server does not know the old value,
/// because controllers could not keep it. The value is unknown for a machine that was already
/// behind the cluster file when the state was migrated from schema 3.
fn check_names_are_known(cluster: &ClusterState) -> Result<()> {
    for (machine, runs) in cluster.running().filter(|(_, runs)| runs.names.is_none()) {
        let Some(wanted) = machine
            .wanted
            .as_ref()
            .filter(|_| machine.state == State::Enrolled)
        else {
            continue;
        };
        for key in ["master_address", "api_servers", "service_account_issuer"] {
            // Such a worker's `master_address` was the first of the controllers' `api_servers`.
            let is_implied = !runs.identity.is_controller && wanted.has_balancer();
            // A controller that had no `master_address` has no old value to keep.
            let is_new = key == "master_address" && !runs.settings.contains_key(key);
            ensure!(
                is_implied || is_new || runs.settings.get(key) == wanted.settings.get(key),
                "the server does not know the current {key} of {}; undo your change to that setting, roll out, and then make the change again",
                machine.name
            );
        }
    }
    Ok(())
}

/// Refuses to give the API the name of a running worker. If the file turns a worker into a
/// controller, that machine must be reinstalled first.
fn check_api_names_are_free(
    cluster: &ClusterState,
    controllers: &[RolloutTarget<'_>],
) -> Result<()> {
    let planes = controllers
        .iter()
        .filter_map(|target| target.wanted.control_plane());
    let api_names: HashSet<_> = planes.flat_map(|plane| &plane.api).collect();
    for (machine, runs) in cluster
        .running()
        .filter(|(machine, _)| machine.is_controller())
    {
        let is_worker = !runs.identity.is_controller && machine.state == State::Enrolled;
        if let Some(host) = runs
            .hosts()
            .iter()
            .find(|host| is_worker && api_names.contains(host))
        {
            bail!(
                "{host} would become a name of the API, but {} still runs as a worker; reinstall it first",
                machine.name
            );
        }
    }
    Ok(())
}

/// Checks that the controllers can take the change. Returns what each running controller will run
/// after the rollout.
fn check_controllers<'a>(
    cluster: &'a ClusterState,
    targets: &[RolloutTarget<'a>],
) -> Result<Vec<Peer<'a>>> {
    let target_of = |machine: &Machine| {
        targets
            .iter()
            .find(|target| target.machine.id == machine.id)
    };
    let peer = |(machine, runs): (&'a Machine, &'a Configuration)| (machine.name.as_str(), runs);
    let before: Vec<_> = cluster.running_controllers().map(peer).collect();
    compatibility::check_fixed_settings(cluster, &before)?;
    let mut after = Vec::new();
    for (machine, runs) in cluster.running_controllers() {
        let name = machine.name.as_str();
        if let Some(RolloutTarget { wanted, .. }) = target_of(machine) {
            runs.facts
                .check_change(&wanted.facts)
                .context(name.to_owned())?;
        }
        // A controller that this rollout skips must still be able to reach the new version in one
        // upgrade.
        for target in targets {
            let (from, to) = (runs.facts.version()?, target.wanted.facts.version()?);
            if to > from && to > target.runs.facts.version()? {
                check_step(VERSION_KEY, from, to).context(name.to_owned())?;
            }
        }
        after.push((
            name,
            target_of(machine).map_or(runs, |target| target.wanted),
        ));
    }
    Ok(after)
}

/// Checks that a worker can take the change. Because it is drained first, it may skip minor
/// versions to reach the controllers' version.
fn check_worker(
    cluster: &ClusterState,
    worker: &RolloutTarget<'_>,
    peers: &[Peer<'_>],
) -> Result<()> {
    let (from, to) = (&worker.runs.facts, &worker.wanted.facts);
    from.check_change(to)?;
    match peers {
        [] => check_step(VERSION_KEY, from.version()?, to.version()?)?,
        _ => check_no_downgrade(VERSION_KEY, from.version()?, to.version()?)?,
    }
    compatibility::check_kubelet(cluster, worker.wanted, peers)
}

/// Checks that the controllers' new version supports every kubelet that runs now, because the
/// controllers are upgraded before any worker.
fn check_running_kubelets(
    cluster: &ClusterState,
    controllers: &[RolloutTarget<'_>],
    workers: &[RolloutTarget<'_>],
) -> Result<()> {
    let upgrading: HashSet<_> = workers.iter().map(|worker| worker.machine.id).collect();
    for controller in controllers {
        let version = controller.wanted.facts.version()?;
        if version.major_minor() <= controller.runs.facts.version()?.major_minor() {
            continue;
        }
        for (worker, runs) in cluster.running() {
            let (name, kubelet) = (&worker.name, runs.facts.version()?);
            let advice = match upgrading.contains(&worker.id) {
                true => "upgrade it to the controllers' current version first",
                false => "upgrade it first, or retire it",
            };
            ensure!(
                version
                    .major_minor()
                    .1
                    .saturating_sub(kubelet.major_minor().1)
                    <= MAX_KUBELET_LAG,
                "{name}: its kubelet, {kubelet}, would be too old for {version}; {advice}"
            );
        }
    }
    Ok(())
}
