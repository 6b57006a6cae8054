//! Backups, restores, lost state and old CAs.

use super::*;
use crate::support::sandboxed;

fn encryption_key(controller: &Key) -> Value {
    let (status, key) = session(controller, 0)
        .call("/v1/secrets/encryption.key", &Value::Null)
        .unwrap();
    assert_eq!(status, 200, "{key}");
    key
}

#[test]
fn a_new_cluster_encrypts_and_its_first_backup_has_the_key() {
    sandboxed(|sandbox| {
        let server = start(sandbox, 0, "encrypt_secrets: false");
        sandbox.operate("backup first").succeeds();
        sandbox.edit_cluster("encrypt_secrets: false", "");
        sandbox.sh("glowplug-server settings c1 --state state > node.yaml; ip address add 192.0.2.1 dev lo
            glowplug node --config node.yaml --root root --timeout 0 || glowplug-server approve c1 --state state
            glowplug node --config node.yaml --root root; grep encryption-provider-config root/etc/kubernetes/manifests/kube-apiserver.yaml");
        drop(server);

        sandbox.sh("rm -r state; glowplug-server restore first --state state");
        let _server = sandbox.start_server("");
        let controller = Key::generate();
        enrol(&controller, 0);
        sandbox.operate("approve c1").succeeds();
        let key = encryption_key(&controller);
        sandbox.sh(&format!(
            "grep -rF {} root/etc/kubernetes/pki/apiserver",
            key.as_str().unwrap().trim()
        ));
        // The backup cannot know that the cluster has had etcd since.
        assert_eq!(tell(&controller, 0, json!({"holds_etcd": false})), true);
    });
}

#[test]
fn a_restore_opens_no_window_and_revives_no_key() {
    sandboxed(|sandbox| {
        let server = start(sandbox, 3, "");
        let [retired, replaced, untouched] = [1, 2, 3].map(enrolled);
        sandbox.operate("backup saved").succeeds();
        sandbox.edit_cluster(&line(3), &[3, 4, 5, 6].map(line).concat());
        let [later, later_retired] = [4, 5].map(enrolled);
        sandbox.operate("retire w1 w5 --yes").succeeds();
        sandbox.operate("reinstall w2 w3 --yes").succeeds();
        boot_script(&mac(2));
        let replacement = enrolled(2);
        drop(server);

        sandbox.operate("restore saved").succeeds();
        let _server = sandbox.start_server("");
        assert!(renews(&untouched, 3) && boot_script(&mac(3)).contains("sanboot"));
        assert!(!renews(&replaced, 2) && !renews(&later, 4));
        for (key, number) in [(&retired, 1), (&later_retired, 5)] {
            refused(
                session(key, number).enrol(&domain(number)).unwrap(),
                "is retired",
            );
        }
        for number in [0, 6] {
            has(
                &enrol(&Key::generate(), number),
                "window for enrolment by address is closed",
            );
        }
        for (key, number) in [(&replacement, 2), (&later, 4)] {
            assert_eq!(enrol(key, number)["state"], "pending");
            sandbox.operate(&format!("approve w{number}")).succeeds();
            assert!(renews(key, number) && boot_script(&mac(number)).contains("sanboot"));
        }
    });
}

#[test]
fn a_restore_does_not_retire_a_new_machine_with_an_old_name() {
    sandboxed(|sandbox| {
        let server = start(sandbox, 2, "");
        let old = enrolled(1);
        sandbox.operate("backup saved").succeeds();
        sandbox.operate("retire w1 --yes").succeeds();
        sandbox.edit_cluster(&line(1), "");
        sandbox.edit_cluster(&line(2), &(line(1).replace(&mac(1), &mac(9)) + &line(2)));
        let new = enrolled(1);
        drop(server);
        sandbox.operate("restore saved").succeeds();
        let _server = sandbox.start_server("");
        assert_eq!(enrol(&new, 1)["state"], "pending");
        sandbox.operate("approve w1").succeeds();
        assert!(renews(&new, 1) && !renews(&old, 1));
    });
}

#[test]
fn a_backup_replaces_only_an_earlier_backup_of_the_same_cluster() {
    sandboxed(|sandbox| {
        let server = start(sandbox, 1, "");
        sandbox.sh("mkdir safe; touch safe/nightly");
        sandbox.operate("backup safe/nightly").succeeds();
        sandbox.run("strace -o /dev/null -e inject=rename,renameat,renameat2:signal=KILL glowplug-server backup safe/nightly --state state; true").exits(137);
        assert_eq!(sandbox.sh("ls -A safe | wc -l"), "2");
        sandbox.operate("backup safe/nightly").succeeds();
        assert_eq!(sandbox.sh("ls -A safe"), "nightly");
        drop(server);

        sandbox.sh("cp -r state copy; cp safe/nightly expected");
        sandbox
            .operate("backup copy/state.db")
            .refused_for("is not a backup");
        sandbox.sh("rm -r state");
        let server = sandbox.start_server("");
        sandbox
            .operate("backup safe/nightly")
            .refused_for("different CAs");
        sandbox.sh("cmp expected safe/nightly");
        enrolled(1);
        drop(server);
        sandbox
            .operate("restore safe/nightly")
            .refused_for("w1 could no longer renew");
    });
}

#[test]
fn a_lost_database_is_no_new_cluster_and_a_full_disk_is_no_damage() {
    sandboxed(|sandbox| {
        sandbox.sh("mkdir state; mount -t tmpfs -o size=64m tmpfs state");
        let server = start(sandbox, 0, "");
        sandbox.operate("backup saved").succeeds();
        drop(server);
        for loss in [
            "rm -f state/state.db-*; : > state/state.db",
            "rm state/state.db*",
        ] {
            sandbox.sh(loss);
            sandbox
                .operate("run cluster.yaml")
                .refused_for("restore a backup");
        }
        sandbox.operate("restore saved").succeeds();
        drop(sandbox.start_server(""));
        sandbox.operate("machines").succeeds();

        sandbox.run("cat /dev/zero > state/filler").exits(1);
        for command in ["run cluster.yaml", "retire c1 --yes"] {
            let message = sandbox.operate(command).refused_for("full").stderr();
            assert!(!message.contains("damaged"), "{message}");
        }
        sandbox.sh("umount state");
    });
}

#[test]
fn reissue_lengthens_every_ca() {
    sandboxed(|sandbox| {
        let ends = || {
            let _server = sandbox.start_server("");
            let metrics = sandbox.sh(
                "curl -s 127.0.0.1:8081/metrics | grep ^glowplug_server_ca_expiry | cut -d' ' -f2",
            );
            Vec::from_iter(metrics.lines().map(|end| end.parse::<i64>().unwrap()))
        };
        list(sandbox, 0, "");
        let (before, settings) = (ends(), sandbox.operate("settings c1").stdout());
        sandbox.operate("reissue").succeeds();
        let gains = Vec::from_iter(
            ends()
                .iter()
                .zip(before)
                .map(|(new, old)| (new - old) / 86_400),
        );
        assert_eq!(gains, [3650; 3]);
        assert_eq!(sandbox.operate("settings c1").stdout(), settings);
    });
}
