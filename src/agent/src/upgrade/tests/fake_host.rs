//! An in-memory machine, cluster and server. The fake services run whatever the node's files held
//! when the services last started.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, anyhow, ensure};
use rustls::pki_types::CertificateDer;
use serde_json::{Value, json};

use glowplug_base::fetch::{Method, RetryError, Status, pem};
use glowplug_base::sys::files;
use glowplug_base::sys::wait::Clock;
use glowplug_base::yaml;
use glowplug_cluster::etcd_copy::EtcdHealth;
use glowplug_cluster::kube::control_plane::API_SERVER;
use glowplug_cluster::kube::kubelet::{CONFIG_PATH, ENVIRONMENT_PATH, MANIFEST_FOLDER};
use glowplug_cluster::kube::version::Version;
use glowplug_cluster::protocol::{Poll, PollResponse, Progress, Stage, UpgradeOrder};
use glowplug_cluster::turn::Turn;

use super::faults::{self, Fault, Faults};
use super::site::{BROKEN_ETCD, NEW_KUBERNETES};
use super::updater::Updater;
use crate::api::{Api, Body, User, segment};
use crate::desired::Desired;
use crate::host::{ChildEnd, Host, RunningNode, UpgradeRequest};
use crate::options::Options;
use crate::root::Root;
use crate::settings::NodeSettings;
use crate::systemd::systemctl::{Action, Services};
use crate::systemd::units;
use crate::upgrade;
use crate::upgrade::events::UpgradeEvent;
use glowplug_cluster::kube::manifests::documents::string_or_empty;

pub const NODE_NAME: &str = "n1.example.com";
/// A kubelet with this flag runs and renews its lease, but its Node is not ready.
pub const UNREADY_FLAG: &str = "never-ready";
/// Nothing answers at a host that has this in its name.
pub const WRONG_HOST: &str = "wrong.example.com";
/// A file from the Ignition config, which affects the kubelet as its flags do.
pub const SYSTEM_FILE: &str = "/etc/sysctl.d/a.conf";
const BOOT_ID_PATH: &str = "/proc/sys/kernel/random/boot_id";
const KINDS: &str = "ConfigMap Service ServiceAccount DaemonSet Deployment ClusterRole \
    ClusterRoleBinding Role RoleBinding PodDisruptionBudget Namespace";

/// What the services read when they last started.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Running {
    kubelet_version: String,
    kubelet_files: String,
    pub etcd_version: String,
    /// The units' files, as systemd last loaded them.
    units: String,
}

#[derive(Clone, Default)]
pub struct State {
    pub faults: Faults,
    elapsed: Duration,
    pub running: Running,
    pub boot_count: u32,
    is_rebooting: bool,
    pub node: Value,
    pub has_pod_network: bool,
    /// Whether etcd has never run, here or on another controller.
    pub etcd_is_new: bool,
    /// etcd has an alarm while it runs this version.
    pub alarmed_etcd: Option<&'static str>,
    /// Whether the `upgrade` child reports no events, like an older glowplug.
    pub child_is_silent: bool,
    /// Whether a Deployment's pod is on the node.
    pub has_pod: bool,
    applied: BTreeMap<String, Value>,
    pub order: Option<UpgradeOrder>,
    /// How each order ended.
    pub reports: Vec<Progress>,
    /// The server goes away after a few polls with no order, which ends `follow`.
    idle_polls: u32,
    /// What the server sends to the child besides the order.
    pub turn: Turn,
    pub updater: Updater,
}

pub struct FakeHost {
    pub options: Options,
    pub state: RefCell<State>,
    pub running_program: RefCell<PathBuf>,
    started: Instant,
}

impl FakeHost {
    pub fn new(root: &Path, state: State) -> Self {
        Self {
            options: Options {
                root: Root(Some(root.to_owned())),
                force: false,
                at_boot: false,
                only_renews: false,
                timeout: Duration::from_secs(60),
            },
            state: state.into(),
            running_program: root.join("opt/bin/glowplug").into(),
            started: Instant::now(),
        }
    }

    pub fn path(&self, path: &str) -> PathBuf {
        self.options.root.path(path).unwrap()
    }

    pub fn read(&self, path: &str) -> String {
        String::from_utf8(self.options.root.read(path).unwrap_or_default()).unwrap()
    }

    pub fn write(&self, path: &str, contents: &str) {
        files::replace(&self.path(path), contents.as_bytes(), 0o755).unwrap();
    }

