//! What the guard refuses: a reinstall, a retirement or an install that would harm the cluster.

use super::*;
use crate::support::{eventually, sandboxed};

fn is_erased(number: u16) -> bool {
    boot_script(&mac(number)).contains("install-id")
}

fn members(numbers: &[u16]) -> Vec<Key> {
    let member = |&number: &u16| {
        let key = enrolled(number);
        tell(&key, number, json!({"holds_etcd": true}));
        key
    };
    numbers.iter().map(member).collect()
}

#[test]
fn etcd_keeps_its_quorum_and_its_last_copy_without_the_override() {
    sandboxed(|sandbox| {
        let _server = start_three_controllers(sandbox, 0, "");
        let keys = members(&CONTROLLERS);
        sandbox
            .operate("reinstall c1 c2 --yes")
            .refused_for("lose its quorum");
        sandbox
            .operate("retire c1 c2 c3 --yes")
            .refused_for("last copy");
        assert!(!is_erased(0) && renews(&keys[0], 0));

        sandbox.operate("reinstall c1 --yes").succeeds();
        for command in ["reinstall c2 --yes", "retire c2 --yes"] {
            sandbox
                .operate(command)
                .refused_for("c1 is due for a reinstall");
        }
        assert!(is_erased(0));
        let new_key = enrolled(0);
        assert_eq!(tell(&new_key, 0, json!({"holds_etcd": false})), true);
        sandbox
            .operate("reinstall c2 --yes")
            .refused_for("c1 has not rejoined etcd");
        tell(&new_key, 0, json!({"holds_etcd": true}));
        sandbox.operate("reinstall c2 --yes").succeeds();

        sandbox
            .operate("reinstall c1 c3 --yes")
            .refused_for("--allow-quorum-loss");
        sandbox
            .operate("reinstall c1 c3 --yes --allow-quorum-loss")
            .succeeds();
        // Even with every controller new, none starts an empty etcd.
        assert!(CONTROLLERS.map(is_erased) == [true; 3]);
        for (key, number) in CONTROLLERS.map(enrolled).iter().zip(CONTROLLERS) {
            assert_eq!(tell(key, number, json!({"holds_etcd": false})), true);
        }
        has(&sandbox.show("c1")["detail"], "glowplug etcd join --new");
    });
}

#[test]
fn the_quorum_is_counted_as_etcd_counts_it_and_again_at_the_erase() {
    sandboxed(|sandbox| {
        let _server = start_three_controllers(sandbox, 0, "");
        let keys = members(&CONTROLLERS);
        let says = |health: Value| {
            tell(
                &keys[1],
                CONTROLLERS[1],
                json!({"holds_etcd": true, "etcd_health": health}),
            )
        };
        says(json!({"serving": {"voters": 4}}));
        sandbox
            .operate("reinstall c1 --yes")
            .refused_for("still counts a controller that is gone");
        says(json!({"alarm": "NOSPACE"}));
        sandbox
            .operate("reinstall c1 --yes")
            .refused_for("c2 reports etcd's NOSPACE alarm");
        says(json!({"serving": {"voters": 3}}));
        sandbox.operate("reinstall c1 --yes").succeeds();

        says(json!("not_serving"));
        let script = boot_script(&mac(0));
        assert!(
            script.contains("c2 reports that its etcd is not serving")
                && script.contains("sanboot"),
            "{script}"
        );
        sandbox
            .operate("reinstall c1 --yes --allow-quorum-loss")
            .succeeds();
        assert!(is_erased(0));
    });
}

#[test]
fn the_override_waives_only_the_quorum() {
    sandboxed(|sandbox| {
        let version = "kubernetes_version: v1.34.3";
        let _server = start(sandbox, 1, version);
        let _keys = (members(&[0]), enrolled(1));
        for (edit, cause) in [
            (
                "kubernetes_version: v1.32.1",
                "does not support the kubelet of w1",
            ),
            (
                "kubernetes_version: v1.34.3\npod_cidr: 10.4.0.0/16",
                "pod_cidr cannot change",
            ),
        ] {
            sandbox.edit_cluster(version, edit);
            sandbox
                .operate("reinstall c1 --yes --allow-quorum-loss")
                .refused_for(cause);
            sandbox
                .operate("reinstall c1 w1 --yes --allow-quorum-loss")
                .succeeds();
            assert!(is_erased(0) && is_erased(1));
            sandbox.operate("reinstall c1 w1 --cancel").succeeds();
            sandbox.edit_cluster(edit, version);
        }
    });
}

