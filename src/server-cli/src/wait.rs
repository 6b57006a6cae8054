//! `glowplug-server wait`.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use tracing::info;

use glowplug_base::failure::Failure::{self, Failed, Refused};
use glowplug_base::sys::wait;
use glowplug_base::text;
use glowplug_cli::output::print;
use glowplug_server::health::{self, Health};
use glowplug_server::overview::{self, Row, State};
use glowplug_server::store::directory::Directory;
use glowplug_server::store::{Db, Folder, cluster_facts, machines};

use super::approve::Prompt;
use super::show;

const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// How long to wait for a server that has just been started to load its cluster file.
const START_TIMEOUT: Duration = Duration::from_secs(30);
/// With more machines than this, the initial state is printed only for those that need attention.
const MAX_LISTED: usize = 20;

#[derive(clap::Args)]
pub struct WaitArgs {
    /// The machines' names, domains or MAC addresses [default: every machine that is not retired]
    names: Vec<String>,
    /// Also wait until each machine reports that its Node is Ready
    #[arg(long)]
    ready: bool,
    /// How long to wait before failing
    #[arg(long, value_name = "SECONDS", default_value_t = 3600)]
    timeout: u32,
}

pub fn run(args: &WaitArgs, folder: &Folder) -> Result<(), Failure> {
    let timeout = Duration::from_secs(args.timeout.into());
    let deadline = Instant::now() + timeout;
    let open = || {
        folder
            .open()
            .and_then(|db| cluster_facts::name(&db).map(|_| db))
    };
    // Do not wait if this user cannot access the folder, because waiting would not help.
    if open().is_err() && folder.database().try_exists().is_ok() {
        info!("waiting for a server to start on {}", folder.0.display());
        wait::until(timeout.min(START_TIMEOUT), || open().is_ok());
    }
    let mut db = open().map_err(Refused)?;
    // A machine that was just added is known only after the reload. If the edit is refused, the
    // loop reports that.
    let _ = glowplug_server::inputs::await_loaded(&db, folder);
    let (mut printed, mut problems) = (HashMap::new(), Vec::new());
    let mut printed_reasons = HashMap::new();
    let mut prompt = Prompt::on_terminal();
    loop {
        let rows = selected_rows(&db, folder, &args.names).map_err(Refused)?;
        show::warn_of_problems(&db, folder, &mut problems).map_err(Failed)?;
        log_changes(&rows, &mut printed);
        if let Some(prompt) = &mut prompt {
            prompt.offer(&mut db, &rows, deadline).map_err(Failed)?;
        }
        let not_ready = match args.ready {
            true => reasons_not_ready(&db, folder).map_err(Failed)?,
            false => HashMap::new(),
        };
        if args.ready {
            log_readiness(&rows, &not_ready, &mut printed_reasons);
        }
        let unfinished_line = |row: &Row| match row.has_certificates {
            true => Some(format!("\n  {}: {}", row.name, not_ready.get(&row.name)?)),
            false => Some(format!("\n  {}", line(row))),
        };
        let unfinished: Vec<_> = rows.iter().filter_map(unfinished_line).collect();
        let (goal, shortfall) = match args.ready {
            true => ("ready", "are not ready"),
            false => (
                "enrolled",
                "are not enrolled or do not have their certificates",
            ),
        };
        if unfinished.is_empty() {
            print(format_args!("{} machine(s) {goal}\n", rows.len()));
            return Ok(());
        }
        if Instant::now() >= deadline || rows.iter().any(|row| row.state == State::Retired) {
            return Err(Failed(anyhow!(
                "{} of {} machine(s) {shortfall}:{}",
                unfinished.len(),
                rows.len(),
                unfinished.concat()
            )));
        }
        std::thread::sleep(POLL_INTERVAL);
    }
}

fn selected_rows(db: &Db, folder: &Folder, names: &[String]) -> Result<Vec<Row>> {
    let directory = Directory::load(db)?;
    let named = directory.each(names, Directory::listed)?;
    let named: HashSet<_> = named
        .iter()
        .map(|record| (&record.listing.name, &record.listing.mac))
        .collect();
    let mut rows = overview::rows(db, folder, text::unix_now())?;
    rows.retain(|row| match named.is_empty() {
        true => !matches!(row.state, State::Unknown | State::Retired),
        false => named.contains(&(&row.name, &row.mac)),
    });
    Ok(rows)
}

/// Returns, by name, why each listed machine does not count as ready. A report counts only while a
/// running server is hearing from the machine.
fn reasons_not_ready(db: &Db, folder: &Folder) -> Result<HashMap<String, String>> {
    let db = &*db.unchecked_transaction()?;
    let (mut healths, has_server) = (health::every(db, text::unix_now())?, folder.is_claimed());
    let with_reason = |record: machines::Record| {
        let health = healths.remove(&record.id).filter(|_| record.is_listed())?;
        let reason = match health.health {
            Some(Health::Ready) if has_server && record.is_polling => return None,
            Some(Health::Ready) => "it was ready, but the server is not hearing from it".to_owned(),
            _ => health.health_reason.unwrap_or_default(),
        };
        Some((record.listing.name, reason))
    };
    Ok(machines::every(db)?
        .into_iter()
        .filter_map(with_reason)
        .collect())
}

/// Logs a line when an enrolled machine becomes ready, or has a new reason not to be.
fn log_readiness(
    rows: &[Row],
    not_ready: &HashMap<String, String>,
    printed: &mut HashMap<String, Option<String>>,
) {
    for row in rows.iter().filter(|row| row.has_certificates) {
        let reason = not_ready.get(&row.name);
        match (printed.insert(row.name.clone(), reason.cloned()), reason) {
            (Some(earlier), _) if earlier.as_ref() == reason => {}
            (_, Some(reason)) => info!("{}: not ready: {reason}", row.name),
            (Some(_), None) => info!("{}: ready", row.name),
            (None, None) => {}
        }
    }
}

fn line(row: &Row) -> String {
    format!(
        "{}: {}: {}",
        row.name,
        row.state.name(),
        text::shorten(&show::detail(row), 1000)
    )
}

/// Logs a line when a machine changes state, completes another quarter of its install, or has a new
/// problem.
fn log_changes(rows: &[Row], printed: &mut HashMap<String, String>) {
    for row in rows {
        let quarter = row.percent.map(|percent| percent / 25);
        let cause = row.needs_attention.then_some(&row.detail);
        let status = format!("{:?} {quarter:?} {cause:?}", row.state);
        let should_log = match printed.insert(row.name.clone(), status.clone()) {
            Some(earlier) => earlier != status,
            None => {
                row.needs_attention || (rows.len() <= MAX_LISTED && row.state != State::Enrolled)
            }
        };
        if should_log {
            info!("{}", line(row));
        }
    }
}
