//! `glowplug-server reinstall --now` and `remove`.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use tracing::{error, info};

use glowplug_base::failure::Failure::{self, Failed, Refused};
use glowplug_base::text;
use glowplug_cli::output::print;
use glowplug_server::inputs;
use glowplug_server::jobs::start::{self, Kind, Request};
use glowplug_server::store::directory::Directory;
use glowplug_server::store::jobs::{self, Goal, Order, Stage};
use glowplug_server::store::machines::Record;
use glowplug_server::store::{self, Db, Folder};

use super::power;
use super::removal::RemovalArgs;

const POLL_INTERVAL: Duration = Duration::from_millis(300);
const SERVER_TIMEOUT: Duration = Duration::from_secs(300);
/// The flags of `JobArgs` that only start a job.
pub const STARTING_ARGUMENTS: [&str; 4] = ["parallel", "no_drain", "drain_timeout", "timeout"];

#[derive(clap::Args)]
pub struct JobArgs {
    /// How many workers go at once. A controller always goes alone
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=256))]
    parallel: u16,
    /// Do not drain; the machine's pods end with it
    #[arg(long)]
    no_drain: bool,
    /// How long draining a machine's pods may take
    #[arg(long, value_name = "SECONDS", default_value_t = 600)]
    drain_timeout: u32,
    /// How long a machine may take to be ready again, or to start its wipe
    #[arg(long, value_name = "SECONDS", default_value_t = 3600)]
    timeout: u32,
    /// Follow the machines' running jobs, or show how their last ones ended
    #[arg(long, conflicts_with_all = STARTING_ARGUMENTS, conflicts_with = "cancel")]
    pub watch: bool,
}

#[derive(clap::Args)]
pub struct RemoveArgs {
    #[command(flatten)]
    removal: RemovalArgs,
    /// Then boot each machine once to erase its disks, and switch it off
    #[arg(long)]
    wipe: bool,
    /// Also erase the partitions that keep_partitions names
    #[arg(long, requires = "wipe")]
    wipe_kept_partitions: bool,
    #[command(flatten)]
    job: JobArgs,
    /// Stop the removal, or stop showing that it failed. A machine that has lost its key stays retired
    #[arg(long, conflicts_with_all = STARTING_ARGUMENTS, conflicts_with = "wipe")]
    cancel: bool,
}

pub fn remove(args: &RemoveArgs, folder: &Folder) -> Result<(), Failure> {
    let spares_kept = !args.wipe_kept_partitions;
    let kind = if args.wipe {
        Kind::Wipe { spares_kept }
    } else {
        Kind::Remove
    };
    if !args.cancel {
        return run(kind, &args.removal, &args.job, folder);
    }
    let cancel_all = || {
        let mut db = folder.open()?;
        let records = args.removal.find(&db, Directory::known)?.records;
        store::transact(&mut db, |db| {
            records
                .iter()
                .map(|record| cancel_removal(db, record))
                .collect()
        })
    };
    cancel_all()
        .map(|lines: String| print(lines))
        .map_err(Refused)
}

fn cancel_removal(db: &Db, record: &Record) -> Result<String> {
    let name = &record.listing.name;
    let job = jobs::of(db, record.id)?.filter(|job| matches!(job.order.goal, Goal::Remove(_)));
    ensure!(job.is_some(), "{name} is not being removed");
    Ok(match start::cancel(db, record.id, text::unix_now())? {
        Some(Stage::Waiting | Stage::Draining | Stage::Leaving) => {
            format!("{name} stays in the cluster\n")
        }
        Some(stage) if stage.is_open() => {
            format!("{name} stays retired; a wipe that has already started goes on\n")
        }
        _ => format!("the last removal of {name} is no longer shown\n"),
    })
}

