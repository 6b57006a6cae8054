//! Checks that the cluster's built-in workloads, such as kube-proxy, work with their new manifests.

use std::time::Duration;

use anyhow::{Result, anyhow};

use glowplug_base::fetch::{RetryError, poll_until_ready_with_clock};
use glowplug_base::sys::wait::Clock;
use glowplug_cluster::kube::manifests::{WORKLOADS, cilium};

use crate::api::{Api, User, segment};
use crate::apply::Manifest;
use crate::host::RunningNode;
use crate::objects::{Container, Pod, PodTemplate};

/// How long a new pod must have been running. A container with no probe counts as ready until the
/// moment when it fails.
const STABLE_PERIOD: Duration = Duration::from_secs(10);
const API_TIMEOUT: Duration = Duration::from_secs(10);

/// Lists a workload's pods that are ready and not terminating.
fn ready_pods(api: &dyn Api, name: &str) -> Result<Vec<Pod>, RetryError> {
    let selector = segment(&match name {
        // A DaemonSet that was taken over from Typhoon keeps Typhoon's label.
        cilium::AGENT => format!("k8s-app in ({name},cilium-agent)"),
        _ => format!("k8s-app={name}"),
    });
    let path = format!("/api/v1/namespaces/kube-system/pods?labelSelector={selector}");
    let mut pods = api.pods(&path)?;
    pods.retain(|pod| pod.is_ready() && !pod.is_terminating());
    Ok(pods)
}

/// Names the workloads that have a ready pod, or all workloads if the API does not answer. An
/// upgrade is not expected to repair a workload that was already down.
pub fn serving(clock: &dyn Clock, node: &dyn RunningNode) -> Vec<&'static str> {
    let list_serving = || {
        let (api, mut serving) = (
            node.api(User::Admin).map_err(RetryError::Final)?,
            Vec::new(),
        );
        for name in WORKLOADS {
            serving.extend((!ready_pods(&*api, name)?.is_empty()).then_some(name));
        }
        Ok(serving)
    };
    poll_until_ready_with_clock(clock, API_TIMEOUT, list_serving).unwrap_or(WORKLOADS.into())
}

pub fn await_new_pods(
    clock: &dyn Clock,
    api: &dyn Api,
    applied: &[Manifest],
    serving: &[&str],
    timeout: Duration,
) -> Result<()> {
    for Manifest { summary, .. } in applied {
        let name = summary.metadata.name.as_str();
        if let Some(template) = &summary.spec.template
            && summary.is_in_kube_system()
            && serving.contains(&name)
        {
            await_new_pod(clock, api, name, template, timeout)?;
        }
    }
    Ok(())
}

/// Waits for one new pod, which shows that the manifest works. Kubernetes replaces the other pods
/// at its own pace.
fn await_new_pod(
    clock: &dyn Clock,
    api: &dyn Api,
    name: &str,
    wanted: &PodTemplate,
    timeout: Duration,
) -> Result<()> {
    let is_new = |container: &Container| {
        (wanted.spec.containers.first()).is_some_and(|wanted| container.runs_as(wanted))
    };
    let is_new_and_stable = |pod: &Pod| {
        pod.spec.containers.first().is_some_and(is_new)
            && pod.metadata.annotations.inputs == wanted.metadata.annotations.inputs
            && pod
                .running_since()
                .is_some_and(|started| started + STABLE_PERIOD < clock.time())
    };
    poll_until_ready_with_clock(clock, timeout, || {
        match ready_pods(api, name)?.iter().any(is_new_and_stable) {
            true => Ok(()),
            false => Err(RetryError::transient(anyhow!(
                "no new pod of {name} stays ready"
            ))),
        }
    })
}
