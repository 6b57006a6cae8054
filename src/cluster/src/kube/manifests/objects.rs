//! Builders for the Kubernetes objects and fields that several manifests share.

use serde_json::{Value, json};

use glowplug_base::hash::sha256;

const NAMESPACE: &str = "kube-system";
pub const RBAC: &str = "rbac.authorization.k8s.io";

/// Returns an environment variable that gets its value from a field of the pod.
/// Returns the variables that make a client in a pod connect to this host and port.
pub fn api_variables((host, port): (String, u16)) -> [Value; 2] {
    [
        json!({ "name": "KUBERNETES_SERVICE_HOST", "value": host }),
        json!({ "name": "KUBERNETES_SERVICE_PORT", "value": port.to_string() }),
    ]
}

pub fn field_variable(name: &str, field: &str) -> Value {
    json!({ "name": name, "valueFrom": { "fieldRef": { "fieldPath": field } } })
}

pub fn metadata(name: &str) -> Value {
    json!({ "name": name, "namespace": NAMESPACE, "labels": { "k8s-app": name } })
}

pub fn config_map(name: &str, data: Value) -> Value {
    json!({ "apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata(name), "data": data })
}

pub fn role(name: &str, rules: &[(&str, &[&str], &[&str])]) -> Value {
    let rules: Vec<_> = rules
        .iter()
        .map(|(group, resources, verbs)| {
            json!({
                "apiGroups": [group],
                "resources": resources,
                "verbs": verbs,
            })
        })
        .collect();
    json!({
        "apiVersion": format!("{RBAC}/v1"),
        "kind": "ClusterRole",
        "metadata": { "name": name },
        "rules": rules,
    })
}

pub fn binding(name: &str, role: &str, subject: Value) -> Value {
    json!({
        "apiVersion": format!("{RBAC}/v1"),
        "kind": "ClusterRoleBinding",
        "metadata": { "name": name },
        "roleRef": { "apiGroup": RBAC, "kind": "ClusterRole", "name": role },
        "subjects": [subject],
    })
}

/// Returns a ServiceAccount, and its binding to `role`.
pub fn account(name: &str, role: &str) -> [Value; 2] {
    let subject = json!({ "kind": "ServiceAccount", "name": name, "namespace": NAMESPACE });
    [
        json!({ "apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata(name) }),
        binding(name, role, subject),
    ]
}

/// Returns a Deployment or DaemonSet that runs `pod` under the ServiceAccount `account`.
///
/// `startup_config` is a ConfigMap that the pod reads only when it starts. Its digest goes into the
/// pod template, so that a change to it replaces the pods.
pub fn workload(
    kind: &str,
    name: &str,
    account: &str,
    mut pod: Value,
    startup_config: Option<&Value>,
) -> Value {
    pod["serviceAccountName"] = account.into();
    pod["securityContext"] = json!({ "seccompProfile": { "type": "RuntimeDefault" } });
    let labels = json!({ "k8s-app": name });
    let mut template = json!({ "metadata": { "labels": labels }, "spec": pod });
    if let Some(config) = startup_config {
        let digest = sha256(config["data"].to_string().as_bytes());
        template["metadata"]["annotations"] = json!({ "glowplug/inputs": digest });
    }
    let spec = json!({ "selector": { "matchLabels": labels }, "template": template });
    json!({ "apiVersion": "apps/v1", "kind": kind, "metadata": metadata(name), "spec": spec })
}

/// Returns an init container that installs CNI files on the host. It is privileged because SELinux
/// lets no confined container write to the host's folders.
pub fn cni_installer(image: &str, command: &[&str], mounts: Value) -> Value {
    json!({
        "name": "install-cni",
        "image": image,
        "command": command,
        "securityContext": { "privileged": true },
        "volumeMounts": mounts,
    })
}

/// Returns the spec of a privileged pod that uses the host's network and tolerates every taint.
/// Each item of `host_paths` is a volume's name, path and type. The volume is mounted at the same
/// path in the container.
pub fn node_agent(
    mut container: Value,
    config: (&str, &str),
    host_paths: &[(&str, &str, &str)],
) -> Value {
    let lock = [("xtables-lock", "/run/xtables.lock", "FileOrCreate")];
    let mut mounts = vec![json!({ "name": "config", "mountPath": config.1, "readOnly": true })];
    let mut volumes = vec![json!({ "name": "config", "configMap": { "name": config.0 } })];
    for (name, path, kind) in host_paths.iter().chain(&lock) {
        mounts.push(json!({ "name": name, "mountPath": path }));
        volumes.push(json!({ "name": name, "hostPath": { "path": path, "type": kind } }));
    }
    container["volumeMounts"] = mounts.into();
    container["securityContext"] = json!({ "privileged": true });
    json!({
        "hostNetwork": true,
        "priorityClassName": "system-node-critical",
        "tolerations": [{ "operator": "Exists" }],
        "containers": [container],
        "volumes": volumes,
    })
}
