//! Works out what each machine boots, as a pure function of the cluster file.
//!
//! `served` handles one machine, and `all` adds the checks across machines. This module never reads
//! or writes a file, and does not know Matchbox's file names.

mod assets;
mod install_digests;
mod install_profile;
mod kernel_args;
mod other_boots;
mod payload;
pub mod running_system;
mod served_boot;
mod shape;
mod stages;

use std::collections::{BTreeMap, HashMap, HashSet};

use anyhow::{Result, bail, ensure};

use glowplug_base::sys::cmdline::Parameter;
use glowplug_base::text;
use glowplug_base::warnings::Warnings;
use glowplug_installer::net::plan::Uplink;
use glowplug_installer::os::ignition_config;
use glowplug_installer::os::provisioner::Config;
use glowplug_installer::os::system::System;

use super::cluster_file::{Cluster, Machine};
pub use assets::glowplug_asset_path;
pub use install_digests::{InstallDigests, SNIPPETS_AT_INSTALL};
use kernel_args::KernelArgs;
pub use other_boots::{
    asking_arguments, inventory_boot, keeping_arguments, shared_loader_arguments, wipe_boot,
};
pub use payload::node_settings;
pub use served_boot::ServedBoot;
use shape::Shape;
pub use stages::Stages;

/// `check` holds a whole config for each shape, so this bounds its memory.
const MAX_REMEMBERED_SHAPES: usize = 64;

/// Returns the stages for one boot of a machine that glowplug-server serves.
pub fn served(cluster: &Cluster, machine: &Machine, boot: &ServedBoot<'_>) -> Result<Stages> {
    // `check` passed the shape, and found the same warnings, when the cluster file was loaded.
    let warnings = &Warnings::default();
    let arguments = KernelArgs::read(
        &machine.provisioning,
        &cluster.kernel_args,
        Some(boot),
        warnings,
    )?;
    stages::of_valid_shape(cluster, machine, &arguments, warnings)
}

/// The kernel arguments and configs that a machine's install boot would get.
pub struct Direct {
    pub words: Vec<Parameter>,
    pub install_config: glowplug_ignition::Config,
    pub installed_config: String,
}

/// Returns the inputs for an install that glowplug runs directly, without a live image.
pub fn direct(cluster: &Cluster, machine: &Machine, warnings: &Warnings) -> Result<Direct> {
    let mut machine = machine.clone();
    machine.provisioning.boots_live_image = false;
    let arguments = KernelArgs::read(&machine.provisioning, &cluster.kernel_args, None, warnings)?;
    let stages = stages::of(cluster, &machine, &arguments, warnings)?;
    match (stages.install_config, stages.installed_config) {
        (Config::Ignition(install), Config::Ignition(installed)) => Ok(Direct {
            words: arguments.without_ipxe(warnings)?,
            install_config: *install,
            installed_config: format!("{installed}\n"),
        }),
        _ => bail!(
            "{} installs itself; boot the machine from the network",
            machine.provisioning.os.provisioner.id()
        ),
    }
}

/// Builds every machine's stages, in the cluster's order. A typed config is far larger than its
/// text, so only the result of `keep` is held in memory.
pub fn all<T>(
    cluster: &Cluster,
    warnings: &Warnings,
    keep: impl Fn(&Machine, Stages) -> T,
) -> Result<Vec<T>> {
    let mut valid_shapes = HashSet::new();
    each(cluster, warnings, |machine, arguments| {
        let shape = Shape::of(cluster, machine, arguments);
        let build = if valid_shapes.contains(&shape) {
            stages::of_valid_shape
        } else {
            stages::of
        };
        let stages = build(cluster, machine, arguments, warnings)?;
        valid_shapes.insert(shape);
        Ok(keep(machine, stages))
    })
}

/// Refuses what `all` refuses. It merges and validates the configs only once for each `Shape`, so a
/// large snippet costs the same for one machine as for a thousand.
pub fn check(cluster: &Cluster, warnings: &Warnings) -> Result<()> {
    let mut checked: HashMap<Shape<'_>, stages::Checked> = HashMap::new();
    let check = |machine, arguments: &KernelArgs| {
        let shape = Shape::of(cluster, machine, arguments);
        if let Some(similar) = checked.get(&shape) {
            return similar.check_similar(cluster, machine, arguments);
        }
        let stages = stages::of(cluster, machine, arguments, warnings)?;
        if checked.len() == MAX_REMEMBERED_SHAPES {
            checked.clear();
        }
        checked.insert(shape, stages::Checked::from(stages, arguments));
        Ok(())
    };
    each(cluster, warnings, check).map(drop)
}

