//! What each node last reported about its health.

use std::collections::HashMap;

use anyhow::Result;
use rusqlite::params;

use glowplug_cluster::protocol::HealthReport;

use super::columns::Json;
use super::{Db, execute, query_all, query_one};

const SELECT: &str = "SELECT machine, report FROM health_reports";

fn read(row: &rusqlite::Row<'_>) -> rusqlite::Result<(i64, HealthReport)> {
    Ok((row.get(0)?, row.get::<_, Json<_>>(1)?.0))
}

/// Returns None if the node's glowplug does not report its health.
pub fn get(db: &Db, machine: i64) -> Result<Option<HealthReport>> {
    let row = query_one(db, &format!("{SELECT} WHERE machine = ?"), [machine], read)?;
    Ok(row.map(|(_, report)| report))
}

pub fn every(db: &Db) -> Result<HashMap<i64, HealthReport>> {
    Ok(query_all(db, SELECT, [], read)?.into_iter().collect())
}

pub fn set(db: &Db, machine: i64, report: Option<&HealthReport>) -> Result<()> {
    let Some(report) = report else {
        return execute(
            db,
            "DELETE FROM health_reports WHERE machine = ?",
            [machine],
        )
        .map(drop);
    };
    let sql = "INSERT INTO health_reports VALUES (?1, ?2)
        ON CONFLICT DO UPDATE SET report = ?2 WHERE report != ?2";
    execute(db, sql, params![machine, Json(report)]).map(drop)
}
