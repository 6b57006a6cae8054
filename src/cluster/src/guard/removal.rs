//! The actions that take a machine out of service, for a while or for good.

use std::collections::HashSet;

use anyhow::{Context, Result, ensure};

use super::action::{self, Action, Harm};
use super::approval::{Erasure, Retirement, Shutdown};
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

/// A retirement after which the machine's disks may be erased.
pub struct Wipe<'a>(pub Retire<'a>);

pub struct PowerOff<'a> {
    pub machines: &'a [i64],
    pub allows_quorum_loss: bool,
}

/// An action that `reinstall --now` or `remove` carries out, with a drain before it.
pub struct AsJob<A>(pub A);

impl<A: Action> Action for AsJob<A> {
    type ActionPlan = A::ActionPlan;

    fn check(self, cluster: &ClusterState) -> Result<A::ActionPlan> {
        ensure!(
            !cluster.has_rollout,
            "a rollout is running; wait for it to finish, or cancel it"
        );
        self.0.check(cluster)
    }
}

impl Action for Wipe<'_> {
    type ActionPlan = Vec<Retirement>;

    fn check(self, cluster: &ClusterState) -> Result<Vec<Retirement>> {
        check_own_hardware(cluster, self.0.machines, Harm::Erased)?;
        self.0.check(cluster)
    }
}

impl Action for PowerOff<'_> {
    type ActionPlan = Vec<Shutdown>;

    fn check(self, cluster: &ClusterState) -> Result<Vec<Shutdown>> {
        let stopping = check_own_hardware(cluster, self.machines, Harm::SwitchedOff)?;
        let mut running = stopping.clone();
        running.retain(|machine| !machine.is_switched_off);
        if !self.allows_quorum_loss {
            etcd::check_can_spare(cluster, &running, Harm::SwitchedOff)?;
            let is_busy = |machine: &Machine| machine.is_rolling_controller;
            ensure!(
                !running.iter().any(|machine| machine.etcd.may_exist())
                    || !cluster.machines.iter().any(is_busy),
                "a rollout is upgrading the controllers, and etcd could lose its quorum; wait for it, or pass --allow-quorum-loss"
            );
        }
        let shutdown = |machine: &Machine| Shutdown {
            machine: machine.id,
        };
        Ok(stopping.into_iter().map(shutdown).collect())
    }
}

/// Returns the machines, if the cluster file is current and gives them no other machine's hardware.
fn check_own_hardware<'a>(
    cluster: &'a ClusterState,
    ids: &[i64],
    harm: Harm,
) -> Result<Vec<&'a Machine>> {
    action::check_file(cluster)?;
    let (machines, ids) = (
        action::machines(cluster, ids)?,
        HashSet::<_>::from_iter(ids),
    );
    install::check_hardware(
        cluster,
        &machines,
        &|machine| ids.contains(&machine.id),
        harm,
    )?;
    Ok(machines)
}

impl Action for Reinstall<'_> {
    type ActionPlan = Vec<Erasure>;

    fn check(self, cluster: &ClusterState) -> Result<Vec<Erasure>> {
        action::check_file(cluster)?;
        let leaving = action::machines(cluster, self.machines)?;
        let ids: HashSet<_> = self.machines.iter().copied().collect();
        let is_leaving = |machine: &Machine| ids.contains(&machine.id);
        install::check_hardware(cluster, &leaving, &is_leaving, Harm::Erased)?;
        if !self.allows_quorum_loss {
            etcd::check_can_spare(cluster, &leaving, Harm::Erased)?;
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
            etcd::check_can_spare(cluster, &leaving, Harm::Erased)?;
        }
        let retirement = |machine: &Machine| Retirement {
            machine: machine.id,
            since: None,
        };
        Ok(leaving.into_iter().map(retirement).collect())
    }
}
