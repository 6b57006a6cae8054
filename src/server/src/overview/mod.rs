//! Lists the machines as `machines`, the page and the metrics show them. `machine` works out each
//! row.

mod machine;

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;

use anyhow::Result;
use serde::Serialize;

use glowplug_base::text;

use super::bmc::Power;
use super::cluster_state;
use super::health::{self, MachineHealth, Uptime};
use super::rollout::status::RolloutStatus;
use super::rotation::status::RotationStatus;
use super::store::bmcs::{self, BmcRecord};
use super::store::installs::{self, Install};
use super::store::jobs::{self, Job, Stage};
use super::store::machines::{self, Record};
use super::store::node_status::{self, Drift};
use super::store::steps::StepState;
use super::store::unknown::{self, Unknown};
use super::store::{Db, Folder, certificates, keys};
pub use machine::{MachineRecords, approval};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Imported,
    Expected,
    Installing,
    Failed,
    Installed,
    Pending,
    Enrolled,
    Retired,
    Unknown,
}

impl State {
    pub const ALL: [Self; 9] = [
        Self::Imported,
        Self::Expected,
        Self::Installing,
        Self::Failed,
        Self::Installed,
        Self::Pending,
        Self::Enrolled,
        Self::Retired,
        Self::Unknown,
    ];

    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

impl Serialize for State {
    fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.serialize_str(&self.name())
    }
}

#[derive(Serialize)]
pub struct Row {
    /// Empty for an unknown machine, as are `domain` and `role`.
    pub name: String,
    pub mac: String,
    pub state: State,
    /// Each cause, and each item of a cause that is a list, has a line of its own.
    pub detail: String,
    pub last_heard: Option<String>,
    pub domain: String,
    pub role: &'static str,
    pub percent: Option<u8>,
    /// Whether the machine is stuck, or will get worse, unless somebody acts.
    pub needs_attention: bool,
    /// The command that an operator needs to run for this machine.
    pub command: Option<String>,
    /// When the first of the machine's certificates expires.
    pub expires: Option<String>,
    /// Empty unless the machine is enrolled.
    #[serde(flatten)]
    pub drift: Drift,
    #[serde(flatten)]
    pub health: MachineHealth,
    /// The address that the node reports, then its fixed ones. Without either, the address from
    /// which its key was admitted.
    pub addresses: Vec<IpAddr>,
    /// The state of the machine's step in the rollout that is running or has stopped.
    pub rollout: Option<StepState>,
    /// What the machine's BMC last said, if it has one.
    pub bmc: Option<BmcStatus>,
    /// The stage of the machine's `reinstall --now` or `remove`, until that has succeeded.
    pub job: Option<Stage>,
    /// Whether the machine is enrolled, and its node has received its certificates.
    #[serde(skip)]
    pub has_certificates: bool,
    /// Whether the machine's installer has started, and it is expected to enrol without help.
    #[serde(skip)]
    pub is_provisioning: bool,
    #[serde(skip)]
    pub heard_at: Option<i64>,
    #[serde(skip)]
    pub expires_at: Option<i64>,
}

#[derive(Serialize)]
pub struct BmcStatus {
    pub address: String,
    pub power: Option<Power>,
    pub problem: Option<String>,
    /// When the BMC first said this. It is `None` until a command has asked the BMC.
    pub since: Option<String>,
}

impl Row {
    /// Adds what the machine's BMC and its job have to say.
    pub fn with(mut self, bmc: Option<BmcRecord>, job: Option<Job>, folder: &Folder) -> Self {
        self.bmc = bmc.map(|bmc| BmcStatus {
            address: bmc.settings.address,
            power: bmc.power,
            problem: bmc.problem,
            since: bmc.since.map(text::date),
        });
        if let Some(problem) = self.bmc.as_ref().and_then(|bmc| bmc.problem.as_ref())
            && self.state != State::Retired
        {
            self.detail = format!("{}\n{problem}", self.detail);
            self.needs_attention = true;
        }
        let Some(job) = job.filter(|job| !matches!(job.stage, Stage::Done | Stage::Cancelled))
        else {
            return self;
        };
        self.job = Some(job.stage);
        if job.stage == Stage::Failed {
            self.detail = format!("{} failed: {}\n{}", job.command(), job.detail, self.detail);
            self.needs_attention = true;
            self.command.get_or_insert(folder.command(&job.command()));
        } else if job.stage != Stage::Installing {
            self.detail = format!("{}: {}\n{}", job.command(), job.detail, self.detail);
        }
        self
    }
}

