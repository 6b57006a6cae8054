//! What a machine boots before the server knows which it is.

use glowplug_base::mac::Mac;
use glowplug_base::sys::architecture::Architecture;
use glowplug_base::sys::cmdline::{self, Parameter};
use glowplug_installer::boot::option_names::option_name;
use glowplug_installer::boot::served::is_network;
use glowplug_installer::media::boot_folder::{INITRD, KERNEL};
use glowplug_installer::os::provisioner::Boot;

use super::assets::own_asset;
use super::served_boot::report_argument;
use crate::cluster_file::Cluster;

/// For a machine that the cluster file lacks, if that asks for an inventory.
pub fn inventory_boot(cluster: &Cluster, mac: Mac, architecture: Architecture) -> Boot {
    // The cluster's other arguments are about machines that are known.
    let words = cluster.kernel_args.iter().flat_map(|own| own.split(' '));
    let consoles = words.filter(|word| word.starts_with("console="));
    let own = [
        format!("initrd={INITRD}"),
        "glowplug.inventory".to_owned(),
        report_argument(&cluster.endpoint, mac),
    ];
    let [kernel, initrd] =
        [KERNEL, INITRD].map(|name| format!("/assets/{}", own_asset(architecture, name)));
    Boot {
        kernel,
        initrd,
        arguments: own.into_iter().chain(consoles.map(str::to_owned)).collect(),
    }
}

/// For a boot loader that is the same for all, and leaves glowplug to ask for the rest. What the
/// kernel itself reads cannot wait for that.
pub fn asking_arguments(cluster: &Cluster) -> Vec<Parameter> {
    let mut words = cmdline::split(&cluster.kernel_args.join(" "));
    words.retain(|word @ (key, value)| {
        let text = format!("{key}={}", value.as_deref().unwrap_or_default());
        let is_plain = cmdline::passes_grub(&text) && !text.contains("${");
        is_plain && option_name(key).is_none() && !is_network(word) && !key.ends_with(".url")
    });
    words.push(("glowplug.server".into(), Some(cluster.endpoint.clone())));
    words
}
