//! `glowplug-server rollout`.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use tracing::{info, warn};

use super::show;
use crate::cli::output::print;
use crate::cli::upgrade::StepArgs;
use crate::failure::Failure::{self, Failed, Refused};
use crate::server::inputs;
use crate::server::rollout::plan::{Plan, Turn};
use crate::server::rollout::turns::SILENCE_SECONDS;
use crate::server::store::{self, Db, Folder, events, steps};
use crate::text;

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
        inputs::await_taken_up(&db, folder)
            .and_then(|()| store::transact(&mut db, |db| start(db, args, folder)))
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
fn start(db: &Db, args: &RolloutArgs, folder: &Folder) -> Result<Option<i64>> {
    if let Some(step) = steps::open(db, 1)?.pop().filter(|_| !args.step.dry_run) {
        bail!(
            "a rollout is running, and it is {}'s turn; follow it with `{}`, or stop it with --cancel",
            step.name,
            folder.command("rollout --watch")
        );
    }
    let plan = Plan::make(db, &args.names, args.step.reboot)?;
    if !plan.absent.is_empty() {
        warn!(
            "left out, as they are not enrolled: {}",
            text::shorten(&plan.absent.join(", "), 1000)
        );
    }
    let line = |turn: &Turn| {
        let own = &plan.candidates[turn.index];
        let mut parts = match turn.is_second {
            true => vec!["what had to wait for the other controllers".to_owned()],
            false => own.changes(),
        };
        parts.extend(turn.reboots.then(|| "reboot".to_owned()));
        format!("{}: {}\n", own.name, text::shorten(&parts.join(", "), 1000))
    };
    print(plan.turns.iter().map(line).collect::<String>());
    for own in plan.candidates.iter().filter(|own| own.is_chosen) {
        let keys = own.entry.gap().needs_reinstall.join(", ");
        if !keys.is_empty() {
            print(format_args!(
                "{}: needs reinstall for {keys}, which a rollout leaves\n",
                own.name
            ));
        }
    }
    if plan.turns.is_empty() {
        print("nothing to roll out\n");
    }
    let starts = !plan.turns.is_empty() && !args.step.dry_run;
    starts
        .then(|| plan.start(db, args.step.limits()))
        .transpose()
}

fn watch(db: &Db, folder: &Folder, rollout: i64) -> Result<()> {
    let (mut told, mut problems, mut served) = (HashMap::new(), Vec::new(), Instant::now());
    loop {
        let all = steps::of(db, rollout)?;
        for step in all
            .iter()
            .filter(|own| ["working", "done"].contains(&own.state.as_str()))
        {
            let line = format!("{}: {}", step.name, step.detail);
            if told.insert(step.id, line.clone()).as_ref() != Some(&line) {
                info!("{line}");
            }
        }
        let count = |state: &str| all.iter().filter(|own| own.state == state).count();
        let progress = format!("{} of {} step(s) done", count("done"), all.len());
        if let Some(step) = all.iter().find(|own| own.state == "failed") {
            return Err(anyhow!(
                "the rollout stopped at {}, with {progress}: {}",
                step.name,
                step.detail
            ));
        }
        if count("waiting") + count("working") == 0 {
            anyhow::ensure!(
                count("dropped") == 0,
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