    /// What would run if every service started now.
    pub fn installed(&self) -> Running {
        Running {
            kubelet_version: self.read("/opt/bin/kubelet"),
            kubelet_files: [CONFIG_PATH, ENVIRONMENT_PATH, SYSTEM_FILE]
                .map(|path| self.read(path))
                .concat(),
            etcd_version: self.read("/opt/bin/etcd"),
            units: self.read(&units::RENEWAL.path()),
        }
    }

    pub fn boot(&self) {
        files::remove_folder(&self.path("/run")).unwrap();
        let mut state = self.state.borrow_mut();
        state.updater.boot(&self.path("/"));
        (state.running, state.is_rebooting) = (self.installed(), false);
        state.boot_count += 1;
        self.write(BOOT_ID_PATH, &state.boot_count.to_string());
    }

    fn call(&self, name: &str) -> Result<()> {
        self.state.borrow_mut().faults.intercept(name)
    }

    fn change(&self, name: &str) -> Result<()> {
        self.call(name)?;
        self.state.borrow_mut().faults.note_change();
        Ok(())
    }
}

impl Clock for FakeHost {
    fn instant(&self) -> Instant {
        self.started + self.state.borrow().elapsed
    }

    fn time(&self) -> SystemTime {
        SystemTime::now() + self.state.borrow().elapsed
    }

    /// Advances the clock by at least five seconds, so that a wait takes few rounds.
    fn sleep(&self, duration: Duration) {
        self.state.borrow_mut().elapsed += duration.max(Duration::from_secs(5));
        if self.state.borrow().is_rebooting {
            faults::crash(Fault::PowerLoss);
        }
    }
}

impl Host for FakeHost {
    fn running_program(&self) -> PathBuf {
        self.running_program.borrow().clone()
    }

    fn program_version(&self, program: &Path) -> Result<Version> {
        self.call("run --version")?;
        std::fs::read_to_string(program)?.parse()
    }

    fn poll_server(&self, _: &NodeSettings, _: &str, poll: &Poll) -> Result<Option<PollResponse>> {
        let stage = poll.progress.as_ref().map(|progress| progress.stage);
        let polled = self.call(match stage {
            None => "poll",
            Some(Stage::Working) => "report work",
            Some(Stage::Done | Stage::Failed) => "report the end",
        });
        let mut state = self.state.borrow_mut();
        if stage != Some(Stage::Working) {
            state.faults.heal();
        }
        polled?;
        let mut response = PollResponse {
            ask_again_seconds: 600,
            ..PollResponse::default()
        };
        match stage {
            Some(Stage::Working) => {}
            Some(Stage::Done | Stage::Failed) => {
                state.order = None;
                state.reports.extend(poll.progress.clone());
            }
            None if state.order.is_some() => response.order = state.order.clone(),
            None => state.idle_polls += 1,
        }
        Ok((state.idle_polls < 3).then_some(response))
    }

    /// The child is `upgrade::run` in this process, and reports only its final event.
    fn run_upgrade(
        &self,
        program: &Path,
        request: &UpgradeRequest,
        on_event: &mut dyn FnMut(Option<UpgradeEvent>),
    ) -> Result<ChildEnd> {
        self.call("start the child")?;
        // Like /proc/self/exe, this copy stays the same while the installed file is replaced.
        let image = self.path("/run/child-image");
        std::fs::copy(program, &image)?;
        let parent = self.running_program.replace(image);
        let request = &UpgradeRequest {
            turn: self.state.borrow().turn.clone(),
            ..request.clone()
        };
        let ended = faults::survive(|| upgrade::run(self, request, &self.options));
        self.running_program.replace(parent);
        let (end, event) = match ended {
            Ok(Ok(outcome)) => (
                ChildEnd::Succeeded,
                UpgradeEvent::Succeeded {
                    message: outcome.to_string(),
                },
            ),
            Ok(Err(failure)) => (
                ChildEnd::Failed,
                UpgradeEvent::Failed {
                    message: failure.to_string(),
                },
            ),
            Err(Fault::Kill) => return Ok(ChildEnd::Killed),
            Err(fault) => faults::crash(fault),
        };
        let is_silent = self.state.borrow().child_is_silent;
        on_event((!is_silent).then_some(event));
        Ok(end)
    }

    fn running_node(&self) -> Option<&dyn RunningNode> {
        Some(self)
    }
}

impl Services for FakeHost {
    fn is_running(&self) -> bool {
        true
    }

