//! When certificates are renewed, how servers are reached, and what monitoring sees.

use serde_json::{Value, json};

use crate::support::cfssl::{self, AUTH_KEY};
use crate::support::http::{Response, Server};
use crate::support::{Daemon, Sandbox, eventually, sandboxed};

const SERIAL: &str = "openssl x509 -noout -serial -in root/etc/kubernetes/ssl/node.pem";

/// A server whose certificates last 100 hours, and are issued `age` hours old.
fn serve_aged(sandbox: &Sandbox, age: i32) -> Daemon {
    let mut config = cfssl::config();
    for profile in ["client", "client-server"] {
        config["signing"]["profiles"][profile]["expiry"] = "100h".into();
        config["signing"]["profiles"][profile]["backdate"] = format!("{age}h").into();
    }
    sandbox.serve_ca("ca", 8888, &config, "")
}

fn status(sandbox: &Sandbox, exit: i32) -> Value {
    serde_json::from_str(
        &sandbox
            .run("glowplug status --json --config node.yaml --root root")
            .exits(exit)
            .stdout(),
    )
    .unwrap()
}

#[test]
fn renewal_comes_between_half_and_seven_tenths_of_a_life_but_never_holds_up_a_boot() {
    sandboxed(|sandbox| {
        sandbox.make_ca("ca");
        sandbox.write_settings("");
        for (age, state, exit) in [(49, "ok", 0), (71, "due", 0), (90, "overdue", 1)] {
            let server = serve_aged(sandbox, age);
            sandbox.node("--force").succeeds();
            drop(server);
            assert_eq!(status(sandbox, exit)["certificates"][1]["state"], state);
            let before = sandbox.sh(SERIAL);
            let ran = sandbox.node("--boot").succeeds();
            assert_eq!(
                (ran.stdout().as_str(), ran.stderr().as_str()),
                ("up to date\n", "")
            );

            let _server = serve_aged(sandbox, 1);
            sandbox.node("").succeeds();
            assert_eq!(sandbox.sh(SERIAL) == before, state == "ok");
        }
        let _server = serve_aged(sandbox, -2);
        sandbox.node("--force").refused_for("check both clocks");
    });
}

#[test]
fn status_metrics_and_a_dry_run_show_the_node_without_its_secrets() {
    sandboxed(|sandbox| {
        let _cfssl = sandbox.start_cfssl("eviction_threshold_memory_soft: 1Gi\n");
        assert_eq!(
            status(sandbox, 1)["certificates"][0]["problem"],
            "it is missing"
        );
        sandbox.write(
            "root/var/lib/kubelet/kubeconfig",
            "users:\n- user:\n    token: 5ec2e7\n    client-key-data: 5ec2e7\n",
        );
        assert!(
            !sandbox
                .node("--dry-run")
                .succeeds()
                .stdout()
                .contains("5ec2e7")
        );
        sandbox.write(
            "root/oem/glowplug/install.json",
            r#"{"format": 1, "version": "4459.2.1"}"#,
        );
        sandbox.sh("mkdir -p root/etc/prom-text-collectors");
        sandbox.node("").succeeds();

        let report = status(sandbox, 0);
        let expiry = |file: &str, format: &str| {
            sandbox.sh(&format!("date -u -d \"$(openssl x509 -noout -enddate -in root/etc/kubernetes/ssl/{file} | cut -d= -f2)\" +{format}"))
        };
        assert_eq!(
            report["certificates"][0]["not_after"],
            expiry("ca.pem", "%FT%TZ")
        );
        assert_eq!(
            (&report["install"]["version"], &report["changes"]),
            (&json!("4459.2.1"), &json!([]))
        );
        assert!(
            sandbox
                .sh("glowplug status --config node.yaml --root root")
                .contains(&expiry("node.pem", "%FT%TZ"))
        );
        let metrics = sandbox.sh("cat root/etc/prom-text-collectors/*.prom");
        for series in [
            &format!(
                "expiry_timestamp_seconds{{path=\"/etc/kubernetes/ssl/kubelet.pem\"}} {}\n",
                expiry("kubelet.pem", "%s")
            ),
            "\nglowplug_last_success_timestamp_seconds 1",
            "machine_role{role=\"worker\"} 1",
            "\nnode_eviction_threshold 1073741824",
        ] {
            assert!(metrics.contains(series), "{series} in {metrics}");
        }

        sandbox.write_settings("system_reserved_cpu: 200m");
        let (before, diff) = (
            sandbox.snapshot(),
            sandbox.node("--dry-run").succeeds().stdout(),
        );
        assert!(diff.contains("\n-  cpu: 100m\n+  cpu: 200m\n"), "{diff}");
        assert_eq!(status(sandbox, 1)["changes"][0]["action"], "write");
        assert_eq!(sandbox.snapshot(), before);
    });
}

