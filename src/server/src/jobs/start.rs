//! Checks and stores the jobs that an operator asks for, and cancels them.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use glowplug_base::sys::threads;
use glowplug_base::text;
use glowplug_cluster::guard;
use glowplug_cluster::guard::approval::{Approved, Erasure, Retirement};
use glowplug_cluster::guard::removal::{self, AsJob, Reinstall, Retire};
use glowplug_cluster::node_task::NodeTask;
use glowplug_cluster::running::ClusterState;

use super::nodes;
use crate::bmc::access::Access;
use crate::store::jobs::{self, Goal, Order, Stage, Wipe};
use crate::store::machines::Record;
use crate::store::status_record::DesiredConfig;
use crate::store::{self, Db, Folder, bmcs, events, installs, missing, node_status};
use crate::{cluster_state, diagnostics};

const BMC_TIMEOUT: Duration = Duration::from_secs(60);
const PARALLEL_CHECKS: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Reinstall,
    Remove,
    Wipe { spares_kept: bool },
}

pub struct Request<'a> {
    pub kind: Kind,
    pub parallel: usize,
    pub allows_quorum_loss: bool,
    pub drain_seconds: Option<u32>,
    pub timeout_seconds: u32,
    /// Asks whether the named machine is the described system.
    pub ask: &'a (dyn Fn(&str, &str) -> bool + Sync),
}

pub(super) enum Approval {
    Erasures(Approved<Vec<Erasure>>),
    Retirements(Approved<Vec<Retirement>>),
}

/// Asks the guard about one machine. Each is asked about alone, since controllers go one at a time,
/// and again when its turn comes.
pub(super) fn approve(cluster: &ClusterState, machine: i64, order: &Order) -> Result<Approval> {
    let (machines, allows_quorum_loss) = (&[machine], order.allows_quorum_loss);
    let retire = Retire {
        machines,
        allows_quorum_loss,
    };
    match order.goal {
        Goal::Reinstall => {
            let reinstall = Reinstall {
                machines,
                allows_quorum_loss,
            };
            guard::approve(cluster, AsJob(reinstall)).map(Approval::Erasures)
        }
        Goal::Remove(None) => guard::approve(cluster, AsJob(retire)).map(Approval::Retirements),
        Goal::Remove(Some(_)) => {
            guard::approve(cluster, AsJob(removal::Wipe(retire))).map(Approval::Retirements)
        }
    }
}

fn wanted(db: &Db, machine: i64) -> Result<DesiredConfig> {
    Ok(node_status::get(db, machine)?
        .with_context(|| missing("settings"))?
        .wanted)
}

/// A running node lists its disks now. For any other machine, its installer's last report counts.
fn disks(db: &Db, folder: &Folder, record: &Record) -> Result<Vec<String>> {
    if nodes::can_act(db, record)?
        && let Ok(output) = diagnostics::task_output(db, folder, record, &NodeTask::ListDisks)
    {
        return Ok(output.lines().map(text::excerpt).collect());
    }
    let hardware = installs::hardware(db, &record.listing.mac)?.unwrap_or_default();
    Ok(hardware.own_disks.unwrap_or(hardware.disks))
}

