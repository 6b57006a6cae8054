//! The one judge of changes to a cluster.
//!
//! `approve` takes what the cluster runs now, what its file wants, and an action. It returns an
//! approved plan, or a refusal that names the cause and the way out. The code that carries a plan
//! out takes only an `Approved` one.
//!
//! Each action has a file. The rules that several share are in `etcd` and `compatibility`.

mod action;
pub mod approval;
mod compatibility;
pub mod etcd;
pub mod install;
pub mod removal;
pub mod restore;
pub mod rollout;

use anyhow::Result;

use super::running::ClusterState;
use action::Action;
use approval::Approved;

pub fn approve<A: Action>(cluster: &ClusterState, action: A) -> Result<Approved<A::ActionPlan>> {
    action.judge(cluster).map(Approved::new)
}
