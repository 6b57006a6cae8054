//! The order of a rollout's turns, and what each turn gives its machine.
//!
//! Some changes need every controller to be ready before any node makes them. A controller whose
//! peers are not yet ready only gets ready in its first turn, and makes the change in a second.

use std::collections::HashSet;

use anyhow::Result;
use serde_json::{Value, json};

use crate::identity::Names;
use crate::kube::control_plane::Encryption;
use crate::running::{ClusterState, Configuration, Machine, Overlap};

/// An enrolled machine that the rollout takes.
pub struct RolloutTarget<'a> {
    pub machine: &'a Machine,
    pub runs: &'a Configuration,
    pub wanted: &'a Configuration,
}

pub struct RolloutStep {
    pub machine: i64,
    /// A controller's second, for what had to wait for the others.
    pub is_second: bool,
    pub held_back: Vec<StagedChange>,
    pub reboots: bool,
    /// The settings that it gets in place of the file's.
    pub overrides: Vec<(&'static str, Value)>,
    /// The names that it has afterwards.
    pub names: Option<Names>,
}

/// A change that is made in two steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StagedChange {
    /// Every API server can read encrypted Secrets before any writes them.
    Encryption,
    /// Every API server accepts the new issuer's tokens before any signs them.
    TokenIssuer,
    /// Every API server has the new name in its certificate before any kubelet uses it.
    ApiName,
}

impl StagedChange {
    const ALL: [Self; 3] = [Self::Encryption, Self::TokenIssuer, Self::ApiName];

    /// Whether going from `runs` to `wanted` makes this change.
    pub fn is_made(self, runs: &Configuration, wanted: &Configuration) -> bool {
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

    /// Whether a controller that `runs` this can work beside one that has `wanted`.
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

/// Controllers go first. The last of them can take all at once. The others come again for their
/// kubelets, which may not pass any API server, and for the staged changes.
pub(super) fn turns(
    cluster: &ClusterState,
    controllers: &[RolloutTarget<'_>],
    workers: &[RolloutTarget<'_>],
    reboots: bool,
) -> Result<Vec<RolloutStep>> {
    let is_due = |mover: &&RolloutTarget<'_>| reboots || mover.machine.is_behind;
    let due: Vec<_> = controllers.iter().filter(is_due).collect();
    let all_done: HashSet<_> = due.iter().map(|mover| mover.machine.id).collect();
    let overlap = cluster.overlap();
    let (mut turns, mut second_turns, mut done) = (Vec::new(), Vec::new(), HashSet::new());
    for (place, mover) in due.iter().enumerate() {
        done.insert(mover.machine.id);
        let (now, in_the_end) = (
            held_back(cluster, mover, &done),
            held_back(cluster, mover, &all_done),
        );
        let mut comes_again = now != in_the_end;
        for later in &due[place + 1..] {
            comes_again |=
                later.runs.facts.version()?.series() < mover.wanted.facts.version()?.series();
        }
        turns.push(turn(mover, now, &overlap, reboots && !comes_again));
        second_turns.extend(comes_again.then(|| RolloutStep {
            is_second: true,
            ..turn(mover, in_the_end, &overlap, reboots)
        }));
    }
    turns.append(&mut second_turns);
    let workers = workers.iter().filter(is_due);
    turns.extend(workers.map(|mover| turn(mover, Vec::new(), &overlap, reboots)));
    Ok(turns)
}

/// The changes that must wait while only the controllers in `done` have had a turn.
fn held_back(
    cluster: &ClusterState,
    mover: &RolloutTarget<'_>,
    done: &HashSet<i64>,
) -> Vec<StagedChange> {
    let must_wait = |change: &StagedChange| {
        change.is_made(mover.runs, mover.wanted)
            && (cluster.running_controllers()).any(|(peer, runs)| {
                !done.contains(&peer.id) && !change.is_ready(runs, mover.wanted)
            })
    };
    StagedChange::ALL.into_iter().filter(must_wait).collect()
}

fn turn(
    mover: &RolloutTarget<'_>,
    held_back: Vec<StagedChange>,
    overlap: &Overlap,
    reboots: bool,
) -> RolloutStep {
    let (mut names, mut overrides) = (mover.wanted.names.clone(), Vec::new());
    if held_back.contains(&StagedChange::Encryption) {
        overrides.push(("encrypt_secrets", json!("read")));
    }
    if let Some(names) = &mut names {
        let (new_host, old) = (names.api_host(), mover.runs.names.as_ref());
        if let Some(old) = old.filter(|_| held_back.contains(&StagedChange::ApiName)) {
            names.api_url.clone_from(&old.api_url);
            overrides.push(("master_address", json!(old.api_url)));
        }
        if let Some(plane) = &mut names.control_plane {
            let old = mover.runs.control_plane();
            if let Some(old) = old.filter(|_| held_back.contains(&StagedChange::TokenIssuer)) {
                let new_issuer = std::mem::replace(&mut plane.issuer, old.issuer.clone());
                // It has signed nothing yet, so it is dropped once the file drops it.
                plane.accepted_issuers.insert(new_issuer, 0);
                overrides.push(("service_account_issuer", json!(old.issuer)));
            }
            let mut kept = overlap.add_to(plane);
            // The new host may have come from the master_address that was just held back.
            (kept.api_names)
                .extend(new_host.filter(|_| held_back.contains(&StagedChange::ApiName)));
            // An issuer that extra_args gives cannot be held back, so the old one is listed too.
            if held_back.contains(&StagedChange::TokenIssuer) {
                kept.issuers.push(plane.issuer.clone());
            }
            overrides.extend(kept.overrides());
        }
    }
    RolloutStep {
        machine: mover.machine.id,
        is_second: false,
        held_back,
        reboots,
        overrides,
        names,
    }
}
