//! Rotations with real nodes that keep their files in folders. vm-tests/rotation.rs has real pods.

use super::follow::{CLUSTER, install};
use super::signing::start_cfssl;
use super::*;
use crate::support::{eventually, sandboxed};

const SECOND_WORKER: &str = ", {name: w2, mac: '52:54:00:00:00:02', domain: w2.example.com}]\n";
const API_FOLDER: &str = "c1/etc/kubernetes/pki/apiserver";
const PHASES: [&str; 3] = ["trust the new", "use the new", "drop the old"];

/// Sets up c1, w1 and w2, and returns the server and the `follow` of the first two.
fn set_up(sandbox: &Sandbox, hosts: &[Host<'_>]) -> (Daemon, Vec<Daemon>) {
    let machines = HOSTS.trim_end().trim_end_matches(']');
    sandbox.write(
        "cluster.yaml",
        format!("{CLUSTER}{machines}{SECOND_WORKER}"),
    );
    let server = sandbox.start_server("");
    for host in hosts {
        install(sandbox, host, "glowplug-server", "own/glowplug", &host.name);
    }
    silence(sandbox, "w2");
    (
        server,
        hosts[..2]
            .iter()
            .map(|host| follow(sandbox, host))
            .collect(),
    )
}

/// Makes the server take a machine for one that has been switched off for an hour.
fn silence(sandbox: &Sandbox, name: &str) {
    sandbox.sh(&format!(
        "sqlite3 -cmd '.timeout 9000' state/state.db \"DELETE FROM downtimes; UPDATE machines SET heard_at = heard_at - 3600 WHERE name = '{name}'\""
    ));
}

fn follow(sandbox: &Sandbox, host: &Host<'_>) -> Daemon {
    let root = &host.name;
    let follower = host.start(
        "follow",
        &format!("{root}/opt/bin/glowplug follow --root {root}"),
    );
    eventually("its poll", || {
        sandbox.show(root)["health"].as_str().map(drop)
    });
    follower
}

fn await_rotation(sandbox: &Sandbox, text: &str) {
    eventually(text, || {
        sandbox
            .operate("machines")
            .stderr()
            .contains(text)
            .then_some(())
    });
}

fn verifies(sandbox: &Sandbox, ca: &str, chain: &str) -> bool {
    let verify = format!("openssl verify -CAfile {ca} -untrusted {chain} {chain}");
    sandbox.run(&verify).output.status.success()
}

/// Copies every file of the nodes, and returns the keys that `rotate all` must replace.
fn keep_old_files(sandbox: &Sandbox) -> Vec<String> {
    sandbox.sh("rm -rf old; mkdir old; cp -rL --parents {c1,w1}/etc old");
    let keys = sandbox.sh(&format!(
        "cd {API_FOLDER}; for file in ca.pem etcd-ca.pem proxy-ca.pem proxy-key.pem signing-key.pem signing-key.pub *-key.pem; do sed -n 4p $file; done
        grep -oP 'secret: \\K.*' encryption.yaml; grep -oP ' ca_sha256: \\K.*' ../../../glowplug/node.yaml"
    ));
    keys.lines().map(str::to_owned).collect()
}

#[track_caller]
fn assert_none_left(sandbox: &Sandbox, keys: &[String]) {
    sandbox.write("keys", keys.join("\n"));
    assert_eq!(sandbox.sh("grep -rlF -f keys {c1,w1,w2}/etc || true"), "");
}

#[test]
fn an_absent_worker_holds_back_the_last_phase_and_is_not_locked_out() {
    sandboxed(|sandbox| {
        let hosts = sandbox.start_hosts(&["c1", "w1", "w2"]);
        let (server, _followers) = set_up(sandbox, &hosts);
        let (old_keys, settings) = (
            keep_old_files(sandbox),
            sandbox.operate("settings w1").stdout(),
        );
        sandbox.operate("backup before").succeeds();
        let plan = sandbox.operate("rotate all --dry-run").succeeds();
        assert!(PHASES.iter().all(|phase| plan.stdout().contains(phase)));
        assert!(
            plan.stderr().contains("w2 cannot be reached"),
            "{}",
            plan.stderr()
        );
        assert_eq!(sandbox.operate("settings w1").stdout(), settings);

        let mut rotate = sandbox.start("rotate", "glowplug-server --state state rotate all");
        await_rotation(sandbox, "held back by w2");
        has(
            &sandbox
                .sh("curl -s 127.0.0.1:8081/machines | jq .rotation")
                .into(),
            PHASES[1],
        );
        sandbox.sh("curl -s 127.0.0.1:8081/metrics | grep -x 'glowplug_server_rotation_phase 2'");
        sandbox
            .operate("rotate ca")
            .refused_for("`rotate all` has not finished");
        sandbox
            .operate("restore --dry-run state/rotation-backup.tar.zst")
            .succeeds();
        // Clients that trust only the old CA, or only the new one, both accept the new certificates.
        sandbox.sh(&format!("openssl x509 -in {API_FOLDER}/ca.pem > new-ca.pem; openssl x509 -in {API_FOLDER}/apiserver.pem > leaf.pem"));
        let (old_ca, served) = (
            format!("old/{API_FOLDER}/ca.pem"),
            format!("{API_FOLDER}/apiserver.pem"),
        );
        assert!(verifies(sandbox, &old_ca, &served) && !verifies(sandbox, &old_ca, "leaf.pem"));
        assert!(verifies(sandbox, "new-ca.pem", &served));
        let counts = format!(
            "cd {API_FOLDER}; grep -c BEGIN {{,etcd-,proxy-}}ca.pem signing-key.pub | cut -d: -f2; grep -c secret: encryption.yaml"
        );
        assert_eq!(sandbox.sh(&counts), ["2"; 5].join("\n"));
        assert!(verifies(
            sandbox,
            &format!("{API_FOLDER}/ca.pem"),
            "w2/etc/kubernetes/ssl/node.pem"
        ));

        drop(server);
        let server = sandbox.start_server("");
        let _late = follow(sandbox, &hosts[2]);
        assert!(
            rotate.child.wait().unwrap().success(),
            "{}",
            sandbox.read("rotate.log")
        );
        assert_none_left(sandbox, &old_keys);
        assert_eq!(sandbox.sh(&counts), ["1"; 5].join("\n"));
        let ca = format!("{API_FOLDER}/ca.pem");
        assert!(verifies(sandbox, &ca, "w2/etc/kubernetes/ssl/node.pem"));
        assert!(!verifies(
            sandbox,
            &ca,
            "old/w1/etc/kubernetes/ssl/node.pem"
        ));
        for host in &hosts {
            let node = format!("--root {0} --config {0}/etc/glowplug/node.yaml", host.name);
            host.sh(&format!(
                "glowplug status {node}; glowplug node --force {node}"
            ));
            assert_eq!(sandbox.show(&host.name)["behind"], json!([]));
        }

        // An old backup does not bring the old keys back, and is still this cluster's to replace.
        drop(server);
        let restored = sandbox.operate("restore before").succeeds().stderr();
        assert!(restored.contains("the newer keys are kept"), "{restored}");
        let _server = sandbox.start_server("");
        hosts[0].sh("glowplug node --force --root c1 --config c1/etc/glowplug/node.yaml");
        assert_none_left(sandbox, &old_keys);
        sandbox.operate("backup before").succeeds();
        let old_encryption_key = &old_keys[old_keys.len() - 2];
        sandbox.sh(&format!(
            "tar -xOf before state.db | grep -acF '{old_encryption_key}'"
        ));
    });
}

#[test]
fn a_ca_that_cannot_cross_sign_keeps_signing_for_the_api_until_the_last_phase() {
    sandboxed(|sandbox| {
        // Release 0.1 made its CAs with this path length.
        sandbox.sh("openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout ca-key.pem -out ca.pem \
            -subj /CN=old -days 999 -addext basicConstraints=critical,CA:true,pathlen:0 2> /dev/null
            glowplug-server --state state adopt --ca ca.pem --ca-key ca-key.pem");
        let hosts = sandbox.start_hosts(&["c1", "w1", "w2"]);
        let (_server, _followers) = set_up(sandbox, &hosts);
        let served = format!("{API_FOLDER}/apiserver.pem");
        let mut rotate = sandbox.start("rotate", "glowplug-server --state state rotate ca");
        await_rotation(sandbox, "held back by w2");
        assert!(verifies(sandbox, "ca.pem", &served));
        assert!(!verifies(
            sandbox,
            "ca.pem",
            "w1/etc/kubernetes/ssl/node.pem"
        ));
        let again = hosts[0]
            .run("glowplug node --root c1 --config c1/etc/glowplug/node.yaml")
            .succeeds();
        assert!(!again.stderr().contains("issuing"), "{}", again.stderr());

        sandbox.operate("retire w2 --yes").succeeds();
        assert!(
            rotate.child.wait().unwrap().success(),
            "{}",
            sandbox.read("rotate.log")
        );
        assert!(!verifies(sandbox, "ca.pem", &served));
        assert!(verifies(sandbox, "w1/etc/kubernetes/ssl/ca.pem", &served));
    });
}

#[test]
fn a_backup_from_the_middle_of_a_rotation_catches_up_with_the_machines() {
    sandboxed(|sandbox| {
        let hosts = sandbox.start_hosts(&["c1", "w1", "w2"]);
        let (server, mut followers) = set_up(sandbox, &hosts);
        sandbox.operate("retire w2 --yes").succeeds();
        sandbox.sh("rm -r w2/etc/*");
        let old_keys = keep_old_files(sandbox);
        followers.clear();
        sandbox
            .operate("rotate all --timeout 2")
            .fails(1, "the server goes on with it");
        sandbox.sh("cp state/rotation-backup.tar.zst first-phase");
        sandbox.operate("rollout --cancel").succeeds();
        await_rotation(
            sandbox,
            "stopped in phase 1 of 3, trust the new: its rollout was cancelled",
        );
        let _followers = Vec::from_iter(hosts[..2].iter().map(|host| follow(sandbox, host)));
        sandbox.operate("rotate all").succeeds();

        drop(server);
        sandbox.sh("rm -r state; glowplug-server --state state restore first-phase");
        let _server = sandbox.start_server("");
        await_rotation(sandbox, "stopped in phase 3");
        // A restored server assumes that the cluster has had etcd, which these nodes never ran.
        sandbox.operate("rotate all --timeout 3").fails(
            1,
            "waits in phase 3 of 3, drop the old: no controller reports a healthy etcd",
        );
        hosts[0].sh("glowplug node --force --root c1 --config c1/etc/glowplug/node.yaml");
        assert_none_left(sandbox, &old_keys);
    });
}

#[test]
fn a_state_from_before_a_rotation_cannot_bring_a_dropped_key_back() {
    sandboxed(|sandbox| {
        let hosts = sandbox.start_hosts(&["c1", "w1", "w2"]);
        let (mut server, _followers) = set_up(sandbox, &hosts);
        sandbox.operate("retire w2 --yes").succeeds();
        sandbox.operate("rotate ca service-account-key").succeeds();
        for key in ["ca", "service-account-key"] {
            sandbox.sh("cp -a state earlier; rm earlier/state.db*; sqlite3 state/state.db '.backup earlier/state.db'");
            sandbox.operate(&format!("rotate {key}")).succeeds();
            drop(server);
            sandbox.sh("mv state later; mv earlier state");
            let stale = sandbox.start_server("");
            eventually("its report", || {
                (sandbox.show("c1")["behind"] != json!([])).then_some(())
            });
            let said = sandbox.operate("rollout c1 2>&1").stdout();
            assert!(said.contains("restore a newer backup"), "{said}");
            drop(stale);
            sandbox.sh("rm -r state; mv later state");
            server = sandbox.start_server("");
        }
    });
}

#[test]
fn a_worker_that_first_boots_in_the_second_phase_gets_its_certificates_and_its_turn() {
    sandboxed(|sandbox| {
        let hosts = sandbox.start_hosts(&["c1", "w1", "w2"]);
        let (_server, _followers) = set_up(sandbox, &hosts);
        let late = follow(sandbox, &hosts[2]);
        sandbox.operate("rotate ca").succeeds();
        drop(late);
        sandbox.sh("rm -r w2/etc/kubernetes/ssl");
        eventually("its silence", || {
            silence(sandbox, "w2");
            (sandbox.show("w2")["health"] == "unreachable").then_some(())
        });
        let mut rotate = sandbox.start("rotate", "glowplug-server --state state rotate ca");
        await_rotation(sandbox, "held back by w2");
        hosts[2].sh("glowplug node --root w2 --config w2/etc/glowplug/node.yaml");
        let _late = follow(sandbox, &hosts[2]);
        assert!(rotate.child.wait().unwrap().success());
        assert!(verifies(
            sandbox,
            &format!("{API_FOLDER}/ca.pem"),
            "w2/etc/kubernetes/ssl/node.pem"
        ));
    });
}

#[test]
fn a_rotation_is_refused_for_cfssls_cas_an_absent_controller_and_an_edit() {
    sandboxed(|sandbox| {
        sandbox.sh("ip address add 192.0.2.1/32 dev lo");
        let (_signers, keys) = start_cfssl(sandbox);
        let server = start(
            sandbox,
            1,
            &format!("{keys}node_labels: [example.com/rack=old]"),
        );
        sandbox
            .operate("rotate etcd-ca")
            .refused_for("\"Changing the CA\"");
        sandbox
            .operate("rotate all")
            .refused_for("run rotate server-ca front-proxy-ca service-account-key encryption-key");
        let [controller, worker] = [0, 1].map(enrolled);
        silence(sandbox, "c1");
        sandbox
            .operate("rotate server-ca")
            .refused_for("the controller c1 is unreachable");
        tell_health(&controller, 0, json!({"is_ready": true}));
        tell_health(&worker, 1, json!({"is_ready": true}));
        sandbox.edit_cluster("rack=old", "rack=new");
        sandbox
            .operate("rotate server-ca")
            .refused_for("c1 is behind the cluster file in node_labels");
        sandbox.edit_cluster("rack=new", "rack=old");
        drop(server);
        sandbox
            .operate("rotate server-ca")
            .refused_for("no server runs");
        assert_eq!(
            sandbox.sh("sqlite3 state/state.db 'SELECT count(*) FROM spare_keys'"),
            "0"
        );
        let advice = sandbox
            .operate("retire c1 --yes --allow-quorum-loss")
            .succeeds()
            .stdout();
        assert!(
            advice.contains("the service-account key") && advice.contains("rotate all"),
            "{advice}"
        );
    });
}
