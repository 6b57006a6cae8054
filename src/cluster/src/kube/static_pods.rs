//! The static pod manifests of the API server, the controller manager and the scheduler.

use std::net::IpAddr;

use serde_json::{Value, json};

use super::control_plane::{
    API_PORT, API_SERVER, AUDIT_FOLDER, CA_KEY, CONTROLLER_MANAGER, ComponentFolder, ControlPlane,
    SCHEDULER, SERVICE_ACCOUNT_KEY, SIGNING_CA, Volume,
};
use super::flags::Flags;
use super::manifests::objects::field_variable;
use super::{api_server, names};

/// The folder in which Go programs look for trusted CAs.
pub const TRUST_FOLDER: &str = "/etc/ssl/certs";
const SYSTEM_CAS: &str = "/usr/share/ca-certificates";

#[derive(Clone, Copy)]
pub struct PodKind {
    pub name: &'static str,
    /// The component's key in `extra_args`, `extra_volumes` and `container_images`.
    pub key: &'static str,
    pub home: ComponentFolder,
    port: u16,
}

pub const KINDS: [PodKind; 3] = [
    PodKind {
        name: "kube-apiserver",
        key: "kube_apiserver",
        home: API_SERVER,
        port: API_PORT,
    },
    PodKind {
        name: "kube-controller-manager",
        key: "kube_controller_manager",
        home: CONTROLLER_MANAGER,
        port: 10257,
    },
    PodKind {
        name: "kube-scheduler",
        key: "kube_scheduler",
        home: SCHEDULER,
        port: 10259,
    },
];

pub struct StaticPod {
    pub name: &'static str,
    pub home: ComponentFolder,
    pub manifest: Value,
}

type DefaultFlags = Vec<(&'static str, String)>;

/// Returns the three pods. If `address` is `None`, the manifests work on any controller.
/// `proxy_name` is the only client certificate name that may make requests on behalf of other
/// users.
pub fn all(
    plane: &ControlPlane,
    address: Option<IpAddr>,
    proxy_name: Option<&str>,
) -> [StaticPod; 3] {
    let [api_server, controller_manager, scheduler] = KINDS;
    [
        (api_server, api_server::flags(plane, address, proxy_name)),
        (controller_manager, controller_manager_flags(plane)),
        (scheduler, client_flags(SCHEDULER)),
    ]
    .map(|(kind, flags)| pod(plane, kind, flags))
}

fn client_flags(home: ComponentFolder) -> DefaultFlags {
    let kubeconfigs = [
        "kubeconfig",
        "authentication-kubeconfig",
        "authorization-kubeconfig",
    ];
    let mut flags = Vec::from(kubeconfigs.map(|flag| (flag, home.file("kubeconfig"))));
    flags.extend([
        ("leader-elect", "true".into()),
        ("bind-address", "127.0.0.1".into()),
        ("profiling", "false".into()),
    ]);
    flags
}

/// Returns the controller manager's default flags. Unless `kubelet_bootstrap` is set, it signs no
/// certificates, so that the CA's key stays with the signer.
fn controller_manager_flags(plane: &ControlPlane) -> DefaultFlags {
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
        ("cluster-cidr", names::joined(&plane.pod_cidrs)),
        (
            "service-cluster-ip-range",
            names::joined(&plane.service_cidrs),
        ),
        // The controller manager creates this folder when it starts. The default is in the image's
        // /usr, where its user cannot write.
        ("flex-volume-plugin-dir", "/tmp/volumeplugins".into()),
    ]);
    if plane.signs_for_kubelets {
        flags.extend([
            (
                "cluster-signing-cert-file",
                CONTROLLER_MANAGER.file(SIGNING_CA),
            ),
            ("cluster-signing-key-file", CONTROLLER_MANAGER.file(CA_KEY)),
            ("cluster-signing-duration", "72h".into()),
        ]);
    }
    if plane.has_cloud {
        flags.push(("cloud-provider", "external".into()));
    }
    flags.extend([
        ("terminated-pod-gc-threshold", "1000".into()),
        // This is already the scheduler's default. Without it, the controller manager exits
        // whenever it starts before the API server.
        ("authentication-tolerate-lookup-failure", "true".into()),
    ]);
    flags
}

/// Returns the host paths that the settings add to a pod. Each is mounted at the same path in the
/// container.
pub fn added_volumes(plane: &ControlPlane, kind: PodKind) -> Vec<Volume> {
    let audit = Volume {
        path: AUDIT_FOLDER.to_owned(),
        is_writable: true,
    };
    let has_audit = kind.home == API_SERVER && plane.audit_policy.is_some();
    let user_volumes = plane.extra_volumes.get(kind.key).into_iter().flatten();
    let user_volumes = user_volumes.filter(|volume| !has_audit || volume.path != audit.path);
    user_volumes
        .cloned()
        .chain(has_audit.then(|| audit.clone()))
        .collect()
}

