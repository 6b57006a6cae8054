//! `glowplug mirror`.

use std::path::{Path, PathBuf};

use anyhow::Context;
use tracing::warn;

use glowplug_base::failure::Failure::{self, Failed, Refused};
use glowplug_base::fetch::{Fetcher, Location};
use glowplug_base::sys::files;
use glowplug_installer::install::options::{NetworkArgs, location};
use glowplug_installer::os::release::ReleaseArgs;
use glowplug_provision::cluster_file::served::ServedBy;
use glowplug_provision::cluster_file::{self, Cluster, MAX_CLUSTER_BYTES, OnDisk, ReadOptions};
use glowplug_provision::glowplug_files::GlowplugFiles;
use glowplug_provision::mirror;

use super::output::print;

#[derive(clap::Args)]
pub struct MirrorArgs {
    /// Mirror everything that the machines in this cluster file need, instead of one OS version
    #[arg(conflicts_with_all = ["os", "os_version", "channel", "oem"])]
    cluster: Option<PathBuf>,
    /// Matchbox's assets folder, or a folder to carry to glowplug-server
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    #[arg(long, value_name = "SYSTEM", help = glowplug_installer::os::option_help())]
    os: Option<String>,
    /// The operating system's version [default: current]
    #[arg(short = 'V', long, value_name = "VERSION")]
    os_version: Option<String>,
    /// The channel: stable, beta, alpha or lts; for Fedora CoreOS, stable, testing or next
    /// [default: stable]
    #[arg(short = 'C', long)]
    channel: Option<String>,
    /// Also mirror this OEM's image
    #[arg(long)]
    oem: Option<String>,
    /// Download the operating system from this mirror instead of its official servers
    #[arg(short = 'b', long, value_name = "URL")]
    base_url: Option<String>,
    /// Trust this OpenPGP key instead of the operating system's official key
    #[arg(short = 'k', long, value_name = "FILE")]
    key: Option<String>,
    /// The PXE folder built by packaging/build-pxe; may be repeated for another architecture
    /// [default: the PXE folders beside this program]
    #[arg(long, value_name = "DIR")]
    pxe: Vec<PathBuf>,
    #[command(flatten)]
    network: NetworkArgs,
}

pub fn run(args: MirrorArgs) -> Result<(), Failure> {
    let MirrorArgs {
        cluster,
        output,
        os,
        os_version,
        channel,
        oem,
        base_url,
        key,
        pxe,
        network,
    } = args;
    let load = |path: &PathBuf| {
        if cluster_file::is_for_server(&files::read(path, MAX_CLUSTER_BYTES)?) {
            let options = ReadOptions {
                by: ServedBy::USUAL_SERVER,
                recorded: None,
                includes: &OnDisk,
            };
            return glowplug_provision::load_cluster(path, &options);
        }
        let recorded = glowplug_provision::render::recorded_above(&output)?;
        glowplug_provision::load_cluster(path, &ReadOptions::for_matchbox(true, recorded.as_ref()))
    };
    let cluster = cluster.as_ref().map(load).transpose().map_err(Refused)?;
    let (key, fetcher) = (location("-k", &key), network.fetcher());
    let (key, fetcher) = (key.map_err(Refused)?, fetcher.map_err(Refused)?);
    if let Some(cluster) = cluster.as_ref().filter(|cluster| cluster.served.is_some()) {
        return for_server(cluster, key, &base_url, &fetcher, &output);
    }
    let binary = std::env::current_exe().context("finding the path of the glowplug binary");
    let glowplug_files = binary.and_then(|binary| GlowplugFiles::find(&binary, &pxe));
    let glowplug_files = glowplug_files.map_err(Refused)?;
    match &cluster {
        Some(cluster) => glowplug_files.check_for(cluster),
        None => glowplug_files.check_has(Default::default(), "the release"),
    }
    .map_err(Refused)?;
    let mut wanted = mirror::Wanted {
        key,
        glowplug_files: Some(glowplug_files),
        ..mirror::Wanted::default()
    };
    match &cluster {
        Some(cluster) => wanted.add_cluster(cluster, |_| true, &base_url),
        None => wanted
            .add_release(ReleaseArgs {
                os,
                os_version,
                channel,
                oem,
                base_url,
                ..ReleaseArgs::default()
            })
            .map_err(Refused)?,
    }
    fill(&fetcher, &wanted, &output)
}

fn fill(fetcher: &Fetcher, wanted: &mirror::Wanted, output: &Path) -> Result<(), Failure> {
    for line in mirror::run(fetcher, wanted, output)? {
        print(format_args!("{line}\n"));
    }
    Ok(())
}

/// Fills a folder that can take the place of the server's cache. The server adds glowplug's own
/// files itself.
fn for_server(
    cluster: &Cluster,
    key: Option<Location>,
    base_url: &Option<String>,
    fetcher: &Fetcher,
    output: &Path,
) -> Result<(), Failure> {
    let machines = || cluster.machines.iter();
    if let Some(machine) = machines().find(|machine| !machine.provisioning.os.is_cached) {
        warn!(
            "{} would not use this folder; set cached_install: true",
            machine.member.name
        );
    }
    let mut wanted = mirror::Wanted {
        key,
        ..mirror::Wanted::default()
    };
    wanted.add_cluster(cluster, |_| true, base_url);
    machines().for_each(|machine| wanted.add_update(machine, base_url));
    for part in wanted.into_parts() {
        match fill(fetcher, &part.wanted, output) {
            // Only a machine that already runs another release needs an update.
            Err(failure) if !part.wanted.updates.is_empty() => {
                warn!("no rollout can move a machine to this release: {failure}")
            }
            filled => filled.and_then(|()| part.mark_complete(output).map_err(Failed))?,
        }
    }
    Ok(())
}
