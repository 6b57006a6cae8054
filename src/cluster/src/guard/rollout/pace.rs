//! Decides which steps of a rollout may run at the same time.
//!
//! The steps are split into waves, and a wave starts only when the one before it is done. Each
//! controller's step is a wave by itself, and so is the first worker's.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::str::FromStr;

use anyhow::{Context, Result};

use super::order::RolloutStep;

/// How many workers go at once, by default, if their turns disturb no pod.
const WITHOUT_DRAIN: Parallel = Parallel::Percent(25);

/// How many workers may be at their turn at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Parallel {
    Count(usize),
    /// A share of the workers in the rollout. It is rounded down, but never to zero.
    Percent(usize),
}

#[derive(Default)]
pub struct Pace {
    pub parallel: Option<Parallel>,
    /// The machines whose turns may drain or reboot them.
    pub draining: HashSet<i64>,
    /// Each machine's value of the label that groups the workers. Those without one go last.
    pub groups: HashMap<i64, String>,
}

pub struct Wave {
    pub steps: Vec<RolloutStep>,
    pub parallel: usize,
}

impl FromStr for Parallel {
    type Err = anyhow::Error;

    fn from_str(written: &str) -> Result<Self> {
        let number = |digits: &str, max| digits.parse().ok().filter(|n| (1..=max).contains(n));
        match written.strip_suffix('%') {
            Some(digits) => number(digits, 100).map(Self::Percent),
            None => number(written, u32::MAX as usize).map(Self::Count),
        }
        .context("expected a number of workers such as 5, or a share from 1% to 100%")
    }
}

impl Parallel {
    fn of(self, worker_count: usize) -> usize {
        match self {
            Self::Count(count) => count,
            Self::Percent(percent) => (worker_count * percent / 100).max(1),
        }
    }
}

impl Wave {
    fn alone(step: RolloutStep) -> Self {
        Self {
            steps: vec![step],
            parallel: 1,
        }
    }
}

impl Pace {
    /// Splits the steps into waves. The workers' steps must be next to each other.
    pub(super) fn waves(&self, mut steps: Vec<RolloutStep>, workers: &HashSet<i64>) -> Vec<Wave> {
        let is_worker = |step: &RolloutStep| workers.contains(&step.machine);
        let first_worker = steps.iter().position(is_worker).unwrap_or(steps.len());
        let (of_workers, after): (Vec<_>, Vec<_>) =
            steps.drain(first_worker..).partition(is_worker);
        let mut waves = Vec::from_iter(steps.into_iter().map(Wave::alone));
        waves.append(&mut self.of_workers(of_workers));
        waves.extend(after.into_iter().map(Wave::alone));
        waves
    }

    fn of_workers(&self, steps: Vec<RolloutStep>) -> Vec<Wave> {
        let worker_count = steps.len();
        let mut batches: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for step in steps {
            let group = self.groups.get(&step.machine);
            let drains = step.reboots || self.draining.contains(&step.machine);
            let key = (group.is_none(), group, drains);
            batches.entry(key).or_default().push(step);
        }
        let (mut waves, mut tried) = (Vec::new(), HashSet::new());
        for ((_, _, drains), mut steps) in batches {
            // A turn that drains makes another change than one that does not, so each is tried alone.
            if tried.insert(drains) {
                waves.push(Wave::alone(steps.remove(0)));
            }
            let default = if drains {
                Parallel::Count(1)
            } else {
                WITHOUT_DRAIN
            };
            let parallel = self.parallel.unwrap_or(default).of(worker_count);
            waves.extend((!steps.is_empty()).then_some(Wave { steps, parallel }));
        }
        waves
    }
}

#[cfg(test)]
mod tests {
    use super::super::order::Pass;
    use super::*;

    /// Machines 1 and 2 are controllers. Returns each wave as its machines and its limit.
    fn waves(machines: &[i64], pace: &Pace) -> String {
        let step = |&machine: &i64| RolloutStep {
            machine,
            pass: Pass::First,
            held_back: Vec::new(),
            reboots: false,
            overrides: Vec::new(),
            names: None,
        };
        let describe = |wave: Wave| {
            let machines = Vec::from_iter(wave.steps.iter().map(|step| step.machine));
            format!("{machines:?}x{}", wave.parallel).replace(", ", ",")
        };
        let waves = pace.waves(machines.iter().map(step).collect(), &(3..20).collect());
        Vec::from_iter(waves.into_iter().map(describe)).join(" ")
    }

    #[test]
    fn controllers_and_the_first_worker_go_alone_whatever_is_asked() {
        let all = [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 1];
        let mut pace = Pace::default();
        let with_limit = |limit| format!("[1]x1 [2]x1 [3]x1 [4,5,6,7,8,9,10]x{limit} [1]x1");
        assert_eq!(waves(&all, &pace), with_limit(2));
        pace.draining = all.into();
        assert_eq!(waves(&all, &pace), with_limit(1));
        for (parallel, limit) in [("5", 5), ("100%", 8), ("1%", 1)] {
            pace.parallel = parallel.parse().ok();
            assert_eq!(waves(&all, &pace), with_limit(limit));
        }
        for written in ["0", "0%", "101%", "-1", "half", ""] {
            assert!(written.parse::<Parallel>().is_err(), "{written}");
        }
    }

    #[test]
    fn one_group_ends_before_the_next_and_the_first_drain_goes_alone() {
        let groups = [(3, "b"), (4, "a"), (5, "b"), (6, "a"), (7, "b"), (9, "a")];
        let pace = Pace {
            parallel: Some(Parallel::Count(4)),
            draining: [5, 7].into(),
            groups: groups.map(|(id, group)| (id, group.to_owned())).into(),
        };
        assert_eq!(
            waves(&[3, 4, 5, 6, 7, 8, 9], &pace),
            "[4]x1 [6,9]x4 [3]x4 [5]x1 [7]x4 [8]x4"
        );
    }
}
