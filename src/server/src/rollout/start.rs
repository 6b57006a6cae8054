//! Has the guard plan a rollout, and stores its steps.

use std::collections::HashSet;

use anyhow::{Context, Result, bail};

use glowplug_agent::settings::with_overrides;
use glowplug_base::text;
use glowplug_cluster::guard;
use glowplug_cluster::guard::approval::Approved;
use glowplug_cluster::guard::rollout::order::{Pass, RolloutStep, StagedChange};
use glowplug_cluster::guard::rollout::{RollOut, RolloutPlan};
use glowplug_cluster::lifecycle::State;
use glowplug_cluster::protocol::Limits;
use glowplug_cluster::running::ClusterState;
use glowplug_cluster::settings::{self, ChangeRequires, LASTING_KERNEL_ARGUMENTS};

use super::obstacles;
use crate::cluster_state;
use crate::store::directory::Directory;
use crate::store::node_status::{self, StatusRecord};
use crate::store::steps::{self, Task};
use crate::store::{self, Db, Folder, events, machines};

pub struct Request<'a> {
    /// The machines to include. If it is empty, every machine is included.
    pub names: &'a [String],
    pub reboots: bool,
    pub limits: Limits,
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
    plan(&*db.transaction()?, request, now).map(|(_, summary)| summary)
}

/// Starts a rollout. Returns its summary, and its number unless there is nothing to roll out.
pub fn start(
    db: &mut Db,
    folder: &Folder,
    request: &Request<'_>,
    now: i64,
) -> Result<(Summary, Option<i64>)> {
    let prepare = |db: &Db| {
        if let Some(step) = steps::open(db, 1)?.pop() {
            bail!(
                "a rollout is running, and has reached {}; follow it with `{}`, or stop it with --cancel",
                step.name,
                folder.command("rollout --watch")
            );
        }
        let (plan, summary) = plan(db, request, now)?;
        Ok((tasks(db, &plan, request.limits)?, summary))
    };
    store::plan_then_act(db, prepare, |db, (tasks, summary)| {
        if tasks.is_empty() {
            // No machine is behind any more, so nothing is left of a rollout that failed.
            if request.names.is_empty() {
                super::progress::dismiss_failure(db, now)?;
            }
            return Ok((summary, None));
        }
        let command = format!("rollout, of {} step(s)", tasks.len());
        events::command(db, events::NO_MACHINE, &command)?;
        Ok((summary, Some(steps::start(db, &tasks, now)?)))
    })
}

fn plan(db: &Db, request: &Request<'_>, now: i64) -> Result<(Approved<RolloutPlan>, Summary)> {
    let directory = Directory::load(db)?;
    let named = directory.each(request.names, Directory::listed)?;
    let ids: Vec<_> = named.iter().map(|record| record.id).collect();
    let cluster = cluster_state::whole(db, now)?;
    let action = RollOut {
        machines: &ids,
        reboots: request.reboots,
    };
    let plan = guard::approve(&cluster, action)?;
    let summary = summarise(db, &cluster, &plan, &ids.into_iter().collect())?;
    Ok((plan, summary))
}

fn status_of(db: &Db, machine: i64) -> Result<StatusRecord> {
    node_status::get(db, machine)?.context("the state lacks a machine's settings")
}

fn tasks(db: &Db, plan: &Approved<RolloutPlan>, limits: Limits) -> Result<Vec<(i64, Task)>> {
    let task = |step: &RolloutStep| {
        let mut settings = machines::settings(db, step.machine)?;
        if !step.overrides.is_empty() {
            settings = with_overrides(settings.as_bytes(), &step.overrides)?;
        }
        let task = Task {
            id: uuid::Uuid::new_v4().to_string(),
            settings,
            cached: status_of(db, step.machine)?.wanted.cached,
            limits,
            reboots: step.reboots,
            boot_id: None,
            starts: 0,
            names: step.names.clone(),
        };
        Ok((step.machine, task))
    };
    plan.steps.iter().map(task).collect()
}

fn summarise(
    db: &Db,
    cluster: &ClusterState,
    plan: &RolloutPlan,
    named: &HashSet<i64>,
) -> Result<Summary> {
    let mut summary = Summary {
        step_count: plan.steps.len(),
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
    for step in &plan.steps {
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
            Pass::First => changes(&status),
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
        if status.has_other_kernel_args() {
            note(LASTING_KERNEL_ARGUMENTS);
        }
    }
    Ok(summary)
}

/// Lists the settings in which a machine has drifted. Versions are shown with their old and new
/// values.
fn changes(status: &StatusRecord) -> Vec<String> {
    let (from, to) = (&status.facts().baseline, &status.wanted.facts.baseline);
    let shown = |key: String| match key.as_str() {
        "kubernetes_version" => format!(
            "{key} {} to {}",
            from.kubernetes_version, to.kubernetes_version
        ),
        "defaults" => format!("{key} {} to {}", from.defaults.name(), to.defaults.name()),
        _ => key,
    };
    status.drift().behind.into_iter().map(shown).collect()
}
