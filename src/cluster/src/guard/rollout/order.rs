//! Puts a rollout's steps in order, and decides which settings each step gives its machine.
//!
//! Some changes are safe only after every controller has been prepared for them. If other
//! controllers are not yet prepared, a controller gets two steps: the first prepares it, and the
//! second makes the change.

use std::collections::HashSet;

use anyhow::Result;
use serde_json::{Value, json};

use crate::identity::Names;
use crate::kube::control_plane::Encryption;
use crate::running::{ClusterState, Configuration, Machine, Overlap};

/// An enrolled machine that is part of the rollout.
pub struct RolloutTarget<'a> {
    pub machine: &'a Machine,
    pub runs: &'a Configuration,
    pub wanted: &'a Configuration,
}

pub struct RolloutStep {
    pub machine: i64,
    /// Whether this is a controller's second step, which makes the changes that had to wait for the
    /// other controllers.
    pub is_second: bool,
    pub held_back: Vec<StagedChange>,
    pub reboots: bool,
    /// The settings that the machine gets in this step instead of the cluster file's values.
    pub overrides: Vec<(&'static str, Value)>,
    /// The machine's names after this step.
    pub names: Option<Names>,
}

/// A change that is made in two steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StagedChange {
    /// Every API server must be able to read encrypted Secrets before any writes them.
    Encryption,
    /// Every API server must accept the new issuer's tokens before any signs them.
    TokenIssuer,
    /// Every API server must have the new name in its certificate before any kubelet uses it.
    ApiName,
}

impl StagedChange {
    const ALL: [Self; 3] = [Self::Encryption, Self::TokenIssuer, Self::ApiName];

    /// Whether going from `runs` to `wanted` makes this change.
    pub fn is_made_between(self, runs: &Configuration, wanted: &Configuration) -> bool {
        match self {
            Self::Encryption => {
                wanted.facts.encryption == Encryption::On && runs.facts.encryption != Encryption::On
            }
            Self::TokenIssuer => (runs.control_plane().zip(wanted.control_plane()))
                .is_some_and(|(old, new)| old.issuer != new.issuer),
            Self::ApiName => (runs.names.as_ref().zip(wanted.names.as_ref()))
                .is_some_and(|(old, new)| old.api_host() != new.api_host()),
        }
    }

    /// Whether a controller configured as `runs` can work with one that has made this change and is
    /// configured as `wanted`.
    fn is_ready(self, runs: &Configuration, wanted: &Configuration) -> bool {
        let planes = runs.control_plane().zip(wanted.control_plane());
        match self {
            Self::Encryption => runs.facts.encryption != Encryption::Off,
            Self::TokenIssuer => planes.is_none_or(|(old, new)| {
                old.issuer == new.issuer || old.accepted_issuers.contains_key(&new.issuer)
            }),
            Self::ApiName => (planes.zip(wanted.names.as_ref().and_then(Names::api_host)))
                .is_none_or(|((old, _), host)| old.api.contains(&host)),
        }
    }
}

/// Returns the steps in order, with the controllers first. The last controller can make every
/// change in one step. The others get a second step if they have a staged change, or if their new
/// kubelet would be newer than an API server that is not yet upgraded.
pub(super) fn steps(
    cluster: &ClusterState,
    controllers: &[RolloutTarget<'_>],
    workers: &[RolloutTarget<'_>],
    reboots: bool,
) -> Result<Vec<RolloutStep>> {
    let is_due = |target: &&RolloutTarget<'_>| reboots || target.machine.is_behind;
    let due: Vec<_> = controllers.iter().filter(is_due).collect();
    let all_done: HashSet<_> = due.iter().map(|target| target.machine.id).collect();
    let overlap = cluster.overlap();
    let (mut steps, mut second_steps, mut done) = (Vec::new(), Vec::new(), HashSet::new());
    for (index, target) in due.iter().enumerate() {
        done.insert(target.machine.id);
        let (held_now, held_at_end) = (
            held_back(cluster, target, &done),
            held_back(cluster, target, &all_done),
        );
        let mut needs_second_step = held_now != held_at_end;
        for later in &due[index + 1..] {
            needs_second_step |= later.runs.facts.version()?.major_minor()
                < target.wanted.facts.version()?.major_minor();
        }
        steps.push(step(
            target,
            held_now,
            &overlap,
            reboots && !needs_second_step,
        ));
        second_steps.extend(needs_second_step.then(|| RolloutStep {
            is_second: true,
            ..step(target, held_at_end, &overlap, reboots)
        }));
    }
    steps.append(&mut second_steps);
    let workers = workers.iter().filter(is_due);
    steps.extend(workers.map(|target| step(target, Vec::new(), &overlap, reboots)));
    Ok(steps)
}

/// Returns the changes that must wait while only the controllers in `done` have had a step.
fn held_back(
    cluster: &ClusterState,
    target: &RolloutTarget<'_>,
    done: &HashSet<i64>,
) -> Vec<StagedChange> {
    let must_wait = |change: &StagedChange| {
        change.is_made_between(target.runs, target.wanted)
            && (cluster.running_controllers()).any(|(peer, runs)| {
                !done.contains(&peer.id) && !change.is_ready(runs, target.wanted)
            })
    };
    StagedChange::ALL.into_iter().filter(must_wait).collect()
}

fn step(
    target: &RolloutTarget<'_>,
    held_back: Vec<StagedChange>,
    overlap: &Overlap,
    reboots: bool,
) -> RolloutStep {
    let (mut names, mut overrides) = (target.wanted.names.clone(), Vec::new());
    if held_back.contains(&StagedChange::Encryption) {
        overrides.push(("encrypt_secrets", json!("read")));
    }
    if let Some(names) = &mut names {
        let (new_host, old) = (names.api_host(), target.runs.names.as_ref());
        if let Some(old) = old.filter(|_| held_back.contains(&StagedChange::ApiName)) {
            names.api_url.clone_from(&old.api_url);
            overrides.push(("master_address", json!(old.api_url)));
        }
        if let Some(plane) = &mut names.control_plane {
            let old = target.runs.control_plane();
            if let Some(old) = old.filter(|_| held_back.contains(&StagedChange::TokenIssuer)) {
                let new_issuer = std::mem::replace(&mut plane.issuer, old.issuer.clone());
                // The new issuer has signed nothing yet. With a time of 0, it is dropped as soon as
                // the file no longer has it.
                plane.accepted_issuers.insert(new_issuer, 0);
                overrides.push(("service_account_issuer", json!(old.issuer)));
            }
            let mut kept = overlap.add_to(plane);
            // Keep the new host in the certificate, because it may have come from the
            // `master_address` that was just held back.
            (kept.api_names)
                .extend(new_host.filter(|_| held_back.contains(&StagedChange::ApiName)));
            // An issuer that is set in `extra_args` cannot be held back, so list the old issuer as
            // accepted too.
            if held_back.contains(&StagedChange::TokenIssuer) {
                kept.issuers.push(plane.issuer.clone());
            }
            overrides.extend(kept.overrides());
        }
    }
    RolloutStep {
        machine: target.machine.id,
        is_second: false,
        held_back,
        reboots,
        overrides,
        names,
    }
}
