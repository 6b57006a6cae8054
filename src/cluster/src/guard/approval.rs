//! Proof that the guard has approved an action. Only the guard can construct an `Approved` value.

use std::ops::Deref;

pub struct Approved<Plan>(Plan);

impl<Plan> Approved<Plan> {
    pub(super) fn new(plan: Plan) -> Self {
        Self(plan)
    }
}

impl<Plan> Deref for Approved<Plan> {
    type Target = Plan;

    fn deref(&self) -> &Plan {
        &self.0
    }
}

impl<Plan> Approved<Vec<Plan>> {
    /// Splits an approved list of plans into plans that are each approved.
    pub fn parts(self) -> impl Iterator<Item = Approved<Plan>> {
        self.0.into_iter().map(Approved)
    }
}

/// Permission to forget one machine's key now, and to erase its disk at its next network boot.
pub struct Erasure {
    pub machine: i64,
    pub replaces_cluster: bool,
}

/// Permission to stop signing certificates for one machine.
pub struct Retirement {
    pub machine: i64,
    /// When a restore keeps an earlier retirement, the time of that retirement.
    pub since: Option<i64>,
}

/// Permission to switch one machine off.
pub struct Shutdown {
    pub machine: i64,
}
