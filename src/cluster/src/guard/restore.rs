//! Whether a backup may replace the present state, and which retirements outlive that.

use anyhow::{Result, bail};

use glowplug_base::text;

use super::action::Action;
use super::approval::Retirement;
use crate::lifecycle::State;
use crate::running::ClusterState;

/// It is judged against the state that it would replace.
pub struct Restore {
    /// Whether the backup and that state have the same server CA, which is what nodes trust.
    pub is_same_cluster: bool,
}

impl Action for Restore {
    /// By the machines' ids in the state that is replaced.
    type ActionPlan = Vec<Retirement>;

    fn judge(self, cluster: &ClusterState) -> Result<Vec<Retirement>> {
        let enrolled = (cluster.machines.iter()).filter(|machine| machine.state == State::Enrolled);
        let enrolled: Vec<_> = enrolled.map(|machine| machine.name.clone()).collect();
        if !self.is_same_cluster && !enrolled.is_empty() {
            bail!(
                "the backup has other CAs than this state, so {} could no longer renew; restore it into an empty folder",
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