    fn reload(&self) -> Result<()> {
        self.change("reload systemd")?;
        self.state.borrow_mut().running.units = self.installed().units;
        Ok(())
    }

    fn is_active(&self, _: &str) -> bool {
        true
    }

    fn has_job(&self, _: &str) -> bool {
        self.call("ask for a job").is_err()
    }

    fn has_failed(&self, unit: &str) -> bool {
        self.read(&format!("{}/{unit}", units::FOLDER))
            .contains("/bin/false")
    }

    fn control(&self, action: Action, unit: &str) -> Result<()> {
        self.change(&format!("{action:?} {unit}"))?;
        let (installed, running) = (self.installed(), &mut self.state.borrow_mut().running);
        if unit == units::KUBELET.name {
            running.kubelet_version = installed.kubelet_version;
            running.kubelet_files = installed.kubelet_files;
        } else if unit == units::ETCD.name {
            running.etcd_version = installed.etcd_version;
        }
        Ok(())
    }

    fn reboot(&self) -> Result<()> {
        self.change("reboot")?;
        self.state.borrow_mut().is_rebooting = true;
        Ok(())
    }
}

impl RunningNode for FakeHost {
    fn services(&self) -> &dyn Services {
        self
    }

    fn run(&self, command: &mut Command, _: Duration) -> Result<String> {
        let words = [command.get_program()]
            .into_iter()
            .chain(command.get_args());
        let words = Vec::from_iter(words.map(|word| word.to_str().unwrap()));
        self.change(&words[..words.len().min(2)].join(" "))?;
        self.state.borrow_mut().updater.run(&words, &self.path("/"))
    }

    fn api(&self, user: User) -> Result<Box<dyn Api + '_>> {
        self.call(&format!("open the kubeconfig of {user:?}"))?;
        Ok(Box::new(FakeApi(self)))
    }

    fn served_certificate(&self, url: &str) -> Result<CertificateDer<'static>> {
        self.call("fetch the API's certificate")?;
        // A wrong address leads to a server that has another certificate from the cluster's CA.
        let path = match url.contains(WRONG_HOST) {
            true => "/etc/kubernetes/ssl/kubelet.pem".to_owned(),
            false => API_SERVER.file("apiserver.pem"),
        };
        Ok(pem::certificates(self.read(&path).as_bytes())?.remove(0))
    }

    fn kubelet_is_stale(&self, _: &Desired<'_>) -> bool {
        false
    }

    fn etcd_is_healthy(&self) -> bool {
        self.call("ask for etcd's health").is_ok()
            && self.state.borrow().running.etcd_version != BROKEN_ETCD
            && !self.etcd_awaits_first_start()
    }

    fn check_no_etcd_alarm(&self) -> Result<()> {
        let state = self.state.borrow();
        ensure!(
            state.alarmed_etcd != Some(state.running.etcd_version.as_str()),
            "etcd has an alarm"
        );
        Ok(())
    }

    fn etcd_health(&self) -> EtcdHealth {
        EtcdHealth::Serving { voters: 1 }
    }

    fn etcd_awaits_first_start(&self) -> bool {
        self.state.borrow().etcd_is_new
    }

    fn etcd_version(&self) -> Result<Version> {
        self.state.borrow().running.etcd_version.parse()
    }

    fn check_etcd_member_may_stop(&self) -> Result<()> {
        self.call("count etcd's members")
    }

    fn snapshot_etcd(&self, _: &Path) -> Result<()> {
        self.change("snapshot etcd")
    }
}

struct FakeApi<'a>(&'a FakeHost);

impl Api for FakeApi<'_> {
    fn server(&self) -> &str {
        "https://k8s.example.com:6443"
    }

    fn request_at(
        &self,
        server: &str,
        method: Method,
        path: &str,
        body: Body<'_>,
    ) -> Result<(Status, Value), RetryError> {
        let body = body.map_or(&Value::Null, |(_, body)| body);
        // `apply` retries by the real clock, so its failures here are final.
        let answer = if path.contains("fieldManager=") {
            self.apply(body).map_err(RetryError::Final)?
        } else if server.contains(WRONG_HOST) {
            return Err(RetryError::transient(anyhow!("connection refused")));
        } else if method == Method::Get {
            self.get(path)?
        } else {
            self.alter(method, body).map_err(RetryError::transient)?
        };
        Ok(answer.map_or((Status::NOT_FOUND, Value::Null), |answer| {
            (Status(200), answer)
        }))
    }
}

