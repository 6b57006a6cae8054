//! flannel, the default pod network.

use serde_json::{Value, json};

use super::image_version;
use super::objects::{
    account, api_variables, cni_installer, config_map, field_variable, node_agent, role, workload,
};
use crate::kube::control_plane::ControlPlane;

pub const NAME: &str = "flannel";
pub const CONFIG: &str = "flannel-config";
/// The key in the ConfigMap that holds the pod range and the backend.
pub const NETWORK_KEY: &str = "net-conf.json";
/// flanneld exits if this port is taken. flannel's own manifest uses 8081, which many other pods on
/// the host's network use too.
const HEALTH_PORT: u16 = 8471;
const FIRST_WITH_READYZ: &str = "v0.28.9";
const FIRST_TO_SKIP_DEPRECATED_ADDRESSES: &str = "v0.28.0";

/// The init container's script. The image's install script would overwrite the node's CNI plugins
/// with older ones. So this copies only the missing plugins, and lets that script install only the
/// config.
const INSTALL: &str = "for plugin in /opt/cni/bin/*; do [ -e /host$plugin ] || { cp $plugin \
    /host$plugin.new; mv /host$plugin.new /host$plugin; }; done; CNI_BIN_DIR=/nowhere exec \
    /install-cni.sh";

pub(super) fn objects(plane: &ControlPlane) -> Vec<Value> {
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
        json!({ "cni-conf.json": plugins.to_string(), NETWORK_KEY: network.to_string() }),
    );
    let cluster_role = role(
        NAME,
        &[
            ("", &["pods"], &["get"]),
            ("", &["nodes"], &["get", "list", "watch"]),
            ("", &["nodes/status"], &["patch"]),
        ],
    );
    let daemon_set = workload("DaemonSet", NAME, NAME, pod(plane), Some(&config));
    let [account, binding] = account(NAME, NAME);
    vec![config, cluster_role, daemon_set, account, binding]
}

/// Whether flannel takes its interface's newest IPv6 address for its tunnels, even a virtual one.
pub fn may_take_virtual_ipv6_address(plane: &ControlPlane) -> bool {
    let version = image_version(&plane.images[NAME]);
    plane.components.flannel
        && plane.pod_cidrs.iter().any(|cidr| cidr.addr().is_ipv6())
        && version.is_some()
        && version < FIRST_TO_SKIP_DEPRECATED_ADDRESSES.parse().ok()
}

/// Returns the flags that choose the interface for traffic between nodes. By default it is the one
/// that has the node's address, which need not be the default route's.
fn interface_flags(plane: &ControlPlane) -> Vec<String> {
    if !plane.flannel_interfaces.is_empty() {
        let names = plane.flannel_interfaces.iter();
        return names.map(|name| format!("--iface={name}")).collect();
    }
    let mut flags = vec!["--iface=$(POD_IP)".to_owned()];
    // In a dual-stack cluster, flannel cannot find the interface from an IPv6 `--iface` alone.
    if (plane.pod_cidrs.first()).is_some_and(|cidr| cidr.addr().is_ipv6()) {
        flags.push("--public-ipv6=$(POD_IP)".to_owned());
    }
    flags
}

fn pod(plane: &ControlPlane) -> Value {
    let mut command = vec![
        "/opt/bin/flanneld".to_owned(),
        "--ip-masq".to_owned(),
        "--kube-subnet-mgr".to_owned(),
        "--healthz-ip=127.0.0.1".to_owned(),
        format!("--healthz-port={HEALTH_PORT}"),
    ];
    command.extend(interface_flags(plane));
    let check = |path: &str| json!({ "host": "127.0.0.1", "port": HEALTH_PORT, "path": path });
    let has_readyz = image_version(&plane.images[NAME]) >= FIRST_WITH_READYZ.parse().ok();
    let mut environment = vec![
        field_variable("POD_NAME", "metadata.name"),
        field_variable("POD_NAMESPACE", "metadata.namespace"),
        field_variable("POD_IP", "status.podIP"),
    ];
    // Without a balancer, the API's Service serves flannel better than a single address would.
    if plane.has_balancers {
        environment.extend(api_variables(plane.address_for_add_ons()));
    }
    let container = json!({
        "name": NAME,
        "image": plane.images[NAME],
        "command": command,
        "env": environment,
        "resources": { "requests": { "cpu": "100m", "memory": "50Mi" } },
        // flanneld listens only once it has listed the Nodes, which may take minutes.
        "startupProbe": { "httpGet": check("/healthz"), "periodSeconds": 2, "failureThreshold": 300 },
        "livenessProbe": { "httpGet": check("/healthz"), "periodSeconds": 30, "timeoutSeconds": 5 },
        "readinessProbe": {
            "httpGet": check(if has_readyz { "/readyz" } else { "/healthz" }),
            "timeoutSeconds": 5,
        },
    });
    // flannel's own manifest gives it only NET_ADMIN and NET_RAW. Fedora CoreOS's SELinux would
    // then keep it from writing to /run/flannel, so it is privileged here.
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
    let command = ["/bin/sh", "-ec", INSTALL];
    let mut installer = cni_installer(&plane.images["flannel_cni"], &command, mounts.into());
    installer["env"] = json!([{
        "name": "CNI_NETWORK_CONFIG",
        "valueFrom": { "configMapKeyRef": { "name": CONFIG, "key": "cni-conf.json" } },
    }]);
    pod["initContainers"] = json!([installer]);
    pod
}
