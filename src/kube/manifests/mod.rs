//! The API objects that a cluster needs: DNS, service routing, the pod network and their rights.

mod coredns;
mod flannel;
mod kube_proxy;
pub(super) mod objects;

use anyhow::Result;
use serde_json::{Value, json};

use super::control_plane::{ControlPlane, KUBELET_CLIENT_NAME};
use crate::yaml;
use objects::{RBAC, binding};

/// On a controller. The kubelet's own `manifests` folder is for pods.
pub const FOLDER: &str = "/etc/kubernetes/cluster-manifests";

/// Each file's name and text. One that these settings do not call for has no text.
pub fn files(plane: &ControlPlane) -> Result<Vec<(String, Option<String>)>> {
    let kubelet_client = json!({ "kind": "User", "apiGroup": RBAC, "name": KUBELET_CLIENT_NAME });
    let always = [
        vec![binding(
            "kube-apiserver-to-kubelet",
            "system:kubelet-api-admin",
            kubelet_client,
        )],
        coredns::objects(plane),
        kube_proxy::objects(plane)?,
    ];
    let wanted = always.concat().into_iter().map(|object| (object, true));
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
    wanted
        .chain(
            flannel::objects(plane)
                .into_iter()
                .map(|object| (object, plane.has_flannel)),
        )
        .map(file)
        .collect()
}
