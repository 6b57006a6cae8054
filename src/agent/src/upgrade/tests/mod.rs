//! `upgrade` and `follow` on a fake host, with a fault at each step in turn. The files, the
//! certificates and the downloads are real.

mod fake_host;
mod faults;
mod site;
mod trials;
mod updater;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};

use glowplug_base::failure::Failure;
use glowplug_base::fetch::pem;
use glowplug_base::pki::leaf;
use glowplug_base::sys::files;
use glowplug_cluster::protocol::{Limits, Stage, UpgradeOrder};

use super::Outcome;
use crate::cluster_secrets;
use crate::host::UpgradeRequest;
use crate::settings::DEFAULT_PATH;
use crate::systemd::units;
use crate::{follow, status};
use fake_host::{FakeHost, NODE_NAME, State, UNREADY_FLAG, WRONG_HOST};
use faults::{Fault, Faults, Step};
use site::*;

const RENEWAL_UNIT_OF_0_1: &str =
    include_str!("../../../../../tests/data/glowplug-renew-0.1.service");
const ROLLED_BACK: &str = "was rolled back";
const LIMITS: Limits = Limits {
    health_seconds: 20,
    drain_seconds: 20,
    skips_drain: false,
};
const ALL_FAULTS: [Fault; 4] = [
    Fault::FailsOnce,
    Fault::KeepsFailing,
    Fault::Kill,
    Fault::PowerLoss,
];

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Worker,
    Controller,
}

/// Each file's contents, by its path on the node.
type Files = BTreeMap<PathBuf, String>;

/// A healthy node with old programs, of which each trial gets a copy.
struct Fixture {
    site: Site,
    role: Role,
    folder: tempfile::TempDir,
    state: State,
    old_files: Files,
}

