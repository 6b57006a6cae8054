//! Checks whether a backup may replace the server's state, or give etcd its data.

use std::collections::HashSet;

use anyhow::{Context, Result, bail};

use glowplug_base::text;

use super::action::Action;
use super::approval::Retirement;
use crate::lifecycle::State;
use crate::running::ClusterState;

/// A restore is checked against the state that it would replace.
pub struct Restore {
    /// Whether the backup and the current state have the same server CA, which is the CA that nodes
    /// trust.
    pub is_same_cluster: bool,
}

impl Action for Restore {
    /// The retirements to keep. Their machine ids are those of the state that is being replaced.
    type ActionPlan = Vec<Retirement>;

    fn check(self, cluster: &ClusterState) -> Result<Vec<Retirement>> {
        let enrolled = (cluster.machines.iter()).filter(|machine| machine.state == State::Enrolled);
        let enrolled: Vec<_> = enrolled.map(|machine| machine.name.clone()).collect();
        if !self.is_same_cluster && !enrolled.is_empty() {
            bail!(
                "the backup has different CAs from the current state, so {} could no longer renew certificates; restore the backup into an empty folder",
                text::first_few(&enrolled)
            );
        }
        let retirements = cluster.machines.iter().filter_map(|machine| {
            let state = match &machine.state {
                State::Reinstalling(order) => &order.before,
                state => state,
            };
            match *state {
                State::Retired { at } if self.is_same_cluster => Some(Retirement {
                    machine: machine.id,
                    since: Some(at),
                }),
                _ => None,
            }
        });
        Ok(retirements.collect())
    }
}

/// Starts a new etcd cluster from the server's snapshot.
pub struct RestoreEtcd<'a> {
    /// The controller to start it on. By default, the first that is reachable.
    pub machine: Option<i64>,
    pub reachable: &'a HashSet<i64>,
}

impl Action for RestoreEtcd<'_> {
    /// The controller that gets the snapshot.
    type ActionPlan = i64;

    fn check(self, cluster: &ClusterState) -> Result<i64> {
        let controllers = || cluster.running_controllers().map(|(machine, _)| machine);
        let holders = controllers().filter(|machine| machine.etcd.may_exist());
        let holders = Vec::from_iter(holders.map(|machine| machine.name.clone()));
        if !holders.is_empty() {
            bail!(
                "{} may still have etcd's data, which is newer than a snapshot; if those disks are lost, run reinstall {} --allow-quorum-loss and boot the new machines, and otherwise follow \"Restoring\" in docs/reference/etcd.md",
                text::first_few(&holders),
                holders.join(" ")
            );
        }
        let mut chosen =
            controllers().filter(|machine| self.machine.is_none_or(|id| id == machine.id));
        let ready = chosen.find(|machine| self.reachable.contains(&machine.id));
        ready.map(|machine| machine.id).context(
            "no such controller is enrolled and reachable; install one, approve its key, and try again",
        )
    }
}
