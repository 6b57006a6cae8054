//! What is known of each machine that the cluster file lists, or once did.

use anyhow::Result;
use rusqlite::{Row, params};
use serde::{Deserialize, Serialize};

use glowplug_cluster::etcd_copy::{EtcdCopy, EtcdEvent};
use glowplug_cluster::lifecycle::{BootOffer, CLOCK_SLACK_SECONDS, Event, State, WINDOW_SECONDS};

use super::columns::{Json, Word};
use super::{Db, execute, node_status, query_all, query_one};

/// What the cluster file says about a machine.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Listing {
    /// The machine's position in the cluster file, or None if the file no longer lists it.
    pub position: Option<u32>,
    pub name: String,
    pub mac: String,
    pub domain: String,
    pub is_controller: bool,
    pub admission: String,
    /// The machine's installer cannot detect a finished install, so it erases the disk at every
    /// boot.
    pub always_erases: bool,
}

/// The outcome of the first run of `glowplug node` with the admitted key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum FirstRun {
    Awaited,
    Failed,
    Succeeded,
}

#[derive(Clone)]
pub struct Record {
    pub id: i64,
    pub listing: Listing,
    /// The lifecycle state as it is stored, without regard to deadlines. Only `apply` writes it.
    state: State,
    etcd: EtcdCopy,
    pub first_run: FirstRun,
    /// The digest of the endorsement key of the TPM that the machine was approved with.
    pub tpm: Option<String>,
    /// The machine was last heard at this time or, if it `is_polling`, up to two minutes or so
    /// later. It is never too late, so the guard can rely on it.
    pub heard_at: Option<i64>,
    /// Whether the running server found, at its last heartbeat or since, that the machine polls.
    pub is_polling: bool,
    /// The last problem that the node reported, or why the machine's install is blocked.
    pub problem: Option<String>,
}

impl Record {
    pub fn state(&self, now: i64) -> State {
        self.state.clone().at(now)
    }

    pub fn etcd(&self) -> EtcdCopy {
        self.etcd
    }

    pub fn is_listed(&self) -> bool {
        self.listing.position.is_some()
    }

    pub fn is_enrolled(&self) -> bool {
        self.state == State::Enrolled
    }

    pub fn is_retired(&self) -> bool {
        matches!(self.state, State::Retired { .. })
    }

    /// Whether a reinstall is stored, even one whose deadline has passed.
    pub fn has_stored_reinstall(&self) -> bool {
        matches!(self.state, State::Reinstalling(_))
    }

    pub fn boots_from_disk(&self, now: i64) -> bool {
        self.state(now).offer(self.listing.always_erases) == BootOffer::Disk
    }
}

const SELECT: &str =
    "SELECT id, position, name, mac, domain, is_controller, admission, always_erases,
    lifecycle, etcd, first_run, tpm,
    iif(is_polling, max(heard_at, (SELECT polled_at FROM heartbeat)), heard_at),
    problem, is_polling AND heard_at IS NOT NULL FROM machines";

fn read(row: &Row<'_>) -> rusqlite::Result<Record> {
    Ok(Record {
        id: row.get(0)?,
        listing: Listing {
            position: row.get(1)?,
            name: row.get(2)?,
            mac: row.get(3)?,
            domain: row.get(4)?,
            is_controller: row.get(5)?,
            admission: row.get(6)?,
            always_erases: row.get(7)?,
        },
        state: row.get::<_, Json<_>>(8)?.0,
        etcd: row.get::<_, Word<_>>(9)?.0,
        first_run: row.get::<_, Word<_>>(10)?.0,
        tpm: row.get(11)?,
        heard_at: row.get(12)?,
        problem: row.get(13)?,
        is_polling: row.get(14)?,
    })
}

pub fn get(db: &Db, id: i64) -> Result<Record> {
    let mut statement = db.prepare_cached(&format!("{SELECT} WHERE id = ?"))?;
    Ok(statement.query_row([id], read)?)
}

pub fn with_mac(db: &Db, mac: &str) -> Result<Vec<Record>> {
    query_all(db, &format!("{SELECT} WHERE mac = ?"), [mac], read)
}

/// Returns the machines that have left the cluster file, and then the others in the file's order.
pub fn every(db: &Db) -> Result<Vec<Record>> {
    query_all(db, &format!("{SELECT} ORDER BY position, id"), [], read)
}

/// Returns the machines that are controllers in the cluster file, or may be running as controllers.
pub fn controllers(db: &Db) -> Result<Vec<Record>> {
    let sql = format!(
        "{SELECT} WHERE id IN (SELECT id FROM machines WHERE is_controller OR etcd != 'absent'
            UNION SELECT machine FROM standings WHERE identity ->> 'is_controller') ORDER BY position, id"
    );
    query_all(db, &sql, [], read)
}

