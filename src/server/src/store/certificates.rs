//! Every certificate that the server has issued.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Context, Result};
use rusqlite::params;
use serde::Serialize;
use x509_parser::prelude::{FromDer, X509Certificate};

use glowplug_base::fetch::pem;
use glowplug_base::pki::leaf;
use glowplug_base::pki::validity::{MAX_CLOCK_ERROR_SECONDS, Validity};
use glowplug_base::text;

use super::events::{self, EventKind};
use super::{Db, execute, query_all, query_one};

/// The limit for one machine. When it is reached, the expired certificates are deleted.
pub const MAX_CERTIFICATES: u32 = 10_000;

pub struct Signed {
    subject: String,
    names: String,
    serial: String,
    pub validity: Validity,
}

impl Signed {
    pub fn read(chain: &str) -> Result<Self> {
        let chain = pem::certificates(chain.as_bytes())?;
        let (_, leaf) = X509Certificate::from_der(&chain[0]).context("reading the certificate")?;
        Ok(Self {
            subject: leaf.subject().to_string(),
            names: Vec::from_iter(leaf::names_of(&leaf)).join(" "),
            serial: leaf.serial.to_str_radix(16),
            validity: Validity::of(&leaf),
        })
    }
}

#[derive(Serialize)]
pub struct Certificate {
    pub subject: String,
    pub names: Vec<String>,
    /// The serial number, in hex.
    pub serial: String,
    pub not_before: String,
    pub not_after: String,
    /// Whether this is the newest certificate with its subject, for the machine's current key.
    pub current: bool,
}

pub fn has_room(db: &Db, machine: i64) -> Result<bool> {
    let sql = "SELECT 1 FROM certificates WHERE machine = ? LIMIT 1 OFFSET ?";
    let is_full = || query_one(db, sql, params![machine, MAX_CERTIFICATES - 1], |_| Ok(()));
    let prune = "DELETE FROM certificates WHERE machine = ? AND not_after < ?";
    Ok(is_full()?.is_none() || execute(db, prune, [machine, text::unix_now()])? > 0)
}

pub fn record(db: &Db, machine: i64, signed: &Signed) -> Result<()> {
    let Signed {
        subject,
        names,
        serial,
        validity,
    } = signed;
    let (from, until) = (validity.not_before, validity.not_after);
    let replace =
        "UPDATE certificates SET is_current = 0 WHERE machine = ? AND subject = ? AND is_current";
    execute(db, replace, params![machine, subject])?;
    let insert = "INSERT INTO certificates VALUES (NULL, ?, ?, ?, ?, ?, ?, 1)";
    execute(
        db,
        insert,
        params![machine, subject, names, serial, from, until],
    )?;
    let text = format!(
        "signed {subject}, serial {serial}, until {}",
        text::date(until)
    );
    events::record(db, machine, EventKind::Signature, &text)
}

/// Returns each machine's certificates that have not expired, oldest first.
pub fn unexpired(db: &Db, now: i64) -> Result<Vec<(i64, Signed)>> {
    let sql = "SELECT machine, subject, names, serial, not_before, not_after
        FROM certificates WHERE not_after > ? ORDER BY id";
    query_all(db, sql, [now], |row| {
        let signed = Signed {
            subject: row.get(1)?,
            names: row.get(2)?,
            serial: row.get(3)?,
            validity: Validity {
                not_before: row.get(4)?,
                not_after: row.get(5)?,
            },
        };
        Ok((row.get(0)?, signed))
    })
}

/// Adds a certificate that this state does not know yet, without making it a current one.
pub fn add_if_unknown(db: &Db, machine: i64, signed: &Signed) -> Result<()> {
    let sql = "INSERT INTO certificates SELECT NULL, ?1, ?2, ?3, ?4, ?5, ?6, 0 WHERE NOT EXISTS
        (SELECT 1 FROM certificates WHERE machine = ?1 AND not_after = ?6 AND serial = ?4)";
    let (from, until) = (signed.validity.not_before, signed.validity.not_after);
    let values = params![
        machine,
        signed.subject,
        signed.names,
        signed.serial,
        from,
        until
    ];
    execute(db, sql, values).map(drop)
}

/// Marks all of the machine's certificates as no longer current. They are still valid, but nobody
/// is warned when they expire.
pub fn mark_superseded(db: &Db, machine: i64) -> Result<()> {
    let sql = "UPDATE certificates SET is_current = 0 WHERE machine = ? AND is_current";
    execute(db, sql, [machine]).map(drop)
}

/// Marks certificates as current again, for a key that is admitted again. These are the newest with
/// each subject since the machine's last admission. A certificate may have been signed some hours
/// after its validity starts.
pub fn mark_current_again(db: &Db, machine: i64) -> Result<()> {
    let sql = "UPDATE certificates SET is_current = 1
        WHERE id IN (SELECT max(id) FROM certificates WHERE machine = ?1 GROUP BY subject)
        AND not_before + ?2 >= (SELECT max(at) FROM events WHERE machine = ?1 AND kind = 'admission')";
    execute(db, sql, [machine, MAX_CLOCK_ERROR_SECONDS]).map(drop)
}

/// Returns the names in those of the machine's certificates that have not expired.
pub fn valid_names(db: &Db, machine: i64, now: i64) -> Result<BTreeSet<String>> {
    let sql = "SELECT DISTINCT names FROM certificates WHERE machine = ? AND not_after > ?";
    let lists: Vec<String> = query_all(db, sql, [machine, now], |row| row.get(0))?;
    let names = lists.iter().flat_map(|list| list.split_whitespace());
    Ok(names.map(str::to_owned).collect())
}

pub fn of(db: &Db, machine: i64) -> Result<Vec<Certificate>> {
    let sql = "SELECT subject, names, serial, not_before, not_after, is_current
        FROM certificates WHERE machine = ? ORDER BY id";
    query_all(db, sql, [machine], |row| {
        let names: String = row.get(1)?;
        Ok(Certificate {
            subject: row.get(0)?,
            names: names.split_whitespace().map(str::to_owned).collect(),
            serial: row.get(2)?,
            not_before: text::date(row.get(3)?),
            not_after: text::date(row.get(4)?),
            current: row.get(5)?,
        })
    })
}

/// Returns, for each machine, the validity of the current certificate that expires first.
pub fn first_to_expire(db: &Db) -> Result<HashMap<i64, Validity>> {
    let sql = "SELECT machine, not_before, min(not_after) FROM certificates WHERE is_current GROUP BY machine";
    let rows = query_all(db, sql, [], |row| {
        let (not_before, not_after) = (row.get(1)?, row.get(2)?);
        Ok((
            row.get(0)?,
            Validity {
                not_before,
                not_after,
            },
        ))
    })?;
    Ok(rows.into_iter().collect())
}

pub fn last_expiry(db: &Db, machine: i64) -> Result<Option<i64>> {
    let sql = "SELECT max(not_after) FROM certificates WHERE machine = ?";
    Ok(query_one(db, sql, [machine], |row| row.get(0))?.flatten())
}

pub fn count(db: &Db) -> Result<i64> {
    let sql = "SELECT id FROM certificates ORDER BY id DESC LIMIT 1";
    Ok(query_one(db, sql, [], |row| row.get(0))?.unwrap_or_default())
}
