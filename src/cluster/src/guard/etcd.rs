//! The rules that protect etcd's quorum and data, and that prevent a second etcd cluster from
//! starting.

use anyhow::{Result, bail};

use super::action::Harm;
use crate::etcd_copy::{EtcdAlarm, EtcdCopy, EtcdHealth};
use crate::lifecycle::State;
use crate::running::{ClusterState, Machine};

/// A member that has not polled for this long counts as unavailable. A node normally polls the
/// server at least once a minute.
const SILENCE_SECONDS: i64 = 300;
const OVERRIDE_FLAG: &str = "--allow-quorum-loss";

/// Whether a machine counts as a member of etcd. A member that is gone still counts for as long as
/// the cluster file lists it as a controller.
fn is_member(machine: &Machine) -> bool {
    let wanted = machine.wanted.as_ref();
    let is_expected = wanted.is_some_and(|wanted| wanted.identity.is_controller);
    let is_gone = machine.etcd == EtcdCopy::Lost
        || machine.runs.is_none()
        || matches!(machine.state, State::Retired { .. });
    machine.etcd != EtcdCopy::Absent && (is_expected || !is_gone)
}

/// If a member is already out of service, returns the reason.
fn why_out_of_service(member: &Machine) -> Option<&'static str> {
    match member.state {
        State::Reinstalling(_) => Some("is due for a reinstall"),
        State::Retired { .. } => Some("is retired, but still in the cluster file"),
        _ if member.etcd == EtcdCopy::Lost => Some("has not rejoined etcd"),
        _ => None,
    }
}

/// If a member cannot be counted towards the quorum, returns the reason. `best` is the most
/// advanced state of any member's data.
fn why_unavailable(member: &Machine, best: EtcdCopy, now: i64) -> Option<&'static str> {
    // A time in the future dates from before the clock was set back.
    let is_silent = member
        .heard_at
        .is_none_or(|at| (now - at).abs() > SILENCE_SECONDS);
    why_out_of_service(member).or(match member.state {
        _ if member.is_switched_off => Some("was switched off"),
        _ if member.wanted.is_none() => {
            Some("was removed from the cluster file, but is not retired")
        }
        State::Imported => None,
        State::Enrolled if member.etcd < best.min(EtcdCopy::Held) => {
            Some("has not joined etcd yet")
        }
        State::Enrolled => match member.etcd_health {
            Some(EtcdHealth::NotServing) => Some("reports that its etcd is not serving"),
            Some(EtcdHealth::Alarm(EtcdAlarm::NoSpace)) => {
                Some("reports etcd's NOSPACE alarm (cure it with glowplug etcd defragment)")
            }
            Some(EtcdHealth::Alarm(EtcdAlarm::Corrupt)) => {
                Some("reports etcd's CORRUPT alarm (glowplug etcd members names the cure)")
            }
            _ => is_silent.then_some("has not contacted the server for five minutes"),
        },
        _ => Some("is not enrolled"),
    })
}

/// Refuses to remove `leaving` if etcd would lose its quorum or its last copy of the data. Removing
/// only members that are already out of service is always allowed.
pub(super) fn check_can_spare(
    cluster: &ClusterState,
    leaving: &[&Machine],
    harm: Harm,
) -> Result<()> {
    let is_in_service =
        |machine: &&Machine| is_member(machine) && why_out_of_service(machine).is_none();
    match leaving.iter().any(is_in_service) {
        true => check_quorum_without(cluster, leaving, harm),
        false => Ok(()),
    }
}

/// Like `check_can_spare`, but also checks a member that is due for a reinstall and still has its
/// data.
pub(super) fn check_others_suffice(cluster: &ClusterState, leaving: &[&Machine]) -> Result<()> {
    check_quorum_without(cluster, leaving, Harm::Erased)
}

fn check_quorum_without(cluster: &ClusterState, leaving: &[&Machine], harm: Harm) -> Result<()> {
    let members = cluster.machines.iter().filter(|machine| is_member(machine));
    let (departing, staying): (Vec<_>, Vec<_>) =
        members.partition(|member| leaving.iter().any(|machine| machine.id == member.id));
    if !departing.iter().any(|member| member.etcd.may_exist()) {
        return Ok(());
    }
    let best = departing
        .iter()
        .chain(&staying)
        .map(|member| member.etcd)
        .max();
    let best = best.unwrap_or(EtcdCopy::Absent);
    let describe_unavailable = |member: &&Machine| {
        why_unavailable(member, best, cluster.now).map(|why| format!("; {} {why}", member.name))
    };
    let reasons: Vec<_> = staying.iter().filter_map(describe_unavailable).collect();
    let (known, available) = (
        departing.len() + staying.len(),
        staying.len() - reasons.len(),
    );
    // etcd still counts a controller that is gone as a voter, until someone removes that member.
    let voters = |member: &&Machine| match member.etcd_health? {
        EtcdHealth::Serving { voters } => describe_unavailable(member)
            .is_none()
            .then_some(usize::from(voters)),
        EtcdHealth::NotServing | EtcdHealth::Alarm(_) => None,
    };
    let size = staying.iter().filter_map(voters).fold(known, usize::max);
    let quorum = size / 2 + 1;
    if available >= quorum {
        return Ok(());
    }
    let names = Vec::from_iter(departing.iter().map(|member| member.name.as_str())).join(", ");
    let mut reasons = reasons.concat();
    if size > known {
        reasons +=
            "; etcd still counts a controller that is gone (remove it with glowplug etcd remove)";
    }
    if harm == Harm::Erased
        && staying
            .iter()
            .all(|member| why_out_of_service(member).is_some())
    {
        bail!(
            "{names} holds the last copy of etcd and of its snapshots{reasons}. \
             Copy a snapshot to another machine first, then pass {OVERRIDE_FLAG}"
        );
    }
    bail!(
        "etcd would lose its quorum without {names}: it needs {quorum} of its {size} members, but only {available} would be left{reasons}. \
         Do this to one controller at a time, while the others are healthy, or pass {OVERRIDE_FLAG}"
    )
}

/// Tells a controller with no etcd data whether it may start a new etcd cluster. `Some(true)` means
/// that the cluster has or had etcd, so it must not. `Some(false)` means that it may. `None` means
/// that the server cannot tell yet.
pub fn exists_elsewhere(cluster: &ClusterState, requester: i64) -> Option<bool> {
    let mut answer = Some(false);
    for machine in &cluster.machines {
        let can_report = machine.wanted.is_some() && machine.state == State::Enrolled;
        let has_never_booted = matches!(
            machine.state,
            State::Listed {
                booted_at: None,
                ..
            }
        );
        match machine.etcd {
            EtcdCopy::Lost => return Some(true),
            _ if machine.id == requester => {}
            EtcdCopy::Held => return Some(true),
            EtcdCopy::Unknown | EtcdCopy::Starting if !can_report => return Some(true),
            EtcdCopy::Unknown => answer = None,
            // This controller has never booted from the server, so it may have been running etcd
            // since before the server was set up.
            _ if has_never_booted && machine.wanted.is_some() && machine.is_controller() => {
                answer = None
            }
            _ => {}
        }
    }
    if cluster.had_etcd { Some(true) } else { answer }
}
