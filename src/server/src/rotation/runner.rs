//! Takes a rotation through its phases. Each step reads the stored rotation, does one thing and
//! stores the result, so a server that is killed goes on where it was.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};

use glowplug_agent::settings::digest;
use glowplug_base::text;
use glowplug_cluster::guard;
use glowplug_cluster::guard::approval::Approved;
use glowplug_cluster::guard::rotation::{CatchUp, Continue, EndPhase, PhaseEnd};
use glowplug_cluster::protocol::Limits;
use glowplug_cluster::rotation::{KeyKind, Phase};
use glowplug_cluster::running::ClusterState;

use super::objects::Api;
use super::{attendance, keyring};
use crate::backup::schedule;
use crate::rollout::progress;
use crate::rollout::start::{self, Request};
use crate::rollout::status::RolloutStatus;
use crate::shared::Server;
use crate::store::events::{self, EventKind, NO_MACHINE};
use crate::store::problems::{self, ProblemKind};
use crate::store::rotations::{self, PodChoice, Rotation, RotationState, Stage};
use crate::store::steps::{self, StepState};
use crate::store::{self, Db, backup_schedule, cluster_facts, machines};
use crate::{cluster_state, health};

const INTERVAL: Duration = Duration::from_millis(250);
const RETRY_INTERVAL: Duration = Duration::from_secs(2);
const LIMITS: Limits = Limits {
    health_seconds: 300,
    drain_seconds: 600,
    skips_drain: false,
};

/// This function never returns.
pub(crate) fn run(server: &Arc<Server>) {
    let mut pause = INTERVAL;
    loop {
        std::thread::sleep(pause);
        pause = INTERVAL;
        let Ok(Some(rotation)) = server.store.read(rotations::unfinished) else {
            continue;
        };
        let (runner, started) = (Runner { server, rotation }, Instant::now());
        if let Err(cause) = runner.step() {
            let _ = runner.report(RotationState::Waiting, &format!("{cause:#}"));
            // A wait may last for days, and reading a large fleet is not free.
            pause = RETRY_INTERVAL + (started.elapsed() * 4).min(RETRY_INTERVAL * 4);
        }
    }
}

struct Runner<'a> {
    server: &'a Server,
    /// The rotation as it was at the start of this step.
    rotation: Rotation,
}

