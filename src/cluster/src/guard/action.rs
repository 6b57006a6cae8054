//! What every action has. The module is private, so no code outside the guard can add an action.

use anyhow::{Context, Result, bail};

use crate::running::{ClusterState, Machine};

pub trait Action {
    type ActionPlan;

    fn judge(self, cluster: &ClusterState) -> Result<Self::ActionPlan>;
}

/// The machines with these ids, in the cluster's order.
pub fn machines<'a>(cluster: &'a ClusterState, ids: &[i64]) -> Result<Vec<&'a Machine>> {
    let ids: std::collections::HashSet<_> = ids.iter().collect();
    let found = (cluster.machines.iter()).filter(|machine| ids.contains(&machine.id));
    Some(Vec::from_iter(found))
        .filter(|found| found.len() == ids.len())
        .context("the cluster file has changed meanwhile; run the command again")
}

/// An erase or a rollout acts only on the file as the operator now sees it.
pub fn check_file(cluster: &ClusterState) -> Result<()> {
    match &cluster.file_problem {
        Some(problem) => bail!("mend the cluster file first; {problem}"),
        None => Ok(()),
    }
}
