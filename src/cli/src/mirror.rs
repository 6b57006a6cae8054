//! `glowplug mirror`.

use std::path::PathBuf;

use anyhow::Context;

use glowplug_base::failure::Failure::{self, Refused};
use glowplug_installer::install::options::{NetworkArgs, location};
use glowplug_installer::os::release::ReleaseArgs;
use glowplug_provision::cluster_file::ReadOptions;
use glowplug_provision::glowplug_files::GlowplugFiles;
use glowplug_provision::mirror;

use super::output::print;

#[derive(clap::Args)]
pub struct MirrorArgs {
    /// Mirror everything that the machines in this cluster file need, instead of one OS version
    #[arg(conflicts_with_all = ["os", "os_version", "channel", "oem"])]
    cluster: Option<PathBuf>,
    /// Matchbox's assets folder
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
        let recorded = glowplug_provision::render::recorded_above(&output)?;
        glowplug_provision::load_cluster(path, &ReadOptions::for_matchbox(true, recorded.as_ref()))
    };
    let cluster = cluster.as_ref().map(load).transpose().map_err(Refused)?;
    let binary = std::env::current_exe().context("finding the path of the glowplug binary");
    let glowplug_files = binary.and_then(|binary| GlowplugFiles::find(&binary, &pxe));
    let glowplug_files = glowplug_files.map_err(Refused)?;
    match &cluster {
        Some(cluster) => glowplug_files.check_for(cluster),
        None => glowplug_files.check_has(Default::default(), "the release"),
    }
    .map_err(Refused)?;
    let mut wanted = mirror::Wanted {
        key: location("-k", &key).map_err(Refused)?,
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
    mirror::run(&network.fetcher().map_err(Refused)?, &wanted, &output)?
        .iter()
        .for_each(|line| print(format_args!("{line}\n")));
    Ok(())
}