impl FakeApi<'_> {
    fn apply(&self, object: &Value) -> Result<Option<Value>> {
        self.0.call("apply a manifest")?;
        if object["spec"]["template"].is_object() {
            self.0.change("apply a workload")?;
            let name = string_or_empty(&object["metadata"]["name"]).to_owned();
            self.0
                .state
                .borrow_mut()
                .applied
                .insert(name, object.clone());
        }
        Ok(Some(object.clone()))
    }

    fn alter(&self, method: Method, body: &Value) -> Result<Option<Value>> {
        if method == Method::Post {
            self.0.change("evict a pod")?;
            let mut state = self.0.state.borrow_mut();
            ensure!(
                state.node["spec"]["unschedulable"] == true,
                "the pod came back"
            );
            state.has_pod = false;
        } else {
            self.0.change("patch the Node")?;
            merge(&mut self.0.state.borrow_mut().node, body);
        }
        Ok(Some(json!({})))
    }

    fn get(&self, path: &str) -> Result<Option<Value>, RetryError> {
        let is_discovery =
            path == "/api/v1" || (path.starts_with("/apis/") && path.matches('/').count() == 3);
        if is_discovery {
            let resource = |kind| json!({ "kind": kind, "name": "objects", "namespaced": true });
            return Ok(Some(
                json!({ "resources": Vec::from_iter(KINDS.split(' ').map(resource)) }),
            ));
        }
        // All requests for static pods count as one step, and so do all requests for workloads.
        let name = path.split("/kube-system/").next().unwrap();
        let suffix = if path.contains("labelSelector") {
            " by label"
        } else {
            ""
        };
        let called = self.0.call(&format!("get {name}{suffix}"));
        let is_for_apply = path == "/readyz"
            || path.starts_with("/apis/apps/")
            || path.contains("/configmaps/")
            || path.contains("/objects/");
        called.map_err(if is_for_apply {
            RetryError::Final
        } else {
            RetryError::transient
        })?;
        let state = self.0.state.borrow();
        let ready = |is_ready: bool| json!([{ "type": "Ready", "status": if is_ready { "True" } else { "False" } }]);
        Ok(Some(if path == "/version" || path == "/readyz" {
            json!({ "gitVersion": NEW_KUBERNETES })
        } else if path.contains("/leases/") {
            json!({ "spec": { "renewTime": (state.elapsed.as_secs() / 5).to_string() } })
        } else if path.contains("/nodes/") {
            let is_ready =
                state.has_pod_network && !state.running.kubelet_files.contains(UNREADY_FLAG);
            let mut node = state.node.clone();
            node["status"] = json!({
                "conditions": ready(is_ready),
                "nodeInfo": {
                    "kubeletVersion": state.running.kubelet_version,
                    "containerRuntimeVersion": "containerd://1.7.21",
                },
            });
            node
        } else if path.contains("fieldSelector") {
            let owners = json!([{ "controller": true, "kind": "ReplicaSet" }]);
            let metadata = json!({ "uid": "1", "namespace": "default", "name": "web", "ownerReferences": owners });
            json!({ "items": Vec::from_iter(state.has_pod.then(|| json!({ "metadata": metadata }))) })
        } else if path.contains("labelSelector") {
            let running =
                json!([{ "state": { "running": { "startedAt": "2020-01-01T00:00:00Z" } } }]);
            let status = json!({ "conditions": ready(true), "containerStatuses": running });
            let pods = (state.applied.iter())
                .filter(|(name, _)| path.ends_with(&segment(&format!("k8s-app={name}"))))
                .map(|(_, workload)| &workload["spec"]["template"])
                .map(|pod| json!({ "metadata": pod["metadata"], "spec": pod["spec"], "status": status }));
            json!({ "items": Vec::from_iter(pods) })
        } else if let Some((_, pod)) = path.split_once("/pods/") {
            let name = pod
                .strip_suffix(&format!("-{NODE_NAME}"))
                .context("no such pod")
                .unwrap();
            let manifest = self.0.read(&format!("{MANIFEST_FOLDER}/{name}.yaml"));
            let mut pod = yaml::parse(&manifest).unwrap().to_json();
            pod["status"] = json!({ "conditions": ready(true) });
            pod
        } else {
            return Ok(None);
        }))
    }
}

/// A JSON merge patch.
fn merge(target: &mut Value, patch: &Value) {
    match patch.as_object() {
        Some(fields) => fields
            .iter()
            .for_each(|(key, value)| merge(&mut target[key], value)),
        None => *target = patch.clone(),
    }
}
