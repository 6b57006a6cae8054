//! Lists the container images that a cluster's own pods run.

use serde_json::Value;

use super::control_plane::ControlPlane;
use super::static_pods::KINDS;

/// The image of every pod's sandbox, on a node that has `registries`. containerd's own default
/// changes from one release to the next.
pub const SANDBOX: &str = "registry.k8s.io/pause:3.10";

fn listed(plane: &ControlPlane, keys: &[(&str, bool)]) -> Vec<String> {
    let used = keys.iter().filter(|(_, is_used)| *is_used);
    used.map(|(key, _)| plane.images[key].clone()).collect()
}

pub fn of_control_plane(plane: &ControlPlane) -> Vec<String> {
    listed(plane, &KINDS.map(|kind| (kind.key, true)))
}

pub fn on_every_node(plane: &ControlPlane) -> Vec<String> {
    let components = &plane.components;
    let keys = [
        ("kube_proxy", components.kube_proxy),
        ("flannel", components.flannel),
        ("flannel_cni", components.flannel),
        ("cilium_agent", components.cilium),
    ];
    listed(plane, &keys)
}

pub fn of_deployments(plane: &ControlPlane) -> Vec<String> {
    let components = &plane.components;
    let keys = [
        ("coredns", components.coredns),
        ("cilium_operator", components.cilium),
    ];
    listed(plane, &keys)
}

/// Finds the images of the containers anywhere in a Kubernetes object.
pub fn in_object(value: &Value) -> Vec<String> {
    let lists = ["initContainers", "containers"].map(|key| value[key].as_array());
    let containers = lists.into_iter().flatten().flatten();
    let own = containers.filter_map(|container| Some(container["image"].as_str()?.to_owned()));
    let fields = value
        .as_object()
        .into_iter()
        .flat_map(|fields| fields.values());
    let children = fields.chain(value.as_array().into_iter().flatten());
    own.chain(children.flat_map(in_object)).collect()
}
