//! `glowplug-server rollout`.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use tracing::{info, warn};

use glowplug_base::failure::Failure::{self, Failed, Refused};
use glowplug_base::text;
use glowplug_cli::output::print;
use glowplug_cli::upgrade::StepArgs;
use glowplug_server::inputs;
use glowplug_server::rollout::start::{self, Request};
use glowplug_server::rollout::turns::SILENCE_SECONDS;
use glowplug_server::store::steps::{self, StepState};
use glowplug_server::store::{self, Db, Folder, events};

use super::show;

const INTERVAL: Duration = Duration::from_millis(300);

#[derive(clap::Args)]
pub struct RolloutArgs {
    /// Names, domains or MAC addresses [default: every enrolled machine]
    names: Vec<String>,
    #[command(flatten)]
    step: StepArgs,
    /// Follow the rollout that is running, or say how the last one ended
    #[arg(long, conflicts_with_all = ["names", "dry_run", "reboot", "cancel"])]
    watch: bool,
    /// Give no further machine its turn; if there is none, stop waiting for the one at work
    #[arg(long, conflicts_with_all = ["names", "dry_run", "reboot"])]
    cancel: bool,
}

pub fn run(args: &RolloutArgs, folder: &Folder) -> Result<(), Failure> {
    let mut db = folder.open().map_err(Refused)?;
    if args.cancel {
        return store::transact(&mut db, cancel).map(print).map_err(Refused);
    }
    let rollout = if args.watch {
        steps::last_rollout(&db)
            .and_then(|last| last.context("there has been no rollout"))
            .map(Some)
    } else {
        inputs::await_loaded(&db, folder).and_then(|()| start(&mut db, args, folder))
    };
    rollout.map_err(Refused)?.map_or(Ok(()), |rollout| {
        watch(&db, folder, rollout).map_err(Failed)
    })
}

fn cancel(db: &Db) -> Result<String> {
    let count = match steps::drop_open(db, false)? {
        0 => steps::drop_open(db, true)?,
        count => count,
    };
    events::command(db, events::NO_MACHINE, "rollout --cancel")?;
    let working = steps::open(db, 1)?.pop();
    let working = working.map(|own| format!("; {} finishes its turn", own.name));
    Ok(format!(
        "{count} step(s) cancelled{}\n",
        working.unwrap_or_default()
    ))
}

/// Returns the rollout's number, if one was started.
fn start(db: &mut Db, args: &RolloutArgs, folder: &Folder) -> Result<Option<i64>> {
    let request = Request {
        names: &args.names,
        reboots: args.step.reboot,
        limits: args.step.limits(),
    };
    let (summary, rollout) = match args.step.dry_run {
        true => (start::dry_run(db, &request, text::unix_now())?, None),
        false => start::start(db, folder, &request, text::unix_now())?,
    };
    summary
        .warnings
        .iter()
        .for_each(|warning| warn!("{warning}"));
    print(
        summary
            .lines
            .iter()
            .map(|line| format!("{line}\n"))
            .collect::<String>(),
    );
    if summary.turn_count == 0 {
        print("nothing to roll out\n");
    }
    summary.notes.iter().for_each(|note| info!("{note}"));
    Ok(rollout)
}

fn watch(db: &Db, folder: &Folder, rollout: i64) -> Result<()> {
    let (mut told, mut problems, mut served) = (HashMap::new(), Vec::new(), Instant::now());
    loop {
        let all = steps::of(db, rollout)?;
        for step in all
            .iter()
            .filter(|own| matches!(own.state, StepState::Working | StepState::Done))
        {
            let line = format!("{}: {}", step.name, step.detail);
            if told.insert(step.id, line.clone()).as_ref() != Some(&line) {
                info!("{line}");
            }
        }
        let count = |state: StepState| all.iter().filter(|own| own.state == state).count();
        let progress = format!("{} of {} step(s) done", count(StepState::Done), all.len());
        if let Some(step) = all.iter().find(|own| own.state == StepState::Failed) {
            return Err(anyhow!(
                "the rollout stopped at {}, with {progress}: {}",
                step.name,
                step.detail
            ));
        }
        if count(StepState::Waiting) + count(StepState::Working) == 0 {
            anyhow::ensure!(
                count(StepState::Dropped) == 0,
                "the rollout was cancelled, with {progress}"
            );
            print(format_args!("{progress}\n"));
            return Ok(());
        }
        show::warn_of_problems(db, folder, &mut problems)?;
        if folder.is_claimed() {
            served = Instant::now();
        }
        anyhow::ensure!(
            served.elapsed().as_secs() < SILENCE_SECONDS as u64,
            "the server is not running; the rollout goes on when it is, with {progress}"
        );
        std::thread::sleep(INTERVAL);
    }
}