impl Runner<'_> {
    fn open(&self) -> Result<Db> {
        self.server.store.folder.open()
    }

    fn change(&self, change: impl FnOnce(&mut Rotation)) -> Result<()> {
        store::transact(&mut self.open()?, |db| rotations::change(db, change))
    }

    /// Notes what the rotation is doing. Only the operator takes it out of `Stopped`.
    fn report(&self, state: RotationState, detail: &str) -> Result<()> {
        self.change(|rotation| {
            if rotation.state != RotationState::Stopped {
                rotation.report(state, text::shorten(detail, 1000));
            }
        })
    }

    fn enter(&self, stage: Stage, detail: &str) -> Result<()> {
        self.change(|rotation| {
            rotation.stage = stage;
            rotation.report(RotationState::Running, detail);
        })
    }

    /// An error is something to wait for.
    fn step(&self) -> Result<()> {
        let (db, rotation) = (&self.open()?, &self.rotation);
        if rotation.stage == Stage::Loading {
            self.server.mark_stale();
            return match problems::get(db, ProblemKind::Cluster)? {
                Some(problem) => bail!("fix the cluster file first; {problem}"),
                None => Ok(()),
            };
        }
        if !self.server.is_current(&self.server.fleet()) {
            return Ok(());
        }
        if let Ok(approval) = self.plan_catch_up(db) {
            return store::transact(&mut self.open()?, |db| end_phase(db, &approval));
        }
        if rotation.state == RotationState::Stopped {
            return Ok(());
        }
        if rotation.stage == Stage::BackingUp {
            schedule::back_up_keys(&self.server.store.folder, rotation.phase)?;
            return self.enter(Stage::RollingOut, "the keys are backed up");
        }
        if !self.roll_out(db)? {
            return Ok(());
        }
        self.finish_stage(db)
    }

    fn plan_catch_up(&self, db: &Db) -> Result<Approved<PhaseEnd>> {
        let (fleet, phase) = (self.server.fleet(), self.rotation.phase);
        let mut sections = Vec::new();
        for phase in Phase::ALL.into_iter().filter(|other| *other >= phase) {
            let keys = keyring::trusted_keys(db, phase)?;
            let served = fleet.cluster.served.iter();
            sections
                .extend(served.map(|served| digest(&served.node_section(&keys, true).to_string())));
        }
        sections.dedup();
        let action = CatchUp {
            phase,
            later_settings: sections.get(1..).unwrap_or_default(),
        };
        guard::approve(
            &cluster_state::of_controllers(db, text::unix_now())?,
            action,
        )
    }

    /// Starts or follows a rollout. Returns true once every machine that can take a turn has the phase.
    /// This comes before every later stage too, because a machine may come back at any time.
    fn roll_out(&self, db: &Db) -> Result<bool> {
        let now = text::unix_now();
        if steps::last_due(db)? > 0 {
            if let Some(rollout) = RolloutStatus::read(db)? {
                self.report(RotationState::Running, &rollout.headline)?;
            }
            std::thread::sleep(INTERVAL);
            return Ok(false);
        }
        if let Some(rollout) = self.rotation.rollout {
            let failure = failure_of(db, rollout, now)?;
            return store::transact(&mut self.open()?, |db| {
                if failure.is_none() {
                    progress::dismiss_failure(db, now)?;
                }
                rotations::change(db, |rotation| {
                    rotation.rollout = None;
                    if let Some(cause) = failure {
                        rotation.report(RotationState::Stopped, cause);
                    }
                })?;
                Ok(false)
            });
        }
        let action = Continue {
            keys: &self.rotation.keys,
            attendance: &attendance(db, now)?,
        };
        let due = guard::approve(&cluster_state::whole(db, now)?, action)?;
        if due.is_empty() {
            return Ok(true);
        }
        if cluster_facts::get(db)?.endpoint != self.rotation.endpoint {
            let cause = "server_address has changed, and the next turns would deliver that too";
            return self.report(RotationState::Stopped, cause).map(|()| false);
        }
        let name = |id: &i64| Ok(machines::get(db, *id)?.listing.name);
        let request = Request {
            names: &due.iter().map(name).collect::<Result<Vec<_>>>()?,
            limits: LIMITS,
            ..Request::default()
        };
        let (_, rollout) =
            start::start(&mut self.open()?, &self.server.store.folder, &request, now)?;
        self.change(|rotation| {
            rotation.rollout = rollout;
            rotation.detail = "its rollout has started".to_owned();
            // A pod on a machine that comes back late may have started with the old keys.
            rotation.switched_at = None;
            rotation.stage = Stage::RollingOut;
        })?;
        Ok(false)
    }

    fn plan_end(&self, db: &Db) -> Result<Approved<PhaseEnd>> {
        let now = text::unix_now();
        let cluster: ClusterState = cluster_state::whole(db, now)?;
        let action = EndPhase {
            keys: &self.rotation.keys,
            phase: self.rotation.phase,
            attendance: &attendance(db, now)?,
        };
        guard::approve(&cluster, action)
    }

    /// Carries out the stored stage, now that the machines have the phase.
    fn finish_stage(&self, db: &Db) -> Result<()> {
        let Rotation {
            keys, phase, stage, ..
        } = &self.rotation;
        let api = || Api::find(db, &self.server.store.folder);
        let changes_cas = keys.contains(&KeyKind::Ca) || keys.contains(&KeyKind::FrontProxyCa);
        let changes_secrets =
            keys.contains(&KeyKind::EncryptionKey) || keys.contains(&KeyKind::ServiceAccountKey);
        let concerns_pods = keys.iter().any(|key| key.concerns_pods());
        match (stage, phase) {
            (Stage::RollingOut, Phase::Use) if changes_secrets || concerns_pods => {
                self.change(|rotation| rotation.switched_at = Some(text::unix_now()))?;
                match changes_secrets {
                    true => self.enter(Stage::RewritingSecrets, "updating Secrets"),
                    false => self.enter(Stage::RestartingPods, "looking for old pods"),
                }
            }
            (Stage::RollingOut, Phase::Drop) if changes_cas => {
                self.enter(Stage::ForgettingCas, "taking the old CAs out of the API")
            }
            (Stage::RewritingSecrets, _) => {
                let report = |detail: &str| drop(self.report(RotationState::Running, detail));
                api()?.map_or(Ok(()), |api| api.update_secrets(keys, &report))?;
                match concerns_pods {
                    true => self.enter(Stage::RestartingPods, "looking for old pods"),
                    false => self.enter(Stage::Ending, "ending the phase"),
                }
            }
            (Stage::RestartingPods, _) => {
                self.plan_end(db)?;
                match api()? {
                    Some(api) => self.handle_pods(&api),
                    None => self.enter(Stage::Ending, "ending the phase"),
                }
            }
            (Stage::ForgettingCas, _) => {
                api()?.map_or(Ok(()), |api| api.forget_former_cas())?;
                self.enter(Stage::Ending, "ending the phase")
            }
            _ => {
                let end = |db: &Db, approval| end_phase(db, &approval);
                store::plan_then_act(&mut self.open()?, |db| self.plan_end(db), end)?;
                self.server.mark_stale();
                Ok(())
            }
        }
    }

    fn handle_pods(&self, api: &Api<'_>) -> Result<()> {
        let pods = api.old_pods(&self.rotation, text::unix_now())?;
        let (count, cause) = (pods.count, pods.waiting_for.clone());
        self.change(|rotation| rotation.old_pods = pods)?;
        match (self.rotation.pods, cause) {
            _ if count == 0 => self.enter(Stage::Ending, "ending the phase"),
            (PodChoice::Undecided, _) => bail!(
                "{count} pod(s) may still hold the old CA or an old token; choose --restart-pods or --keep-pods"
            ),
            (_, Some(cause)) => bail!("{count} old pod(s) left; {cause}"),
            (_, None) => self.report(RotationState::Running, &format!("{count} old pod(s) left")),
        }
    }
}

