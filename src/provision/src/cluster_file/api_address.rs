//! Where nodes reach the API, from `master_address` or Typhoon's `k8s_domain_name`.

use serde_json::{Map, Value};
use tracing::warn;

use glowplug_agent::settings::controller;
use glowplug_base::yaml::Fields;
use glowplug_cluster::kube::control_plane::API_PORT;
use glowplug_cluster::kube::names;

use super::machines::Machine;

/// The URL at which nodes reach the API, if the file names one.
pub fn read(fields: &mut Fields<'_>, machines: &[Machine]) -> Option<String> {
    let controllers: Vec<_> = machines
        .iter()
        .filter(|machine| machine.is_controller)
        .collect();
    let is_controller = |host: &str| {
        controllers.iter().any(|own| {
            own.member.domain == host || host.parse().is_ok_and(|host| own.node_ips.contains(&host))
        })
    };
    let (key, server) = match (fields.get("k8s_domain_name"), fields.get("master_address")) {
        (None, None) => return None,
        (Some(typhoons), None) => (
            "k8s_domain_name",
            controller::with_api_port(fields, typhoons.parse(names::api_server)?),
        ),
        (typhoons, Some(own)) => {
            typhoons.inspect(|field| {
                field.reject("master_address says the same; give further names in api_servers")
            });
            let is_url = own.text()?.contains("://");
            let is_own = |host: &str| is_controller(host) || (!is_url && !controllers.is_empty());
            (
                "master_address",
                controller::master_address(fields, is_own)?,
            )
        }
    };
    let ((host, port), field) = (names::host_and_port(&server)?, fields.get(key)?);
    let (line, is_port_implied) = (field.node.line, field.parse(names::api_server)? != server);
    if is_controller(&host) && port != API_PORT {
        warn!(
            "line {line}: {key}: {host} is a controller, whose API server listens on {API_PORT}, not on {port}"
        );
    } else if !is_controller(&host) && is_port_implied && key == "master_address" {
        warn!(
            "line {line}: {key} has no port, so nodes use {port}; write {host}:443 for a load balancer there"
        );
    }
    Some(server)
}

/// A worker knows nothing of the controllers, so it is told the port.
pub fn tell_workers(server: Option<String>, shared_settings: &mut Map<String, Value>) {
    let written = shared_settings
        .get("master_address")
        .and_then(|own| names::api_server(own.as_str()?.trim()).ok());
    if let Some(server) = server.filter(|server| Some(server) != written.as_ref()) {
        shared_settings.insert(
            "master_address".into(),
            server.trim_start_matches("https://").into(),
        );
    }
}
