//! Upgrades that change the system's config or its release.

use glowplug_cluster::turn::{OsRelease, Turn};

use super::fake_host::SYSTEM_FILE;
use super::updater::{BARRIER, CA_PATH, UNBOOTABLE, Updater};
use super::*;

const FLATCAR: [&str; 2] = ["9999.0.0", "9999.0.1"];
const COREOS: [&str; 2] = ["42.20250929.3.0", "44.20260707.3.1"];
const EMPTY_CONFIG: &str = r#"{"ignition": {"version": "3.3.0"}}"#;

fn with_file(path: &str, contents: &str) -> Turn {
    let file = json!({ "path": path, "contents": { "source": format!("data:,{contents}") } });
    let config = json!({ "ignition": { "version": "3.3.0" }, "storage": { "files": [file] } });
    Turn {
        order: Some("1".into()),
        ignition: Some(config.to_string()),
        previous_ignition: Some(EMPTY_CONFIG.into()),
        ..Turn::default()
    }
}

/// Returns a worker that runs the first of `releases`, and whose turn moves it to the second.
fn fixture(releases: [&str; 2], system_file: &str) -> Fixture {
    let (mut fixture, is_coreos) = (Fixture::new(Role::Worker), releases[0] == COREOS[0]);
    fixture.state.updater = Updater::running(is_coreos, releases[0]);
    fixture
        .state
        .updater
        .boot(&fixture.folder.path().join("old"));
    fixture.state.turn = Turn {
        release: Some(OsRelease {
            version: releases[1].into(),
            cached: Vec::from_iter(is_coreos.then(|| "barriers".into())),
        }),
        ..with_file(SYSTEM_FILE, system_file)
    };
    fixture
}

/// Returns the running release, which must also be the one that the next boot starts.
#[track_caller]
fn release(host: &FakeHost, context: &str) -> String {
    let updater = &host.state.borrow().updater;
    assert_eq!(updater.next, updater.booted, "{context}");
    updater.releases[updater.booted].clone()
}

/// Runs the unit that confirms a trial, for as long as a boot would start it. A failed trial's
/// message would then stay, for the rollout that may still ask.
fn finish_trial(host: &FakeHost) {
    for _boot in 0..4 {
        if host.path(&units::CONFIRM.path()).exists() {
            let _ = faults::survive(|| crate::upgrade::confirm(host, None, &host.options));
            host.boot();
        }
    }
    crate::upgrade::trial::forget(&host.options.root).unwrap();
}

#[test]
fn a_new_release_shares_its_reboot_with_the_kubelet_whichever_step_fails() {
    let fixture = fixture(FLATCAR, "new");
    let (host, settings) = (fixture.host(Faults::default()), fixture.new_settings());
    let (stage, message) = fixture.follow(&host, &settings, false);
    assert!(stage == Stage::Done, "{message}");
    assert_eq!(host.state.borrow().boot_count, fixture.state.boot_count + 1);
    assert_eq!(
        [SYSTEM_FILE, "/opt/bin/kubelet"].map(|path| host.read(path)),
        ["new", NEW_KUBERNETES]
    );
    let new_files = files_of(&host);
    let steps = host.state.take().faults.steps;
    let position = |call: &str| {
        steps
            .iter()
            .position(|step| step.call.starts_with(call))
            .unwrap()
    };
    assert!(position("flatcar-update") < position("evict"));

    for (faults, trial) in trials(&steps) {
        let host = fixture.host(faults);
        let (stage, message) = fixture.follow(&host, &settings, false);
        let context = format!("{trial}: {message}");
        finish_trial(&host);
        let is_new = fixture.assert_consistent(&host, &new_files, &context);
        assert_eq!(
            release(&host, &context),
            FLATCAR[usize::from(is_new)],
            "{context}"
        );
        assert!(
            if stage == Stage::Done {
                is_new
            } else {
                trial.contains("Fail")
            },
            "{context}"
        );
    }
}

