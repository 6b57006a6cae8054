//! What is known of each machine that the cluster file lists, or once did.

use anyhow::{Result, bail};
use rusqlite::{Row, params};

use super::{Db, all, execute, one};
use crate::kube::names::Mac;
use crate::text;

/// How long a reinstall, and admission by address, stay open.
pub const OPEN_SECONDS: i64 = 86_400;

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

#[derive(Clone, Default)]
pub struct Record {
    pub id: i64,
    pub listing: Listing,
    pub opened_at: i64,
    pub retired_at: Option<i64>,
    pub is_installed: bool,
    /// It still runs the system that it had when its cluster was imported.
    pub is_imported: bool,
    /// `reinstall` says whether it still holds.
    pub install_id: Option<String>,
    pub booted_at: Option<i64>,
    pub heard_at: Option<i64>,
    pub problem: Option<String>,
}

impl Record {
    /// A clock that was set back does not make the day longer.
    pub fn is_open(&self, now: i64) -> bool {
        (-300..OPEN_SECONDS).contains(&(now - self.opened_at))
    }

    /// The install id of a reinstall that is in force.
    pub fn reinstall(&self, now: i64) -> Option<&str> {
        self.install_id.as_deref().filter(|_| self.is_open(now))
    }

    pub fn role(&self) -> &'static str {
        if self.listing.is_controller {
            "controller"
        } else {
            "worker"
        }
    }
}

const SELECT: &str =
    "SELECT id, position, name, mac, domain, is_controller, admission, always_erases,
    opened_at, retired_at, is_installed, install_id, booted_at, heard_at, problem,
    is_imported FROM machines";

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
        opened_at: row.get(8)?,
        retired_at: row.get(9)?,
        is_installed: row.get(10)?,
        install_id: row.get(11)?,
        booted_at: row.get(12)?,
        heard_at: row.get(13)?,
        problem: row.get(14)?,
        is_imported: row.get(15)?,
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

/// By its name, domain or MAC address, as an operator types it. A listed one comes first.
pub fn find(db: &Db, written: &str) -> Result<Option<Record>> {
    let word = written.trim().to_lowercase();
    let mac = word.parse::<Mac>().map(|mac| mac.to_string()).ok();
    let sql = format!(
        "{SELECT} WHERE name = ?1 OR domain = ?1 OR mac = ?2 ORDER BY position IS NULL, name != ?1, id DESC"
    );
    one(db, &sql, params![word, mac], read)
}

/// As `find`, but it must be in the cluster file.
pub fn listed(db: &Db, written: &str) -> Result<Record> {
    if let Some(record) = find(db, written)?.filter(|own| own.listing.position.is_some()) {
        return Ok(record);
    }
    let sql = "SELECT name FROM machines WHERE position IS NOT NULL";
    let names: Vec<String> = all(db, sql, [], |row| row.get(0))?;
    let hint = match text::closest(written, names.iter().map(String::as_str)) {
        Some(name) => format!("did you mean {name}?"),
        None => "glowplug-server machines lists them".to_owned(),
    };
    bail!(
        "the cluster file has no machine {:?}; {hint}",
        text::excerpt(written)
    )
}

/// Stores all but its settings.
pub fn save(db: &Db, record: &Record) -> Result<()> {
    let sql = "UPDATE machines SET position = ?, name = ?, mac = ?, domain = ?, is_controller = ?,
        admission = ?, always_erases = ?, opened_at = ?, retired_at = ?, is_installed = ?,
        install_id = ?, booted_at = ?, heard_at = ?, problem = ?, is_imported = ? WHERE id = ?";
    let own = &record.listing;
    let values = params![
        own.position,
        own.name,
        own.mac,
        own.domain,
        own.is_controller,
        own.admission,
        own.always_erases,
        record.opened_at,
        record.retired_at,
        record.is_installed,
        record.install_id,
        record.booted_at,
        record.heard_at,
        record.problem,
        record.is_imported,
        record.id
    ];
    execute(db, sql, values).map(drop)
}

/// Every machine has a system on its disk, and no address admits a key until a reinstall.
pub fn mark_imported(db: &Db) -> Result<()> {
    let sql = "UPDATE machines SET is_imported = 1, is_installed = 1, opened_at = 0";
    execute(db, sql, []).map(drop)
}

pub fn change(db: &Db, id: i64, change: impl FnOnce(&mut Record)) -> Result<()> {
    let mut record = get(db, id)?;
    change(&mut record);
    save(db, &record)
}

/// An empty row, for `save` to fill.
pub fn add(db: &Db) -> Result<i64> {
    let sql = "INSERT INTO machines (name, mac, domain, is_controller, admission, always_erases, settings, opened_at)
        VALUES ('', '', '', 0, '', 0, '', 0)";
    execute(db, sql, [])?;
    Ok(db.last_insert_rowid())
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

/// Also closes admission by address, since the backup cannot know who has enrolled after it.
pub fn cancel_reinstalls(db: &Db) -> Result<usize> {
    execute(db, "UPDATE machines SET opened_at = 0", [])?;
    let sql = "UPDATE machines SET install_id = NULL WHERE install_id IS NOT NULL";
    execute(db, sql, [])
}
