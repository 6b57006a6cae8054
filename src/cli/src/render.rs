//! `glowplug render`.

use std::path::PathBuf;

use glowplug_base::failure::Failure::{self, Refused};
use glowplug_provision::cluster_file::ReadOptions;
use glowplug_provision::render;

use super::output::print;

#[derive(clap::Args)]
pub struct RenderArgs {
    /// The cluster file, in YAML or JSON
    cluster: PathBuf,
    /// Where to write matchbox/, assets/ and secrets/
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    /// Allow secrets in configs, even though Matchbox serves them to anyone who asks
    #[arg(long)]
    allow_secrets: bool,
    /// Show what would change for each machine and how to apply it, but write nothing
    #[arg(long)]
    dry_run: bool,
}

pub fn run(args: &RenderArgs) -> Result<(), Failure> {
    let recorded = render::recorded(&args.output).map_err(Refused)?;
    let read_options = ReadOptions::for_matchbox(args.allow_secrets, recorded.as_ref());
    let cluster =
        glowplug_provision::load_cluster(&args.cluster, &read_options).map_err(Refused)?;
    let render::Outcome {
        machines,
        written,
        unchanged,
        removed,
    } = render::render(&cluster, &args.cluster, &args.output, args.dry_run)?;
    let list: String = (machines.iter())
        .map(|machine| match args.dry_run {
            true => format!("{machine:#}"),
            false => machine.to_string(),
        })
        .collect();
    let would = if args.dry_run { "would be " } else { "" };
    print(format_args!(
        "{} machine(s) in {}: {written} file(s) {would}written, {unchanged} unchanged, {removed} removed\n{list}",
        cluster.machines.len(),
        args.output.display()
    ));
    Ok(())
}
