//! `glowplug-server rotate`.

use std::io::IsTerminal;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use tracing::{info, warn};

use glowplug_base::failure::Failure::{self, Failed, Refused};
use glowplug_base::text;
use glowplug_cli::output::print;
use glowplug_cluster::rotation::{KeyKind, list};
use glowplug_server::inputs;
use glowplug_server::rotation::start::{self, Summary};
use glowplug_server::rotation::status::RotationStatus;
use glowplug_server::store::rotations::{self, PodChoice, Rotation, RotationState};
use glowplug_server::store::{self, Db, Folder};

use super::{question, show};

const POLL_INTERVAL: Duration = Duration::from_millis(200);
const ALL: &str = "all";

#[derive(clap::Args)]
pub struct RotateArgs {
    /// The keys to replace. If their rotation is unfinished, it goes on
    #[arg(value_name = "WHAT", required = true, ignore_case = true, value_parser = choices())]
    what: Vec<String>,
    /// Print the phases, but start nothing
    #[arg(long)]
    dry_run: bool,
    /// Before the last phase, restart the pods that may hold the old CA or an old token, without asking
    #[arg(short = 'y', long, alias = "yes")]
    restart_pods: bool,
    /// Leave those pods running. One that reads the CA only at its start then loses the API
    #[arg(long, conflicts_with = "restart_pods")]
    keep_pods: bool,
    /// Stop following the rotation after this long without progress. The server goes on with it
    #[arg(long, value_name = "SECONDS", default_value_t = 1200)]
    timeout: u32,
}

fn choices() -> clap::builder::PossibleValuesParser {
    clap::builder::PossibleValuesParser::new(
        KeyKind::ALL.map(KeyKind::name).into_iter().chain([ALL]),
    )
}

impl RotateArgs {
    fn keys(&self) -> Vec<KeyKind> {
        let is_given = |name: &str| self.what.iter().any(|word| word.eq_ignore_ascii_case(name));
        (KeyKind::ALL
            .into_iter()
            .filter(|kind| is_given(ALL) || is_given(kind.name())))
        .collect()
    }

    fn pods(&self) -> PodChoice {
        match (self.restart_pods, self.keep_pods) {
            (true, _) => PodChoice::Restart,
            (_, true) => PodChoice::Keep,
            _ => PodChoice::Undecided,
        }
    }
}

pub fn run(args: &RotateArgs, folder: &Folder) -> Result<(), Failure> {
    let mut db = folder.open().map_err(Refused)?;
    begin(&mut db, args, folder).map_err(Refused)?;
    match args.dry_run {
        true => Ok(()),
        false => follow(&mut db, args, folder).map_err(Failed),
    }
}

/// Starts the rotation, lets an unfinished one go on, or prints the plan.
fn begin(db: &mut Db, args: &RotateArgs, folder: &Folder) -> Result<()> {
    inputs::await_loaded(db, folder)?;
    let (keys, now) = (args.keys(), text::unix_now());
    let summary = match (rotations::unfinished(db)?, args.dry_run) {
        (Some(rotation), true) => Summary {
            lines: start::describe(&rotation.keys),
            warnings: vec![show::describe_rotation(&RotationStatus::of(
                &rotation, folder,
            ))],
        },
        (None, true) => start::plan(&*db.transaction()?, folder, &keys, now)?.1,
        _ if !folder.is_claimed() => bail!(
            "no server runs on {}, and the server carries a rotation out; start glowplug-server run",
            folder.0.display()
        ),
        (Some(_), false) => return store::transact(db, |db| start::resume(db, &keys, args.pods())),
        (None, false) => {
            confirm(db, args, folder)?;
            start::start(db, folder, &keys, args.pods(), now)?
        }
    };
    print(summary.lines.join("\n") + "\n");
    summary
        .warnings
        .iter()
        .for_each(|warning| warn!("{warning}"));
    Ok(())
}

/// Asks at a terminal, where the operator may only have meant to follow a rotation that has just ended.
fn confirm(db: &mut Db, args: &RotateArgs, folder: &Folder) -> Result<()> {
    if !std::io::stdin().is_terminal() || args.pods() != PodChoice::Undecided {
        return Ok(());
    }
    let (plan, _) = start::plan(&*db.transaction()?, folder, &args.keys(), text::unix_now())?;
    let question = format!(
        "Start to replace {}? This cannot be undone.",
        list(&plan.keys, ", ")
    );
    ensure!(
        question::confirms(&question, question::ANSWER_TIMEOUT),
        "nothing was started"
    );
    Ok(())
}

fn follow(db: &mut Db, args: &RotateArgs, folder: &Folder) -> Result<()> {
    let (mut printed, mut progressed_at, mut problems) =
        (String::new(), Instant::now(), Vec::new());
    let last = |db: &Db| rotations::last(db)?.context("the state was replaced");
    let Rotation { number, keys, .. } = last(db)?;
    loop {
        let rotation = last(db)?;
        if rotation.state == RotationState::Done || rotation.number != number {
            print(format_args!(
                "rotated {}; the old keys no longer work, so older backups cannot replace a lost server\n",
                list(&keys, ", ")
            ));
            return Ok(());
        }
        let line = show::describe_rotation(&RotationStatus::of(&rotation, folder));
        ensure!(rotation.state != RotationState::Stopped, "{line}");
        if rotation.asks_about_pods() {
            ask_about_pods(db, &rotation, folder)?;
        } else if line != printed {
            info!("{line}");
            (printed, progressed_at) = (line, Instant::now());
        }
        show::warn_of_problems(db, folder, &mut problems)?;
        ensure!(
            progressed_at.elapsed().as_secs() <= args.timeout.into(),
            "timed out: {printed}; the server goes on with it"
        );
        std::thread::sleep(POLL_INTERVAL);
    }
}

fn ask_about_pods(db: &mut Db, rotation: &Rotation, folder: &Folder) -> Result<()> {
    let pods = &rotation.old_pods;
    let mut lines = vec!["these pods may still hold the old CA or an old token:".to_owned()];
    lines.extend(
        pods.names
            .iter()
            .map(|name| format!("  {}", text::shorten(name, 320))),
    );
    let unlisted = pods.count.saturating_sub(pods.names.len());
    lines.extend((unlisted > 0).then(|| format!("  and {unlisted} more")));
    if rotation.keys.contains(&KeyKind::Ca) {
        lines
            .push("the last phase also ends every old kubeconfig, so make new ones now".to_owned());
    }
    print(lines.join("\n") + "\n");
    ensure!(
        question::confirms(
            "Restart them a few at a time, within their disruption budgets, and go on?",
            question::ANSWER_TIMEOUT
        ),
        "the rotation waits before its last phase; to go on, run {} with --restart-pods or --keep-pods",
        folder.command(&rotation.command())
    );
    store::transact(db, |db| {
        rotations::change(db, |rotation| rotation.pods = PodChoice::Restart)
    })
}
