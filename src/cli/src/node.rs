//! The commands `glowplug node` and `glowplug apply`. On a controller, `apply` runs after `node`.

use std::path::PathBuf;
use std::time::Duration;

use glowplug_agent::settings::DEFAULT_PATH;
use glowplug_agent::{Options, Root};
use glowplug_base::failure::Failure::{self, Refused};

use super::output::print;

#[derive(clap::Args)]
pub struct RootArgs {
    /// Read and write the node's files under this folder, and do not start or stop services
    #[arg(long, global = true, value_name = "DIR")]
    root: Option<PathBuf>,
    /// How long to keep retrying without progress
    #[arg(long, global = true, value_name = "SECONDS", default_value_t = 60)]
    timeout: u32,
}

impl RootArgs {
    pub fn options(&self) -> Options {
        Options {
            root: Root(self.root.clone()),
            force: false,
            at_boot: false,
            only_renews: false,
            timeout: Duration::from_secs(self.timeout.into()),
        }
    }
}

#[derive(clap::Args)]
pub struct NodeArgs {
    /// The node's settings, in YAML or JSON
    #[arg(long, value_name = "FILE", default_value = DEFAULT_PATH)]
    config: PathBuf,
    /// Show what would change, with a diff, but change nothing
    #[arg(long)]
    dry_run: bool,
    /// Issue new keys and certificates even if the current ones are valid
    #[arg(long)]
    force: bool,
    /// Leave routine renewals to the timer, so that booting does not wait for the CA
    #[arg(long)]
    boot: bool,
    /// Only renew certificates, as the timer does; report other drift without correcting it
    #[arg(long, conflicts_with = "boot")]
    renew: bool,
    #[command(flatten)]
    root_args: RootArgs,
}

pub fn run(args: &NodeArgs) -> Result<(), Failure> {
    let options = Options {
        force: args.force,
        at_boot: args.boot,
        only_renews: args.renew,
        ..args.root_args.options()
    };
    let settings = glowplug_agent::load_settings(&args.config, &options.root).map_err(Refused)?;
    let mut lines: Vec<_> = if args.dry_run {
        let changes = glowplug_agent::status::inspect(&settings, &options)
            .map_err(Refused)?
            .changes;
        changes
            .iter()
            .filter(|change| !args.renew || change.is_renewal())
            .map(|change| format!("{change}\n{}", change.diff))
            .collect()
    } else {
        glowplug_agent::update(&settings, &options)?
            .iter()
            .map(|path| format!("wrote {path}\n"))
            .collect()
    };
    if args.renew {
        let drifted_paths = glowplug_agent::status::left_by_renewal(
            &settings,
            args.root_args.options(),
            args.dry_run,
        );
        lines.extend(
            drifted_paths
                .iter()
                .map(|path| format!("left {path}, which differs from the settings\n")),
        );
    }
    print(if lines.is_empty() {
        "up to date\n".to_owned()
    } else {
        lines.concat()
    });
    Ok(())
}

pub fn apply(root_args: &RootArgs) -> Result<(), Failure> {
    let Options { root, timeout, .. } = root_args.options();
    glowplug_agent::apply::run(&root, timeout)?
        .iter()
        .for_each(|object| {
            print(format_args!(
                "applied {}\n",
                glowplug_agent::apply::label(object)
            ))
        });
    Ok(())
}
