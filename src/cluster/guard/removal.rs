//! `reinstall` and `retire`, the two actions that take a machine away from the cluster.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result, bail, ensure};

use super::action::{self, Action};
use super::approval::{Erasure, Retirement};
use super::{etcd, install};
use crate::cluster::lifecycle::State;
use crate::cluster::running::{ClusterState, Machine};

pub struct Reinstall<'a> {
    pub machines: &'a [i64],
    pub allows_quorum_loss: bool,
}

pub struct Retire<'a> {
    pub machines: &'a [i64],
    pub allows_quorum_loss: bool,
}

impl Action for Reinstall<'_> {
    type Plan = Vec<Erasure>;

    fn judge(self, cluster: &ClusterState) -> Result<Vec<Erasure>> {
        action::check_file(cluster)?;
        let leaving = action::machines(cluster, self.machines)?;
        let ids: HashSet<_> = self.machines.iter().copied().collect();
        let is_leaving = |machine: &Machine| ids.contains(&machine.id);
        check_hardware(cluster, &leaving, &is_leaving)?;
        let loses_quorum = match etcd::check_can_spare(cluster, &leaving) {
            Err(refusal) if !self.allows_quorum_loss => return Err(refusal),
            verdict => verdict.is_err(),
        };
        let mut controllers = cluster.running_controllers().peekable();
        let takes_all = controllers.peek().is_some() && controllers.all(|(it, _)| is_leaving(it));
        let replaces_cluster = |machine: &Machine| {
            let did_before =
                matches!(&machine.state, State::Reinstalling(order) if order.replaces_cluster);
            machine.is_controller() && (loses_quorum || takes_all || did_before)
        };
        // Its key is forgotten now, so a reinstall that could not go ahead is refused now. The other
        // machines of this command run on until they boot, unless the whole cluster is replaced.
        let is_gone = |other: &Machine| {
            is_leaving(other) && (!other.is_controller() || replaces_cluster(other))
        };
        let neighbours = install::Neighbours::of(cluster, &is_gone);
        for &machine in &leaving {
            neighbours
                .check_fit(machine, replaces_cluster(machine))
                .with_context(|| format!("{} could not be installed", machine.name))?;
        }
        let erasure = |machine: &Machine| Erasure {
            machine: machine.id,
            replaces_cluster: replaces_cluster(machine),
        };
        Ok(leaving.into_iter().map(erasure).collect())
    }
}

/// A reinstall erases whatever boots with the MAC address, which an edit may have taken from
/// another machine.
fn check_hardware(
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
                     correct the file, or retire {holder}. If only the network card has moved, approve the key of {holder} again"
                );
            }
        }
    }
    Ok(())
}

impl Action for Retire<'_> {
    type Plan = Vec<Retirement>;

    fn judge(self, cluster: &ClusterState) -> Result<Vec<Retirement>> {
        let leaving = action::machines(cluster, self.machines)?;
        if !self.allows_quorum_loss {
            etcd::check_can_spare(cluster, &leaving)?;
        }
        let retirement = |machine: &Machine| Retirement {
            machine: machine.id,
            since: None,
        };
        Ok(leaving.into_iter().map(retirement).collect())
    }
}
