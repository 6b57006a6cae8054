//! Builds what one machine is served for its install boot and for its installed system.

use anyhow::{Context, Result, ensure};

use glowplug_base::sys::cmdline;
use glowplug_base::warnings::Warnings;
use glowplug_ignition::{INSTALLER_PATH, INSTALLER_UNIT};
use glowplug_installer::os::containerd;
use glowplug_installer::os::ignition_config::check_as_served;
use glowplug_installer::os::provisioner::{Boot, Config, Host, Installer, Netboot};

use super::kernel_args::KernelArgs;
use super::{install_profile, payload};
use crate::cluster_file::{Cluster, Machine};

pub struct Stages {
    /// The boot that installs the machine, with its complete kernel command line.
    pub boot: Boot,
    pub install_config: Config,
    pub installed_config: Config,
}

const INSTALL_CONFIG: &str = "its install config (install_snippets)";
const INSTALLED_CONFIG: &str = "its config";

pub fn of(
    cluster: &Cluster,
    machine: &Machine,
    arguments: &KernelArgs,
    warnings: &Warnings,
) -> Result<Stages> {
    let stages = of_valid_shape(cluster, machine, arguments, warnings)?;
    if let Config::Ignition(config) = &stages.install_config {
        check_as_served(config).context(INSTALL_CONFIG)?;
    }
    if let (Config::Ignition(config), Some(netboot)) = (
        &stages.installed_config,
        machine.provisioning.os.provisioner.netboot(),
    ) {
        let kubernetes = &cluster.node_of(machine).baseline.kubernetes_version;
        check_installable(config, kubernetes, arguments, netboot, warnings)
            .context(INSTALLED_CONFIG)?;
    }
    Ok(stages)
}

/// Like `of`, but leaves out the costly checks, which a machine of the same `Shape` has passed.
pub fn of_valid_shape(
    cluster: &Cluster,
    machine: &Machine,
    arguments: &KernelArgs,
    warnings: &Warnings,
) -> Result<Stages> {
    let host = Host {
        cluster_name: &cluster.name,
        endpoint: &cluster.endpoint,
        member: &machine.member,
        mac: machine.mac,
        os: &machine.provisioning.os,
    };
    let provisioner = host.os.provisioner;
    let ((mut boot, install_config), mut installed_config) = match provisioner.installer() {
        Installer::Native(installer) => {
            let mut payload = payload::of(cluster, machine)?;
            payload::add_agent(&mut payload, cluster, machine);
            (
                (installer.stage)(&host),
                provisioner.installed_config(&host, payload)?,
            )
        }
        Installer::Glowplug(netboot) => (
            install_profile::stage(cluster, machine, arguments, netboot, warnings)
                .context(INSTALL_CONFIG)?,
            payload::of(cluster, machine)
                .and_then(|payload| {
                    payload::fetching_later(payload, machine, arguments.needs_units)
                })
                .and_then(|payload| provisioner.installed_config(&host, payload))
                .context(INSTALLED_CONFIG)?,
        ),
    };
    if let (Config::Ignition(config), Some(netboot)) =
        (&mut installed_config, provisioner.netboot())
    {
        (netboot.system).pin_release(&arguments.version, config, warnings);
    }
    check_node_settings(cluster, machine, &installed_config)?;
    // Under UEFI the kernel finds its initramfs by the name that iPXE gave it.
    let initrd = boot.initrd.rsplit('/').next().unwrap_or_default();
    boot.arguments.insert(0, format!("initrd={initrd}"));
    boot.arguments.extend_from_slice(&arguments.all);
    check_length(&boot.arguments).context("kernel_args")?;
    Ok(Stages {
        boot,
        install_config,
        installed_config,
    })
}

/// What is kept of valid stages, to check other machines of the same shape.
pub struct Checked {
    /// The kernel arguments that precede the machine's own.
    first_arguments: Vec<String>,
    installed_config: Config,
}

impl Checked {
    pub fn from(stages: Stages, arguments: &KernelArgs) -> Self {
        let mut first_arguments = stages.boot.arguments;
        first_arguments.truncate(first_arguments.len() - arguments.all.len());
        Self {
            first_arguments,
            installed_config: stages.installed_config,
        }
    }

    /// Makes the checks of `of` whose outcome does not follow from the shape.
    pub fn check_similar(
        &self,
        cluster: &Cluster,
        machine: &Machine,
        arguments: &KernelArgs,
    ) -> Result<()> {
        payload::settings_text(cluster, machine).context(INSTALLED_CONFIG)?;
        check_node_settings(cluster, machine, &self.installed_config)?;
        check_length(&[&self.first_arguments[..], &arguments.all].concat()).context("kernel_args")
    }
}

/// Refuses node settings that would overwrite what the config sets up.
fn check_node_settings(
    cluster: &Cluster,
    machine: &Machine,
    installed_config: &Config,
) -> Result<()> {
    if let Config::Ignition(config) = installed_config {
        for path in cluster.node_of(machine).secret_files.keys() {
            ensure!(
                config.file(path).is_none(),
                "secret_files: the machine's config also writes {path}; choose another path"
            );
        }
        ensure!(
            cluster.node_of(machine).registries.is_empty()
                || containerd::programs_in(config).next().is_none(),
            "registries sets containerd's command, and so does a snippet; have the snippet name its config with Environment=CONTAINERD_CONFIG=PATH instead"
        );
    }
    Ok(())
}

/// Refuses a config now if the install or the node would fail on it later.
fn check_installable(
    config: &glowplug_ignition::Config,
    kubernetes: &str,
    arguments: &KernelArgs,
    netboot: &Netboot,
    warnings: &Warnings,
) -> Result<()> {
    check_as_served(config)?;
    ensure!(
        !glowplug_ignition::is_installer(config),
        "{INSTALLER_PATH} and {INSTALLER_UNIT} mark an install boot's config, which is never installed; rename one"
    );
    let (system, version) = (netboot.system, &arguments.version);
    system.check_config(version, config, arguments.uplink, warnings)?;
    containerd::check(system, version, config, kubernetes)
}

/// Checks the length of the command line as the kernel will see it, after iPXE expands its
/// variables.
fn check_length(arguments: &[String]) -> Result<()> {
    let line = arguments
        .join(" ")
        .replace("${uuid}", &"0".repeat(36))
        .replace("${mac:hexhyp}", &"0".repeat(17));
    cmdline::check_length(line.len())
}
