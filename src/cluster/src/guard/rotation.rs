//! Decides when a rotation may start, which machines need a turn, and when a phase may end.
//!
//! Every controller must have a phase before the next one begins. A worker that is away may miss the
//! first two phases, because the old keys still work for it. It holds back the last one.

use std::collections::{HashMap, HashSet};

use anyhow::{Result, bail, ensure};

use glowplug_base::text;

use super::action::{self, Action};
use crate::lifecycle::State;
use crate::rotation::{KeyKind, Phase, list};
use crate::running::{ClusterState, Machine};

/// The section of a node's settings that names the keys which it trusts and uses.
pub const SETTINGS_KEY: &str = "server";

/// What a rotation must know about the machines, besides their configurations.
pub struct Attendance {
    /// The machines that poll the server, and so can take a turn.
    pub reachable: HashSet<i64>,
    /// What a rollout would change on each machine that is behind.
    pub behind: HashMap<i64, Vec<String>>,
}

pub struct Rotate<'a> {
    pub keys: &'a [KeyKind],
    pub held_by_cfssl: &'a [KeyKind],
    pub attendance: &'a Attendance,
}

/// Permission to make new keys of these kinds.
pub struct NewKeys {
    pub keys: Vec<KeyKind>,
    /// The workers that will hold back the last phase.
    pub absent: Vec<String>,
}

/// Asks which machines still need the current phase.
pub struct Continue<'a> {
    pub keys: &'a [KeyKind],
    pub attendance: &'a Attendance,
}

pub struct EndPhase<'a> {
    pub keys: &'a [KeyKind],
    pub phase: Phase,
    pub attendance: &'a Attendance,
}

/// Ends a phase that the controllers have left behind, as after the restore of a backup from the
/// middle of the rotation. To roll that phase out again would bring back keys that were dropped.
pub struct CatchUp<'a> {
    pub phase: Phase,
    /// The digests of a controller's `SETTINGS_KEY` that only later phases give.
    pub later_settings: &'a [String],
}

/// Permission to end this phase.
pub struct PhaseEnd(pub Phase);

impl Attendance {
    fn has(&self, machine: &Machine) -> bool {
        machine.state == State::Enrolled
            && machine.wanted.is_some()
            && self.reachable.contains(&machine.id)
    }

    /// Returns the machines that hold these keys and can take a turn, and the names of the workers
    /// that cannot. Fails if a controller cannot.
    fn split<'a>(
        &self,
        cluster: &'a ClusterState,
        keys: &[KeyKind],
    ) -> Result<(Vec<&'a Machine>, Vec<String>)> {
        action::check_file(cluster)?;
        let (mut present, mut absent) = (Vec::new(), Vec::new());
        let concerns_workers = keys.iter().any(|key| key.concerns_workers());
        for machine in &cluster.machines {
            // A controller of an adopted cluster may run although the server has never heard of it.
            let may_run_unseen = machine.etcd.may_exist()
                && machine.wanted.is_some()
                && !matches!(machine.state, State::Retired { .. });
            let runs = machine.running();
            let is_controller = runs.map_or(may_run_unseen, |runs| runs.identity.is_controller);
            if !(is_controller || (runs.is_some() && concerns_workers)) {
                continue;
            }
            match self.has(machine) {
                true => present.push(machine),
                false if is_controller => bail!(
                    "the controller {} is unreachable or not enrolled, and every controller needs every phase; bring it back, or retire or remove it",
                    machine.name
                ),
                false => absent.push(machine.name.clone()),
            }
        }
        Ok((present, absent))
    }

    /// Fails if a turn would also give the machine an edit that the operator has not rolled out.
    fn check_no_edit(&self, machine: &Machine, except: Option<&str>) -> Result<()> {
        let mut keys = self.behind.get(&machine.id).cloned().unwrap_or_default();
        keys.retain(|key| Some(key.as_str()) != except);
        ensure!(
            keys.is_empty(),
            "{} is behind the cluster file in {}, and a rotation changes nothing but keys; run rollout, or undo that edit",
            machine.name,
            text::first_few(&keys)
        );
        Ok(())
    }
}

fn lacks_phase(machine: &Machine) -> bool {
    (machine.runs.as_ref().zip(machine.wanted.as_ref())).is_some_and(|(runs, wanted)| {
        runs.settings.get(SETTINGS_KEY) != wanted.settings.get(SETTINGS_KEY)
    })
}

impl Action for Rotate<'_> {
    type ActionPlan = NewKeys;

    fn check(self, cluster: &ClusterState) -> Result<NewKeys> {
        let (theirs, ours): (Vec<_>, Vec<_>) =
            (self.keys.iter()).partition(|key| self.held_by_cfssl.contains(key));
        if !theirs.is_empty() {
            let rest = match list(&ours, " ") {
                rest if rest.is_empty() => rest,
                rest => format!("; for the other keys, run rotate {rest}"),
            };
            bail!(
                "cfssl holds {}, which the server cannot rotate; follow \"Changing the CA\" in docs/reference/cfssl.md{rest}",
                list(&theirs, " and ")
            );
        }
        ensure!(
            !cluster.has_rollout,
            "a rollout is running; wait for it to finish, or cancel it"
        );
        if let Some((machine, _)) =
            (cluster.running()).find(|(machine, _)| machine.state.is_imported())
        {
            bail!(
                "{} still runs the system that Typhoon installed, which cannot take new keys; reinstall or retire it first",
                machine.name
            );
        }
        let (present, absent) = self.attendance.split(cluster, self.keys)?;
        for machine in present {
            self.attendance.check_no_edit(machine, None)?;
        }
        Ok(NewKeys { keys: ours, absent })
    }
}

impl Action for Continue<'_> {
    /// The machines to roll out to.
    type ActionPlan = Vec<i64>;

    fn check(self, cluster: &ClusterState) -> Result<Vec<i64>> {
        let (mut due, _) = self.attendance.split(cluster, self.keys)?;
        due.retain(|machine| lacks_phase(machine));
        for machine in &due {
            (self.attendance).check_no_edit(machine, Some(SETTINGS_KEY))?;
        }
        Ok(due.iter().map(|machine| machine.id).collect())
    }
}

impl Action for EndPhase<'_> {
    type ActionPlan = PhaseEnd;

    fn check(self, cluster: &ClusterState) -> Result<PhaseEnd> {
        ensure!(!cluster.has_rollout, "a rollout is still running");
        let (present, absent) = self.attendance.split(cluster, self.keys)?;
        if let Some(machine) = present.into_iter().find(|machine| lacks_phase(machine)) {
            bail!("{} has not had this phase yet", machine.name);
        }
        ensure!(
            absent.is_empty() || self.phase == Phase::Trust,
            "the last phase is held back by {}, which must be reachable and enrolled to get the new keys; bring each back, or retire or remove it",
            text::first_few(&absent)
        );
        Ok(PhaseEnd(self.phase))
    }
}

impl Action for CatchUp<'_> {
    type ActionPlan = PhaseEnd;

    fn check(self, cluster: &ClusterState) -> Result<PhaseEnd> {
        let mut settings =
            (cluster.running_controllers()).filter_map(|(_, runs)| runs.settings.get(SETTINGS_KEY));
        ensure!(
            settings.any(|digest| self.later_settings.contains(digest)),
            "no controller has had a later phase"
        );
        Ok(PhaseEnd(self.phase))
    }
}
