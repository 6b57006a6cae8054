//! What installers have reported, by MAC address. Every field has a size limit, because anyone can
//! send a report.

use std::collections::HashMap;

use anyhow::Result;
use rusqlite::{Row, params};

use glowplug_base::text;
use glowplug_installer::install::hardware::Hardware;
use glowplug_installer::install::report::{MAX_DETAIL_CHARS, MAX_LINE_CHARS, Phase, Report};

use super::{Db, execute, query_all, query_one};

const MAX_LOG_BYTES: usize = 16 << 10;
const PHASES: [(Phase, &str); 6] = [
    (Phase::Installing, "installing"),
    (Phase::Installed, "installed"),
    (Phase::Failed, "failed"),
    (Phase::Occupied, "occupied"),
    (Phase::Untouched, "untouched"),
    (Phase::Wiped, "wiped"),
];

/// The latest report of the latest installer run.
#[derive(Clone, Default)]
pub struct Install {
    pub run: String,
    pub phase: Phase,
    pub detail: String,
    pub percent: Option<u8>,
    pub at: i64,
    pub line_count: u32,
}

const SELECT: &str = "SELECT mac, run, phase, detail, percent, at, line_count FROM installs";

fn read(row: &Row<'_>) -> rusqlite::Result<(String, Install)> {
    let name = row.get_ref(2)?.as_str()?;
    let phase = PHASES.iter().find(|(_, stored_name)| *stored_name == name);
    let install = Install {
        run: row.get(1)?,
        phase: phase.map_or(Phase::Failed, |(phase, _)| *phase),
        detail: row.get(3)?,
        percent: row.get(4)?,
        at: row.get(5)?,
        line_count: row.get(6)?,
    };
    Ok((row.get(0)?, install))
}

pub fn get(db: &Db, mac: &str) -> Result<Option<Install>> {
    let row = query_one(db, &format!("{SELECT} WHERE mac = ?"), [mac], read)?;
    Ok(row.map(|(_, install)| install))
}

pub fn every(db: &Db) -> Result<HashMap<String, Install>> {
    Ok(query_all(db, SELECT, [], read)?.into_iter().collect())
}

/// Stores a report. `earlier` is the previous report of the same run.
pub fn save(db: &Db, mac: &str, report: Report, earlier: Option<&Install>) -> Result<()> {
    let seen = earlier.map_or(0, |earlier| earlier.line_count);
    // An installer sends a report again if the response was lost, so some lines may be repeats.
    let repeated = seen.saturating_sub(report.offset) as usize;
    let lines = report.lines.get(repeated..).unwrap_or_default();
    if earlier.is_none() || !lines.is_empty() {
        let mut log = earlier.map_or(Ok(String::new()), |_| log(db, mac))?;
        log.extend(
            lines
                .iter()
                .map(|line| text::shorten(line, MAX_LINE_CHARS) + "\n"),
        );
        let mut starts = log.match_indices('\n').map(|(index, _)| index + 1);
        let start = match log.len().checked_sub(MAX_LOG_BYTES) {
            Some(excess) => starts.find(|&start| start >= excess).unwrap_or(log.len()),
            None => 0,
        };
        execute(
            db,
            "REPLACE INTO install_logs VALUES (?, ?)",
            [mac, &log[start..]],
        )?;
    }
    if let Some(mut hardware) = report.hardware {
        let known = self::hardware(db, mac)?.and_then(|known| known.tpm_ek_sha256);
        hardware.tpm_ek_sha256 = hardware.tpm_ek_sha256.or(known);
        let json = serde_json::to_string(&hardware)?;
        execute(db, "REPLACE INTO hardware VALUES (?, ?)", [mac, &json])?;
    }
    let values = params![
        mac,
        report.run,
        PHASES
            .iter()
            .find(|(phase, _)| *phase == report.phase)
            .map(|(_, name)| name),
        text::shorten_lines(&report.detail, MAX_DETAIL_CHARS),
        report.percent.map(|percent| percent.min(100)),
        text::unix_now(),
        seen.max(report.offset.saturating_add(report.lines.len() as u32)),
    ];
    execute(
        db,
        "REPLACE INTO installs VALUES (?, ?, ?, ?, ?, ?, ?)",
        values,
    )
    .map(drop)
}

pub fn log(db: &Db, mac: &str) -> Result<String> {
    let sql = "SELECT log FROM install_logs WHERE mac = ?";
    Ok(query_one(db, sql, [mac], |row| row.get(0))?.unwrap_or_default())
}

pub fn hardware(db: &Db, mac: &str) -> Result<Option<Hardware>> {
    let json: Option<String> = query_one(
        db,
        "SELECT json FROM hardware WHERE mac = ?",
        [mac],
        |row| row.get(0),
    )?;
    Ok(json.and_then(|json| serde_json::from_str(&json).ok()))
}

/// Deletes the latest report, but keeps the machine's hardware and log.
pub fn forget_run(db: &Db, mac: &str) -> Result<()> {
    execute(db, "DELETE FROM installs WHERE mac = ?", [mac]).map(drop)
}

pub fn forget(db: &Db, mac: &str) -> Result<()> {
    execute(db, "DELETE FROM install_logs WHERE mac = ?", [mac])?;
    execute(db, "DELETE FROM hardware WHERE mac = ?", [mac])?;
    forget_run(db, mac)
}
