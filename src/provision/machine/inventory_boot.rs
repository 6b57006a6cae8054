//! What a machine boots before the server knows which it is.

use super::assets::own_asset;
use super::served_boot::report_argument;
use crate::kube::names::Mac;
use crate::media::boot_folder::{INITRD, KERNEL};
use crate::os::provisioner::Boot;
use crate::provision::cluster_file::Cluster;
use crate::sys::architecture::Architecture;

/// The cluster's other arguments are about machines that are known.
fn consoles(cluster: &Cluster) -> impl Iterator<Item = String> {
    let words = cluster.kernel_args.iter().flat_map(|own| own.split(' '));
    let consoles = words.filter(|word| word.starts_with("console="));
    consoles.map(str::to_owned)
}

/// For a machine that the cluster file lacks, if that asks for an inventory.
pub fn inventory_boot(cluster: &Cluster, mac: Mac, architecture: Architecture) -> Boot {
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
        arguments: own.into_iter().chain(consoles(cluster)).collect(),
    }
}

/// For a boot loader that is the same for all, and leaves glowplug to ask for the rest.
pub fn asking_arguments(cluster: &Cluster) -> Vec<String> {
    let server = format!("glowplug.server={}", cluster.endpoint);
    consoles(cluster).chain([server]).collect()
}
