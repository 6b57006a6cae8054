//! One machine's install straight from the cluster file, as its install boot would run it.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use tracing::warn;

use glowplug_base::fetch::{Fetcher, Location};
use glowplug_base::sys::files;
use glowplug_installer::boot::arguments::{self, Arguments};
use glowplug_installer::boot::{profile, script};
use glowplug_installer::disk::names::BOOT_DISK;
use glowplug_installer::install::options::{AUTO_DISK, Install, InstallArgs, Spared};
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

/// What is `given` beats the file.
pub fn prepare(path: &Path, name: &str, given: &Overrides) -> Result<Prepared> {
    let recorded = render::recorded_above(files::folder_of(path))?;
    let mut reading = ReadOptions::for_matchbox(true, recorded.as_ref());
    if cluster_file::is_for_server(&files::read(path, MAX_CLUSTER_BYTES)?) {
        reading.by = ServedBy::USUAL_SERVER;
    }
    let cluster = super::load_cluster(path, &reading)?;
    let machine = cluster.machine(name)?;
    let name = &machine.member.name;
    let direct = machine::direct(&cluster, machine).with_context(|| name.clone())?;

    let of_file = Arguments::parse(&direct.words)?;
    let first = given
        .over(of_file.install.args.clone())?
        .network
        .fetcher()?;
    let mut profile = profile::follow(direct.install_config, &first)?;
    let mut lower = of_file.over(script::options(&profile.flags)?)?;
    let is_here = ports::all().iter().any(|port| port.mac == machine.mac);
    lower.uefi &= is_here;
    let args = given.over(lower)?;
    ensure!(
        !args.download_only,
        "-D takes no machine; glowplug mirror fetches what a cluster file needs"
    );
    let mut install = args.install(args.source(|_| String::new())?)?;
    if given.args.ignition.is_none() && of_file.install.args.ignition.is_none() {
        let shown = format!("{}#{name}", path.display());
        install.ignition = Some(Location::Path(shown.into()));
        install.ignition_text = Some(direct.installed_config);
    }
    let names_disk = given.args.smallest
        || given
            .args
            .disk
            .as_deref()
            .is_some_and(|disk| disk != AUTO_DISK);
    // What a snippet does to the install disk, it does to the one that stands in for that.
    let disks = profile.rest.iter_mut().flat_map(|it| &mut it.storage.disks);
    let install_disk = machine.provisioning.os.disk.as_ref();
    for disk in disks.filter(|disk| names_disk && Some(&disk.device) == install_disk) {
        disk.device = BOOT_DISK.to_owned();
    }
    install.spared = spared(machine, cluster.served.is_some(), is_here, names_disk);
    install.network = network(arguments::network(&direct.words)?, name, is_here)?;
    let fetcher = profile.extend(&args.network.fetcher()?);
    install.boot_config = profile.rest;
    Ok(Prepared {
        args,
        fetcher,
        install,
    })
}

/// The disk that the file means must not be looked for on the operator's own computer.
fn spared(machine: &Machine, is_served: bool, is_here: bool, names_disk: bool) -> Option<Spared> {
    let (name, mac) = (&machine.member.name, machine.mac);
    let rehearse = "rehearse with -y, or with -d and an image file";
    if is_served {
        warn!("only glowplug-server knows its CA, so this config has zeros for ca_sha256");
        return Some(Spared {
            all_but_target: false,
            reason: format!("{name} is glowplug-server's to install; {rehearse}"),
        });
    }
    (!is_here).then(|| Spared {
        all_but_target: names_disk,
        reason: format!("this is not {name}, since no port has the address {mac}; {rehearse}"),
    })
}

fn network(plan: NetworkPlan, name: &str, is_here: bool) -> Result<NetworkConfig> {
    if is_here {
        return net::foresee(plan);
    }
    if plan.names_ports() {
        warn!("ip=, bond= and vlan= need the ports of {name}, so their network units are left out");
    }
    Ok(NetworkConfig {
        plan,
        ..NetworkConfig::default()
    })
}
