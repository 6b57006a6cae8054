//! `logs` and `doctor`: asks a node for a diagnostic through the running server, and waits for the
//! answer.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use tracing::warn;

use glowplug_base::failure::Failure::{self, Failed, Refused};
use glowplug_base::text;
use glowplug_cluster::diagnostics::{
    Diagnostic, DiagnosticAnswer, DiagnosticRequest, PROGRAM_TIMEOUT, check_unit,
};
use glowplug_cluster::node_task::NodeTask;

use super::health::{self, Health};
use super::heartbeat;
use super::store::diagnostics::{self, RequestState};
use super::store::directory::Directory;
use super::store::machines::{self, Record};
use super::store::{self, Db, Folder, events, health_reports};

const MAX_UNANSWERED: u32 = 8;
/// How long a node may take to send an answer once it has it.
const SEND_TIMEOUT: Duration = Duration::from_secs(20);
const CHECK_INTERVAL: Duration = Duration::from_millis(100);

pub fn ask(
    folder: &Folder,
    name: &str,
    diagnostic: Diagnostic,
) -> Result<DiagnosticAnswer, Failure> {
    let request = DiagnosticRequest {
        id: uuid::Uuid::new_v4().to_string(),
        diagnostic,
    };
    let mut db = folder.open().map_err(Refused)?;
    let submit = |db: &Db| submit(db, folder, name, &request, text::unix_now());
    let record = store::transact(&mut db, submit).map_err(Refused)?;
    let answer = await_answer(&db, folder, &record, &request.id, PROGRAM_TIMEOUT);
    // If this fails, the server removes the request once it has expired.
    let _ = diagnostics::remove(&db, &request.id);
    answer.map_err(Failed)
}

/// Has a node carry out a task, and returns its answer. The job that it is for has its own events.
pub fn run_task(
    db: &Db,
    folder: &Folder,
    node: &Record,
    task: &NodeTask,
) -> Result<DiagnosticAnswer> {
    let request = DiagnosticRequest {
        id: uuid::Uuid::new_v4().to_string(),
        diagnostic: Diagnostic::Task {
            task: task.clone().into(),
        },
    };
    diagnostics::add(db, node.id, &request, text::unix_now())?;
    let answer = await_answer(db, folder, node, &request.id, task.timeout());
    diagnostics::remove(db, &request.id).and(answer)
}

/// Like `run_task`, but returns only the output, and fails if the task did.
pub fn task_output(db: &Db, folder: &Folder, node: &Record, task: &NodeTask) -> Result<String> {
    let answer = run_task(db, folder, node, task)?;
    match answer.error {
        Some(error) => bail!("{}: {error}", node.listing.name),
        None => Ok(answer.output),
    }
}

fn submit(
    db: &Db,
    folder: &Folder,
    name: &str,
    request: &DiagnosticRequest,
    now: i64,
) -> Result<Record> {
    let command = match &request.diagnostic {
        Diagnostic::Logs { unit: None, .. } => "logs".to_owned(),
        Diagnostic::Logs {
            unit: Some(unit), ..
        } => check_unit(unit).map(|()| format!("logs -u {unit}"))?,
        Diagnostic::Doctor | Diagnostic::Task { .. } | Diagnostic::Unknown => "doctor".to_owned(),
    };
    let record = Directory::load(db)?.listed(name)?.clone();
    let name = &record.listing.name;
    ensure!(
        record.is_enrolled(),
        "{name} is not enrolled, so it has no connection to the server; for its install log, run {}",
        folder.command(&format!("show {name}"))
    );
    ensure!(
        folder.is_claimed(),
        "no server runs on {}, so {name} cannot be asked; start glowplug-server run",
        folder.0.display()
    );
    ensure!(
        health_reports::get(db, record.id)?.is_some(),
        "{name} runs a glowplug that is too old to answer; upgrade it with {}",
        folder.command(&format!("rollout {name}"))
    );
    diagnostics::remove_expired(db, now)?;
    ensure!(
        diagnostics::count_unanswered(db, record.id)? < MAX_UNANSWERED,
        "{name} has not yet answered {MAX_UNANSWERED} earlier requests; try again in a few minutes"
    );
    diagnostics::add(db, record.id, request, now)?;
    events::command(db, record.id, &command)?;
    Ok(record)
}

fn await_answer(
    db: &Db,
    folder: &Folder,
    record: &Record,
    id: &str,
    timeout: Duration,
) -> Result<DiagnosticAnswer> {
    let name = &record.listing.name;
    // A node that is too busy to poll may still answer.
    if health::of(db, record, text::unix_now())?.health == Some(Health::Unreachable) {
        warn!("{name} is unreachable, and will probably not answer");
    }
    let listed_count = machines::every(db)?
        .into_iter()
        .filter(Record::is_listed)
        .count();
    let delivery_seconds = heartbeat::poll_seconds(listed_count) + heartbeat::LATE_SECONDS;
    let (started, mut delivered_at, mut renewed_at) = (Instant::now(), None, Instant::now());
    loop {
        if renewed_at.elapsed() > SEND_TIMEOUT {
            let now = text::unix_now();
            let health = health::of(db, &machines::get(db, record.id)?, now)?.health;
            ensure!(
                delivered_at.is_none()
                    || health != Some(Health::Unreachable)
                    || timeout <= PROGRAM_TIMEOUT,
                "{name} took the request, and then became unreachable"
            );
            diagnostics::renew(db, id, now)?;
            renewed_at = Instant::now();
        }
        match diagnostics::state(db, id)? {
            RequestState::Answered(answer) => return Ok(answer),
            _ if !folder.is_claimed() => bail!("the server has stopped; start it, and try again"),
            RequestState::Undelivered => ensure!(
                started.elapsed().as_secs() < delivery_seconds as u64,
                "{name} did not contact the server within {delivery_seconds} s; check that it is up and runs glowplug-follow.service"
            ),
            RequestState::Delivered => ensure!(
                delivered_at.get_or_insert_with(Instant::now).elapsed() < timeout + SEND_TIMEOUT,
                "{name} took the request, but did not answer; it may have restarted, so try again"
            ),
        }
        std::thread::sleep(CHECK_INTERVAL);
    }
}
