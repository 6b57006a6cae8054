//! Which keys the server admits for a machine.

use super::*;
use crate::support::{eventually, sandboxed};

#[test]
fn an_address_admits_the_first_key_and_no_other() {
    sandboxed(|sandbox| {
        let _server = start(sandbox, 2, "");
        let unknown_key = Key::generate();
        let (_, verdict) = session(&unknown_key, 2).enrol(&domain(1)).unwrap();
        has(
            &verdict,
            "it comes from 10.1.0.3, and the machine's address is 10.1.0.2",
        );
        assert_eq!(sandbox.show("w1")["state"], "pending");
        refused(
            session(&unknown_key, 1)
                .call(SIGN, &node_request(1))
                .unwrap(),
            "not been admitted",
        );

        let (admitted, second) = (enrolled(1), Key::generate());
        assert_eq!(enrol(&second, 1)["state"], "pending");
        let shown = sandbox.show("w1");
        assert_eq!(
            (&shown["state"], &shown["key"]["fingerprint"]),
            (&json!("enrolled"), &json!(admitted.fingerprint))
        );
        has(&shown["detail"], "conflict");
        sandbox.operate("approve w1").refused_for("to replace it");
        refused(
            session(&second, 1).call(SIGN, &node_request(1)).unwrap(),
            "not been admitted",
        );
        refused(
            session(&admitted, 2).enrol(&domain(2)).unwrap(),
            "belongs to another machine",
        );
        refused(
            session(&admitted, 2).enrol("nobody.example.com").unwrap(),
            "no machine",
        );
        assert_eq!(
            session(&admitted, 1)
                .call(SIGN, &node_request(1))
                .unwrap()
                .0,
            200
        );
        let anonymous = sandbox
            .sh("curl -sk -w ' %{http_code}' https://127.0.0.1:8443/v1/secrets/signing-key.pem");
        assert!(anonymous.ends_with(" 401"), "{anonymous}");
    });
}

#[test]
fn of_fifty_keys_that_race_exactly_one_is_admitted() {
    sandboxed(|sandbox| {
        let _server = start(sandbox, 5, "");
        for number in 1..=5 {
            let gate = std::sync::Barrier::new(50);
            let race = || {
                let key = Key::generate();
                let mut session = session(&key, number);
                session.call("/", &Value::Null).unwrap();
                gate.wait();
                let (_, verdict) = session.enrol(&domain(number)).unwrap();
                (verdict["state"] == "enrolled").then_some(key.fingerprint)
            };
            let winners: Vec<_> = std::thread::scope(|scope| {
                let racers: Vec<_> = (0..50).map(|_| scope.spawn(race)).collect();
                racers
                    .into_iter()
                    .filter_map(|thread| thread.join().unwrap())
                    .collect()
            });
            assert_eq!(
                json!(winners),
                json!([sandbox.show(&name(number))["key"]["fingerprint"]])
            );
        }
    });
}

