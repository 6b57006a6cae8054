//! CoreDNS, the cluster's DNS server.
//!
//! Monitoring and network policies select DNS pods by the label `k8s-app=kube-dns`. A Deployment's
//! selector cannot change, so the pods with that label belong to a Deployment of that name, which
//! `apply` puts in the place of an older one named `coredns`.

use serde_json::{Value, json};

use super::objects::{account, config_map, metadata, role, workload};
use crate::kube::control_plane::ControlPlane;
use crate::kube::labels::CONTROLLER_TAINT;
use crate::kube::version::is_at_least;

/// The name of the Service that holds the cluster's DNS address.
pub const NAME: &str = "coredns";
/// The name of the Deployment and of a second Service, and the pods' `k8s-app` label.
pub const KUBE_DNS: &str = "kube-dns";
const ROLE: &str = "system:coredns";

pub(super) fn objects(plane: &ControlPlane) -> Vec<Value> {
    let watch: &[&str] = &["list", "watch"];
    let cluster_role = role(
        ROLE,
        &[
            ("", &["endpoints", "services", "pods", "namespaces"], watch),
            ("discovery.k8s.io", &["endpointslices"], watch),
        ],
    );
    let [account, binding] = account(NAME, ROLE);
    // CoreDNS reloads its Corefile, so a change to it needs no new pods.
    let mut deployment = workload("Deployment", KUBE_DNS, NAME, pod(plane), None);
    deployment["spec"]["replicas"] = plane.etcd_servers.len().max(2).into();
    // Replicas cannot share a node, so there may be no room for an extra one during an update.
    deployment["spec"]["strategy"] =
        json!({ "rollingUpdate": { "maxUnavailable": 1, "maxSurge": 0 } });
    // A Service's address cannot move to another Service without a gap, so `kube-dns` gets an
    // address of its own.
    let [mut service, alias] = [NAME, KUBE_DNS].map(|name| service(plane, name));
    service["spec"]["clusterIP"] = json!(plane.dns_addresses.first());
    if plane.dns_addresses.len() > 1 {
        service["spec"]["clusterIPs"] = json!(plane.dns_addresses);
    }
    vec![
        cluster_role,
        account,
        binding,
        config_map(NAME, json!({ "Corefile": corefile(plane) })),
        deployment,
        service,
        alias,
    ]
}

/// Names the Deployment whose manifest earlier releases wrote, so that its file is removed.
pub(super) fn former_deployment() -> Value {
    json!({ "kind": "Deployment", "metadata": metadata(NAME) })
}

fn service(plane: &ControlPlane, name: &str) -> Value {
    let mut spec = json!({ "selector": { "k8s-app": KUBE_DNS }, "ports": ports("port") });
    if plane.dns_addresses.len() > 1 {
        spec["ipFamilyPolicy"] = "RequireDualStack".into();
    }
    json!({ "apiVersion": "v1", "kind": "Service", "metadata": metadata(name), "spec": spec })
}

fn ports(key: &str) -> Value {
    let ports = [
        ("dns", 53, "UDP"),
        ("dns-tcp", 53, "TCP"),
        ("metrics", 9153, "TCP"),
    ];
    ports
        .iter()
        .map(|(name, number, protocol)| json!({ "name": name, key: number, "protocol": protocol }))
        .collect()
}

/// Returns CoreDNS's config. The domain has been validated as a DNS name, so it needs no quoting.
fn corefile(plane: &ControlPlane) -> String {
    let domain = &plane.cluster_domain;
    let forward = match plane.forwards_dns {
        true => "\n    forward . /etc/resolv.conf",
        false => "",
    };
    format!(
        ".:53 {{
    errors
    health {{
        lameduck 5s
    }}
    ready
    kubernetes {domain} in-addr.arpa ip6.arpa {{
        pods insecure
        fallthrough in-addr.arpa ip6.arpa
    }}
    prometheus :9153{forward}
    cache 30
    loop
    reload
    loadbalance
}}
"
    )
}

fn pod(plane: &ControlPlane) -> Value {
    let mut one_per_node = json!({
        "labelSelector": { "matchLabels": { "k8s-app": KUBE_DNS } },
        "topologyKey": "kubernetes.io/hostname",
    });
    // Allow a new replica on the same node as an old one. Otherwise a single-node cluster could
    // never be updated.
    if is_at_least(&plane.baseline.kubernetes_version, (1, 31)) {
        one_per_node["matchLabelKeys"] = json!(["pod-template-hash"]);
    }
    let anti_affinity = json!({ "requiredDuringSchedulingIgnoredDuringExecution": [one_per_node] });
    json!({
        "priorityClassName": "system-cluster-critical",
        "dnsPolicy": "Default",
        "tolerations": [{ "key": CONTROLLER_TAINT, "operator": "Exists" }],
        "affinity": { "podAntiAffinity": anti_affinity },
        "containers": [{
            "name": NAME,
            "image": plane.images[NAME],
            "args": ["-conf", "/etc/coredns/Corefile"],
            "ports": ports("containerPort"),
            "resources": {
                "requests": { "cpu": "100m", "memory": "70Mi" },
                "limits": { "memory": "170Mi" },
            },
            "livenessProbe": {
                "httpGet": { "path": "/health", "port": 8080 },
                "initialDelaySeconds": 60,
                "timeoutSeconds": 5,
                "failureThreshold": 5,
            },
            "readinessProbe": { "httpGet": { "path": "/ready", "port": 8181 } },
            "securityContext": {
                "allowPrivilegeEscalation": false,
                "readOnlyRootFilesystem": true,
                "capabilities": { "add": ["NET_BIND_SERVICE"], "drop": ["ALL"] },
            },
            "volumeMounts": [{ "name": "config", "mountPath": "/etc/coredns", "readOnly": true }],
        }],
        "volumes": [{ "name": "config", "configMap": { "name": NAME } }],
    })
}
