//! What is known of each machine that the cluster file lists, or once did.

use anyhow::Result;
use rusqlite::{Row, params};
use serde::{Deserialize, Serialize};

use glowplug_cluster::etcd_copy::{EtcdCopy, EtcdEvent};
use glowplug_cluster::lifecycle::{BootOffer, CLOCK_SLACK_SECONDS, Event, State, WINDOW_SECONDS};

use super::columns::{Json, Word};
use super::{Db, all, execute, node_status, one};

/// What the cluster file says of it.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Listing {
    /// None if the file no longer has it.
    pub position: Option<u32>,
    pub name: String,
    pub mac: String,
    pub domain: String,
    pub is_controller: bool,
    pub admission: String,
    /// Its installer cannot keep a finished install.
    pub always_erases: bool,
}

/// How the first run of `glowplug node` with the admitted key has ended.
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
    /// As it is stored. Only `apply` writes it.
    state: State,
    etcd: EtcdCopy,
    pub first_run: FirstRun,
    /// The digest of the endorsement key of the TPM that it was approved with.
    pub tpm: Option<String>,
    pub heard_at: Option<i64>,
    /// What its node last said was wrong, or why its install waits.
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

    /// Even one whose deadline has passed.
    pub fn has_stored_reinstall(&self) -> bool {
        matches!(self.state, State::Reinstalling(_))
    }

    pub fn boots_from_disk(&self, now: i64) -> bool {
        self.state(now).offer(self.listing.always_erases) == BootOffer::Disk
    }
}

const SELECT: &str =
    "SELECT id, position, name, mac, domain, is_controller, admission, always_erases,
    lifecycle, etcd, first_run, tpm, heard_at, problem FROM machines";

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
    })
}

pub fn get(db: &Db, id: i64) -> Result<Record> {
    let mut statement = db.prepare_cached(&format!("{SELECT} WHERE id = ?"))?;
    Ok(statement.query_row([id], read)?)
}

/// Those that are not listed, then the others in the file's order.
pub fn every(db: &Db) -> Result<Vec<Record>> {
    all(db, &format!("{SELECT} ORDER BY position, id"), [], read)
}

/// The machines that are controllers in the file, or may be running as one.
pub fn controllers(db: &Db) -> Result<Vec<Record>> {
    let sql = format!(
        "{SELECT} WHERE id IN (SELECT id FROM machines WHERE is_controller OR etcd != 'absent'
            UNION SELECT machine FROM standings WHERE identity ->> 'is_controller') ORDER BY position, id"
    );
    all(db, &sql, [], read)
}

/// The machines that have, or have had, a system of this cluster.
pub fn installed(db: &Db) -> Result<Vec<Record>> {
    all(
        db,
        &format!("{SELECT} WHERE lifecycle ->> 'state' != 'listed'"),
        [],
        read,
    )
}

/// The machines whose stored state has a deadline that has passed.
pub fn overdue(db: &Db, now: i64) -> Result<Vec<Record>> {
    let sql =
        format!("{SELECT} WHERE opened_at != 0 AND (opened_at <= ?1 - ?2 OR opened_at > ?1 + ?3)");
    let limits = [now, WINDOW_SECONDS, CLOCK_SLACK_SECONDS];
    all(db, &sql, limits, read)
}

/// Moves the machine's lifecycle on, and returns its state before and after.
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

/// Stores all but its lifecycle and its settings.
pub fn save(db: &Db, record: &Record) -> Result<()> {
    let sql = "UPDATE machines SET position = ?, name = ?, mac = ?, domain = ?, is_controller = ?,
        admission = ?, always_erases = ?, first_run = ?, tpm = ?, heard_at = ?, problem = ? WHERE id = ?";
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
        record.id
    ];
    execute(db, sql, values).map(drop)
}

pub fn change(db: &Db, id: i64, change: impl FnOnce(&mut Record)) -> Result<()> {
    let mut record = get(db, id)?;
    change(&mut record);
    save(db, &record)
}

/// Returns its id. With a `window`, its address admits a key from that time on.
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

/// Its node.yaml.
pub fn settings(db: &Db, id: i64) -> Result<String> {
    let sql = "SELECT settings FROM machines WHERE id = ?";
    Ok(one(db, sql, [id], |row| row.get(0))?.unwrap_or_default())
}

pub fn set_settings(db: &Db, id: i64, settings: &str) -> Result<()> {
    let sql = "UPDATE machines SET settings = ?2 WHERE id = ?1 AND settings != ?2";
    execute(db, sql, params![id, settings]).map(drop)
}
