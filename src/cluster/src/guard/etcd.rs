//! The rules that keep etcd alive, and keep a second one from starting.

use anyhow::{Result, bail};

use crate::etcd_copy::{EtcdCopy, EtcdHealth};
use crate::lifecycle::State;
use crate::running::{ClusterState, Machine};

/// A node asks for its turn in a rollout at least once a minute.
const SILENCE_SECONDS: i64 = 300;
const OVERRIDE: &str = "--allow-quorum-loss";

/// A member that was lost stops counting once the file no longer expects it back.
fn is_member(machine: &Machine) -> bool {
    let wanted = machine.wanted.as_ref();
    let is_expected = wanted.is_some_and(|wanted| wanted.identity.is_controller);
    let is_gone = machine.etcd == EtcdCopy::Lost
        || machine.runs.is_none()
        || matches!(machine.state, State::Retired { .. });
    machine.etcd != EtcdCopy::Absent && (is_expected || !is_gone)
}

/// Why a member has been given up already, if it has.
fn why_given_up(member: &Machine) -> Option<&'static str> {
    match member.state {
        State::Reinstalling(_) => Some("is due for a reinstall"),
        State::Retired { .. } => Some("is retired, and still in the cluster file"),
        _ if member.etcd == EtcdCopy::Lost => Some("has not joined etcd again"),
        _ => None,
    }
}

/// Why a member cannot be counted on, if it cannot.
/// `best` is the most that is known of any member's copy.
fn why_unavailable(member: &Machine, best: EtcdCopy, now: i64) -> Option<&'static str> {
    let is_silent = member.heard_at.is_none_or(|at| now - at > SILENCE_SECONDS);
    why_given_up(member).or(match member.state {
        _ if member.wanted.is_none() => Some("has left the cluster file, and is not retired"),
        State::Imported => None,
        State::Enrolled if member.etcd < best.min(EtcdCopy::Held) => {
            Some("has not joined etcd yet")
        }
        State::Enrolled if member.etcd_health == Some(EtcdHealth::NotServing) => {
            Some("says that its etcd is not serving")
        }
        State::Enrolled => is_silent.then_some("has not been heard for five minutes"),
        _ => Some("is not enrolled"),
    })
}

/// Refuses to take `leaving` away if etcd would then lack its quorum or its last copy. Members that
/// have been given up already cost nothing more.
pub(super) fn check_can_spare(cluster: &ClusterState, leaving: &[&Machine]) -> Result<()> {
    let costs = |machine: &&Machine| is_member(machine) && why_given_up(machine).is_none();
    match leaving.iter().any(costs) {
        true => check_others_suffice(cluster, leaving),
        false => Ok(()),
    }
}

/// The same, also for a member that is due for a reinstall and still has its data.
pub(super) fn check_others_suffice(cluster: &ClusterState, leaving: &[&Machine]) -> Result<()> {
    let members = cluster.machines.iter().filter(|machine| is_member(machine));
    let (going, staying): (Vec<_>, Vec<_>) =
        members.partition(|member| leaving.iter().any(|machine| machine.id == member.id));
    if !going.iter().any(|member| member.etcd.may_exist()) {
        return Ok(());
    }
    let best = going.iter().chain(&staying).map(|member| member.etcd).max();
    let best = best.unwrap_or(EtcdCopy::Absent);
    let excuse = |member: &&Machine| {
        why_unavailable(member, best, cluster.now).map(|why| format!("; {} {why}", member.name))
    };
    let excuses: Vec<_> = staying.iter().filter_map(excuse).collect();
    let (known, available) = (going.len() + staying.len(), staying.len() - excuses.len());
    // etcd goes on counting a controller that is gone until somebody removes it.
    let voters = |member: &&Machine| match member.etcd_health? {
        EtcdHealth::Serving { voters } => excuse(member).is_none().then_some(usize::from(voters)),
        EtcdHealth::NotServing => None,
    };
    let size = staying.iter().filter_map(voters).fold(known, usize::max);
    let quorum = size / 2 + 1;
    if available >= quorum {
        return Ok(());
    }
    let names = Vec::from_iter(going.iter().map(|member| member.name.as_str())).join(", ");
    let mut excuses = excuses.concat();
    if size > known {
        excuses +=
            "; etcd still counts a controller that is gone, which glowplug etcd remove takes out";
    }
    if staying.iter().all(|member| why_given_up(member).is_some()) {
        bail!(
            "{names} holds the last copy of etcd and of its snapshots{excuses}. \
             Copy a snapshot to another machine first, then give {OVERRIDE}"
        );
    }
    bail!(
        "etcd would lose its quorum without {names}: it needs {quorum} of its {size} members, and {available} would be left{excuses}. \
         Take one controller at a time while the others are healthy, or give {OVERRIDE}"
    )
}

/// What a controller with no etcd data is told. `Some(true)` means that the cluster has or had etcd,
/// `Some(false)` that it may start a new one, and `None` that the server cannot tell yet.
pub fn exists_elsewhere(cluster: &ClusterState, asker: i64) -> Option<bool> {
    let mut answer = Some(false);
    for machine in &cluster.machines {
        let can_tell = machine.wanted.is_some() && machine.state == State::Enrolled;
        let has_never_booted = matches!(
            machine.state,
            State::Listed {
                booted_at: None,
                ..
            }
        );
        match machine.etcd {
            EtcdCopy::Lost => return Some(true),
            _ if machine.id == asker => {}
            EtcdCopy::Held => return Some(true),
            EtcdCopy::Unknown | EtcdCopy::Starting if !can_tell => return Some(true),
            EtcdCopy::Unknown => answer = None,
            // It may have been running since before the server.
            _ if has_never_booted && machine.wanted.is_some() && machine.is_controller() => {
                answer = None
            }
            _ => {}
        }
    }
    if cluster.had_etcd { Some(true) } else { answer }
}
