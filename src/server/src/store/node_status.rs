//! What the cluster file wants of each machine, what the machine has, and how the two differ.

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
use super::{Db, all, execute, migrations, one};

#[derive(Clone, PartialEq, Eq, Deserialize, Serialize)]
pub struct DesiredConfig {
    pub identity: Identity,
    /// None in a row of schema 3, until the cluster file is next loaded.
    pub names: Option<Names>,
    pub settings: Digests,
    pub facts: NodeFacts,
    pub glowplug: String,
    /// What only an install sets.
    pub setup: Digests,
    /// The downloads that it takes from the server's cache, by their paths there.
    pub cached: Vec<String>,
}

#[derive(Clone, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct Drift {
    /// The settings and programs that a rollout would change.
    pub behind: Vec<String>,
    /// The keys of the cluster file that only a reinstall would bring to it.
    pub needs_reinstall: Vec<String>,
    /// Its system has downloaded an update.
    pub awaits_reboot: bool,
}

/// Each part of what the machine has is None while the machine is taken to be as wanted.
#[derive(Clone, PartialEq, Eq)]
pub struct StatusRecord {
    pub wanted: DesiredConfig,
    /// What its node last said of itself.
    pub present: Option<NodeStatus>,
    pub installed_with: Option<Digests>,
    /// What the server has given it. No report of the node's sets these.
    given: Option<Given>,
    /// The three above as they were before a reinstall's installer started, until that is over.
    before_install: Option<(Option<NodeStatus>, Option<Digests>, Option<Given>)>,
}