#[test]
fn a_node_that_is_unhealthy_after_the_reboot_gets_its_old_release_and_files_back() {
    for releases in [FLATCAR, COREOS] {
        let fixture = fixture(releases, UNREADY_FLAG);
        let (host, settings) = (fixture.host(Faults::default()), fixture.new_settings());
        let (stage, message) = fixture.follow(&host, &settings, false);
        assert!(
            stage == Stage::Failed
                && message.contains("not ready")
                && message.ends_with(ROLLED_BACK),
            "{message}"
        );
        let crashes = trials(&host.state.take().faults.steps).collect::<Vec<_>>();
        for (faults, trial) in crashes
            .into_iter()
            .filter(|(_, trial)| !trial.contains("Keeps"))
        {
            let host = fixture.host(faults);
            let (stage, message) = fixture.follow(&host, &settings, false);
            let context = format!("{trial}: {message}");
            assert!(stage == Stage::Failed, "{context}");
            finish_trial(&host);
            fixture.assert_consistent(&host, &Files::new(), &context);
            assert_eq!(release(&host, &context), releases[0]);
        }
    }
}

#[test]
fn a_release_that_does_not_boot_fails_the_turn() {
    let fixture = fixture([FLATCAR[0], UNBOOTABLE], "new");
    let host = fixture.host(Faults::default());
    let (stage, message) = fixture.follow(&host, &fixture.new_settings(), false);
    assert!(
        stage == Stage::Failed && message.contains("runs 9999.0.0, and not"),
        "{message}"
    );
    finish_trial(&host);
    fixture.assert_old(&host);
}

#[test]
fn fedora_coreos_stops_at_each_barrier() {
    let fixture = fixture(COREOS, "new");
    let host = fixture.host(Faults::default());
    let (stage, message) = fixture.follow(&host, &fixture.new_settings(), false);
    assert!(stage == Stage::Done, "{message}");
    assert_eq!(
        host.state.borrow().updater.releases,
        [COREOS[0], BARRIER, COREOS[1]]
    );
    assert_eq!(release(&host, ""), COREOS[1]);
}

#[test]
fn the_trust_store_and_the_labels_follow_the_files_over_a_reboot_and_its_rollback() {
    for (system_file, is_kept) in [("new", true), (UNREADY_FLAG, false)] {
        let mut fixture = fixture(COREOS, system_file);
        let mut config: Value = fixture.state.turn.ignition.take().unwrap().parse().unwrap();
        let listed = config["storage"]["files"].as_array_mut().unwrap();
        listed.push(json!({ "path": CA_PATH, "contents": { "source": "data:,ca" } }));
        fixture.state.turn.ignition = Some(config.to_string());
        let host = fixture.host(Faults::default());
        for program in ["/usr/bin/update-ca-trust", "/usr/sbin/restorecon"] {
            files::replace(&host.path(program), b"", 0o755).unwrap();
        }
        let (stage, message) = fixture.follow(&host, &fixture.new_settings(), false);
        assert_eq!(stage == Stage::Done, is_kept, "{message}");
        let updater = &host.state.borrow().updater;
        assert_eq!(updater.trusts_ca, is_kept);
        let count = |path| {
            updater
                .relabelled
                .iter()
                .filter(|done| *done == path)
                .count()
        };
        let expected = if is_kept { 1 } else { 2 };
        assert_eq!([CA_PATH, "/etc/pki"].map(count), [expected; 2]);
    }
}

#[test]
fn a_unit_that_fails_is_rolled_back_and_an_unplanned_reboot_is_refused() {
    let mut fixture = Fixture::new(Role::Worker);
    let unplanned = Turn {
        forbids_reboot: true,
        ..with_file(SYSTEM_FILE, "new")
    };
    for (turn, cause) in [
        (
            with_file("/etc/systemd/system/a.service", "/bin/false"),
            "a.service has failed",
        ),
        (unplanned, "with --reboot"),
    ] {
        fixture.state.turn = turn;
        let host = fixture.host(Faults::default());
        let (stage, message) = fixture.follow(&host, &fixture.old_settings(), false);
        assert!(
            stage == Stage::Failed && message.contains(cause),
            "{message}"
        );
        assert!(host.state.borrow().has_pod);
        fixture.assert_old(&host);
    }
}
