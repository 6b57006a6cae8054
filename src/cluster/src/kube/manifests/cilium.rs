//! Cilium, which provides the pod network and replaces kube-proxy. Service addresses do not work
//! until Cilium runs, so it reaches the API at its external address.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use serde_json::{Value, json};

use super::image_version;
use super::objects::{
    account, api_variables, cni_installer, config_map, field_variable, node_agent, role, workload,
};
use crate::kube::control_plane::ControlPlane;
use crate::kube::version::Version;

pub const AGENT: &str = "cilium";
pub const OPERATOR: &str = "cilium-operator";
pub const CONFIG: &str = "cilium-config";
const CONFIG_FOLDER: &str = "/tmp/cilium/config-map";
/// The host's cgroup tree. Every OS that glowplug installs uses cgroup v2.
const CGROUPS: &str = "/sys/fs/cgroup";
const AGENT_PORT: u16 = 9879;
const OPERATOR_PORT: u16 = 9234;
const READ: &[&str] = &["get", "list", "watch"];
/// The first release of each series whose agent starts on Linux 7.2. Earlier ones exit when that
/// kernel rejects their probe of `bpf_set_retval`.
const FIRST_FOR_LINUX_7_2: [&str; 3] = ["v1.18.14", "v1.19.8", "v1.20.2"];

/// If the agent in `image` cannot start on Linux 7.2, returns the nearest release that can.
pub fn upgrade_for_linux_7_2(image: &str) -> Option<Version> {
    let version = image_version(image)?;
    (FIRST_FOR_LINUX_7_2.iter())
        .filter_map(|release| release.parse::<Version>().ok())
        .find(|fixed| fixed.major_minor() >= version.major_minor())
        .filter(|&fixed| fixed > version)
}

pub(super) fn objects(plane: &ControlPlane) -> Vec<Value> {
    let config = config_map(CONFIG, config(plane));
    let agent = workload("DaemonSet", AGENT, AGENT, agent(plane), Some(&config));
    let mut operator = workload(
        "Deployment",
        OPERATOR,
        OPERATOR,
        operator(plane),
        Some(&config),
    );
    // One replica leads and the other stands by. Their host port keeps them on different nodes, so
    // on a single node the second stays pending, and an update must be free to stop the first.
    // `Recreate` would wait for ever for a pod on a dead node.
    operator["spec"]["replicas"] = 2.into();
    operator["spec"]["strategy"] = json!({
        "type": "RollingUpdate",
        "rollingUpdate": { "maxSurge": 0, "maxUnavailable": "100%" },
    });
    let mut objects = vec![config, agent, operator];
    objects.extend(roles());
    objects.extend(
        [AGENT, OPERATOR]
            .into_iter()
            .flat_map(|name| account(name, name)),
    );
    objects
}

/// Returns the address of the health checks. The agent listens only in the families that pods use.
fn loopback(plane: &ControlPlane) -> IpAddr {
    match plane.pod_cidrs.iter().any(|cidr| cidr.addr().is_ipv4()) {
        true => Ipv4Addr::LOCALHOST.into(),
        false => Ipv6Addr::LOCALHOST.into(),
    }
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
        "agent-health-port": AGENT_PORT.to_string(),
        "operator-api-serve-addr": SocketAddr::new(loopback(plane), OPERATOR_PORT),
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
    let [mut agent, mut operator] = [(AGENT, &agent[..]), (OPERATOR, &operator[..])]
        .map(|(name, rules)| role(name, &[&shared[..], rules].concat()));
    allow_one(&mut agent, ("", "configmaps", CONFIG), READ);
    allow_one(&mut operator, ("", "configmaps", CONFIG), &["patch"]);
    // The operator of 1.19 looks for this DaemonSet at every start, to remove it if it is unused.
    let ztunnel = ("apps", "daemonsets", "ztunnel-cilium");
    allow_one(&mut operator, ztunnel, &["get", "delete"]);
    [agent, operator]
}

/// Adds a rule for the objects of one name to a role.
fn allow_one(role: &mut Value, (group, resource, name): (&str, &str, &str), verbs: &[&str]) {
    if let Value::Array(rules) = &mut role["rules"] {
        rules.push(json!({
            "apiGroups": [group],
            "resources": [resource],
            "resourceNames": [name],
            "verbs": verbs,
        }));
    }
}

fn container(plane: &ControlPlane, name: &str, key: &str, program: &str) -> Value {
    let [api_host, api_port] = api_variables(plane.address_for_add_ons());
    json!({
        "name": name,
        "image": plane.images[key],
        "command": [program, format!("--config-dir={CONFIG_FOLDER}")],
        "env": [
            field_variable("K8S_NODE_NAME", "spec.nodeName"),
            field_variable("CILIUM_K8S_NAMESPACE", "metadata.namespace"),
            api_host,
            api_port,
        ],
        "resources": { "requests": { "cpu": "100m" } },
        "terminationMessagePolicy": "FallbackToLogsOnError",
    })
}

