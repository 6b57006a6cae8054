//! The state folder and its SQLite database, with a module for each table. The server and an
//! operator's commands can have the database open at the same time.

pub mod architectures;
pub mod backup;
pub mod backup_schedule;
pub mod bmcs;
pub mod certificates;
pub mod cluster_facts;
mod columns;
pub mod diagnostics;
pub mod directory;
pub mod events;
mod folder;
pub mod good_inputs;
pub mod health_reports;
pub mod ignition_configs;
pub mod installs;
pub mod integrity;
pub mod jobs;
pub mod keys;
pub mod last_load;
pub mod listing;
pub mod machines;
pub mod media;
mod migrations;
pub mod node_status;
pub mod pool;
pub mod problems;
pub mod rotations;
pub mod secrets;
pub mod server_addresses;
pub mod spare_keys;
pub mod status_record;
pub mod steps;
pub mod stored_secrets;
pub mod unknown;
pub mod upstream_cas;
pub mod uptime;
pub mod versions;

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result, ensure};
use rusqlite::backup::{Backup, StepResult};
use rusqlite::{
    Connection, ErrorCode, OpenFlags, OptionalExtension, Params, Row, TransactionBehavior,
};

pub use folder::{DEFAULT_FOLDER, Folder};

const BUSY_DEADLINE: Duration = Duration::from_secs(20);

pub type Db = Connection;

/// Whether the database has been given a cluster, by `run`, `import` or `adopt`.
pub fn holds_cluster(db: &Db) -> Result<bool> {
    Ok(!secrets::is_empty(db)? || cluster_facts::get(db)?.name.is_some())
}

/// The error message for a value that the server stores when it first loads a cluster file.
pub(crate) fn missing(value: &str) -> String {
    format!("the state has no {value}; start glowplug-server run first")
}

fn connect(path: &Path) -> Result<Db> {
    let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    let db = Connection::open_with_flags(path, flags)?;
    db.busy_timeout(BUSY_DEADLINE)?;
    db.set_prepared_statement_cache_capacity(64);
    // Under NORMAL, a power cut can undo a commit.
    db.execute_batch("PRAGMA synchronous = FULL; PRAGMA temp_store = MEMORY")?;
    Ok(db)
}

/// Adds the likely cause and the remedy to an SQLite error.
fn explain(error: Error) -> Error {
    let cause = (error.chain()).find_map(|cause| cause.downcast_ref::<rusqlite::Error>());
    let advice = match cause.and_then(rusqlite::Error::sqlite_error_code) {
        Some(ErrorCode::NotADatabase | ErrorCode::DatabaseCorrupt) => {
            "it is damaged, or not a database; restore a backup"
        }
        Some(ErrorCode::DiskFull | ErrorCode::SystemIoFailure) => {
            "the disk is full, or cannot be written; make room, and try again"
        }
        Some(ErrorCode::ReadOnly | ErrorCode::CannotOpen) => {
            "it cannot be opened for writing; check the folder's owner, and that its disk is writable and has room"
        }
        Some(ErrorCode::DatabaseBusy) => "another program keeps it locked; stop that program",
        _ => return error,
    };
    error.context(advice)
}

/// Runs `work` in a transaction that holds the write lock from its start.
pub fn transact<T>(db: &mut Db, work: impl FnOnce(&Db) -> Result<T>) -> Result<T> {
    let run = || {
        let transaction = db.transaction_with_behavior(TransactionBehavior::Immediate)?;
        let value = work(&transaction)?;
        transaction.commit().context("storing the change")?;
        Ok(value)
    };
    run().map_err(explain)
}

/// Returns a consistent copy of the database that never reaches a disk.
pub fn copy_in_memory(db: &Db) -> Result<Db> {
    let mut copy = Db::open_in_memory()?;
    // The copy is made in one step, so that the server's writes do not make it start again.
    let outcome = Backup::new(db, &mut copy)?.step(-1)?;
    ensure!(
        outcome == StepResult::Done,
        "the state is locked; try again"
    );
    Ok(copy)
}

/// Makes a plan from a snapshot of the state, without the write lock. Then takes the lock and
/// carries the plan out, or plans again if the state has changed in the meantime.
pub fn plan_then_act<Plan, T>(
    db: &mut Db,
    plan: impl Fn(&Db) -> Result<Plan>,
    act: impl Fn(&Db, Plan) -> Result<T>,
) -> Result<T> {
    let revision = |db: &Db| {
        query_one(db, "SELECT number FROM revision", [], |row| {
            row.get::<_, i64>(0)
        })
    };
    let started = Instant::now();
    loop {
        let (planned_at, plan) = {
            let snapshot = db.transaction()?;
            (revision(&snapshot)?, plan(&snapshot)?)
        };
        let act = |db: &Db| {
            (revision(db)? == planned_at)
                .then(|| act(db, plan))
                .transpose()
        };
        if let Some(outcome) = transact(db, act)? {
            return Ok(outcome);
        }
        ensure!(
            started.elapsed() < BUSY_DEADLINE,
            "the controllers' state keeps changing while this command is planned; try again when they have settled"
        );
    }
}

/// Returns how many rows changed.
fn execute(db: &Db, sql: &str, values: impl Params) -> Result<usize> {
    Ok(db.prepare_cached(sql)?.execute(values)?)
}

type Read<T> = fn(&Row<'_>) -> rusqlite::Result<T>;

fn query_one<T>(db: &Db, sql: &str, values: impl Params, read: Read<T>) -> Result<Option<T>> {
    Ok(db.prepare_cached(sql)?.query_row(values, read).optional()?)
}

fn query_all<T>(db: &Db, sql: &str, values: impl Params, read: Read<T>) -> Result<Vec<T>> {
    let mut statement = db.prepare_cached(sql)?;
    let rows = statement.query_map(values, read)?;
    Ok(rows.collect::<rusqlite::Result<_>>()?)
}
