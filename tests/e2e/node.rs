//! `glowplug node` against real cfssl.

use serde_json::{Value, json};

use crate::support::cfssl::{self, AUTH_KEY};
use crate::support::configs::KUBELET_CONFIG;
use crate::support::http::{Response, Server};
use crate::support::tracer::Fault;
use crate::support::{Sandbox, sandboxed};

pub fn describe(sandbox: &Sandbox, name: &str) -> String {
    sandbox.sh(&format!(
        "openssl x509 -noout -text -in root/etc/kubernetes/ssl/{name}.pem"
    ))
}

#[test]
fn issues_both_certificates_and_a_second_run_changes_nothing() {
    sandboxed(|sandbox| {
        let cfssl = sandbox.start_cfssl("");
        assert!(
            sandbox
                .node("--dry-run")
                .succeeds()
                .stdout()
                .contains("would issue /etc/kubernetes/ssl/node.pem: it is missing")
        );
        assert!(!sandbox.path("root").exists());
        let log = sandbox
            .run("umask 077; glowplug node -v --config node.yaml --root root")
            .succeeds()
            .stderr();
        assert!(!log.contains(AUTH_KEY));
        for (name, organisation, purpose) in [
            ("node", "system:nodes", "sslclient"),
            ("kubelet", "system:kubelets", "sslserver"),
        ] {
            let text = describe(sandbox, name);
            for part in [
                &format!("O = {organisation}, CN = system:{name}:node1.example.com"),
                "DNS:node1.example.com, IP Address:192.0.2.10",
                "P-384",
            ] {
                assert!(text.contains(part), "{part} in {text}");
            }
            sandbox.sh(&format!("cd root/etc/kubernetes/ssl; openssl verify -purpose {purpose} -CAfile ca.pem {name}.pem
                                 cmp <(openssl x509 -pubkey -noout -in {name}.pem) <(openssl pkey -pubout -in {name}-key.pem)"));
        }
        assert_eq!(
            sandbox.sh("cd root/etc/kubernetes/ssl; cmp ca.pem ~/ca.pem; stat -Lc %a . node.pem *-key.pem | xargs"),
            "755 644 600 600"
        );
        let kubeconfig = sandbox.yaml("root/var/lib/kubelet/kubeconfig");
        assert_eq!(
            kubeconfig["clusters"][0]["cluster"]["server"],
            "https://192.0.2.10:6443"
        );
        assert_eq!(
            kubeconfig["users"][0]["user"]["client-key"],
            "/etc/kubernetes/ssl/node-key.pem"
        );

        drop(cfssl);
        let before = sandbox.snapshot();
        assert_eq!(sandbox.node("").succeeds().stdout(), "up to date\n");
        assert_eq!(sandbox.snapshot(), before);
        sandbox
            .node("--force --timeout 1")
            .refused_for("Connection refused");
        assert_eq!(sandbox.snapshot(), before);
    });
}

#[test]
fn only_what_is_wrong_is_reissued() {
    sandboxed(|sandbox| {
        let _cfssl = sandbox.start_cfssl("");
        sandbox.node("").succeeds();
        for (damage, reason, rewritten) in [
            ("rm root/etc/kubernetes/ssl/node.pem", "it is missing", 2),
            (
                "echo junk > root/etc/kubernetes/ssl/node.pem",
                "cannot be read",
                2,
            ),
            (
                "cd root/etc/kubernetes/ssl; cat kubelet-key.pem > node-key.pem",
                "another key",
                2,
            ),
            (
                "sed -i 's/ip: 192.0.2.10/ip: 2001:db8::1/' node.yaml",
                "other names",
                5,
            ),
            ("sed -i s/Node1/node2/ node.yaml", "another subject", 6),
            ("rm root/etc/kubernetes/ssl/ca.pem", "", 1),
        ] {
            sandbox.sh(damage);
            let ran = sandbox.node("").succeeds();
            assert!(ran.stderr().contains(reason), "{}", ran.stderr());
            assert_eq!(ran.stdout().matches("wrote").count(), rewritten, "{damage}");
        }
    });
}

#[test]
fn without_a_key_it_uses_sign() {
    sandboxed(|sandbox| {
        sandbox.make_ca("ca");
        let mut config = cfssl::config();
        for profile in ["client", "client-server"] {
            config["signing"]["profiles"][profile]
                .as_object_mut()
                .unwrap()
                .remove("auth_key");
        }
        let _cfssl = sandbox.serve_ca("ca", 8888, &config, "");
        sandbox.write_settings("");
        sandbox.node("").refused_for("the profile takes no key");
        sandbox.sh("sed -i '/auth_key_file/d; s|http://127.0.0.1:8888|127.0.0.1|' node.yaml");
        sandbox.node("").succeeds();
        assert!(describe(sandbox, "node").contains("system:node:node1.example.com"));
    });
}

#[test]
fn cfssls_refusals_are_explained_without_the_key() {
    sandboxed(|sandbox| {
        let _cfssl = sandbox.start_cfssl("");
        for (key, cause) in [
            ("abcdef0123456789", "invalid token: the auth key is wrong"),
            ("abcdef012345678x", "hex digits"),
        ] {
            sandbox.write("cfssl.key", key);
            assert!(
                !sandbox
                    .node("-v")
                    .refused_for(cause)
                    .stderr()
                    .contains("abcdef")
            );
        }
        sandbox.sh("sed -i /auth_key_file/d node.yaml");
        sandbox.node("").refused_for("404");
        assert_eq!(sandbox.snapshot(), "");
    });
}

#[test]
fn a_reply_that_is_not_what_was_asked_for_replaces_nothing() {
    sandboxed(|sandbox| {
        let cfssl = sandbox.start_cfssl("");
        sandbox.node("").succeeds();
        drop(cfssl);
        let before = sandbox.snapshot();
        sandbox.make_ca("other");
        sandbox.sh("sed -i /auth_key_file/d node.yaml");
        sandbox.write(
            "client-only.json",
            json!({"signing": {"default": {"expiry": "9h", "usages": ["signing", "client auth"]}}})
                .to_string(),
        );
        sandbox.write(
            "spent.json",
            json!({"signing": {"default": {"expiry": "1m", "usages": ["signing", "client auth"]}}})
                .to_string(),
        );
        sandbox.write(
            "subject.json",
            r#"{"CN": "admin", "names": [{"O": "system:masters"}]}"#,
        );
        // A stand-in for the server, which signs with the real cfssl as the file `how` says.
        let signer = Sandbox {
            folder: sandbox.folder.clone(),
        };
        let _server = Server::start_on(8888, move |request| {
            let asked: Value = serde_json::from_slice(&request.body).unwrap();
            let certificate = match asked["certificate_request"].as_str() {
                None => signer.read("ca.pem"),
                Some(csr) => {
                    let csr =
                        signer.write(&format!("{}.csr", asked["profile"].as_str().unwrap()), csr);
                    let signed = signer.sh(&format!(
                        "csr={csr}; cfssl sign -ca ca.pem -ca-key ca-key.pem {}",
                        signer.read("how")
                    ));
                    serde_json::from_str::<Value>(&signed).unwrap()["cert"]
                        .as_str()
                        .unwrap()
                        .to_owned()
                }
            };
            Response::new(
                200,
                json!({"success": true, "result": {"certificate": certificate}}).to_string(),
            )
        });
        for (how, cause) in [
            ("other.csr", "another key"),
            ("-hostname node1.example.com $csr", "other names"),
            (
                "-hostname node1.example.com,192.0.2.10,evil.example.com $csr",
                "other names",
            ),
            ("$csr subject.json", "another subject"),
            (
                "-config client-only.json $csr",
                "lacks the usage \"server auth\"",
            ),
            ("-config spent.json $csr", "expired"),
            ("-ca other.pem -ca-key other-key.pem $csr", "does not chain"),
        ] {
            sandbox.write("how", how);
            sandbox.node("--force").refused_for(cause);
            assert_eq!(sandbox.snapshot(), before);
        }
    });
}

#[test]
fn name_and_address_come_from_the_host_or_its_cloud() {
    sandboxed(|sandbox| {
        let _cfssl = sandbox.start_cfssl("");
        sandbox.sh("sed -i '/^node_/d' node.yaml; hostname Host7; echo '127.0.1.1 Host7.Example.org Host7' > hosts; mount --bind hosts /etc/hosts");
        sandbox.node("").refused_for("set node_ip");
        sandbox.sh("ip link add eth0 type veth; ip link set eth0 up; ip address add 192.0.2.7/24 dev eth0; ip route add default dev eth0");
        sandbox.node("").succeeds();
        assert!(describe(sandbox, "node").contains("DNS:host7.example.org, IP Address:192.0.2.7"));
        // With no answer from the resolver, the name that was certified stays.
        sandbox.sh("echo '127.0.1.1 Host7' > hosts");
        assert_eq!(sandbox.node("").succeeds().stdout(), "up to date\n");

        let metadata = Server::start(|request| {
            let has = |name, value| request.header(name) == Some(value);
            let (aws, gce) = (
                has("x-aws-ec2-metadata-token", "TOKEN"),
                has("metadata-flavor", "Google"),
            );
            let answer = match (request.method.as_str(), request.path.as_str()) {
                _ if request.repeat == 0 => return Response::new(503, ""),
                ("PUT", "/latest/api/token")
                    if has("x-aws-ec2-metadata-token-ttl-seconds", "600") =>
                {
                    "TOKEN"
                }
                ("GET", "/latest/meta-data/local-hostname") if aws => {
                    "IP-10-0-0-1.ec2.internal corp.example"
                }
                ("GET", "/latest/meta-data/local-ipv4") if aws => "10.0.0.1",
                ("GET", "/computeMetadata/v1/instance/hostname") if gce => {
                    "vm.c.project.internal\n"
                }
                ("GET", "/computeMetadata/v1/instance/network-interfaces/0/ip") if gce => {
                    "10.0.0.2"
                }
                ("GET", "/latest/meta-data/placement/availability-zone") if aws => "eu-west-1a",
                ("GET", "/latest/meta-data/instance-id") if aws => "i-0abc",
                ("GET", "/computeMetadata/v1/project/project-id") if gce => "project",
                ("GET", "/computeMetadata/v1/instance/zone") if gce => "projects/7/zones/us-a",
                ("GET", "/computeMetadata/v1/instance/name") if gce => "vm",
                _ => return Response::new(401, ""),
            };
            Response::new(200, answer)
        });
        for (cloud, name, address, id) in [
            (
                "aws",
                "ip-10-0-0-1.ec2.internal",
                "10.0.0.1",
                "aws:///eu-west-1a/i-0abc",
            ),
            (
                "gce",
                "vm.c.project.internal",
                "10.0.0.2",
                "gce://project/us-a/vm",
            ),
        ] {
            sandbox.sh(&format!(
                "rm -r root; export AWS_EC2_METADATA_SERVICE_ENDPOINT={0} GCE_METADATA_HOST={1}
                 glowplug node --root root --config <(cat node.yaml; echo cloud_provider: {cloud})",
                metadata.url,
                &metadata.url[7..]
            ));
            assert!(
                describe(sandbox, "kubelet").contains(&format!("DNS:{name}, IP Address:{address}"))
            );
            let config = sandbox.yaml("root/etc/kubernetes/config/node-kubelet-conf.yaml");
            assert_eq!(config["providerID"], id);
            let flags = sandbox.read("root/etc/kubernetes/config/kubelet.env");
            assert!(
                flags.contains(&format!("--hostname-override={name} --node-ip={address}"))
                    && flags.contains("--cloud-provider=external")
            );
        }
    });
}

#[test]
fn the_cpu_manager_policy_in_force_is_kept() {
    sandboxed(|sandbox| {
        let _cfssl = sandbox.start_cfssl("");
        let policy = || {
            sandbox.node("").succeeds();
            sandbox.yaml(KUBELET_CONFIG)["cpuManagerPolicy"].clone()
        };
        assert_eq!(policy(), Value::Null);
        sandbox.write(
            KUBELET_CONFIG,
            "kind: KubeletConfiguration\ncpuManagerPolicy: \"static\"\n",
        );
        assert_eq!([policy(), policy()], ["static", "static"]);
        sandbox.write(
            "root/var/lib/kubelet/cpu_manager_state",
            r#"{"policyName":"none"}"#,
        );
        assert_eq!(policy(), Value::Null);
        sandbox.write(
            "root/var/lib/kubelet/cpu_manager_state",
            r#"{"policyName":"static","defaultCpuSet":"0-1","checksum":1}"#,
        );
        assert_eq!(policy(), "static");
        for (setting, cause) in [
            ("kubelet_config: {cpuManagerPolicy: none}", "drain the node"),
            ("system_reserved_cpu: 0", "above 0"),
        ] {
            sandbox.write_settings(setting);
            sandbox.node("").refused_for(cause);
        }
    });
}

#[test]
fn no_link_leads_out_of_the_root() {
    sandboxed(|sandbox| {
        let _cfssl = sandbox.start_cfssl("");
        sandbox.sh("mkdir -p host/{kubelet,ssl,metrics} root/{var/lib,etc/kubernetes/config,host/ssl} root$PWD/host/metrics
            echo own | tee host/{kubelet/kubeconfig,ssl/ca.pem,env}
            ln -s $PWD/host/kubelet root/var/lib/kubelet; ln -s ../../../host/ssl root/etc/kubernetes/ssl
            ln -s $PWD/host/metrics root/etc/prom-text-collectors; ln -s $PWD/host/env root/etc/kubernetes/config/kubelet.env");
        let host = || sandbox.sh("find host -printf '%p %C@\\n'");
        let before = host();
        assert!(
            !sandbox
                .node("--dry-run")
                .succeeds()
                .stdout()
                .contains("-own")
        );
        sandbox.node("").succeeds();
        sandbox.sh(
            "glowplug status --config node.yaml --root root; cmp ca.pem root/host/ssl/ca.pem
            test -s root$PWD/host/kubelet/kubeconfig -a -s root$PWD/host/metrics/glowplug.prom",
        );
        assert_eq!(host(), before);
        // A folder on a disk that is not mounted is no first boot.
        sandbox.sh("mv root/host/ssl root/host/away");
        sandbox
            .node("")
            .refused_for("ssl is a broken symbolic link");
    });
}

#[test]
fn the_run_after_a_kill_or_a_full_disk_leaves_no_drafts() {
    sandboxed(|sandbox| {
        let _cfssl = sandbox.start_cfssl("");
        let force = "glowplug node --config node.yaml --root root --force";
        let count = || sandbox.sh("find root | wc -l");
        sandbox.sh(&format!("mkdir -p root/etc/prom-text-collectors; {force}"));
        let (clean, (_, calls)) = (count(), sandbox.traced(force, |_| Fault::None));
        for call in (0..calls).step_by(3) {
            let fault = if call % 2 == 0 {
                Fault::Kill
            } else {
                Fault::Error(libc::ENOSPC)
            };
            sandbox.traced(
                force,
                |number| if number >= call { fault } else { Fault::None },
            );
            assert_eq!(sandbox.node("").succeeds().stdout(), "up to date\n");
            assert_eq!(count(), clean, "{fault:?} at call {call}");
        }
    });
}

#[test]
fn a_result_that_cannot_be_written_is_a_failure_and_a_log_is_not() {
    sandboxed(|sandbox| {
        let _cfssl = sandbox.start_cfssl("");
        sandbox.write("config.ign", crate::support::CONFIG);
        let paths = "--config node.yaml --root root";
        for command in [
            "--help",
            "--version",
            "help node",
            "completions bash",
            "disks",
            "translate config.ign",
            &format!("node {paths}"),
            &format!("status {paths}"),
        ] {
            for output in ["> /dev/full", "1< /dev/null"] {
                sandbox
                    .run(&format!("glowplug {command} {output}"))
                    .fails(1, "standard output");
            }
            sandbox
                .run(&format!("glowplug {command} &> /dev/full"))
                .exits(1);
        }
        sandbox.sh(&format!("glowplug node {paths} --force 2> /dev/full"));
        sandbox.run("glowplug --nonsense 2> /dev/full").exits(2);
        sandbox
            .run("mkdir man; mount -t tmpfs -o size=4k none man; glowplug man man")
            .fails(1, "No space left");
    });
}
