//! Diagnostic requests on their way from an operator's command to a node, and the answers on their
//! way back.

use anyhow::{Context, Result};
use rusqlite::params;

use glowplug_cluster::diagnostics::{Diagnostic, DiagnosticAnswer, DiagnosticRequest};
use glowplug_cluster::node_task::NodeTask;

use super::columns::Json;
use super::{Db, execute, query_all, query_one};

/// A command that still waits renews its request, so an older one was left by a command that was killed.
const LIFETIME_SECONDS: i64 = 240;
const IS_UNDELIVERED: &str = "machine = ?1 AND NOT is_delivered AND abs(?2 - asked_at) < ?3";

pub enum RequestState {
    Undelivered,
    Delivered,
    Answered(DiagnosticAnswer),
}

pub fn add(db: &Db, machine: i64, request: &DiagnosticRequest, now: i64) -> Result<()> {
    let sql = "INSERT INTO diagnostics (id, machine, asked_at, request) VALUES (?, ?, ?, ?)";
    execute(db, sql, params![request.id, machine, now, Json(request)]).map(drop)
}

pub fn renew(db: &Db, id: &str, now: i64) -> Result<()> {
    let sql = "UPDATE diagnostics SET asked_at = ?2 WHERE id = ?1 AND abs(?2 - asked_at) > ?3";
    execute(db, sql, params![id, now, LIFETIME_SECONDS / 4]).map(drop)
}

/// Returns the tasks that the machine has been given, and has not answered.
pub fn open_tasks(db: &Db, machine: i64) -> Result<Vec<NodeTask>> {
    let sql =
        "SELECT request FROM diagnostics WHERE machine = ? AND is_delivered AND answer IS NULL";
    let requests = query_all(db, sql, [machine], |row| Ok(row.get::<_, Json<_>>(0)?.0))?;
    let task = |request: DiagnosticRequest| match request.diagnostic {
        Diagnostic::Task { task } => Some(*task),
        _ => None,
    };
    Ok(requests.into_iter().filter_map(task).collect())
}

pub fn count_unanswered(db: &Db, machine: i64) -> Result<u32> {
    let sql = "SELECT count(*) FROM diagnostics WHERE machine = ? AND answer IS NULL";
    Ok(query_one(db, sql, [machine], |row| row.get(0))?.unwrap_or_default())
}

pub fn has_undelivered(db: &Db, machine: i64, now: i64) -> Result<bool> {
    let sql = format!("SELECT 1 FROM diagnostics WHERE {IS_UNDELIVERED}");
    Ok(query_one(db, &sql, [machine, now, LIFETIME_SECONDS], |_| Ok(()))?.is_some())
}

/// Returns the machine's new requests, and marks them as delivered.
pub fn deliver(db: &Db, machine: i64, now: i64) -> Result<Vec<DiagnosticRequest>> {
    let sql =
        format!("UPDATE diagnostics SET is_delivered = 1 WHERE {IS_UNDELIVERED} RETURNING request");
    query_all(db, &sql, [machine, now, LIFETIME_SECONDS], |row| {
        Ok(row.get::<_, Json<_>>(0)?.0)
    })
}

/// Stores the answer, if it is the first one to a request that was made of this machine.
pub fn answer(db: &Db, machine: i64, answer: &DiagnosticAnswer) -> Result<()> {
    let sql = "UPDATE diagnostics SET answer = ? WHERE id = ? AND machine = ? AND answer IS NULL";
    execute(db, sql, params![Json(answer), answer.id, machine]).map(drop)
}

pub fn state(db: &Db, id: &str) -> Result<RequestState> {
    let sql = "SELECT is_delivered, answer FROM diagnostics WHERE id = ?";
    let state = query_one(db, sql, [id], |row| {
        Ok(match (row.get(0)?, row.get::<_, Json<_>>(1)?.0) {
            (_, Some(answer)) => RequestState::Answered(answer),
            (true, None) => RequestState::Delivered,
            (false, None) => RequestState::Undelivered,
        })
    });
    state?.context("the request has expired; try again")
}

pub fn remove(db: &Db, id: &str) -> Result<()> {
    execute(db, "DELETE FROM diagnostics WHERE id = ?", [id]).map(drop)
}

pub fn remove_expired(db: &Db, now: i64) -> Result<()> {
    let sql = "DELETE FROM diagnostics WHERE abs(? - asked_at) >= ?";
    execute(db, sql, [now, LIFETIME_SECONDS]).map(drop)
}

pub fn forget_all(db: &Db) -> Result<()> {
    execute(db, "DELETE FROM diagnostics", []).map(drop)
}
