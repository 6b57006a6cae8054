//! Fits the pod network's manifests to the network that is running, which Typhoon may have set up.
//! Nodes get a new config one at a time, so it must work together with the old one.

use anyhow::anyhow;
use serde_json::Value;

use glowplug_base::fetch::RetryError;
use glowplug_base::text;
use glowplug_cluster::kube::manifests::documents::string_or_empty;
use glowplug_cluster::kube::manifests::{cilium, flannel};

use super::system_path;
use crate::api::{self, Api};
use crate::objects::{self, ObjectSummary};

/// The DaemonSets of the networks that Typhoon or glowplug installs.
const NETWORKS: [&str; 3] = [flannel::NAME, cilium::AGENT, "calico-node"];
const TYPHOON_CILIUM_CONFIG: &str = "cilium";
/// The keys of Cilium's config that decide pods' addresses and how connections are translated.
/// Changing one would cut off running pods or their clients.
const KEPT_CILIUM_KEYS: [&str; 5] = [
    "ipam",
    "cluster-pool-ipv4-cidr",
    "cluster-pool-ipv4-mask-size",
    "enable-bpf-masquerade",
    "bpf-lb-external-clusterip",
];

/// Keeps the running flannel's backend in the ConfigMap `wanted`. Older Typhoon clusters use
/// another VXLAN port, and nodes with different ports cannot reach each other's pods.
pub fn fit_flannel_config(api: &dyn Api, wanted: &mut Value) -> Result<(), RetryError> {
    check_no_other_network(api, flannel::NAME)?;
    let pointer = format!("/data/{}", flannel::NETWORK_KEY);
    let network_of = |config_map: &Value| {
        let text = config_map.pointer(&pointer)?.as_str()?;
        serde_json::from_str::<Value>(text)
            .ok()
            .filter(Value::is_object)
    };
    let live = api.get(&system_path("configmaps", flannel::CONFIG))?;
    let Some((running, mut network)) = live.as_ref().and_then(network_of).zip(network_of(wanted))
    else {
        return Ok(());
    };
    if running["Network"] != network["Network"] {
        return Err(RetryError::Final(anyhow!(
            "the running flannel has the range {}, which cannot change; set pod_cidr to it",
            text::excerpt(string_or_empty(&running["Network"]))
        )));
    }
    if let Some((backend, text)) = running.get("Backend").zip(wanted.pointer_mut(&pointer)) {
        network["Backend"] = backend.clone();
        *text = network.to_string().into();
    }
    Ok(())
}

/// Keeps the running Cilium's values of `KEPT_CILIUM_KEYS` in the ConfigMap `wanted`.
pub fn fit_cilium_config(api: &dyn Api, wanted: &mut Value) -> Result<(), RetryError> {
    check_no_other_network(api, cilium::AGENT)?;
    let agent = api::read::<ObjectSummary>(api, &system_path("daemonsets", cilium::AGENT))?;
    let name = match agent.is_some_and(|agent| agent.mounts_config_map(TYPHOON_CILIUM_CONFIG)) {
        true => TYPHOON_CILIUM_CONFIG,
        false => cilium::CONFIG,
    };
    let live = api.get(&system_path("configmaps", name))?;
    let (Some(live), Some(Value::Object(data))) = (live, wanted.get_mut("data")) else {
        return Ok(());
    };
    let replacement = live["data"]["kube-proxy-replacement"].as_str();
    if replacement.is_some_and(|mode| !["true", "strict"].contains(&mode)) {
        return Err(RetryError::Final(anyhow!(
            "the running Cilium leaves Services to kube-proxy, and glowplug's would replace it; \
             set networking: none, which still lets glowplug manage kube-proxy and CoreDNS"
        )));
    }
    let kept = |key: &str| Some((key.to_owned(), live["data"].get(key)?.clone()));
    data.extend(KEPT_CILIUM_KEYS.into_iter().filter_map(kept));
    Ok(())
}

/// Refuses to move a workload of Cilium's by more than one minor version, which Cilium does not
/// support.
pub fn check_cilium_step(wanted: &ObjectSummary, live: &Value) -> Result<(), RetryError> {
    let running = objects::read_or_default::<ObjectSummary>(live).image_version();
    if [cilium::AGENT, cilium::OPERATOR].contains(&wanted.metadata.name.as_str())
        && let Some((from, to)) = running.zip(wanted.image_version())
        && from.major_minor().1.abs_diff(to.major_minor().1) > 1
    {
        return Err(RetryError::Final(anyhow!(
            "Cilium would go from {from} to {to}, which skips a minor version; set cilium_agent \
             and cilium_operator in container_images to each version in turn"
        )));
    }
    Ok(())
}

/// Refuses to start the network `name` beside another one.
fn check_no_other_network(api: &dyn Api, name: &str) -> Result<(), RetryError> {
    let is_running = |name| Ok(api.get(&system_path("daemonsets", name))?.is_some());
    if is_running(name)? {
        return Ok(());
    }
    for other in NETWORKS.into_iter().filter(|&other| other != name) {
        if is_running(other)? {
            return Err(RetryError::Final(anyhow!(
                "the DaemonSet {other} already provides the pod network, and {name} would break \
                 it; set networking to the one that runs, or to none"
            )));
        }
    }
    Ok(())
}
