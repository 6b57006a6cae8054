//! Cilium, which provides the pod network and replaces kube-proxy. Service addresses do not work
//! until Cilium runs, so it reaches the API at its external address.

use serde_json::{Value, json};

use super::objects::{config_map, field_variable, node_agent, role, workload};
use crate::kube::control_plane::ControlPlane;

const AGENT: &str = "cilium";
const OPERATOR: &str = "cilium-operator";
const CONFIG: &str = "cilium-config";
const CONFIG_FOLDER: &str = "/tmp/cilium/config-map";
/// Where the pod mounts the host's cgroup tree. Every OS that glowplug installs uses cgroup v2.
const CGROUPS: &str = "/run/cilium/cgroupv2";
const READ: &[&str] = &["get", "list", "watch"];

pub fn objects(plane: &ControlPlane) -> Vec<Value> {
    let mut objects = vec![config_map(CONFIG, config(plane))];
    objects.extend(roles());
    objects.extend(workload("DaemonSet", AGENT, AGENT, agent(plane)));
    let mut operator = workload("Deployment", OPERATOR, OPERATOR, operator(plane));
    // Stop the old pod first. The new pod needs the same host port, and there may be no other node
    // to run it on.
    operator[0]["spec"]["strategy"] = json!({ "type": "Recreate" });
    objects.extend(operator);
    objects
}

fn config(plane: &ControlPlane) -> Value {
    let mut config = json!({
        "identity-allocation-mode": "crd",
        // The controller manager gives each node its part of pod_cidr.
        "ipam": "kubernetes",
        "routing-mode": "tunnel",
        "tunnel-protocol": "vxlan",
        "kube-proxy-replacement": "true",
        "kube-proxy-replacement-healthz-bind-address": "0.0.0.0:10256",
        "cgroup-root": CGROUPS,
        "bpf-map-dynamic-size-ratio": "0.0025",
        "external-envoy-proxy": "false",
        "agent-health-port": "9879",
        "operator-api-serve-addr": "localhost:9234",
        "write-cni-conf-when-ready": "/host/etc/cni/net.d/05-cilium.conflist",
        "cni-exclusive": "true",
    });
    for (family, is_ipv4) in [("ipv4", true), ("ipv6", false)] {
        let mut cidrs = plane.pod_cidrs.iter();
        let is_used = cidrs.any(|cidr| cidr.addr().is_ipv4() == is_ipv4);
        for key in [
            "enable-{}",
            "enable-{}-masquerade",
            "k8s-require-{}-pod-cidr",
        ] {
            config[key.replace("{}", family)] = is_used.to_string().into();
        }
    }
    if plane.pod_cidrs.iter().all(|cidr| cidr.addr().is_ipv6()) {
        config["underlay-protocol"] = "ipv6".into();
    }
    config
}

fn roles() -> [Value; 2] {
    let core: &[&str] = &["namespaces", "services", "pods", "endpoints", "nodes"];
    let shared: [(&str, &[&str], &[&str]); 3] = [
        ("", core, READ),
        ("discovery.k8s.io", &["endpointslices"], READ),
        ("", &["nodes/status"], &["patch"]),
    ];
    let definitions: &[&str] = &["customresourcedefinitions"];
    let cilium_resources: &[&str] = &[
        "ciliumendpoints",
        "ciliumendpoints/status",
        "ciliumidentities",
        "ciliumnodes",
        "ciliumnodes/status",
    ];
    let agent: [(&str, &[&str], &[&str]); 4] = [
        ("networking.k8s.io", &["networkpolicies"], READ),
        ("apiextensions.k8s.io", definitions, READ),
        ("cilium.io", &["*"], READ),
        (
            "cilium.io",
            cilium_resources,
            &["create", "update", "patch", "delete"],
        ),
    ];
    let operator: [(&str, &[&str], &[&str]); 6] = [
        ("", &["pods"], &["delete"]),
        ("", &["nodes"], &["patch"]),
        ("", &["services/status"], &["update", "patch"]),
        ("cilium.io", &["*"], &["*"]),
        (
            "apiextensions.k8s.io",
            definitions,
            &["get", "list", "watch", "create", "update"],
        ),
        (
            "coordination.k8s.io",
            &["leases"],
            &["create", "get", "update"],
        ),
    ];
    let mut agent = role(AGENT, &[&shared[..], &agent].concat());
    if let Value::Array(rules) = &mut agent["rules"] {
        rules.push(json!({ "apiGroups": [""], "resources": ["configmaps"], "resourceNames": [CONFIG], "verbs": READ }));
    }
    [agent, role(OPERATOR, &[&shared[..], &operator].concat())]
}

