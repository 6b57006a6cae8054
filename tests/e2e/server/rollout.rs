//! The server's side of a rollout, with simulated nodes. vm-tests/years.rs has real ones.

use serde_json::{Value, json};

use super::{domain, enrolled, has, session, start};
use crate::support::client::Key;
use crate::support::{Sandbox, eventually, sandboxed};

const VERSION: &str = "kubernetes_version: v1.33.4";

/// Returns the node's order, if it has one.
pub(super) fn poll(key: &Key, number: u16, progress: Value) -> Value {
    let body =
        json!({ "standing": { "boot_id": "first" }, "takes_orders": true, "progress": progress });
    let (status, mut response) = session(key, number).call("/v1/poll", &body).unwrap();
    assert_eq!(status, 200, "{response}");
    response["order"].take()
}

pub(super) fn finish(key: &Key, number: u16, order: &Value, stage: &str) {
    poll(
        key,
        number,
        json!({ "order": order["id"], "stage": stage, "text": "its last words" }),
    );
}

/// Edits the cluster file without waiting for the server, because the next command does that.
fn edit(sandbox: &Sandbox, old: &str, new: &str) {
    sandbox.write(
        "cluster.yaml",
        sandbox.read("cluster.yaml").replace(old, new),
    );
}

#[test]
fn an_edit_shows_what_is_behind_and_what_cannot_be_done() {
    sandboxed(|sandbox| {
        let _server = start(sandbox, 2, VERSION);
        let _keys = [enrolled(0), enrolled(1)];
        let plan = || sandbox.operate("rollout --dry-run");
        assert_eq!(plan().succeeds().stdout(), "nothing to roll out\n");
        for (new, cause) in [
            ("kubernetes_version: v1.35.0", "skips a minor version"),
            ("kubernetes_version: v1.33.3", "downgrade"),
            (
                &format!("{VERSION}\npod_cidr: 10.4.0.0/16"),
                "pod_cidr cannot change",
            ),
            (
                &format!("{VERSION}\nnetworking: cilium"),
                "networking cannot change",
            ),
            ("kubernetes_version: soon", "fix the cluster file"),
        ] {
            edit(sandbox, VERSION, new);
            sandbox.operate("rollout").refused_for(cause);
            edit(sandbox, new, VERSION);
        }
        edit(
            sandbox,
            VERSION,
            &format!(
                "{VERSION}\nextra_args: {{etcd: {{log-level: warn}}}}\ninstall_disk: /dev/sdb"
            ),
        );
        assert_eq!(
            plan().succeeds().stdout(),
            "c1: extra_args\nc1: needs reinstall for install_disk, which a rollout cannot change\n\
             w1: needs reinstall for install_disk, which a rollout cannot change\n"
        );
        let rows = sandbox.ask_server("machines");
        assert_eq!(
            [0, 1, 2].map(|index| rows[index]["behind"].clone()),
            [json!(["extra_args"]), json!([]), json!([])]
        );
        sandbox.operate("rollout w2").refused_for("not enrolled");
        edit(sandbox, "v1.33.4", "v1.34.3");
        sandbox
            .operate("rollout w1")
            .refused_for("controllers first");
        has(
            &plan().stdout().into(),
            "w1: kubernetes_version v1.33.4 to v1.34.3",
        );
        // A file that names no version gets the one that the cluster runs, not the one that was
        // last typed.
        edit(sandbox, "kubernetes_version: v1.34.3", "");
        assert!(!plan().succeeds().stdout().contains("kubernetes_version"));
        has(&sandbox.operate("settings w2").stdout().into(), VERSION);
    });
}

#[test]
fn machines_take_turns_across_a_restart_until_one_fails() {
    sandboxed(|sandbox| {
        let server = start(sandbox, 2, VERSION);
        let keys = [0, 1, 2].map(enrolled);
        let order_of = |number: u16| poll(&keys[usize::from(number)], number, Value::Null);
        edit(sandbox, "v1.33.4", "v1.34.3");
        let command = sandbox.start("rollout", "glowplug-server --state state rollout --reboot");
        eventually("the plan", || {
            sandbox.read("rollout.log").contains("w2: ").then_some(())
        });
        sandbox
            .operate("rollout")
            .refused_for("a rollout is running");
        drop((command, server));
        // The rollout continues with the file as it was when the rollout was checked.
        edit(sandbox, "v1.34.3", "v1.36.0");
        let _server = sandbox.start_server("");

        assert_eq!(order_of(1), Value::Null);
        let order = order_of(0);
        has(&order["settings"], "kubernetes_version: v1.34.3");
        assert_eq!(order["reboot_from"], "first");
        has(
            &order["glowplug"]["hash"],
            &sandbox.sh("sha256sum < own/glowplug")[..64],
        );
        // No machine can end another machine's step.
        finish(&keys[1], 1, &order, "done");
        assert_eq!(order_of(0)["id"], order["id"]);
        finish(&keys[0], 0, &order, "done");
        let order = order_of(1);
        has(&order["settings"], &domain(1));
        finish(&keys[1], 1, &order, "failed");
        assert_eq!(order_of(2), Value::Null);
        sandbox
            .operate("rollout --watch")
            .fails(1, "stopped at w1, with 1 of 3 step(s) done: its last words");
        let unknown_key_response = session(&Key::generate(), 1).call("/v1/poll", &json!({}));
        assert_eq!(unknown_key_response.unwrap().0, 403);
    });
}

#[test]
fn a_cancel_a_retirement_and_a_restore_each_end_a_rollout() {
    sandboxed(|sandbox| {
        let mut server = Some(start(sandbox, 1, ""));
        let _keys = [enrolled(0), enrolled(1)];
        for (ending, cause) in [
            (
                "backup saved; glowplug-server --state state rollout --cancel",
                "cancelled",
            ),
            ("retire w1 --yes", "no longer enrolled"),
        ] {
            let _command = sandbox.start(
                &cause[..2],
                "glowplug-server --state state rollout w1 --reboot",
            );
            eventually("the rollout", || {
                let running =
                    sandbox.run("timeout 1 glowplug-server --state state rollout --watch");
                (running.output.status.code() == Some(124)).then_some(())
            });
            sandbox.operate(ending).succeeds();
            sandbox.operate("rollout --watch").fails(1, cause);
        }
        drop(server.take());
        sandbox.operate("restore saved").succeeds();
        sandbox.operate("rollout --watch").fails(1, "cancelled");
    });
}
