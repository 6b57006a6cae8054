//! kube-proxy, which routes Service addresses.

use anyhow::Result;
use serde_json::{Value, json};

use super::objects::{account, config_map, field_variable, node_agent, workload};
use crate::kube::control_plane::ControlPlane;
use crate::kube::flags::Flags;
use crate::kube::{kubeconfig, names};

const NAME: &str = "kube-proxy";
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
        "name": NAME,
        "image": plane.images["kube_proxy"],
        "command": Flags::command(NAME, flags, plane.extra_args.of("kube_proxy")),
        "env": [field_variable("NODE_NAME", "spec.nodeName")],
    });
    let pod = node_agent(
        container,
        (CONFIG, "/etc/kubernetes"),
        &[("modules", "/lib/modules", "Directory")],
    );
    let (host, port) = plane.address_for_add_ons();
    let config = config_map(
        CONFIG,
        json!({ "kubeconfig": kubeconfig::for_pods(&names::https_url(&host, port))? }),
    );
    let daemon_set = workload("DaemonSet", NAME, NAME, pod, Some(&config));
    let [account, binding] = account(NAME, "system:node-proxier");
    Ok(vec![config, daemon_set, account, binding])
}
