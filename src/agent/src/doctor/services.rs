//! containerd, the kubelet and the API server.

use std::os::unix::net::UnixStream;

use glowplug_base::fetch::{Fetcher, Request, Route, Url};
use glowplug_base::{text, yaml};
use glowplug_cluster::kube::kubelet::CONFIG_PATH;
use glowplug_cluster::kube::names;

use super::finding::{Checked, CheckedNode, Finding, broken};
use crate::api::{Api, Client, User};
use crate::etcd::local::LocalMember;
use crate::identity::Identity;
use crate::objects::{self, KubeletConfig};
use crate::status;
use crate::systemd::systemctl::{Services, Systemctl};
use crate::systemd::units;

const NOT_LIVE: Finding = Finding::Skipped("no service is asked under --root");
const USUAL_SOCKET: &str = "/run/containerd/containerd.sock";

/// As the kubelet has it, which may not be as the settings have it.
fn kubelet_config(patient: &CheckedNode<'_>) -> Option<KubeletConfig> {
    let bytes = patient.options.root.read(CONFIG_PATH)?;
    let document = yaml::parse(text::decode(&bytes).ok()?).ok()?.to_json();
    Some(objects::read_or_default(&document))
}

pub fn containerd(patient: &CheckedNode<'_>) -> Checked {
    const REMEDY: &str = "run systemctl restart containerd, and see journalctl -u containerd";
    let (root, config) = (&patient.options.root, kubelet_config(patient));
    let endpoint =
        (config.as_ref()).and_then(|config| config.container_runtime_endpoint.as_deref());
    let socket = endpoint.map_or(USUAL_SOCKET, |own| own.trim_start_matches("unix://"));
    let path = root.path(socket).or_else(|error| broken(error, REMEDY))?;
    if !root.is_live() && !path.exists() {
        return Ok(NOT_LIVE);
    }
    match UnixStream::connect(path) {
        Ok(_) => Ok(Finding::Good(socket.to_owned())),
        Err(error) => broken(format!("{socket}: {error}"), REMEDY),
    }
}

pub fn kubelet(patient: &CheckedNode<'_>) -> Checked {
    const REMEDY: &str = "see journalctl -u kubelet, then run systemctl restart kubelet";
    let CheckedNode { settings, options } = patient;
    let changes = status::inspect(settings, options).map(|status| status.changes);
    let mut changes = changes.into_iter().flatten();
    if let Some(change) = changes.find(|own| matches!(own.action, "write" | "remove")) {
        let cause = format!("{} is not as the settings say", change.path);
        return broken(cause, "see glowplug node --dry-run, then run glowplug node");
    }
    if !options.root.is_live() {
        return Ok(NOT_LIVE);
    }
    if Systemctl.is_running() && !Systemctl.is_active(units::KUBELET.name) {
        return broken("kubelet.service is not running", REMEDY);
    }
    let config = kubelet_config(patient).unwrap_or_default();
    let port = config.healthz_port.unwrap_or(10248);
    let host = config
        .healthz_bind_address
        .as_deref()
        .unwrap_or("127.0.0.1");
    let Some(port) = u16::try_from(port).ok().filter(|&port| port > 0) else {
        return Ok(Finding::Skipped("its health check is switched off"));
    };
    let url = names::https_url(host, port).replacen("https", "http", 1) + "/healthz";
    let ask = || {
        let fetcher = Fetcher::new(options.timeout, Route::Direct, &[])?.hasty();
        let reply = fetcher.exchange(&Request::get(&url.parse::<Url>()?), 1 << 20)?;
        anyhow::Ok(reply.success()?)
    };
    match ask() {
        Ok(_) => Ok(Finding::Good(url)),
        Err(error) => broken(error.context(url), REMEDY),
    }
}

pub fn api_server(patient: &CheckedNode<'_>) -> Checked {
    let (settings, root) = (patient.settings, &patient.options.root);
    if settings.controller.is_some() && root.is_live() {
        own_control_plane(patient)?;
    }
    let api = Client::open(root, User::Kubelet).or_else(|error| {
        let remedy = "the kubelet writes it once the API server has signed for it; see journalctl -u kubelet, and kubectl get csr";
        broken(error, remedy)
    });
    let api = api?.hasty();
    let server = api.server();
    let identity = Identity::find(settings, patient.options);
    let name = identity
        .or_else(|error| broken(error, "set node_name"))?
        .name;
    let node = api.node(&name).or_else(|setback| {
        let remedy =
            "correct master_address or its load balancer, or run glowplug doctor on a controller";
        broken(
            anyhow::Error::from(setback).context(server.to_owned()),
            remedy,
        )
    })?;
    match node {
        _ if !root.is_live() => Ok(Finding::Good(server.to_owned())),
        Some(node) if node.is_ready() => Ok(Finding::Good(format!("{server}: {name} is Ready"))),
        Some(node) => {
            let reason = text::shorten(node.status.conditions.ready_message(), 400);
            broken(
                format!("{server} answers, and says that {name} is not Ready: {reason}"),
                "see kubectl -n kube-system get pods -o wide for the network's pod on this node",
            )
        }
        None => broken(
            format!("{server} answers, and has no Node {name}"),
            "run systemctl restart kubelet, which registers it, and see journalctl -u kubelet",
        ),
    }
}

/// The cluster's address may be answered by another controller.
fn own_control_plane(patient: &CheckedNode<'_>) -> Checked {
    const ETCD: &str =
        "see journalctl -u etcd-member, and glowplug etcd members on another controller";
    let root = &patient.options.root;
    let etcd = LocalMember::open(root).or_else(|error| broken(error, ETCD))?;
    if !etcd.is_healthy(&etcd.client_url) {
        return broken("this controller's etcd is not healthy", ETCD);
    }
    let ready = Client::open(root, User::Admin).and_then(|api| Ok(api.hasty().get("/readyz")?));
    match ready {
        Ok(_) => Ok(Finding::Good(String::new())),
        Err(error) => broken(
            error.context("this controller's own is not ready"),
            "read its log, in /var/log/pods/kube-system_kube-apiserver-*",
        ),
    }
}
