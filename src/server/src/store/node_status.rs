//! Stores each machine's `StatusRecord`, in the table `standings`.

use std::collections::HashMap;

use anyhow::Result;
use rusqlite::params;

use glowplug_cluster::identity::{Identity, Names};
use glowplug_cluster::protocol::NodeStatus;

use super::columns::Json;
pub use super::status_record::{DesiredConfig, Drift, StatusRecord};
use super::{Db, execute, migrations, query_all, query_one};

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
        holds_etcd = record.accept_report(report, is_in_rollout, now);
    })?;
    Ok(holds_etcd)
}

/// Records the names that a rollout has given the machine.
pub fn set_names(db: &Db, machine: i64, names: Names) -> Result<()> {
    change(db, machine, |record| {
        record.assigned = Some((record.identity().clone(), Some(names)))
    })
}

pub fn want_secret(db: &Db, machine: i64, name: &str, version: &str) -> Result<()> {
    change(db, machine, |record| {
        (record.wanted.secrets).insert(name.to_owned(), Some(version.to_owned()));
    })
}

/// Records the digests of the setup that a rollout has given the machine.
pub fn set_setup(db: &Db, machine: i64, digests: Vec<(String, Option<String>)>) -> Result<()> {
    change(db, machine, |record| {
        let installed = record.installed_with.get_or_insert_default();
        for (key, digest) in digests {
            installed.remove(&key);
            installed.extend(digest.map(|digest| (key, digest)));
        }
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

/// Returns the fixed addresses that the cluster file gives each machine.
pub fn fixed_addresses(db: &Db) -> Result<HashMap<i64, Vec<std::net::IpAddr>>> {
    let sql = "SELECT machine, coalesce(wanted -> '$.names.addresses', '[]') FROM standings";
    let rows = query_all(db, sql, [], |row| {
        Ok((row.get(0)?, row.get::<_, Json<_>>(1)?.0))
    })?;
    Ok(rows.into_iter().collect())
}

pub fn drifts(db: &Db) -> Result<HashMap<i64, Drift>> {
    let sql = "SELECT machine, gap FROM standings";
    let rows = query_all(db, sql, [], |row| {
        Ok((row.get(0)?, row.get::<_, Json<_>>(1)?.0))
    })?;
    Ok(rows.into_iter().collect())
}
