//! What the cluster file wants of each machine, what the machine has, and how the two differ.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use anyhow::Result;
use rusqlite::params;
use serde::{Deserialize, Serialize};

use super::{Db, all, execute, one};
use crate::kube::upgrade::Facts;
use crate::pki::server::protocol::Standing;

/// A digest for each key.
pub type Digests = BTreeMap<String, String>;

#[derive(Clone, PartialEq, Eq, Deserialize, Serialize)]
pub struct Wanted {
    pub settings: Digests,
    pub facts: Facts,
    pub glowplug: String,
    /// What only an install sets.
    pub setup: Digests,
    /// The downloads that it takes from the server's cache, by their paths there.
    pub cached: Vec<String>,
}

#[derive(Clone, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct Gap {
    /// The settings and programs that a rollout would change.
    pub behind: Vec<String>,
    /// The keys of the cluster file that only a reinstall would bring to it.
    pub needs_reinstall: Vec<String>,
    /// Its system has downloaded an update.
    pub awaits_reboot: bool,
}

#[derive(Clone, PartialEq, Eq)]
pub struct Entry {
    pub wanted: Wanted,
    pub present: Option<Standing>,
    pub installed_with: Option<Digests>,
}

fn differing(one: &Digests, other: &Digests) -> Vec<String> {
    let keys: BTreeSet<_> = one.keys().chain(other.keys()).collect();
    let keys = keys
        .into_iter()
        .filter(|&key| one.get(key) != other.get(key));
    keys.cloned().collect()
}

impl Entry {
    /// Of what it runs.
    pub fn facts(&self) -> &Facts {
        let present = self.present.as_ref().and_then(|own| own.facts.as_ref());
        present.unwrap_or(&self.wanted.facts)
    }

    pub fn gap(&self) -> Gap {
        let mut gap = Gap::default();
        if let Some(present) = &self.present {
            gap.behind = differing(&present.settings, &self.wanted.settings);
            let is_other = present
                .glowplug
                .as_ref()
                .is_some_and(|own| *own != self.wanted.glowplug);
            gap.behind.extend(is_other.then(|| "glowplug".to_owned()));
            gap.behind.extend(present.programs_behind.iter().cloned());
            gap.awaits_reboot = present.awaits_reboot;
        }
        if let Some(installed) = &self.installed_with {
            gap.needs_reinstall = differing(installed, &self.wanted.setup);
        }
        gap
    }
}

pub fn get(db: &Db, machine: i64) -> Result<Option<Entry>> {
    let sql = "SELECT wanted, coalesce(present, 'null'), coalesce(installed_with, 'null')
        FROM standings WHERE machine = ?";
    let texts: Option<[String; 3]> = one(db, sql, [machine], |row| {
        Ok([row.get(0)?, row.get(1)?, row.get(2)?])
    })?;
    let read = |[wanted, present, installed_with]: [String; 3]| {
        Ok(Entry {
            wanted: serde_json::from_str(&wanted)?,
            present: serde_json::from_str(&present)?,
            installed_with: serde_json::from_str(&installed_with)?,
        })
    };
    texts.map(read).transpose()
}

fn save(db: &Db, machine: i64, entry: &Entry) -> Result<()> {
    let values = params![
        machine,
        serde_json::to_string(&entry.wanted)?,
        entry
            .present
            .as_ref()
            .map(serde_json::to_string)
            .transpose()?,
        entry
            .installed_with
            .as_ref()
            .map(serde_json::to_string)
            .transpose()?,
        serde_json::to_string(&entry.gap())?,
    ];
    execute(db, "REPLACE INTO standings VALUES (?, ?, ?, ?, ?)", values).map(drop)
}

fn change(db: &Db, machine: i64, change: impl FnOnce(&mut Entry)) -> Result<()> {
    get(db, machine)?.map_or(Ok(()), |mut entry| {
        change(&mut entry);
        save(db, machine, &entry)
    })
}

/// A machine that `is_installed`, and has said nothing yet, has what was wanted until now.
pub fn want(db: &Db, machine: i64, wanted: Wanted, is_installed: bool) -> Result<()> {
    let (mut present, mut installed_with) = (None, None);
    match get(db, machine)? {
        Some(old) if old.wanted == wanted => return Ok(()),
        Some(old) if is_installed => {
            let assumed = Standing {
                settings: old.wanted.settings,
                facts: Some(old.wanted.facts),
                glowplug: Some(old.wanted.glowplug),
                ..Standing::default()
            };
            present = old.present.or(Some(assumed));
            installed_with = old.installed_with.or(Some(old.wanted.setup));
        }
        _ => {}
    }
    save(
        db,
        machine,
        &Entry {
            wanted,
            present,
            installed_with,
        },
    )
}

pub fn hear(db: &Db, machine: i64, standing: Standing) -> Result<()> {
    change(db, machine, |entry| entry.present = Some(standing))
}

/// For a machine that has just been installed, and so has what is wanted.
pub fn forget(db: &Db, machine: i64) -> Result<()> {
    change(db, machine, |entry| {
        (entry.present, entry.installed_with) = (None, None)
    })
}

/// Whether any controller has said that it holds a key for Secrets.
pub fn any_encrypts(db: &Db) -> Result<bool> {
    let sql = "SELECT 1 FROM standings WHERE present ->> '$.facts.encryption' != 'off' LIMIT 1";
    Ok(one(db, sql, [], |_| Ok(()))?.is_some())
}

pub fn gaps(db: &Db) -> Result<HashMap<i64, Gap>> {
    let sql = "SELECT machine, gap FROM standings";
    let rows: Vec<(i64, String)> = all(db, sql, [], |row| Ok((row.get(0)?, row.get(1)?)))?;
    let read = |(machine, gap): (i64, String)| Ok((machine, serde_json::from_str(&gap)?));
    rows.into_iter().map(read).collect()
}
