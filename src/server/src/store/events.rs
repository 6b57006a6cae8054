//! The record of what happened to each machine.

use anyhow::Result;
use rusqlite::{Row, params};
use serde::Serialize;

use glowplug_base::text;

use super::{Db, all, execute, one};

/// Where an event concerns no listed machine.
pub const NO_MACHINE: i64 = 0;
/// Of each kind that a machine can cause at will, for each machine.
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
    Install,
    Node,
    Rollout,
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
            Self::Install => "install",
            Self::Node => "node",
            Self::Rollout => "rollout",
        }
    }
}

#[derive(Serialize)]
pub struct Event {
    #[serde(skip)]
    pub id: i64,
    /// Of the last time that it happened.
    pub time: String,
    pub machine: Option<String>,
    pub kind: String,
    pub text: String,
    pub times: u32,
}

/// The same thing again only adds to a count.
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

/// An operator's, with who gave it.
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
    all(db, &sql, [machine], read)
}

pub fn after(db: &Db, id: i64) -> Result<Vec<Event>> {
    let sql = format!("{SELECT} WHERE events.id > ? ORDER BY events.id");
    all(db, &sql, [id], read)
}

pub fn last_id(db: &Db) -> Result<i64> {
    let sql = "SELECT id FROM events ORDER BY id DESC LIMIT 1";
    Ok(one(db, sql, [], |row| row.get(0))?.unwrap_or_default())
}
