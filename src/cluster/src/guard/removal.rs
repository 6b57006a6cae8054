//! `reinstall` and `retire`, the two actions that take a machine out of the cluster.

use std::collections::HashSet;

use anyhow::{Context, Result};

use super::action::{self, Action};
use super::approval::{Erasure, Retirement};
use super::{etcd, install};
use crate::lifecycle::State;
use crate::running::{ClusterState, Machine};

pub struct Reinstall<'a> {
    pub machines: &'a [i64],
    pub allows_quorum_loss: bool,
}

pub struct Retire<'a> {
    pub machines: &'a [i64],
    pub allows_quorum_loss: bool,
}

impl Action for Reinstall<'_> {
    type ActionPlan = Vec<Erasure>;

    fn check(self, cluster: &ClusterState) -> Result<Vec<Erasure>> {
        action::check_file(cluster)?;
        let leaving = action::machines(cluster, self.machines)?;
        let ids: HashSet<_> = self.machines.iter().copied().collect();
        let is_leaving = |machine: &Machine| ids.contains(&machine.id);
        install::check_hardware(cluster, &leaving, &is_leaving)?;
        if !self.allows_quorum_loss {
            etcd::check_can_spare(cluster, &leaving)?;
        }
        let loses_quorum =
            self.allows_quorum_loss && etcd::check_others_suffice(cluster, &leaving).is_err();
        let mut controllers = cluster.running_controllers().peekable();
        let includes_all = controllers.peek().is_some()
            && controllers.all(|(controller, _)| is_leaving(controller));
        let replaces_cluster = |machine: &Machine| {
            let was_already_replacing =
                matches!(&machine.state, State::Reinstalling(order) if order.replaces_cluster);
            machine.is_controller() && (loses_quorum || includes_all || was_already_replacing)
        };
        // Ordering a reinstall forgets the machine's key at once, so refuse now if the install
        // would be refused later. The other controllers in this command keep running until they
        // reboot, so they still count, unless the whole cluster is being replaced.
        let is_gone = |other: &Machine| {
            is_leaving(other) && (!other.is_controller() || replaces_cluster(other))
        };
        let neighbours = install::Neighbours::of(cluster, &is_gone);
        for &machine in &leaving {
            neighbours
                .check_compatible(machine)
                .with_context(|| format!("{} cannot be reinstalled now", machine.name))?;
        }
        let erasure = |machine: &Machine| Erasure {
            machine: machine.id,
            replaces_cluster: replaces_cluster(machine),
        };
        Ok(leaving.into_iter().map(erasure).collect())
    }
}

impl Action for Retire<'_> {
    type ActionPlan = Vec<Retirement>;

    fn check(self, cluster: &ClusterState) -> Result<Vec<Retirement>> {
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
