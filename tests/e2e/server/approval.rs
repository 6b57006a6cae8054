//! The default admission: an operator approves keys, one by one or all at once.

use super::*;
use crate::support::{eventually, sandboxed};

fn start_with_approval(sandbox: &Sandbox, workers: u16) -> Daemon {
    list(sandbox, workers, "");
    sandbox.sh("sed -i /^admission/d cluster.yaml");
    sandbox.start_server("")
}

fn pending(number: u16) -> Key {
    let key = Key::generate();
    assert_eq!(enrol(&key, number)["state"], "pending");
    key
}

fn states(sandbox: &Sandbox) -> String {
    let rows = sandbox.ask_server("machines");
    let states = rows
        .as_array()
        .unwrap()
        .iter()
        .map(|row| row["state"].as_str().unwrap());
    Vec::from_iter(states).join(" ")
}

#[test]
fn approve_all_admits_only_a_sole_claimant_from_the_machines_address() {
    sandboxed(|sandbox| {
        let _server = start_with_approval(sandbox, 4);
        let controller = pending(0);
        let secret = || {
            session(&controller, 0)
                .call("/v1/secrets/signing-key.pem", &Value::Null)
                .unwrap()
        };
        refused(secret(), "not been admitted");
        let _contested = [pending(1), pending(1)];
        session(&Key::generate(), 3).enrol(&domain(2)).unwrap();
        pending(3);

        let warnings = sandbox.operate("approve --all").succeeds().stderr();
        assert!(warnings.contains("w1: 2 keys claim it"), "{warnings}");
        assert!(
            warnings.contains("w2: its key comes from 10.1.0.4"),
            "{warnings}"
        );
        assert_eq!(
            states(sandbox),
            "enrolled pending pending enrolled expected"
        );
        assert_eq!(secret().0, 200);

        // Several names are approved together or not at all.
        pending(4);
        sandbox.operate("approve w4 w1").refused_for("several keys");
        assert_eq!(sandbox.show("w4")["state"], "pending");
        sandbox.operate("approve w4 w2").succeeds();
        assert_eq!(
            states(sandbox),
            "enrolled pending enrolled enrolled enrolled"
        );
    });
}

#[test]
fn a_named_key_replaces_another_and_nothing_is_erased() {
    sandboxed(|sandbox| {
        let _server = start(sandbox, 1, "");
        let (old, new) = (enrolled(1), pending(1));
        sandbox.operate("approve --all").succeeds();
        assert!(renews(&old, 1) && !renews(&new, 1));
        sandbox
            .operate(&format!("approve w1 --key {}", new.fingerprint))
            .succeeds();
        assert!(renews(&new, 1) && !renews(&old, 1));
        assert!(boot_script(&mac(1)).contains("sanboot"));
    });
}

#[test]
fn wait_asks_once_on_a_terminal_and_ends_when_there_are_certificates() {
    sandboxed(|sandbox| {
        let _server = start_with_approval(sandbox, 3);
        let keys = [pending(1), pending(2)];
        let _contested = [pending(3), pending(3)];
        sandbox
            .operate("wait w1 w2 --timeout 3 <<< y")
            .fails(1, "w1: pending");

        let mut wait =
            sandbox.start_on_terminal("wait", "glowplug-server wait w1 w2 --state state");
        let question = eventually("the question", || {
            let log = sandbox.read("wait.log");
            Some(
                log.split_once("waiting for approval")?
                    .1
                    .split_once("[y/N]")?
                    .0
                    .to_owned(),
            )
        });
        for (key, number) in keys.iter().zip(1..) {
            let shown = format!("{}  {}", address(number), key.fingerprint);
            assert!(question.contains(&shown), "{question}");
        }
        sandbox.type_into("wait", "y");
        eventually("the approval", || {
            (states(sandbox) == "expected enrolled enrolled pending").then_some(())
        });
        sandbox
            .operate("wait w1 --timeout 0")
            .fails(1, "no certificates yet");
        assert!(renews(&keys[0], 1) && renews(&keys[1], 2));
        assert!(eventually("wait", || wait.child.try_wait().unwrap()).success());
        assert_eq!(sandbox.read("wait.log").matches("[y/N]").count(), 1);

        // A node whose first run fails stores none of the certificates that were signed for it.
        let run = |error: Value| {
            session(&keys[0], 1)
                .call("/v1/run", &json!({ "error": error }))
                .unwrap()
        };
        run("no such name".into());
        sandbox
            .operate("wait w1 --timeout 0")
            .fails(1, "no such name");
        run(Value::Null);
        sandbox.operate("wait w1 --timeout 0").succeeds();
    });
}

#[test]
fn an_approved_machines_tpm_admits_it_after_a_reinstall() {
    sandboxed(|sandbox| {
        // Before the server signs for a worker, it looks up the controller's name too.
        let hosts = sandbox.start_hosts(&["w1", "c1"]);
        let [(_own, digest), (_other, _)] =
            ["own", "other"].map(|name| sandbox.start_tpm(name, "ecc"));
        sandbox.write(
            "cluster.yaml",
            format!("{HEAD}{HOSTS}").replace("admission: address\n", ""),
        );
        let _server = sandbox.start_server("");
        configure(sandbox, &hosts[0]);
        let node = |tpm: &str| {
            hosts[0].run(&format!(
                "sed \"s|^server:|&\\n  tpm: $PWD/{tpm}.sock|\" /etc/glowplug/node.yaml > tpm.yaml; glowplug node --config tpm.yaml --timeout 2"
            ))
        };
        let reinstall = || {
            sandbox.operate("reinstall w1 --yes").succeeds();
            assert!(boot_script("52:54:00:00:00:01").contains("install-id"));
            hosts[0].sh("rm -rf /var/lib/glowplug /etc/kubernetes");
        };
        node("own").refused_for("it needs your approval");
        sandbox.operate("approve --all").succeeds();
        node("own").succeeds();
        assert_eq!(sandbox.show("w1")["remembered_tpm"], digest);

        reinstall();
        node("other").refused_for("its TPM is another one");
        sandbox.operate("approve --all").succeeds();
        assert_eq!(sandbox.show("w1")["state"], "pending");
        node("own").succeeds();
        assert_eq!(sandbox.show("w1")["key"]["reason"], "by its TPM");

        // A stolen machine takes its TPM with it.
        sandbox.operate("retire w1 --yes").succeeds();
        reinstall();
        node("own").refused_for("it needs your approval");
    });
}

#[test]
fn a_waiting_node_hears_of_its_own_approval_in_the_same_request() {
    sandboxed(|sandbox| {
        let _server = start_with_approval(sandbox, 2);
        let (approved, other) = (pending(1), pending(2));
        let wait = |key: &Key, number: u16, milliseconds: u64| {
            let request = json!({"node_name": domain(number), "milliseconds": milliseconds});
            let answer = session(key, number).call("/v1/await-approval", &request);
            answer.unwrap().1
        };
        assert_eq!(wait(&approved, 1, 0), false);
        let _approval = sandbox.start(
            "approve",
            "sh -c 'sleep 0.3; glowplug-server --state state approve w1'",
        );
        assert_eq!(wait(&approved, 1, u64::MAX), true);
        assert_eq!(wait(&approved, 2, 100), false);
        assert_eq!(wait(&other, 2, 100), false);
        assert_eq!(wait(&other, 1, 100), false);
    });
}