/// Returns the machines on which a system of this cluster is installed, or once was.
pub fn installed(db: &Db) -> Result<Vec<Record>> {
    query_all(
        db,
        &format!("{SELECT} WHERE lifecycle ->> 'state' != 'listed' ORDER BY position, id"),
        [],
        read,
    )
}

/// Returns the machines whose stored state has a deadline that has passed.
pub fn overdue(db: &Db, now: i64) -> Result<Vec<Record>> {
    let sql =
        format!("{SELECT} WHERE opened_at != 0 AND (opened_at <= ?1 - ?2 OR opened_at > ?1 + ?3)");
    let limits = [now, WINDOW_SECONDS, CLOCK_SLACK_SECONDS];
    query_all(db, &sql, limits, read)
}

/// Applies an event to the machine's lifecycle, and returns the state before and after.
pub fn apply(db: &Db, id: i64, event: Event, now: i64) -> Result<(State, State)> {
    let record = get(db, id)?;
    let before = record.state(now);
    let is_installed = matches!(event, Event::InstallFinished | Event::KeyAdmitted);
    let has_new_disk = matches!(
        (&before, &event),
        (State::Reinstalling(_), Event::InstallFinished)
    );
    let after = before.clone().apply(event, now);
    let sql = "UPDATE machines SET lifecycle = ?, opened_at = ? WHERE id = ?";
    execute(
        db,
        sql,
        params![Json(&after), after.window().unwrap_or(0), id],
    )?;
    if record.has_stored_reinstall() && !matches!(after, State::Reinstalling(_)) {
        node_status::end_install(db, id, !is_installed)?;
    }
    if has_new_disk {
        apply_to_etcd(db, id, EtcdEvent::DiskReplaced)?;
    }
    Ok((before, after))
}

pub fn apply_to_etcd(db: &Db, id: i64, event: EtcdEvent) -> Result<()> {
    let sql = "UPDATE machines SET etcd = ?2 WHERE id = ?1 AND etcd != ?2";
    execute(db, sql, params![id, Word(get(db, id)?.etcd.apply(event))]).map(drop)
}

/// Returns the ids of the machines that are stored as polling.
pub fn polling(db: &Db) -> Result<Vec<i64>> {
    let sql = "SELECT id FROM machines WHERE is_polling";
    query_all(db, sql, [], |row| row.get(0))
}

/// Stores the record, except for its lifecycle state and its etcd state.
pub fn save(db: &Db, record: &Record) -> Result<()> {
    let sql = "UPDATE machines SET position = ?, name = ?, mac = ?, domain = ?, is_controller = ?,
        admission = ?, always_erases = ?, first_run = ?, tpm = ?, heard_at = ?, problem = ?,
        is_polling = ? WHERE id = ?";
    let listing = &record.listing;
    let values = params![
        listing.position,
        listing.name,
        listing.mac,
        listing.domain,
        listing.is_controller,
        listing.admission,
        listing.always_erases,
        Word(record.first_run),
        record.tpm,
        record.heard_at,
        record.problem,
        record.is_polling,
        record.id
    ];
    execute(db, sql, values).map(drop)
}

pub fn change(db: &Db, id: i64, change: impl FnOnce(&mut Record)) -> Result<()> {
    let mut record = get(db, id)?;
    change(&mut record);
    save(db, &record)
}

/// Adds a machine and returns its id. If `window` is given, the enrolment window opens at that
/// time.
pub fn add(db: &Db, listing: Listing, window: Option<i64>) -> Result<i64> {
    let sql = "INSERT INTO machines (name, mac, domain, is_controller, admission, always_erases, settings, opened_at, lifecycle)
        VALUES ('', '', '', 0, '', 0, '', ?, ?)";
    execute(
        db,
        sql,
        params![window.unwrap_or(0), Json(State::listed(window))],
    )?;
    let id = db.last_insert_rowid();
    change(db, id, |record| record.listing = listing).map(|()| id)
}

/// Returns the machine's node.yaml.
pub fn settings(db: &Db, id: i64) -> Result<String> {
    let sql = "SELECT settings FROM machines WHERE id = ?";
    Ok(query_one(db, sql, [id], |row| row.get(0))?.unwrap_or_default())
}

pub fn set_settings(db: &Db, id: i64, settings: &str) -> Result<()> {
    let sql = "UPDATE machines SET settings = ?2 WHERE id = ?1 AND settings != ?2";
    execute(db, sql, params![id, settings]).map(drop)
}
