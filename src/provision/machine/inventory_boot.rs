//! What a machine boots when the cluster file lacks it, and asks for an inventory.

use super::install_profile::{INITRD, KERNEL, OWN_FOLDER};
use super::served_boot::report_argument;
use crate::kube::names::Mac;
use crate::os::provisioner::Boot;
use crate::provision::cluster_file::Cluster;

/// Of the cluster's arguments it takes only the consoles, since the others
/// are about machines that are known.
pub fn inventory_boot(cluster: &Cluster, mac: Mac) -> Boot {
    let words = cluster.kernel_args.iter().flat_map(|own| own.split(' '));
    let consoles = words
        .filter(|word| word.starts_with("console="))
        .map(str::to_owned);
    let own = [
        format!("initrd={INITRD}"),
        "glowplug.inventory".to_owned(),
        report_argument(&cluster.endpoint, mac),
    ];
    Boot {
        kernel: format!("{OWN_FOLDER}/{KERNEL}"),
        initrd: format!("{OWN_FOLDER}/{INITRD}"),
        arguments: own.into_iter().chain(consoles).collect(),
    }
}
