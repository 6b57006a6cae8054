//! Works out how nodes reach the API: at `master_address` or Typhoon's `k8s_domain_name`, or else
//! through their balancers.

use serde_json::{Map, Value};

use glowplug_agent::settings::controller;
use glowplug_base::yaml::Fields;
use glowplug_cluster::kube::balancer::{BACKENDS_KEY, MAX_BACKENDS};
use glowplug_cluster::kube::control_plane::API_PORT;
use glowplug_cluster::kube::names;

use super::{Cluster, Machine};

/// Returns the URL at which nodes reach the API server, if the file sets one.
pub fn read(fields: &mut Fields<'_>, machines: &[Machine]) -> Option<String> {
    let controllers: Vec<_> = machines
        .iter()
        .filter(|machine| machine.is_controller)
        .collect();
    let is_controller = |host: &str| {
        controllers.iter().any(|machine| {
            machine.member.domain == host
                || host
                    .parse()
                    .is_ok_and(|host| machine.node_ips.contains(&host))
        })
    };
    let (key, server) = match (fields.get("k8s_domain_name"), fields.get("master_address")) {
        (None, None) => return None,
        (Some(domain_name), None) => (
            "k8s_domain_name",
            controller::with_api_port(fields, domain_name.parse(names::api_server)?),
        ),
        (domain_name, Some(address)) => {
            domain_name.inspect(|field| {
                field.reject(
                    "master_address already sets this; list additional names in api_servers",
                )
            });
            let is_url = address.text()?.contains("://");
            let is_controller_host =
                |host: &str| is_controller(host) || (!is_url && !controllers.is_empty());
            (
                "master_address",
                controller::master_address(fields, is_controller_host)?,
            )
        }
    };
    let ((host, port), field) = (names::host_and_port(&server)?, fields.get(key)?);
    let (line, is_port_implied) = (field.node.line, field.parse(names::api_server)? != server);
    if is_controller(&host) && port != API_PORT {
        fields.warnings().add(format_args!(
            "line {line}: {key}: {host} is a controller, whose API server listens on {API_PORT}, not on {port}"));
    } else if is_controller(&host) && controllers.len() > 1 {
        fields.warnings().add(format_args!(
            "line {line}: {key}: every node depends on the one controller {host}; remove this key, so that nodes use all the controllers"));
    } else if !is_controller(&host) && is_port_implied && key == "master_address" {
        fields.warnings().add(format_args!(
            "line {line}: {key} has no port, so nodes use {port}; write {host}:443 for a load balancer there"));
    }
    Some(server)
}

/// Writes the API server's full address into the shared settings. A worker does not know the
/// controllers, so it cannot work out the port by itself.
pub fn tell_workers(server: Option<String>, shared_settings: &mut Map<String, Value>) {
    let written = shared_settings
        .get("master_address")
        .and_then(|address| names::api_server(address.as_str()?.trim()).ok());
    if let Some(server) = server.filter(|server| Some(server) != written.as_ref()) {
        shared_settings.insert(
            "master_address".into(),
            server.trim_start_matches("https://").into(),
        );
    }
}

/// Returns the URLs behind every node's balancer. A controller with a fixed address is listed by
/// that, so that nodes need no DNS to reach it.
pub fn backends(cluster: &Cluster) -> Vec<String> {
    if cluster.node.api_backends.is_empty() || cluster.shared_settings.contains_key(BACKENDS_KEY) {
        return cluster.node.api_backends.clone();
    }
    let url = |machine: &Machine| {
        let port = cluster
            .node_of(machine)
            .controller
            .as_ref()?
            .plane
            .api_port();
        let address = machine.node_ips.first().map(ToString::to_string);
        Some(names::https_url(
            address.as_ref().unwrap_or(&machine.member.domain),
            port,
        ))
    };
    let controllers = (cluster.machines.iter()).take_while(|machine| machine.is_controller);
    let mut urls = Vec::from_iter(controllers.take(MAX_BACKENDS - 1).filter_map(url));
    // A file that names the API by its address may have nodes with no name server.
    let is_address = |url: &String| {
        names::host_and_port(url).is_some_and(|(host, _)| names::address(&host).is_ok())
    };
    let external =
        (cluster.node.controller.iter()).map(|controller| controller.plane.external_url());
    if !urls.iter().any(is_address) {
        urls.extend(external.filter(is_address));
    }
    urls
}

/// Writes the balancers' backends into the shared settings, because a worker does not know the
/// controllers.
pub fn list_backends(cluster: &mut Cluster) {
    let urls = backends(cluster);
    if !urls.is_empty() {
        let hosts = urls.iter().map(|url| url.trim_start_matches("https://"));
        (cluster.shared_settings).insert(BACKENDS_KEY.into(), hosts.collect());
    }
}