impl Fixture {
    fn new(role: Role) -> Self {
        // Flushes cost nothing in memory.
        let folder = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir());
        let mut fixture = Self {
            site: Site::start(),
            role,
            folder: folder.unwrap(),
            state: State::default(),
            old_files: Files::new(),
        };
        let host = FakeHost::new(&fixture.folder.path().join("old"), State::default());
        let signing_key = cluster_secrets::new_identity_key().unwrap().serialize_pem();
        std::fs::write(fixture.folder.path().join("signing-key.pem"), signing_key).unwrap();
        std::fs::write(
            fixture.folder.path().join("encryption.key"),
            cluster_secrets::new_encryption_key().unwrap(),
        )
        .unwrap();
        std::fs::write(fixture.folder.path().join("glowplug"), NEW_GLOWPLUG).unwrap();
        host.write(DEFAULT_PATH, &fixture.old_settings().to_string());
        host.write("/opt/bin/glowplug", "the old glowplug");
        host.write("/opt/bin/kubelet", OLD_KUBERNETES);
        if role == Role::Controller {
            host.write("/opt/bin/etcd", OLD_ETCD);
        }
        crate::update(&stored_settings(&host), &host.options).unwrap();
        host.boot();
        host.state.borrow_mut().has_pod_network = true;
        // This installs the remaining programs, and applies the manifests.
        super::run(&host, &request(host.path(DEFAULT_PATH)), &host.options).unwrap();
        host.write(&units::RENEWAL.path(), RENEWAL_UNIT_OF_0_1);
        host.boot();
        fixture.old_files = files_of(&host);
        fixture.state = host.state.take();
        (fixture.state.faults, fixture.state.has_pod) = (Faults::default(), true);
        fixture
    }

    fn settings(&self, kubernetes: &str, etcd: &str, changes: Value) -> Value {
        let mut settings = json!({
            "node_name": NODE_NAME,
            "node_ip": "192.0.2.10",
            "master_address": "k8s.example.com:6443",
            "cfssl": { "servers": [self.site.url] },
            "kubernetes_version": kubernetes,
            "downloads": {
                "kubelet": self.site.source(&format!("kubelet-{kubernetes}")),
                "cni": self.site.source(&format!("cni-{kubernetes}")),
                "etcd": self.site.source(&format!("etcd-{etcd}")),
            },
        });
        let controller_settings = json!({
            "role": "controller",
            "controllers": [{ "name": "n1", "domain": NODE_NAME }],
            "etcd_shares_ca": true,
            "enable_aggregation": false,
            "secrets": { "dir": self.folder.path() },
        });
        let role_settings = (self.role == Role::Controller).then_some(controller_settings);
        for overrides in role_settings.into_iter().chain([changes]) {
            settings
                .as_object_mut()
                .unwrap()
                .extend(overrides.as_object().unwrap().clone());
        }
        settings
    }

    fn old_settings(&self) -> Value {
        self.settings(OLD_KUBERNETES, OLD_ETCD, json!({}))
    }

    /// These settings change every program, the labels, the API's name, and a controller's
    /// certificate.
    fn new_settings(&self) -> Value {
        let changes = json!({ "master_address": "api.example.com:6443", "node_labels": ["example.com/rack=2"] });
        self.settings(NEW_KUBERNETES, NEW_ETCD, changes)
    }

    fn unready_settings(&self) -> Value {
        let changes = json!({ "extra_args": { "kubelet": { UNREADY_FLAG: "true" } } });
        self.settings(NEW_KUBERNETES, NEW_ETCD, changes)
    }

    /// A fresh copy of the old node. It replaces the previous copy.
    fn host(&self, faults: Faults) -> FakeHost {
        let [old, copy] = ["old", "copy"].map(|name| self.folder.path().join(name));
        files::remove_folder(&copy).unwrap();
        assert!(
            Command::new("cp")
                .arg("-a")
                .args([&old, &copy])
                .status()
                .unwrap()
                .success()
        );
        let mut state = self.state.clone();
        state.faults = faults;
        FakeHost::new(&copy, state)
    }

    /// Runs the new glowplug's `upgrade`.
    fn upgrade(
        &self,
        host: &FakeHost,
        settings: &Value,
        limits: Limits,
    ) -> Result<Outcome, Failure> {
        let path = self.folder.path().join("new.yaml");
        std::fs::write(&path, settings.to_string()).unwrap();
        host.running_program
            .replace(self.folder.path().join("glowplug"));
        super::run(
            host,
            &UpgradeRequest {
                limits,
                ..request(path)
            },
            &host.options,
        )
    }

    /// Runs `follow` as systemd does, until the server has no more orders. Returns the only final
    /// report.
    fn follow(&self, host: &FakeHost, settings: &Value, reboots: bool) -> (Stage, String) {
        let boot_id = host.state.borrow().boot_count.to_string();
        host.state.borrow_mut().order = Some(UpgradeOrder {
            id: "1".into(),
            settings: settings.to_string(),
            glowplug: serde_json::from_value(self.site.source("glowplug")).unwrap(),
            cached: [(
                "barriers".into(),
                serde_json::from_value(self.site.source("barriers")).unwrap(),
            )]
            .into(),
            limits: LIMITS,
            reboot_from: reboots.then_some(boot_id),
        });
        follow_until_idle(host);
        let state = host.state.borrow();
        assert_eq!(state.reports.len(), 1);
        (state.reports[0].stage, state.reports[0].text.clone())
    }

    /// Checks that the node is in service with the old or the new files, and runs what they say.
    /// Returns whether they are the new ones.
    #[track_caller]
    fn assert_consistent(&self, host: &FakeHost, new_files: &Files, context: &str) -> bool {
        let mut files = files_of(host);
        let is_new = files == *new_files;
        let state = host.state.borrow();
        if state.running.etcd_version == NEW_ETCD {
            // A new etcd that has run stays when everything else is rolled back.
            let is_etcd = |path: &Path| path.to_string_lossy().starts_with("opt/bin/etcd");
            for (path, contents) in files.iter_mut().filter(|(path, _)| is_etcd(path)) {
                assert_eq!(contents, NEW_ETCD, "{context}");
                *contents = self.old_files[path].clone();
            }
        }
        let differing: Vec<_> = (files.keys().chain(self.old_files.keys()))
            .filter(|&path| files.get(path) != self.old_files.get(path))
            .collect();
        assert!(is_new || differing.is_empty(), "{context}: {differing:?}");
        assert_eq!(state.running, host.installed(), "{context}");
        let status = status::inspect(&stored_settings(host), &host.options).unwrap();
        assert!(status.healthy && status.changes.is_empty(), "{context}");
        assert!(state.node["spec"]["unschedulable"].is_null(), "{context}");
        let label = &state.node["metadata"]["labels"]["example.com/rack"];
        assert_eq!(*label == "2", is_new, "{context}");
        is_new
    }

    #[track_caller]
    fn assert_old(&self, host: &FakeHost) {
        self.assert_consistent(host, &Files::new(), "");
        assert_eq!(files_of(host), self.old_files);
    }
}

