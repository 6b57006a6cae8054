//! Whether a machine may be installed now, with what the cluster file gives it.

use std::collections::HashMap;

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::action::{self, Action};
use super::compatibility::{self, Peer};
use super::etcd;
use crate::kube::upgrade::suits_kubelet;
use crate::lifecycle::State;
use crate::running::{ClusterState, Configuration, Machine};

pub struct Install {
    pub machine: i64,
}

pub struct InstallPlan {
    /// Only a reinstall has one, and only an installer that has one erases a disk.
    pub install_id: Option<String>,
}

impl Action for Install {
    type ActionPlan = InstallPlan;

    fn judge(self, cluster: &ClusterState) -> Result<InstallPlan> {
        let machine = action::machines(cluster, &[self.machine])?[0];
        let mut install_id = None;
        if let State::Reinstalling(order) = &machine.state {
            action::check_file(cluster)?;
            // The cluster may have changed since the order was given.
            check_hardware(cluster, &[machine], &|other| other.id == machine.id)?;
            let was_retired = matches!(*order.before, State::Retired { .. });
            if order.booted_at.is_none() && !order.replaces_cluster && !was_retired {
                etcd::check_others_suffice(cluster, &[machine])?;
            }
            install_id = Some(order.install_id.clone());
        }
        Neighbours::of(cluster, &|_| false).check_fit(machine)?;
        Ok(InstallPlan { install_id })
    }
}

/// The running machines that a newly installed one must work with.
pub(super) struct Neighbours<'a> {
    cluster: &'a ClusterState,
    controllers: Vec<(&'a Machine, &'a Configuration)>,
    workers: Vec<(&'a Machine, &'a Configuration)>,
    /// The enrolled machines, by the domains that they run as.
    by_domain: HashMap<&'a str, &'a Machine>,
}

impl<'a> Neighbours<'a> {
    /// Without the machines that `is_gone` picks.
    pub fn of(cluster: &'a ClusterState, is_gone: &dyn Fn(&Machine) -> bool) -> Self {
        let running = || cluster.running().filter(|(machine, _)| !is_gone(machine));
        let (controllers, workers) = running().partition(|(_, runs)| runs.identity.is_controller);
        let by_domain = running()
            .filter(|(machine, _)| machine.state == State::Enrolled)
            .map(|(machine, runs)| (runs.identity.domain.as_str(), machine));
        Self {
            cluster,
            controllers,
            workers,
            by_domain: by_domain.collect(),
        }
    }

    /// Whether `machine` would work beside the others, with what the file gives it.
    pub fn check_fit(&self, machine: &Machine) -> Result<()> {
        let departed = self
            .controllers
            .iter()
            .find(|(peer, _)| peer.wanted.is_none());
        self.check_settings(machine)
            .map_err(|refusal| match departed {
                Some((peer, _)) => anyhow!(
                    "{refusal:#}. {} has left the cluster file, but counts until you retire it",
                    peer.name
                ),
                None => refusal,
            })
    }

    fn check_settings(&self, machine: &Machine) -> Result<()> {
        let wanted = (machine.wanted.as_ref()).context("the cluster file no longer has it")?;
        let domain = wanted.identity.domain.as_str();
        if let Some(holder) = self.by_domain.get(domain).filter(|it| it.id != machine.id) {
            bail!(
                "{} still runs as {domain}; reinstall or retire that first",
                holder.name
            );
        }
        let mut peers: Vec<Peer<'_>> = Vec::new();
        for (peer, runs) in self
            .controllers
            .iter()
            .filter(|(it, _)| it.id != machine.id)
        {
            let name = peer.name.as_str();
            ensure!(
                !peer.is_rolling_controller,
                "a rollout is changing the controller {name}; wait until that is done"
            );
            peers.push((name, runs));
        }
        compatibility::check_fixed_settings(self.cluster, &peers)?;
        if !wanted.identity.is_controller {
            return compatibility::check_kubelet(self.cluster, wanted, &peers);
        }
        match peers.is_empty() {
            true => self.check_workers(machine, wanted),
            false => compatibility::check_joining(wanted, &peers),
        }
    }

    /// With no other controller left, the workers that stay still depend on the old control plane's
    /// version and fixed settings.
    fn check_workers(&self, machine: &Machine, wanted: &Configuration) -> Result<()> {
        let stays = |worker: &Machine| {
            worker.id != machine.id && !matches!(worker.state, State::Reinstalling(_))
        };
        let staying: Vec<_> = self
            .workers
            .iter()
            .filter(|(worker, _)| stays(worker))
            .collect();
        for (worker, runs) in &staying {
            let (version, kubelet) = (wanted.facts.version()?, runs.facts.version()?);
            ensure!(
                suits_kubelet(version, kubelet),
                "kubernetes_version is {version}, which does not suit the kubelet of {0}, {kubelet}; change it back, or reinstall or retire {0}",
                worker.name
            );
        }
        let replaced =
            (self.cluster.machines.iter()).filter(|it| matches!(it.state, State::Reinstalling(_)));
        let replaced = replaced.filter_map(|it| Some((it.name.as_str(), it.runs.as_ref()?)));
        let mut old_controllers: Vec<_> = replaced
            .chain(
                machine
                    .runs
                    .iter()
                    .map(|runs| (machine.name.as_str(), runs)),
            )
            .collect();
        old_controllers.retain(|(_, runs)| runs.identity.is_controller && !staying.is_empty());
        compatibility::check_fixed_settings(self.cluster, &old_controllers)
    }
}

/// A reinstall erases whatever boots with the MAC address, which an edit may have taken from
/// another machine.
pub(super) fn check_hardware(
    cluster: &ClusterState,
    leaving: &[&Machine],
    is_leaving: &dyn Fn(&Machine) -> bool,
) -> Result<()> {
    let mut holders = HashMap::new();
    for (holder, runs) in cluster.running().filter(|(other, _)| !is_leaving(other)) {
        if !matches!(holder.state, State::Listed { .. } | State::Reinstalling(_)) {
            holders.extend(runs.identity.macs.iter().map(|mac| (mac, &holder.name)));
        }
    }
    for machine in leaving {
        let (name, wanted) = (&machine.name, machine.wanted.as_ref());
        ensure!(wanted.is_some(), "the cluster file no longer has {name}");
        for mac in wanted.iter().flat_map(|wanted| &wanted.identity.macs) {
            if let Some(holder) = holders.get(mac) {
                bail!(
                    "the cluster file gives {name} the MAC address {mac}, but that hardware runs as {holder}, and would be erased; \
                     correct the file, or retire {holder}. If only the network card has moved, run approve {holder} --key with its present key"
                );
            }
        }
    }
    Ok(())
}
