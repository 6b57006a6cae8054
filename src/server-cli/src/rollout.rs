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
use glowplug_server::rollout::progress::{self, SILENCE_SECONDS};
use glowplug_server::rollout::start::{self, Request};
use glowplug_server::store::steps::{self, StepState};
use glowplug_server::store::{self, Db, Folder, events};

use super::show;

const POLL_INTERVAL: Duration = Duration::from_millis(300);

#[derive(clap::Args)]
pub struct RolloutArgs {
    /// The machines' names, domains or MAC addresses [default: every enrolled machine]
    names: Vec<String>,
    #[command(flatten)]
    step: StepArgs,
    /// Follow the running rollout, or show how the last one ended
    #[arg(long, conflicts_with_all = ["names", "dry_run", "reboot", "cancel"])]
    watch: bool,
    /// Stop the rollout after the current machine. Run it again to stop waiting for that machine
    /// too. After a failure, stop showing that failure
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
    if let Some(name) = progress::dismiss_failure(db, text::unix_now())? {
        events::command(db, events::NO_MACHINE, "rollout --cancel")?;
        return Ok(format!(
            "the rollout that stopped at {name} is no longer shown\n"
        ));
    }
    let count = match steps::drop_open(db, false)? {
        0 => steps::drop_open(db, true)?,
        count => count,
    };
    events::command(db, events::NO_MACHINE, "rollout --cancel")?;
    let working = steps::open(db, 1)?.pop();
    let working = working.map(|step| format!("; {} will still finish its upgrade", step.name));
    Ok(format!(
        "{count} step(s) cancelled{}\n",
        working.unwrap_or_default()
    ))
}

/// Starts a rollout, or prints its plan for `--dry-run`. Returns the rollout's id, if one was
/// started.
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
    if summary.step_count == 0 {
        print("nothing to roll out\n");
    }
    summary.notes.iter().for_each(|note| info!("{note}"));
    Ok(rollout)
}

fn watch(db: &Db, folder: &Folder, rollout: i64) -> Result<()> {
    let (mut printed, mut problems, mut server_last_seen) =
        (HashMap::new(), Vec::new(), Instant::now());
    loop {
        let rollout_steps = steps::of(db, rollout)?;
        for step in rollout_steps
            .iter()
            .filter(|step| matches!(step.state, StepState::Working | StepState::Done))
        {
            let line = format!("{}: {}", step.name, text::one_line(&step.detail));
            if printed.insert(step.id, line.clone()).as_ref() != Some(&line) {
                info!("{line}");
            }
        }
        let count = |state: StepState| {
            rollout_steps
                .iter()
                .filter(|step| step.state == state)
                .count()
        };
        let progress = format!(
            "{} of {} step(s) done",
            count(StepState::Done),
            rollout_steps.len()
        );
        if let Some(step) = rollout_steps
            .iter()
            .find(|step| step.state == StepState::Failed)
        {
            return Err(anyhow!(
                "the rollout stopped at {}, with {progress}: {}",
                step.name,
                text::one_line(&step.detail)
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
            server_last_seen = Instant::now();
        }
        anyhow::ensure!(
            server_last_seen.elapsed().as_secs() < SILENCE_SECONDS as u64,
            "the server is not running; the rollout has {progress}, and will continue when the server starts"
        );
        std::thread::sleep(POLL_INTERVAL);
    }
}
