//! The Kubernetes objects that a cluster needs: DNS, Service routing, the pod network, and their
//! RBAC rules.

pub mod cilium;
pub mod coredns;
pub mod documents;
pub mod flannel;
mod kube_proxy;
pub(super) mod objects;

use anyhow::Result;
use serde_json::{Value, json};

use glowplug_base::yaml;

use super::control_plane::{ControlPlane, KUBELET_CLIENT_NAME};
use super::version::Version;
use objects::{RBAC, binding};

/// The folder in which a controller keeps these manifests. It is separate from the kubelet's
/// `manifests` folder, which is for static pods.
pub const FOLDER: &str = "/etc/kubernetes/cluster-manifests";
/// The folder of the manifests that replace their namesakes in `FOLDER` while a Node has no balancer.
pub const WITHOUT_BALANCER_FOLDER: &str = "/etc/kubernetes/cluster-manifests-without-balancer";

/// The names of the add-ons' Deployments and DaemonSets. Each name is also the `k8s-app` label of
/// that workload's pods.
pub const WORKLOADS: [&str; 5] = [
    coredns::KUBE_DNS,
    "kube-proxy",
    flannel::NAME,
    cilium::AGENT,
    cilium::OPERATOR,
];
/// The maximum size of one manifest file.
pub const MAX_BYTES: u64 = 16 << 20;
pub const EXTRA_PREFIX: &str = "extra-";

/// Returns the file name for the item of `extra_manifests` at `index`.
pub fn extra_name(index: usize) -> String {
    format!("{EXTRA_PREFIX}{:03}.yaml", index + 1)
}

/// Returns the version in an image's tag, if the tag is one.
pub fn image_version(image: &str) -> Option<Version> {
    image.split('@').next()?.rsplit(':').next()?.parse().ok()
}

/// Returns the files of `WITHOUT_BALANCER_FOLDER`. The contents are `None` for a manifest that
/// does not depend on the balancer.
pub fn files_without_balancer(plane: &ControlPlane) -> Result<Vec<(String, Option<String>)>> {
    let direct = ControlPlane {
        has_balancers: false,
        ..plane.clone()
    };
    let pairs = files(&direct)?.into_iter().zip(files(plane)?);
    let if_different =
        |((name, direct), (_, usual)): ((String, Option<String>), (_, Option<String>))| {
            (name, direct.filter(|direct| Some(direct) != usual.as_ref()))
        };
    Ok(pairs.map(if_different).collect())
}

/// Returns each manifest's file name and contents. The contents are `None` for a manifest that
/// these settings do not need.
pub fn files(plane: &ControlPlane) -> Result<Vec<(String, Option<String>)>> {
    let kubelet_client = json!({ "kind": "User", "apiGroup": RBAC, "name": KUBELET_CLIENT_NAME });
    let kubelet_access = binding(
        "kube-apiserver-to-kubelet",
        "system:kubelet-api-admin",
        kubelet_client,
    );
    let parts = [
        (vec![kubelet_access], true),
        (coredns::objects(plane), plane.components.coredns),
        (vec![coredns::former_deployment()], false),
        (kube_proxy::objects(plane)?, plane.components.kube_proxy),
        (flannel::objects(plane), plane.components.flannel),
        (cilium::objects(plane), plane.components.cilium),
    ];
    let file = |(object, is_wanted): (Value, bool)| {
        let [name, kind] = [&object["metadata"]["name"], &object["kind"]]
            .map(|value| value.as_str().unwrap_or_default());
        let name = format!(
            "{}-{}.yaml",
            name.trim_start_matches("system:"),
            kind.to_lowercase()
        );
        Ok((name, is_wanted.then(|| yaml::render(&object)).transpose()?))
    };
    parts
        .into_iter()
        .flat_map(|(objects, is_wanted)| objects.into_iter().map(move |object| (object, is_wanted)))
        .map(file)
        .collect()
}
