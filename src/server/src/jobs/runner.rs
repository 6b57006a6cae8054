//! Takes one job through its stages. Each stage is safe to repeat, because the server may have stopped
//! in the middle of it.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use tracing::warn;

use glowplug_base::fetch::RetryError;
use glowplug_base::sys::secure_erase;
use glowplug_base::sys::wait::SystemClock;
use glowplug_base::text;
use glowplug_cluster::lifecycle::State;
use glowplug_cluster::node_task::{Departure, Installer, NodeTask};
use glowplug_cluster::protocol::Source;
use glowplug_installer::install::report::Phase;
use glowplug_installer::media::boot_folder::{INITRD, KERNEL, STORAGE_INITRD};
use glowplug_provision::machine::{self, glowplug_asset_path, running_system};

use super::nodes;
use super::start::{self, Approval};
use crate::bmc::Power;
use crate::bmc::access::{Access, Control};
use crate::health::Health;
use crate::overview::{self, Row};
use crate::shared::Server;
use crate::store::events::{self, EventKind};
use crate::store::jobs::{self, Goal, Job, Stage};
use crate::store::machines::{self, Record};
use crate::store::{self, Db, Folder, bmcs, installs, node_status};
use crate::{cluster_state, details, diagnostics, removal};

/// How long the cluster may take to get over an earlier job, or to do one thing for this job.
const SETTLING_TIMEOUT: Duration = Duration::from_secs(300);
const BMC_TIMEOUT: Duration = Duration::from_secs(300);
/// An installer reports at least every 15 seconds.
const SILENCE_SECONDS: i64 = 300;

struct Runner<'a> {
    server: &'a Server,
    folder: &'a Folder,
    db: Db,
    job: Job,
}

pub fn run(server: &Server, job: Job) {
    let folder = &server.store.folder;
    let ended = folder.open().and_then(|db| {
        let mut runner = Runner {
            server,
            folder,
            db,
            job,
        };
        runner.go_on().or_else(|error| runner.fail(&error))
    });
    if let Err(error) = ended {
        warn!("a job cannot be stored: {error:#}");
    }
}

fn waiting(cause: impl std::fmt::Display) -> RetryError {
    RetryError::transient(anyhow!("{cause}"))
}

