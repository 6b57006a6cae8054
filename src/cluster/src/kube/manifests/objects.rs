//! Builders for the Kubernetes objects and fields that several manifests share.

use serde_json::{Value, json};

const NAMESPACE: &str = "kube-system";
pub const RBAC: &str = "rbac.authorization.k8s.io";

/// Returns an environment variable that gets its value from a field of the pod.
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

/// Returns a Deployment or DaemonSet that runs `pod`, a ServiceAccount of the same name, and a
/// binding of that account to `role`.
pub fn workload(kind: &str, name: &str, role: &str, mut pod: Value) -> [Value; 3] {
    pod["serviceAccountName"] = name.into();
    pod["securityContext"] = json!({ "seccompProfile": { "type": "RuntimeDefault" } });
    let labels = json!({ "k8s-app": name });
    let spec = json!({
        "selector": { "matchLabels": labels },
        "template": { "metadata": { "labels": labels }, "spec": pod },
    });
    [
        json!({ "apiVersion": "apps/v1", "kind": kind, "metadata": metadata(name), "spec": spec }),
        json!({ "apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata(name) }),
        binding(
            name,
            role,
            json!({ "kind": "ServiceAccount", "name": name, "namespace": NAMESPACE }),
        ),
    ]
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
