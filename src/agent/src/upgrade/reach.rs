//! Checks that the node can reach its signer and the API at the addresses in its new settings. A
//! node that stored a wrong address could never be sent the right one.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};

use glowplug_base::fetch::{Method, RetryError, poll_until_ready_with_clock, redacted};
use glowplug_base::pki::leaf;
use glowplug_base::pki::pins::Trust;
use glowplug_cluster::kube::control_plane::ADMIN;
use glowplug_cluster::kube::kubelet::KUBECONFIG_PATH;
use glowplug_cluster::kube::{balancer, names};

use crate::api::{self, User};
use crate::balancer::backends;
use crate::desired::Desired;
use crate::host::{Host, RunningNode};
use crate::objects::{self, VersionInfo};
use crate::options::Options;
use crate::root::Root;
use crate::settings::{Credentials, NodeSettings};

const SIGNER_KEYS: [&str; 3] = ["server", "cfssl", "etcd_cfssl"];
const CHECK_TIMEOUT: Duration = Duration::from_secs(15);

/// Checks the signers, if their settings changed. A signer passes if it offers a CA that the node
/// accepts. glowplug-server must also have the pinned TLS CA, and must have admitted this machine's
/// key.
pub fn check_signers(
    desired: &Desired<'_>,
    current: Option<&NodeSettings>,
    options: &Options,
) -> Result<()> {
    let is_unchanged = |current: &NodeSettings| {
        let wanted = &desired.settings.digests;
        (SIGNER_KEYS.iter()).all(|&key| current.digests.get(key) == wanted.get(key))
    };
    if current.is_some_and(is_unchanged) {
        return Ok(());
    }
    for group in &desired.groups {
        let check = || {
            let signer = group.connect(&options.root, options.timeout.min(CHECK_TIMEOUT))?;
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

/// Checks the API's address, if it changed. The first of `trusts` must be that of the cluster's CA.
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
    let current = api::server_in(root, KUBECONFIG_PATH);
    if server == balancer::URL {
        let backends = &desired.settings.api_backends;
        let is_unchanged =
            current.as_ref() == Some(server) && backends::read(root).as_ref() == Some(backends);
        // A controller is among its own backends, and its API server may be what the upgrade mends.
        if is_unchanged || current.is_none() || desired.settings.controller.is_some() {
            return Ok(());
        }
        return check_backends(host, node, backends);
    }
    if current.is_none_or(|current| current == *server) {
        return Ok(());
    }
    let checked = match &desired.settings.controller {
        None => poll_until_ready_with_clock(host, CHECK_TIMEOUT, || ask_as_kubelet(node, server)),
        // Nothing listens on a new port before the switch, so only the health check can tell.
        Some(controller) if listening_port(root) != Some(controller.plane.api_port()) => Ok(()),
        Some(_) => poll_until_ready_with_clock(host, CHECK_TIMEOUT, || {
            check_certificate(node, server, trust).map_err(RetryError::transient)
        }),
    };
    checked.with_context(|| {
        format!("this node does not reach its API at the new address {server} (check master_address and api_servers)")
    })
}

/// Checks that at least one of the balancer's backends answers.
fn check_backends(host: &dyn Host, node: &dyn RunningNode, backends: &[String]) -> Result<()> {
    let ask_each = || {
        let mut failures = Vec::new();
        for backend in backends {
            match ask_as_kubelet(node, backend) {
                Ok(()) => return Ok(()),
                Err(error) => failures.push(format!("{backend}: {:#}", anyhow::Error::from(error))),
            }
        }
        Err(RetryError::transient(anyhow!(failures.join("; "))))
    };
    poll_until_ready_with_clock(host, CHECK_TIMEOUT, ask_each).context(
        "this node reaches none of the controllers itself (open their port to it, or set master_address to your load balancer)",
    )
}

fn listening_port(root: &Root) -> Option<u16> {
    let local_server = api::server_in(root, &ADMIN.file("kubeconfig"))?;
    names::host_and_port(&local_server).map(|(_, port)| port)
}

fn ask_as_kubelet(node: &dyn RunningNode, server: &str) -> Result<(), RetryError> {
    let api = node.api(User::Kubelet).map_err(RetryError::Final)?;
    let answer = api::check_response(api.request_at(server, Method::Get, "/version", None)?)?;
    match objects::read_or_default::<VersionInfo>(&answer.unwrap_or_default()).git_version {
        Some(_) => Ok(()),
        _ => Err(RetryError::Final(anyhow!(
            "the server at that address is not an API server"
        ))),
    }
}

/// Checks who signed the certificate at `server`, but not whether it has that host name. When the
/// first controller switches, no API server's certificate has the new name yet.
fn check_certificate(node: &dyn RunningNode, server: &str, trust: &Trust) -> Result<()> {
    let certificate = node.served_certificate(server)?;
    ensure!(
        trust.signers().any(|ca| ca.has_signed(&certificate))
            && leaf::names_in(&certificate).contains("kubernetes.default.svc"),
        "the server at that address is not one of this cluster's API servers"
    );
    Ok(())
}