#[test]
fn no_cancel_or_enrolment_moves_a_machine_to_other_hardware() {
    sandboxed(|sandbox| {
        let _server = start(sandbox, 4, "");
        let swap = |first: u16, second: u16| {
            let file = sandbox.read("cluster.yaml");
            let swapped = file
                .replace(&mac(first), "x:x")
                .replace(&mac(second), &mac(first))
                .replace("x:x", &mac(second));
            sandbox.edit_cluster(&file, &swapped);
        };
        let keys = [1, 2].map(enrolled);
        swap(1, 2);
        sandbox.operate("reinstall w1 w2 --yes").succeeds();
        sandbox.operate("reinstall w1 --cancel").succeeds();
        assert!(boot_script(&mac(1)).contains("that hardware runs as w1") && !is_erased(1));
        sandbox
            .operate(&format!("approve w1 --key {}", keys[0].fingerprint))
            .succeeds();
        assert!(is_erased(1));

        for number in [3, 4] {
            report(&mac(number), json!({"run": "one", "phase": "installed"}));
        }
        swap(3, 4);
        let _keys = [3, 4].map(enrolled);
        sandbox
            .operate("reinstall w4 --yes")
            .refused_for("that hardware runs as w3");
    });
}

#[test]
fn a_new_cluster_may_start_etcd_and_a_replacement_may_not() {
    sandboxed(|sandbox| {
        let _server = start(sandbox, 0, "");
        assert_eq!(tell(&enrolled(0), 0, json!({"holds_etcd": false})), false);
        // c1 leaves the file before it has reported that it started etcd.
        sandbox.edit_cluster(&line(0), &line(CONTROLLERS[1]));
        let warning = "clients reach the API at c1.example.com";
        assert!(sandbox.read("server.log").contains(warning));
        assert!(
            sandbox
                .operate("rollout --dry-run")
                .stderr()
                .contains(warning)
        );
        let second = CONTROLLERS[1];
        assert_eq!(
            tell(&enrolled(second), second, json!({"holds_etcd": false})),
            true
        );
    });
}

#[test]
fn a_reinstall_acts_only_on_the_file_as_it_now_is() {
    sandboxed(|sandbox| {
        let server = start(sandbox, 2, "");
        let _keys = [0, 1, 2].map(enrolled);
        let good = sandbox.read("cluster.yaml");
        sandbox.operate("reinstall w2 --yes").succeeds();
        sandbox.write("cluster.yaml", format!("{good}keep_partitons: [data]\n"));
        assert!(!is_erased(2));
        sandbox
            .operate("reinstall w1 --yes")
            .refused_for("fix the cluster file");
        assert!(!is_erased(2));
        assert_eq!(
            plain(&format!("/ignition?mac={}", mac(2)), &Value::Null).0,
            503
        );
        sandbox.edit_cluster("keep_partitons", "keep_partitions");
        assert!(is_erased(2));

        let swapped = good
            .replace(&mac(0), "x:x")
            .replace(&mac(1), &mac(0))
            .replace("x:x", &mac(1));
        sandbox.write("cluster.yaml", swapped);
        sandbox
            .operate("reinstall w1 --yes")
            .refused_for("that hardware runs as c1");
        assert!(!is_erased(0) && !is_erased(1));

        drop(server);
        sandbox.write("cluster.yaml", &good);
        sandbox
            .operate("reinstall w1 --yes")
            .refused_for("no server has loaded the last edit");
    });
}