fn container(plane: &ControlPlane, name: &str, key: &str, program: &str, port: u16) -> Value {
    let health = json!({ "host": "localhost", "port": port, "path": "/healthz" });
    json!({
        "name": name,
        "image": plane.images[key],
        "command": [program, format!("--config-dir={CONFIG_FOLDER}")],
        "env": [
            field_variable("K8S_NODE_NAME", "spec.nodeName"),
            field_variable("CILIUM_K8S_NAMESPACE", "metadata.namespace"),
            { "name": "KUBERNETES_SERVICE_HOST", "value": plane.api_servers[0] },
            { "name": "KUBERNETES_SERVICE_PORT", "value": plane.external_port.to_string() },
        ],
        "resources": { "requests": { "cpu": "100m" } },
        "readinessProbe": { "httpGet": health, "timeoutSeconds": 5 },
    })
}

fn agent(plane: &ControlPlane) -> Value {
    let mut pod = node_agent(
        container(plane, "cilium-agent", "cilium_agent", "cilium-agent", 9879),
        (CONFIG, CONFIG_FOLDER),
        &[
            ("modules", "/lib/modules", "Directory"),
            ("run", "/var/run/cilium", "DirectoryOrCreate"),
        ],
    );
    for (name, path, mount_path) in [
        // systemd mounts this filesystem on the host, so the BPF objects that are pinned there
        // outlive the pod.
        ("bpf", "/sys/fs/bpf", "/sys/fs/bpf"),
        ("cgroups", "/sys/fs/cgroup", CGROUPS),
        ("sysctl-net", "/proc/sys/net", "/host/proc/sys/net"),
        ("cni-plugins", "/opt/cni/bin", "/host/opt/cni/bin"),
        ("cni-config", "/etc/cni/net.d", "/host/etc/cni/net.d"),
    ] {
        if let Value::Array(volumes) = &mut pod["volumes"] {
            volumes.push(json!({ "name": name, "hostPath": { "path": path } }));
        }
        if let Value::Array(mounts) = &mut pod["containers"][0]["volumeMounts"] {
            mounts.push(json!({ "name": name, "mountPath": mount_path }));
        }
    }
    pod["initContainers"] = json!([{
        "name": "install-cni",
        "image": plane.images["cilium_agent"],
        "command": ["/install-plugin.sh"],
        "volumeMounts": [{ "name": "cni-plugins", "mountPath": "/host/opt/cni/bin" }],
    }]);
    pod
}

fn operator(plane: &ControlPlane) -> Value {
    let program = "cilium-operator-generic";
    let mut container = container(plane, OPERATOR, "cilium_operator", program, 9234);
    container["volumeMounts"] =
        json!([{ "name": "config", "mountPath": CONFIG_FOLDER, "readOnly": true }]);
    // Declaring the host port stops the scheduler from putting an old and a new pod on the same
    // node.
    container["ports"] = json!([{ "containerPort": 9234, "hostPort": 9234, "protocol": "TCP" }]);
    // No node becomes Ready until the operator has run, so it must tolerate these taints. It must
    // not tolerate every taint, because it has to leave a drained node.
    let tolerations = [
        crate::kube::labels::CONTROLLER_TAINT,
        "node.kubernetes.io/not-ready",
        "node.cloudprovider.kubernetes.io/uninitialized",
    ]
    .map(|key| json!({ "key": key, "operator": "Exists", "effect": "NoSchedule" }));
    json!({
        "hostNetwork": true,
        "priorityClassName": "system-cluster-critical",
        "tolerations": tolerations,
        "containers": [container],
        "volumes": [{ "name": "config", "configMap": { "name": CONFIG } }],
    })
}
