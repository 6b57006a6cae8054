//! The stages that take a machine out of the cluster, and restart it into the installer.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use glowplug_base::fetch::RetryError;
use glowplug_base::text;
use glowplug_cluster::node_task::{Departure, Installer, NodeTask};
use glowplug_cluster::protocol::Source;
use glowplug_installer::media::boot_folder::{INITRD, KERNEL, STORAGE_INITRD};
use glowplug_provision::machine::{self, glowplug_asset_path, running_system};

use super::{Runner, SETTLING_TIMEOUT};
use crate::jobs::check_still_meant;
use crate::jobs::nodes;
use crate::jobs::start::{self, Approval};
use crate::store::jobs::{self, Goal, Stage};
use crate::store::{self, Db, installs, machines};
use crate::{cluster_state, removal};

impl Runner<'_> {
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

    pub(super) fn drain(&self) -> Result<()> {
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
    pub(super) fn leave(&mut self) -> Result<()> {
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
                check_still_meant(db, job, now)?;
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
    pub(super) fn restart(&self, has_resumed: bool) -> Result<()> {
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
}
