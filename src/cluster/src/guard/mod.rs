//! The guard, which decides whether a change to a cluster is safe. No other code makes that
//! decision.
//!
//! `approve` takes an action and the cluster's state: what runs now, and what the cluster file asks
//! for. It returns an approved plan, or an error that explains the refusal and what to do next. The
//! code that carries out a plan accepts only an `Approved` one.
//!
//! Each action has its own module. The rules that several actions share are in `etcd` and
//! `compatibility`.

mod action;
pub mod approval;
mod compatibility;
pub mod etcd;
pub mod install;
pub mod removal;
pub mod restore;
pub mod rollout;
pub mod rotation;

use anyhow::Result;

use super::running::ClusterState;
use action::Action;
use approval::Approved;

pub fn approve<A: Action>(cluster: &ClusterState, action: A) -> Result<Approved<A::ActionPlan>> {
    action.check(cluster).map(Approved::new)
}