fn request(path: PathBuf) -> UpgradeRequest {
    UpgradeRequest {
        path,
        limits: LIMITS,
        ..UpgradeRequest::default()
    }
}

fn stored_settings(host: &FakeHost) -> crate::settings::NodeSettings {
    crate::load_settings(&host.path(DEFAULT_PATH), &host.options.root).unwrap()
}

fn follow_until_idle(host: &FakeHost) {
    for _start in 0..12 {
        host.running_program.replace(host.path("/opt/bin/glowplug"));
        match faults::survive(|| follow::run(host, None, &host.options, None)) {
            Ok(Err(error)) => {
                return assert!(error.to_string().contains("names no server"), "{error:#}");
            }
            Err(Fault::PowerLoss) => host.boot(),
            Ok(Ok(())) | Err(_) => {}
        }
    }
    panic!("follow keeps ending");
}

/// Reads the node's files. Keys differ in each trial, so they are left out, and a certificate is
/// compared by its subject names.
fn files_of(host: &FakeHost) -> Files {
    let (top, mut contents_by_path) = (host.path("/"), Files::new());
    let mut pending = Vec::from(["etc", "opt", "var"].map(|name| top.join(name)));
    while let Some(path) = pending.pop() {
        let name = files::name_of(&path);
        if name.starts_with('.') || name.ends_with("-key.pem") || name == "prom-text-collectors" {
            continue;
        }
        pending.extend(files::entries(&path));
        if let Ok(mut contents) = std::fs::read_to_string(&path) {
            if let Ok(chain) = pem::certificates(contents.as_bytes()) {
                contents = format!("{:?}", leaf::names_in(&chain[0]));
            }
            contents_by_path.insert(path.strip_prefix(&top).unwrap().to_owned(), contents);
        }
    }
    contents_by_path
}

/// Returns every combination of a step and a fault, with a description.
fn trials(steps: &[Step]) -> impl Iterator<Item = (Faults, String)> {
    steps.iter().flat_map(|step| {
        ALL_FAULTS.map(|fault| (Faults::plan(step, fault), format!("{fault:?} at {step:?}")))
    })
}

fn upgrade_with_each_fault(role: Role, least_step_count: usize) {
    let fixture = Fixture::new(role);
    let (host, settings) = (fixture.host(Faults::default()), fixture.new_settings());
    assert_eq!(
        fixture.upgrade(&host, &settings, LIMITS).unwrap(),
        Outcome::Healthy
    );
    assert_eq!(host.read("/opt/bin/glowplug"), NEW_GLOWPLUG);
    assert_eq!(host.read("/opt/bin/kubelet"), NEW_KUBERNETES);
    assert_eq!(host.read("/opt/cni/bin/bridge"), NEW_KUBERNETES);
    assert_eq!(
        host.read("/opt/bin/etcdctl") == NEW_ETCD,
        role == Role::Controller
    );
    assert_eq!(host.read(&units::RENEWAL.path()), units::RENEWAL.contents);
    assert_eq!(host.read(DEFAULT_PATH), settings.to_string());
    assert!(!host.state.borrow().has_pod);
    let new_files = files_of(&host);
    assert!(fixture.assert_consistent(&host, &new_files, "with no fault"));

    let steps = host.state.take().faults.steps;
    assert!(steps.len() >= least_step_count, "{steps:#?}");
    for (faults, trial) in trials(&steps) {
        let host = fixture.host(faults);
        let ended = faults::survive(|| fixture.upgrade(&host, &settings, LIMITS));
        let context = format!("{trial}: {ended:?}");
        assert!(host.state.borrow().faults.was_injected(), "{context}");
        match &ended {
            Ok(Ok(_)) => assert!(fixture.assert_consistent(&host, &new_files, &context)),
            Ok(Err(Failure::Refused(_))) => fixture.assert_old(&host),
            Err(Fault::PowerLoss) => host.boot(),
            Ok(Err(Failure::Failed(_))) | Err(_) => {}
        }
        host.state.borrow_mut().faults.heal();
        super::recover(&host, None, &host.options).expect(&context);
        let is_new = fixture.assert_consistent(&host, &new_files, &context);
        if let Ok(Err(failure)) = &ended {
            let message = failure.to_string();
            assert_eq!(
                is_new,
                message.contains("with its new settings"),
                "{context}"
            );
            let keeps_etcd = host.state.borrow().running.etcd_version == NEW_ETCD;
            if message.contains(ROLLED_BACK) {
                assert_eq!(
                    keeps_etcd,
                    message.contains("except for the new etcd"),
                    "{context}"
                );
            }
        }
    }
}

