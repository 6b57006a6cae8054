//! Proves that the node reaches its signer and the API where its new settings say that they are. A
//! node that stored a wrong address could never be told of the right one.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};

use glowplug_base::fetch::{Method, RetryError, poll_until_ready_with_clock, redacted};
use glowplug_base::pki::leaf;
use glowplug_base::pki::pins::Trust;
use glowplug_cluster::kube::control_plane::ADMIN;
use glowplug_cluster::kube::kubelet::KUBECONFIG_PATH;
use glowplug_cluster::kube::names;

use crate::api::{self, User};
use crate::desired::Desired;
use crate::host::{Host, RunningNode};
use crate::objects::{self, VersionInfo};
use crate::options::Options;
use crate::root::Root;
use crate::settings::{Credentials, NodeSettings};

const SIGNER_KEYS: [&str; 3] = ["server", "cfssl", "etcd_cfssl"];
const PATIENCE: Duration = Duration::from_secs(15);

/// A signer is the node's own if it offers a CA that the node accepts. glowplug-server must also
/// have the pinned TLS CA, and must have admitted this machine's key.
pub fn check_signers(
    desired: &Desired<'_>,
    present: Option<&NodeSettings>,
    options: &Options,
) -> Result<()> {
    let is_unchanged = |present: &NodeSettings| {
        let wanted = &desired.settings.digests;
        (SIGNER_KEYS.iter()).all(|&key| present.digests.get(key) == wanted.get(key))
    };
    if present.is_some_and(is_unchanged) {
        return Ok(());
    }
    for group in &desired.groups {
        let check = || {
            let signer = group.connect(&options.root, options.timeout.min(PATIENCE))?;
            let mut trust = group.stored_trust(&options.root)?;
            trust.accept(&signer.authorities()?, glowplug_base::text::unix_now())
        };
        check().with_context(|| {
            let (signer, setting) = match group.signer.is_server() {
                true => ("server", "server_address"),
                false => ("signer", "cfssl's servers"),
            };
            let urls = Vec::from_iter(group.signer.urls().iter().map(redacted)).join(", ");
            format!(
                "this node does not reach its {signer} at the new address {urls} (check {setting})"
            )
        })?;
    }
    Ok(())
}

/// `trusts` starts with the cluster's.
pub fn check_api(
    host: &dyn Host,
    desired: &Desired<'_>,
    trusts: &[Trust],
    root: &Root,
) -> Result<()> {
    // A kubelet that bootstrapped keeps the address in the kubeconfig that it wrote itself.
    let (Some(node), Credentials::Issuer { server, .. }, [trust, ..]) =
        (host.running_node(), &desired.settings.credentials, trusts)
    else {
        return Ok(());
    };
    if api::server_in(root, KUBECONFIG_PATH).is_none_or(|present| present == *server) {
        return Ok(());
    }
    let checked = match &desired.settings.controller {
        None => poll_until_ready_with_clock(host, PATIENCE, || ask_as_kubelet(node, server)),
        // Nothing listens on a new port before the switch, so only the health check can tell.
        Some(controller) if listening_port(root) != Some(controller.plane.api_port()) => Ok(()),
        Some(_) => poll_until_ready_with_clock(host, PATIENCE, || {
            check_certificate(node, server, trust).map_err(RetryError::transient)
        }),
    };
    checked.with_context(|| {
        format!("this node does not reach its API at the new address {server} (check master_address and api_servers)")
    })
}

fn listening_port(root: &Root) -> Option<u16> {
    let own_server = api::server_in(root, &ADMIN.file("kubeconfig"))?;
    names::host_and_port(&own_server).map(|(_, port)| port)
}

fn ask_as_kubelet(node: &dyn RunningNode, server: &str) -> Result<(), RetryError> {
    let api = node.api(User::Kubelet).map_err(RetryError::Final)?;
    let answer = api::found(api.ask_at(server, Method::Get, "/version", None)?)?;
    match objects::read_or_default::<VersionInfo>(&answer.unwrap_or_default()).git_version {
        Some(_) => Ok(()),
        _ => Err(RetryError::Final(anyhow!(
            "what answers there is no API server"
        ))),
    }
}

/// The first controller to switch finds no API server that has the new name yet. So it checks who
/// signed the certificate there, and not whether it has that name.
fn check_certificate(node: &dyn RunningNode, server: &str, trust: &Trust) -> Result<()> {
    let certificate = node.served_certificate(server)?;
    ensure!(
        trust.signers().any(|ca| ca.has_signed(&certificate))
            && leaf::names_in(&certificate).contains("kubernetes.default.svc"),
        "what answers there is not one of this cluster's API servers"
    );
    Ok(())
}
