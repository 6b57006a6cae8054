//! Records the calls that reach a host, and injects a fault into one of them.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use anyhow::{Result, bail};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The call fails, and the next one like it works.
    FailsOnce,
    /// Every such call fails from then on, until `heal`.
    KeepsFailing,
    /// The process that makes the call is killed.
    Kill,
    /// The machine loses power, and boots again.
    PowerLoss,
}

/// The first call with this name after a given number of changes to the machine or the cluster. A
/// wait repeats its calls, and the repeats do not count as separate steps.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Step {
    pub call: String,
    changes_before: usize,
}

#[derive(Clone, Default)]
pub struct Faults {
    pub steps: Vec<Step>,
    change_count: usize,
    planned: Option<(Step, Fault)>,
    failing_call: Option<String>,
}

impl Faults {
    pub fn plan(step: &Step, fault: Fault) -> Self {
        Self {
            planned: Some((step.clone(), fault)),
            ..Self::default()
        }
    }

    pub fn was_injected(&self) -> bool {
        self.planned.is_none()
    }

    pub fn heal(&mut self) {
        self.failing_call = None;
    }

    pub fn note_change(&mut self) {
        self.change_count += 1;
    }

    pub fn intercept(&mut self, call: &str) -> Result<()> {
        let step = Step {
            call: call.to_owned(),
            changes_before: self.change_count,
        };
        let fault = self.planned.take_if(|(planned, _)| *planned == step);
        if !self.steps.contains(&step) {
            self.steps.push(step);
        }
        match fault.map(|(_, fault)| fault) {
            Some(fault @ (Fault::Kill | Fault::PowerLoss)) => crash(fault),
            Some(Fault::FailsOnce) => bail!("injected failure of {call}"),
            Some(Fault::KeepsFailing) => self.failing_call = Some(call.to_owned()),
            None => {}
        }
        if self.failing_call.as_deref() == Some(call) {
            bail!("injected failure of {call}");
        }
        Ok(())
    }
}

/// Unwinds to `survive`. The code under test does no cleanup while it unwinds, except to unlock.
pub fn crash(fault: Fault) -> ! {
    resume_unwind(Box::new(fault))
}

/// Returns the fault that ended `work`, if one did.
pub fn survive<T>(work: impl FnOnce() -> T) -> Result<T, Fault> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|panic| {
        *panic
            .downcast()
            .unwrap_or_else(|other| resume_unwind(other))
    })
}
