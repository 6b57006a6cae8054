//! The state that release 650c61d stored, in schema 3. The archive is never regenerated. The keys
//! in it protect nothing.
//!
//! c1 and w1 are enrolled, w2 is retired, w3 was due for a reinstall, w4 has a pending key, and w5 has
//! never been seen. NAME.json is what `show` printed, and NAME.yaml what `settings` did.

use std::collections::BTreeSet;

use super::*;
use crate::support::configs::with_readable_ssh_key;
use crate::support::{checkout, sandboxed};

fn assert_whole(sandbox: &Sandbox) {
    let _server = sandbox.start_server("");
    for name in ["c1", "w1", "w2", "w3", "w4", "w5"] {
        let stored: Value = serde_json::from_str(&sandbox.read(&format!("{name}.json"))).unwrap();
        let shown = sandbox.show(name);
        for key in ["key", "certificates", "hardware", "log"] {
            assert_eq!(shown[key], stored[key], "{key} of {name}");
        }
        assert_eq!(
            shown["needs_reinstall"], stored["needs_reinstall"],
            "{name}"
        );
        let events = |of: &Value| of["events"].as_array().unwrap().clone();
        assert!(
            events(&stored)
                .iter()
                .all(|event| events(&shown).contains(event)),
            "{name}"
        );
        // That release did not tell workers the cluster's ranges, or any node the controllers.
        let ranges = if name == "c1" {
            ""
        } else {
            "service_cidr: 10.3.0.0/16\npod_cidr: 10.2.0.0/16\n"
        };
        let lines = |text: String| BTreeSet::from_iter(text.lines().map(str::to_owned));
        assert_eq!(
            lines(sandbox.operate(&format!("settings {name}")).stdout()),
            lines(
                sandbox
                    .read(&format!("{name}.yaml"))
                    .replace("master_address: c1.example.com:6443\n", "")
                    + ranges
                    + "api_backends:\n- 10.1.0.1:6443\n"
            )
        );
    }
    assert_eq!(sandbox.show("w2")["state"], "retired");
    // The default admission has changed since that release, which must not cost any machine its
    // key.
    for (name, number) in [("c1", 0), ("w1", 1)] {
        assert_eq!(sandbox.show(name)["behind"][0], "api_backends");
        assert!(renews(&machine_key(sandbox, name), number));
    }
    // The SSH key is the only edit of the cluster file.
    has(
        &sandbox.operate("rollout --dry-run").stdout().into(),
        "ssh_authorized_key (files only)",
    );
    sandbox
        .operate("reinstall c1 --yes")
        .refused_for("last copy");
    // The reinstall lapsed long ago.
    assert!(boot_script(&mac(3)).contains("sanboot"));
    sandbox.operate("reinstall w3 --cancel").succeeds();
    assert!(renews(&machine_key(sandbox, "w3"), 3));
    assert_eq!(enrol(&machine_key(sandbox, "w4"), 4)["state"], "pending");
    sandbox.operate("approve --all").succeeds();
    assert_eq!(sandbox.show("w4")["state"], "enrolled");
    assert!(boot_script(&mac(5)).contains("glowplug.first-install"));
    let secret =
        session(&machine_key(sandbox, "c1"), 0).call("/v1/secrets/signing-key.pem", &Value::Null);
    assert_eq!(secret.unwrap().1, sandbox.read("signing-key.pem"));
}

fn machine_key(sandbox: &Sandbox, name: &str) -> Key {
    Key::of(&rcgen::KeyPair::from_pem(&sandbox.read(&format!("{name}-key.pem"))).unwrap())
}

fn unpack(sandbox: &Sandbox) {
    sandbox.sh(&format!(
        "tar -xf {}/tests/data/server-3.tar.gz; ip route add local 10.1.0.0/16 dev lo",
        checkout()
    ));
    sandbox.write(
        "cluster.yaml",
        with_readable_ssh_key(&sandbox.read("cluster.yaml")),
    );
}

#[test]
fn its_state_folder_opens_whole() {
    sandboxed(|sandbox| {
        unpack(sandbox);
        sandbox.operate("backup before-upgrade").succeeds();
        assert_eq!(
            sandbox.sh("tar -xf before-upgrade state.db; sqlite3 state.db 'pragma user_version'"),
            "3"
        );
        assert_whole(sandbox);
    });
}

#[test]
fn its_nodes_can_keep_a_load_balancer_but_not_change_the_issuer_before_a_rollout() {
    sandboxed(|sandbox| {
        unpack(sandbox);
        let _server = sandbox.start_server("");
        sandbox.edit_cluster(
            "api_servers:",
            "master_address: c1.example.com\napi_servers:",
        );
        sandbox.operate("rollout --dry-run").succeeds();
        let issuer = "service_account_issuer: https://new.example.com\napi_servers:";
        sandbox.edit_cluster("api_servers:", issuer);
        sandbox
            .operate("rollout --dry-run")
            .refused_for("does not know the current service_account_issuer");
    });
}

#[test]
fn its_backup_opens_whole_over_its_state_or_in_an_empty_folder() {
    for before in ["true", "rm -r state"] {
        sandboxed(|sandbox| {
            unpack(sandbox);
            sandbox.sh(&format!(
                "{before}; glowplug-server restore backup --state state"
            ));
            assert_whole(sandbox);
            sandbox.operate("backup backup").succeeds();
        });
    }
}
