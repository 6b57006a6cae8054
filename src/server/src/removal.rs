//! Carries out `reinstall`, `reinstall --cancel` and `retire`.

use anyhow::{Result, bail, ensure};

use glowplug_cluster::guard;
use glowplug_cluster::guard::approval::{Approved, Erasure, Retirement};
use glowplug_cluster::guard::removal::{Reinstall, Retire};
use glowplug_cluster::lifecycle::{Event, State};
use glowplug_cluster::running::ClusterState;

use super::cluster_state;
use super::store::machines::{self, Record};
use super::store::{self, Db, certificates, events, installs, jobs, keys, media, node_status};

/// The machines that the operator confirmed, and whether removing them may cost etcd its quorum.
pub struct Removal {
    pub records: Vec<Record>,
    pub allows_quorum_loss: bool,
}

impl Removal {
    /// Reads the cluster's state and the machines' ids. Fails if an edit of the cluster file has
    /// changed a machine since it was shown to the operator.
    fn cluster_and_ids(&self, db: &Db, now: i64) -> Result<(ClusterState, Vec<i64>)> {
        for shown in &self.records {
            let present = machines::get(db, shown.id)?.listing;
            ensure!(
                (&present.name, &present.mac) == (&shown.listing.name, &shown.listing.mac),
                "the cluster file has changed {} meanwhile; run the command again",
                shown.listing.name
            );
        }
        let ids = self.records.iter().map(|record| record.id).collect();
        Ok((cluster_state::whole(db, now)?, ids))
    }

    pub fn plan_reinstall(&self, db: &Db, now: i64) -> Result<Approved<Vec<Erasure>>> {
        let (cluster, ids) = self.cluster_and_ids(db, now)?;
        let action = Reinstall {
            machines: &ids,
            allows_quorum_loss: self.allows_quorum_loss,
        };
        guard::approve(&cluster, action)
    }

    pub fn plan_retirement(&self, db: &Db, now: i64) -> Result<Approved<Vec<Retirement>>> {
        let (cluster, ids) = self.cluster_and_ids(db, now)?;
        let action = Retire {
            machines: &ids,
            allows_quorum_loss: self.allows_quorum_loss,
        };
        guard::approve(&cluster, action)
    }

    pub fn reinstall(&self, db: &mut Db, now: i64) -> Result<()> {
        store::plan_then_act(
            db,
            |db| self.plan_reinstall(db, now),
            |db, plan| {
                plan.parts().try_for_each(|erasure| {
                    self.record(db, erasure.machine, "reinstall")?;
                    order_reinstall(db, erasure, now)
                })
            },
        )
    }

    pub fn retire(&self, db: &mut Db, now: i64) -> Result<()> {
        store::plan_then_act(
            db,
            |db| self.plan_retirement(db, now),
            |db, plan| {
                plan.parts().try_for_each(|retirement| {
                    self.record(db, retirement.machine, "retire")?;
                    retire(db, retirement.machine, retirement, now)
                })
            },
        )
    }

    fn record(&self, db: &Db, machine: i64, command: &str) -> Result<()> {
        let flag = if self.allows_quorum_loss {
            " --allow-quorum-loss"
        } else {
            ""
        };
        events::command(db, machine, &format!("{command}{flag}"))
    }
}

pub(crate) fn order_reinstall(db: &Db, approval: Approved<Erasure>, now: i64) -> Result<()> {
    let machine = approval.machine;
    if approval.replaces_cluster {
        for controller in machines::controllers(db)? {
            machines::apply(db, controller.id, Event::ClusterReplaced, now)?;
        }
    }
    let event = Event::ReinstallOrdered {
        approval,
        install_id: uuid::Uuid::new_v4().to_string(),
        forgotten_key: keys::forget(db, machine)?.map(|key| key.fingerprint),
    };
    machines::apply(db, machine, event, now)?;
    certificates::mark_superseded(db, machine)?;
    media::void_token(db, machine)?;
    jobs::forget_ended(db, machine)?;
    let mut record = machines::get(db, machine)?;
    // The old hardware's TPM must not admit a key for the new hardware.
    let status = node_status::get(db, machine)?;
    if status.is_some_and(|status| !status.identity().macs.contains(&record.listing.mac)) {
        record.tpm = None;
    }
    record.problem = None;
    installs::forget_run(db, &record.listing.mac)?;
    machines::save(db, &record)
}

/// Retires a machine. `machine` is its id in this database, which after a restore may differ from
/// the id in the approval.
pub fn retire(db: &Db, machine: i64, approval: Approved<Retirement>, now: i64) -> Result<()> {
    keys::forget(db, machine)?;
    certificates::mark_superseded(db, machine)?;
    media::void_token(db, machine)?;
    machines::apply(db, machine, Event::Retired(approval), now)?;
    machines::change(db, machine, |record| record.tpm = None)
}

/// Gives the machine back the key and state that it had before the reinstall. Returns whether its
/// installer had started. Call this inside a transaction.
pub fn cancel_reinstall(db: &Db, machine: i64, now: i64) -> Result<bool> {
    let record = machines::get(db, machine)?;
    let (name, state) = (&record.listing.name, record.state(now));
    let has_booted = state.booted_at().is_some();
    let forgotten_key = match state {
        State::Reinstalling(order) => order.forgotten_key,
        State::Lapsed { forgotten_key } => Some(forgotten_key),
        // The reinstall has lapsed, or there was none. Either way there is nothing to undo.
        State::Imported => return Ok(false),
        _ => bail!("no reinstall of {name} is waiting; if one has finished, it cannot be undone"),
    };
    let mut known = keys::of(db, machine)?.into_iter();
    if let Some(key) = known.find(|key| Some(&key.fingerprint) == forgotten_key.as_ref()) {
        ensure!(
            keys::history(db, &key.fingerprint)?
                .is_none_or(|latest| latest.status != keys::Status::Admitted),
            "the key of {name} has since been admitted for another machine; retire {name} instead"
        );
        let reason = "given back by reinstall --cancel".to_owned();
        keys::admit(
            db,
            &keys::Key {
                at: Some(now),
                reason,
                ..key.clone()
            },
        )?;
        certificates::mark_current_again(db, machine)?;
    }
    machines::apply(db, machine, Event::ReinstallCancelled, now)?;
    media::void_token(db, machine)?;
    installs::forget_run(db, &record.listing.mac)?;
    machines::change(db, machine, |record| {
        record.problem = None;
        // The disk may be half erased, so the machine counts towards etcd's quorum only once it
        // reports again.
        record.heard_at = record.heard_at.filter(|_| !has_booted);
    })?;
    events::command(db, machine, "reinstall --cancel").map(|()| has_booted)
}
