//! Whether the cluster's own workloads, such as kube-proxy, still work with their new manifests.

use std::time::{Duration, SystemTime};

use anyhow::{Result, anyhow};
use serde_json::Value;

use crate::fetch::{Setback, await_state};
use crate::kube::manifests::WORKLOADS;
use crate::node::api::{self, Api, items, segment, word};

/// A container with no probe is ready for the moment before it fails.
const STEADY: Duration = Duration::from_secs(10);

/// Those that are ready, and are to stay.
fn pods(api: &Api, name: &str) -> Result<Vec<Value>, Setback> {
    let selector = segment(&format!("k8s-app={name}"));
    let path = format!("/api/v1/namespaces/kube-system/pods?labelSelector={selector}");
    let list = api.get(&path)?.unwrap_or_default();
    let pods = items(&list["items"]).iter();
    let staying = pods.filter(|own| own["metadata"]["deletionTimestamp"].is_null());
    Ok(staying.filter(|own| api::is_ready(own)).cloned().collect())
}

/// The names of those that have a ready pod. One that has none is not the upgrade's to mend.
pub fn serving(api: &Api) -> Vec<&'static str> {
    let has_pod = |name: &&str| pods(api, name).is_ok_and(|pods| !pods.is_empty());
    WORKLOADS.into_iter().filter(has_pod).collect()
}

pub fn await_new_pods(
    api: &Api,
    applied: &[Value],
    serving: &[&str],
    timeout: Duration,
) -> Result<()> {
    let is_watched = |own: &&Value| {
        let metadata = &own["metadata"];
        own["spec"]["template"].is_object()
            && metadata["namespace"] == "kube-system"
            && serving.contains(&word(&metadata["name"]))
    };
    let mut watched = applied.iter().filter(is_watched);
    watched.try_for_each(|own| await_new_pod(api, own, timeout))
}

/// One pod shows that the manifest is sound. Kubernetes replaces the others at its own pace.
fn await_new_pod(api: &Api, workload: &Value, timeout: Duration) -> Result<()> {
    let name = word(&workload["metadata"]["name"]);
    let wanted = &workload["spec"]["template"]["spec"]["containers"][0];
    let is_new_and_steady = |pod: &Value| {
        let started = &pod["status"]["containerStatuses"][0]["state"]["running"]["startedAt"];
        let own = &pod["spec"]["containers"][0];
        ["image", "command"]
            .iter()
            .all(|key| own[key] == wanted[key])
            && humantime::parse_rfc3339(word(started))
                .is_ok_and(|at| at + STEADY < SystemTime::now())
    };
    await_state(timeout, || {
        match pods(api, name)?.iter().any(is_new_and_steady) {
            true => Ok(()),
            false => Err(Setback::transient(anyhow!(
                "no new pod of {name} stays ready"
            ))),
        }
    })
}