type Given = (Identity, Option<Names>);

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
            given: None,
            before_install: None,
        }
    }

    /// Of what it runs.
    pub fn facts(&self) -> &NodeFacts {
        let present = self.present.as_ref().and_then(|it| it.facts.as_ref());
        present.unwrap_or(&self.wanted.facts)
    }

    pub fn identity(&self) -> &Identity {
        (self.given.as_ref()).map_or(&self.wanted.identity, |(identity, _)| identity)
    }

    pub fn names(&self) -> Option<&Names> {
        (self.given.as_ref()).map_or(self.wanted.names.as_ref(), |(_, names)| names.as_ref())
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

    pub fn gap(&self) -> Drift {
        let mut gap = Drift::default();
        if let Some(present) = &self.present {
            gap.behind = differing(
                &present.settings,
                &self.wanted.settings,
                ChangeTakes::Rollout,
            );
            // `needs_reinstall` names these as the cluster file does.
            gap.behind
                .retain(|key| settings::takes(key) != ChangeTakes::Reinstall);
            let glowplug = present.glowplug.as_ref();
            let is_other = glowplug.is_some_and(|digest| *digest != self.wanted.glowplug);
            gap.behind.extend(is_other.then(|| "glowplug".to_owned()));
            gap.behind.extend(present.programs_behind.iter().cloned());
            gap.awaits_reboot = present.awaits_reboot;
        }
        let (identity, wanted) = (self.identity(), &self.wanted.identity);
        let name_digest = |settings: &Digests| settings.get("node_name").cloned();
        let has_other_name = (self.present.as_ref())
            .and_then(|present| name_digest(&present.settings))
            .is_some_and(|digest| Some(digest) != name_digest(&self.wanted.settings));
        let others = [
            ("domain", identity.domain != wanted.domain || has_other_name),
            ("role", identity.is_controller != wanted.is_controller),
        ];
        let others = others.into_iter().filter(|(_, differs)| *differs);
        gap.needs_reinstall = others.map(|(key, _)| key.to_owned()).collect();
        if let Some(installed) = &self.installed_with {
            let mut keys = differing(installed, &self.wanted.setup, ChangeTakes::Rollout);
            // With no disk named, the one that holds the install is the right one.
            keys.retain(|key| key != "install_disk" || self.wanted.setup.contains_key(key));
            gap.needs_reinstall.append(&mut keys);
        }
        gap
    }

    /// Whether the file has other `kernel_args` than the machine was installed with.
    pub fn has_other_kernel_args(&self) -> bool {
        let digest = |setup: &Digests| setup.get("kernel_args").cloned();
        (self.installed_with.as_ref()).is_some_and(|old| digest(old) != digest(&self.wanted.setup))
    }

    /// Records that it has what is wanted now, so that an edit cannot change that.
    fn freeze(&mut self) {
        let wanted = &self.wanted;
        self.present.get_or_insert_with(|| NodeStatus {
            settings: wanted.settings.clone(),
            facts: Some(wanted.facts.clone()),
            glowplug: Some(wanted.glowplug.clone()),
            ..NodeStatus::default()
        });
        self.installed_with
            .get_or_insert_with(|| wanted.setup.clone());
        (self.given).get_or_insert_with(|| (wanted.identity.clone(), wanted.names.clone()));
    }

    /// A machine that has the wanted settings has the wanted names, however it came by them.
    pub(super) fn settle_names(&mut self, now: i64) {
        let (Some(present), Some((_, names)), Some(wanted)) =
            (&self.present, &mut self.given, &self.wanted.names)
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
    let entry = StatusRecord {
        wanted: row.get::<_, Json<_>>(1)?.0,
        present: row.get::<_, Json<_>>(2)?.0,
        installed_with: row.get::<_, Json<_>>(3)?.0,
        given: identity.0.map(|identity| (identity, names.0)),
        before_install: row.get::<_, Json<_>>(6)?.0,
    };
    Ok((row.get(0)?, entry))
}

pub fn get(db: &Db, machine: i64) -> Result<Option<StatusRecord>> {
    let found = one(db, &format!("{SELECT} WHERE machine = ?"), [machine], read)?;
    Ok(found.map(|(_, entry)| entry))
}

pub fn save(db: &Db, machine: i64, entry: &StatusRecord) -> Result<()> {
    let given = entry.given.as_ref();
    let values = params![
        machine,
        Json(&entry.wanted),
        entry.present.as_ref().map(Json),
        entry.installed_with.as_ref().map(Json),
        Json(entry.gap()),
        given.map(|(identity, _)| Json(identity)),
        given.and_then(|(_, names)| names.as_ref().map(Json)),
        entry.before_install.as_ref().map(Json),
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
    let mut entry = old.clone();
    change(&mut entry);
    if entry != old {
        save(db, machine, &entry)?;
    }
    Ok(())
}

/// A machine that `has_system` keeps what was wanted until now. Returns what that was, if it differs.
pub fn want(
    db: &Db,
    machine: i64,
    wanted: DesiredConfig,
    has_system: bool,
    now: i64,
) -> Result<Option<DesiredConfig>> {
    let Some(mut entry) = get(db, machine)? else {
        return save(db, machine, &StatusRecord::new(wanted)).map(|()| None);
    };
    if entry.wanted == wanted {
        return Ok(None);
    }
    let earlier = entry.wanted.clone();
    if !has_system {
        return save(db, machine, &StatusRecord::new(wanted)).map(|()| Some(earlier));
    }
    entry.freeze();
    entry.wanted = wanted;
    migrations::complete_status_of_schema_3(&mut entry, &earlier, now);
    save(db, machine, &entry).map(|()| Some(earlier))
}

/// Stores what a node says of itself. It has no say in its role or its name, and what it leaves
/// out stays as it was. Returns whether it holds etcd, if it is a controller and says.
pub fn hear(
    db: &Db,
    machine: i64,
    standing: NodeStatus,
    is_in_rollout: bool,
    now: i64,
) -> Result<Option<bool>> {
    let mut holds_etcd = None;
    change(db, machine, |entry| {
        let standing = entry.credited(standing);
        holds_etcd = standing.holds_etcd;
        entry.present = Some(standing);
        if !is_in_rollout {
            entry.settle_names(now);
        }
    })?;
    Ok(holds_etcd)
}

impl StatusRecord {
    /// The part of a node's report that the server believes.
    pub fn credited(&self, mut standing: NodeStatus) -> NodeStatus {
        let identity = self.identity();
        let said = standing.facts.filter(|facts| facts.version().is_ok());
        let mut facts = said.unwrap_or_else(|| self.facts().clone());
        facts
            .fixed
            .insert("role".to_owned(), identity.role().to_owned());
        facts
            .fixed
            .insert("node_name".to_owned(), identity.domain.clone());
        if !identity.is_controller {
            (facts.encryption, standing.holds_etcd) = (Encryption::Off, None);
        }
        standing.facts = Some(facts);
        let earlier_health = self
            .present
            .as_ref()
            .and_then(|present| present.etcd_health);
        standing.etcd_health = standing
            .etcd_health
            .or(earlier_health)
            .filter(|_| identity.is_controller);
        if standing.settings.is_empty() {
            standing.settings = self.running().settings;
        }
        standing
    }
}

/// Records the names that a rollout has given it.
pub fn give_names(db: &Db, machine: i64, names: Names) -> Result<()> {
    change(db, machine, |entry| {
        entry.given = Some((entry.identity().clone(), Some(names)))
    })
}

/// Records what its key was admitted as. A key shows nothing of the hardware, so the MAC addresses stay.
pub fn identify(db: &Db, machine: i64, domain: &str, is_controller: bool) -> Result<()> {
    change(db, machine, |entry| {
        let identity = Identity {
            domain: domain.to_owned(),
            is_controller,
            macs: entry.identity().macs.clone(),
        };
        if is_controller != entry.identity().is_controller {
            *entry = StatusRecord::new(entry.wanted.clone());
        }
        if identity != *entry.identity() {
            entry.given = Some((identity, entry.names().cloned()));
            entry.present = entry.present.clone().map(|present| entry.credited(present));
        }
    })
}

/// Records the operator's word that the machine runs on the hardware that the file lists.
pub fn accept_hardware(db: &Db, machine: i64) -> Result<()> {
    change(db, machine, |entry| {
        if let Some((identity, _)) = &mut entry.given {
            identity.macs.clone_from(&entry.wanted.identity.macs);
        }
    })
}

/// For a machine that is being installed, and so gets what is wanted. If it `has_system`, what it had
/// is kept until `end_install`, since anyone can ask for its installer.
pub fn begin_install(db: &Db, machine: i64, has_system: bool) -> Result<()> {
    change(db, machine, |entry| {
        let mut old = std::mem::replace(entry, StatusRecord::new(entry.wanted.clone()));
        old.freeze();
        let had = has_system.then_some((old.present, old.installed_with, old.given));
        entry.before_install = old.before_install.or(had);
    })
}

/// If the install `is_abandoned`, the machine is taken to have what it had before.
pub fn end_install(db: &Db, machine: i64, is_abandoned: bool) -> Result<()> {
    change(db, machine, |entry| {
        if let Some(before) = entry.before_install.take().filter(|_| is_abandoned) {
            (entry.present, entry.installed_with, entry.given) = before;
        }
    })
}

/// The machines that run with other MAC addresses than the file last gave them.
pub fn on_other_hardware(db: &Db) -> Result<Vec<i64>> {
    let sql =
        "SELECT machine FROM standings WHERE identity -> 'macs' != wanted -> '$.identity.macs'";
    all(db, sql, [], |row| row.get(0))
}

/// Whether any controller has said that it holds a key for Secrets.
pub fn any_encrypts(db: &Db) -> Result<bool> {
    let sql = "SELECT 1 FROM standings WHERE present ->> '$.facts.encryption' != 'off'
        AND coalesce(identity, wanted -> 'identity') ->> 'is_controller' LIMIT 1";
    Ok(one(db, sql, [], |_| Ok(()))?.is_some())
}

pub fn gaps(db: &Db) -> Result<HashMap<i64, Drift>> {
    let sql = "SELECT machine, gap FROM standings";
    let rows = all(db, sql, [], |row| {
        Ok((row.get(0)?, row.get::<_, Json<_>>(1)?.0))
    })?;
    Ok(rows.into_iter().collect())
}
