//! `glowplug task`, which carries out one `NodeTask`.

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use tracing::warn;

use glowplug_agent::etcd::transfer;
use glowplug_agent::rotation::{self, pods, secrets};
use glowplug_agent::{Options, config_path, tasks};
use glowplug_base::fetch::RetryError;
use glowplug_base::sys::{kexec, process};
use glowplug_cluster::node_task::{Departure, NodeTask};
use glowplug_installer::boot::wipe;
use glowplug_installer::disk::inventory::Machine;
use glowplug_installer::disk::{choose, uefi};

use super::node::RootArgs;

#[derive(clap::Args)]
pub struct TaskArgs {
    stage: Stage,
    /// The task, in JSON
    task: String,
    /// The node's settings file
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    root_args: RootArgs,
}

/// Only a departure has more than a start.
#[derive(Clone, Copy, clap::ValueEnum)]
enum Stage {
    Start,
    Finish,
    Abandon,
}

/// Returns what the task waits for, or the list that it asks for.
pub fn run(args: &TaskArgs) -> Result<String> {
    let options = args.root_args.options();
    let root = &options.root;
    let config = config_path(args.config.as_deref(), root)?;
    let outcome = match serde_json::from_str(&args.task)? {
        NodeTask::Drain { node, age_seconds } => tasks::drain(&node, age_seconds, root),
        NodeTask::Uncordon { node } => tasks::uncordon(&node, root),
        NodeTask::DeleteNode { node } => tasks::delete_node(&node, root),
        NodeTask::RemoveMember { name } => tasks::remove_member(&name, root),
        NodeTask::ListDisks => {
            ensure!(root.is_live(), "a folder has no disks");
            let disks = wipe::own_disks(&Machine::this());
            return Ok(Vec::from_iter(disks.iter().map(choose::summary)).join("\n"));
        }
        NodeTask::Leave { departure } => {
            return depart(&departure, args.stage, &options).map(|()| String::new());
        }
        NodeTask::RewriteSecrets { key_name, from } => {
            return Ok(serde_json::to_string(&secrets::rewrite(
                &key_name, from, root,
            )?)?);
        }
        NodeTask::FindOldPods {
            age_seconds,
            evicts,
        } => {
            return Ok(serde_json::to_string(&pods::find_old(
                age_seconds,
                evicts,
                root,
            )?)?);
        }
        NodeTask::RenewTokenSecrets => secrets::renew_tokens(root).map_err(RetryError::transient),
        NodeTask::ForgetFormerCas => {
            rotation::forget_former_cas(root).map_err(RetryError::transient)
        }
        NodeTask::SendSnapshot { transfer } => {
            transfer::send(&transfer, &config, &options).map_err(RetryError::Final)
        }
        NodeTask::RestoreSnapshot { transfer, size } => {
            transfer::restore(&transfer, size, &config, &options).map_err(RetryError::Final)
        }
        NodeTask::Unknown => bail!("its glowplug is too old for this task; a rollout upgrades it"),
    };
    match outcome {
        Ok(()) => Ok(String::new()),
        Err(RetryError::Transient(cause, _)) => Ok(format!("{cause:#}")),
        Err(RetryError::Final(error)) => Err(error),
    }
}

/// A restart goes through the firmware if that can be told to boot from the network, because some
/// hardware hangs at kexec. If kexec is refused too, the machine's own boot order decides.
fn depart(departure: &Departure, stage: Stage, options: &Options) -> Result<()> {
    let Departure::Restarting {
        boot_mac,
        installer,
    } = departure
    else {
        return match stage {
            Stage::Finish => tasks::stop_for_good(&options.root),
            Stage::Start | Stage::Abandon => Ok(()),
        };
    };
    if !options.root.is_live() {
        return Ok(());
    }
    let entry = (boot_mac.as_ref()).and_then(|mac| uefi::network_entry(mac.parse().ok()?));
    match stage {
        Stage::Start => {
            kexec::unload();
            if let Some(installer) = installer.as_ref().filter(|_| entry.is_none()) {
                match tasks::load_installer(installer, options) {
                    // The firmware may still boot from the network.
                    Err(error) if boot_mac.is_some() => warn!("{error:#}"),
                    loaded => loaded?,
                }
            }
        }
        Stage::Abandon => kexec::unload(),
        Stage::Finish => {
            if let Some(Err(error)) = entry.map(uefi::boot_next) {
                warn!("{error:#}");
            }
            let verb = if kexec::is_loaded() {
                "kexec"
            } else {
                "reboot"
            };
            process::run(
                Command::new("systemctl").arg(verb),
                b"",
                Duration::from_secs(90),
            )?;
        }
    }
    Ok(())
}
