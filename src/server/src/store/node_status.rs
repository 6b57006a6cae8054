//! The config that the cluster file asks for on each machine, the config that the machine has, and
//! the drift between them.

use std::collections::HashMap;

use anyhow::Result;
use rusqlite::params;
use serde::{Deserialize, Serialize};

use glowplug_cluster::identity::{Identity, Names};
use glowplug_cluster::kube::control_plane::Encryption;
use glowplug_cluster::kube::upgrade::NodeFacts;
use glowplug_cluster::protocol::NodeStatus;
use glowplug_cluster::running::{Configuration, Digests, differing};
use glowplug_cluster::settings::{self, ChangeTakes};

use super::columns::Json;
use super::{Db, execute, migrations, query_all, query_one};

#[derive(Clone, PartialEq, Eq, Deserialize, Serialize)]
pub struct DesiredConfig {
    pub identity: Identity,
    /// None in a row of schema 3, until the cluster file is next loaded.
    pub names: Option<Names>,
    pub settings: Digests,
    pub facts: NodeFacts,
    pub glowplug: String,
    /// Digests of the settings that only an install applies.
    pub setup: Digests,
    /// The paths of the downloads that the machine fetches from the server's cache.
    pub cached: Vec<String>,
}

#[derive(Clone, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct Drift {
    /// The settings and programs that a rollout would change.
    pub behind: Vec<String>,
    /// The keys of the cluster file whose changes only a reinstall would apply.
    pub needs_reinstall: Vec<String>,
    /// The operating system has downloaded an update.
    pub awaits_reboot: bool,
}

/// A machine's desired and actual config. A field about the actual config is None while the machine
/// is assumed to match the desired one.
#[derive(Clone, PartialEq, Eq)]
pub struct StatusRecord {
    pub wanted: DesiredConfig,
    /// The node's latest report about itself.
    pub present: Option<NodeStatus>,
    pub installed_with: Option<Digests>,
    /// The identity and names that the server has assigned. A node's report cannot set these.
    assigned: Option<Assigned>,
    /// The previous three fields as they were before a reinstall's installer started. They are kept
    /// until the reinstall ends.
    before_install: Option<(Option<NodeStatus>, Option<Digests>, Option<Assigned>)>,
}

type Assigned = (Identity, Option<Names>);

impl DesiredConfig {
    pub fn configuration(&self) -> Configuration {
        Configuration {
            identity: self.identity.clone(),
            names: self.names.clone(),
            facts: self.facts.clone(),
            settings: self.settings.clone(),
        }
    }
}

impl StatusRecord {
    fn new(wanted: DesiredConfig) -> Self {
        Self {
            wanted,
            present: None,
            installed_with: None,
            assigned: None,
            before_install: None,
        }
    }

    /// Returns the facts about what the machine runs.
    pub fn facts(&self) -> &NodeFacts {
        let present = self
            .present
            .as_ref()
            .and_then(|report| report.facts.as_ref());
        present.unwrap_or(&self.wanted.facts)
    }

    pub fn identity(&self) -> &Identity {
        (self.assigned.as_ref()).map_or(&self.wanted.identity, |(identity, _)| identity)
    }

    pub fn names(&self) -> Option<&Names> {
        (self.assigned.as_ref()).map_or(self.wanted.names.as_ref(), |(_, names)| names.as_ref())
    }

    pub fn running(&self) -> Configuration {
        let settings = self.present.as_ref().map(|present| &present.settings);
        Configuration {
            identity: self.identity().clone(),
            names: self.names().cloned(),
            facts: self.facts().clone(),
            settings: settings.unwrap_or(&self.wanted.settings).clone(),
        }
    }

    pub fn drift(&self) -> Drift {
        let mut drift = Drift::default();
        if let Some(present) = &self.present {
            drift.behind = differing(
                &present.settings,
                &self.wanted.settings,
                ChangeTakes::Rollout,
            );
            // `needs_reinstall` names these as the cluster file does.
            drift
                .behind
                .retain(|key| settings::takes(key) != ChangeTakes::Reinstall);
            let glowplug = present.glowplug.as_ref();
            let has_other_binary = glowplug.is_some_and(|digest| *digest != self.wanted.glowplug);
            drift
                .behind
                .extend(has_other_binary.then(|| "glowplug".to_owned()));
            drift.behind.extend(present.programs_behind.iter().cloned());
            drift.awaits_reboot = present.awaits_reboot;
        }
        let (identity, wanted) = (self.identity(), &self.wanted.identity);
        let name_digest = |settings: &Digests| settings.get("node_name").cloned();
        let has_other_name = (self.present.as_ref())
            .and_then(|present| name_digest(&present.settings))
            .is_some_and(|digest| Some(digest) != name_digest(&self.wanted.settings));
        let identity_keys = [
            ("domain", identity.domain != wanted.domain || has_other_name),
            ("role", identity.is_controller != wanted.is_controller),
        ];
        let identity_keys = identity_keys.into_iter().filter(|(_, differs)| *differs);
        drift.needs_reinstall = identity_keys.map(|(key, _)| key.to_owned()).collect();
        if let Some(installed) = &self.installed_with {
            let mut keys = differing(installed, &self.wanted.setup, ChangeTakes::Rollout);
            // If the file names no disk, whichever disk holds the install is the right one.
            keys.retain(|key| key != "install_disk" || self.wanted.setup.contains_key(key));
            drift.needs_reinstall.append(&mut keys);
        }
        drift
    }