#[test]
fn a_worker_ends_wholly_old_or_wholly_new_whichever_step_fails() {
    upgrade_with_each_fault(Role::Worker, 20);
}

#[test]
fn a_controller_ends_wholly_old_or_wholly_new_whichever_step_fails() {
    upgrade_with_each_fault(Role::Controller, 40);
}

#[test]
fn a_kubelet_that_the_nodes_containerd_cannot_serve_is_refused() {
    let fixture = Fixture::new(Role::Worker);
    let host = fixture.host(Faults::default());
    let settings = fixture.settings(FUTURE_KUBERNETES, OLD_ETCD, json!({}));
    let failure = fixture.upgrade(&host, &settings, LIMITS).unwrap_err();
    assert!(
        matches!(failure, Failure::Refused(_))
            && failure
                .to_string()
                .contains("this machine has containerd 1.7"),
        "{failure}"
    );
    fixture.assert_old(&host);
}

#[test]
fn follow_reports_what_became_of_the_node_whichever_step_fails() {
    let fixture = Fixture::new(Role::Worker);
    let (host, settings) = (fixture.host(Faults::default()), fixture.new_settings());
    let (stage, message) = fixture.follow(&host, &settings, true);
    assert!(stage == Stage::Done && message == "healthy", "{message}");
    assert_eq!(host.read("/opt/bin/glowplug"), NEW_GLOWPLUG);
    assert_eq!(host.state.borrow().boot_count, fixture.state.boot_count + 1);
    let new_files = files_of(&host);
    assert!(fixture.assert_consistent(&host, &new_files, "with no fault"));

    for (faults, trial) in trials(&host.state.take().faults.steps) {
        let host = fixture.host(faults);
        let (stage, message) = fixture.follow(&host, &settings, true);
        let context = format!("{trial}: {message}");
        let is_new = fixture.assert_consistent(&host, &new_files, &context);
        let state = host.state.borrow();
        assert!(state.faults.was_injected(), "{context}");
        if stage == Stage::Done {
            assert!(
                is_new && state.boot_count > fixture.state.boot_count,
                "{context}"
            );
        } else {
            // The order is given again after a crash, and it then succeeds.
            assert!(trial.contains("Fail"), "{context}");
        }
    }
}

#[test]
fn a_crash_during_a_rollback_still_ends_in_the_old_node() {
    let fixture = Fixture::new(Role::Worker);
    let (host, settings) = (fixture.host(Faults::default()), fixture.unready_settings());
    let (stage, message) = fixture.follow(&host, &settings, false);
    assert!(
        stage == Stage::Failed && message.ends_with(ROLLED_BACK),
        "{message}"
    );
    fixture.assert_old(&host);
    for (faults, trial) in trials(&host.state.take().faults.steps) {
        let host = fixture.host(faults);
        let (stage, message) = fixture.follow(&host, &settings, false);
        assert!(stage == Stage::Failed, "{trial}: {message}");
        fixture.assert_consistent(&host, &Files::new(), &trial);
    }
}