/// Calls `visit` for each machine whose kernel arguments are valid, and collects all the mistakes.
fn each<'a, T>(
    cluster: &'a Cluster,
    warnings: &Warnings,
    mut visit: impl FnMut(&'a Machine, &KernelArgs) -> Result<T>,
) -> Result<Vec<T>> {
    let (mut results, mut mistakes) = (Vec::new(), Vec::new());
    let (mut parsed_arguments, mut releases) = (HashMap::new(), BTreeMap::new());
    let served = cluster
        .served
        .as_ref()
        .map(|_| ServedBoot::longest(&cluster.endpoint));
    for machine in &cluster.machines {
        let (provisioning, name) = (&machine.provisioning, &machine.member.name);
        let (id, line) = (
            provisioning.os.provisioner.id(),
            provisioning.kernel_args_line,
        );
        // Most machines share their kernel arguments, so each set is parsed and reported only once.
        let key = (
            (&provisioning.kernel_args, &provisioning.network_args),
            id,
            (provisioning.boots_live_image, provisioning.uses_kexec),
            &provisioning.os.disk,
            provisioning.os.version(),
        );
        let read = || {
            let record_mistake =
                |error| mistakes.push(format!("line {line}: the kernel_args of {name}: {error:#}"));
            KernelArgs::read(
                provisioning,
                &cluster.kernel_args,
                served.as_ref(),
                warnings,
            )
            .map_err(record_mistake)
            .ok()
        };
        let Some(arguments) = parsed_arguments.entry(key).or_insert_with(read) else {
            continue;
        };
        if let Some(netboot) = provisioning
            .os
            .provisioner
            .netboot()
            .filter(|_| served.is_none())
        {
            releases.insert((id, arguments.version.clone()), netboot.system);
        }
        match visit(machine, arguments) {
            Ok(result) => results.push(result),
            Err(error) => mistakes.push(format!("line {}: {name}: {error:#}", machine.line)),
        }
    }
    ensure!(mistakes.is_empty(), text::mistakes(&mistakes));
    for ((_, version), system) in releases {
        warn_of_old_release(system, &version, warnings);
    }
    Ok(results)
}

