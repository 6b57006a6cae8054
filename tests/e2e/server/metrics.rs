//! The metrics and the alert rules, checked by Prometheus's promtool.

use super::*;
use crate::support::{checkout, eventually, sandboxed};

const RULES: &str = "packaging/glowplug-server.rules.yml";

/// Checks the server's metrics with promtool, and that each of `samples` is a line of them.
#[track_caller]
pub(super) fn assert_metrics(sandbox: &Sandbox, samples: &[&str]) {
    sandbox.sh("curl -fs 127.0.0.1:8081/metrics > metrics; promtool check metrics < metrics");
    let metrics = sandbox.read("metrics");
    for sample in samples {
        let line = format!("\nglowplug_server_{sample}\n");
        assert!(metrics.contains(&line), "wanted {sample} in:\n{metrics}");
    }
}

#[test]
fn the_alerts_fire_when_they_should_and_only_then() {
    sandboxed(|sandbox| {
        sandbox.sh(&format!(
            "cd {}; promtool check rules --lint-fatal {RULES}; promtool test rules tests/alerts.yml
            for alert in $(grep -oP 'alert: \\K.*' {RULES}); do
                grep -q $alert tests/alerts.yml; grep -q $alert docs/reference/monitoring.md
            done",
            checkout()
        ));
    });
}

#[test]
fn every_metric_of_an_alert_exists_and_a_nodes_text_is_escaped() {
    sandboxed(|sandbox| {
        let recipient = sandbox.sh("age-keygen | age-keygen -y");
        let _server = start(
            sandbox,
            2,
            &format!("backups: {{to: backups, encrypt_to: {recipient}}}"),
        );
        let keys = [0, 1].map(enrolled);
        assert!(renews(&keys[1], 1));
        let _rollout = sandbox.start(
            "rollout",
            "glowplug-server --state state rollout w1 --reboot",
        );
        eventually("the rollout", || {
            sandbox.show("w1")["rollout"].is_string().then_some(())
        });
        tell(&keys[0], 0, json!({"etcd_health": "not_serving"}));
        let text = "a\\\"} 1\nforged 1";
        tell_health(
            &keys[1],
            1,
            json!({"is_ready": true, "address": "10.9.9.9", "versions": {"system": text}, "doctor_failure": {"check": text}}),
        );
        assert_metrics(
            sandbox,
            &[
                r#"machine_info{machine="w1",role="worker",address="10.9.9.9",system="a\\\"} 1 forged 1"} 1"#,
                r#"machine_doctor_failure{machine="w1",check="a\\\"} 1 forged 1"} 1"#,
                r#"machine_info{machine="w2",role="worker",address="10.1.0.3"} 1"#,
                r#"machine_etcd_state{machine="c1",state="not_serving"} 1"#,
                r#"machine_health{machine="w1",health="ready"} 1"#,
                r#"enrolled_machines{health="ready"} 1"#,
            ],
        );
        let (metrics, checkout) = (sandbox.read("metrics"), checkout());
        let named = sandbox.sh(&format!(
            r"grep -oP 'glowplug_server_\w+' {checkout}/{RULES}"
        ));
        for name in named.lines() {
            let mut sampled = metrics
                .lines()
                .filter_map(|line| line.split(['{', ' ']).next());
            assert!(sampled.any(|sampled| sampled == name), "{name}:\n{metrics}");
        }
        let manual = sandbox.read(&format!("{checkout}/docs/reference/monitoring.md"));
        for name in sandbox
            .sh(r"grep -oP 'TYPE glowplug_server_\K\w+' metrics")
            .lines()
        {
            assert!(
                manual.contains(&format!("`{name}`")),
                "the manual lacks {name}"
            );
        }
    });
}