#[test]
fn the_scripts_files_and_config_are_adopted_and_an_open_key_is_closed() {
    sandboxed(|sandbox| {
        let _cfssl = sandbox.start_cfssl("");
        let client = |key: &str| {
            json!({
                "signing": {"default": {"auth_remote": {"remote": "server", "auth_key": "client"}}},
                "auth_keys": {"client": {"type": "standard", "key": key}},
                "remotes": {"server": "localhost:1,localhost:8888"},
            })
            .to_string()
        };
        sandbox.write("config.json", client(AUTH_KEY));
        sandbox.sh(r#"mkdir -p root/etc/kubernetes/ssl; cp ca.pem root/etc/kubernetes/ssl
            for name in node kubelet; do
              echo '{"CN":"system:'$name':node1.example.com","names":[{"O":"system:'$name's"}],"key":{"algo":"ecdsa","size":384}}' |
                cfssl gencert -config config.json -profile client-server -hostname 192.0.2.10,node1.example.com - | cfssljson -bare root/etc/kubernetes/ssl/$name
            done
            chmod 644 root/etc/kubernetes/ssl/node-key.pem
            sed -i '/servers/d; s/auth_key_file.*/config_file: config.json/' node.yaml"#);
        let before = sandbox.sh(SERIAL);
        sandbox.node("").succeeds();
        assert_eq!(
            sandbox.sh(&format!(
                "stat -Lc %a root/etc/kubernetes/ssl/node-key.pem; {SERIAL}"
            )),
            format!("600\n{before}")
        );
        for key in [AUTH_KEY, "file:cfssl.key", "env:KEY"] {
            sandbox.write("config.json", client(key));
            let log = sandbox
                .run(&format!(
                    "KEY={AUTH_KEY} glowplug node --config node.yaml --root root --force"
                ))
                .succeeds()
                .stderr();
            assert!(
                log.contains("skipped the failing server http://localhost:1/"),
                "{log}"
            );
        }
        sandbox
            .node("--force")
            .refused_for("variable KEY, which is not set");
    });
}

#[test]
fn a_late_key_and_a_late_server_are_waited_for_and_runs_do_not_collide() {
    sandboxed(|sandbox| {
        sandbox.make_ca("ca");
        sandbox.write_settings("");
        let _broken = Server::start_on(81, |_| Response::new(503, ""));
        sandbox.sh("mv cfssl.key later; sed -i 's|servers: .|&127.0.0.1:81, |' node.yaml");
        let mut runs = ["a", "b", "c"].map(|name| {
            sandbox.start(name, "glowplug node --config node.yaml --root root --force")
        });
        let logged = |text: &str| {
            eventually(text, || {
                sandbox.sh("cat [abc].log").contains(text).then_some(())
            })
        };
        logged("trying again");
        let _cfssl = sandbox.serve_ca("ca", 8888, &cfssl::config(), "");
        logged("cfssl.key is missing or empty; waiting");
        sandbox.sh("mv later cfssl.key");
        assert!(
            runs.iter_mut()
                .all(|run| run.child.wait().unwrap().success())
        );
        assert_eq!(sandbox.node("").succeeds().stdout(), "up to date\n");
        assert_eq!(sandbox.sh("ls -A root/etc/kubernetes/ssl | wc -l"), "9");
    });
}

#[test]
fn a_full_disk_leaves_the_old_pairs() {
    sandboxed(|sandbox| {
        let _cfssl = sandbox.start_cfssl("");
        sandbox.sh("mkdir root; mount -t tmpfs -o size=256k none root");
        sandbox.node("").succeeds();
        for free_pages in 0..2 {
            sandbox.sh(&format!(
                "cat /dev/zero >> root/filler || true; truncate -s -{} root/filler",
                free_pages * 4096
            ));
            sandbox.node("--force").fails(1, "No space left");
            assert_eq!(sandbox.node("").succeeds().stdout(), "up to date\n");
        }
    });
}

#[test]
fn cfssl_is_reached_over_mutual_tls() {
    sandboxed(|sandbox| {
        ["ca", "tls"].iter().for_each(|name| sandbox.make_ca(name));
        sandbox.sh(r#"for name in server client; do echo '{"CN":"'$name'"}' | cfssl gencert -ca tls.pem -ca-key tls-key.pem -hostname 127.0.0.1 - | cfssljson -bare $name; done"#);
        let _cfssl = sandbox.serve_ca(
            "ca",
            8888,
            &cfssl::config(),
            "-tls-cert server.pem -tls-key server-key.pem -mutual-tls-ca tls.pem",
        );
        let run = |more: &str| {
            sandbox.write_settings(more);
            sandbox.sh("sed -i s/http:/https:/ node.yaml");
            sandbox.node("--timeout 2")
        };
        run("").refused_for("tls_ca_file");
        run("  tls_ca_file: tls.pem").refused_for("tls_cert_file");
        run("  tls_ca_file: tls.pem\n  tls_cert_file: client.pem\n  tls_key_file: client-key.pem")
            .succeeds();
    });
}

/// A stand-in for systemd, which records what it is asked, and says that every unit is active.
fn pretend_systemd(sandbox: &Sandbox) {
    sandbox.write("systemctl", "#!/bin/sh\necho \"$*\" >> ~/asked\n");
    sandbox.sh(
        "chmod +x systemctl; touch asked; mkdir -p /run/systemd/system; mount --bind systemctl $(command -v systemctl)",
    );
}

#[test]
fn a_running_kubelet_serves_the_renewed_certificate_and_is_restarted_only_if_it_does_not() {
    sandboxed(|sandbox| {
        sandbox.become_node();
        let cfssl = sandbox.start_cfssl("");
        sandbox.sh("glowplug node --config node.yaml");
        pretend_systemd(sandbox);
        let serves_stored = || {
            let served = "openssl s_client -connect 127.0.0.1:10250 -servername node1.example.com 2>&1 | openssl x509";
            sandbox
                .run(&format!("cmp <({served}) /etc/kubernetes/ssl/kubelet.pem"))
                .output
                .status
                .success()
        };
        let restarts = |flags: &str| {
            sandbox
                .sh(&format!(
                    ": > asked; glowplug node --config node.yaml {flags} >&2; cat asked"
                ))
                .contains("try-restart --no-block kubelet.service")
        };
        let mut kubelet = sandbox.start_kubelet();
        eventually("the kubelet", || serves_stored().then_some(()));
        for _ in 0..2 {
            assert!(!restarts("--force") && serves_stored());
        }
        assert!(kubelet[0].child.try_wait().unwrap().is_none());

        // A client that dials the address goes on getting the first certificate, which must not run out.
        drop((cfssl, kubelet));
        let aged = serve_aged(sandbox, 90);
        restarts("--force");
        drop(aged);
        let kubelet = sandbox.start_kubelet();
        eventually("the kubelet", || serves_stored().then_some(()));
        let _cfssl = serve_aged(sandbox, 1);
        assert!(restarts("") && serves_stored());

        // As before Kubernetes 1.31.
        sandbox.write_settings("feature_gates: {ReloadKubeletServerCertificateFile: false}");
        assert!(restarts(""));
        assert!(sandbox.read("asked").starts_with("daemon-reload\n"));
        drop(kubelet);
        let _kubelet = sandbox.start_kubelet();
        eventually("the kubelet", || serves_stored().then_some(()));
        assert!(!restarts("") && restarts("--force"));
    });
}
