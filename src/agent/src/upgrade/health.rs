//! Checks that a node is running what its files describe, and is healthy.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, anyhow, ensure};
use tracing::warn;

use glowplug_base::fetch::{RetryError, poll_until_ready_with_clock};
use glowplug_base::sys::files;
use glowplug_base::sys::wait::Clock;
use glowplug_base::{text, yaml};
use glowplug_cluster::kube::kubelet::MANIFEST_FOLDER;
use glowplug_cluster::kube::static_pods::KINDS;
use glowplug_cluster::kube::version::Version;

use super::drain;
use crate::api::{self, Api, User};
use crate::host::{Host, RunningNode};
use crate::labels;
use crate::objects::{self, Lease, Pod};
use crate::root::Root;
use crate::settings::downloads::Program;
use crate::systemd::units;

/// How long the node must stay healthy. A program that is about to fail may look healthy for a
/// moment.
const STABLE_PERIOD: Duration = Duration::from_secs(5);
/// Only the API server's restarts are limited. The controller manager and the scheduler exit by
/// design if they start before it.
const MAX_API_SERVER_RESTARTS: u32 = 2;
const API_TIMEOUT: Duration = Duration::from_secs(15);
const POD_LOGS: &str = "/var/log/pods";

/// Whether the Node must be ready after the upgrade. It must, unless the API reports beforehand
/// that the Node is not ready or does not exist.
pub fn must_end_ready(clock: &dyn Clock, api: &dyn Api, name: &str) -> bool {
    match poll_until_ready_with_clock(clock, API_TIMEOUT, || api.node(name)) {
        Ok(node) => node.is_some_and(|node| node.is_ready()),
        Err(error) => {
            warn!(
                "the API did not report whether the Node is ready, so it must be ready after the upgrade: {error:#}"
            );
            true
        }
    }
}

pub struct HealthCheck<'a> {
    pub host: &'a dyn Host,
    pub node: &'a dyn RunningNode,
    pub root: &'a Root,
    pub name: &'a str,
    pub is_controller: bool,
    /// A node with no pod network is never ready, and can still be upgraded.
    pub must_be_ready: bool,
    /// Container logs that were last written before this time are ignored.
    pub since: SystemTime,
}

