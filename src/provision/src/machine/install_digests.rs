//! Computes digests of the settings that an install applies, and that are not in the node's settings
//! file. A changed digest shows that a machine has drifted from the cluster file.

use std::collections::HashMap;
use std::sync::Arc;

use glowplug_agent::settings::digest;
use glowplug_agent::system::os::flatcar::EXTENSIONS_PATH;
use glowplug_base::sys::architecture::Architecture;
use glowplug_cluster::running::Digests;
use glowplug_ignition::Config;
use glowplug_ignition::model::{Json, Section, User};

use super::{payload, running_system};
use crate::cluster_file::{Cluster, Machine};

/// The key for the parts of `snippets` that only a reinstall can change.
pub const SNIPPETS_AT_INSTALL: &str = "snippets at install";

pub struct InstallDigests<'a> {
    cluster: &'a Cluster,
    /// A cache of snippet digests, because most machines share their snippets.
    snippet_digests: HashMap<*const [Arc<Config>], (String, Option<String>)>,
}

impl<'a> InstallDigests<'a> {
    pub fn new(cluster: &'a Cluster) -> Self {
        Self {
            cluster,
            snippet_digests: HashMap::new(),
        }
    }

    /// Returns the digests, indexed by setting name. The values are stored, so their format must
    /// never change.
    pub fn of(&mut self, machine: &Machine) -> Digests {
        let (provisioning, os) = (&machine.provisioning, &machine.provisioning.os);
        let [(snippets, snippets_at_install), (install_snippets, _)] =
            [&os.snippets, &os.install_snippets].map(|list| {
                let digests = self.snippet_digests.entry(Arc::as_ptr(list));
                digests.or_insert_with(|| digests_of(list)).clone()
            });
        let kernel_args = provisioning.kernel_args.join(" ");
        let network = running_system::network_arguments(machine);
        let outbound = payload::outbound(self.cluster, machine);
        let channel_key = os
            .provisioner
            .netboot()
            .map_or("os_channel", |netboot| netboot.channel_key);
        let digest_if = |is_set: bool, value: &dyn Fn() -> String| is_set.then(|| digest(&value()));
        let values = [
            ("os", Some(os.provisioner.id().to_owned())),
            (channel_key, Some(os.channel.to_owned())),
            ("os_version", Some(os.version().to_owned())),
            ("oem_type", Some(os.oem.clone().unwrap_or_default())),
            ("install_disk", os.disk.clone()),
            ("kernel_args", Some(digest(&kernel_args))),
            ("ssh_authorized_key", Some(digest(&os.ssh_keys.join("\n")))),
            ("snippets", Some(snippets)),
            (SNIPPETS_AT_INSTALL, snippets_at_install),
            ("install_snippets", Some(install_snippets)),
            (
                "proxy",
                digest_if(!outbound.proxies.is_empty(), &|| {
                    outbound.proxies.to_file()
                        + outbound.proxy_secret.as_deref().unwrap_or_default()
                }),
            ),
            (
                "trusted_cas",
                digest_if(!outbound.cas.is_empty(), &|| outbound.cas.concat()),
            ),
            (
                "network",
                digest_if(!network.is_empty(), &|| network.join(" ")),
            ),
            (
                "write_hosts",
                payload::hosts(self.cluster, machine).map(digest),
            ),
            ("root_mirror", os.root_mirror.as_deref().map(digest)),
            (
                "architecture",
                (os.architecture != Architecture::default())
                    .then(|| os.architecture.name().to_owned()),
            ),
            // The Ignition config has the sysctls that Cilium needs.
            (
                "networking",
                payload::has_cilium(self.cluster).then(|| "cilium".to_owned()),
            ),
        ];
        (values.into_iter())
            .filter_map(|(key, value)| Some((key.to_owned(), value?)))
            .collect()
    }
}

/// Returns a digest of the snippets, and one of their devices, accounts and extensions if they have any.
fn digests_of(snippets: &[Arc<Config>]) -> (String, Option<String>) {
    let mut at_install = String::new();
    for snippet in snippets {
        let (storage, mut users) = (&snippet.storage, snippet.passwd.users.clone());
        for user in &mut users {
            user.remove(User::ssh_authorized_keys);
        }
        // Naming the system's own account to give it keys changes no account.
        users.retain(|user| user.to_json() != serde_json::json!({ "name": "core" }));
        let lists: [&dyn Json; 6] = [
            &storage.disks,
            &storage.raid,
            &storage.luks,
            &storage.filesystems,
            &snippet.passwd.groups,
            &users,
        ];
        let used = lists.into_iter().filter(|list| !list.is_blank());
        at_install.extend(used.map(|list| list.to_json().to_string()));
        let extensions = (storage.files.iter()).filter(|file| file.path == EXTENSIONS_PATH);
        at_install.extend(extensions.map(|file| file.to_json().to_string()));
    }
    (
        digest(&snippets.iter().map(ToString::to_string).collect::<String>()),
        (!at_install.is_empty()).then(|| digest(&at_install)),
    )
}
