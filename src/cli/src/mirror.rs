//! `glowplug mirror`.

use std::path::PathBuf;

use anyhow::Context;

use glowplug_base::failure::Failure::{self, Refused};
use glowplug_installer::install::options::{NetworkArgs, location};
use glowplug_installer::os::release::ReleaseArgs;
use glowplug_provision::cluster_file::ReadOptions;
use glowplug_provision::mirror;
use glowplug_provision::own_files::GlowplugFiles;

use super::output::print;

#[derive(clap::Args)]
pub struct MirrorArgs {
    /// Mirror all that this cluster file's machines need, instead of one version
    #[arg(conflicts_with_all = ["os", "os_version", "channel", "oem"])]
    cluster: Option<PathBuf>,
    /// Matchbox's assets folder
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    /// flatcar or fedora-coreos [default: flatcar]
    #[arg(long, value_name = "SYSTEM")]
    os: Option<String>,
    /// Its version [default: current]
    #[arg(short = 'V', long, value_name = "VERSION")]
    os_version: Option<String>,
    /// stable, beta, alpha or lts, or Fedora CoreOS's stable, testing or next [default: stable]
    #[arg(short = 'C', long)]
    channel: Option<String>,
    /// Also mirror this OEM's image
    #[arg(long)]
    oem: Option<String>,
    /// Fetch the system from this mirror instead of its own servers
    #[arg(short = 'b', long, value_name = "URL")]
    base_url: Option<String>,
    /// Trust this OpenPGP key instead of the system's
    #[arg(short = 'k', long, value_name = "FILE")]
    key: Option<String>,
    /// The folder that packaging/build-pxe made; may be repeated for another architecture
    /// [default: those beside this program]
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
        let recorded = glowplug_provision::render::recorded_above(&output)?;
        glowplug_provision::load_cluster(path, &ReadOptions::for_matchbox(true, recorded.as_ref()))
    };
    let cluster = cluster.as_ref().map(load).transpose().map_err(Refused)?;
    let binary = std::env::current_exe().context("finding glowplug's own file");
    let own = binary.and_then(|binary| GlowplugFiles::find(&binary, &pxe));
    let own = own.map_err(Refused)?;
    match &cluster {
        Some(cluster) => own.check_for(cluster),
        None => own.check_has(Default::default(), "the release"),
    }
    .map_err(Refused)?;
    let mut wanted = mirror::Wanted {
        key: location("-k", &key).map_err(Refused)?,
        own: Some(own),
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
    mirror::run(&network.fetcher().map_err(Refused)?, &wanted, &output)?
        .iter()
        .for_each(|line| print(format_args!("{line}\n")));
    Ok(())
}
