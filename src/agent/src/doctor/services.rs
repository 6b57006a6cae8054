//! Checks containerd, the kubelet and the API server.

use std::net::IpAddr;
use std::os::unix::net::UnixStream;

use glowplug_base::fetch::{Fetcher, Request, Route, Url};
use glowplug_base::{text, yaml};
use glowplug_cluster::kube::kubelet::CONFIG_PATH;
use glowplug_cluster::kube::{balancer, names};

use super::finding::{CheckResult, CheckedNode, Finding, broken};
use crate::api::{Api, Client, User};
use crate::etcd::local::LocalMember;
use crate::identity::Identity;
use crate::objects::{self, KubeletConfig};
use crate::status;
use crate::systemd::systemctl::{Services, Systemctl};
use crate::systemd::units;
use crate::virtual_address::Interface;

const NOT_LIVE: Finding = Finding::Skipped("services are not checked under --root");
const DEFAULT_SOCKET: &str = "/run/containerd/containerd.sock";

/// Reads the kubelet's configuration file, which may have drifted from the settings.
fn kubelet_config(checked: &CheckedNode<'_>) -> Option<KubeletConfig> {
    let bytes = checked.options.root.read(CONFIG_PATH)?;
    let document = yaml::parse(text::decode(&bytes).ok()?).ok()?.to_json();
    Some(objects::read_or_default(&document))
}

pub fn containerd(checked: &CheckedNode<'_>) -> CheckResult {
    const REMEDY: &str = "run systemctl restart containerd, and see journalctl -u containerd";
    let (root, config) = (&checked.options.root, kubelet_config(checked));
    let endpoint =
        (config.as_ref()).and_then(|config| config.container_runtime_endpoint.as_deref());
    let socket = endpoint.map_or(DEFAULT_SOCKET, |endpoint| {
        endpoint.trim_start_matches("unix://")
    });
    let path = root.path(socket).or_else(|error| broken(error, REMEDY))?;
    if !root.is_live() && !path.exists() {
        return Ok(NOT_LIVE);
    }
    match UnixStream::connect(path) {
        Ok(_) => Ok(Finding::Good(socket.to_owned())),
        Err(error) => broken(format!("{socket}: {error}"), REMEDY),
    }
}

pub fn kubelet(checked: &CheckedNode<'_>) -> CheckResult {
    const REMEDY: &str = "see journalctl -u kubelet, then run systemctl restart kubelet";
    let CheckedNode { settings, options } = checked;
    let changes = status::inspect(settings, options).map(|status| status.changes);
    let mut changes = changes.into_iter().flatten();
    if let Some(change) = changes.find(|change| matches!(change.action, "write" | "remove")) {
        let cause = format!("{} has drifted from the settings", change.path);
        return broken(cause, "see glowplug node --dry-run, then run glowplug node");
    }
    if !options.root.is_live() {
        return Ok(NOT_LIVE);
    }
    if Systemctl.is_running() && !Systemctl.is_active(units::KUBELET.name) {
        return broken("kubelet.service is not running", REMEDY);
    }
    let config = kubelet_config(checked).unwrap_or_default();
    let port = config.healthz_port.unwrap_or(10248);
    let host = config
        .healthz_bind_address
        .as_deref()
        .unwrap_or("127.0.0.1");
    let Some(port) = u16::try_from(port).ok().filter(|&port| port > 0) else {
        return Ok(Finding::Skipped("its health check is disabled"));
    };
    let url = names::https_url(host, port).replacen("https", "http", 1) + "/healthz";
    let ask = || {
        let fetcher = Fetcher::new(options.timeout, Route::Direct, &[])?.with_short_timeout();
        let reply = fetcher.exchange(&Request::get(&url.parse::<Url>()?), 1 << 20)?;
        anyhow::Ok(reply.success()?)
    };
    match ask() {
        Ok(_) => Ok(Finding::Good(url)),
        Err(error) => broken(error.context(url), REMEDY),
    }
}

pub fn api_server(checked: &CheckedNode<'_>) -> CheckResult {
    let (settings, root) = (checked.settings, &checked.options.root);
    if let Some(controller) = &settings.controller {
        if let Some(alarm) = LocalMember::open(root).ok().and_then(|etcd| etcd.alarm()) {
            return broken(alarm.cause, alarm.remedy);
        }
        if root.is_live() {
            local_control_plane(checked)?;
            virtual_addresses(&controller.plane.virtual_addresses)?;
        }
    }
    let api = Client::open(root, User::Kubelet).or_else(|error| {
        let remedy = "the kubelet writes this file once the cluster has issued its certificate; see journalctl -u kubelet, and kubectl get csr";
        broken(error, remedy)
    });
    let api = api?.with_short_timeout();
    let server = api.server();
    let identity = Identity::find(settings, checked.options);
    let name = identity
        .or_else(|error| broken(error, "set node_name"))?
        .name;
    let node = api.node(&name).or_else(|error| {
        let remedy = match server {
            balancer::URL => "see journalctl -u glowplug-balance and systemctl status glowplug-balance.socket, or run glowplug doctor on a controller",
            _ => "correct master_address or its load balancer, or run glowplug doctor on a controller",
        };
        broken(
            anyhow::Error::from(error).context(server.to_owned()),
            remedy,
        )
    })?;
    match node {
        _ if !root.is_live() => Ok(Finding::Good(server.to_owned())),
        Some(node) if node.is_ready() => Ok(Finding::Good(format!("{server}: {name} is Ready"))),
        Some(node) => {
            let reason = text::shorten(node.status.conditions.ready_message(), 400);
            broken(
                format!("{server} answers, but says that {name} is not Ready: {reason}"),
                "see kubectl -n kube-system get pods -o wide for the pod network's pod on this node",
            )
        }
        None => broken(
            format!("{server} answers, but has no Node {name}"),
            "run systemctl restart kubelet, which registers it, and see journalctl -u kubelet",
        ),
    }
}

/// Checks this controller's own etcd and API server, because another controller may be the one that
/// answers at the cluster's address.
fn local_control_plane(checked: &CheckedNode<'_>) -> CheckResult {
    const ETCD: &str =
        "see journalctl -u etcd-member, and glowplug etcd members on another controller";
    let root = &checked.options.root;
    let etcd = LocalMember::open(root).or_else(|error| broken(error, ETCD))?;
    if !etcd.is_healthy(&etcd.client_url) {
        return broken("this controller's etcd is not healthy", ETCD);
    }
    let ready = Client::open(root, User::Admin)
        .and_then(|api| Ok(api.with_short_timeout().get("/readyz")?));
    match ready {
        Ok(_) => Ok(Finding::Good(String::new())),
        Err(error) => broken(
            error.context("this controller's API server is not ready"),
            "read its log, in /var/log/pods/kube-system_kube-apiserver-*",
        ),
    }
}

/// Checks that this controller could take over each address of `api_vip`.
fn virtual_addresses(addresses: &[IpAddr]) -> CheckResult {
    for &address in addresses {
        if let Err(error) = Interface::for_address(address) {
            let remedy = "set api_vip to a free address in the controllers' subnet";
            return broken(error.context(format!("api_vip {address}")), remedy);
        }
        if Systemctl.is_running() && !Systemctl.is_active(units::VIRTUAL_ADDRESS.name) {
            let remedy = "see journalctl -u glowplug-vip, then run systemctl restart glowplug-vip";
            return broken("glowplug-vip.service is not running", remedy);
        }
    }
    Ok(Finding::Good(String::new()))
}
