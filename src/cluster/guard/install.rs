//! Whether a machine may be installed now, with what the cluster file gives it.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};

use super::action::{self, Action};
use super::compatibility::{self, Peer};
use crate::cluster::lifecycle::{Offer, State};
use crate::cluster::running::{ClusterState, Configuration, Machine};
use crate::kube::upgrade::suits_kubelet;

pub struct Install {
    pub machine: i64,
}

pub struct InstallPlan {
    /// Only a reinstall has one, and only an installer that has one erases a disk.
    pub install_id: Option<String>,
}

impl Action for Install {
    type Plan = InstallPlan;

    fn judge(self, cluster: &ClusterState) -> Result<InstallPlan> {
        let machine = action::machines(cluster, &[self.machine])?[0];
        let install_id = match machine.state.offer(false) {
            Offer::Reinstall(id) => Some(id.to_owned()),
            _ => None,
        };
        if install_id.is_some() {
            action::check_file(cluster)?;
        }
        let replaces_cluster =
            matches!(&machine.state, State::Reinstalling(order) if order.replaces_cluster);
        Neighbours::of(cluster, &|_| false).check_fit(machine, replaces_cluster)?;
        Ok(InstallPlan { install_id })
    }
}

/// The running machines that a newly installed one must work with.
pub(super) struct Neighbours<'a> {
    cluster: &'a ClusterState,
    controllers: Vec<(&'a Machine, &'a Configuration)>,
    workers: Vec<(&'a Machine, &'a Configuration)>,
    /// The machines that can renew their certificates, by the domains that they run as.
    by_domain: HashMap<&'a str, &'a Machine>,
}

impl<'a> Neighbours<'a> {
    /// Without the machines that `is_gone` picks.
    pub fn of(cluster: &'a ClusterState, is_gone: &dyn Fn(&Machine) -> bool) -> Self {
        let running = || cluster.running().filter(|(machine, _)| !is_gone(machine));
        let (controllers, workers) = running().partition(|(_, runs)| runs.identity.is_controller);
        let by_domain = running()
            .filter(|(machine, _)| machine.state == State::Enrolled && machine.wanted.is_some())
            .map(|(machine, runs)| (runs.identity.domain.as_str(), machine));
        Self {
            cluster,
            controllers,
            workers,
            by_domain: by_domain.collect(),
        }
    }

    /// Whether `machine` would work beside the others, with what the file gives it.
    pub fn check_fit(&self, machine: &Machine, replaces_cluster: bool) -> Result<()> {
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
        if !peers.is_empty() || replaces_cluster {
            return compatibility::check_joining(wanted, &peers);
        }
        // With no controller left, only the workers show what the cluster runs.
        for (worker, runs) in self.workers.iter().filter(|(it, _)| it.id != machine.id) {
            let (version, kubelet) = (wanted.facts.version()?, runs.facts.version()?);
            ensure!(
                suits_kubelet(version, kubelet),
                "kubernetes_version is {version}, which does not suit the kubelet of {0}, {kubelet}; change it back, or reinstall or retire {0}",
                worker.name
            );
        }
        Ok(())
    }
}
