//! Ends a job that has failed, and undoes what can be undone.

use anyhow::Result;

use glowplug_base::text;
use glowplug_cluster::lifecycle::State;
use glowplug_cluster::node_task::NodeTask;

use super::Runner;
use crate::removal;
use crate::store::events::{self, EventKind};
use crate::store::jobs::{self, Stage};
use crate::store::{self, machines};

impl Runner<'_> {
    /// Ends the job and the waiting ones of its command. A machine that no installer has touched gets
    /// its key back, and is uncordoned.
    pub(super) fn fail(&mut self, cause: &anyhow::Error) -> Result<()> {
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
