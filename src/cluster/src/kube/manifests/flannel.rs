//! flannel, the default pod network.

use serde_json::{Value, json};

use super::objects::{config_map, field_variable, node_agent, role, workload};
use crate::kube::control_plane::ControlPlane;

const NAME: &str = "flannel";
const CONFIG: &str = "flannel-config";

/// The init container's script. The image's install script would overwrite the node's CNI plugins
/// with older ones. So this copies only the missing plugins, and lets that script install only the
/// config.
const INSTALL: &str = "for plugin in /opt/cni/bin/*; do [ -e /host$plugin ] || { cp $plugin \
    /host$plugin.new; mv /host$plugin.new /host$plugin; }; done; CNI_BIN_DIR=/nowhere exec \
    /install-cni.sh";

pub fn objects(plane: &ControlPlane) -> Vec<Value> {
    let plugins = json!({
        "name": "cbr0",
        "cniVersion": "0.3.1",
        "plugins": [
            { "type": "flannel", "delegate": { "hairpinMode": true, "isDefaultGateway": true } },
            { "type": "portmap", "capabilities": { "portMappings": true } },
        ],
    });
    let mut network = json!({});
    for cidr in &plane.pod_cidrs {
        if cidr.addr().is_ipv4() {
            network["Network"] = cidr.to_string().into();
        } else {
            network["EnableIPv6"] = true.into();
            network["IPv6Network"] = cidr.to_string().into();
        }
    }
    network["Backend"] = json!({ "Type": "vxlan" });
    let config = config_map(
        CONFIG,
        json!({ "cni-conf.json": plugins.to_string(), "net-conf.json": network.to_string() }),
    );
    let cluster_role = role(
        NAME,
        &[
            ("", &["pods"], &["get"]),
            ("", &["nodes"], &["get", "list", "watch"]),
            ("", &["nodes/status"], &["patch"]),
        ],
    );
    [config, cluster_role]
        .into_iter()
        .chain(workload("DaemonSet", NAME, NAME, pod(plane)))
        .collect()
}

fn pod(plane: &ControlPlane) -> Value {
    let mut command = vec![
        "/opt/bin/flanneld",
        "--ip-masq",
        "--kube-subnet-mgr",
        "--iface=$(POD_IP)",
    ];
    // In a dual-stack cluster, flannel cannot find the interface from an IPv6 `--iface` alone.
    if plane
        .pod_cidrs
        .first()
        .is_some_and(|cidr| cidr.addr().is_ipv6())
    {
        command.push("--public-ipv6=$(POD_IP)");
    }
    let container = json!({
        "name": NAME,
        "image": plane.images[NAME],
        "command": command,
        "env": [
            field_variable("POD_NAME", "metadata.name"),
            field_variable("POD_NAMESPACE", "metadata.namespace"),
            field_variable("POD_IP", "status.podIP"),
        ],
        "resources": { "requests": { "cpu": "100m" } },
    });
    let mut pod = node_agent(
        container,
        (CONFIG, "/etc/kube-flannel"),
        &[("run", "/run/flannel", "DirectoryOrCreate")],
    );
    let mut mounts = Vec::new();
    for (name, path) in [
        ("cni-plugins", "/opt/cni/bin"),
        ("cni-config", "/etc/cni/net.d"),
    ] {
        mounts.push(json!({ "name": name, "mountPath": format!("/host{path}") }));
        if let Value::Array(volumes) = &mut pod["volumes"] {
            volumes.push(
                json!({ "name": name, "hostPath": { "path": path, "type": "DirectoryOrCreate" } }),
            );
        }
    }
    pod["initContainers"] = json!([{
        "name": "install-cni",
        "image": plane.images["flannel_cni"],
        "command": ["/bin/sh", "-ec", INSTALL],
        "env": [{
            "name": "CNI_NETWORK_CONFIG",
            "valueFrom": { "configMapKeyRef": { "name": CONFIG, "key": "cni-conf.json" } },
        }],
        "volumeMounts": mounts,
    }]);
    pod
}
