//! Takes one job through its stages. Each stage is safe to repeat, because the server may have stopped
//! in the middle of it.

mod completion;
mod departure;
mod failure;

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use tracing::warn;

use glowplug_base::fetch::RetryError;
use glowplug_base::sys::wait::SystemClock;
use glowplug_base::text;
use glowplug_cluster::node_task::NodeTask;

use super::nodes;
use crate::bmc::access::{Access, Control};
use crate::diagnostics;
use crate::shared::Server;
use crate::store::events::{self, EventKind};
use crate::store::jobs::{self, Goal, Job, Stage};
use crate::store::machines::{self, Record};
use crate::store::{self, Db, Folder, bmcs, installs, node_status};

/// How long the cluster may take to get over an earlier job, or to do one thing for this job.
const SETTLING_TIMEOUT: Duration = Duration::from_secs(300);
const BMC_TIMEOUT: Duration = Duration::from_secs(300);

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

    fn had_node(&self) -> Result<bool> {
        let record = self.record()?;
        let has_had_key = store::keys::of(&self.db, record.id)?
            .iter()
            .any(|key| key.status != store::keys::Status::Pending);
        Ok(has_had_key || record.state(text::unix_now()).is_imported())
    }

    /// Returns `None` if the machine has no BMC.
    fn bmc(&self) -> Result<Option<Control<'_>>> {
        let open = |_| {
            Access::open(&self.db, self.folder, self.job.machine, BMC_TIMEOUT)?.control(&|_| false)
        };
        bmcs::get(&self.db, self.job.machine)?.map(open).transpose()
    }

    fn report(&self) -> Result<Option<installs::Install>> {
        installs::get(&self.db, &self.record()?.listing.mac)
    }

    fn timeout(&self) -> Duration {
        Duration::from_secs(self.job.order.timeout_seconds.into())
    }
}