/// Warns if the release cannot read the spec that Matchbox serves. This is not an error, because
/// Matchbox 0.10 serves spec 3.3.
fn warn_of_old_release(system: &dyn System, version: &str, warnings: &Warnings) {
    if system
        .check_config(
            version,
            &ignition_config::matchbox_base_config(),
            Uplink::Port,
            warnings,
        )
        .is_err()
    {
        warnings.add(format_args!(
            "{} {version} cannot read Ignition spec 3.4, which Matchbox serves from 0.11 on; use Matchbox 0.10",
            system.name()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster_file::ReadOptions;

    fn stages(settings: [&str; 2]) -> Result<Vec<Stages>> {
        let [first, second] = settings;
        let file = format!(
            "cluster_name: a\nmatchbox_http_endpoint: http://m\nssh_authorized_key: ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIKYN0jacfkgeGNYUn8WJE1xFC92+bEs5qNUCLQod2s73\n\
             kubeconfig: /etc/kubernetes/kubeconfig\n\
             kernel_args: [glowplug.keep-partition=data]\nworkers:\n\
             - {{name: w1, mac: 52-54-00-00-00-01, domain: w1.example.com, {first}}}\n\
             - {{name: w2, mac: 52-54-00-00-00-02, domain: w2.example.com, {second}}}\n"
        );
        let cluster = Cluster::parse(
            file.as_bytes(),
            "/nonexistent".as_ref(),
            &ReadOptions::for_matchbox(false, None),
        )?;
        let built = all(&cluster, &Warnings::default(), |_, stages| stages);
        let checked = check(&cluster, &Warnings::default());
        assert_eq!(
            built.as_ref().err().map(|error| format!("{error:#}")),
            checked.err().map(|error| format!("{error:#}"))
        );
        built
    }

    #[test]
    fn a_mistake_of_the_second_machine_is_found_though_the_first_passed() {
        let snippet = "snippets: [{variant: flatcar, version: 1.0.0, storage: {files: [{path: /usr/bin/a}]}}]";
        let long = format!("kernel_args: [a={}]", "b".repeat(1990));
        for (settings, cause) in [(snippet, "/usr"), (&long, "kernel_args")] {
            let version = "os_version: 4459.2.1";
            let error = stages([version, &format!("{version}, {settings}")]).err();
            let error = format!("{:#}", error.unwrap());
            assert!(error.contains("w2") && error.contains(cause), "{error}");
        }
    }

    #[test]
    fn the_kexec_setting_overrides_a_kernel_argument_unless_that_stops_the_machine() {
        for (setting, argument, ending) in [
            ("true", "quiet", Some("kexec")),
            ("false", "quiet", None),
            ("true", "glowplug.after=reboot", Some("kexec")),
            ("false", "glowplug.after=KEXEC", Some("reboot")),
            ("true", "glowplug.after=poweroff", Some("poweroff")),
        ] {
            let built =
                stages(["", &format!("kexec: {setting}, kernel_args: [{argument}]")]).unwrap();
            let mut arguments = built[1].boot.arguments.iter().rev();
            assert_eq!(
                arguments.find_map(|word| word.strip_prefix("glowplug.after=")),
                ending
            );
        }
    }

    #[test]
    fn a_snippet_embeds_butane_only_where_glowplug_reads_it() {
        let header = "variant: flatcar, version: 1.0.0";
        let merge = format!("merge: [{{inline: '{{{header}}}'}}]");
        let snippet = format!("[{{{header}, ignition: {{config: {{{merge}}}}}}}]");
        let with = |key: &str| {
            let file = format!(
                "cluster_name: a\nmatchbox_http_endpoint: http://m\n\
                 ssh_authorized_key: ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIKYN0jacfkgeGNYUn8WJE1xFC92+bEs5qNUCLQod2s73\nkubeconfig: /etc/kubernetes/kubeconfig\n\
                 workers: [{{name: w, mac: 52-54-00-00-00-01, domain: w.a, {key}: {snippet}}}]"
            );
            let cluster = Cluster::parse(
                file.as_bytes(),
                "/nonexistent".as_ref(),
                &ReadOptions::for_matchbox(false, None),
            )?;
            all(&cluster, &Warnings::default(), |_, stages| stages)
        };
        with("installer: glowplug, install_snippets").unwrap();
        for key in ["installer: flatcar, install_snippets", "snippets"] {
            let error = format!("{:#}", with(key).err().unwrap());
            assert!(error.contains("Butane must be translated"), "{error}");
        }
    }

    #[test]
    fn each_machine_boots_its_own_systems_installer() {
        let settings = [
            "kernel_args: [quiet], replace: kernel_args",
            "os: fedora-atomic, install_disk: sda, replace: kernel_args",
        ];
        let [flatcar, fedora] = &stages(settings).unwrap()[..] else {
            panic!()
        };
        assert_eq!(flatcar.boot.kernel, "/assets/glowplug/glowplug-vmlinuz");
        assert_eq!(
            flatcar.boot.arguments[3..],
            ["quiet", "glowplug.keep-partition=data"]
        );
        assert!(matches!(flatcar.installed_config, Config::Ignition(_)));
        assert_eq!(fedora.boot.kernel, "/assets/fedora/27/vmlinuz");
        let Config::Generic(kickstart) = &fedora.install_config else {
            panic!()
        };
        assert!(kickstart.contains("--only-use=sda"));
    }

    #[test]
    fn settings_that_a_machine_cannot_apply_are_refused() {
        for (settings, cause) in [
            (
                ["os: fedora-atomic, install_disk: sda", ""],
                "whose kickstart erases",
            ),
            (["os: fedora-atomic", ""], "cannot choose a disk"),
            (
                ["installer: flatcar, kernel_args: [glowplug.ntp=a]", ""],
                "Flatcar's PXE image",
            ),
            (["node_ip: 192.0.2.1"; 2], "is also the address of w1"),
        ] {
            let error = format!("{:#}", stages(settings).err().unwrap());
            assert!(error.contains(cause), "{error}");
        }
    }
}
