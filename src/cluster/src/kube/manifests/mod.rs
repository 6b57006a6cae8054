//! The API objects that a cluster needs: DNS, service routing, the pod network and their rights.

mod cilium;
mod coredns;
pub mod documents;
mod flannel;
mod kube_proxy;
pub(super) mod objects;

use anyhow::Result;
use serde_json::{Value, json};

use glowplug_base::yaml;

use super::control_plane::{ControlPlane, KUBELET_CLIENT_NAME};
use objects::{RBAC, binding};

/// On a controller. The kubelet's own `manifests` folder is for pods.
pub const FOLDER: &str = "/etc/kubernetes/cluster-manifests";

/// Each is also the `k8s-app` label of its pods.
pub const WORKLOADS: [&str; 5] = [
    "coredns",
    "kube-proxy",
    "flannel",
    "cilium",
    "cilium-operator",
];
/// Of one file.
pub const MAX_BYTES: u64 = 16 << 20;
pub const EXTRA_PREFIX: &str = "extra-";

/// Of the file for an item of `extra_manifests`.
pub fn extra_name(index: usize) -> String {
    format!("{EXTRA_PREFIX}{:03}.yaml", index + 1)
}

/// Each file's name and text. One that these settings do not call for has no text.
pub fn files(plane: &ControlPlane) -> Result<Vec<(String, Option<String>)>> {
    let kubelet_client = json!({ "kind": "User", "apiGroup": RBAC, "name": KUBELET_CLIENT_NAME });
    let rights = binding(
        "kube-apiserver-to-kubelet",
        "system:kubelet-api-admin",
        kubelet_client,
    );
    let parts = [
        (vec![rights], true),
        (coredns::objects(plane), plane.components.coredns),
        (kube_proxy::objects(plane)?, plane.components.kube_proxy),
        (flannel::objects(plane), plane.components.flannel),
        (cilium::objects(plane), plane.components.cilium),
    ];
    let file = |(object, is_wanted): (Value, bool)| {
        let [name, kind] = [&object["metadata"]["name"], &object["kind"]]
            .map(|word| word.as_str().unwrap_or_default());
        let name = format!(
            "{}-{}.yaml",
            name.trim_start_matches("system:"),
            kind.to_lowercase()
        );
        Ok((name, is_wanted.then(|| yaml::render(&object)).transpose()?))
    };
    parts
        .into_iter()
        .flat_map(|(objects, is_wanted)| objects.into_iter().map(move |own| (own, is_wanted)))
        .map(file)
        .collect()
}
