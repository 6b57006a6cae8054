//! What the server knows about each machine's health.

use std::time::{Duration, Instant};

use super::*;
use crate::controllers::{KUBECTL, soon, start_etcd, start_pod};
use crate::support::{eventually, sandboxed};

fn sql(sandbox: &Sandbox, statement: &str) -> String {
    sandbox.sh(&format!(
        "sqlite3 -cmd '.timeout 60000' state/state.db \"{statement}\""
    ))
}

fn poll(key: &Key, number: u16, boot_id: &str, health: Value) {
    let body =
        json!({ "standing": { "boot_id": boot_id }, "takes_orders": true, "health": health });
    let (status, response) = session(key, number).call("/v1/poll", &body).unwrap();
    assert_eq!(status, 200, "{response}");
}

/// Waits until `wait --ready` gives this reason for the machine.
#[track_caller]
fn await_reason(sandbox: &Sandbox, name: &str, reason: &str) {
    eventually(reason, || {
        let ran = sandbox.operate(&format!("wait --ready --timeout 0 {name}"));
        ran.stderr().contains(reason).then(|| ran.exits(1))
    });
}

fn stored_report(sandbox: &Sandbox, name: &str) -> Value {
    let query = "SELECT report FROM health_reports JOIN machines ON id = machine";
    serde_json::from_str(&sql(sandbox, &format!("{query} WHERE name = '{name}'"))).unwrap()
}

#[test]
fn a_real_node_reports_its_readiness_and_keeps_polling_while_the_api_hangs() {
    sandboxed(|sandbox| {
        let hosts = sandbox.start_hosts(&["c1", "w1"]);
        let [c1, w1] = hosts.first_chunk().unwrap();
        sandbox.write("cluster.yaml", format!("{HEAD}{HOSTS}"));
        let _server = sandbox.start_server("");
        for host in &hosts {
            configure(sandbox, host);
            host.sh("glowplug node");
        }
        await_reason(sandbox, "w1", "has not yet reported");
        let (_etcd, api) = (start_etcd(c1), start_pod(c1, "kube-apiserver"));
        let _balancer = w1.start("balance", "glowplug balance");
        let _follow = w1.start("follow", "glowplug follow");
        // The doctor's failure would take the place of the Node's own reason.
        let await_report = |text: &str| {
            eventually(text, || {
                let report = stored_report(sandbox, "w1");
                report.to_string().contains(text).then_some(report)
            })
        };
        soon(c1, &format!("{KUBECTL} get namespace kube-node-lease"));
        await_report("has not registered its Node");
        await_reason(sandbox, "w1", "containerd: /run/containerd/containerd.sock");

        let set_ready = |status: &str| {
            let patch = json!({ "status": {
                "conditions": [{ "type": "Ready", "status": status, "message": "no CNI" }],
                "addresses": [{ "type": "InternalIP", "address": "192.0.2.112" }],
                "nodeInfo": { "kubeletVersion": "v1.34.3" },
            } });
            c1.sh(&format!(
                "{KUBECTL} patch node w1.example.com --subresource status -p '{patch}'"
            ));
        };
        c1.sh(&format!(
            "{KUBECTL} create -f - <<< '{{apiVersion: v1, kind: Node, metadata: {{name: w1.example.com}}}}'"
        ));
        set_ready("False");
        await_report("its Node is not Ready: no CNI");
        set_ready("True");
        let ready = sandbox.operate("wait --ready --timeout 120 w1").succeeds();
        assert_eq!(ready.stdout(), "1 machine(s) ready\n");
        let report = stored_report(sandbox, "w1");
        assert_eq!(report["address"], "192.0.2.112");
        let versions = json!({
            "system": w1.sh(". /etc/os-release; echo $ID $VERSION_ID"),
            "kubelet": "v1.34.3",
            "glowplug": w1.sh("glowplug --version").strip_prefix("glowplug ").unwrap(),
        });
        assert_eq!(report["versions"], versions);
        (sandbox.operate("wait --ready --timeout 0")).fails(1, "1 of 2 machine(s) are not ready");

        // The server marks the machine as polling again at its next poll.
        sandbox.sh(&format!("kill -STOP {}", api.child.id()));
        eventually("the node to give up on the API", || {
            sql(sandbox, "UPDATE machines SET is_polling = 0");
            let started = Instant::now();
            eventually("a poll", || {
                (sql(sandbox, "SELECT sum(is_polling) FROM machines") == "1").then_some(())
            });
            assert!(started.elapsed() < Duration::from_secs(8));
            (stored_report(sandbox, "w1")["is_ready"] == false).then_some(())
        });
        sandbox.sh(&format!("kill -CONT {}", api.child.id()));
        sandbox.operate("wait --ready --timeout 120 w1").succeeds();
    });
}

