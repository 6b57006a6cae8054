//! `glowplug node`, and `glowplug apply`, which follows it on a controller.

use std::path::PathBuf;
use std::time::Duration;

use glowplug_agent::settings::DEFAULT_PATH;
use glowplug_agent::{Options, Root};
use glowplug_base::failure::Failure::{self, Refused};

use super::output::print;

#[derive(clap::Args)]
pub struct RootArgs {
    /// Use the files under this folder, and touch no service
    #[arg(long, global = true, value_name = "DIR")]
    root: Option<PathBuf>,
    /// How long to go on retrying with no progress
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
    /// Issue new keys and certificates even if the present ones are good
    #[arg(long)]
    force: bool,
    /// Leave renewals that are merely due to the timer, so that a boot does not wait for the CA
    #[arg(long)]
    boot: bool,
    /// Renew certificates, and only report any other difference, as the timer does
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
        let left = glowplug_agent::status::left_by_renewal(
            &settings,
            args.root_args.options(),
            args.dry_run,
        );
        lines.extend(
            left.iter()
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
