//! Whether the cluster's own workloads, such as kube-proxy, still work with their new manifests.

use std::time::Duration;

use anyhow::{Result, anyhow};
use serde_json::Value;

use glowplug_base::fetch::{RetryError, poll_until_ready_with_clock};
use glowplug_base::sys::wait::Clock;
use glowplug_cluster::kube::manifests::WORKLOADS;

use crate::api::{self, Api, User, items, segment, word};
use crate::host::RunningNode;

/// A container with no probe is ready for the moment before it fails.
const STEADY: Duration = Duration::from_secs(10);
const API_PATIENCE: Duration = Duration::from_secs(10);

/// Those that are ready, and are to stay.
fn pods(api: &dyn Api, name: &str) -> Result<Vec<Value>, RetryError> {
    let selector = segment(&format!("k8s-app={name}"));
    let path = format!("/api/v1/namespaces/kube-system/pods?labelSelector={selector}");
    let list = api.get(&path)?.unwrap_or_default();
    let pods = items(&list["items"]).iter();
    let staying = pods.filter(|pod| pod["metadata"]["deletionTimestamp"].is_null());
    Ok(staying.filter(|pod| api::is_ready(pod)).cloned().collect())
}

/// The names of those that may have a ready pod. One that is known to have none is not the
/// upgrade's to mend.
pub fn serving(clock: &dyn Clock, node: &dyn RunningNode) -> Vec<&'static str> {
    let look = || {
        let (api, mut serving) = (
            node.api(User::Admin).map_err(RetryError::Final)?,
            Vec::new(),
        );
        for name in WORKLOADS {
            serving.extend((!pods(&*api, name)?.is_empty()).then_some(name));
        }
        Ok(serving)
    };
    poll_until_ready_with_clock(clock, API_PATIENCE, look).unwrap_or(WORKLOADS.into())
}

pub fn await_new_pods(
    clock: &dyn Clock,
    api: &dyn Api,
    applied: &[Value],
    serving: &[&str],
    timeout: Duration,
) -> Result<()> {
    let is_watched = |object: &&Value| {
        let metadata = &object["metadata"];
        object["spec"]["template"].is_object()
            && metadata["namespace"] == "kube-system"
            && serving.contains(&word(&metadata["name"]))
    };
    let mut watched = applied.iter().filter(is_watched);
    watched.try_for_each(|workload| await_new_pod(clock, api, workload, timeout))
}

/// One pod shows that the manifest is sound. Kubernetes replaces the others at its own pace.
fn await_new_pod(
    clock: &dyn Clock,
    api: &dyn Api,
    workload: &Value,
    timeout: Duration,
) -> Result<()> {
    let name = word(&workload["metadata"]["name"]);
    let wanted = &workload["spec"]["template"]["spec"]["containers"][0];
    let is_new_and_steady = |pod: &Value| {
        let started = &pod["status"]["containerStatuses"][0]["state"]["running"]["startedAt"];
        let container = &pod["spec"]["containers"][0];
        ["image", "command"]
            .iter()
            .all(|key| container[key] == wanted[key])
            && humantime::parse_rfc3339(word(started)).is_ok_and(|at| at + STEADY < clock.time())
    };
    poll_until_ready_with_clock(clock, timeout, || {
        match pods(api, name)?.iter().any(is_new_and_steady) {
            true => Ok(()),
            false => Err(RetryError::transient(anyhow!(
                "no new pod of {name} stays ready"
            ))),
        }
    })
}