#[test]
fn a_report_is_bounded_and_counts_only_for_its_own_machine_and_boot() {
    sandboxed(|sandbox| {
        let server = start(sandbox, 2, "");
        let keys = [0, 1, 2].map(enrolled);
        for number in [1, 2] {
            assert!(renews(&keys[usize::from(number)], number));
        }
        let wait = |name: &str| sandbox.operate(&format!("wait --ready --timeout 0 {name}"));
        poll(&keys[1], 1, "first", json!({ "is_ready": true }));
        wait("w1").succeeds();
        wait("w2").fails(1, "has not yet reported");

        // `follow` has restarted, and then the machine has.
        poll(&keys[1], 1, "first", json!({}));
        wait("w1").succeeds();
        poll(&keys[1], 1, "second", json!({}));
        wait("w1").fails(1, "has not yet reported");

        let reason = format!("\x1b[2Jline\nline{}", "x".repeat(20_000));
        poll(
            &keys[1],
            1,
            "second",
            json!({ "is_ready": false, "reason": reason }),
        );
        let printed = wait("w1").fails(1, "[2Jline linexx").stderr();
        assert!(
            !printed.contains('\x1b') && printed.len() < 2000,
            "{printed}"
        );

        // The first release reports nothing about its health.
        poll(&keys[2], 2, "first", Value::Null);
        wait("w2").fails(1, "too old to report its health");

        poll(&keys[1], 1, "second", json!({ "is_ready": true }));
        drop(server);
        wait("w1").fails(1, "the server is not hearing from it");
        let _server = sandbox.start_server("");
        wait("w1").fails(1, "the server is not hearing from it");
        poll(&keys[1], 1, "second", json!({ "is_ready": true }));
        wait("w1").succeeds();
    });
}

#[test]
fn idle_polls_write_nothing() {
    sandboxed(|sandbox| {
        let _server = start(sandbox, 10, "");
        let keys = Vec::from_iter((0..=10).map(enrolled));
        let poll_all = || {
            for (number, key) in (0..).zip(&keys) {
                poll(key, number, "first", json!({ "is_ready": true }));
            }
        };
        poll_all();
        sql(
            sandbox,
            "UPDATE machines SET heard_at = heard_at - 3600; PRAGMA wal_checkpoint(TRUNCATE)",
        );
        let machines = sql(sandbox, "SELECT * FROM machines");
        poll_all();
        poll_all();
        assert_eq!(sql(sandbox, "SELECT * FROM machines"), machines);
        // The server's heartbeat, which is one page, may fall into this time.
        let journal = sandbox.path("state/state.db-wal").metadata().unwrap();
        assert!(journal.len() < 2 * 4096, "{}", journal.len());
    });
}

#[test]
fn a_dry_run_names_the_machines_that_would_stop_the_rollout() {
    sandboxed(|sandbox| {
        let _server = start(sandbox, 3, "node_labels: [example.com/rack=old]");
        let keys = [0, 1, 2, 3].map(enrolled);
        poll(
            &keys[2],
            2,
            "first",
            json!({ "is_ready": false, "reason": "no CNI" }),
        );
        poll(&keys[3], 3, "first", json!({ "is_ready": true }));
        sandbox.edit_cluster("rack=old", "rack=new");
        let warnings = |names: &str| {
            let ran = sandbox.operate(&format!("rollout --dry-run {names}"));
            ran.succeeds().stderr()
        };
        // The server was down for most of this hour.
        sql(
            sandbox,
            "UPDATE machines SET heard_at = heard_at - 3600 WHERE name = 'w1'",
        );
        assert!(!warnings("").contains("w1"));
        sql(sandbox, "DELETE FROM downtimes");
        let printed = warnings("");
        assert!(
            printed.contains("would stop at w1, which is unreachable")
                && printed.contains("may stop at w2: no CNI")
                && !printed.contains("w3"),
            "{printed}"
        );
        assert!(!warnings("w3").contains("stop"));
    });
}
