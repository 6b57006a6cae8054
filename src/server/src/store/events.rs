//! The record of what happened to each machine.

use anyhow::Result;
use rusqlite::{Row, params};
use serde::Serialize;

use glowplug_base::text;

use super::{Db, execute, query_all, query_one};

/// The machine id of an event that concerns no listed machine.
pub const NO_MACHINE: i64 = 0;
/// How many events of each kind are kept for each machine, since a machine can cause any number.
/// Commands and admissions are kept for ever.
const KEPT: u32 = 200;
const MAX_LETTERS: usize = 600;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum EventKind {
    Command,
    Admission,
    Listing,
    Signature,
    Secret,
    Refusal,
    Boot,
    Install,
    Node,
    Rollout,
    Job,
}

impl EventKind {
    fn name(self) -> &'static str {
        match self {
            Self::Command => "command",
            Self::Admission => "admission",
            Self::Listing => "listing",
            Self::Signature => "signature",
            Self::Secret => "secret",
            Self::Refusal => "refusal",
            Self::Boot => "boot",
            Self::Install => "install",
            Self::Node => "node",
            Self::Rollout => "rollout",
            Self::Job => "job",
        }
    }
}

#[derive(Serialize)]
pub struct Event {
    #[serde(skip)]
    pub id: i64,
    /// When the event last happened.
    pub time: String,
    pub machine: Option<String>,
    pub kind: String,
    pub text: String,
    pub times: u32,
}

/// Records an event. If it repeats the machine's last event of that kind, only the count goes up.
pub fn record(db: &Db, machine: i64, kind: EventKind, text: &str) -> Result<()> {
    let (name, now) = (kind.name(), text::unix_now());
    let text = text::shorten(text, MAX_LETTERS);
    let values = params![machine, name, text, now];
    let is_kept_for_ever = matches!(kind, EventKind::Command | EventKind::Admission);
    let again = "UPDATE events SET at = ?4, times = times + 1 WHERE text = ?3
        AND id = (SELECT max(id) FROM events WHERE machine = ?1 AND kind = ?2)";
    if is_kept_for_ever || execute(db, again, values)? == 0 {
        execute(
            db,
            "INSERT INTO events VALUES (NULL, ?, ?, ?, ?, 1)",
            values,
        )?;
    }
    let trim =
        "DELETE FROM events WHERE machine = ?1 AND kind = ?2 AND id <= (SELECT id FROM events
        WHERE machine = ?1 AND kind = ?2 ORDER BY id DESC LIMIT 1 OFFSET ?3)";
    if !is_kept_for_ever {
        execute(db, trim, params![machine, name, KEPT])?;
    }
    Ok(())
}

/// Records an operator's command, with the user who ran it.
pub fn command(db: &Db, machine: i64, text: &str) -> Result<()> {
    let user =
        std::env::var("SUDO_USER").unwrap_or_else(|_| format!("uid {}", nix::unistd::getuid()));
    record(
        db,
        machine,
        EventKind::Command,
        &format!("{text}, by {user}"),
    )
}

const SELECT: &str = "SELECT events.id, at, name, kind, text, times
    FROM events LEFT JOIN machines ON machines.id = machine";

fn read(row: &Row<'_>) -> rusqlite::Result<Event> {
    Ok(Event {
        id: row.get(0)?,
        time: text::date(row.get(1)?),
        machine: row.get(2)?,
        kind: row.get(3)?,
        text: row.get(4)?,
        times: row.get(5)?,
    })
}

pub fn of(db: &Db, machine: i64) -> Result<Vec<Event>> {
    let sql = format!("{SELECT} WHERE machine = ? ORDER BY at, events.id");
    query_all(db, &sql, [machine], read)
}

pub fn after(db: &Db, id: i64) -> Result<Vec<Event>> {
    let sql = format!("{SELECT} WHERE events.id > ? ORDER BY events.id");
    query_all(db, &sql, [id], read)
}

pub fn last_id(db: &Db) -> Result<i64> {
    let sql = "SELECT id FROM events ORDER BY id DESC LIMIT 1";
    Ok(query_one(db, sql, [], |row| row.get(0))?.unwrap_or_default())
}
