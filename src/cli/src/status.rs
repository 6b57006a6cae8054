//! `glowplug status`.

use std::path::PathBuf;

use anyhow::anyhow;
use serde::Serialize;

use glowplug_agent::settings::DEFAULT_PATH;
use glowplug_agent::status::Status;
use glowplug_base::failure::Failure::{self, Failed, Refused};
use glowplug_base::text;
use glowplug_installer::install::record::{self, Record};

use super::node::RootArgs;
use super::output::print;

#[derive(clap::Args)]
#[command(
    after_help = "This command only reads local files. To check the servers too, run glowplug doctor.\n\nExit status: 0 healthy, 1 needs attention, 2 the settings cannot be used."
)]
pub struct StatusArgs {
    /// The node's settings, in YAML or JSON
    #[arg(long, value_name = "FILE", default_value = DEFAULT_PATH)]
    config: PathBuf,
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    root_args: RootArgs,
}

#[derive(Serialize)]
struct Report {
    install: Option<Record>,
    #[serde(flatten)]
    node: Status,
}

pub fn run(args: &StatusArgs) -> Result<(), Failure> {
    let options = args.root_args.options();
    let node = glowplug_agent::load_settings(&args.config, &options.root)
        .and_then(|settings| glowplug_agent::status::inspect(&settings, &options))
        .map_err(Refused)?;
    let install =
        record::paths().find_map(|path| serde_json::from_slice(&options.root.read(&path)?).ok());
    let report = Report { install, node };
    print(if args.json {
        serde_json::to_string_pretty(&report).map_err(|error| Failed(error.into()))? + "\n"
    } else {
        table(&report)
    });
    if report.node.healthy {
        Ok(())
    } else {
        Err(Failed(anyhow!(
            "the node needs attention: a certificate is invalid or about to expire, or files differ from the settings; run glowplug node"
        )))
    }
}

fn table(Report { install, node }: &Report) -> String {
    let installed = install.as_ref().map_or("no record".to_owned(), |record| {
        format!(
            "{} on {}, by {}",
            record.version.as_ref().unwrap_or(&record.image),
            record.time,
            record.installer
        )
    });
    let row = |certificate: &glowplug_agent::status::Certificate| {
        let [expires, renews] = [&certificate.not_after, &certificate.renews_at]
            .map(|date| date.clone().unwrap_or_else(|| "-".into()));
        vec![
            certificate.path.clone(),
            certificate.state.to_owned(),
            expires,
            renews,
        ]
    };
    let certificates = text::table(
        &["CERTIFICATE", "STATE", "EXPIRES", "RENEWS"],
        node.certificates.iter().map(row).collect(),
    );
    let changes: String = node
        .changes
        .iter()
        .map(|change| format!("{change}\n"))
        .collect();
    let changes = if changes.is_empty() {
        "up to date\n"
    } else {
        &changes
    };
    format!(
        "Node:       {} ({})\nInstalled:  {installed}\n\n{certificates}\n{changes}no server was asked; to check the servers too, run glowplug doctor\n",
        node.node_name, node.role
    )
}
