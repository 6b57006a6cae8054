//! kube-proxy, which routes Service addresses. Those addresses do not work until it runs, so it
//! reaches the API at its external address.

use anyhow::Result;
use serde_json::{Value, json};

use super::objects::{config_map, field_variable, node_agent, workload};
use crate::kube::control_plane::ControlPlane;
use crate::kube::flags::Flags;
use crate::kube::{kubeconfig, names};

const CONFIG: &str = "kubeconfig-in-cluster";

pub fn objects(plane: &ControlPlane) -> Result<Vec<Value>> {
    let flags = vec![
        ("cluster-cidr", names::joined(&plane.pod_cidrs)),
        ("hostname-override", "$(NODE_NAME)".to_owned()),
        ("kubeconfig", "/etc/kubernetes/kubeconfig".to_owned()),
        ("metrics-bind-address", "0.0.0.0".to_owned()),
        ("proxy-mode", "iptables".to_owned()),
    ];
    let container = json!({
        "name": "kube-proxy",
        "image": plane.images["kube_proxy"],
        "command": Flags::command("kube-proxy", flags, plane.extra_args.of("kube_proxy")),
        "env": [field_variable("NODE_NAME", "spec.nodeName")],
    });
    let pod = node_agent(
        container,
        (CONFIG, "/etc/kubernetes"),
        &[("modules", "/lib/modules", "Directory")],
    );
    let config = config_map(
        CONFIG,
        json!({ "kubeconfig": kubeconfig::for_pods(&plane.external_url())? }),
    );
    Ok([config]
        .into_iter()
        .chain(workload(
            "DaemonSet",
            "kube-proxy",
            "system:node-proxier",
            pod,
        ))
        .collect())
}
