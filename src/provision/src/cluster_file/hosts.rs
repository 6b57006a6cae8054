//! Lets a cluster run without DNS. Only the controllers are ever looked up by name, so /etc/hosts
//! lists no worker, and adding one changes no other machine.

use std::collections::BTreeSet;

use glowplug_cluster::kube::names;

use super::Cluster;

pub const FORWARDING_KEY: &str = "dns_forwarding";

/// Returns the names that /etc/hosts would resolve, and its text.
pub fn of(cluster: &Cluster) -> (BTreeSet<String>, String) {
    let controllers = (cluster.machines.iter()).take_while(|machine| machine.is_controller);
    let mut entries = Vec::new();
    for machine in controllers {
        let name = &machine.member.domain;
        entries.extend(
            machine
                .node_ips
                .iter()
                .map(|&address| (address, name.clone())),
        );
    }
    if let Some(controller) = &cluster.node.controller {
        let plane = &controller.plane;
        let is_member = |name: &String| {
            controller
                .members
                .iter()
                .any(|member| member.domain == *name)
        };
        let api = names::host_and_port(&plane.external_url()).map(|(host, _)| host);
        if let Some(name) = api.filter(|name| !is_member(name) && names::address(name).is_err()) {
            entries.extend(
                plane
                    .virtual_addresses
                    .iter()
                    .map(|&address| (address, name.clone())),
            );
        }
    }
    let lines = entries
        .iter()
        .map(|(address, name)| format!("{address} {name}\n"));
    let text = format!(
        "127.0.0.1 localhost\n::1 localhost\n{}",
        String::from_iter(lines)
    );
    (entries.into_iter().map(|(_, name)| name).collect(), text)
}

impl Cluster {
    /// Returns the URL for a person's kubeconfig. It names a controller by its address if the site may
    /// have no DNS.
    pub fn url_for_people(&self) -> Option<String> {
        let url = self.node.url_for_people()?;
        let by_address = names::host_and_port(&url).and_then(|(host, port)| {
            let mut controllers = self
                .machines
                .iter()
                .take_while(|machine| machine.is_controller);
            let named = controllers.find(|machine| machine.member.domain == host)?;
            let address = named.node_ips.first()?.to_string();
            (named.provisioning.writes_hosts == Some(true))
                .then(|| names::https_url(&address, port))
        });
        Some(by_address.unwrap_or(url))
    }
}

/// Turns CoreDNS's forwarding off, since it does not start if it has no name server to forward to.
pub fn stop_forwarding(cluster: &mut Cluster) {
    if let Some(controller) = &mut cluster.node.controller
        && !cluster.controller_settings.contains_key(FORWARDING_KEY)
    {
        controller.plane.forwards_dns = false;
        (cluster.controller_settings).insert(FORWARDING_KEY.into(), false.into());
    }
}
