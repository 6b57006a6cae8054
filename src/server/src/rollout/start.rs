//! Has the guard plan a rollout, and stores its steps.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result, bail};

use glowplug_agent::settings::controller::Controller;
use glowplug_agent::settings::{NodeSettings, with_overrides};
use glowplug_base::text;
use glowplug_cluster::guard;
use glowplug_cluster::guard::approval::Approved;
use glowplug_cluster::guard::rollout::order::{Pass, RolloutStep, StagedChange};
use glowplug_cluster::guard::rollout::pace::{Pace, Parallel, Wave};
use glowplug_cluster::guard::rollout::{RollOut, RolloutPlan};
use glowplug_cluster::kube::images;
use glowplug_cluster::lifecycle::State;
use glowplug_cluster::protocol::Limits;
use glowplug_cluster::running::ClusterState;
use glowplug_cluster::settings::{self, ChangeRequires, LASTING_KERNEL_ARGUMENTS};
use glowplug_provision::machine::SNIPPETS_AT_INSTALL;

use super::system::{SystemChange, SystemPlanner};
use super::{groups, obstacles};
use crate::cluster_state;
use crate::store::directory::Directory;
use crate::store::node_status::{self, StatusRecord};
use crate::store::steps::{self, StepState, Task, WaveOfTasks};
use crate::store::{self, Db, Folder, events, machines, stored_secrets};

#[derive(Default)]
pub struct Request<'a> {
    /// The machines to include. If it is empty, every machine is included.
    pub names: &'a [String],
    pub skipped: &'a [String],
    pub reboots: bool,
    pub limits: Limits,
    pub parallel: Option<Parallel>,
    /// The label whose values the workers are taken by.
    pub by: Option<&'a str>,
    /// The time after which no step starts.
    pub until: Option<i64>,
}

/// The description of a plan that the operator sees.
#[derive(Default)]
pub struct Summary {
    /// A line for each step, then a line for each machine that needs a reinstall.
    pub lines: Vec<String>,
    pub notes: Vec<String>,
    pub warnings: Vec<String>,
    pub step_count: usize,
}

/// Plans a rollout, but changes nothing and takes no lock.
pub fn dry_run(db: &mut Db, request: &Request<'_>, now: i64) -> Result<Summary> {
    plan(&*db.transaction()?, request, now).map(|(.., summary)| summary)
}

/// Starts a rollout. Returns its summary, and its number unless there is nothing to roll out.
pub fn start(
    db: &mut Db,
    folder: &Folder,
    request: &Request<'_>,
    now: i64,
) -> Result<(Summary, Option<i64>)> {
    let prepare = |db: &Db| {
        if let Some(step) = steps::due(db)?.first() {
            bail!(
                "a rollout is running, and has reached {}; follow it with `{}`, or stop it with --cancel",
                step.name,
                folder.command("rollout --watch")
            );
        }
        let (plan, systems, summary) = plan(db, request, now)?;
        Ok((tasks(db, &plan, &systems, request.limits)?, summary))
    };
    store::plan_then_act(db, prepare, |db, (waves, summary)| {
        if waves.is_empty() {
            // No machine is behind any more, so nothing is left of a rollout that failed.
            if request.names.is_empty() {
                super::progress::dismiss_failure(db, now)?;
            }
            return Ok((summary, None));
        }
        let command = format!("rollout, of {} step(s)", summary.step_count);
        events::command(db, events::NO_MACHINE, &command)?;
        Ok((summary, Some(steps::start(db, &waves, request.until, now)?)))
    })
}

/// The change to each machine's operating system, for those that have one.
type SystemChanges = HashMap<i64, SystemChange>;

