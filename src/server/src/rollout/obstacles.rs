//! Names the machines whose health would stop a rollout. These are warnings and not refusals,
//! because a machine may recover before its turn, and the rollout itself may be the cure.

use std::collections::HashSet;

use anyhow::Result;

use glowplug_cluster::guard::rollout::RolloutPlan;
use glowplug_cluster::running::ClusterState;

use crate::health::{self, Health};
use crate::store::Db;

pub fn describe(db: &Db, cluster: &ClusterState, plan: &RolloutPlan) -> Result<Vec<String>> {
    let healths = health::every(db, cluster.now)?;
    let with_step: HashSet<_> = plan.steps().map(|step| step.machine).collect();
    let changes_controller =
        (cluster.running_controllers()).any(|(controller, _)| with_step.contains(&controller.id));
    let mut warnings = Vec::new();
    for (machine, runs) in cluster.running() {
        let Some(health) = (healths.get(&machine.id)).filter(|health| health.needs_attention)
        else {
            continue;
        };
        let (name, reason) = (
            &machine.name,
            health.health_reason.as_deref().unwrap_or_default(),
        );
        let is_unreachable = health.health == Some(Health::Unreachable);
        let etcd_is_unwell = health.etcd.is_some_and(|state| state != "serving");
        if !with_step.contains(&machine.id) {
            if changes_controller
                && runs.identity.is_controller
                && (is_unreachable || etcd_is_unwell)
            {
                warnings.push(format!(
                    "the rollout may stop at another controller, because etcd's quorum may need {name}: {reason}"
                ));
            }
        } else if is_unreachable {
            warnings.push(format!(
                "the rollout would stop at {name}, which is unreachable: {reason}; --skip {name} leaves it out"
            ));
        } else if etcd_is_unwell || health.health == Some(Health::NotReady) {
            warnings.push(format!("the rollout may stop at {name}: {reason}"));
        }
    }
    Ok(warnings)
}
