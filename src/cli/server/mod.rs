//! `glowplug-server`'s arguments and printing.

mod changes;
mod rollout;
mod show;
mod wait;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use super::output::print;
use super::{conclude, log, manual};
use crate::failure::Failure::{self, Refused};
use crate::server::store::{DEFAULT_FOLDER, Folder, machines};
use crate::server::{adopt, import, kubeconfig, reissue, run};

/// Takes a rack from one cluster file to a Kubernetes cluster, and keeps signing for it
#[derive(Parser)]
#[command(name = "glowplug-server", version, args_override_self = true)]
#[command(after_help = "Exit status: 0 done, 2 refused with nothing changed, 1 any other failure.")]
struct Cli {
    /// The folder with all of the server's state
    #[arg(long, global = true, value_name = "DIR", default_value = DEFAULT_FOLDER, display_order = 100)]
    state: PathBuf,
    /// Log in more detail
    #[arg(short, long, global = true, display_order = 100)]
    verbose: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Serve a cluster file: boot scripts, configs, images and certificates
    Run(Box<run::Options>),
    /// List every machine with its state
    Machines(show::MachinesArgs),
    /// Show a machine's hardware, events, install log, key and certificates
    Show(show::ShowArgs),
    /// Wait until machines are enrolled, or say which are not and why
    Wait(wait::WaitArgs),
    /// Admit a machine's pending key
    Approve(changes::ApproveArgs),
    /// Forget a machine's key, and have it erased at its next network boot
    Reinstall(changes::ReinstallArgs),
    /// Bring installed machines to the cluster file, one at a time
    Rollout(rollout::RolloutArgs),
    /// Sign nothing more for a machine
    Retire(changes::ConfirmedArgs),
    /// Print a kubeconfig, by default an administrator's for 24 hours
    Kubeconfig(kubeconfig::Options),
    /// Print the record of admissions, signatures, refusals and commands
    Events(show::Form),
    /// Print a machine's /etc/glowplug/node.yaml
    Settings {
        /// Its name, domain or MAC address
        name: String,
    },
    /// Take over the secrets and CAs of a cluster that render and cfssl set up
    Adopt(adopt::Options),
    /// Take over a running Typhoon cluster, from Terraform's state
    Import(import::Options),
    /// Give the CAs ten more years with the same keys, while the server is stopped
    Reissue,
    /// Write all state to one file, while the server runs
    Backup {
        /// An earlier backup there is replaced
        file: PathBuf,
    },
    /// Put a backup in place of the state, while the server is stopped
    Restore {
        /// What `backup` wrote
        file: PathBuf,
    },
    #[command(flatten)]
    Manual(manual::Manual),
}

pub fn run(arguments: Vec<OsString>) -> ExitCode {
    let parsed = Cli::try_parse_from(arguments);
    log::start_as(
        "glowplug-server",
        parsed.as_ref().is_ok_and(|cli| cli.verbose),
    );
    conclude(parsed, |cli| {
        let folder = std::path::absolute(cli.state).map_err(|error| Refused(error.into()))?;
        dispatch(cli.command, &Folder(folder))
    })
}

fn dispatch(command: Command, folder: &Folder) -> Result<(), Failure> {
    let result = match command {
        Command::Run(options) => match run::run(&options, folder)? {},
        Command::Wait(args) => return wait::run(&args, folder),
        Command::Rollout(args) => return rollout::run(&args, folder),
        Command::Import(options) => return changes::import(folder, &options),
        Command::Backup { file } => return changes::backup(folder, &file),
        Command::Restore { file } => return changes::restore(folder, &file),
        Command::Manual(manual) => return manual.write(Cli::command()),
        Command::Machines(args) => show::machines(&args, folder),
        Command::Show(args) => show::machine(&args, folder),
        Command::Events(form) => show::events(&form, folder),
        Command::Approve(args) => changes::approve(&args, folder),
        Command::Reinstall(args) => changes::reinstall(&args, folder),
        Command::Retire(args) => changes::retire(&args, folder),
        Command::Kubeconfig(options) => kubeconfig::make(folder, &options),
        Command::Settings { name } => folder
            .open()
            .and_then(|db| machines::settings(&db, machines::listed(&db, &name)?.id)),
        Command::Reissue => {
            reissue::run(folder).map(|names| format!(
                "reissued {}\nstart the server, run glowplug node --force on one controller at a time, and restart every pod before the old CA ends\n",
                names.join(", ")
            ))
        }
        Command::Adopt(options) => {
            adopt::run(folder, &options).map(|names| format!("adopted {}\n", names.join(", ")))
        }
    };
    result.map(print).map_err(Refused)
}
