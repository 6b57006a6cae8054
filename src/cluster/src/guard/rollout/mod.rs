//! Which machines a rollout takes, and whether it may. `order` puts their turns in order.

pub mod order;
#[cfg(test)]
mod tests;

use std::collections::HashSet;

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::action::{self, Action};
use super::compatibility::{self, Peer};
use crate::kube::upgrade::{MAX_KUBELET_LAG, VERSION_KEY, check_no_downgrade, check_step};
use crate::lifecycle::State;
use crate::running::{ClusterState, Configuration, Machine};
use order::{RolloutStep, RolloutTarget};

pub struct RollOut<'a> {
    /// Empty for every machine.
    pub machines: &'a [i64],
    pub reboots: bool,
}

pub struct RolloutPlan {
    pub turns: Vec<RolloutStep>,
    /// The machines that are left out for not being enrolled.
    pub absent: Vec<String>,
    /// The workers that are left out because they cannot take the change, each with the reason.
    pub blocked: Vec<String>,
}

impl Action for RollOut<'_> {
    type ActionPlan = RolloutPlan;

    fn judge(self, cluster: &ClusterState) -> Result<RolloutPlan> {
        action::check_file(cluster)?;
        check_names_are_known(cluster)?;
        let (movers, absent) = self.choose(cluster)?;
        let (controllers, workers): (Vec<_>, Vec<_>) =
            (movers.into_iter()).partition(|mover| mover.runs.identity.is_controller);
        check_api_names_are_free(cluster, &controllers)?;
        let peers = check_controllers(cluster, &controllers)?;
        // One worker's trouble, which it may have made up, does not hold the others back.
        let (mut able, mut blocked) = (Vec::new(), Vec::new());
        for worker in workers {
            match check_worker(cluster, &worker, &peers).context(worker.machine.name.clone()) {
                Ok(()) => able.push(worker),
                Err(error) if self.machines.is_empty() => blocked.push(format!("{error:#}")),
                Err(error) => return Err(error),
            }
        }
        check_workers_left_out(cluster, &controllers, &able)?;
        let turns = order::turns(cluster, &controllers, &able, self.reboots)?;
        match blocked.first().filter(|_| turns.is_empty()) {
            Some(reason) => Err(anyhow!("{reason}")),
            None => Ok(RolloutPlan {
                turns,
                absent,
                blocked,
            }),
        }
    }
}

impl RollOut<'_> {
    /// Also returns the names of those that it would take if they were enrolled.
    fn choose<'a>(
        &self,
        cluster: &'a ClusterState,
    ) -> Result<(Vec<RolloutTarget<'a>>, Vec<String>)> {
        let chosen = match self.machines {
            [] => cluster.machines.iter().collect(),
            ids => action::machines(cluster, ids)?,
        };
        let (mut movers, mut absent) = (Vec::new(), Vec::new());
        for machine in chosen {
            let Some(wanted) = &machine.wanted else {
                continue;
            };
            match (&machine.state, &machine.runs) {
                (State::Enrolled, Some(runs)) => movers.push(RolloutTarget {
                    machine,
                    runs,
                    wanted,
                }),
                _ if !self.machines.is_empty() => bail!(
                    "{} is not enrolled, and gets the cluster file when it is installed",
                    machine.name
                ),
                (State::Retired { .. }, _) => {}
                _ => absent.push(machine.name.clone()),
            }
        }
        Ok((movers, absent))
    }
}

/// The API's old name and the old issuer can be kept only if the server knows them. It does not
/// for a machine that was already behind when the state was migrated from schema 3.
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
            ensure!(
                runs.settings.get(key) == wanted.settings.get(key),
                "the server does not know which {key} {} has; change that back, roll out, and then change it again",
                machine.name
            );
        }
    }
    Ok(())
}

/// A worker that the file makes a controller must be reinstalled before the API takes its name.
fn check_api_names_are_free(
    cluster: &ClusterState,
    controllers: &[RolloutTarget<'_>],
) -> Result<()> {
    let planes = controllers
        .iter()
        .filter_map(|mover| mover.wanted.control_plane());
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
                "{host} would name the API, but {} still runs as a worker; reinstall it first",
                machine.name
            );
        }
    }
    Ok(())
}

/// Returns what each running controller runs once the rollout is over.
fn check_controllers<'a>(
    cluster: &'a ClusterState,
    movers: &[RolloutTarget<'a>],
) -> Result<Vec<Peer<'a>>> {
    let mover_of = |machine: &Machine| movers.iter().find(|mover| mover.machine.id == machine.id);
    let peer = |(machine, runs): (&'a Machine, &'a Configuration)| (machine.name.as_str(), runs);
    let before: Vec<_> = cluster.running_controllers().map(peer).collect();
    compatibility::check_fixed_settings(cluster, &before)?;
    let mut after = Vec::new();
    for (machine, runs) in cluster.running_controllers() {
        let name = machine.name.as_str();
        if let Some(RolloutTarget { wanted, .. }) = mover_of(machine) {
            runs.facts
                .check_move(&wanted.facts)
                .context(name.to_owned())?;
        }
        // One that is left out must still be able to follow those that are not.
        for mover in movers {
            let (from, to) = (runs.facts.version()?, mover.wanted.facts.version()?);
            if to > from && to > mover.runs.facts.version()? {
                check_step(VERSION_KEY, from, to).context(name.to_owned())?;
            }
        }
        after.push((name, mover_of(machine).map_or(runs, |mover| mover.wanted)));
    }
    Ok(after)
}

/// A drained worker may leap to where the controllers are.
fn check_worker(
    cluster: &ClusterState,
    worker: &RolloutTarget<'_>,
    peers: &[Peer<'_>],
) -> Result<()> {
    let (from, to) = (&worker.runs.facts, &worker.wanted.facts);
    from.check_move(to)?;
    match peers {
        [] => check_step(VERSION_KEY, from.version()?, to.version()?)?,
        _ => check_no_downgrade(VERSION_KEY, from.version()?, to.version()?)?,
    }
    compatibility::check_kubelet(cluster, worker.wanted, peers)
}

/// The controllers go first, so every kubelet must suit their new version as it is now.
fn check_workers_left_out(
    cluster: &ClusterState,
    controllers: &[RolloutTarget<'_>],
    workers: &[RolloutTarget<'_>],
) -> Result<()> {
    let moving: HashSet<_> = workers.iter().map(|worker| worker.machine.id).collect();
    for controller in controllers {
        let version = controller.wanted.facts.version()?;
        if version.series() <= controller.runs.facts.version()?.series() {
            continue;
        }
        for (worker, runs) in cluster.running() {
            let (name, kubelet) = (&worker.name, runs.facts.version()?);
            let way_out = match moving.contains(&worker.id) {
                true => "bring it to the controllers' present version first",
                false => "upgrade it first, or retire it",
            };
            ensure!(
                version.series().1.saturating_sub(kubelet.series().1) <= MAX_KUBELET_LAG,
                "{name}: its kubelet, {kubelet}, would be too old for {version}; {way_out}"
            );
        }
    }
    Ok(())
}