#[test]
fn a_real_node_waits_for_approval_and_then_renews_with_no_secret_of_the_cluster() {
    sandboxed(|sandbox| {
        let hosts = sandbox.start_hosts(&["w1"]);
        sandbox.write(
            "cluster.yaml",
            format!("{HEAD}{HOSTS}").replace("admission: address\n", ""),
        );
        let _server = sandbox.start_server("");
        configure(sandbox, &hosts[0]);
        sandbox
            .operate("approve w1")
            .refused_for("no key is pending");
        let mut node = hosts[0].start("node", "glowplug node --timeout 120");
        let command = eventually("the node to ask", || {
            let log = sandbox.read("w1-node.log");
            Some(
                log.split_once("run: ")?
                    .1
                    .split([';', '\n'])
                    .next()?
                    .to_owned(),
            )
        });
        assert_eq!(sandbox.show("w1")["command"], command);
        sandbox
            .operate("wait w1 --timeout 0")
            .fails(1, "w1: pending: the key");

        Key::generate()
            .connect([127, 0, 0, 1].into(), 8443)
            .unwrap()
            .enrol(&domain(1))
            .unwrap();
        sandbox
            .operate("approve w1")
            .refused_for("several keys are pending");
        let fingerprint = hosts[0].sh("openssl pkey -in /var/lib/glowplug/machine-key.pem -pubout -outform der | sha256sum | cut -c-64");
        assert_eq!(
            sandbox.sh(&command),
            format!("admitted the key {fingerprint} from 192.0.2.11 for w1")
        );
        assert!(node.child.wait().unwrap().success());
        sandbox
            .operate("wait W1.example.com --timeout 5")
            .succeeds();

        hosts[0].sh("cd /etc/kubernetes/ssl; openssl verify -x509_strict -purpose sslserver -CAfile ca.pem kubelet.pem; cp node.pem /run/old.pem
            openssl x509 -noout -checkend $((364 * 86400)) -in node.pem; ! openssl x509 -noout -checkend $((366 * 86400)) -in node.pem
            glowplug node --force; ! cmp -s node.pem /run/old.pem; glowplug status; test ! -e /etc/kubernetes/pki");
        let shown = sandbox.show("w1");
        assert_eq!(shown["certificates"].as_array().unwrap().len(), 4);
        has(&shown["events"], "renewed /etc/kubernetes/ssl/node.pem");
        has(&sandbox.ask_server("events"), "approve --key");
    });
}

#[test]
fn a_node_tells_a_server_with_another_ca_nothing() {
    sandboxed(|sandbox| {
        let hosts = sandbox.start_hosts(&["w1"]);
        sandbox.write("cluster.yaml", format!("{HEAD}{HOSTS}"));
        let _server = sandbox.start_server("");
        configure(sandbox, &hosts[0]);
        hosts[0].sh(&format!(
            "sed -E 's/[0-9a-f]{{64}}/{}/' /etc/glowplug/node.yaml > other.yaml",
            "ab".repeat(32)
        ));
        hosts[0]
            .run("glowplug node --config other.yaml --timeout 2")
            .refused_for("ca_sha256");
        assert_eq!(sandbox.show("w1")["state"], "expected");
        hosts[0].sh("test ! -e /etc/kubernetes/ssl/ca.pem; glowplug node");
        assert_eq!(sandbox.show("w1")["key"]["reason"], "by its address");
    });
}

#[test]
fn a_retired_machine_gets_nothing_even_on_a_connection_that_is_open() {
    sandboxed(|sandbox| {
        let _server = start(sandbox, 1, "certificate_lifetime: 30d");
        let key = enrolled(1);
        let mut open = session(&key, 1);
        assert_eq!(open.call(SIGN, &node_request(1)).unwrap().0, 200);
        sandbox.operate("retire w1").refused_for("--yes");
        sandbox
            .operate("retire w11 --yes")
            .refused_for("did you mean w1?");
        let output = sandbox.operate("retire w1 <<< yes").succeeds().stdout();
        let end = sandbox.show("w1")["certificates"][0]["not_after"].clone();
        assert!(output.contains(end.as_str().unwrap()), "{output}");
        refused(open.call(SIGN, &node_request(1)).unwrap(), "w1 is retired");
        refused(
            session(&Key::generate(), 1).enrol(&domain(1)).unwrap(),
            "w1 is retired",
        );
        assert!(boot_script(&mac(1)).contains("sanboot"));
        sandbox.operate("wait w1").fails(1, "w1: retired");

        // The old system must not take the new one's place.
        sandbox.operate("reinstall w1 --yes").succeeds();
        assert_eq!(enrol(&key, 1)["state"], "pending");
        sandbox.operate("approve w1").refused_for("was forgotten");
        let early = Key::generate();
        has(&enrol(&early, 1), "has not booted from the network yet");
        assert!(boot_script(&mac(1)).contains("install-id"));
        assert_eq!(enrol(&key, 1)["state"], "pending");
        enrolled(1);
    });
}

#[test]
fn an_edit_gives_an_admitted_key_no_other_name_or_role() {
    sandboxed(|sandbox| {
        let _server = start(sandbox, 2, "");
        let (first, second) = (enrolled(1), enrolled(2));
        let secret = |key, number| {
            session(key, number)
                .call("/v1/secrets/signing-key.pem", &Value::Null)
                .unwrap()
        };
        let text = sandbox.read("cluster.yaml");
        let line = text.lines().find(|line| line.contains("name: w1")).unwrap();
        sandbox.edit_cluster(&format!("workers:\n{line}"), &format!("{line}\nworkers:"));
        refused(secret(&first, 1), "may not have the secret");
        assert!(renews(&first, 1));
        assert_eq!(sandbox.show("w1")["needs_reinstall"], json!(["role"]));
        assert_eq!(enrol(&Key::generate(), 1)["state"], "pending");
        sandbox
            .operate(&format!("approve w1 --key {}", {
                enrol(&first, 1);
                first.fingerprint.to_uppercase()
            }))
            .succeeds();
        assert_eq!(secret(&first, 1).0, 200);

        sandbox.edit_cluster("name: w2,", "name: renamed,");
        assert_eq!(
            session(&second, 2).call(SIGN, &node_request(2)).unwrap().0,
            200
        );
        let before = sandbox.ask_server("machines")[2]["detail"].clone();
        sandbox.edit_cluster("w2.example.com", "other.example.com");
        assert!(renews(&second, 2) && enrol(&second, 2)["state"] == "enrolled");
        let as_other = request(["system:node:other.example.com", "system:nodes"], &[]);
        let mut session = session(&second, 2);
        refused(
            session.call(SIGN, &signing(&as_other)).unwrap(),
            "may not have the subject",
        );
        refused(
            session.enrol("other.example.com").unwrap(),
            "was admitted as w2.example.com",
        );
        sandbox.edit_cluster("other.example.com", "w2.example.com");
        assert_eq!(sandbox.ask_server("machines")[2]["detail"], before);

        sandbox.edit_cluster("192.0.2.1", "192.0.2.2");
        assert!(
            sandbox
                .read("server.log")
                .contains("server_address has changed")
        );
    });
}