pub fn unknown_row(unknown: &Unknown, install: Option<&Install>) -> Row {
    let detail = install.map_or("the cluster file does not list it", |install| {
        &install.detail
    });
    Row {
        name: String::new(),
        mac: unknown.mac.clone(),
        state: State::Unknown,
        detail: format!("{detail}; last seen at {}", unknown.address),
        last_heard: Some(text::date(unknown.heard_at)),
        domain: String::new(),
        role: "",
        percent: None,
        needs_attention: false,
        command: None,
        expires: None,
        drift: Drift::default(),
        health: MachineHealth::default(),
        addresses: Vec::from_iter(unknown.address.parse().ok()),
        rollout: None,
        bmc: None,
        job: None,
        has_certificates: false,
        is_provisioning: false,
        heard_at: Some(unknown.heard_at),
        expires_at: None,
    }
}

#[derive(Serialize)]
pub struct Overview {
    pub rollout: Option<RolloutStatus>,
    pub rotation: Option<RotationStatus>,
    /// The listed machines in the cluster file's order, then those that have left the file and may
    /// still run, then the unknown ones.
    pub machines: Vec<Row>,
}

impl Overview {
    pub fn read(db: &Db, folder: &Folder, now: i64) -> Result<Self> {
        // The transaction makes every query see the same snapshot.
        let db = &*db.unchecked_transaction()?;
        let (installs, validities) = (installs::every(db)?, certificates::first_to_expire(db)?);
        let (keys, mut drifts) = (keys::by_machine(db)?, node_status::drifts(db)?);
        let (mut healths, uptime) = (health::every(db, now)?, Uptime::read(db)?);
        let mut addresses = node_status::fixed_addresses(db)?;
        let rollout = RolloutStatus::read(db)?;
        let mut bmcs =
            HashMap::<_, _>::from_iter(bmcs::every(db)?.into_iter().map(|bmc| (bmc.machine, bmc)));
        let mut jobs =
            HashMap::<_, _>::from_iter(jobs::every(db)?.into_iter().map(|job| (job.machine, job)));
        let (mut shown, departed): (Vec<_>, Vec<_>) = machines::every(db)?
            .into_iter()
            .partition(Record::is_listed);
        for record in departed {
            shown.extend(cluster_state::may_still_run(db, &record, now)?.then_some(record));
        }
        let row = |record: &Record| {
            let records = MachineRecords {
                record,
                keys: keys.get(&record.id).map_or(&[], Vec::as_slice),
                install: installs.get(&record.listing.mac),
                validity: validities.get(&record.id).copied(),
                drift: drifts.remove(&record.id).unwrap_or_default(),
                health: healths.remove(&record.id).unwrap_or_default(),
                fixed_addresses: addresses.remove(&record.id).unwrap_or_default(),
                rollout: rollout.as_ref(),
                may_still_run: true,
                uptime: &uptime,
                now,
            };
            (records.into_row(folder)).with(
                bmcs.remove(&record.id),
                jobs.remove(&record.id),
                folder,
            )
        };
        let mut unknown_machines = unknown::every(db)?;
        let shown_macs: HashSet<_> = shown.iter().map(|record| &record.listing.mac).collect();
        unknown_machines.retain(|machine| !shown_macs.contains(&machine.mac));
        let unknown_machines = unknown_machines
            .iter()
            .map(|machine| unknown_row(machine, installs.get(&machine.mac)));
        let machines = shown.iter().map(row).chain(unknown_machines).collect();
        let rotation = RotationStatus::read(db, folder)?;
        Ok(Self {
            rollout,
            rotation,
            machines,
        })
    }
}

pub fn rows(db: &Db, folder: &Folder, now: i64) -> Result<Vec<Row>> {
    Overview::read(db, folder, now).map(|overview| overview.machines)
}
