//! Checks whether a backup may replace the current state, and finds the retirements to keep.

use anyhow::{Result, bail};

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
