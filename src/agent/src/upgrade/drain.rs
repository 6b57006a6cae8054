//! Empties a node and opens it again, with the node's own rights.

use std::collections::HashSet;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use serde_json::json;

use glowplug_base::fetch::{Method, RetryError, Status, poll_until_ready_with_clock};
use glowplug_base::sys::wait::Clock;

use crate::api::{self, Api, User, segment};
use crate::host::RunningNode;
use crate::objects::{Metadata, Node, Pod};

/// On a Node that glowplug has cordoned, so that it opens no other. It says whether the Node was
/// ready.
const MARK: &str = "glowplug/cordoned";
const API_PATIENCE: Duration = Duration::from_secs(60);

pub fn was_ready(node: &Node) -> bool {
    node.metadata.annotations.cordoned.as_deref() == Some("ready")
}

/// Evictions honour disruption budgets, and are asked for again until `timeout`.
pub fn drain(clock: &dyn Clock, api: &dyn Api, name: &str, timeout: Duration) -> Result<()> {
    poll_until_ready_with_clock(clock, API_PATIENCE.min(timeout), || {
        let Some(node) = api.node(name)?.filter(|node| !node.spec.unschedulable) else {
            return Ok(());
        };
        let state = if node.is_ready() {
            "ready"
        } else {
            "not-ready"
        };
        let patch = json!({
            "metadata": { "annotations": { MARK: state } },
            "spec": { "unschedulable": true },
        });
        api.patch_node(name, &patch)
    })
    .context("cordoning the node (--no-drain does without)")?;
    let mut first = None;
    poll_until_ready_with_clock(clock, timeout, || evict_all(api, name, &mut first))
        .context("draining the node")
}

/// Only the pods that were there at `first` must go. One that tolerates a cordon may come back.
fn evict_all(
    api: &dyn Api,
    name: &str,
    first: &mut Option<HashSet<String>>,
) -> Result<(), RetryError> {
    let selector = segment(&format!("spec.nodeName={name}"));
    let on_node = api.pods(&format!("/api/v1/pods?fieldSelector={selector}"))?;
    let first =
        first.get_or_insert_with(|| on_node.iter().map(|pod| pod.metadata.uid.clone()).collect());
    let pods: Vec<_> = on_node
        .iter()
        .filter(|pod| must_go(pod) && first.contains(&pod.metadata.uid))
        .collect();
    let label = |pod: &Pod| format!("{}/{}", pod.metadata.namespace, pod.metadata.name);
    if let Some(pod) = pods
        .iter()
        .find(|pod| pod.controller_kind().is_none() && !pod.is_terminating())
    {
        return Err(RetryError::Final(anyhow!(
            "nothing would bring the pod {} back; delete it, or use --no-drain",
            label(pod)
        )));
    }
    let mut cause = pods
        .first()
        .map(|pod| format!("the pod {} is still here", label(pod)));
    for pod in pods.iter().filter(|pod| !pod.is_terminating()) {
        let Metadata {
            namespace, name, ..
        } = &pod.metadata;
        let eviction = json!({
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": { "namespace": namespace, "name": name },
        });
        let path = format!(
            "/api/v1/namespaces/{}/pods/{}/eviction",
            segment(namespace),
            segment(name)
        );
        match api.ask(Method::Post, &path, Some(("application/json", &eviction)))? {
            (Status(429), _) => {
                cause = Some(format!("a disruption budget keeps the pod {}", label(pod)))
            }
            other => match api::found(other) {
                Err(RetryError::Transient(error, _)) => {
                    cause = Some(format!("evicting the pod {}: {error}", label(pod)))
                }
                other => drop(other?),
            },
        }
    }
    cause.map_or(Ok(()), |cause| Err(RetryError::transient(anyhow!(cause))))
}

/// Static pods and those of DaemonSets belong to the node.
fn must_go(pod: &Pod) -> bool {
    !matches!(pod.controller_kind(), Some("Node" | "DaemonSet"))
        && !matches!(pod.status.phase.as_str(), "Succeeded" | "Failed")
}

pub fn uncordon(clock: &dyn Clock, node: &dyn RunningNode, name: &str) -> Result<()> {
    poll_until_ready_with_clock(clock, API_PATIENCE, || {
        let api = node.api(User::Kubelet).map_err(RetryError::Final)?;
        if api
            .node(name)?
            .is_none_or(|node| node.metadata.annotations.cordoned.is_none())
        {
            return Ok(());
        }
        let patch = json!({
            "metadata": { "annotations": { MARK: null } },
            "spec": { "unschedulable": null },
        });
        api.patch_node(name, &patch)
    })
    .with_context(|| format!("opening the node again (kubectl uncordon {name} does that)"))
}
