//! Keeps a node's files in line with its `settings`. This crate never changes a disk's layout.
//!
//! `update` compares the files with the settings, fetches what is missing, and then writes the
//! changes. `status::inspect` only compares. `apply::run` sends a controller's manifests to the
//! API.
//!
//! `upgrade` is an update that also drains the node, waits for it to be healthy, and rolls back if
//! it is not. `follow` runs an upgrade when glowplug-server orders one. Both reach the machine
//! through a `Host`.
//!
//! `system` lets an upgrade change what Ignition wrote, and the release of the operating system.
//!
//! `balancer` and `virtual_address` keep the API reachable when a controller is lost.
//!
//! `etcd` manages a controller's etcd member, and `doctor` finds what keeps a node from working.

mod api;
pub mod apply;
pub mod balancer;
mod certificates;
mod change;
pub mod cluster_secrets;
mod controller;
mod deliveries;
mod desired;
pub mod doctor;
mod encryption;
pub mod etcd;
mod extra_manifests;
pub mod fetches;
mod file;
pub mod follow;
mod former_names;
mod host;
mod identity;
pub mod issuer;
mod labels;
mod machine_key;
mod metrics;
pub mod monitor;
mod node_status;
mod objects;
mod options;
mod pair_store;
mod readiness;
mod record;
pub mod registries;
mod root;
pub mod rotation;
mod secrets;
mod services;
mod serving;
pub mod settings;
pub mod status;
pub mod stored_secrets;
pub mod system;
pub mod systemd;
pub mod tasks;
mod this_host;
mod typhoon;
mod unit_files;
pub mod upgrade;
pub mod virtual_address;

use std::time::Duration;

use anyhow::{Result, anyhow};
use tracing::warn;

use glowplug_base::failure::Failure::{self, Failed, Refused};
use glowplug_base::fetch::without_logins;
use glowplug_base::pki::leaf;
use glowplug_cluster::kube::control_plane::{ENCRYPTION_KEY, SERVICE_ACCOUNT_KEY};
use glowplug_cluster::protocol::RunReport;

use crate::cluster_secrets::encryption_key_digest;
use api::{Client, User};
pub use certificates::stays_with;
use change::Change;
use desired::Desired;
pub use desired::requests;
pub use host::UpgradeRequest;
pub use identity::Identity;
pub use options::Options;
pub use record::{config_path, load_settings};
pub use root::Root;
use services::Restarts;
use settings::NodeSettings;
pub use this_host::ThisHost;

/// Brings the node up to date, and returns the paths that changed.
pub fn update(settings: &NodeSettings, options: &Options) -> Result<Vec<String>, Failure> {
    let root = &options.root;
    let desired = Identity::find(settings, options)
        .and_then(|identity| Desired::new(settings, identity, root, options.timeout))
        .map_err(Refused)?;
    let _lock = root.lock(options.timeout).map_err(Refused)?;
    let outcome = change(settings, &desired, options);
    report(settings, &desired, options, &outcome);
    outcome
}

fn change(
    settings: &NodeSettings,
    desired: &Desired<'_>,
    options: &Options,
) -> Result<Vec<String>, Failure> {
    let root = &options.root;
    let change = Change::prepare(desired, false, options).map_err(Refused)?;
    let restarts = Restarts::on_this_machine(root);
    change
        .carry_out(desired, options, restarts)
        .and_then(|()| restarts.schedule_stale_kubelet(|| serving::is_stale(desired, root)))
        .and_then(|()| restarts.carry_out())
        .map_err(Failed)?;
    let changed: Vec<_> = change.paths().map(|(path, _)| path).collect();
    if !options.only_renews
        && labels::are_marked_pending(root)
        && let Err(error) = Client::open(root, User::Kubelet)
            .and_then(|api| labels::send(&api, root, &desired.identity.name))
    {
        warn!(
            "the Node does not have the new labels yet; run glowplug node again once the API answers: {error:#}"
        );
    }
    // glowplug cannot renew the front proxy's certificates. A problem with them is therefore
    // reported only after the other work is done, and never fails a boot.
    for (path, problem) in status::front_proxy(settings, root)
        .into_iter()
        .filter_map(|certificate| Some((certificate.path, certificate.problem?)))
    {
        if !options.at_boot {
            return Err(Failed(anyhow!(
                "{path}: {problem}; replace the front proxy's secrets"
            )));
        }
        warn!("{path}: {problem}");
    }
    if let Err(error) = metrics::write(settings, desired, &change.trusts, root) {
        warn!("the metrics are not up to date: {error:#}");
    }
    Ok(changed)
}

/// Tells glowplug-server how the run ended. A successful run at boot that renewed nothing does not
/// contact the server.
fn report(
    settings: &NodeSettings,
    desired: &Desired<'_>,
    options: &Options,
    outcome: &Result<Vec<String>, Failure>,
) {
    let changed = outcome.as_deref().unwrap_or_default();
    let members = desired.groups.iter().flat_map(|group| &group.members);
    let mut renewed: Vec<_> = members.map(|(paths, _)| paths.certificate()).collect();
    renewed.retain(|path| changed.contains(path));
    if let Some(group) = desired
        .groups
        .first()
        .filter(|group| group.signer.is_server())
        && !(options.at_boot && outcome.is_ok() && renewed.is_empty())
        && let Ok(server) = group.connect(&options.root, Duration::ZERO)
    {
        let (root, controller) = (&options.root, settings.controller.as_ref());
        let (stored, _) = controller
            .map(|controller| secrets::stored(controller, root))
            .unwrap_or_default();
        let current_status = || {
            node_status::collect(
                settings,
                &desired.identity.name,
                node_status::glowplug_digest(root),
                root,
            )
        };
        server.report(&RunReport {
            renewed,
            error: outcome
                .as_ref()
                .err()
                .map(|failure| without_logins(&failure.to_string())),
            signing_key: stored
                .get(SERVICE_ACCOUNT_KEY)
                .and_then(|key| leaf::key_digest(key)),
            encryption_key: stored
                .get(ENCRYPTION_KEY)
                .and_then(|key| encryption_key_digest(key)),
            standing: (outcome.is_ok() && !options.only_renews).then(current_status),
        });
    }
}
pub use machine_key::TOKEN_PATH;
