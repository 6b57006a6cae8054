//! `glowplug translate`.

use std::path::PathBuf;

use anyhow::Result;

use glowplug_base::fetch::Location;
use glowplug_base::warnings::Warnings;
use glowplug_ignition::{MAX_CONFIG_BYTES, load};
use glowplug_installer::install::options::NetworkArgs;

use super::output::print;

#[derive(clap::Args)]
pub struct TranslateArgs {
    /// The Butane or Ignition config; - reads standard input
    file: String,
    /// A Butane or Ignition snippet to merge into the config; may be repeated, and a later one wins
    #[arg(long, value_name = "FILE")]
    snippet: Vec<String>,
    /// The folder that `local` paths are relative to
    #[arg(short = 'd', long, value_name = "DIR")]
    files_dir: Option<PathBuf>,
    /// Fail on any warning
    #[arg(short, long)]
    strict: bool,
    #[command(flatten)]
    network: NetworkArgs,
}

pub fn run(args: &TranslateArgs) -> Result<()> {
    glowplug_base::sys::allocator::set_unchanged(true);
    let fetcher = args.network.fetcher()?;
    let options = load::Options {
        files_dir: args.files_dir.as_deref(),
        note: None,
        strict: args.strict,
        read_by: load::ReadBy::Ignition,
    };
    let read = |name: &String| {
        let location: Location = if name == "-" { "/dev/stdin" } else { name }.parse()?;
        Warnings::logged(|warnings| {
            load::load(
                &location.to_string(),
                &fetcher.read(&location, MAX_CONFIG_BYTES)?,
                options,
                warnings,
            )
        })
    };
    let mut loaded = load::all([&args.file].into_iter().chain(&args.snippet).map(read))?;
    let first = loaded.remove(0);
    let json = match loaded.is_empty() {
        true => first.json,
        false => load::combine(
            first.config,
            loaded.into_iter().map(|snippet| snippet.config).collect(),
        )?
        .to_string(),
    };
    print(format_args!("{}\n", json.trim_end_matches('\n')));
    Ok(())
}
