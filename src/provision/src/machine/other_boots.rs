//! Builds the boots of glowplug's initramfs that install nothing, or ask the server what to do.

use glowplug_base::mac::Mac;
use glowplug_base::sys::architecture::Architecture;
use glowplug_base::sys::cmdline::{self, Parameter};
use glowplug_installer::boot::option_names::option_name;
use glowplug_installer::boot::server_arguments::is_network;
use glowplug_installer::media::boot_folder::{INITRD, KERNEL};
use glowplug_installer::os::provisioner::Boot;

use super::assets::glowplug_asset_path;
use super::kernel_args::to_text;
use super::running_system::network_arguments;
use super::served_boot::report_argument;
use crate::cluster_file::{Cluster, Machine};

/// Returns the boot for a machine that is not in the cluster file, when the file asks for an
/// inventory of unknown machines.
pub fn inventory_boot(cluster: &Cluster, mac: Mac, architecture: Architecture) -> Boot {
    let job = vec!["glowplug.inventory".to_owned()];
    // The cluster's other arguments are meant for known machines.
    reporting_boot(cluster, mac, architecture, job, &cluster.kernel_args)
}

/// Returns the boot that erases a machine's disks. `job` holds the arguments that say which.
pub fn wipe_boot(cluster: &Cluster, machine: &Machine, mut job: Vec<String>) -> Boot {
    let provisioning = &machine.provisioning;
    job.extend(network_arguments(machine));
    let architecture = provisioning.os.architecture;
    reporting_boot(
        cluster,
        machine.mac,
        architecture,
        job,
        &provisioning.kernel_args,
    )
}

/// Only `console=` is taken from `kernel_args`.
fn reporting_boot(
    cluster: &Cluster,
    mac: Mac,
    architecture: Architecture,
    job: Vec<String>,
    kernel_args: &[String],
) -> Boot {
    let words = kernel_args.iter().flat_map(|argument| argument.split(' '));
    let consoles = words.filter(|word| word.starts_with("console="));
    let mut arguments = vec![format!("initrd={INITRD}")];
    arguments.extend(job);
    arguments.push(report_argument(&cluster.endpoint, mac));
    arguments.extend(consoles.map(str::to_owned));
    let [kernel, initrd] =
        [KERNEL, INITRD].map(|name| format!("/assets/{}", glowplug_asset_path(architecture, name)));
    Boot {
        kernel,
        initrd,
        arguments,
    }
}

/// Returns the kernel arguments that name the partitions which the machine's installs keep.
pub fn keeping_arguments(cluster: &Cluster, machine: &Machine) -> Vec<String> {
    let provisioning = &machine.provisioning;
    let written = [&cluster.kernel_args[..], &provisioning.kernel_args].concat();
    let mut words = cmdline::split(&written.join(" "));
    words.retain(|(key, _)| {
        matches!(
            option_name(key).as_deref(),
            Some("keep-partition" | "keep-number")
        )
    });
    // A letter that iPXE or the kernel would interpret becomes a wildcard, which keeps no less.
    let labels = (provisioning.kept_labels.iter())
        .map(|label| label.replace(['"', '\'', '$', '\\', '|', '&', ';', '#'], "?"));
    words.extend(labels.map(|label| ("glowplug.keep-partition".to_owned(), Some(label))));
    words.sort();
    words.dedup();
    words.into_iter().map(to_text).collect()
}

/// Returns the command line with which a running machine starts glowplug's initramfs, which then
/// asks the server what to do.
pub fn asking_arguments(cluster: &Cluster, machine: &Machine) -> String {
    let mut words = Vec::from_iter(shared_loader_arguments(cluster).into_iter().map(to_text));
    words.push(format!("BOOTIF={}", machine.mac));
    words.extend(network_arguments(machine));
    words.retain(|word| !word.contains("${"));
    words.join(" ")
}

/// Returns the kernel arguments for a boot loader that all machines share, after which glowplug
/// asks the server for the rest. Arguments that the kernel itself reads are included, because they
/// cannot be fetched later.
pub fn shared_loader_arguments(cluster: &Cluster) -> Vec<Parameter> {
    let mut words = cmdline::split(&cluster.kernel_args.join(" "));
    words.retain(|word @ (key, value)| {
        let text = format!("{key}={}", value.as_deref().unwrap_or_default());
        let is_plain = cmdline::is_safe_for_grub(&text) && !text.contains("${");
        is_plain && option_name(key).is_none() && !is_network(word) && !key.ends_with(".url")
    });
    words.push(("glowplug.server".into(), Some(cluster.endpoint.clone())));
    words
}
