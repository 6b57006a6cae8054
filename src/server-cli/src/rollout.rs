//! `glowplug-server rollout`.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use tracing::{info, warn};

use glowplug_base::failure::Failure::{self, Failed, Refused};
use glowplug_base::text;
use glowplug_cli::output::print;
use glowplug_cli::upgrade::StepArgs;
use glowplug_cluster::guard::rollout::pace::Parallel;
use glowplug_server::inputs;
use glowplug_server::rollout::progress::{self, SILENCE_SECONDS};
use glowplug_server::rollout::start::{self, Request};
use glowplug_server::store::steps::{self, StepState};
use glowplug_server::store::{self, Db, Folder, events};

use super::{deadline, show};

const POLL_INTERVAL: Duration = Duration::from_millis(300);
const STARTING_ARGUMENTS: [&str; 7] = [
    "names", "dry_run", "reboot", "parallel", "by", "skip", "until",
];

#[derive(clap::Args)]
pub struct RolloutArgs {
    /// The machines' names, domains or MAC addresses [default: every enrolled machine]
    names: Vec<String>,
    #[command(flatten)]
    step: StepArgs,
    /// How many workers go at once after the first, as a number or a share such as 10% [default: 1
    /// if their turns may drain them, and otherwise 25%]
    #[arg(long, value_name = "N[%]")]
    parallel: Option<Parallel>,
    /// Finish the workers that have one value of this label, such as a rack, before the next
    #[arg(long, value_name = "LABEL")]
    by: Option<String>,
    /// Leave these machines out
    #[arg(long, value_name = "NAME", value_delimiter = ',', num_args = 1..)]
    skip: Vec<String>,
    /// Start no turn after this time, such as 05:30, 2027-03-01T05:30 or 2h. Run the command again
    /// to go on
    #[arg(long, value_name = "TIME", value_parser = deadline::parse)]
    until: Option<i64>,
    /// Follow the running rollout, or show how the last one ended
    #[arg(long, conflicts_with_all = STARTING_ARGUMENTS, conflicts_with = "cancel")]
    watch: bool,
    /// Stop the rollout after the machines that are at their turn. Run it again to stop waiting for
    /// those too. After a failure, stop showing that failure
    #[arg(long, conflicts_with_all = STARTING_ARGUMENTS)]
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
    let count = match steps::drop_open(db, false)? + steps::drop_postponed(db)? {
        0 => steps::drop_open(db, true)?,
        count => count,
    };
    events::command(db, events::NO_MACHINE, "rollout --cancel")?;
    let working = Vec::from_iter(steps::due(db)?.into_iter().map(|step| step.name));
    let working = (!working.is_empty()).then(|| {
        format!(
            "; {} will still finish upgrading",
            text::first_few(&working)
        )
    });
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
        skipped: &args.skip,
        parallel: args.parallel,
        by: args.by.as_deref(),
        until: args.until,
        reboots: args.step.reboot,
        limits: args.step.limits(),
    };
    let (summary, rollout) = match args.step.dry_run {
        true => {
            show::warn_of_problems(db, folder, &mut Vec::new())?;
            (start::dry_run(db, &request, text::unix_now())?, None)
        }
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
        if count(StepState::Waiting) + count(StepState::Working) == 0 {
            let mut failed = (rollout_steps.iter()).filter(|step| step.state == StepState::Failed);
            if let Some(first) = failed.next() {
                for step in failed {
                    warn!("{} failed too: {}", step.name, text::one_line(&step.detail));
                }
                return Err(anyhow!(
                    "the rollout stopped at {}, with {progress}: {}",
                    first.name,
                    text::one_line(&first.detail)
                ));
            }
            anyhow::ensure!(
                count(StepState::Dropped) == 0,
                "the rollout was cancelled, with {progress}"
            );
            match count(StepState::Postponed) {
                0 => print(format_args!("{progress}\n")),
                _ => print(format_args!(
                    "{progress}, and the time is up; run the same command again to go on\n"
                )),
            }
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
