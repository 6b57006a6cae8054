//! Describes the rollout that is running or has stopped, for `machines`, the page and the metrics.

use std::collections::HashMap;

use anyhow::Result;
use serde::Serialize;

use crate::store::Db;
use crate::store::steps::{self, Step, StepState};

#[derive(Serialize)]
pub struct RolloutStatus {
    /// Whether a step has failed. That lasts until the next rollout, or `rollout --cancel`.
    pub is_stopped: bool,
    pub done: usize,
    pub total: usize,
    /// The name of the machine whose step has failed, or else of the first that is at its turn.
    pub machine: String,
    pub headline: String,
    /// What that machine is doing, or why it failed.
    pub detail: String,
    /// Each machine's first step that is not done, or else its last step. A controller may have two.
    #[serde(skip)]
    steps: HashMap<i64, Step>,
}

impl RolloutStatus {
    /// Returns None if there has been no rollout, or if the last one finished, was cancelled or ran out
    /// of time.
    pub fn read(db: &Db) -> Result<Option<Self>> {
        let steps = steps::last_rollout(db)?.map(|rollout| steps::of(db, rollout));
        Ok(steps.transpose()?.and_then(Self::of))
    }

    fn of(steps: Vec<Step>) -> Option<Self> {
        let is_done = |step: &Step| step.state == StepState::Done;
        let first_in = |state| steps.iter().find(|step| step.state == state);
        let states = [StepState::Failed, StepState::Working, StepState::Waiting];
        let current = states.into_iter().find_map(first_in)?.clone();
        let done = steps.iter().filter(|step| is_done(step)).count();
        let (total, is_stopped) = (steps.len(), current.state == StepState::Failed);
        let mut by_machine = HashMap::new();
        for step in steps {
            if by_machine.get(&step.machine).is_none_or(is_done) {
                by_machine.insert(step.machine, step);
            }
        }
        Some(Self {
            is_stopped,
            done,
            total,
            headline: headline(&current, done, total),
            detail: match current.state {
                StepState::Waiting => "waiting for it to start its upgrade".to_owned(),
                _ => current.detail,
            },
            machine: current.name,
            steps: by_machine,
        })
    }

    /// Describes the rollout as it concerns the machine of this step.
    pub fn describe(&self, step: &Step) -> String {
        format!("{}: {}", headline(step, self.done, self.total), step.detail)
    }

    pub fn step_of(&self, machine: i64) -> Option<&Step> {
        self.steps.get(&machine)
    }
}

fn headline(step: &Step, done: usize, total: usize) -> String {
    let verb = match step.state {
        StepState::Failed => "stopped",
        _ => "is",
    };
    format!(
        "the rollout {verb} at {}, with {done} of {total} done",
        step.name
    )
}

#[cfg(test)]
mod tests {
    use super::StepState::{Done, Dropped, Failed, Waiting, Working};
    use super::*;

    fn status(steps: &[(i64, StepState)]) -> Option<RolloutStatus> {
        let step = |&(machine, state): &(i64, StepState)| Step {
            id: 0,
            rollout: 1,
            machine,
            name: format!("c{machine}"),
            state,
            detail: String::new(),
            at: 0,
            is_due: true,
        };
        RolloutStatus::of(steps.iter().map(step).collect())
    }

    #[test]
    fn a_machine_with_two_steps_shows_the_one_that_matters() {
        for (first, second, shown) in [
            (Working, Waiting, Working),
            (Failed, Dropped, Failed),
            (Done, Failed, Failed),
            (Done, Waiting, Waiting),
        ] {
            let status = status(&[(2, Done), (1, first), (1, second)]).unwrap();
            assert_eq!(status.step_of(1).unwrap().state, shown);
            assert_eq!(status.is_stopped, shown == Failed);
        }
    }

    #[test]
    fn a_rollout_that_finished_or_was_cancelled_is_not_shown() {
        assert!(status(&[(1, Done)]).is_none());
        assert!(status(&[(1, Done), (2, Dropped)]).is_none());
    }
}
