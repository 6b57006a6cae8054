//! The stages after a machine has left: it returns as a ready Node, or it is deleted and wiped.

use anyhow::{Context, Result, anyhow};

use glowplug_base::fetch::RetryError;
use glowplug_base::sys::secure_erase;
use glowplug_base::text;
use glowplug_cluster::lifecycle::State;
use glowplug_cluster::node_task::NodeTask;
use glowplug_installer::install::report::Phase;

use super::{Runner, SETTLING_TIMEOUT, waiting};
use crate::bmc::Power;
use crate::details;
use crate::health::Health;
use crate::overview::{self, Row};
use crate::store::machines::{self, Record};

/// An installer reports at least every 15 seconds.
const SILENCE_SECONDS: i64 = 300;

impl Runner<'_> {
    pub(super) fn await_ready(&self) -> Result<()> {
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

    pub(super) fn uncordon(&self) -> Result<()> {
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
    pub(super) fn delete(&self) -> Result<String> {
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
    pub(super) fn await_wipe(&self) -> Result<String> {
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
}
