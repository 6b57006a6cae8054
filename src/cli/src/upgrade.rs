//! `glowplug upgrade`, and `glowplug follow`, which runs an upgrade when glowplug-server orders
//! one.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use tracing::{Dispatch, Event, Level, Subscriber};
use tracing_subscriber::fmt::FormatFields;
use tracing_subscriber::fmt::format::{DefaultFields, Writer};
use tracing_subscriber::layer::{self, Layer, SubscriberExt};

use glowplug_agent::monitor::Monitor;
use glowplug_agent::settings::MAX_SETTINGS_BYTES;
use glowplug_agent::upgrade::events::{self, UpgradeEvent};
use glowplug_agent::{Options, Root, ThisHost, UpgradeRequest, follow, upgrade};
use glowplug_base::failure::Failure::{self, Failed, Refused};
use glowplug_base::fetch::without_logins;
use glowplug_base::sys::files;
use glowplug_cluster::protocol::Limits;

use super::output::print;
use super::system_args::{self, SystemArgs};

/// The flags that `glowplug upgrade` shares with `glowplug-server rollout`.
#[derive(clap::Args)]
pub struct StepArgs {
    /// Show what would be done, and change nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Also drain and reboot the machine, which an operating system update needs
    #[arg(long)]
    pub reboot: bool,
    /// How long a machine may take to become healthy again
    #[arg(long, value_name = "SECONDS", default_value_t = 300)]
    timeout: u32,
    /// How long draining a machine's pods may take
    #[arg(long, value_name = "SECONDS", default_value_t = 600)]
    drain_timeout: u32,
    /// Do not drain; leave the pods running on the machine
    #[arg(long)]
    no_drain: bool,
}

impl StepArgs {
    pub fn limits(&self) -> Limits {
        Limits {
            health_seconds: self.timeout,
            drain_seconds: self.drain_timeout,
            skips_drain: self.no_drain,
        }
    }
}

/// Where the node's files are.
#[derive(clap::Args, Default)]
pub struct PlaceArgs {
    /// The node's settings file [default: /etc/glowplug/node.yaml, under --root]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Change only the files under this folder; do not touch services or call the Kubernetes API
    #[arg(long, value_name = "DIR")]
    root: Option<PathBuf>,
}

impl PlaceArgs {
    fn host_and_options(&self) -> (ThisHost, Options) {
        let root = Root(self.root.clone());
        let options = Options {
            root: root.clone(),
            force: false,
            at_boot: false,
            only_renews: false,
            timeout: Duration::from_secs(60),
        };
        (ThisHost { root }, options)
    }
}

#[derive(clap::Args)]
pub struct UpgradeArgs {
    /// The new settings, which replace the current ones once the node is healthy [default: those
    /// in --ignition, or else the current settings]
    #[arg(value_name = "FILE")]
    settings: Option<PathBuf>,
    #[command(flatten)]
    system: SystemArgs,
    #[command(flatten)]
    step: StepArgs,
    #[command(flatten)]
    place: PlaceArgs,
    /// A JSON file that lists the downloads in the server's cache
    #[arg(long, value_name = "FILE", hide = true)]
    sources: Option<PathBuf>,
}

pub fn run(args: UpgradeArgs) -> Result<(), Failure> {
    if !events::are_requested() {
        return upgrade_or_preview(args).map(print);
    }
    let log = tracing::dispatcher::get_default(Dispatch::clone);
    let subscriber = tracing_subscriber::registry().with(ProgressEvents { log });
    let result = tracing::subscriber::with_default(subscriber, || upgrade_or_preview(args));
    print_event(&match &result {
        Ok(output) => UpgradeEvent::Succeeded {
            message: event_message(output),
        },
        Err(failure) => UpgradeEvent::Failed {
            message: event_message(&failure.to_string()),
        },
    });
    result.map(drop)
}

/// Puts a message on one line, and removes the user and password from any URL in it.
fn event_message(message: &str) -> String {
    without_logins(message).lines().collect()
}

fn print_event(event: &UpgradeEvent) {
    if let Ok(line) = serde_json::to_string(event) {
        print(format_args!("{line}\n"));
    }
}

/// Passes each log message on to the usual log, and also reports it as a progress event.
struct ProgressEvents {
    log: Dispatch,
}

impl<S: Subscriber> Layer<S> for ProgressEvents {
    fn on_event(&self, event: &Event<'_>, _: layer::Context<'_, S>) {
        if !self.log.enabled(event.metadata()) {
            return;
        }
        self.log.event(event);
        let is_warning = *event.metadata().level() == Level::WARN;
        let mut message = String::from(if is_warning { "warning: " } else { "" });
        if DefaultFields::new()
            .format_fields(Writer::new(&mut message), event)
            .is_ok()
        {
            print_event(&UpgradeEvent::Progress {
                message: event_message(&message),
            });
        }
    }
}

/// Returns the text for standard output.
fn upgrade_or_preview(args: UpgradeArgs) -> Result<String, Failure> {
    let (host, options) = args.place.host_and_options();
    let read = |path: PathBuf| {
        anyhow::Ok(serde_json::from_slice(&files::read(
            &path,
            MAX_SETTINGS_BYTES,
        )?)?)
    };
    let config = args.place.config.as_deref();
    let prepare = || {
        let turn = match &args.sources {
            Some(_) => upgrade::fetch_turn(config, &options).context("asking the server")?,
            None => args.system.turn()?,
        };
        // The file holds the settings in an Ignition config, for as long as the upgrade runs.
        let embedded = system_args::settings_in(&turn).filter(|_| args.settings.is_none());
        let embedded = embedded
            .map(|text| system_args::temporary(&text))
            .transpose()?;
        let path = (args.settings.clone()).or(embedded.as_ref().map(|(_, path)| path.clone()));
        let cached = args.sources.clone().map(read).transpose();
        let request = UpgradeRequest {
            path: path.unwrap_or(glowplug_agent::config_path(config, &options.root)?),
            config: args.place.config.clone(),
            cached: cached.context("--sources")?.unwrap_or_default(),
            limits: args.step.limits(),
            reboots: args.step.reboot,
            network_files: turn
                .network
                .as_ref()
                .map(system_args::network_files)
                .transpose()?,
            turn,
        };
        anyhow::Ok((request, embedded))
    };
    let (request, _embedded) = prepare().map_err(Refused)?;
    if !args.step.dry_run {
        return Ok(format!("{}\n", upgrade::run(&host, &request, &options)?));
    }
    let preview = upgrade::preview(&host, &request, &options).map_err(Refused)?;
    Ok(if preview.is_empty() {
        "up to date\n".to_owned()
    } else {
        preview
    })
}

pub fn confirm() -> Result<(), Failure> {
    let (host, options) = PlaceArgs::default().host_and_options();
    upgrade::confirm(&host, None, &options)
}

pub fn follow(place: &PlaceArgs, version: &str) -> Result<(), Failure> {
    let (host, options) = place.host_and_options();
    let config = place.config.as_deref();
    let monitor = glowplug_agent::config_path(config, &options.root)
        .and_then(|path| Monitor::start(path, &options.root, version))
        .map_err(Failed)?;
    follow::run(&host, config, &options, Some(&monitor)).map_err(Failed)
}