fn plan(
    db: &Db,
    request: &Request<'_>,
    now: i64,
) -> Result<(Approved<RolloutPlan>, SystemChanges, Summary)> {
    let directory = Directory::load(db)?;
    let ids_of = |names| {
        let records = directory.each(names, Directory::listed)?;
        anyhow::Ok(Vec::from_iter(records.iter().map(|record| record.id)))
    };
    let (named, skipped) = (ids_of(request.names)?, ids_of(request.skipped)?);
    let cluster = cluster_state::whole(db, now)?;
    let (mut draining, mut systems) = (HashSet::new(), SystemChanges::new());
    let mut planner = SystemPlanner::default();
    for machine in cluster.machines.iter().filter(|machine| machine.is_behind) {
        let status = status_of(db, machine.id)?;
        let system = planner.change(db, &status).context(machine.name.clone())?;
        let drains = status.drift().behind.iter().any(|key| may_drain(key))
            || system.as_ref().is_some_and(|system| system.task.reboots);
        draining.extend(drains.then_some(machine.id));
        systems.extend(system.map(|system| (machine.id, system)));
    }
    let pace = Pace {
        parallel: request.parallel,
        draining,
        groups: match request.by {
            Some(label) => groups::by_label(db, &cluster, label)?,
            None => HashMap::new(),
        },
    };
    let postponed_reboots = postponed_reboots(db)?;
    let goes_on = request.reboots && !postponed_reboots.is_empty() && named.is_empty();
    let everyone = cluster.machines.iter().map(|machine| machine.id);
    let action = RollOut {
        machines: &named,
        skipped: &skipped,
        reboots: &match goes_on {
            true => postponed_reboots,
            false => everyone.filter(|_| request.reboots).collect(),
        },
        pace: &pace,
    };
    let plan = guard::approve(&cluster, action)?;
    stored_secrets::check_logins(db, None)?;
    let mut summary = summarise(db, &cluster, &plan, &systems, &named.into_iter().collect())?;
    let until = request.until.map(text::date);
    (summary.notes).extend(until.map(|time| format!("no turn starts after {time}")));
    summary.notes.extend(goes_on.then(|| {
        "only the machines that the last rollout had no time for are rebooted; to reboot all, run rollout --cancel first".to_owned()
    }));
    Ok((plan, systems, summary))
}

/// Whether a worker may be drained for being behind in this. The node decides, by whether the
/// kubelet changes, and a new glowplug may give the kubelet another config.
fn may_drain(key: &str) -> bool {
    settings::change_requires(key) == ChangeRequires::Drain
        || ["extra_args", "downloads", "kubelet", "glowplug"].contains(&key)
}

/// Returns the machines that the last rollout would have rebooted, had its time not run out.
fn postponed_reboots(db: &Db) -> Result<HashSet<i64>> {
    let mut machines = HashSet::new();
    for step in steps::of(db, steps::last_rollout(db)?.unwrap_or_default())? {
        if step.state == StepState::Postponed && steps::task(db, step.id)?.reboots {
            machines.insert(step.machine);
        }
    }
    Ok(machines)
}

fn status_of(db: &Db, machine: i64) -> Result<StatusRecord> {
    node_status::get(db, machine)?.context("the state lacks a machine's settings")
}

/// Returns the images of the pods that a controller with these settings runs, and those of the pods
/// that it puts on every node.
fn images_in(settings: &str) -> Result<[Vec<String>; 2]> {
    let controller = NodeSettings::parse(settings.as_bytes(), None)?.controller;
    let Some(Controller { plane, .. }) = &controller else {
        return Ok(Default::default());
    };
    let on_every_node = images::on_every_node(plane);
    Ok([
        [images::of_control_plane(plane), on_every_node.clone()].concat(),
        on_every_node,
    ])
}

fn tasks(
    db: &Db,
    plan: &Approved<RolloutPlan>,
    systems: &SystemChanges,
    limits: Limits,
) -> Result<Vec<WaveOfTasks>> {
    // The workers' pods change only if a controller has a step.
    let mut images_of_workers = Vec::new();
    let mut task = |step: &RolloutStep| {
        let mut settings = machines::settings(db, step.machine)?;
        if !step.overrides.is_empty() {
            settings = with_overrides(settings.as_bytes(), &step.overrides)?;
        }
        let wanted = status_of(db, step.machine)?.wanted;
        let mut images = images_of_workers.clone();
        if wanted.identity.is_controller {
            [images, images_of_workers] = images_in(&settings)?;
        }
        let system = systems
            .get(&step.machine)
            .filter(|_| step.pass == Pass::First);
        let system = system.map(|system| system.task.clone()).unwrap_or_default();
        let payloads = system
            .release
            .iter()
            .flat_map(|release| release.cached.clone());
        let task = Task {
            id: uuid::Uuid::new_v4().to_string(),
            settings,
            cached: wanted.cached.into_iter().chain(payloads).collect(),
            system,
            images,
            limits,
            reboots: step.reboots,
            boot_id: None,
            starts: 0,
            names: step.names.clone(),
        };
        Ok((step.machine, task))
    };
    let wave = |wave: &Wave| {
        Ok(WaveOfTasks {
            tasks: wave.steps.iter().map(&mut task).collect::<Result<_>>()?,
            parallel: wave.parallel,
        })
    };
    plan.waves.iter().map(wave).collect()
}

