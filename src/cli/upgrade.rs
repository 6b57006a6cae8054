//! `glowplug upgrade`, and `glowplug follow`, which runs it for glowplug-server.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;

use super::output::print;
use crate::failure::Failure::{self, Failed, Refused};
use crate::node::settings::{DEFAULT_PATH, MAX_SETTINGS_BYTES};
use crate::node::upgrade::{self, Request};
use crate::node::{Options, Root, follow};
use crate::pki::server::protocol::Limits;
use crate::sys::files;

/// What `glowplug-server rollout` takes too.
#[derive(clap::Args)]
pub struct StepArgs {
    /// Say what would be done, and do nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Also drain and reboot, as an update of the system needs
    #[arg(long)]
    pub reboot: bool,
    /// How long a machine may take to be healthy again
    #[arg(long, value_name = "SECONDS", default_value_t = 300)]
    timeout: u32,
    /// How long its pods may take to leave
    #[arg(long, value_name = "SECONDS", default_value_t = 600)]
    drain_timeout: u32,
    /// Leave the pods where they are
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

#[derive(clap::Args)]
pub struct UpgradeArgs {
    /// The new settings, which take the place of the present ones once the node is healthy
    #[arg(value_name = "FILE", default_value = DEFAULT_PATH)]
    settings: PathBuf,
    #[command(flatten)]
    step: StepArgs,
    /// What the server's cache has, in JSON
    #[arg(long, value_name = "FILE", hide = true)]
    sources: Option<PathBuf>,
}

fn options() -> Options {
    Options {
        root: Root(None),
        force: false,
        at_boot: false,
        only_renews: false,
        timeout: Duration::from_secs(60),
    }
}

pub fn run(args: UpgradeArgs) -> Result<(), Failure> {
    let read = |path: PathBuf| {
        anyhow::Ok(serde_json::from_slice(&files::read(
            &path,
            MAX_SETTINGS_BYTES,
        )?)?)
    };
    let cached = args.sources.map(read).transpose().context("--sources");
    let request = Request {
        path: args.settings,
        cached: cached.map_err(Refused)?.unwrap_or_default(),
        limits: args.step.limits(),
        reboots: args.step.reboot,
    };
    if args.step.dry_run {
        let lines = upgrade::preview(&request, &options()).map_err(Refused)?;
        print(if lines.is_empty() {
            "up to date\n"
        } else {
            &lines
        });
    } else {
        print(format_args!("{}\n", upgrade::run(&request, &options())?));
    }
    Ok(())
}

pub fn follow() -> Result<(), Failure> {
    follow::run(&options()).map_err(Failed)
}
