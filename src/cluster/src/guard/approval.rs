//! The proof that the guard has judged an action. Only the guard can make one.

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
    /// Each part of an approved plan is approved.
    pub fn parts(self) -> impl Iterator<Item = Approved<Plan>> {
        self.0.into_iter().map(Approved)
    }
}

/// One machine may lose its key now, and its disk at its next network boot.
pub struct Erasure {
    pub machine: i64,
    pub replaces_cluster: bool,
}

/// Nothing more may be signed for one machine.
pub struct Retirement {
    pub machine: i64,
    /// The time of an earlier retirement that a restore keeps.
    pub since: Option<i64>,
}
