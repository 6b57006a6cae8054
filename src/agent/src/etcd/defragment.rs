//! Frees the unused space in the members' databases, one member at a time, and cures the NOSPACE
//! alarm.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use tracing::info;

use glowplug_base::failure::Failure::{self, Failed, Refused};
use glowplug_base::fetch::{RetryError, poll_until_ready};
use glowplug_base::sys::threads;
use glowplug_base::text;
use glowplug_cluster::etcd_copy::EtcdAlarm;

use super::alarm::{Alarm, AlarmReport};
use super::gateway::MemberStatus;
use super::local::LocalMember;
use super::membership::{self, Member};
use super::space::Space;

/// A member that answers reads through a quorum.
struct ServingMember {
    member: Member,
    client_url: String,
    status: MemberStatus,
    space: Space,
}

impl ServingMember {
    fn is_leader(&self) -> bool {
        self.status.leader_id == self.member.id
    }

    fn name(&self) -> String {
        text::excerpt(&self.member.label())
    }
}

/// Defragments the members that need it, and returns a summary. `timeout` is how long to wait for
/// the node's lock, and for the members to be healthy again after each step.
pub fn run(local: &LocalMember, timeout: Duration) -> Result<String, Failure> {
    if let Some(name) = other_defragmenter(local, &local.members().map_err(Refused)?) {
        return match local.alarm() {
            Some(alarm) => Err(Refused(alarm.into())),
            None => Ok(format!(
                "nothing to do here; {name} defragments every member"
            )),
        };
    }
    let _lock = local.root.lock(timeout).map_err(Refused)?;
    let members = survey(local).map_err(Refused)?;
    defragment_all(local, members, timeout).map_err(Failed)
}

/// Returns the name of the controller that defragments the members, unless it is this one.
fn other_defragmenter(local: &LocalMember, members: &[Member]) -> Option<String> {
    membership::defragmenter(members)
        .filter(|member| !member.is_at(&local.peer_url))
        .map(|member| text::excerpt(&member.label()))
}

/// Asks every member for its state. Fails unless all are healthy, apart from being full.
fn survey(local: &LocalMember) -> Result<Vec<ServingMember>> {
    let members = local.members()?;
    if let Some(name) = other_defragmenter(local, &members) {
        return Err(anyhow!("{name} defragments the members from now on"));
    }
    let serving = threads::each(&members, |member| {
        let client_url = local.client_url_of(member);
        let client_url = client_url.filter(|url| local.is_healthy(url)).with_context(|| {
            format!(
                "the member {} is unhealthy, so no other may pause; bring it back, or run glowplug etcd remove",
                text::excerpt(&member.label())
            )
        })?;
        let gateway = local.gateway(client_url)?;
        let status = gateway.status()?;
        Ok(ServingMember {
            member: member.clone(),
            client_url: client_url.to_owned(),
            space: Space {
                size: status.database_bytes,
                in_use: status.database_bytes_in_use,
                quota: gateway.quota()?,
            },
            status,
        })
    })?;
    match AlarmReport::of(&alarms(&serving), &members) {
        Some(alarm) if alarm.kind != EtcdAlarm::NoSpace => Err(alarm.into()),
        _ => Ok(serving),
    }
}

/// Every member knows of every alarm, so the first member's list is enough.
fn alarms(members: &[ServingMember]) -> Vec<Alarm> {
    let first = members.first();
    first.map_or(Vec::new(), |first| first.status.alarms())
}

fn defragment_all(
    local: &LocalMember,
    mut members: Vec<ServingMember>,
    timeout: Duration,
) -> Result<String> {
    // A full member cannot tell how much its history takes up, so the cure covers every member.
    let is_full = !alarms(&members).is_empty();
    let is_due = |serving: &&ServingMember| is_full || serving.space.is_worth_defragmenting();
    let mut done = Vec::new();
    // The leader goes last, so that leadership moves only once.
    while let Some(next) = (members.iter().filter(is_due))
        .filter(|serving| !done.contains(&serving.member.id))
        .min_by_key(|serving| serving.is_leader())
    {
        defragment_one(local, next, &members, is_full)
            .with_context(|| format!("defragmenting {}", next.name()))?;
        done.push(next.member.id);
        members = poll_until_ready(timeout, || survey(local).map_err(RetryError::transient))?;
    }
    let summary = format!("defragmented {} of {} member(s)", done.len(), members.len());
    if !is_full {
        return Ok(summary);
    }
    disarm_if_there_is_room(local, &members)?;
    Ok(summary + ", and disarmed the alarm NOSPACE")
}

fn defragment_one(
    local: &LocalMember,
    target: &ServingMember,
    members: &[ServingMember],
    is_full: bool,
) -> Result<()> {
    let gateway = local.gateway(&target.client_url)?;
    let successor = members.iter().find(|serving| !serving.is_leader());
    if let Some(successor) = successor.filter(|_| target.is_leader()) {
        info!("moving the leadership to {}", successor.name());
        gateway.move_leader(successor.member.id)?;
    }
    info!(
        "defragmenting {}, whose database has {}",
        target.name(),
        text::size(target.space.size)
    );
    let gateway = gateway.for_maintenance();
    if is_full {
        // The API server normally drops the history, but it must write a key to do so.
        gateway.compact(target.status.header.revision)?;
    }
    gateway.defragment()
}

fn disarm_if_there_is_room(local: &LocalMember, members: &[ServingMember]) -> Result<()> {
    for serving in members {
        ensure!(
            serving.space.has_room(),
            "the alarm NOSPACE stays, because {} still uses {} of its quota of {}; delete objects, or raise etcd's quota-backend-bytes in extra_args and run glowplug node on each controller, and then run this again",
            serving.name(),
            text::size(serving.space.size),
            text::size(serving.space.quota)
        );
    }
    let gateway = local.gateway(&local.client_url)?;
    let mut alarms = alarms(members).into_iter();
    let disarmed = alarms.try_for_each(|alarm| gateway.disarm(alarm));
    disarmed.context("disarming the alarm NOSPACE")
}
