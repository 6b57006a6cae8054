//! Which CA a node trusts: the first, a reissue of it, or those that are pinned.

use std::time::{Duration, SystemTime};

use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair, KeyUsagePurpose};
use serde_json::json;

use crate::support::cfssl::AUTH_KEY;
use crate::support::http::{Response, Server};
use crate::support::{Sandbox, await_port, cfssl, sandboxed};

const STORED: &str = "root/etc/kubernetes/ssl/ca.pem";

/// The CA `name` again, as `again`, with the same key and a longer life.
fn reissue(sandbox: &Sandbox, name: &str) {
    sandbox.sh(&format!(
        "cp {name}-key.pem again-key.pem; openssl x509 -in {name}.pem -signkey {name}-key.pem -days 4000 -out again.pem"
    ));
}

#[test]
fn unpinned_a_reissue_is_accepted_but_no_other_key_and_no_forgery() {
    sandboxed(|sandbox| {
        let first = sandbox.start_cfssl("");
        sandbox.node("").succeeds();
        drop(first);
        assert!(
            sandbox
                .node("")
                .succeeds()
                .stderr()
                .contains("warning: could not check for a reissued CA")
        );

        reissue(sandbox, "ca");
        let again = sandbox.serve_ca("again", 8888, &cfssl::config(), "");
        assert_eq!(
            sandbox.node("").succeeds().stdout(),
            "wrote /etc/kubernetes/ssl/ca.pem\n"
        );
        sandbox.sh(&format!("cmp again.pem {STORED}"));
        drop(again);

        let before = sandbox.snapshot();
        sandbox.make_ca("other");
        let other = sandbox.serve_ca("other", 8888, &cfssl::config(), "");
        for flags in ["", "--force"] {
            sandbox
                .node(flags)
                .refused_for("another key than the trusted one");
        }
        drop(other);
        let forged =
            sandbox.sh("openssl x509 -in ca.pem -CA other.pem -CAkey other-key.pem -days 5000");
        let _forger = Server::start_on(8888, move |_| {
            Response::new(200, json!({"result": {"certificate": forged}}).to_string())
        });
        sandbox.node("").refused_for("that key did not sign it");
        assert_eq!(sandbox.snapshot(), before);
    });
}

#[test]
fn a_pin_by_either_digest_holds_from_the_first_run_and_through_a_reissue() {
    sandboxed(|sandbox| {
        sandbox.make_ca("ca");
        reissue(sandbox, "ca");
        for digest in [
            "openssl x509 -in ca.pem -noout -fingerprint -sha256 | cut -d= -f2",
            "echo sha256:$(openssl pkey -in ca-key.pem -pubout -outform der | sha256sum | cut -c-64)",
        ] {
            let first = sandbox.serve_ca("ca", 8888, &cfssl::config(), "");
            sandbox.write_settings(&format!("  ca_sha256: {}", "0".repeat(64)));
            sandbox
                .node("")
                .refused_for("another key than the pinned one");
            sandbox.write_settings(&format!("  ca_sha256: {}", sandbox.sh(digest)));
            sandbox.node("").succeeds();
            drop(first);
            let _again = sandbox.serve_ca("again", 8888, &cfssl::config(), "");
            sandbox.node("").succeeds();
            sandbox.node("--force").succeeds();
            sandbox.sh(&format!("cmp again.pem {STORED}; rm -r root"));
        }
    });
}

#[test]
fn a_rotation_trusts_two_cas_and_then_only_the_new_one() {
    sandboxed(|sandbox| {
        let old = sandbox.start_cfssl("");
        sandbox.node("").succeeds();
        sandbox.make_ca("new");
        sandbox.write_settings("  ca_file: pin.pem");
        sandbox.sh("cat ca.pem new.pem > pin.pem");
        assert_eq!(
            sandbox.node("").succeeds().stdout(),
            "wrote /etc/kubernetes/ssl/ca.pem\n"
        );
        drop(old);
        let _new = sandbox.serve_ca("new", 8888, &cfssl::config(), "");
        assert_eq!(sandbox.node("").succeeds().stdout(), "up to date\n");
        sandbox.sh(&format!("cmp pin.pem {STORED}; cp new.pem pin.pem"));
        assert!(
            sandbox
                .node("")
                .succeeds()
                .stderr()
                .contains("it does not chain to the CA")
        );
        sandbox.sh(&format!(
            "cmp new.pem {STORED}; openssl verify -CAfile new.pem root/etc/kubernetes/ssl/{{node,kubelet}}.pem"
        ));
    });
}

