//! Puts a rollout's steps in order, and decides which settings each step gives its machine.
//!
//! Some changes are safe only after every controller has been prepared for them. If other
//! controllers are not yet prepared, a controller gets two steps: the first prepares it, and the
//! second makes the change. A change that needs the workers' balancers gets a step after the
//! workers.

use std::collections::HashSet;

use anyhow::Result;
use serde_json::{Value, json};

use crate::identity::Names;
use crate::kube::control_plane::Encryption;
use crate::kube::names::host_and_port;
use crate::lifecycle::State;
use crate::running::{ClusterState, Configuration, Machine, Overlap};

const ETCD_KEY: &str = "etcd_servers";
const API_SERVERS_KEY: &str = "api_servers";

/// An enrolled machine that is part of the rollout.
pub struct RolloutTarget<'a> {
    pub machine: &'a Machine,
    pub runs: &'a Configuration,
    pub wanted: &'a Configuration,
}

pub struct RolloutStep {
    pub machine: i64,
    pub pass: Pass,
    pub held_back: Vec<StagedChange>,
    pub reboots: bool,
    /// The settings that the machine gets in this step instead of the cluster file's values.
    pub overrides: Vec<(&'static str, Value)>,
    /// The machine's names after this step.
    pub names: Option<Names>,
}

/// Which of a machine's steps this is. A worker has only a first one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pass {
    First,
    /// Makes the changes that had to wait for the other controllers.
    AfterControllers,
    /// Makes the changes that had to wait until every worker has a balancer. One of them is to apply
    /// the add-ons again, so that they use the balancers.
    AfterWorkers,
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
    /// An API server restarts to use only its own member of etcd. Until a worker has a balancer,
    /// that restart would cut the worker off.
    LocalEtcd,
    /// Until every worker has a balancer, the add-ons must go on using the workers' load balancer.
    /// They would otherwise all depend on the first controller.
    AddOnAddress,
}

impl StagedChange {
    const ALL: [Self; 5] = [
        Self::Encryption,
        Self::TokenIssuer,
        Self::ApiName,
        Self::LocalEtcd,
        Self::AddOnAddress,
    ];

    /// Whether the change waits for the workers' balancers, and not for the other controllers.
    pub fn waits_for_workers(self) -> bool {
        matches!(self, Self::LocalEtcd | Self::AddOnAddress)
    }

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
            Self::LocalEtcd => uses_local_etcd(wanted) && !uses_local_etcd(runs),
            Self::AddOnAddress => {
                wanted.has_balancer() && !wanted.settings.contains_key(API_SERVERS_KEY)
            }
        }
    }

    /// Whether `peer`, which is configured as `runs`, can work with a controller that has made this
    /// change and is configured as `wanted`.
    fn is_ready(self, peer: &Machine, runs: &Configuration, wanted: &Configuration) -> bool {
        let planes = runs.control_plane().zip(wanted.control_plane());
        match self {
            Self::LocalEtcd => !(peer.wanted.as_ref()).is_some_and(|wanted| {
                peer.state == State::Enrolled && gains_balancer(runs, wanted)
            }),
            Self::AddOnAddress => load_balancer_of(peer, runs, wanted).is_none(),
            _ if !runs.identity.is_controller => true,
            Self::Encryption => runs.facts.encryption != Encryption::Off,
            Self::TokenIssuer => planes.is_none_or(|(old, new)| {
                old.issuer == new.issuer || old.accepted_issuers.contains_key(&new.issuer)
            }),
            Self::ApiName => (planes.zip(wanted.names.as_ref().and_then(Names::api_host)))
                .is_none_or(|((old, _), host)| old.api.contains(&host)),
        }
    }
}

fn uses_local_etcd(configuration: &Configuration) -> bool {
    let has_peers = (configuration.control_plane()).is_some_and(|plane| plane.etcd.len() > 1);
    configuration.has_balancer() && has_peers && !configuration.settings.contains_key(ETCD_KEY)
}

/// Whether this is a worker that has no balancer yet, and is to get one.
fn gains_balancer(runs: &Configuration, wanted: &Configuration) -> bool {
    !runs.identity.is_controller && wanted.has_balancer() && !runs.has_balancer()
}

/// Returns the host and port at which a worker that awaits its balancer reaches the API, unless that
/// host is one of the controllers.
fn load_balancer_of(
    worker: &Machine,
    runs: &Configuration,
    controller: &Configuration,
) -> Option<(String, u16)> {
    let (host, port) = host_and_port(&runs.names.as_ref()?.api_url)?;
    (worker.state == State::Enrolled
        && gains_balancer(runs, worker.wanted.as_ref()?)
        && !controller.control_plane()?.etcd.contains(&host))
    .then_some((host, port))
}

