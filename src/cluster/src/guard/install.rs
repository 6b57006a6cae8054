//! Checks whether a machine may be installed now with its settings from the cluster file.

use std::collections::HashMap;

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::action::{self, Action, Harm};
use super::compatibility::{self, Peer};
use super::etcd;
use crate::kube::upgrade::supports_kubelet;
use crate::lifecycle::State;
use crate::running::{ClusterState, Configuration, Machine};

pub struct Install {
    pub machine: i64,
}

pub struct InstallPlan {
    /// Set only for a reinstall. Without an install id, the installer does not erase a disk that
    /// has data.
    pub install_id: Option<String>,
}

impl Action for Install {
    type ActionPlan = InstallPlan;

    fn check(self, cluster: &ClusterState) -> Result<InstallPlan> {
        let machine = action::machines(cluster, &[self.machine])?[0];
        let mut install_id = None;
        if let State::Reinstalling(order) = &machine.state {
            action::check_file(cluster)?;
            // Check again, because the cluster may have changed since the reinstall was ordered.
            check_hardware(
                cluster,
                &[machine],
                &|other| other.id == machine.id,
                Harm::Erased,
            )?;
            let was_retired = matches!(*order.before, State::Retired { .. });
            if order.booted_at.is_none() && !order.replaces_cluster && !was_retired {
                etcd::check_others_suffice(cluster, &[machine])?;
            }
            install_id = Some(order.install_id.clone());
        }
        Neighbours::of(cluster, &|_| false).check_compatible(machine)?;
        Ok(InstallPlan { install_id })
    }
}

/// The running machines that a newly installed one must work with.
pub(super) struct Neighbours<'a> {
    cluster: &'a ClusterState,
    controllers: Vec<(&'a Machine, &'a Configuration)>,
    workers: Vec<(&'a Machine, &'a Configuration)>,
    /// The enrolled machines, keyed by the domain that each currently uses.
    by_domain: HashMap<&'a str, &'a Machine>,
}

impl<'a> Neighbours<'a> {
    /// Collects the running machines, except those for which `is_gone` is true.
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

    /// Checks that `machine` would work with the running machines, given its settings from the
    /// cluster file.
    pub fn check_compatible(&self, machine: &Machine) -> Result<()> {
        let departed = self
            .controllers
            .iter()
            .find(|(peer, _)| peer.wanted.is_none());
        self.check_settings(machine)
            .map_err(|refusal| match departed {
                Some((peer, _)) => anyhow!(
                    "{refusal:#}. {} was removed from the cluster file, but still counts as a controller until you retire it",
                    peer.name
                ),
                None => refusal,
            })
    }

    fn check_settings(&self, machine: &Machine) -> Result<()> {
        let wanted =
            (machine.wanted.as_ref()).context("the machine is no longer in the cluster file")?;
        let domain = wanted.identity.domain.as_str();
        if let Some(holder) = self
            .by_domain
            .get(domain)
            .filter(|holder| holder.id != machine.id)
        {
            bail!(
                "{} still runs as {domain}; reinstall or retire that machine first",
                holder.name
            );
        }
        let mut peers: Vec<Peer<'_>> = Vec::new();
        for (peer, runs) in self
            .controllers
            .iter()
            .filter(|(peer, _)| peer.id != machine.id)
        {
            let name = peer.name.as_str();
            ensure!(
                !peer.is_rolling_controller,
                "a rollout is upgrading the controller {name}; wait for it to finish"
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

    /// Checks a controller that is installed when no other controller is left. The remaining
    /// workers still depend on the old control plane's version and fixed settings.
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
                supports_kubelet(version, kubelet),
                "kubernetes_version is {version}, which does not support the kubelet of {0}, {kubelet}; change it back, or reinstall or retire {0}",
                worker.name
            );
        }
        let replaced = (self.cluster.machines.iter())
            .filter(|other| matches!(other.state, State::Reinstalling(_)));
        let replaced =
            replaced.filter_map(|other| Some((other.name.as_str(), other.runs.as_ref()?)));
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

/// Refuses to reinstall a machine whose MAC address belongs to another running machine. A reinstall
/// erases whichever hardware boots with that address, and an edit to the file may have moved the
/// address from one machine to another.
pub(super) fn check_hardware(
    cluster: &ClusterState,
    leaving: &[&Machine],
    is_leaving: &dyn Fn(&Machine) -> bool,
    harm: Harm,
) -> Result<()> {
    let harmed = match harm {
        Harm::SwitchedOff => "switched off",
        Harm::Erased => "erased",
    };
    let mut holders = HashMap::new();
    for (holder, runs) in cluster.running().filter(|(other, _)| !is_leaving(other)) {
        if !matches!(holder.state, State::Listed { .. } | State::Reinstalling(_)) {
            holders.extend(runs.identity.macs.iter().map(|mac| (mac, &holder.name)));
        }
    }
    for machine in leaving {
        let (name, wanted) = (&machine.name, machine.wanted.as_ref());
        ensure!(wanted.is_some(), "{name} is no longer in the cluster file");
        for mac in wanted.iter().flat_map(|wanted| &wanted.identity.macs) {
            if let Some(holder) = holders.get(mac) {
                bail!(
                    "the cluster file gives {name} the MAC address {mac}, but that hardware runs as {holder} and would be {harmed}; \
                     correct the file, or retire {holder}. If only the network card has moved, run approve {holder} --key with its current key"
                );
            }
        }
    }
    Ok(())
}
