//! The API server, the controller manager and the scheduler, as the kubelet runs them.

use std::net::IpAddr;

use serde_json::{Value, json};

use super::control_plane::{
    API_PORT, API_SERVER, CONTROLLER_MANAGER, ControlPlane, FRONT_PROXY_FILES, Home, SCHEDULER,
    SERVICE_ACCOUNT_KEY, SERVICE_ACCOUNT_PUBLIC_KEY,
};
use super::manifests::objects::field_variable;
use super::{etcd, names};

pub struct StaticPod {
    pub name: &'static str,
    pub home: Home,
    pub manifest: Value,
}

type Flags = Vec<(&'static str, String)>;

/// With no `address`, the pods suit any controller. Only a certificate called `proxy_name` may
/// speak for other users.
pub fn all(plane: &ControlPlane, address: Option<IpAddr>, proxy_name: &str) -> [StaticPod; 3] {
    [
        pod(
            plane,
            "kube-apiserver",
            API_SERVER,
            api_server_flags(plane, address, proxy_name),
            None,
        ),
        pod(
            plane,
            "kube-controller-manager",
            CONTROLLER_MANAGER,
            controller_manager_flags(plane),
            Some(10257),
        ),
        pod(
            plane,
            "kube-scheduler",
            SCHEDULER,
            client_flags(SCHEDULER),
            Some(10259),
        ),
    ]
}

fn api_server_flags(plane: &ControlPlane, address: Option<IpAddr>, proxy_name: &str) -> Flags {
    let file = |name: &str| API_SERVER.file(name);
    let etcd_urls: Vec<_> = plane
        .etcd_servers
        .iter()
        .map(|host| names::https_url(host, etcd::CLIENT_PORT))
        .collect();
    let mut flags = vec![
        (
            "advertise-address",
            address.map_or("$(POD_IP)".into(), |address| address.to_string()),
        ),
        ("secure-port", API_PORT.to_string()),
        ("tls-cert-file", file("apiserver.pem")),
        ("tls-private-key-file", file("apiserver-key.pem")),
        ("client-ca-file", file("ca.pem")),
        ("anonymous-auth", "false".into()),
        ("authorization-mode", "Node,RBAC".into()),
        ("enable-admission-plugins", "NodeRestriction".into()),
        ("allow-privileged", "true".into()),
        ("service-cluster-ip-range", plane.service_cidr.to_string()),
        ("etcd-servers", etcd_urls.join(",")),
        ("etcd-cafile", file("etcd-ca.pem")),
        ("etcd-certfile", file("etcd-client.pem")),
        ("etcd-keyfile", file("etcd-client-key.pem")),
        ("kubelet-certificate-authority", file("ca.pem")),
        ("kubelet-client-certificate", file("kubelet-client.pem")),
        ("kubelet-client-key", file("kubelet-client-key.pem")),
        (
            "kubelet-preferred-address-types",
            "InternalIP,ExternalIP,Hostname".into(),
        ),
        (
            "service-account-issuer",
            format!("https://kubernetes.default.svc.{}", plane.cluster_domain),
        ),
        ("service-account-key-file", file(SERVICE_ACCOUNT_PUBLIC_KEY)),
        (
            "service-account-signing-key-file",
            file(SERVICE_ACCOUNT_KEY),
        ),
    ];
    if plane.has_aggregation {
        flags.extend(front_proxy_flags(proxy_name));
    }
    flags
}

fn front_proxy_flags(proxy_name: &str) -> Flags {
    let [ca, certificate, key] = FRONT_PROXY_FILES.map(|name| API_SERVER.file(name));
    vec![
        ("proxy-client-cert-file", certificate),
        ("proxy-client-key-file", key),
        ("requestheader-client-ca-file", ca),
        ("requestheader-allowed-names", proxy_name.to_owned()),
        (
            "requestheader-extra-headers-prefix",
            "X-Remote-Extra-".into(),
        ),
        ("requestheader-group-headers", "X-Remote-Group".into()),
        ("requestheader-username-headers", "X-Remote-User".into()),
    ]
}

fn client_flags(home: Home) -> Flags {
    let kubeconfigs = [
        "kubeconfig",
        "authentication-kubeconfig",
        "authorization-kubeconfig",
    ];
    kubeconfigs
        .map(|flag| (flag, home.file("kubeconfig")))
        .into_iter()
        .chain([("leader-elect", "true".into())])
        .collect()
}

/// It signs no certificates: the CA's key stays with cfssl.
fn controller_manager_flags(plane: &ControlPlane) -> Flags {
    let mut flags = client_flags(CONTROLLER_MANAGER);
    flags.extend([
        ("client-ca-file", CONTROLLER_MANAGER.file("ca.pem")),
        ("root-ca-file", CONTROLLER_MANAGER.file("ca.pem")),
        (
            "service-account-private-key-file",
            CONTROLLER_MANAGER.file(SERVICE_ACCOUNT_KEY),
        ),
        ("use-service-account-credentials", "true".into()),
        ("allocate-node-cidrs", "true".into()),
        ("configure-cloud-routes", "false".into()),
        ("cluster-cidr", plane.pod_cidr.to_string()),
        ("service-cluster-ip-range", plane.service_cidr.to_string()),
        // It makes this folder at its start, which its account cannot do in the image's /usr.
        ("flex-volume-plugin-dir", "/tmp/volumeplugins".into()),
    ]);
    flags.extend(
        plane
            .has_cloud
            .then(|| ("cloud-provider", "external".into())),
    );
    flags
}

/// The API server has no `health_port`: it refuses anonymous probes.
fn pod(
    plane: &ControlPlane,
    name: &'static str,
    home: Home,
    flags: Flags,
    health_port: Option<u16>,
) -> StaticPod {
    let flags = flags
        .iter()
        .map(|(flag, value)| format!("--{flag}={value}"));
    let mut container = json!({
        "name": name,
        "image": plane.images[name.replace('-', "_").as_str()],
        "command": Vec::from_iter([name.to_owned()].into_iter().chain(flags)),
        "env": [field_variable("POD_IP", "status.podIP")],
        "resources": { "requests": { "cpu": "150m" } },
        "securityContext": { "allowPrivilegeEscalation": false },
        "volumeMounts": [
            { "name": "pki", "mountPath": home.folder, "readOnly": true },
            { "name": "trusted-certs", "mountPath": "/etc/ssl/certs", "readOnly": true },
        ],
    });
    if let Some(port) = health_port {
        container["livenessProbe"] = json!({
            "httpGet": { "scheme": "HTTPS", "host": "127.0.0.1", "port": port, "path": "/healthz" },
            "initialDelaySeconds": 25, "timeoutSeconds": 15, "failureThreshold": 8,
        });
    }
    let manifest = json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": name,
            "namespace": "kube-system",
            "labels": { "k8s-app": name, "tier": "control-plane" },
        },
        "spec": {
            "hostNetwork": true,
            "priorityClassName": "system-cluster-critical",
            "securityContext": {
                "runAsNonRoot": true, "runAsUser": home.owner, "runAsGroup": home.owner,
                "seccompProfile": { "type": "RuntimeDefault" },
            },
            "containers": [container],
            "volumes": [
                { "name": "pki", "hostPath": { "path": home.folder } },
                { "name": "trusted-certs", "hostPath": { "path": plane.trusted_certs_dir } },
            ],
        },
    });
    StaticPod {
        name,
        home,
        manifest,
    }
}
