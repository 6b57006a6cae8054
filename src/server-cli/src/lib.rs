//! The command line of `glowplug-server`: its arguments and its output.

mod approve;
mod backup;
mod changes;
mod cluster_file;
mod deadline;
mod diagnostics;
mod init;
mod jobs;
mod power;
mod question;
#[cfg(test)]
mod reference;
mod removal;
mod rollout;
mod rotate;
mod secret;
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

/// Turns a rack of machines into a Kubernetes cluster from one cluster file, and keeps its
/// certificates renewed
#[derive(Parser)]
#[command(name = "glowplug-server", version, args_override_self = true)]
#[command(
    after_help = "Exit status: 0 on success, 2 if the command was refused and nothing changed, 1 on any other failure."
)]
struct Cli {
    /// The folder that holds all of the server's state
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
    /// Run the server, which gives the machines in a cluster file their boot scripts, configs,
    /// images and certificates
    Run(Box<run::Options>),
    /// Print a first cluster file for the machines in a spreadsheet
    Init(init::InitArgs),
    /// Check a cluster file for mistakes. This needs no server, state, root access or network
    Check {
        /// The cluster file
        file: PathBuf,
    },
    /// Show what it would take to apply a cluster file to each machine, without changing anything
    Plan {
        /// The cluster file
        file: PathBuf,
    },
    /// Print every container image that a cluster needs, one on each line
    Images {
        /// The cluster file
        file: PathBuf,
    },
    /// Print the cluster file's JSON Schema
    Schema,
    /// List every machine with its state
    Machines(show::MachinesArgs),
    /// Show a machine's hardware, events, install log, key and certificates
    Show(show::ShowArgs),
    /// Print the end of a machine's journal. This needs no SSH
    Logs(diagnostics::LogsArgs),
    /// Run glowplug doctor on a machine, and print what it finds. This needs no SSH
    Doctor {
        /// The machine's name, domain or MAC address
        name: String,
    },
    /// Wait until machines have their certificates, or are ready. On a terminal, also offer to
    /// approve their keys
    Wait(wait::WaitArgs),
    /// Approve machines' pending keys, so that they can get certificates
    Approve(approve::ApproveArgs),
    /// Switch machines on or off through their BMCs, or show their power
    Power(power::PowerArgs),
    /// Erase and reinstall machines, at their next network boot or --now
    Reinstall(removal::ReinstallArgs),
    /// Apply the cluster file to installed machines, without erasing them
    Rollout(rollout::RolloutArgs),
    /// Replace CAs and keys while the cluster keeps running, so that leaked ones stop working
    Rotate(rotate::RotateArgs),
    /// Store secrets, for the machines that the cluster file names them for
    #[command(subcommand)]
    Secret(secret::SecretCommand),
    /// Drain machines, and remove their Nodes, etcd members and keys
    Remove(jobs::RemoveArgs),
    /// Stop signing certificates for machines
    Retire(removal::RemovalArgs),
    /// Print a kubeconfig. By default it is for an administrator, and is valid for 24 hours
    Kubeconfig(kubeconfig::Options),
    /// Print the log of admitted keys, signed certificates, refused requests and commands
    Events(show::OutputFormat),
    /// Print a machine's /etc/glowplug/node.yaml
    Settings {
        /// The machine's name, domain or MAC address
        name: String,
    },
    /// Take over the secrets and CAs of a cluster that was set up with glowplug render and cfssl
    Adopt(adopt::Options),
    /// Take over a running Typhoon cluster, using its Terraform state
    Import(import::Options),
    /// Reissue the CA certificates for ten more years, with the same keys. Stop the server first
    Reissue,
    /// Back up the state, the cluster file and etcd to one file. The server can keep running
    Backup(backup::BackupArgs),
    /// Replace the server's state with a backup. Stop the server first
    Restore(backup::RestoreArgs),
    /// After every controller was lost, start etcd on a new one from the backup's snapshot
    RestoreEtcd {
        /// The controller's name, domain or MAC address [default: the first that is reachable]
        name: Option<String>,
    },
    #[command(flatten)]
    Manual(manual::Manual),
}

/// Parses this process's arguments and runs the command. `--version` prints `version`.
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
        Command::Logs(args) => return diagnostics::logs(args, folder),
        Command::Doctor { name } => return diagnostics::doctor(&name, folder),
        Command::Rollout(args) => return rollout::run(&args, folder),
        Command::Power(args) => return power::run(&args, folder),
        Command::Reinstall(args) => return removal::reinstall(&args, folder),
        Command::Remove(args) => return jobs::remove(&args, folder),
        Command::Import(options) => return changes::import(folder, &options),
        Command::Backup(args) => return backup::backup(&args, folder),
        Command::Restore(args) => return backup::restore(&args, folder),
        Command::RestoreEtcd { name } => return backup::restore_etcd(name.as_deref(), folder),
        Command::Rotate(args) => return rotate::run(&args, folder),
        Command::Manual(manual) => return manual.write(Cli::command()),
        Command::Check { file } => cluster_file::check(&file),
        Command::Plan { file } => cluster_file::plan(&file, folder),
        Command::Images { file } => cluster_file::images(&file, folder),
        Command::Secret(command) => secret::run(command, folder),
        Command::Schema => Ok(format!("{:#}\n", schema::of_cluster_file())),
        Command::Machines(args) => show::machines(&args, folder),
        Command::Show(args) => show::machine(&args, folder),
        Command::Events(format) => show::events(&format, folder),
        Command::Approve(args) => approve::run(&args, folder),
        Command::Init(args) => init::run(&args, folder),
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