    /// Whether the file has other `kernel_args` than the machine was installed with.
    pub fn has_other_kernel_args(&self) -> bool {
        let digest = |setup: &Digests| setup.get("kernel_args").cloned();
        (self.installed_with.as_ref()).is_some_and(|old| digest(old) != digest(&self.wanted.setup))
    }

    /// Records that the machine has the currently desired config, so that a later edit shows as
    /// drift.
    fn pin_current_config(&mut self) {
        let wanted = &self.wanted;
        self.present.get_or_insert_with(|| NodeStatus {
            settings: wanted.settings.clone(),
            facts: Some(wanted.facts.clone()),
            glowplug: Some(wanted.glowplug.clone()),
            ..NodeStatus::default()
        });
        self.installed_with
            .get_or_insert_with(|| wanted.setup.clone());
        (self.assigned).get_or_insert_with(|| (wanted.identity.clone(), wanted.names.clone()));
    }

    /// Assigns the desired names if the machine has the desired settings, however it got them.
    pub(super) fn assign_desired_names(&mut self, now: i64) {
        let (Some(present), Some((_, names)), Some(wanted)) =
            (&self.present, &mut self.assigned, &self.wanted.names)
        else {
            return;
        };
        if differing(
            &present.settings,
            &self.wanted.settings,
            ChangeTakes::Rollout,
        )
        .is_empty()
        {
            *names = Some(
                names
                    .as_ref()
                    .map_or(wanted.clone(), |old| old.followed_by(wanted, now)),
            );
        }
    }
}

const SELECT: &str = "SELECT machine, wanted, present, installed_with, identity, names, before_install FROM standings";

fn read(row: &rusqlite::Row<'_>) -> rusqlite::Result<(i64, StatusRecord)> {
    let (identity, names): (Json<Option<Identity>>, Json<_>) = (row.get(4)?, row.get(5)?);
    let record = StatusRecord {
        wanted: row.get::<_, Json<_>>(1)?.0,
        present: row.get::<_, Json<_>>(2)?.0,
        installed_with: row.get::<_, Json<_>>(3)?.0,
        assigned: identity.0.map(|identity| (identity, names.0)),
        before_install: row.get::<_, Json<_>>(6)?.0,
    };
    Ok((row.get(0)?, record))
}

pub fn get(db: &Db, machine: i64) -> Result<Option<StatusRecord>> {
    let row = query_one(db, &format!("{SELECT} WHERE machine = ?"), [machine], read)?;
    Ok(row.map(|(_, record)| record))
}

pub fn save(db: &Db, machine: i64, record: &StatusRecord) -> Result<()> {
    let assigned = record.assigned.as_ref();
    let values = params![
        machine,
        Json(&record.wanted),
        record.present.as_ref().map(Json),
        record.installed_with.as_ref().map(Json),
        Json(record.drift()),
        assigned.map(|(identity, _)| Json(identity)),
        assigned.and_then(|(_, names)| names.as_ref().map(Json)),
        record.before_install.as_ref().map(Json),
    ];
    let sql =
        "REPLACE INTO standings (machine, wanted, present, installed_with, gap, identity, names, before_install)
        VALUES (?, ?, ?, ?, ?, ?, ?, ?)";
    execute(db, sql, values).map(drop)
}

fn change(db: &Db, machine: i64, change: impl FnOnce(&mut StatusRecord)) -> Result<()> {
    let Some(old) = get(db, machine)? else {
        return Ok(());
    };
    let mut record = old.clone();
    change(&mut record);
    if record != old {
        save(db, machine, &record)?;
    }
    Ok(())
}

/// Stores the desired config, and returns the previous one if it differs. A machine that
/// `has_system` is recorded as still running the previous one.
pub fn set_desired(
    db: &Db,
    machine: i64,
    wanted: DesiredConfig,
    has_system: bool,
    now: i64,
) -> Result<Option<DesiredConfig>> {
    let Some(mut record) = get(db, machine)? else {
        return save(db, machine, &StatusRecord::new(wanted)).map(|()| None);
    };
    if record.wanted == wanted {
        return Ok(None);
    }
    let earlier = record.wanted.clone();
    if !has_system {
        return save(db, machine, &StatusRecord::new(wanted)).map(|()| Some(earlier));
    }
    record.pin_current_config();
    record.wanted = wanted;
    migrations::complete_status_of_schema_3(&mut record, &earlier, now);
    save(db, machine, &record).map(|()| Some(earlier))
}

