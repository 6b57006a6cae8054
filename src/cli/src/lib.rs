//! The `glowplug` command line: argument parsing and output, with one file for each command. The
//! entry point is `run`. Results go to standard output, and logs and errors go to standard error.
//!
//! The commands' logic is in the crates that this one depends on. glowplug-server reuses the
//! logging and printing code.

mod api_access;
mod disks;
mod doctor;
mod etcd;
mod initrd;
mod install;
mod iso;
pub mod log;
pub mod manual;
mod mirror;
mod node;
pub mod output;
mod render;
mod status;
mod system_args;
mod task;
mod translate;
pub mod upgrade;

use std::ffi::OsString;
use std::io::Write;
use std::path::Path;
use std::process::ExitCode;

use clap::{ArgMatches, CommandFactory, FromArgMatches, Parser, Subcommand};

use glowplug_base::failure::Failure;
use glowplug_base::fetch::without_logins;
use glowplug_base::sys::files;
use glowplug_installer::boot;

use output::print;

/// Installer and node agent for bare-metal Kubernetes
#[derive(Parser)]
#[command(name = "glowplug", version, args_override_self = true)]
#[command(
    after_help = "Exit status: 0 on success, 2 if the command was refused and nothing changed, 1 on any other failure."
)]
pub struct Cli {
    /// Log in more detail
    #[arg(short, long, global = true, help_heading = "Logging")]
    verbose: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Download, verify and write an OS image to disk, and install its config
    Install(Box<install::Args>),
    /// Bring this node's certificates, kubeconfig and kubelet config up to date
    Node(node::NodeArgs),
    /// Show what is installed, each certificate's expiry, and what `node` would change
    Status(status::StatusArgs),
    /// Find the first problem that stops this node from working, and say how to fix it
    Doctor(doctor::DoctorArgs),
    /// On a controller, apply the cluster's manifests once the API server answers
    Apply(node::RootArgs),
    /// Upgrade this running node to new settings and programs, and roll back if that fails
    Upgrade(upgrade::UpgradeArgs),
    /// Upgrade this node when a glowplug-server rollout reaches it; glowplug-follow.service runs
    /// this
    Follow(upgrade::PlaceArgs),
    /// Keep the upgrade that this boot tries out, or roll it back; glowplug-confirm.service runs
    /// this
    Confirm,
    /// Relay this node's connections from 127.0.0.1:7445 to an API server that is ready;
    /// glowplug-balance.service runs this
    Balance(api_access::BalanceArgs),
    /// On a controller, hold the API's virtual addresses while it is elected; glowplug-vip.service
    /// runs this
    Vip(api_access::VipArgs),
    /// Fetch a new node's programs over its bond or VLAN; glowplug-fetch.service runs this
    Fetch,
    /// Give a replaced network card the old card's network; glowplug-ports.service runs this
    Ports,
    /// Act for glowplug-server while it reinstalls or removes a machine; `follow` runs this
    #[command(hide = true)]
    Task(task::TaskArgs),
    /// Write containerd's config with this node's registries; containerd.service runs this
    ContainerdConfig,
    /// On a controller, list etcd's members, or back up or restore etcd
    Etcd(etcd::EtcdArgs),
    /// List the disks, and why each would or would not be chosen
    Disks(disks::DisksArgs),
    /// Convert a Butane or Ignition config, plus snippets, into one Ignition config
    Translate(translate::TranslateArgs),
    /// Generate Matchbox's data, the control plane's assets and its secrets from a cluster file
    Render(render::RenderArgs),
    /// Fill an asset cache for Matchbox or glowplug-server with verified files
    Mirror(mirror::MirrorArgs),
    /// Build the PXE initramfs
    Initrd(initrd::InitrdArgs),
    /// Build an ISO for virtual media and USB sticks
    Iso(iso::IsoArgs),
    #[command(flatten)]
    Manual(manual::Manual),
}