pub fn run(
    kind: Kind,
    removal: &RemovalArgs,
    args: &JobArgs,
    folder: &Folder,
) -> Result<(), Failure> {
    let mut db = folder.open().map_err(Refused)?;
    let find = match kind {
        _ if args.watch => Directory::known,
        Kind::Remove => Directory::known,
        Kind::Reinstall | Kind::Wipe { .. } => Directory::listed,
    };
    let mut begin = || {
        inputs::await_loaded(&db, folder)?;
        let records = removal.find(&db, find)?.records;
        if args.watch {
            for record in &records {
                let job = jobs::of(&db, record.id)?;
                let is_other_kind = |job: &jobs::Job| {
                    matches!(job.order.goal, Goal::Reinstall) != (kind == Kind::Reinstall)
                };
                if let Some(job) = job.filter(is_other_kind) {
                    bail!("the last job of {} was {}", job.order.name, job.command());
                }
            }
            return anyhow::Ok(records);
        }
        let request = Request {
            kind,
            parallel: args.parallel.into(),
            allows_quorum_loss: removal.allow_quorum_loss,
            drain_seconds: (!args.no_drain).then_some(args.drain_timeout),
            timeout_seconds: args.timeout,
            ask: &|name, system| removal.yes || power::confirms_system(name, system),
        };
        let orders = request.prepare(&db, folder, &records)?;
        orders.iter().for_each(|(_, order)| list_disks(order));
        let action = match kind {
            Kind::Reinstall => super::removal::warn_of_assumptions(&db, &records)
                .map(|()| "Drain, erase and reinstall")?,
            Kind::Remove => "Drain and remove",
            Kind::Wipe { .. } => "Drain, remove and ERASE THE DISKS OF",
        };
        removal.confirm(action, &records)?;
        inputs::await_loaded(&db, folder)?;
        start::store(&mut db, &orders, text::unix_now()).map(|()| records)
    };
    let records = begin().map_err(Refused)?;
    watch(&db, folder, &records).map_err(Failed)
}

fn list_disks(order: &Order) {
    let Goal::Remove(Some(wipe)) = &order.goal else {
        return;
    };
    for disk in &wipe.disks {
        info!("{}: to be erased: {disk}", order.name);
    }
    for (_, kept) in wipe
        .keeping
        .iter()
        .filter_map(|argument| argument.split_once('='))
    {
        info!(
            "{}: to be kept: the partitions that match {kept}",
            order.name
        );
    }
}

fn watch(db: &Db, folder: &Folder, records: &[Record]) -> Result<()> {
    let (mut shown, mut server_last_seen) = (HashMap::new(), Instant::now());
    let job_of = |record: &Record| {
        jobs::of(db, record.id)?
            .with_context(|| format!("{} has no job, or it was dismissed", record.listing.name))
    };
    let mut ended = loop {
        let jobs = records.iter().map(job_of).collect::<Result<Vec<_>>>()?;
        for job in jobs
            .iter()
            .filter(|job| job.stage.is_open() && job.stage != Stage::Waiting)
        {
            if shown.insert(job.id, job.detail.clone()).as_ref() != Some(&job.detail) {
                info!("{}: {}", job.order.name, text::one_line(&job.detail));
            }
        }
        if !jobs.iter().any(|job| job.stage.is_open()) {
            break jobs;
        }
        if folder.is_claimed() {
            server_last_seen = Instant::now();
        }
        ensure!(
            server_last_seen.elapsed() < SERVER_TIMEOUT,
            "the server is not running; the work will go on when it starts"
        );
        std::thread::sleep(POLL_INTERVAL);
    };
    for job in ended.extract_if(.., |job| job.stage == Stage::Done) {
        let name = &job.order.name;
        job.detail
            .lines()
            .for_each(|line| print(format_args!("{name}: {line}\n")));
        if matches!(job.order.goal, Goal::Remove(_)) {
            let rollout = job.order.is_controller.then_some(", and run a rollout");
            info!(
                "now take {name} out of the cluster file{}",
                rollout.unwrap_or_default()
            );
        }
    }
    ended.sort_by_key(|job| job.stage == Stage::Failed);
    let mut failures = Vec::from_iter(
        ended
            .iter()
            .map(|job| anyhow!("{}: {}", job.order.name, text::one_line(&job.detail))),
    );
    let last = failures.pop();
    failures.iter().for_each(|failure| error!("{failure}"));
    last.map_or(Ok(()), Err)
}