impl Runner<'_> {
    fn go_on(&mut self) -> Result<()> {
        let mut has_resumed = true;
        while self.job.stage.is_open() {
            self.check_open()?;
            let is_reinstall = matches!(self.job.order.goal, Goal::Reinstall);
            let (next, detail) = match self.job.stage {
                Stage::Waiting | Stage::Draining => self
                    .drain()
                    .map(|()| (Stage::Leaving, "leaving the cluster".into())),
                Stage::Leaving => self
                    .leave()
                    .map(|()| (Stage::Restarting, "its key is forgotten".into())),
                Stage::Restarting if is_reinstall => (self.restart(has_resumed))
                    .map(|()| (Stage::Installing, "restarting into its installer".into())),
                Stage::Restarting => (self.restart(has_resumed))
                    .map(|()| (Stage::Deleting, "deleting its Node".into())),
                Stage::Installing => self
                    .await_ready()
                    .map(|()| (Stage::Uncordoning, "uncordoning".into())),
                Stage::Uncordoning => self
                    .uncordon()
                    .map(|()| (Stage::Done, "reinstalled, and ready".into())),
                Stage::Deleting if self.job.offered_wipe().is_some() => {
                    self.delete().map(|done| (Stage::Wiping, done))
                }
                Stage::Deleting => self.delete().map(|done| (Stage::Done, done)),
                Stage::Wiping => self.await_wipe().map(|erased| (Stage::Done, erased)),
                Stage::Done | Stage::Failed | Stage::Cancelled => break,
            }?;
            self.set(next, &detail)?;
            events::record(&self.db, self.job.machine, EventKind::Job, &detail)?;
            (self.job.stage, self.job.at, has_resumed) = (next, text::unix_now(), false);
        }
        Ok(())
    }

    fn set(&self, stage: Stage, detail: &str) -> Result<()> {
        ensure!(
            jobs::set(&self.db, self.job.id, stage, detail, text::unix_now())?,
            "it was cancelled"
        );
        Ok(())
    }

    fn check_open(&self) -> Result<()> {
        let stored = jobs::of(&self.db, self.job.machine)?;
        ensure!(
            stored.is_some_and(|job| job.id == self.job.id && job.stage.is_open()),
            "it was cancelled"
        );
        super::check_still_meant(&self.db, &self.job, text::unix_now())
    }

    fn record(&self) -> Result<Record> {
        machines::get(&self.db, self.job.machine)
    }

    /// Returns the name of the machine's Node, which may differ from the cluster file's.
    fn node_name(&self) -> Result<String> {
        let status = node_status::get(&self.db, self.job.machine)?;
        Ok(status
            .context("the state lacks its settings")?
            .identity()
            .domain
            .clone())
    }

    /// Polls until `check` succeeds, and shows the operator what it waits for.
    fn until<T>(
        &self,
        timeout: Duration,
        mut check: impl FnMut() -> Result<T, RetryError>,
    ) -> Result<T> {
        let mut shown = String::new();
        glowplug_base::fetch::poll_until_ready_with_clock(&SystemClock, timeout, || {
            self.check_open().map_err(RetryError::Final)?;
            let outcome = check();
            if let Err(RetryError::Transient(cause, _)) = &outcome
                && shown != format!("{cause:#}")
            {
                shown = format!("{cause:#}");
                self.set(self.job.stage, &shown)
                    .map_err(RetryError::Final)?;
            }
            outcome
        })
    }

    /// Returns one node's answer to a task. Each try goes to the next of the nodes that could do it.
    fn ask(
        &self,
        task: &NodeTask,
        try_count: &mut usize,
    ) -> Result<Result<(), RetryError>, RetryError> {
        let able = nodes::for_task(&self.db, task, self.job.machine).map_err(RetryError::Final)?;
        let node = (able.get(*try_count % able.len().max(1)))
            .ok_or_else(|| waiting("no node that could do this is reachable"))?;
        *try_count += 1;
        let answer = diagnostics::run_task(&self.db, self.folder, node, task)
            .map_err(RetryError::transient)?;
        Ok(match (answer.error, answer.output.trim()) {
            (Some(error), _) => Err(RetryError::Final(anyhow!(
                "on {}: {error}",
                node.listing.name
            ))),
            (None, "") => Ok(()),
            (None, cause) => Err(waiting(cause)),
        })
    }

    fn try_task(&self, task: &NodeTask, try_count: &mut usize) -> Result<(), RetryError> {
        self.ask(task, try_count)?
    }

    fn task(&self, task: &NodeTask, timeout: Duration) -> Result<()> {
        let mut try_count = 0;
        self.until(timeout, || self.try_task(task, &mut try_count))
    }

    fn approval(&self, db: &Db) -> Result<Approval> {
        start::approve(
            &cluster_state::whole(db, text::unix_now())?,
            self.job.machine,
            &self.job.order,
        )
    }

    /// A controller that an earlier job has reinstalled may still be joining etcd.
    fn await_approval(&self) -> Result<()> {
        self.until(SETTLING_TIMEOUT, || {
            self.approval(&self.db)
                .map(drop)
                .map_err(RetryError::transient)
        })
    }

    fn had_node(&self) -> Result<bool> {
        let record = self.record()?;
        let has_had_key = store::keys::of(&self.db, record.id)?
            .iter()
            .any(|key| key.status != store::keys::Status::Pending);
        Ok(has_had_key || record.state(text::unix_now()).is_imported())
    }

    fn drain(&self) -> Result<()> {
        self.await_approval()?;
        let Some(seconds) = self
            .job
            .order
            .drain_seconds
            .filter(|_| self.had_node().unwrap_or(true))
        else {
            return Ok(());
        };
        self.set(Stage::Draining, "draining")?;
        let (node, mut try_count) = (self.node_name()?, 0);
        let mut first_answer: Option<Instant> = None;
        let drain_once = || {
            let task = NodeTask::Drain {
                node: node.clone(),
                age_seconds: first_answer.map(|at| at.elapsed().as_secs() as u32),
            };
            let answer = self.ask(&task, &mut try_count)?;
            first_answer.get_or_insert_with(Instant::now);
            answer
        };
        self.until(Duration::from_secs(seconds.into()), drain_once)
            .context("draining it (--no-drain skips this)")
    }

    /// Returns `None` if the machine has no BMC.
    fn bmc(&self) -> Result<Option<Control<'_>>> {
        let open = |_| {
            Access::open(&self.db, self.folder, self.job.machine, BMC_TIMEOUT)?.control(&|_| false)
        };
        bmcs::get(&self.db, self.job.machine)?.map(open).transpose()
    }

    fn boots_installer(&self) -> bool {
        !matches!(self.job.order.goal, Goal::Remove(None))
    }

    /// Returns how a machine with no BMC restarts into the installer.
    fn restarting(&self) -> Result<Departure> {
        let fleet = self.server.fleet();
        let (machine, _) = fleet
            .with_id(self.job.machine)
            .context("the cluster file no longer has it")?;
        let source = |name: &str| {
            let path = glowplug_asset_path(machine.provisioning.os.architecture, name);
            Some(Source {
                hash: self.server.assets.digest_of(&path).ok()?,
                url: format!("{}/assets/{path}", fleet.cluster.endpoint),
            })
        };
        let files = source(KERNEL).zip(source(STORAGE_INITRD).or_else(|| source(INITRD)));
        let installer =
            files
                .filter(|_| machine.provisioning.boots_glowplug())
                .map(|(kernel, initrd)| Installer {
                    kernel,
                    initrd,
                    arguments: machine::asking_arguments(&fleet.cluster, machine),
                });
        // A network that the file describes may have no DHCP for the firmware.
        let has_dhcp = installer.is_none()
            || running_system::network(machine).is_none_or(|network| network.arguments.is_empty());
        Ok(Departure::Restarting {
            boot_mac: has_dhcp.then(|| machine.mac.to_string()),
            installer,
        })
    }

    /// Forgets the machine's key, once it is sure that the machine can be restarted.
    fn leave(&mut self) -> Result<()> {
        self.await_approval()?;
        let departure = match self.boots_installer() {
            true if self.bmc()?.is_some() => None,
            true => Some(self.restarting()?),
            false => Some(Departure::Stopping),
        };
        let is_needed = matches!(self.job.order.goal, Goal::Reinstall);
        if let Some(departure) = departure
            && (is_needed || nodes::can_act(&self.db, &self.record()?)?)
        {
            let told = self.try_task(&NodeTask::Leave { departure }, &mut 0);
            // A machine that has just died can still be removed.
            if let (Err(error), true) = (told, is_needed) {
                return Err(anyhow::Error::from(error).context("telling it to restart"));
            }
        }
        let (job, now, mut db) = (&self.job, text::unix_now(), self.folder.open()?);
        store::plan_then_act(
            &mut db,
            |db| self.approval(db),
            |db, approval| {
                super::check_still_meant(db, job, now)?;
                ensure!(
                    jobs::set(db, job.id, Stage::Restarting, "its key is forgotten", now)?,
                    "it was cancelled"
                );
                match approval {
                    Approval::Erasures(plan) => plan
                        .parts()
                        .try_for_each(|erasure| removal::order_reinstall(db, erasure, now)),
                    Approval::Retirements(plan) => {
                        installs::forget_run(db, &machines::get(db, job.machine)?.listing.mac)?;
                        plan.parts().try_for_each(|retirement| {
                            removal::retire(db, job.machine, retirement, now)
                        })
                    }
                }
            },
        )
    }

    /// After a restart of the server, an installer that is already at work is left alone.
    fn restart(&self, has_resumed: bool) -> Result<()> {
        if !self.boots_installer() || (has_resumed && self.report()?.is_some()) {
            return Ok(());
        }
        let Some(bmc) = self.bmc()? else {
            return Ok(());
        };
        self.set(Stage::Restarting, "switching it off")?;
        // Kept partitions are unmounted cleanly, and etcd hands its leadership over.
        bmc.switch_off(self.had_node()?)?;
        let name = &self.job.order.name;
        (bmc.choose_installer(matches!(self.job.order.goal, Goal::Reinstall)))
            .and_then(|_| bmc.switch_on())
            .with_context(|| format!("it is switched off, and power {name} on starts it again"))
    }

    fn report(&self) -> Result<Option<installs::Install>> {
        installs::get(&self.db, &self.record()?.listing.mac)
    }

    fn timeout(&self) -> Duration {
        Duration::from_secs(self.job.order.timeout_seconds.into())
    }

    fn await_ready(&self) -> Result<()> {
        self.until(self.timeout(), || {
            let record = self.record().map_err(RetryError::Final)?;
            let row: Row =
                details::row_of(&self.db, self.folder, &record).map_err(RetryError::Final)?;
            let command = row
                .command
                .as_ref()
                .map(|command| format!("; run: {command}"));
            match (row.state, record.state(text::unix_now())) {
                (overview::State::Enrolled, _) if row.health.health == Some(Health::Ready) => {
                    Ok(())
                }
                (overview::State::Failed, _) => Err(RetryError::Final(anyhow!(
                    "its install failed: {}",
                    row.detail
                ))),
                (_, State::Retired { .. } | State::Lapsed { .. }) => Err(RetryError::Final(
                    anyhow!("its reinstall is no longer ordered"),
                )),
                (overview::State::Enrolled, _) => Err(waiting(format_args!(
                    "waiting for its Node: {}",
                    row.health
                        .health_reason
                        .as_deref()
                        .unwrap_or("it is not ready yet")
                ))),
                (_, State::Reinstalling(order))
                    if order.booted_at.is_none() && command.is_none() =>
                {
                    Err(waiting("waiting for its installer to start"))
                }
                (overview::State::Installing, _) => Err(waiting("installing")),
                _ => Err(waiting(row.detail + &command.unwrap_or_default())),
            }
        })
    }

    fn uncordon(&self) -> Result<()> {
        let node = self.node_name()?;
        let advice = format!("uncordoning it (run kubectl uncordon {node} to do it by hand)");
        match self.job.order.drain_seconds {
            Some(_) => self
                .task(&NodeTask::Uncordon { node }, SETTLING_TIMEOUT)
                .context(advice),
            None => Ok(()),
        }
    }

    /// Returns what was done. With no controller of its own, the cluster's operator does it.
    fn delete(&self) -> Result<String> {
        let (node, name) = (self.node_name()?, self.job.order.name.clone());
        let is_other = |record: &Record| record.id != self.job.machine && record.is_enrolled();
        if !self.had_node()? {
            return Ok("removed".to_owned());
        } else if !machines::controllers(&self.db)?.iter().any(is_other) {
            return Ok(format!(
                "its key is forgotten; no controller of the cluster file can delete its Node, so run kubectl delete node {node}"
            ));
        }
        if self.job.order.is_controller {
            (self.task(&NodeTask::RemoveMember { name }, SETTLING_TIMEOUT))
                .context("removing its etcd member")?;
        }
        (self.task(&NodeTask::DeleteNode { node }, SETTLING_TIMEOUT))
            .context("deleting its Node")?;
        Ok("removed".to_owned())
    }

    /// Returns the installer's lines about what it has erased.
    fn await_wipe(&self) -> Result<String> {
        let report = || self.report().map_err(RetryError::Final);
        self.until(self.timeout(), || {
            report()?.ok_or_else(|| waiting("waiting for it to boot from the network, to be wiped"))
        })?;
        let resumed_at = text::unix_now();
        let erased = self.until(secure_erase::TIMEOUT * 2, || match report()? {
            Some(report) if report.phase == Phase::Wiped => Ok(report.detail),
            Some(report) if report.phase != Phase::Installing => Err(RetryError::Final(anyhow!(
                "its wipe failed: {}",
                report.detail
            ))),
            Some(report) if text::unix_now() - report.at.max(resumed_at) < SILENCE_SECONDS => {
                Err(waiting(report.detail))
            }
            _ => Err(RetryError::Final(anyhow!(
                "its wipe has stopped reporting, so its disks may still hold data"
            ))),
        })?;
        // The installer powers the machine off too, but a BMC can tell whether that worked.
        if let Some(bmc) = self.bmc().context("its disks are erased")?
            && bmc.power()? == Power::On
        {
            bmc.switch_off(false).context("its disks are erased")?;
        }
        Ok(format!("removed, wiped and switched off\n{erased}"))
    }

    /// Ends the job and the waiting ones of its command. A machine that no installer has touched gets
    /// its key back, and is uncordoned.
    fn fail(&mut self, cause: &anyhow::Error) -> Result<()> {
        let (job, now) = (self.job.clone(), text::unix_now());
        let (mut message, mut is_cancelled) = (format!("{cause:#}"), false);
        let was_open = store::transact(&mut self.db, |db| {
            let stored = jobs::of(db, job.machine)?.filter(|stored| stored.id == job.id);
            if !stored.is_some_and(|stored| stored.stage.is_open()) {
                return Ok(false);
            }
            let others = jobs::open(db)?.into_iter();
            for other in others.filter(|other| {
                other.order.batch == job.order.batch && other.stage == Stage::Waiting
            }) {
                jobs::set(
                    db,
                    other.id,
                    Stage::Cancelled,
                    &format!("it was not started, because {} failed", job.order.name),
                    now,
                )?;
            }
            let state = machines::get(db, job.machine)?.state(now);
            if job.stage != Stage::Draining
                && job.stage != Stage::Leaving
                && matches!(state, State::Reinstalling(order) if order.booted_at.is_none())
            {
                removal::cancel_reinstall(db, job.machine, now)?;
                message += "; its installer never started, so the reinstall is cancelled";
                is_cancelled = true;
            }
            Ok(true)
        })?;
        if job.order.drain_seconds.is_some()
            && self.record()?.is_enrolled()
            && job.stage != Stage::Uncordoning
        {
            let node = self.node_name()?;
            let task = NodeTask::Uncordon { node: node.clone() };
            if !(0..3).any(|mut try_count| self.try_task(&task, &mut try_count).is_ok()) {
                message += &format!("; if it is cordoned, run kubectl uncordon {node}");
            }
        } else if job.stage == Stage::Installing
            && job.order.drain_seconds.is_some()
            && !is_cancelled
        {
            message += &format!(
                "; once it is ready, run kubectl uncordon {}",
                self.node_name()?
            );
        }
        if was_open {
            jobs::set(&self.db, job.id, Stage::Failed, &message, now)?;
            events::record(
                &self.db,
                job.machine,
                EventKind::Job,
                &format!("{} failed: {message}", job.command()),
            )?;
        }
        Ok(())
    }
}