#[test]
fn an_install_waits_while_the_running_controllers_could_not_work_with_it() {
    sandboxed(|sandbox| {
        let settings = "kubernetes_version: v1.34.3\nencrypt_secrets: false";
        let _server = start_three_controllers(sandbox, 2, settings);
        let _keys = (members(&CONTROLLERS[..2]), enrolled(2));
        let third = CONTROLLERS[2];
        for (edit, cause, holds_worker) in [
            (settings.replace("34.3", "35.0"), "v1.34.3", true),
            (settings.replace("34.3", "30.0"), "v1.34.3", true),
            (
                format!("{settings}\nservice_cidr: 10.96.0.0/16"),
                "service_cidr cannot change",
                true,
            ),
            (settings.replace("false", "true"), "Secrets", false),
            (
                format!("{settings}\nservice_account_issuer: https://new"),
                "service_account_issuer differs",
                false,
            ),
        ] {
            sandbox.edit_cluster(settings, &edit);
            let script = boot_script(&mac(third));
            assert!(
                script.contains(cause) && !script.contains("\nkernel "),
                "{script}"
            );
            assert_eq!(
                plain(
                    &format!("/ignition?mac={}&os=installed", mac(third)),
                    &Value::Null
                )
                .0,
                503
            );
            eventually(cause, || {
                sandbox.show("c3")["detail"]
                    .to_string()
                    .contains(cause)
                    .then_some(())
            });
            assert_eq!(
                boot_script(&mac(1)).contains("\nkernel "),
                !holds_worker,
                "{edit}"
            );
            if holds_worker {
                sandbox
                    .operate("reinstall w2 --yes")
                    .refused_for("w2 cannot be reinstalled now");
            }
            sandbox.edit_cluster(&edit, settings);
        }
        assert!(boot_script(&mac(third)).contains("\nkernel "));
    });
}

#[test]
fn a_used_disk_is_shown_and_waits_for_a_reinstall() {
    sandboxed(|sandbox| {
        let _server = start(sandbox, 2, "");
        for number in [1, 2] {
            assert!(boot_script(&mac(number)).contains("glowplug.first-install"));
            let occupied = json!({"run": "one", "phase": "occupied", "detail": "sda holds ext4"});
            assert_eq!(report(&mac(number), occupied), 204);
            assert!(boot_script(&mac(number)).contains("sanboot"));
        }
        let table = sandbox.operate("machines").stdout();
        assert!(
            table.contains("sda holds ext4; run: glowplug-server reinstall w1"),
            "{table}"
        );
        assert_eq!(enrol(&Key::generate(), 1)["state"], "pending");
        sandbox.operate("reinstall w1 --yes").succeeds();
        assert!(is_erased(1));
        sandbox.edit_cluster("name: w2,", "name: w2, install_disk: /dev/sdb,");
        assert!(boot_script(&mac(2)).contains("glowplug.first-install"));
    });
}

#[test]
fn a_workers_report_describes_only_itself() {
    sandboxed(|sandbox| {
        let _server = start(sandbox, 2, "node_labels: [a=old]\nencrypt_secrets: false");
        let keys = [0, 1, 2].map(enrolled);
        sandbox.edit_cluster("a=old", "a=new");
        for version in ["v1.20.0", "v1.99.0", "nonsense"] {
            let facts = json!({"defaults": "2", "kubernetes_version": version, "fixed": {"role": "controller"}, "encryption": "on"});
            tell(&keys[1], 1, json!({"facts": facts, "holds_etcd": true}));
            for names in ["w2", ""] {
                let plan = sandbox
                    .operate(&format!("rollout --dry-run {names}"))
                    .succeeds()
                    .stdout();
                assert!(plan.contains("w2: node_labels"), "{plan}");
            }
        }
        assert_eq!(tell(&keys[0], 0, json!({"holds_etcd": false})), false);
    });
}

#[test]
fn a_slow_reader_of_a_plan_holds_up_no_enrolment() {
    sandboxed(|sandbox| {
        let _server = start(sandbox, 2, "node_labels: [a=old]");
        enrolled(0);
        sandbox.edit_cluster("a=old", "a=new");
        for (flag, number) in [("--dry-run", 1), ("", 2)] {
            // The pipe is full, and nothing reads it.
            let script = format!(
                "{{ head -c 65536 /dev/zero; exec glowplug-server --state state rollout {flag}; }} | sleep 600"
            );
            sandbox.write("pager.sh", script);
            let _pager = sandbox.start("pager", "unshare --pid --kill-child bash pager.sh");
            eventually("the warning before the plan", || {
                sandbox
                    .read("pager.log")
                    .contains("skipping machines")
                    .then_some(())
            });
            enrolled(number);
        }
    });
}