impl HealthCheck<'_> {
    /// Waits until the node has stayed healthy for `STABLE_PERIOD`, and the kubelet has renewed its
    /// lease in that time.
    pub fn wait(&self, timeout: Duration) -> Result<()> {
        let kubelet = self
            .host
            .program_version(&self.root.path(Program::Kubelet.destination().0)?)
            .ok();
        let mut first: Option<(Instant, String)> = None;
        poll_until_ready_with_clock(self.host, timeout, || {
            self.check_no_crash_loop().map_err(RetryError::Final)?;
            let renewed = self.check_once(kubelet).inspect_err(|_| first = None);
            let renewed = renewed.map_err(RetryError::transient)?;
            let (since, first) = first.get_or_insert((self.host.instant(), renewed.clone()));
            match self.host.instant() - *since >= STABLE_PERIOD && *first != renewed {
                true => Ok(()),
                false => Err(RetryError::transient(anyhow!(
                    "the kubelet has not renewed its lease yet"
                ))),
            }
        })
    }

    /// Checks the node's health once, and returns the time at which the kubelet last renewed its
    /// lease.
    fn check_once(&self, kubelet: Option<Version>) -> Result<String> {
        let (services, units) = (self.node.services(), [units::KUBELET, units::ETCD]);
        for unit in &units[..1 + usize::from(self.is_controller)] {
            let is_up = !services.has_job(unit.name) && services.is_active(unit.name);
            ensure!(
                is_up,
                "{0} is not running; see journalctl -u {0}",
                unit.name
            );
        }
        let api = if self.is_controller {
            ensure!(
                self.node.etcd_is_healthy(),
                "etcd is not healthy; see journalctl -u etcd-member"
            );
            self.node.check_no_etcd_alarm()?;
            self.check_control_plane()?
        } else {
            self.node.api(User::Kubelet)?
        };
        let node = api.node(self.name).map_err(anyhow::Error::from)?;
        let node = node.context("the kubelet has not registered its Node")?;
        let running = node.status.node_info.kubelet_version.parse().ok();
        ensure!(
            kubelet.is_none() || kubelet == running,
            "the Node still reports the old kubelet version"
        );
        ensure!(
            node.is_ready() || !(self.must_be_ready || drain::was_ready(&node)),
            "the Node is not ready"
        );
        if labels::are_marked_pending(self.root) {
            labels::send(&*self.node.api(User::Kubelet)?, self.root, self.name)
                .context("updating the Node's labels")?;
        }
        let path = format!(
            "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/{}",
            self.name
        );
        let lease: Lease = api::read(&*api, &path)?.unwrap_or_default();
        Ok(lease.spec.renew_time)
    }

    fn check_control_plane(&self) -> Result<Box<dyn Api + '_>> {
        let api = self.node.api(User::Admin)?;
        let failure = |name: &str| {
            let message = self
                .last_crash(name)
                .map(|(_, message)| format!(": {message}"));
            anyhow!("{name} is not ready{}", message.unwrap_or_default())
        };
        ensure!(api.get("/readyz").is_ok(), failure(KINDS[0].name));
        for name in KINDS.map(|kind| kind.name) {
            let manifest = self
                .root
                .read(&format!("{MANIFEST_FOLDER}/{name}.yaml"))
                .unwrap_or_default();
            let manifest = yaml::parse(text::decode(&manifest)?)?.to_json();
            let pod = api::read::<Pod>(
                &*api,
                &format!("/api/v1/namespaces/kube-system/pods/{name}-{}", self.name),
            );
            let pod = pod.map_err(anyhow::Error::from)?.unwrap_or_default();
            ensure!(
                matches_manifest(&pod, &objects::read_or_default(&manifest)),
                "the kubelet has not started the new {name}"
            );
            ensure!(pod.is_ready(), failure(name));
        }
        Ok(api)
    }

    /// Fails if the API server exits each time that it starts, because waiting longer would not
    /// help.
    fn check_no_crash_loop(&self) -> Result<()> {
        let name = KINDS[0].name;
        match self.last_crash(name).filter(|_| self.is_controller) {
            Some((count, message))
                if count >= MAX_API_SERVER_RESTARTS && message.starts_with("Error:") =>
            {
                Err(anyhow!("{name} keeps crashing: {message}"))
            }
            _ => Ok(()),
        }
    }

    /// Returns the restart count of a static pod's container, and the fatal error in its latest
    /// log. The kubelet names each log file after the restart count.
    fn last_crash(&self, name: &str) -> Option<(u32, String)> {
        let pods = files::entries(&self.root.path(POD_LOGS).ok()?).into_iter();
        let pods = pods.filter(|pod| {
            files::name_of(pod).starts_with(&format!("kube-system_{name}-{}_", self.name))
        });
        let modified = |path: &PathBuf| {
            path.metadata()
                .and_then(|metadata| metadata.modified())
                .ok()
        };
        let logs = pods.flat_map(|pod| files::entries(&pod.join(name)));
        let log = logs
            .filter(|log| modified(log) > Some(self.since))
            .max_by_key(modified)?;
        let count = files::name_of(&log).strip_suffix(".log")?.parse().ok()?;
        Some((count, last_error(&log)?))
    }
}

/// Finds the last fatal error in a container's log. Each line starts with a time, a stream and a
/// tag. A log of over 1 MiB is skipped, because it comes from a program that did start.
fn last_error(log: &Path) -> Option<String> {
    let bytes = files::read(log, 1 << 20).ok()?;
    let text = String::from_utf8_lossy(&bytes);
    let lines = text
        .lines()
        .rev()
        .filter_map(|line| line.splitn(4, ' ').nth(3));
    let is_fatal_error =
        |line: &&str| line.starts_with("Error:") || line.contains("\"command failed\"");
    lines
        .clone()
        .find(is_fatal_error)
        .map(|line| text::shorten(line, 400))
}

/// Whether a mirror pod comes from this manifest. Only fields that the API server does not fill in
/// are compared.
fn matches_manifest(pod: &Pod, manifest: &Pod) -> bool {
    let containers = (pod.spec.containers.first()).zip(manifest.spec.containers.first());
    pod.metadata.annotations.inputs == manifest.metadata.annotations.inputs
        && containers.is_some_and(|(running, wanted)| {
            running.runs_as(wanted) && running.volume_mounts == wanted.volume_mounts
        })
        && pod.spec.volumes == manifest.spec.volumes
}
