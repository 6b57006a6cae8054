//! Which certificates an admitted machine may have, from the server's own CA and from cfssl.

use super::*;
use crate::controllers::{COMPONENTS, start_etcd, start_pod};
use crate::support::cfssl::{self, AUTH_KEY};
use crate::support::client::{INFO, SIGN};
use crate::support::{eventually, sandboxed};

/// Starts two cfssl servers. Also returns the settings that the cluster file needs to use them.
pub fn start_cfssl(sandbox: &Sandbox) -> ([Daemon; 2], String) {
    let signers = [("ca", 8888), ("etcd", 8889)].map(|(name, port)| {
        sandbox.make_ca(name);
        sandbox.serve_ca(name, port, &cfssl::config(), "-address 0.0.0.0")
    });
    let key = sandbox.write("cfssl.key", AUTH_KEY);
    let section =
        |name, port| format!("{name}: {{servers: ['192.0.2.1:{port}'], auth_key_file: {key}}}\n");
    (
        signers,
        section("cfssl", 8888) + &section("etcd_cfssl", 8889),
    )
}

fn a_worker_gets_its_own_and_nothing_else(sandbox: &Sandbox) {
    let mut worker = session(&enrolled(1), 1);
    let (subject, host) = (
        ["system:node:w1.example.com", "system:nodes"],
        "w1.example.com",
    );
    let with = |key: &str, value: Value| {
        let mut body = node_request(1);
        body[key] = value;
        body
    };
    let ca = sandbox.sh(&format!(
        "openssl req -new -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -keyout /dev/null -subj /CN={}/O=system:nodes -addext basicConstraints=CA:true",
        subject[0]
    ));
    let two_groups = sandbox.sh(&format!(
        "openssl req -new -newkey ed25519 -noenc -keyout /dev/null -subj /CN={}/O=system:nodes/O=system:masters",
        subject[0]
    ));
    for (body, cause) in [
        (node_request(2), "may not have the subject"),
        (
            signing(&request([subject[0], "system:masters"], &[host])),
            "may not have the subject",
        ),
        (
            json!({"certificate_request": two_groups}),
            "may not have the subject",
        ),
        (
            signing(&request(["system:kube-scheduler", ""], &[])),
            "may not have the subject",
        ),
        (
            signing(&request(subject, &[host, "c1.example.com"])),
            "may not have the name c1.example.com",
        ),
        (
            signing(&request(subject, &[host, "10.1.0.3"])),
            "may not have the name 10.1.0.3",
        ),
        (
            with("hosts", json!([host, "kubernetes"])),
            "may not have the name kubernetes",
        ),
        (json!({"certificate_request": ca}), "asks to be a CA"),
        (with("label", json!("etcd")), "may not use etcd's CA"),
        (with("certificate_request", json!("x")), "not a CSR"),
    ] {
        refused(worker.call(SIGN, &body).unwrap(), cause);
    }
    refused(
        worker.call(INFO, &json!({"label": "etcd"})).unwrap(),
        "may not use etcd's CA",
    );
    refused(
        worker
            .call("/v1/secrets/signing-key.pem", &Value::Null)
            .unwrap(),
        "may not have the secret",
    );
    let shown = sandbox.show("w1");
    assert_eq!(shown["certificates"], json!([]));
    has(&shown["events"], "asks to be a CA");

    let (_, signed) = worker
        .call(
            SIGN,
            &with("subject", json!({"names": [{"O": "system:masters"}]})),
        )
        .unwrap();
    let (_, ca) = worker.call(INFO, &json!({})).unwrap();
    for (name, answer) in [("node.pem", signed), ("served-ca.pem", ca)] {
        sandbox.write(name, answer["result"]["certificate"].as_str().unwrap());
    }
    let text = sandbox.sh("openssl verify -purpose sslclient -CAfile served-ca.pem node.pem; openssl x509 -noout -text -in node.pem");
    assert!(
        text.contains("O = system:nodes") && text.contains("CA:FALSE") && !text.contains("masters"),
        "{text}"
    );

    let mut controller = session(&enrolled(0), 0);
    for name in [
        "ca-key.pem",
        "etcd-ca-key.pem",
        "server-ca-key.pem",
        "upstreams",
    ] {
        refused(
            controller
                .call(&format!("/v1/secrets/{name}"), &Value::Null)
                .unwrap(),
            "may not have the secret",
        );
    }
    refused(
        controller.call(SIGN, &node_request(1)).unwrap(),
        "may not have the subject",
    );
    assert!(
        !sandbox.read("server.log").contains("PRIVATE")
            && !sandbox.read("server.log").contains(AUTH_KEY)
    );
}