/// Without a drain, no annotation on the Node records that it was ready.
#[test]
fn a_node_that_was_ready_must_be_ready_again_whichever_call_fails() {
    let limits = Limits {
        skips_drain: true,
        ..LIMITS
    };
    let fixture = Fixture::new(Role::Worker);
    let (host, settings) = (fixture.host(Faults::default()), fixture.unready_settings());
    let message = fixture
        .upgrade(&host, &settings, limits)
        .unwrap_err()
        .to_string();
    assert!(
        message.contains("not ready") && message.ends_with(ROLLED_BACK),
        "{message}"
    );
    for (faults, trial) in trials(&host.state.take().faults.steps) {
        let host = fixture.host(faults);
        let ended = faults::survive(|| fixture.upgrade(&host, &settings, limits));
        let outcome = ended.unwrap_or_else(|_| fixture.upgrade(&host, &settings, limits));
        assert!(outcome.is_err(), "{trial}");
    }
}

#[test]
fn follow_goes_by_the_exit_status_of_a_glowplug_that_reports_no_events() {
    let mut fixture = Fixture::new(Role::Worker);
    fixture.state.child_is_silent = true;
    for (settings, expected_stage, expected_message) in [
        (fixture.new_settings(), Stage::Done, "upgraded"),
        (fixture.unready_settings(), Stage::Failed, "see journalctl"),
    ] {
        let host = fixture.host(Faults::default());
        let (stage, message) = fixture.follow(&host, &settings, false);
        assert!(
            stage == expected_stage && message.contains(expected_message),
            "{message}"
        );
    }
}

#[test]
fn a_node_with_no_pod_network_can_be_upgraded() {
    let fixture = Fixture::new(Role::Worker);
    let host = fixture.host(Faults::default());
    host.state.borrow_mut().has_pod_network = false;
    fixture
        .upgrade(&host, &fixture.new_settings(), LIMITS)
        .unwrap();
}

#[test]
fn a_refusal_after_a_crash_still_uncordons_the_node_and_says_what_changed() {
    let fixture = Fixture::new(Role::Worker);
    let host = fixture.host(Faults::default());
    fixture
        .upgrade(&host, &fixture.new_settings(), LIMITS)
        .unwrap();
    let steps = host.state.take().faults.steps;
    let restart = steps
        .iter()
        .find(|step| step.call.contains("kubelet.service"));
    let host = fixture.host(Faults::plan(restart.unwrap(), Fault::Kill));
    faults::survive(|| fixture.upgrade(&host, &fixture.new_settings(), LIMITS)).unwrap_err();
    let failure = fixture
        .upgrade(&host, &json!({ "no_such_key": 1 }), LIMITS)
        .unwrap_err();
    assert!(matches!(failure, Failure::Failed(_)) && failure.to_string().ends_with("cleaned up"));
    fixture.assert_old(&host);
}

#[test]
fn an_etcd_that_does_not_start_is_rolled_back() {
    let fixture = Fixture::new(Role::Controller);
    let host = fixture.host(Faults::default());
    let settings = fixture.settings(NEW_KUBERNETES, BROKEN_ETCD, json!({}));
    let message = fixture
        .upgrade(&host, &settings, LIMITS)
        .unwrap_err()
        .to_string();
    assert!(
        message.contains("etcd is not healthy") && message.ends_with(ROLLED_BACK),
        "{message}"
    );
    fixture.assert_old(&host);
}

#[test]
fn a_controller_whose_etcd_has_never_started_keeps_the_files_that_let_it_start() {
    let fixture = Fixture::new(Role::Controller);
    let host = fixture.host(Faults::default());
    let account_unit = host.path(&units::ETCD_ACCOUNT.path());
    std::fs::remove_file(&account_unit).unwrap();
    host.state.borrow_mut().etcd_is_new = true;
    let settings = fixture.settings(OLD_KUBERNETES, NEW_ETCD, json!({}));
    let outcome = fixture.upgrade(&host, &settings, LIMITS).unwrap();
    assert_eq!(outcome, Outcome::AwaitingCluster);
    assert!(account_unit.exists());
    assert_eq!(host.state.borrow().running.etcd_version, NEW_ETCD);
    assert_eq!(host.read(DEFAULT_PATH), settings.to_string());
}

