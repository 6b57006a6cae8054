//! Checks that no worker has a name or an address of the API server or etcd. A kubelet's
//! certificate comes from the cluster's CA, so a worker with such a name could impersonate the API
//! server.

use std::collections::HashSet;

use glowplug_base::yaml::Fields;
use glowplug_cluster::kube::control_plane::ControlPlane;

use super::machines::Machine;

pub fn check(fields: &Fields<'_>, plane: &ControlPlane, machines: &[Machine]) {
    let reserved: HashSet<_> = (plane.api_names().into_iter())
        .chain(plane.etcd_servers.iter().cloned())
        .collect();
    for worker in machines.iter().filter(|machine| !machine.is_controller) {
        let addresses = worker.node_ips.iter().map(ToString::to_string);
        let mut hosts = addresses.chain([worker.member.domain.clone()]);
        if let Some(host) = hosts.find(|host| reserved.contains(host)) {
            let reason = format_args!(
                "{}: {host} also names the API or etcd, so this worker could pose as that service; \
                 give the worker a domain and an address of its own",
                worker.member.name
            );
            fields.whole.reject_at(worker.line, reason);
        }
    }
}