/// Makes NAME.pem, valid between two days counted from today, and NAME-key.pem unless it exists.
fn dated_ca(sandbox: &Sandbox, name: &str, days: [i64; 2], signer: &str) {
    let parameters = |name: &str| {
        let mut parameters = CertificateParams::default();
        parameters.distinguished_name.push(DnType::CommonName, name);
        (parameters.is_ca, parameters.key_usages) = (
            IsCa::Ca(BasicConstraints::Unconstrained),
            vec![KeyUsagePurpose::KeyCertSign],
        );
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs() as i64;
        [parameters.not_before, parameters.not_after] = days.map(|day| {
            rcgen::date_time_ymd(1970, 1, 1) + Duration::from_secs((now + day * 86_400) as u64)
        });
        parameters
    };
    sandbox
        .sh(&format!("test -e {name}-key.pem || openssl ecparam -name prime256v1 -genkey -noout -out {name}-key.pem"));
    let key = |name: &str| {
        KeyPair::from_pem(&sandbox.sh(&format!("openssl pkey -in {name}-key.pem"))).unwrap()
    };
    let certificate =
        parameters(name).signed_by(&key(name), &Issuer::new(parameters(signer), key(signer)));
    sandbox.write(&format!("{name}.pem"), certificate.unwrap().pem());
}

fn status(sandbox: &Sandbox) -> crate::support::Ran {
    sandbox.run("glowplug status --config node.yaml --root root --json")
}

#[test]
fn a_damaged_ca_file_is_mended_only_with_the_ca_that_it_held() {
    sandboxed(|sandbox| {
        let _ours = sandbox.start_cfssl("");
        sandbox.make_ca("other");
        let _other = sandbox.serve_ca("other", 8889, &cfssl::config(), "");
        sandbox.node("").succeeds();
        for damage in [
            "truncate -s 0",
            "truncate -s 300",
            "truncate -s 5M",
            "ln -sf nowhere",
            "cat root/etc/kubernetes/ssl/node.pem >>",
        ] {
            sandbox.sh(&format!("{damage} {STORED}; sed -i s/8888/8889/ node.yaml"));
            let before = sandbox.snapshot();
            sandbox
                .node("--force")
                .refused_for("the trusted CA cannot be read");
            assert_eq!(sandbox.snapshot(), before);
            status(sandbox).exits(1);
            sandbox.write_settings("");
            assert_eq!(
                sandbox.node("").succeeds().stdout(),
                "wrote /etc/kubernetes/ssl/ca.pem\n"
            );
            sandbox.sh(&format!("cmp ca.pem {STORED}"));
        }
    });
}

#[test]
fn a_chain_outside_its_dates_fails_node_and_status_alike() {
    sandboxed(|sandbox| {
        let (valid, past, future) = ([-9, 900], [-9, -1], [2, 900]);
        sandbox.write_settings("  ca_file: pin.pem");
        for (root, issuing, pins, cause) in [
            (past, valid, "top.pem", "expired on"),
            (past, valid, "issuing.pem top.pem", "expired on"),
            (future, valid, "top.pem", "is not yet valid"),
            (valid, past, "top.pem", "expired on"),
            (valid, future, "issuing.pem", "is not yet valid"),
        ] {
            dated_ca(sandbox, "top", root, "top");
            dated_ca(sandbox, "issuing", issuing, "top");
            let _cfssl = sandbox.serve_ca("issuing", 8888, &cfssl::config(), "");
            sandbox.sh(&format!("cat {pins} > pin.pem"));
            sandbox.node("").refused_for(cause);
            assert_eq!(sandbox.snapshot(), "");
        }

        dated_ca(sandbox, "old", past, "old");
        let _cfssl = sandbox.serve_ca("top", 8888, &cfssl::config(), "");
        sandbox.sh("cat old.pem top.pem > pin.pem");
        assert!(sandbox.node("").succeeds().stderr().contains("expired on"));
        assert!(status(sandbox).succeeds().stdout().contains("\"unused\""));

        dated_ca(sandbox, "top", past, "top");
        sandbox.sh(&format!("cp top.pem pin.pem; cp top.pem {STORED}"));
        assert!(
            status(sandbox)
                .exits(1)
                .stdout()
                .contains("its CA (CN=top) expired on")
        );
        // cfssl still has the valid certificate for that key.
        sandbox.node("").succeeds();
        status(sandbox).succeeds();
    });
}