fn probe(plane: &ControlPlane, port: u16, period_seconds: u32, max_failures: u32) -> Value {
    json!({
        "httpGet": { "host": loopback(plane), "port": port, "path": "/healthz" },
        "periodSeconds": period_seconds,
        "failureThreshold": max_failures,
        "timeoutSeconds": 5,
    })
}

fn agent(plane: &ControlPlane) -> Value {
    let mut container = container(plane, "cilium-agent", "cilium_agent", "cilium-agent");
    let brief = json!({ "name": "brief", "value": "true" });
    // Without this header, an outage of the API would restart every agent.
    let without_api = json!({ "name": "require-k8s-connectivity", "value": "false" });
    for (name, period_seconds, max_failures, headers) in [
        ("startupProbe", 2, 300, json!([brief])),
        ("livenessProbe", 30, 10, json!([brief, without_api])),
        ("readinessProbe", 30, 3, json!([brief])),
    ] {
        container[name] = probe(plane, AGENT_PORT, period_seconds, max_failures);
        container[name]["httpGet"]["httpHeaders"] = headers;
    }
    let mut pod = node_agent(
        container,
        (CONFIG, CONFIG_FOLDER),
        &[
            ("run", "/var/run/cilium", "DirectoryOrCreate"),
            ("cgroups", CGROUPS, "Directory"),
        ],
    );
    let mounts = [
        (
            "/lib/modules",
            json!({ "name": "modules", "mountPath": "/lib/modules", "readOnly": true }),
        ),
        // The BPF objects that are pinned here must outlive the pod, even if it is the agent that
        // mounts the filesystem.
        (
            "/sys/fs/bpf",
            json!({
                "name": "bpf",
                "mountPath": "/sys/fs/bpf",
                "mountPropagation": "Bidirectional",
            }),
        ),
        // The agent enters pods' namespaces to close their sockets to a backend that is gone.
        (
            "/var/run/netns",
            json!({
                "name": "netns",
                "mountPath": "/var/run/cilium/netns",
                "mountPropagation": "HostToContainer",
            }),
        ),
        (
            "/opt/cni/bin",
            json!({ "name": "cni-plugins", "mountPath": "/host/opt/cni/bin" }),
        ),
        (
            "/etc/cni/net.d",
            json!({ "name": "cni-config", "mountPath": "/host/etc/cni/net.d" }),
        ),
    ];
    for (path, mount) in mounts {
        if let Value::Array(volumes) = &mut pod["volumes"] {
            let host_path = json!({ "path": path, "type": "DirectoryOrCreate" });
            volumes.push(json!({ "name": mount["name"], "hostPath": host_path }));
        }
        if let Value::Array(mounts) = &mut pod["containers"][0]["volumeMounts"] {
            mounts.push(mount);
        }
    }
    pod["initContainers"] = json!([cni_installer(
        &plane.images["cilium_agent"],
        &["/install-plugin.sh"],
        json!([{ "name": "cni-plugins", "mountPath": "/host/opt/cni/bin" }]),
    )]);
    // The node's network does not change while no agent runs, so the old one makes way at once.
    pod["terminationGracePeriodSeconds"] = 1.into();
    pod
}

fn operator(plane: &ControlPlane) -> Value {
    let mut container = container(
        plane,
        OPERATOR,
        "cilium_operator",
        "cilium-operator-generic",
    );
    container["readinessProbe"] = probe(plane, OPERATOR_PORT, 5, 5);
    container["livenessProbe"] = probe(plane, OPERATOR_PORT, 10, 3);
    container["livenessProbe"]["initialDelaySeconds"] = 60.into();
    container["securityContext"] =
        json!({ "allowPrivilegeEscalation": false, "capabilities": { "drop": ["ALL"] } });
    container["volumeMounts"] =
        json!([{ "name": "config", "mountPath": CONFIG_FOLDER, "readOnly": true }]);
    // Declaring the host port stops the scheduler from putting two operators on the same node.
    container["ports"] =
        json!([{ "containerPort": OPERATOR_PORT, "hostPort": OPERATOR_PORT, "protocol": "TCP" }]);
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kube::defaults::Defaults;

    #[test]
    fn a_release_that_fails_on_linux_7_2_is_pointed_to_the_nearest_that_starts() {
        for (tag, upgrade) in [
            ("v1.17.4", Some("v1.18.14")),
            ("v1.18.13", Some("v1.18.14")),
            ("v1.18.14", None),
            ("v1.19.7@sha256:00", Some("v1.19.8")),
            ("v1.20.1", Some("v1.20.2")),
            ("v1.21.0", None),
            ("ours", None),
        ] {
            let actual = upgrade_for_linux_7_2(&format!("registry.test:5000/cilium:{tag}"));
            assert_eq!(
                actual.map(|version| version.to_string()).as_deref(),
                upgrade
            );
        }
        let images = Defaults::NEWEST.baseline().images();
        assert_eq!(upgrade_for_linux_7_2(&images["cilium_agent"]), None);
    }
}