/// Stores a node's report about itself. The report cannot change the node's role or name, and what
/// it omits stays as it was. Returns whether the node holds etcd's data, if it is a controller and
/// reports that.
pub fn record_report(
    db: &Db,
    machine: i64,
    report: NodeStatus,
    is_in_rollout: bool,
    now: i64,
) -> Result<Option<bool>> {
    let mut holds_etcd = None;
    change(db, machine, |record| {
        let report = record.sanitised(report);
        holds_etcd = report.holds_etcd;
        record.present = Some(report);
        if !is_in_rollout {
            record.assign_desired_names(now);
        }
    })?;
    Ok(holds_etcd)
}

impl StatusRecord {
    /// Returns the report with the role and name that the server assigned, and with anything
    /// missing or invalid filled in from earlier reports.
    pub fn sanitised(&self, mut report: NodeStatus) -> NodeStatus {
        let identity = self.identity();
        let reported_facts = report.facts.filter(|facts| facts.version().is_ok());
        let mut facts = reported_facts.unwrap_or_else(|| self.facts().clone());
        facts
            .fixed
            .insert("role".to_owned(), identity.role().to_owned());
        facts
            .fixed
            .insert("node_name".to_owned(), identity.domain.clone());
        if !identity.is_controller {
            (facts.encryption, report.holds_etcd) = (Encryption::Off, None);
        }
        report.facts = Some(facts);
        let earlier_health = self
            .present
            .as_ref()
            .and_then(|present| present.etcd_health);
        report.etcd_health = report
            .etcd_health
            .or(earlier_health)
            .filter(|_| identity.is_controller);
        if report.settings.is_empty() {
            report.settings = self.running().settings;
        }
        report
    }
}

/// Records the names that a rollout has given the machine.
pub fn set_names(db: &Db, machine: i64, names: Names) -> Result<()> {
    change(db, machine, |record| {
        record.assigned = Some((record.identity().clone(), Some(names)))
    })
}

/// Records the domain and role that the machine's key was admitted with. A key says nothing about
/// the hardware, so the MAC addresses stay.
pub fn set_identity(db: &Db, machine: i64, domain: &str, is_controller: bool) -> Result<()> {
    change(db, machine, |record| {
        let identity = Identity {
            domain: domain.to_owned(),
            is_controller,
            macs: record.identity().macs.clone(),
        };
        if is_controller != record.identity().is_controller {
            *record = StatusRecord::new(record.wanted.clone());
        }
        if identity != *record.identity() {
            record.assigned = Some((identity, record.names().cloned()));
            record.present = record
                .present
                .clone()
                .map(|present| record.sanitised(present));
        }
    })
}

/// Records the operator's confirmation that the machine runs on the hardware that the file lists.
pub fn accept_hardware(db: &Db, machine: i64) -> Result<()> {
    change(db, machine, |record| {
        if let Some((identity, _)) = &mut record.assigned {
            identity.macs.clone_from(&record.wanted.identity.macs);
        }
    })
}

/// Records that the machine is being installed, and so gets the desired config. If it `has_system`,
/// its old config is kept until `end_install`, because anyone can request its installer.
pub fn begin_install(db: &Db, machine: i64, has_system: bool) -> Result<()> {
    change(db, machine, |record| {
        let mut old = std::mem::replace(record, StatusRecord::new(record.wanted.clone()));
        old.pin_current_config();
        let old_config = has_system.then_some((old.present, old.installed_with, old.assigned));
        record.before_install = old.before_install.or(old_config);
    })
}

/// Ends an install. If it `is_abandoned`, the machine is assumed to still have its old config.
pub fn end_install(db: &Db, machine: i64, is_abandoned: bool) -> Result<()> {
    change(db, machine, |record| {
        if let Some(before) = record.before_install.take().filter(|_| is_abandoned) {
            (record.present, record.installed_with, record.assigned) = before;
        }
    })
}

/// Returns the machines that run with other MAC addresses than the cluster file last gave them.
pub fn on_other_hardware(db: &Db) -> Result<Vec<i64>> {
    let sql =
        "SELECT machine FROM standings WHERE identity -> 'macs' != wanted -> '$.identity.macs'";
    query_all(db, sql, [], |row| row.get(0))
}

/// Whether any controller has reported that it holds an encryption key for Secrets.
pub fn any_encrypts(db: &Db) -> Result<bool> {
    let sql = "SELECT 1 FROM standings WHERE present ->> '$.facts.encryption' != 'off'
        AND coalesce(identity, wanted -> 'identity') ->> 'is_controller' LIMIT 1";
    Ok(query_one(db, sql, [], |_| Ok(()))?.is_some())
}

pub fn drifts(db: &Db) -> Result<HashMap<i64, Drift>> {
    let sql = "SELECT machine, gap FROM standings";
    let rows = query_all(db, sql, [], |row| {
        Ok((row.get(0)?, row.get::<_, Json<_>>(1)?.0))
    })?;
    Ok(rows.into_iter().collect())
}
