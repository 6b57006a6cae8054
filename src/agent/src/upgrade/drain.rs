//! Drains and uncordons a node, using the kubelet's credentials.

use std::collections::HashSet;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use serde_json::json;

use glowplug_base::fetch::{Method, RetryError, Status, poll_until_ready_with_clock};
use glowplug_base::sys::wait::Clock;
use glowplug_base::text;

use crate::api::{self, Api, User, segment};
use crate::host::RunningNode;
use crate::objects::{Metadata, Node, Pod};

/// The annotation on a Node that glowplug cordoned, so that glowplug never lifts somebody else's
/// cordon. Its value says whether the Node was ready.
const CORDON_ANNOTATION: &str = "glowplug/cordoned";
const API_TIMEOUT: Duration = Duration::from_secs(60);

pub fn was_ready(node: &Node) -> bool {
    node.metadata.annotations.cordoned.as_deref() == Some("ready")
}

/// Cordons the node and evicts its pods. Evictions honour disruption budgets, and are retried until
/// `timeout`.
pub fn drain(clock: &dyn Clock, api: &dyn Api, name: &str, timeout: Duration) -> Result<()> {
    poll_until_ready_with_clock(clock, API_TIMEOUT.min(timeout), || cordon(api, name))
        .context("cordoning the node (--no-drain skips this)")?;
    let mut initial_uids: Option<HashSet<String>> = None;
    poll_until_ready_with_clock(clock, timeout, || {
        let mut pods = pods_on(api, name)?;
        let initial_uids = initial_uids
            .get_or_insert_with(|| pods.iter().map(|pod| pod.metadata.uid.clone()).collect());
        pods.retain(|pod| initial_uids.contains(&pod.metadata.uid));
        evict_all(api, pods)
    })
    .context("draining the node")
}

fn cordon(api: &dyn Api, name: &str) -> Result<(), RetryError> {
    let Some(node) = api.node(name)?.filter(|node| !node.spec.unschedulable) else {
        return Ok(());
    };
    let state = if node.is_ready() {
        "ready"
    } else {
        "not-ready"
    };
    let patch = json!({
        "metadata": { "annotations": { CORDON_ANNOTATION: state } },
        "spec": { "unschedulable": true },
    });
    api.patch_node(name, &patch)
}

/// Takes a drain one step further, and fails while any pod remains. `age_seconds` is the time since its
/// first step. The pods of a Node that is not ready need only be evicted, because its kubelet may never
/// confirm that they have ended.
pub fn advance(api: &dyn Api, name: &str, age_seconds: Option<u32>) -> Result<(), RetryError> {
    cordon(api, name)?;
    let is_ready = api.node(name)?.is_some_and(|node| node.is_ready());
    // Times in RFC 3339 sort as text.
    let start = age_seconds.map(|age| text::date(text::unix_now() - i64::from(age)));
    let is_new = |pod: &Pod| start.is_some() && pod.metadata.creation_timestamp > start;
    let mut pods = pods_on(api, name)?;
    pods.retain(|pod| !is_new(pod) && (is_ready || !pod.is_terminating()));
    evict_all(api, pods)
}

fn pods_on(api: &dyn Api, name: &str) -> Result<Vec<Pod>, RetryError> {
    let selector = segment(&format!("spec.nodeName={name}"));
    api.pods(&format!("/api/v1/pods?fieldSelector={selector}"))
}

/// Asks once to evict each pod, and fails while any remains. The caller leaves out the pods that came
/// after the drain began, because a pod that tolerates the cordon may be scheduled here again.
fn evict_all(api: &dyn Api, mut pods: Vec<Pod>) -> Result<(), RetryError> {
    pods.retain(must_be_evicted);
    if let Some(pod) = pods
        .iter()
        .find(|pod| pod.controller_kind().is_none() && !pod.is_terminating())
    {
        return Err(RetryError::Final(anyhow!(
            "the pod {} has no controller to recreate it; delete it, or use --no-drain",
            pod.label()
        )));
    }
    let mut cause = pods
        .first()
        .map(|pod| format!("the pod {} is still on the node", pod.label()));
    for pod in pods.iter().filter(|pod| !pod.is_terminating()) {
        match evict(api, pod) {
            Err(RetryError::Transient(error, _)) => cause = Some(error.to_string()),
            outcome => outcome?,
        }
    }
    cause.map_or(Ok(()), |cause| Err(RetryError::transient(anyhow!(cause))))
}

/// Asks once to evict the pod.
pub fn evict(api: &dyn Api, pod: &Pod) -> Result<(), RetryError> {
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
    let cause = match api.request(Method::Post, &path, Some(("application/json", &eviction)))? {
        (Status(429), _) => anyhow!(
            "a disruption budget blocks the eviction of the pod {}",
            pod.label()
        ),
        response => match api::check_response(response) {
            Err(RetryError::Transient(error, _)) => {
                anyhow!("evicting the pod {}: {error}", pod.label())
            }
            outcome => return outcome.map(drop),
        },
    };
    Err(RetryError::transient(cause))
}

/// Static pods and DaemonSet pods belong to the node, and finished pods need no eviction.
fn must_be_evicted(pod: &Pod) -> bool {
    !matches!(pod.controller_kind(), Some("Node" | "DaemonSet"))
        && !matches!(pod.status.phase.as_str(), "Succeeded" | "Failed")
}

pub fn uncordon(clock: &dyn Clock, node: &dyn RunningNode, name: &str) -> Result<()> {
    poll_until_ready_with_clock(clock, API_TIMEOUT, || {
        lift_cordon(&*node.api(User::Kubelet).map_err(RetryError::Final)?, name)
    })
    .with_context(|| format!("uncordoning the node (run kubectl uncordon {name} to do it by hand)"))
}

/// Uncordons the Node, unless somebody else cordoned it.
pub fn lift_cordon(api: &dyn Api, name: &str) -> Result<(), RetryError> {
    if (api.node(name)?).is_none_or(|node| node.metadata.annotations.cordoned.is_none()) {
        return Ok(());
    }
    let patch = json!({
        "metadata": { "annotations": { CORDON_ANNOTATION: null } },
        "spec": { "unschedulable": null },
    });
    api.patch_node(name, &patch)
}