#[test]
fn an_alarm_in_etcd_refuses_an_upgrade_or_fails_it() {
    let fixture = Fixture::new(Role::Controller);
    let settings = fixture.settings(OLD_KUBERNETES, NEW_ETCD, json!({}));
    for alarmed_etcd in [OLD_ETCD, NEW_ETCD] {
        let host = fixture.host(Faults::default());
        host.state.borrow_mut().alarmed_etcd = Some(alarmed_etcd);
        let failure = fixture.upgrade(&host, &settings, LIMITS).unwrap_err();
        assert!(failure.to_string().contains("etcd has an alarm"));
        let is_refused = matches!(failure, Failure::Refused(_));
        assert_eq!(is_refused, alarmed_etcd == OLD_ETCD);
    }
}

#[test]
fn a_rollback_from_encrypting_keeps_the_key() {
    let fixture = Fixture::new(Role::Controller);
    let settings = fixture.settings(OLD_KUBERNETES, OLD_ETCD, json!({ "encrypt_secrets": true }));
    let host = fixture.host(Faults::default());
    fixture.upgrade(&host, &settings, LIMITS).unwrap();
    assert_eq!(host.read(DEFAULT_PATH), settings.to_string());
    let mut steps = host.state.take().faults.steps;
    steps.retain(|step| step.call == "apply a manifest");
    let host = fixture.host(Faults::plan(steps.last().unwrap(), Fault::KeepsFailing));
    fixture.upgrade(&host, &settings, LIMITS).unwrap_err();
    assert!(host.read(DEFAULT_PATH).contains("read"));
    let config = host.read("/etc/kubernetes/pki/apiserver/encryption.yaml");
    assert!(config.find("identity").unwrap() < config.find("secretbox").unwrap());
}

#[test]
fn a_wrong_address_is_refused_with_nothing_changed() {
    for role in [Role::Worker, Role::Controller] {
        let (fixture, other_cluster) = (Fixture::new(role), Site::start());
        for (changes, cause) in [
            (
                json!({ "master_address": WRONG_HOST }),
                "does not reach its API",
            ),
            (
                json!({ "cfssl": { "servers": [format!("{}/moved", fixture.site.url)] } }),
                "does not reach its signer",
            ),
            (
                json!({ "cfssl": { "servers": [other_cluster.url] } }),
                "does not reach its signer",
            ),
        ] {
            let host = fixture.host(Faults::default());
            let settings = fixture.settings(NEW_KUBERNETES, NEW_ETCD, changes);
            let (stage, message) = fixture.follow(&host, &settings, false);
            assert!(
                stage == Stage::Failed && message.starts_with("refused"),
                "{message}"
            );
            assert!(
                message.contains(cause) && host.state.borrow().has_pod,
                "{message}"
            );
            fixture.assert_old(&host);
        }
    }
}

#[test]
fn a_unit_that_the_user_changed_masked_or_removed_is_left_alone() {
    let fixture = Fixture::new(Role::Worker);
    for edit in [
        "echo Nice=5 >> $0",
        "ln -sf /dev/null $0",
        "mv $0 mine; ln -s mine $0",
        ": > $0",
        "rm $0",
    ] {
        let host = fixture.host(Faults::default());
        let shell = |script: &str| {
            let mut command = Command::new("sh");
            command.current_dir(host.path(units::FOLDER));
            command
                .args(["-c", script, units::RENEWAL.name])
                .output()
                .unwrap()
        };
        assert!(shell(edit).status.success());
        let inspect_unit = || shell("stat -c '%N %i %s' $0; cat $0");
        let before = inspect_unit();
        fixture
            .upgrade(&host, &fixture.new_settings(), LIMITS)
            .unwrap();
        assert_eq!(inspect_unit(), before, "{edit}");
    }
}
