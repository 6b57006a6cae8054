//! Prepares one machine's install directly from the cluster file, as its install boot would run it.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use tracing::warn;

use glowplug_base::fetch::{Fetcher, Location};
use glowplug_base::sys::files;
use glowplug_base::warnings::Warnings;
use glowplug_installer::boot::arguments::{self, Arguments};
use glowplug_installer::boot::{profile, script};
use glowplug_installer::disk::names::BOOT_DISK;
use glowplug_installer::install::options::{AUTO_DISK, Install, InstallArgs, RealDiskGuard};
use glowplug_installer::install::overrides::Overrides;
use glowplug_installer::net::plan::NetworkPlan;
use glowplug_installer::net::{self, NetworkConfig, ports};

use super::cluster_file::served::ServedBy;
use super::cluster_file::{self, MAX_CLUSTER_BYTES, Machine, ReadOptions};
use super::{machine, render};

pub struct Prepared {
    pub args: InstallArgs,
    pub fetcher: Fetcher,
    pub install: Install,
}

/// Prepares the install of the machine `name`. The `overrides` take precedence over the file.
pub fn prepare(path: &Path, name: &str, overrides: &Overrides) -> Result<Prepared> {
    let recorded = render::recorded_above(files::folder_of(path))?;
    let mut reading = ReadOptions::for_matchbox(true, recorded.as_ref());
    if cluster_file::is_for_server(&files::read(path, MAX_CLUSTER_BYTES)?) {
        reading.by = ServedBy::USUAL_SERVER;
    }
    let cluster = super::load_cluster(path, &reading)?;
    let machine = cluster.machine(name)?;
    let name = &machine.member.name;
    let direct = Warnings::logged(|warnings| machine::direct(&cluster, machine, warnings))
        .with_context(|| name.clone())?;

    let from_file = Arguments::parse(&direct.words)?;
    let profile_fetcher = overrides
        .over(from_file.install.args.clone())?
        .network
        .fetcher()?;
    let mut profile = profile::follow(direct.install_config, &profile_fetcher)?;
    let mut file_args = from_file.over(script::options(&profile.flags)?)?;
    let is_this_machine = ports::all().iter().any(|port| port.mac == machine.mac);
    file_args.uefi &= is_this_machine;
    file_args.add_boot_entry &= is_this_machine;
    let args = overrides.over(file_args)?;
    ensure!(
        !args.download_only,
        "-D takes no machine; glowplug mirror fetches what a cluster file needs"
    );
    let mut install = args.install(args.source(|_| String::new())?)?;
    if overrides.args.ignition.is_none() && from_file.install.args.ignition.is_none() {
        let display_name = format!("{}#{name}", path.display());
        install.ignition = Some(Location::Path(display_name.into()));
        install.ignition_text = Some(direct.installed_config);
    }
    let names_disk = overrides.args.smallest
        || overrides
            .args
            .disk
            .as_deref()
            .is_some_and(|disk| disk != AUTO_DISK);
    // If the user names another target disk, a snippet's changes to `install_disk` apply to that
    // disk instead.
    let disks = profile
        .rest
        .iter_mut()
        .flat_map(|config| &mut config.storage.disks);
    let install_disk = machine.provisioning.os.disk.as_ref();
    for disk in disks.filter(|disk| names_disk && Some(&disk.device) == install_disk) {
        disk.device = BOOT_DISK.to_owned();
    }
    install.real_disk_guard = spared(
        machine,
        cluster.served.is_some(),
        is_this_machine,
        names_disk,
    );
    install.network = network(arguments::network(&direct.words)?, name, is_this_machine)?;
    let fetcher = profile.extend(&args.network.fetcher()?);
    install.boot_config = profile.rest;
    Ok(Prepared {
        args,
        fetcher,
        install,
    })
}

/// Returns the disks that the install must not touch. The disk that the file names must never be
/// looked up on the operator's own computer.
fn spared(
    machine: &Machine,
    is_served: bool,
    is_this_machine: bool,
    names_disk: bool,
) -> Option<RealDiskGuard> {
    let (name, mac) = (&machine.member.name, machine.mac);
    let rehearse = "rehearse with -y, or with -d and an image file";
    if is_served {
        warn!("only glowplug-server knows its CA, so this config has zeros for ca_sha256");
        return Some(RealDiskGuard {
            allows_target: false,
            reason: format!("{name} must be installed by glowplug-server; {rehearse}"),
        });
    }
    (!is_this_machine).then(|| RealDiskGuard {
        allows_target: names_disk,
        reason: format!("this is not {name}, since no port has the address {mac}; {rehearse}"),
    })
}

fn network(plan: NetworkPlan, name: &str, is_this_machine: bool) -> Result<NetworkConfig> {
    if is_this_machine {
        return net::predict(plan);
    }
    if plan.names_ports() {
        warn!("ip=, bond= and vlan= need the ports of {name}, so their network units are left out");
    }
    Ok(NetworkConfig {
        plan,
        ..NetworkConfig::default()
    })
}
