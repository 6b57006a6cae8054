//! The `glowplug etcd` commands.

use std::path::PathBuf;

use anyhow::anyhow;

use glowplug_agent::Options;
use glowplug_agent::etcd::cluster::MemberRow;
use glowplug_agent::etcd::local::LocalMember;
use glowplug_agent::etcd::{defragment, join, snapshot};
use glowplug_agent::settings::DEFAULT_PATH;
use glowplug_base::failure::Failure::{self, Failed, Refused};
use glowplug_base::text;

use super::node::RootArgs;
use super::output::print;

#[derive(clap::Args)]
pub struct EtcdArgs {
    #[command(subcommand)]
    command: Command,
    /// The node's settings file; only `join` reads it
    #[arg(long, global = true, value_name = "FILE", default_value = DEFAULT_PATH)]
    config: PathBuf,
    #[command(flatten)]
    root_args: RootArgs,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Show each member's health and role; fail on an alarm, or unless all are healthy voting members
    Members {
        /// Print JSON instead of a table
        #[arg(long)]
        json: bool,
    },
    /// Write a snapshot, and verify it
    Backup {
        /// Where to write the snapshot; only an earlier snapshot of this cluster is overwritten
        file: PathBuf,
        /// Treat FILE as a folder of timestamped snapshots, and keep this many
        #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u8).range(1..))]
        keep: Option<u8>,
    },
    /// Restore a snapshot on this controller, as a cluster that the other controllers then join
    Restore {
        /// A snapshot that `backup` wrote
        file: PathBuf,
        /// Accept a copy of a member's database (member/snap/db), which has no checksum
        #[arg(long)]
        skip_hash_check: bool,
    },
    /// Free unused space, one member at a time, and cure the NOSPACE alarm; a timer runs this
    Defragment,
    /// Set this member's data aside, and join the other controllers' cluster again
    Rejoin,
    /// Remove the member of a controller that is permanently gone
    Remove {
        /// The member's name or id
        name: String,
    },
    /// Decide how etcd starts, and add it as a learner if needed; etcd-member.service runs this
    Join {
        /// Allow etcd to start an empty cluster, even if a cluster may have existed before
        #[arg(long)]
        new: bool,
    },
    /// Promote this learner to a voting member; glowplug-etcd-promote.service runs this
    Promote,
}

pub fn run(args: &EtcdArgs) -> Result<(), Failure> {
    let options = args.root_args.options();
    let local = LocalMember::open(&options.root).map_err(Refused)?;
    let message = match &args.command {
        Command::Members { json } => return members(&local, *json),
        Command::Backup { file, keep } => {
            let path = match keep {
                Some(keep) => snapshot::take_into(&local, file, *keep)?,
                None => snapshot::take(&local, file).map(|()| file.clone())?,
            };
            format!(
                "wrote {}; a restore also needs the CAs, signing-key.pem and any encryption.key",
                path.display()
            )
        }
        Command::Restore {
            file,
            skip_hash_check,
        } => {
            let kept = snapshot::restore(&local, file, !skip_hash_check)?;
            format!(
                "restored {}\n{}controllers with no etcd data join automatically; on the others, run glowplug etcd rejoin",
                file.display(),
                await_restart(&local, kept, &options)?
            )
        }
        Command::Defragment => defragment::run(&local, options.timeout)?,
        Command::Rejoin => await_restart(&local, join::rejoin(&local)?, &options)?
            .trim_end()
            .to_owned(),
        Command::Remove { name } => {
            join::remove(&local, name).map(|()| format!("removed {name}"))?
        }
        Command::Join { new: true } => {
            join::allow_new(&local)?;
            "etcd may start an empty cluster once, before the next boot".to_owned()
        }
        Command::Join { new: false } => {
            join::prepare(&local, || join::ask_server(&args.config, &options)).map_err(Failed)?
        }
        Command::Promote => {
            join::promote(&local, options.timeout).map_err(Failed)?;
            format!("{} is a voting member", local.name)
        }
    };
    print(format_args!("{message}\n"));
    Ok(())
}

/// Waits until the member, whose data was just replaced, is a voting member. Returns a line to
/// print.
fn await_restart(
    local: &LocalMember,
    kept: Option<PathBuf>,
    options: &Options,
) -> Result<String, Failure> {
    if let Some(kept) = kept {
        tracing::info!("the old data is kept in {}", kept.display());
    }
    if !local.is_systemd_service() {
        return Ok("start etcd here now\n".to_owned());
    }
    join::promote(local, options.timeout).map_err(Failed)?;
    Ok(format!("{} is a voting member\n", local.name))
}

fn members(local: &LocalMember, as_json: bool) -> Result<(), Failure> {
    let rows = local.rows().map_err(Failed)?;
    let cells = |row: &MemberRow| {
        let role = match (row.leader, row.learner) {
            (true, _) => "leader",
            (_, true) => "learner",
            _ => "follower",
        };
        vec![
            text::excerpt(&row.name),
            row.id.clone(),
            role.to_owned(),
            if row.healthy { "healthy" } else { "unhealthy" }.to_owned(),
            row.version.as_deref().map_or("-".into(), text::excerpt),
            row.database_bytes.map_or("-".into(), text::size),
            text::excerpt(&row.peer_url),
        ]
    };
    print(if as_json {
        serde_json::to_string_pretty(&rows).map_err(|error| Failed(error.into()))? + "\n"
    } else {
        let headings = ["NAME", "ID", "ROLE", "HEALTH", "VERSION", "SIZE", "PEER"];
        text::table(&headings, rows.iter().map(cells).collect())
    });
    if let Some(alarm) = rows.iter().find_map(|row| row.alarm.clone()) {
        return Err(Failed(alarm.into()));
    }
    match rows.iter().filter(|row| !row.healthy).count() {
        0 => Ok(()),
        count => Err(Failed(anyhow!(
            "{count} of {} member(s) are unhealthy",
            rows.len()
        ))),
    }
}
