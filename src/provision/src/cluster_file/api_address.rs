//! Reads the API server's address from `master_address` or Typhoon's `k8s_domain_name`.

use serde_json::{Map, Value};

use glowplug_agent::settings::controller;
use glowplug_base::yaml::Fields;
use glowplug_cluster::kube::control_plane::API_PORT;
use glowplug_cluster::kube::names;

use super::machines::Machine;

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
