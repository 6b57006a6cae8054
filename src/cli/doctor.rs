//! `glowplug doctor`.

use std::path::PathBuf;

use anyhow::anyhow;

use super::node::RootArgs;
use super::output::print;
use crate::failure::Failure::{self, Failed, Refused};
use crate::fetch::without_logins;
use crate::node;
use crate::node::doctor::{self, Broken, Finding};
use crate::node::settings::DEFAULT_PATH;

#[derive(clap::Args)]
#[command(
    after_help = "Exit status: 0 all is well, 1 something is broken, 2 the settings cannot be used."
)]
pub struct DoctorArgs {
    /// The node's settings, in YAML or JSON
    #[arg(long, value_name = "FILE", default_value = DEFAULT_PATH)]
    config: PathBuf,
    #[command(flatten)]
    root_args: RootArgs,
}

pub fn run(args: &DoctorArgs) -> Result<(), Failure> {
    let options = args.root_args.options();
    let settings = node::load_settings(&args.config, &options.root).map_err(Refused)?;
    let line = |name: &str, state: &str, words: &str| {
        print(without_logins(&format!("{name:<14}{state:<9}{words}\n")))
    };
    let tell = |name: &str, finding| match finding {
        Finding::Good(words) => line(name, "ok", &words),
        Finding::Skipped(words) => line(name, "skipped", words),
    };
    doctor::examine(&settings, &options, tell).map_err(|(name, Broken { cause, remedy })| {
        line(name, "BROKEN", &cause);
        Failed(anyhow!("{name}: {remedy}"))
    })
}