/// Returns the steps in order, with the controllers first. The last controller can make every
/// change in one step. The others get a second step if they have a staged change, or if their new
/// kubelet would be newer than an API server that is not yet upgraded.
pub(super) fn steps(
    cluster: &ClusterState,
    controllers: &[RolloutTarget<'_>],
    workers: &[RolloutTarget<'_>],
    reboots: &HashSet<i64>,
) -> Result<Vec<RolloutStep>> {
    let reboots = |target: &RolloutTarget<'_>| reboots.contains(&target.machine.id);
    let is_due = |target: &&RolloutTarget<'_>| reboots(target) || target.machine.is_behind;
    let due: Vec<_> = controllers.iter().filter(is_due).collect();
    let all_done: HashSet<_> = due.iter().map(|target| target.machine.id).collect();
    let overlap = cluster.overlap();
    let step = |target: &RolloutTarget<'_>, held_back, reboots| {
        step(cluster, target, held_back, &overlap, reboots)
    };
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
            reboots(target) && !needs_second_step,
        ));
        second_steps.extend(needs_second_step.then(|| RolloutStep {
            pass: Pass::AfterControllers,
            ..step(target, held_at_end, reboots(target))
        }));
    }
    steps.append(&mut second_steps);
    let workers: Vec<_> = workers.iter().filter(is_due).collect();
    steps.extend((workers.iter()).map(|target| step(target, Vec::new(), reboots(target))));
    if (workers.iter()).any(|worker| gains_balancer(worker.runs, worker.wanted)) {
        done.extend(workers.iter().map(|worker| worker.machine.id));
        let last_step = |target: &RolloutTarget<'_>| RolloutStep {
            pass: Pass::AfterWorkers,
            ..step(target, held_back(cluster, target, &done), false)
        };
        let has_waited = |target: &&RolloutTarget<'_>| {
            held_back(cluster, target, &all_done) != held_back(cluster, target, &done)
        };
        // The first controller goes last, because the add-ons may use its address until one of these
        // steps has moved them.
        let mut last_steps =
            Vec::from_iter(due.into_iter().rev().filter(has_waited).map(last_step));
        if last_steps.is_empty() {
            last_steps.extend(
                settled_controller(cluster, &all_done)
                    .as_ref()
                    .map(last_step),
            );
        }
        steps.append(&mut last_steps);
    }
    Ok(steps)
}

/// Returns a controller that is up to date once the controllers in `done` have had their steps.
fn settled_controller<'a>(
    cluster: &'a ClusterState,
    done: &HashSet<i64>,
) -> Option<RolloutTarget<'a>> {
    cluster.running_controllers().find_map(|(machine, runs)| {
        let is_settled = done.contains(&machine.id) || !machine.is_behind;
        let wanted = machine.wanted.as_ref()?;
        (machine.state == State::Enrolled && wanted.identity.is_controller && is_settled).then_some(
            RolloutTarget {
                machine,
                runs,
                wanted,
            },
        )
    })
}

/// Returns the changes that must wait while only the machines in `done` have had a step.
fn held_back(
    cluster: &ClusterState,
    target: &RolloutTarget<'_>,
    done: &HashSet<i64>,
) -> Vec<StagedChange> {
    let must_wait = |change: &StagedChange| {
        change.is_made_between(target.runs, target.wanted)
            && cluster.running().any(|(peer, runs)| {
                !done.contains(&peer.id) && !change.is_ready(peer, runs, target.wanted)
            })
    };
    StagedChange::ALL.into_iter().filter(must_wait).collect()
}

fn step(
    cluster: &ClusterState,
    target: &RolloutTarget<'_>,
    held_back: Vec<StagedChange>,
    overlap: &Overlap,
    reboots: bool,
) -> RolloutStep {
    let (mut names, mut overrides) = (target.wanted.names.clone(), Vec::new());
    if held_back.contains(&StagedChange::Encryption) {
        overrides.push(("encrypt_secrets", json!("read")));
    }
    if held_back.contains(&StagedChange::LocalEtcd) {
        // This list is the former default, in the same order, so that the API server's flags stay.
        let wanted = (cluster.machines.iter()).filter_map(|machine| machine.wanted.as_ref());
        let controllers = wanted.filter(|wanted| wanted.identity.is_controller);
        overrides.push((
            ETCD_KEY,
            controllers.map(|wanted| &*wanted.identity.domain).collect(),
        ));
    }
    if held_back.contains(&StagedChange::AddOnAddress)
        && let Some((host, port)) =
            (cluster.running()).find_map(|(peer, runs)| load_balancer_of(peer, runs, target.wanted))
    {
        overrides.push((API_SERVERS_KEY, json!([host])));
        overrides.push(("external_apiserver_port", json!(port.to_string())));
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
        pass: Pass::First,
        held_back,
        reboots,
        overrides,
        names,
    }
}
