//! `glowplug-server`'s arguments and printing.

mod approve;
mod changes;
mod cluster_file;
mod question;
#[cfg(test)]
mod reference;
mod removal;
mod rollout;
mod show;
mod wait;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use glowplug_base::failure::Failure::{self, Refused};
use glowplug_cli::output::print;
use glowplug_cli::{conclude, log, manual};
use glowplug_cluster::settings::schema;
use glowplug_server::store::{DEFAULT_FOLDER, Folder};
use glowplug_server::{adopt, import, kubeconfig, node_settings, run};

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
    /// Report a cluster file's mistakes; needs no server, state, root or network
    Check {
        /// The cluster file
        file: PathBuf,
    },
    /// Say what a cluster file would take for each machine, and change nothing
    Plan {
        /// The cluster file
        file: PathBuf,
    },
    /// Print the cluster file's JSON Schema
    Schema,
    /// List every machine with its state
    Machines(show::MachinesArgs),
    /// Show a machine's hardware, events, install log, key and certificates
    Show(show::ShowArgs),
    /// Wait until machines have their certificates; on a terminal, offer to approve their keys
    Wait(wait::WaitArgs),
    /// Admit machines' pending keys
    Approve(approve::ApproveArgs),
    /// Forget machines' keys, and have them erased at their next network boot
    Reinstall(removal::ReinstallArgs),
    /// Bring installed machines to the cluster file, one at a time
    Rollout(rollout::RolloutArgs),
    /// Sign nothing more for machines
    Retire(removal::RemovalArgs),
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
        /// An earlier backup of this cluster there is replaced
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

/// Runs this process's command line. `--version` prints `version`.
pub fn run(version: &'static str) -> ExitCode {
    let matches = Cli::command().version(version).try_get_matches();
    let parsed = matches.and_then(|matches| Cli::from_arg_matches(&matches));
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
        Command::Check { file } => cluster_file::check(&file),
        Command::Plan { file } => cluster_file::plan(&file, folder),
        Command::Schema => Ok(format!("{:#}\n", schema::of_cluster_file())),
        Command::Machines(args) => show::machines(&args, folder),
        Command::Show(args) => show::machine(&args, folder),
        Command::Events(form) => show::events(&form, folder),
        Command::Approve(args) => approve::run(&args, folder),
        Command::Reinstall(args) => removal::reinstall(&args, folder),
        Command::Retire(args) => removal::retire(&args, folder),
        Command::Kubeconfig(options) => kubeconfig::make(folder, &options),
        Command::Settings { name } => (folder.open())
            .and_then(|db| node_settings::of(&db, &name, glowplug_base::text::unix_now())),
        Command::Reissue => changes::reissue(folder),
        Command::Adopt(options) => {
            adopt::run(folder, &options).map(|names| format!("adopted {}\n", names.join(", ")))
        }
    };
    result.map(print).map_err(Refused)
}