/// Returns each volume's name, its mount path in the container, and its source on the host.
fn volumes(plane: &ControlPlane, kind: PodKind) -> Vec<(String, String, Volume)> {
    let read_only = |path: &str| Volume {
        path: path.to_owned(),
        is_writable: false,
    };
    // The OS's CA folder holds symlinks, so the folder that they point into is mounted too.
    let (trusted, linked) = match plane.trusted_certs_dir.as_deref() {
        None => (TRUST_FOLDER, Some(SYSTEM_CAS)),
        Some(folder) if folder.starts_with("/etc/pki/") => (folder, Some("/etc/pki")),
        Some(folder) => (folder, None),
    };
    let folder = kind.home.folder;
    let mut volumes = vec![
        ("pki".into(), folder.into(), read_only(folder)),
        (
            "trusted-certs".into(),
            TRUST_FOLDER.into(),
            read_only(trusted),
        ),
    ];
    let mut extra = added_volumes(plane, kind);
    let linked = linked.filter(|path| extra.iter().all(|volume| volume.path != *path));
    extra.extend(linked.map(read_only));
    volumes.extend(
        (1..)
            .zip(extra)
            .map(|(number, volume)| (format!("host-{number}"), volume.path.clone(), volume)),
    );
    volumes
}

/// Returns the pod's probes. Their host and port come from `flags`, because the user may have
/// overridden those.
fn probes(plane: &ControlPlane, kind: PodKind, flags: &Flags) -> Vec<(&'static str, Value)> {
    let port = flags.get("secure-port").and_then(|port| port.parse().ok());
    let (port, is_api_server) = (port.unwrap_or(kind.port), kind.home == API_SERVER);
    let host = flags
        .get("bind-address")
        .filter(|host| !["0.0.0.0", "::"].contains(host))
        .unwrap_or("127.0.0.1");
    let get = |path: &str| json!({ "scheme": "HTTPS", "host": host, "port": port, "path": path });
    let probe = |path: &str, period: u32, failures: u32| {
        let (action, target) = if is_api_server && !api_server::has_open_probes(plane) {
            ("tcpSocket", json!({ "host": host, "port": port }))
        } else {
            ("httpGet", get(path))
        };
        json!({
            action: target,
            "periodSeconds": period, "timeoutSeconds": 15, "failureThreshold": failures,
        })
    };
    match is_api_server {
        _ if port == 0 => Vec::new(),
        true => vec![
            ("startupProbe", probe("/livez", 2, 150)),
            // The liveness probe ignores etcd, because restarting the API server would not fix
            // etcd.
            ("livenessProbe", probe("/livez?exclude=etcd", 10, 8)),
            ("readinessProbe", probe("/readyz", 1, 3)),
        ],
        false => vec![
            ("startupProbe", probe("/healthz", 2, 150)),
            ("livenessProbe", probe("/healthz", 10, 8)),
        ],
    }
}

fn pod(plane: &ControlPlane, kind: PodKind, flags: DefaultFlags) -> StaticPod {
    let PodKind { name, home, .. } = kind;
    let overrides = &match home {
        API_SERVER => api_server::overrides(plane),
        _ => plane.extra_args.of(kind.key).clone(),
    };
    let (mounts, volumes): (Vec<_>, Vec<_>) = volumes(plane, kind)
        .into_iter()
        .map(|(name, mount_path, volume)| {
            (
                json!({ "name": name, "mountPath": mount_path, "readOnly": !volume.is_writable }),
                json!({ "name": name, "hostPath": { "path": volume.path } }),
            )
        })
        .collect();
    let mut container = json!({
        "name": name,
        "image": plane.images[kind.key],
        "command": Flags::command(name, flags.clone(), overrides),
        "env": [field_variable("POD_IP", "status.podIP")],
        "resources": { "requests": { "cpu": "150m" } },
        "securityContext": {
            "allowPrivilegeEscalation": false,
            // The API server's binary has this file capability, so it cannot be executed if the
            // container lacks it.
            "capabilities": { "drop": ["ALL"], "add": ["NET_BIND_SERVICE"] },
        },
        "volumeMounts": mounts,
    });
    for (key, probe) in probes(plane, kind, &Flags::merged(flags, overrides)) {
        container[key] = probe;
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
            "priorityClassName": "system-node-critical",
            "securityContext": {
                "runAsNonRoot": true, "runAsUser": home.owner, "runAsGroup": home.owner,
                "seccompProfile": { "type": "RuntimeDefault" },
            },
            "containers": [container],
            "volumes": volumes,
            // The kubelet shuts pods down in order of priority. Static pods bypass admission, which
            // would otherwise set this number from the priority class.
            "priority": 2_000_001_000,
        },
    });
    StaticPod {
        name,
        home,
        manifest,
    }
}
