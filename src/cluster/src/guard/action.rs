//! The trait that every action implements. This module is private, so that code outside the guard
//! cannot define an action.

use anyhow::{Context, Result, bail};

use crate::running::{ClusterState, Machine};

pub trait Action {
    type ActionPlan;

    fn check(self, cluster: &ClusterState) -> Result<Self::ActionPlan>;
}

/// What an action does to a machine.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Harm {
    SwitchedOff,
    /// Its data is gone, or no longer part of the cluster.
    Erased,
}

/// Returns the machines with these ids, in the cluster's order.
pub fn machines<'a>(cluster: &'a ClusterState, ids: &[i64]) -> Result<Vec<&'a Machine>> {
    let ids: std::collections::HashSet<_> = ids.iter().collect();
    let matching = (cluster.machines.iter()).filter(|machine| ids.contains(&machine.id));
    Some(Vec::from_iter(matching))
        .filter(|matching| matching.len() == ids.len())
        .context("the cluster file changed while this command was running; run the command again")
}

/// Refuses unless the server has loaded the current cluster file. An erase or a rollout must never
/// act on an older version than the operator sees.
pub fn check_file(cluster: &ClusterState) -> Result<()> {
    match &cluster.file_problem {
        Some(problem) => bail!("fix the cluster file first; {problem}"),
        None => Ok(()),
    }
}
