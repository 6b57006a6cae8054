//! `glowplug-server power`.

use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use clap::ValueEnum;
use tracing::error;

use glowplug_base::failure::Failure::{self, Failed, Refused};
use glowplug_base::text;
use glowplug_cli::output::print;
use glowplug_server::bmc::access;
use glowplug_server::inputs;
use glowplug_server::power::{Action, Request};
use glowplug_server::store::directory::Directory;
use glowplug_server::store::machines::{self, Record};
use glowplug_server::store::{Db, Folder, bmcs};

use super::question;

#[derive(clap::Args)]
pub struct PowerArgs {
    /// The machines' names, domains or MAC addresses, and then on, off, cycle or status. With on or
    /// cycle, a machine that is not installed yet boots the installer
    #[arg(value_name = "NAME... ACTION", required = true)]
    words: Vec<String>,
    /// Take every machine that has a BMC and is not retired
    #[arg(long)]
    all: bool,
    /// How many BMCs to talk to at once
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = clap::value_parser!(u16).range(1..=256))]
    parallel: u16,
    /// How long each machine may take [default: 300, or 60 for status]
    #[arg(long, value_name = "SECONDS", value_parser = clap::value_parser!(u32).range(1..))]
    timeout: Option<u32>,
    /// Cut the power at once, without asking the operating system to shut down
    #[arg(long)]
    force: bool,
    /// Trust a BMC that reports no MAC address, without asking
    #[arg(short, long)]
    yes: bool,
    /// Continue even if etcd would lose its quorum
    #[arg(long)]
    allow_quorum_loss: bool,
}

/// Asks whether a system with no MAC address is this machine. Several threads may ask at once.
pub fn confirms_system(name: &str, system: &str) -> bool {
    static ALONE: Mutex<()> = Mutex::new(());
    let _alone = ALONE.lock().unwrap_or_else(PoisonError::into_inner);
    let question = format!(
        "The BMC of {name} reports no MAC address, so it cannot be checked. Is {system} really {name}?"
    );
    question::confirms(&question, question::ANSWER_TIMEOUT)
}

impl PowerArgs {
    fn action_and_machines(&self, db: &Db) -> Result<(Action, Vec<Record>)> {
        let (last, names) = self.words.split_last().context("give an action")?;
        let action = (Action::from_str(last, true).ok())
            .context("end the command with on, off, cycle or status")?;
        ensure!(
            self.all == names.is_empty(),
            "name the machines, or give --all, but not both"
        );
        if !self.all {
            let directory = Directory::load(db)?;
            return Ok((
                action,
                directory
                    .each(names, Directory::listed)?
                    .into_iter()
                    .cloned()
                    .collect(),
            ));
        }
        let records = bmcs::every(db)?
            .into_iter()
            .map(|bmc| machines::get(db, bmc.machine));
        let mut records = records.collect::<Result<Vec<_>>>()?;
        records.retain(|record| !record.is_retired());
        records.sort_by_key(|record| record.listing.position);
        ensure!(
            !records.is_empty(),
            "no machine has a bmc with an address in the cluster file"
        );
        Ok((action, records))
    }
}

pub fn run(args: &PowerArgs, folder: &Folder) -> Result<(), Failure> {
    let act = || {
        let mut db = folder.open()?;
        inputs::await_loaded(&db, folder)?;
        let (action, records) = args.action_and_machines(&db)?;
        let usual_seconds = if action == Action::Status { 60 } else { 300 };
        let request = Request {
            action,
            parallel: args.parallel.into(),
            timeout: Duration::from_secs(args.timeout.unwrap_or(usual_seconds).into()),
            is_forced: args.force,
            allows_quorum_loss: args.allow_quorum_loss,
            ask: &|name, system| args.yes || confirms_system(name, system),
        };
        anyhow::Ok((request.run(&mut db, folder, &records)?, records))
    };
    let (outcomes, records) = act().map_err(Refused)?;
    let is_refused = |outcome: &Result<_>| {
        outcome
            .as_ref()
            .is_err_and(|error| error.is::<access::Refused>())
    };
    let has_changed_nothing = outcomes.iter().all(is_refused);
    let mut failures = Vec::new();
    for (outcome, record) in outcomes.into_iter().zip(&records) {
        let name = &record.listing.name;
        match outcome {
            Ok(power) => print(format_args!("{name} {}\n", power.name())),
            Err(error) => failures.push((name.clone(), error.context(name.clone()))),
        }
    }
    let error = match failures.len() {
        0 => return Ok(()),
        1 => failures.remove(0).1,
        count => {
            failures.iter().for_each(|(_, error)| error!("{error:#}"));
            let names = Vec::from_iter(failures.into_iter().map(|(name, _)| name));
            anyhow!(
                "{count} of {} machines failed: {}",
                records.len(),
                text::first_few(&names)
            )
        }
    };
    Err(if has_changed_nothing {
        Refused(error)
    } else {
        Failed(error)
    })
}