fn summarise(
    db: &Db,
    cluster: &ClusterState,
    plan: &RolloutPlan,
    systems: &SystemChanges,
    named: &HashSet<i64>,
) -> Result<Summary> {
    let mut summary = Summary {
        step_count: plan.steps().count(),
        warnings: cluster.departed_api_hosts(),
        ..Summary::default()
    };
    if !plan.not_enrolled.is_empty() {
        let names = text::shorten(&plan.not_enrolled.join(", "), 1000);
        (summary.warnings).push(format!("skipping machines that are not enrolled: {names}"));
    }
    (summary.warnings).extend(
        plan.blocked
            .iter()
            .map(|reason| format!("left out: {reason}")),
    );
    (summary.warnings).extend(obstacles::describe(db, cluster, plan)?);
    let mut note = |text: &str| {
        if !summary.notes.iter().any(|earlier| earlier == text) {
            summary.notes.push(text.to_owned());
        }
    };
    let at_once = |wave: &Wave| wave.parallel.min(wave.steps.len());
    if let Some(most @ 2..) = plan.waves.iter().map(at_once).max() {
        note(&format!(
            "one worker goes first, and then up to {most} go at once"
        ));
    }
    for step in plan.steps() {
        let (name, status) = (
            machines::get(db, step.machine)?.listing.name,
            status_of(db, step.machine)?,
        );
        let (runs, wanted) = (status.running(), status.wanted.configuration());
        if StagedChange::TokenIssuer.is_made_between(&runs, &wanted) {
            note(
                "the tokens of the old issuer stay valid; a rollout that changes the controllers two days or more later drops that issuer",
            );
        }
        if StagedChange::ApiName.is_made_between(&runs, &wanted) {
            note(
                "the API keeps its old name in its certificate until no node uses it; a later rollout that changes the controllers drops it",
            );
        }
        if (step.held_back.iter()).any(|change| change.waits_for_workers()) {
            note("the controllers finish the move to the balancers only once every worker has one");
        }
        if (step.held_back.iter()).any(|change| !change.waits_for_workers()) {
            note(
                "the change takes effect only once every controller is prepared for it, so include them all; retire one that is down",
            );
        }
        let mut parts = match step.pass {
            Pass::First => changes(&status, systems.get(&step.machine)),
            Pass::AfterControllers => {
                vec!["second pass, after all controllers are updated".to_owned()]
            }
            Pass::AfterWorkers => {
                vec!["last pass, after all workers have a balancer".to_owned()]
            }
        };
        let drains = |key: &String| settings::change_requires(key) == ChangeRequires::Drain;
        if status.drift().behind.iter().any(drains) {
            note("each node whose kubelet changes is drained first");
        }
        if !status.wanted.logins.is_empty()
            && parts.iter().any(|part| part.starts_with("the secret"))
        {
            note("a changed login restarts containerd, which leaves pods running");
        }
        parts.extend(step.reboots.then(|| "reboot".to_owned()));
        (summary.lines).push(format!(
            "{name}: {}",
            text::shorten(&parts.join(", "), 1000)
        ));
    }
    for machine in &cluster.machines {
        let is_chosen = named.is_empty() || named.contains(&machine.id);
        if !is_chosen || machine.state != State::Enrolled || machine.wanted.is_none() {
            continue;
        }
        let status = status_of(db, machine.id)?;
        let keys = status.drift().needs_reinstall.join(", ");
        if !keys.is_empty() {
            let name = &machine.name;
            (summary.lines).push(format!(
                "{name}: needs reinstall for {keys}, which a rollout cannot change"
            ));
        }
        if status
            .changed_setup()
            .1
            .iter()
            .any(|key| key == SNIPPETS_AT_INSTALL)
        {
            note(
                "a rollout applies all of a snippet except its disks, arrays, LUKS volumes, filesystems and accounts",
            );
        }
        if status.has_other_kernel_args() {
            note(LASTING_KERNEL_ARGUMENTS);
        }
    }
    Ok(summary)
}

/// Lists the settings in which a machine has drifted. Versions are shown with their old and new
/// values, and the changes to the system with what they take.
fn changes(status: &StatusRecord, system: Option<&SystemChange>) -> Vec<String> {
    let (from, to) = (&status.facts().baseline, &status.wanted.facts.baseline);
    let shown = |key: String| match key.as_str() {
        "kubernetes_version" => format!(
            "{key} {} to {}",
            from.kubernetes_version, to.kubernetes_version
        ),
        "defaults" => format!("{key} {} to {}", from.defaults.name(), to.defaults.name()),
        _ => key,
    };
    let mut keys = status.drift().behind;
    keys.retain(|key| system.is_none_or(|system| !system.keys.contains(key)));
    let system = system.map(|system| format!("{} ({})", system.keys.join(" + "), system.effects));
    keys.into_iter().map(shown).chain(system).collect()
}
