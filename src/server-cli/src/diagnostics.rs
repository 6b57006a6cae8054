//! `glowplug-server logs` and `glowplug-server doctor`.

use anyhow::anyhow;
use tracing::warn;

use glowplug_base::failure::Failure::{self, Failed};
use glowplug_base::text;
use glowplug_cli::output::print;
use glowplug_cluster::diagnostics::{Diagnostic, MAX_LOG_LINES, MAX_OUTPUT_BYTES};
use glowplug_server::diagnostics;
use glowplug_server::store::Folder;

#[derive(clap::Args)]
pub struct LogsArgs {
    /// The machine's name, domain or MAC address
    name: String,
    /// Show only this systemd unit's lines, such as kubelet's
    #[arg(short, long)]
    unit: Option<String>,
    /// How many of the latest entries to show
    #[arg(short = 'n', long, value_name = "COUNT", default_value_t = 500)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_LOG_LINES)))]
    lines: u32,
}

pub fn logs(args: LogsArgs, folder: &Folder) -> Result<(), Failure> {
    let LogsArgs { name, unit, lines } = args;
    run(&name, Diagnostic::Logs { unit, lines }, folder)
}

pub fn doctor(name: &str, folder: &Folder) -> Result<(), Failure> {
    run(name, Diagnostic::Doctor, folder)
}

fn run(name: &str, diagnostic: Diagnostic, folder: &Folder) -> Result<(), Failure> {
    let answer = diagnostics::ask(folder, name, diagnostic)?;
    print(&answer.output);
    if answer.is_truncated {
        warn!(
            "only the last {} are shown",
            text::size(MAX_OUTPUT_BYTES as u64)
        );
    }
    (answer.error).map_or(Ok(()), |error| Err(Failed(anyhow!("on {name}: {error}"))))
}