/// Returns why a rollout did not finish, unless that is only because machines went away. The guard
/// decides what such machines hold back.
fn failure_of(db: &Db, rollout: i64, now: i64) -> Result<Option<String>> {
    let (steps, reachable) = (steps::of(db, rollout)?, health::reachable(db, now)?);
    let in_state = |state| steps.iter().filter(move |step| step.state == state);
    if let Some(step) = in_state(StepState::Failed).find(|step| reachable.contains(&step.machine)) {
        return Ok(Some(format!(
            "{} failed: {}",
            step.name,
            text::one_line(&step.detail)
        )));
    }
    let is_cancelled = in_state(StepState::Failed).next().is_none()
        && in_state(StepState::Dropped).next().is_some();
    Ok(is_cancelled.then(|| "its rollout was cancelled".to_owned()))
}

fn end_phase(db: &Db, approval: &Approved<PhaseEnd>) -> Result<()> {
    keyring::end_phase(db, approval)?;
    let mut event = String::new();
    rotations::change(db, |rotation| {
        event = format!("{} has finished {}", rotation.command(), approval.0);
        rotation.old_pods = Default::default();
        match approval.0.next() {
            Some(next) => {
                (rotation.phase, rotation.stage) = (next, Stage::Loading);
                rotation.detail = "starting".to_owned();
            }
            None => {
                rotation.last_finished_at = Some(text::unix_now());
                rotation.report(RotationState::Done, "");
            }
        }
    })?;
    if approval.0.next().is_none() {
        backup_schedule::change(db, |schedule| schedule.written_at = None)?;
    }
    events::record(db, NO_MACHINE, EventKind::Rollout, &event)
}