#[test]
fn the_servers_own_ca_signs_only_what_a_role_needs() {
    sandboxed(|sandbox| {
        let _server = start(sandbox, 2, "");
        a_worker_gets_its_own_and_nothing_else(sandbox);
    });
}

#[test]
fn cfssl_upstream_is_asked_only_for_what_a_role_needs_and_its_key_stays_here() {
    sandboxed(|sandbox| {
        sandbox.sh("ip address add 192.0.2.1/32 dev lo");
        let (signers, keys) = start_cfssl(sandbox);
        let _server = start(sandbox, 2, &keys);
        a_worker_gets_its_own_and_nothing_else(sandbox);
        sandbox.sh("openssl verify -CAfile ca.pem node.pem");
        assert_eq!(
            sandbox.read("ca.log").matches("signed certificate").count(),
            1
        );
        let settings = sandbox.operate("settings c1").succeeds().stdout();
        assert!(
            !settings.contains("8888") && !settings.contains("auth_key"),
            "{settings}"
        );
        sandbox
            .operate("kubeconfig --ttl 1h")
            .refused_for("in spite of --ttl");

        drop(signers);
        let (status, answer) = session(&enrolled(2), 2)
            .call(SIGN, &node_request(2))
            .unwrap();
        assert_eq!(status, 424, "{answer}");
    });
}

#[test]
fn a_controller_and_a_worker_become_a_cluster_with_nothing_but_their_settings() {
    sandboxed(|sandbox| {
        let hosts = sandbox.start_hosts(&["c1", "w1"]);
        sandbox.write(
            "cluster.yaml",
            format!("{HEAD}{HOSTS}enable_aggregation: true\n"),
        );
        let server = sandbox.start_server("");
        for host in &hosts {
            configure(sandbox, host);
            host.sh("glowplug node");
        }
        sandbox
            .operate("wait --timeout 5 && glowplug-server --state state kubeconfig > admin.conf")
            .succeeds();
        sandbox
            .operate("kubeconfig --user jo --group dev --group ops --ttl 2h > jo.conf")
            .succeeds();
        has(&sandbox.show("c1")["events"], "fetched proxy-key.pem");
        // A running cluster does not depend on the server.
        drop(server);
        hosts[0].sh("glowplug node --boot");
        let _plane = (start_etcd(&hosts[0]), start_pod(&hosts[0], COMPONENTS[0]));
        hosts[0].sh("glowplug apply --timeout 180");
        let _balancer = hosts[1].start("balance", "glowplug balance");
        let _kubelet = hosts[1].enter(|| sandbox.start_kubelet());
        sandbox.await_object("/api/v1/nodes/w1.example.com/proxy/configz");
        let groups = eventually("jo", || {
            sandbox
                .kubectl("--kubeconfig jo.conf auth whoami -o jsonpath={.status.userInfo.groups}")
        });
        assert_eq!(groups, r#"["dev","ops","system:authenticated"]"#);
        assert_eq!(sandbox.kubectl("--kubeconfig jo.conf get nodes"), None);
        assert_eq!(
            sandbox.sh("kubectl --kubeconfig jo.conf config current-context"),
            "mercury-jo-context"
        );
        hosts[1].run("openssl verify -CAfile /etc/kubernetes/ssl/ca.pem /etc/kubernetes/ssl/node.pem && cp /etc/kubernetes/ssl/node.pem .").succeeds();
        hosts[0]
            .run("openssl verify -CAfile /etc/kubernetes/pki/apiserver/etcd-ca.pem node.pem")
            .exits(2);
    });
}
