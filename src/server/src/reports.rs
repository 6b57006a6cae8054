//! Stores what an enrolled node reports about itself. Call these functions inside a transaction.

use anyhow::Result;

use glowplug_agent::cluster_secrets::encryption_key_digest;
use glowplug_base::pki::leaf;
use glowplug_base::text;
use glowplug_cluster::etcd_copy::EtcdEvent;
use glowplug_cluster::guard::etcd;
use glowplug_cluster::kube::control_plane::{ENCRYPTION_KEY, SERVICE_ACCOUNT_KEY};
use glowplug_cluster::protocol::{HealthReport, NodeStatus, Poll, RunReport};

use super::cluster_state;
use super::store::events::{self, EventKind};
use super::store::machines::{self, FirstRun};
use super::store::{Db, health_reports, node_status, rotations, secrets, steps};

const AWAITS_ETCD: &str = "the cluster has had etcd, and no controller has its data; \
    run glowplug-server restore-etcd, or on a controller glowplug etcd restore FILE, or glowplug etcd join --new for an empty cluster";

/// Whether storing this poll of `glowplug follow` would change anything but the time at which the
/// machine was last heard. The machine must not be at its step of a rollout.
pub fn has_news(db: &Db, machine: i64, poll: &Poll, now: i64) -> Result<bool> {
    let (record, Some(stored)) = (machines::get(db, machine)?, node_status::get(db, machine)?)
    else {
        return Ok(true);
    };
    let mut status = stored.clone();
    let holds_etcd = status.accept_report(poll.standing.clone(), false, now);
    let etcd = holds_etcd.map(|holds_etcd| record.etcd().apply(EtcdEvent::Reported(holds_etcd)));
    Ok(!record.is_polling
        || status != stored
        || etcd.is_some_and(|etcd| etcd != record.etcd())
        || (holds_etcd == Some(true) && record.problem.as_deref() == Some(AWAITS_ETCD))
        || health_after(db, machine, poll)? != health_reports::get(db, machine)?)
}

/// Returns the health to store after this poll. When `glowplug follow` has just restarted and has
/// checked nothing yet, what it found earlier in the same boot still stands.
fn health_after(db: &Db, machine: i64, poll: &Poll) -> Result<Option<HealthReport>> {
    let report = poll.health.clone().map(HealthReport::sanitised);
    if report
        .as_ref()
        .is_some_and(|report| report.is_ready.is_none())
        && let Some(earlier) = health_reports::get(db, machine)?
        && earlier.is_ready.is_some()
        && let Some(present) = node_status::get(db, machine)?.and_then(|status| status.present)
        && present.boot_id == poll.standing.boot_id
    {
        return Ok(Some(earlier));
    }
    Ok(report)
}

pub fn record_poll(db: &Db, machine: i64, poll: &Poll, now: i64) -> Result<()> {
    if poll.takes_orders {
        health_reports::set(db, machine, health_after(db, machine, poll)?.as_ref())?;
        machines::change(db, machine, |record| record.is_polling = true)?;
    }
    record_status(db, machine, poll.standing.clone(), now)
}

pub fn record_status(db: &Db, machine: i64, status: NodeStatus, now: i64) -> Result<()> {
    // A node may still roll back during its step, so it gets new names only when the step ends.
    let is_in_rollout = steps::working(db, machine)?.is_some();
    let holds_etcd = node_status::record_report(db, machine, status, is_in_rollout, now)?;
    if let Some(holds_etcd) = holds_etcd {
        machines::apply_to_etcd(db, machine, EtcdEvent::Reported(holds_etcd))?;
    }
    machines::change(db, machine, |record| {
        record.heard_at = Some(now);
        record
            .problem
            .take_if(|problem| problem == AWAITS_ETCD && holds_etcd == Some(true));
    })
}

/// Tells a controller that is about to start or join etcd whether etcd exists elsewhere. If the
/// controller may start a new etcd, that is recorded.
pub fn answer_about_etcd(db: &Db, machine: i64, now: i64) -> Result<Option<bool>> {
    let cluster = cluster_state::of_controllers(db, now)?;
    let answer = etcd::exists_elsewhere(&cluster, machine);
    if answer != Some(true) {
        machines::apply_to_etcd(db, machine, EtcdEvent::ToldToStart)?;
    } else if !(cluster.running_controllers()).any(|(controller, _)| controller.etcd.may_exist()) {
        machines::change(db, machine, |record| {
            record.problem = Some(AWAITS_ETCD.to_owned())
        })?;
    }
    Ok(answer)
}

pub fn record_run(db: &Db, machine: i64, run: RunReport, now: i64) -> Result<()> {
    let signing_key = leaf::key_digest(secrets::require(db, SERVICE_ACCOUNT_KEY)?.as_bytes());
    let encryption_key = secrets::get(db, ENCRYPTION_KEY)?;
    let encryption_key = encryption_key.and_then(|key| encryption_key_digest(key.as_bytes()));
    let keys = [
        (SERVICE_ACCOUNT_KEY, run.signing_key, signing_key),
        (ENCRYPTION_KEY, run.encryption_key, encryption_key),
    ];
    // During a rotation, controllers get the new keys one at a time.
    let is_rotating = rotations::unfinished(db)?.is_some();
    let other_key = (keys.into_iter())
        .find(|(_, theirs, ours)| !is_rotating && theirs.is_some() && theirs != ours);
    let problem = match (&run.error, other_key) {
        (Some(error), _) => Some(format!(
            "glowplug node failed: {}",
            text::shorten_lines(error, 500)
        )),
        (None, Some((name, ..))) => Some(format!(
            "its {name} is not the server's, so a new controller would get a different one; see glowplug-server adopt"
        )),
        _ => None,
    };
    if let Some(status) = run.standing {
        record_status(db, machine, status, now)?;
    }
    let renewed = (!run.renewed.is_empty()).then(|| format!("renewed {}", run.renewed.join(", ")));
    for text in renewed.iter().chain(&problem) {
        events::record(db, machine, EventKind::Node, text)?;
    }
    machines::change(db, machine, |record| {
        (record.problem, record.heard_at) = (problem, Some(now));
        record.first_run = match (record.first_run, run.error) {
            (FirstRun::Succeeded, _) | (_, None) => FirstRun::Succeeded,
            _ => FirstRun::Failed,
        };
    })
}
