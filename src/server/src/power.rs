//! `glowplug-server power`: switches machines through their BMCs.

use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use tracing::{info, warn};

use glowplug_base::sys::threads;
use glowplug_base::text;
use glowplug_cluster::guard::{self, removal::PowerOff};

use super::bmc::Power;
use super::bmc::access::{Access, Refused, refused};
pub use super::bmc::upkeep::refresh;
use super::cluster_state;
use super::store::machines::{self, Record};
use super::store::{self, Db, Folder, bmcs, events, installs};

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Action {
    On,
    Off,
    Cycle,
    Status,
}

pub struct Request<'a> {
    pub action: Action,
    pub parallel: usize,
    /// The time that each machine's BMC may take.
    pub timeout: Duration,
    /// Whether to cut the power without asking the operating system to shut down.
    pub is_forced: bool,
    pub allows_quorum_loss: bool,
    /// Asks whether the named machine is the described system.
    pub ask: &'a (dyn Fn(&str, &str) -> bool + Sync),
}

impl Request<'_> {
    fn switches_off(&self) -> bool {
        matches!(self.action, Action::Off | Action::Cycle)
    }

    /// Returns how each machine ended. The outer error means that no BMC was contacted.
    pub fn run(
        &self,
        db: &mut Db,
        folder: &Folder,
        records: &[Record],
    ) -> Result<Vec<Result<Power>>> {
        for record in records {
            ensure!(
                bmcs::get(db, record.id)?.is_some(),
                "{} has no bmc with an address in the cluster file",
                record.listing.name
            );
        }
        if self.switches_off() {
            self.order_shutdowns(db, records)?;
        }
        threads::limited(records, self.parallel, |record| {
            let db = folder.open()?;
            let outcome = self.carry_out(&db, folder, record);
            // After any other failure, the machine may yet go off.
            if self.switches_off() && outcome.as_ref().is_err_and(|error| error.is::<Refused>()) {
                bmcs::end_shutdown(&db, record.id, text::unix_now())?;
            }
            outcome
        })
    }

    /// The shutdowns are stored first, so that a second command counts these machines as off.
    fn order_shutdowns(&self, db: &mut Db, records: &[Record]) -> Result<()> {
        let (ids, now) = (
            Vec::from_iter(records.iter().map(|record| record.id)),
            text::unix_now(),
        );
        let plan = |db: &Db| {
            let action = PowerOff {
                machines: &ids,
                allows_quorum_loss: self.allows_quorum_loss,
            };
            guard::approve(&cluster_state::whole(db, now)?, action)
        };
        let deadline =
            now + self.timeout.as_secs() as i64 * records.len().div_ceil(self.parallel) as i64;
        store::plan_then_act(db, plan, |db, plan| {
            plan.parts()
                .try_for_each(|shutdown| bmcs::order_shutdown(db, &shutdown, deadline))
        })
    }

    fn carry_out(&self, db: &Db, folder: &Folder, record: &Record) -> Result<Power> {
        let name = &record.listing.name;
        let access = Access::open(db, folder, record.id, self.timeout).inspect_err(|_| {
            let _ = self
                .switches_off()
                .then(|| bmcs::end_shutdown(db, record.id, text::unix_now()));
        })?;
        let verb = match self.action {
            Action::Status => {
                if access.unconfirmed().is_some() {
                    warn!("{name}: its BMC reports no MAC address, so it may be another machine's");
                }
                return access.power();
            }
            Action::On => "on",
            Action::Off => "off",
            Action::Cycle => "cycle",
        };
        let bmc = access
            .control(&|system| (self.ask)(name, system))
            .map_err(refused)?;
        // Questions take time, and what the machine boots must follow from its state now.
        let present = machines::get(db, record.id)?;
        if present.listing != record.listing {
            return Err(refused(anyhow!(
                "the cluster file has changed it meanwhile; run the command again"
            )));
        }
        let installs = self.action != Action::Off && !present.boots_from_disk(text::unix_now());
        if self.action == Action::On && bmc.power()? == Power::On {
            if installs && installs::get(db, &present.listing.mac)?.is_none() {
                let command = folder.command(&format!("power {name} cycle"));
                info!("{name} is on already; to boot its installer, run {command}");
            }
            return Ok(Power::On);
        }
        if installs {
            bmc.check_can_boot_installer().map_err(refused)?;
        }
        events::command(db, record.id, &format!("power {verb}"))?;
        if self.switches_off() {
            bmc.switch_off(!self.is_forced && present.state(text::unix_now()).has_system())?;
            bmcs::end_shutdown(db, record.id, text::unix_now())?;
        }
        if self.action == Action::Off {
            return Ok(Power::Off);
        }
        if installs {
            info!(
                "{name} boots its installer from {}",
                bmc.choose_installer(true)?
            );
        }
        bmc.switch_on().map(|()| Power::On)
    }
}
