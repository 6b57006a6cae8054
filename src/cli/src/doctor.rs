//! `glowplug doctor`.

use std::path::PathBuf;

use anyhow::anyhow;

use glowplug_agent::doctor::{self, Broken, Finding};
use glowplug_agent::settings::DEFAULT_PATH;
use glowplug_base::failure::Failure::{self, Failed, Refused};
use glowplug_base::fetch::without_logins;

use super::node::RootArgs;
use super::output::print;

#[derive(clap::Args)]
#[command(
    after_help = "Exit status: 0 healthy, 1 something is broken, 2 the settings cannot be used."
)]
pub struct DoctorArgs {
    /// The node's settings, in YAML or JSON
    #[arg(long, value_name = "FILE", default_value = DEFAULT_PATH)]
    config: PathBuf,
    /// For glowplug follow: run the routine checks, and print the first failure as JSON
    #[arg(long, hide = true)]
    routine: bool,
    #[command(flatten)]
    root_args: RootArgs,
}

pub fn run(args: &DoctorArgs) -> Result<(), Failure> {
    let options = args.root_args.options();
    let settings = glowplug_agent::load_settings(&args.config, &options.root).map_err(Refused)?;
    if args.routine {
        print(serde_json::json!(doctor::routine(&settings, &options)));
        return Ok(());
    }
    let print_line = |name: &str, state: &str, message: &str| {
        print(without_logins(&format!("{name:<14}{state:<9}{message}\n")))
    };
    let print_finding = |name: &str, finding| match finding {
        Finding::Good(message) => print_line(name, "ok", &message),
        Finding::Skipped(message) => print_line(name, "skipped", message),
    };
    doctor::examine(&settings, &options, print_finding).map_err(
        |(name, Broken { cause, remedy })| {
            print_line(name, "BROKEN", &cause);
            Failed(anyhow!("{name}: {remedy}"))
        },
    )
}
