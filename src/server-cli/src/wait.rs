//! `glowplug-server wait`.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use tracing::info;

use glowplug_base::failure::Failure::{self, Failed, Refused};
use glowplug_base::sys::wait;
use glowplug_base::text;
use glowplug_cli::output::print;
use glowplug_server::overview::{self, Row, State};
use glowplug_server::store::directory::Directory;
use glowplug_server::store::{Db, Folder, vault};

use super::approve::Prompt;
use super::show;

const INTERVAL: Duration = Duration::from_millis(500);
/// For a server that was started a moment ago to read its file.
const START_DEADLINE: Duration = Duration::from_secs(30);
/// Of a larger fleet, only the machines that move are told.
const MAX_LISTED: usize = 20;

#[derive(clap::Args)]
pub struct WaitArgs {
    /// Names, domains or MAC addresses [default: every machine that is not retired]
    names: Vec<String>,
    /// How long to wait
    #[arg(long, value_name = "SECONDS", default_value_t = 3600)]
    timeout: u32,
}

pub fn run(args: &WaitArgs, folder: &Folder) -> Result<(), Failure> {
    let timeout = Duration::from_secs(args.timeout.into());
    let until = Instant::now() + timeout;
    let open = || {
        folder
            .open()
            .and_then(|db| vault::require(&db, vault::CLUSTER_NAME).map(|_| db))
    };
    // No wait opens a folder that is closed to this user.
    if open().is_err() && folder.database().try_exists().is_ok() {
        info!("waiting for a server to start on {}", folder.0.display());
        wait::until(timeout.min(START_DEADLINE), || open().is_ok());
    }
    let mut db = open().map_err(Refused)?;
    let (mut told, mut problems) = (HashMap::new(), Vec::new());
    let mut prompt = Prompt::on_terminal();
    loop {
        let rows = chosen(&db, folder, &args.names).map_err(Refused)?;
        show::warn_of_problems(&db, folder, &mut problems).map_err(Failed)?;
        tell_changes(&rows, &mut told);
        if let Some(prompt) = &mut prompt {
            prompt.offer(&mut db, &rows, until).map_err(Failed)?;
        }
        let late: Vec<_> = rows.iter().filter(|row| !row.has_certificates).collect();
        if late.is_empty() {
            print(format_args!("{} machine(s) enrolled\n", rows.len()));
            return Ok(());
        }
        if Instant::now() >= until || late.iter().any(|row| row.state == State::Retired) {
            let lines: String = late
                .iter()
                .map(|row| format!("\n  {}", line(row)))
                .collect();
            return Err(Failed(anyhow!(
                "{} of {} machine(s) not enrolled with their certificates:{lines}",
                late.len(),
                rows.len()
            )));
        }
        std::thread::sleep(INTERVAL);
    }
}

fn chosen(db: &Db, folder: &Folder, names: &[String]) -> Result<Vec<Row>> {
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

fn line(row: &Row) -> String {
    format!(
        "{}: {}: {}",
        row.name,
        row.state.name(),
        text::shorten(&show::detail(row), 1000)
    )
}

/// Each new state, each quarter of an install, and each new cause of trouble.
fn tell_changes(rows: &[Row], told: &mut HashMap<String, String>) {
    for row in rows {
        let quarter = row.percent.map(|percent| percent / 25);
        let cause = row.needs_attention.then_some(&row.detail);
        let step = format!("{:?} {quarter:?} {cause:?}", row.state);
        let is_news = match told.insert(row.name.clone(), step.clone()) {
            Some(earlier) => earlier != step,
            None => {
                row.needs_attention || (rows.len() <= MAX_LISTED && row.state != State::Enrolled)
            }
        };
        if is_news {
            info!("{}", line(row));
        }
    }
}