/// Runs this process's command line. `--version` prints `version`.
pub fn run(version: &'static str) -> ExitCode {
    let mut arguments: Vec<OsString> = std::env::args_os().collect();
    let name = arguments
        .first()
        .map(|path| files::name_of(Path::new(path)))
        .unwrap_or_default();
    let is_flatcar_install = name == "flatcar-install";
    match name.as_str() {
        // A container's first process is also PID 1, so the program's name must be init as well.
        "init" if std::process::id() == 1 => boot::init::run(log::start),
        "modprobe" => return load_module(&arguments),
        _ if is_flatcar_install => {
            drop(arguments.splice(..1, ["glowplug".into(), "install".into()]))
        }
        _ => {}
    }
    let parsed = Cli::command()
        .version(version)
        .try_get_matches_from(arguments);
    let parsed = parsed.and_then(|matches| Ok((Cli::from_arg_matches(&matches)?, matches)));
    log::start(parsed.as_ref().is_ok_and(|(cli, _)| cli.verbose));
    conclude(parsed, |(cli, mut matches)| {
        let command_matches = matches.remove_subcommand().unwrap_or_default().1;
        dispatch(cli.command, command_matches, is_flatcar_install, version)
    })
}

/// Runs the parsed command, or prints the usage error or help, and returns the exit status.
pub fn conclude<T>(
    parsed: Result<T, clap::Error>,
    run: impl FnOnce(T) -> Result<(), Failure>,
) -> ExitCode {
    let outcome = match parsed {
        Ok(cli) => run(cli),
        Err(usage_error) if usage_error.use_stderr() => {
            let _ = std::io::stderr()
                .write_all(without_logins(&usage_error.render().to_string()).as_bytes());
            return ExitCode::from(2);
        }
        Err(help) => {
            print(help.render());
            Ok(())
        }
    };
    outcome.and_then(|()| output::finish()).map_or_else(
        |failure| {
            tracing::error!("{failure}");
            ExitCode::from(failure.exit_status())
        },
        |()| ExitCode::SUCCESS,
    )
}

fn dispatch(
    command: Command,
    command_matches: ArgMatches,
    is_flatcar_install: bool,
    version: &str,
) -> Result<(), Failure> {
    match command {
        Command::Install(args) => install::run(&args, command_matches, is_flatcar_install),
        Command::Node(args) => node::run(&args),
        Command::Status(args) => status::run(&args),
        Command::Doctor(args) => doctor::run(&args),
        Command::Apply(args) => node::apply(&args),
        Command::Upgrade(args) => upgrade::run(args),
        Command::Follow(args) => upgrade::follow(&args, version),
        Command::Confirm => upgrade::confirm(),
        Command::Balance(args) => api_access::balance(args),
        Command::Vip(args) => api_access::vip(args),
        Command::Fetch => glowplug_agent::fetches::run().map_err(Failure::Failed),
        Command::Ports => glowplug_installer::net::new_cards::adopt().map_err(Failure::Failed),
        Command::Task(args) => task::run(&args).map(print).map_err(Failure::Failed),
        Command::ContainerdConfig => {
            glowplug_agent::registries::write_containerd_config().map_err(Failure::Failed)
        }
        Command::Etcd(args) => etcd::run(&args),
        Command::Disks(args) => disks::run(&args).map_err(Failure::Refused),
        Command::Translate(args) => translate::run(&args).map_err(Failure::Refused),
        Command::Render(args) => render::run(&args),
        Command::Mirror(args) => mirror::run(args),
        Command::Initrd(args) => initrd::run(&args),
        Command::Iso(args) => iso::run(&args),
        Command::Manual(manual) => manual.write(Cli::command()),
    }
}

/// Handles `modprobe -q -- NAME`, which the kernel runs to load a module from the initramfs.
fn load_module(arguments: &[OsString]) -> ExitCode {
    let name = arguments.last().map(|name| name.to_string_lossy());
    let loaded = boot::modules::probe(&name.unwrap_or_default());
    ExitCode::from(u8::from(loaded.is_err()))
}