impl Request<'_> {
    /// Returns each machine's order, once nothing is known that would stop it. It changes no machine.
    pub fn prepare(
        &self,
        db: &Db,
        folder: &Folder,
        records: &[Record],
    ) -> Result<Vec<(i64, Order)>> {
        ensure!(
            folder.is_claimed(),
            "no server runs on {}, and the server does this work; start glowplug-server run",
            folder.0.display()
        );
        let batch = uuid::Uuid::new_v4().to_string();
        let mut orders = Vec::new();
        for record in records {
            orders.push((record.id, self.order(db, record, &batch)?));
        }
        check(db, &orders, text::unix_now())?;
        let complete = |record: &Record| {
            let db = folder.open()?;
            let checked = self.check_can_restart(&db, folder, record);
            checked
                .and_then(|()| self.disks_to_wipe(&db, folder, record))
                .context(record.listing.name.clone())
        };
        for (disks, (_, order)) in threads::limited(records, PARALLEL_CHECKS, complete)?
            .into_iter()
            .zip(&mut orders)
        {
            match &mut order.goal {
                Goal::Remove(Some(wipe)) => wipe.disks = disks?,
                _ => drop(disks?),
            }
        }
        orders.sort_by_key(|(_, order)| !order.is_controller);
        Ok(orders)
    }

    fn order(&self, db: &Db, record: &Record, batch: &str) -> Result<Order> {
        let wanted = wanted(db, record.id)?;
        let goal = match self.kind {
            Kind::Reinstall => Goal::Reinstall,
            Kind::Remove => Goal::Remove(None),
            Kind::Wipe { spares_kept } => Goal::Remove(Some(Wipe {
                id: uuid::Uuid::new_v4().to_string(),
                disks: Vec::new(),
                keeping: if spares_kept {
                    wanted.keeping
                } else {
                    Vec::new()
                },
            })),
        };
        Ok(Order {
            batch: batch.to_owned(),
            parallel: self.parallel,
            goal,
            name: record.listing.name.clone(),
            macs: wanted.identity.macs,
            is_controller: record.listing.is_controller || record.etcd().may_exist(),
            allows_quorum_loss: self.allows_quorum_loss,
            drain_seconds: self.drain_seconds,
            timeout_seconds: self.timeout_seconds,
        })
    }

    fn check_can_restart(&self, db: &Db, folder: &Folder, record: &Record) -> Result<()> {
        if self.kind == Kind::Remove {
            return Ok(());
        }
        if bmcs::get(db, record.id)?.is_none() {
            // A wipe waits for somebody to boot the machine, if need be.
            ensure!(
                self.kind != Kind::Reinstall || nodes::can_act(db, record)?,
                "it has no bmc, and no node of this glowplug's version polls from it, so nothing can restart it; leave out --now, and boot it from the network"
            );
            return Ok(());
        }
        let access = Access::open(db, folder, record.id, BMC_TIMEOUT)?;
        access
            .control(&|system| (self.ask)(&record.listing.name, system))?
            .check_can_boot_installer()
    }

    fn disks_to_wipe(&self, db: &Db, folder: &Folder, record: &Record) -> Result<Vec<String>> {
        if !matches!(self.kind, Kind::Wipe { .. }) {
            return Ok(Vec::new());
        }
        let disks = disks(db, folder, record)?;
        ensure!(
            !disks.is_empty(),
            "the server knows none of its disks, so it cannot list what a wipe would erase; boot it into the installer once, or leave out --wipe"
        );
        Ok(disks)
    }
}

fn check(db: &Db, orders: &[(i64, Order)], now: i64) -> Result<()> {
    let cluster = cluster_state::whole(db, now)?;
    for (machine, order) in orders {
        if let Some(job) = jobs::of(db, *machine)?.filter(|job| job.stage.is_open()) {
            bail!(
                "{0} is already running; follow it with `{1} --watch`, or stop it with `{1} --cancel`",
                job.command(),
                job.command().replace(" --now", "").replace(" --wipe", "")
            );
        }
        approve(&cluster, *machine, order)?;
    }
    // Removed controllers do not come back, so the guard must also accept the loss of them all.
    let is_for_good =
        |order: &Order| matches!(order.goal, Goal::Remove(_)) && !order.allows_quorum_loss;
    let leaving = Vec::from_iter(
        orders
            .iter()
            .filter(|(_, order)| is_for_good(order))
            .map(|(machine, _)| *machine),
    );
    let retire = Retire {
        machines: &leaving,
        allows_quorum_loss: false,
    };
    guard::approve(&cluster, retire).map(drop)
}

pub fn store(db: &mut Db, orders: &[(i64, Order)], now: i64) -> Result<()> {
    let add = |db: &Db, (machine, order): &(i64, Order)| {
        jobs::add(db, *machine, order, now)?;
        let job = jobs::of(db, *machine)?.context("the job was not stored")?;
        super::check_still_meant(db, &job, now).context(order.name.clone())?;
        let flag = order.allows_quorum_loss.then_some(" --allow-quorum-loss");
        events::command(db, *machine, &(job.command() + flag.unwrap_or_default()))
    };
    store::plan_then_act(
        db,
        |db| check(db, orders, now),
        |db, ()| orders.iter().try_for_each(|order| add(db, order)),
    )
}

/// Ends the machine's job, and returns the stage that it had reached. A job that has failed is no
/// longer shown. Call this inside a transaction.
pub fn cancel(db: &Db, machine: i64, now: i64) -> Result<Option<Stage>> {
    let Some(job) = jobs::of(db, machine)? else {
        return Ok(None);
    };
    match jobs::set(db, job.id, Stage::Cancelled, "it was cancelled", now)? {
        true => events::command(db, machine, &format!("{} --cancel", job.command()))?,
        false => jobs::forget_ended(db, machine)?,
    }
    Ok(Some(job.stage))
}
