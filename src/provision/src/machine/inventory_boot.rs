//! Builds the boot of a machine that the server has not identified yet.

use glowplug_base::mac::Mac;
use glowplug_base::sys::architecture::Architecture;
use glowplug_base::sys::cmdline::{self, Parameter};
use glowplug_installer::boot::option_names::option_name;
use glowplug_installer::boot::server_arguments::is_network;
use glowplug_installer::media::boot_folder::{INITRD, KERNEL};
use glowplug_installer::os::provisioner::Boot;

use super::assets::glowplug_asset_path;
use super::served_boot::report_argument;
use crate::cluster_file::Cluster;

/// Returns the boot for a machine that is not in the cluster file, when the file asks for an
/// inventory of unknown machines.
pub fn inventory_boot(cluster: &Cluster, mac: Mac, architecture: Architecture) -> Boot {
    // Only `console=` is passed on, because the cluster's other arguments are meant for known
    // machines.
    let words = cluster
        .kernel_args
        .iter()
        .flat_map(|argument| argument.split(' '));
    let consoles = words.filter(|word| word.starts_with("console="));
    let required = [
        format!("initrd={INITRD}"),
        "glowplug.inventory".to_owned(),
        report_argument(&cluster.endpoint, mac),
    ];
    let [kernel, initrd] =
        [KERNEL, INITRD].map(|name| format!("/assets/{}", glowplug_asset_path(architecture, name)));
    Boot {
        kernel,
        initrd,
        arguments: required
            .into_iter()
            .chain(consoles.map(str::to_owned))
            .collect(),
    }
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