#[test]
fn an_intermediate_follows_each_certificate_and_so_does_its_reissue() {
    sandboxed(|sandbox| {
        dated_ca(sandbox, "top", [-9, 900], "top");
        sandbox.write_settings("  ca_file: top.pem");
        for days in [[-9, 400], [-1, 800]] {
            dated_ca(sandbox, "issuing", days, "top");
            let _cfssl = sandbox.serve_ca("issuing", 8888, &cfssl::config(), "");
            sandbox.node("").succeeds();
            sandbox.sh(&format!(
                "cmp top.pem {STORED}; for leaf in root/etc/kubernetes/ssl/{{node,kubelet}}.pem; do
                    openssl verify -CAfile top.pem -untrusted $leaf $leaf; sed '1,/END/d' $leaf | cmp - issuing.pem
                done"
            ));
            assert_eq!(sandbox.node("").succeeds().stdout(), "up to date\n");
            status(sandbox).succeeds();
        }
        sandbox.sh("rm top-key.pem; mv top.pem pin.pem; sed -i s/top.pem/pin.pem/ node.yaml");
        dated_ca(sandbox, "top", [-9, 900], "top");
        dated_ca(sandbox, "issuing", [-1, 900], "top");
        let _forger = sandbox.serve_ca("issuing", 8888, &cfssl::config(), "");
        sandbox
            .node("--force")
            .refused_for("another key than the pinned one");
    });
}

#[test]
fn a_cluster_files_profiles_and_label_reach_multirootca() {
    sandboxed(|sandbox| {
        let config = cfssl::config()
            .to_string()
            .replace("\"client-server\"", "\"1.10\"")
            .replacen("\"client\":", "\"no\":", 1);
        sandbox.write("config.json", config);
        sandbox.write("cfssl.key", AUTH_KEY);
        let roots = ["k8s", "etcd"].map(|name| {
            sandbox.make_ca(name);
            format!("[ {name} ]\nprivate = file://{name}-key.pem\ncertificate = {name}.pem\nconfig = config.json\n")
        });
        sandbox.write("roots.conf", roots.concat());
        let _server = sandbox.start(
            "multirootca",
            "multirootca -a 127.0.0.1:8888 -roots roots.conf",
        );
        await_port(8888);
        let named = |label| {
            format!("[127.0.0.1], label: {label}, profiles: {{client: no, client-server: 1.10}}")
        };
        let cluster = crate::support::configs::CLUSTER
            .replace("[127.0.0.1]", &named("k8s"))
            .replace("['127.0.0.1:8889']", &named("etcd"));
        crate::support::configs::render(sandbox, &cluster, "").succeeds();
        let settings =
            crate::support::configs::source(sandbox, "controller-c1", "/etc/glowplug/node.yaml")
                + "node_ip: 192.0.2.11";
        sandbox.write("node.yaml", settings.replace("label: k8s", "label: other"));
        sandbox.sh("mkdir -p root/etc/glowplug; cp -r out/secrets root/etc/glowplug");
        sandbox.node("").refused_for("label");
        sandbox.write("node.yaml", settings);
        sandbox.node("").succeeds();
        sandbox.sh(
            "openssl verify -purpose sslserver -CAfile k8s.pem root/etc/kubernetes/ssl/kubelet.pem
            openssl verify -CAfile etcd.pem root/etc/kubernetes/pki/apiserver/etcd-client.pem",
        );
    });
}

#[test]
fn etcd_may_not_trust_an_intermediate_that_signs_for_workers_nor_its_root() {
    sandboxed(|sandbox| {
        dated_ca(sandbox, "top", [-9, 900], "top");
        dated_ca(sandbox, "issuing", [-9, 900], "top");
        let _cfssl = sandbox.serve_ca("issuing", 8888, &cfssl::config(), "");
        crate::support::configs::render(sandbox, crate::support::configs::CLUSTER, "").succeeds();
        for (cluster, etcd) in [("top", "issuing"), ("issuing", "top")] {
            sandbox.write_settings(&format!(
                "  ca_file: {cluster}.pem\nrole: controller\ncontrollers: [{{name: c1, domain: node1.example.com}}]\n\
                 secrets: {{dir: out/secrets}}\netcd_cfssl: {{servers: [localhost], ca_file: {etcd}.pem}}"
            ));
            sandbox.node("").refused_for("any worker could access etcd");
        }
    });
}

#[test]
fn cfssls_token_follows_no_redirect_to_another_server() {
    sandboxed(|sandbox| {
        sandbox.make_ca("ca");
        sandbox.write_settings("");
        let ca = sandbox.read("ca.pem");
        let other = Server::start(move |_| {
            Response::new(200, json!({"result": {"certificate": ca}}).to_string())
        });
        let url = other.url.clone();
        let _first = Server::start_on(8888, move |request| {
            Response::new(307, "").header(format!("Location: {url}{}", request.path))
        });
        sandbox
            .node("")
            .refused_for("credentials to another server");
        assert_eq!(
            other
                .requests()
                .iter()
                .map(|request| &*request.path)
                .collect::<Vec<_>>(),
            ["/api/v1/cfssl/info"]
        );
    });
}
