//! A control plane from settings alone.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use base64::prelude::*;

pub use crate::support::control_plane::*;
use crate::support::hosts::{HUB, Host};
use crate::support::http::{Response, Server};
use crate::support::{Sandbox, sandboxed};

#[test]
fn three_controllers_and_a_worker_come_up_and_renew_while_the_api_answers() {
    sandboxed(|sandbox| {
        let hosts = sandbox.start_hosts(&["c1", "c2", "c3", "w1"]);
        let ([first, _, third, worker], controllers) = (hosts.first_chunk().unwrap(), &hosts[..3]);
        let _signers = set_up(sandbox, controllers, "");
        sandbox.write("worker.yaml", worker_settings(HUB));
        worker.sh("glowplug node --config worker.yaml");
        let _members: Vec<_> = controllers.iter().map(start_etcd).collect();
        soon(first, &format!("{ETCDCTL} endpoint health --cluster"));
        let mut pods: Vec<_> = controllers
            .iter()
            .map(|host| start_pod(host, COMPONENTS[0]))
            .collect();
        for host in controllers {
            assert!(
                host.sh("glowplug apply --timeout 180")
                    .contains("applied DaemonSet flannel")
            );
            pods.extend(COMPONENTS[1..].iter().map(|name| start_pod(host, name)));
        }
        for host in controllers {
            soon(
                host,
                "curl -fsk https://127.0.0.1:10257/healthz && curl -fsk https://127.0.0.1:10259/healthz",
            );
        }
        // No pod is admitted until the controller-manager has won its lease and made this account.
        soon(
            first,
            &format!("{KUBECTL} -n kube-system get serviceaccount default"),
        );
        first.sh(&format!("{KUBECTL} apply --dry-run=server --validate=strict -f /etc/kubernetes/manifests -f /etc/kubernetes/cluster-manifests"));
        assert_eq!(
            first.sh(&format!(
                "{KUBECTL} -n kube-system get deploy kube-dns -o jsonpath={{.spec.replicas}}"
            )),
            "3"
        );

        let _kubelet = worker.enter(|| sandbox.start_kubelet());
        soon(
            first,
            &format!(
                "{KUBECTL} get node w1.example.com -o jsonpath={{.spec.podCIDR}} | grep ^10.2.0.0/24"
            ),
        );
        soon(
            third,
            &format!("{KUBECTL} get --raw /api/v1/nodes/w1.example.com/proxy/configz"),
        );
        soon(
            first,
            &format!(
                "{KUBECTL} -n kube-system get pods -l k8s-app=kube-proxy -o wide | grep w1.example.com"
            ),
        );
        dns_answers(first, worker);
        a_node_cannot_open_etcd_or_pose_as_the_proxy(worker);
        renew_one_at_a_time(sandbox, controllers);
    });
}

/// Real CoreDNS, with the Corefile and the rights of its own account.
fn dns_answers(controller: &Host<'_>, worker: &Host<'_>) {
    controller.sh(&format!(
        "{KUBECTL} -n kube-system get configmap coredns -o jsonpath={{.data.Corefile}} > Corefile
        mkdir account; cp ca.pem account/ca.crt; {KUBECTL} -n kube-system create token coredns > account/token"
    ));
    worker.sh(&format!("mkdir -p /run/secrets/kubernetes.io; cp -r account /run/secrets/kubernetes.io/serviceaccount; rm -f /etc/resolv.conf; echo nameserver {HUB} > /etc/resolv.conf"));
    let _dns = worker.start(
        "coredns",
        "env KUBERNETES_SERVICE_HOST=c2.example.com KUBERNETES_SERVICE_PORT=6443 coredns -conf Corefile",
    );
    soon(
        worker,
        "busybox nslookup -type=a coredns.kube-system.svc.k8s.test 127.0.0.1 | grep -w 10.3.0.10",
    );
    worker
        .sh("busybox nslookup -type=a kube-dns.kube-system.svc.k8s.test 127.0.0.1 | grep -F 10.3.");
    let token = controller.sh("cut -d . -f 1 account/token");
    let header = String::from_utf8(BASE64_URL_SAFE_NO_PAD.decode(token).unwrap()).unwrap();
    assert!(header.contains(r#""alg":"RS256""#), "{header}");
}

fn a_node_cannot_open_etcd_or_pose_as_the_proxy(worker: &Host<'_>) {
    let as_node =
        "curl -sS --cert /etc/kubernetes/ssl/node.pem --key /etc/kubernetes/ssl/node-key.pem";
    assert!(
        !worker
            .run(&format!(
                "{as_node} --cacert etcd.pem https://c1.example.com:2379/version"
            ))
            .output
            .status
            .success()
    );
    soon(
        worker,
        "grep 'rejected connection from .192.0.2.14.*unknown authority' c1-etcd.log",
    );
    let pose = "--cacert ca.pem -H 'X-Remote-User: boss' -H 'X-Remote-Group: system:masters' https://c1.example.com:6443/api/v1/secrets";
    assert!(
        worker
            .sh(&format!("{as_node} {pose}"))
            .contains("User \\\"system:node:w1.example.com\\\" cannot")
    );
    assert!(
        worker
            .sh(&format!(
                "curl -sS --cert secrets/proxy.pem --key secrets/proxy-key.pem {pose}"
            ))
            .contains("SecretList")
    );
}

fn renew_one_at_a_time(sandbox: &Sandbox, controllers: &[Host<'_>]) {
    sandbox.sh(r#"echo '{"CN":"watcher","names":[{"O":"system:masters"}]}' | cfssl gencert -ca ca.pem -ca-key ca-key.pem - | cfssljson -bare watcher"#);
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let watcher = scope.spawn(|| {
            for name in ["c1", "c2", "c3"].iter().cycle().take(3000).take_while(|_| !is_done.load(Relaxed)) {
                sandbox.sh(&format!("curl -fsS -m 30 --cacert ca.pem --cert watcher.pem --key watcher-key.pem https://{name}.example.com:6443/api/v1/namespaces; sleep 0.1"));
            }
        });
        for host in controllers {
            let written = host.sh("glowplug node --force");
            assert!(
                written.lines().count() == 20 && written.lines().all(|line| line.ends_with(".pem")),
                "{written}"
            );
            for (port, file) in [
                (6443, "apiserver/apiserver"),
                (2379, "etcd/server"),
                (2380, "etcd/peer"),
            ] {
                soon(
                    host,
                    &format!(
                        "cmp <(openssl s_client -connect {}.example.com:{port} 2>&1 | openssl x509) /etc/kubernetes/pki/{file}.pem",
                        host.name
                    ),
                );
            }
            soon(host, &format!("{KUBECTL} get --raw /readyz"));
            host.sh("glowplug status");
        }
        is_done.store(true, Relaxed);
        watcher.join().unwrap();
    });
}

#[test]
fn unsafe_or_incomplete_controllers_are_refused_and_secrets_can_be_fetched() {
    sandboxed(|sandbox| {
        let _signers = start_signers(sandbox);
        let run = |change: &dyn Fn(String) -> String| {
            sandbox.write(
                "node.yaml",
                change(format!(
                    "{}node_name: c2.example.com\nnode_ip: 192.0.2.12\nsecrets: {{dir: secrets}}\n",
                    controller_settings("127.0.0.1", 3)
                )),
            );
            sandbox.node("--timeout 1")
        };
        sandbox.sh("cp -r secrets shared; cp ca.pem shared/proxy-ca.pem");
        for (from, to, cause) in [
            ("etcd_cfssl", "#", "etcd_cfssl is missing"),
            (":8889", ":8888", "any worker could access etcd"),
            (
                "127.0.0.1:8889",
                "localhost:8888",
                "has the same CA as cfssl",
            ),
            ("node_name: c2", "node_name: c4", "any of the controllers"),
            (
                "dir: secrets",
                "dir: nowhere",
                "nowhere/signing-key.pem is missing",
            ),
            (
                "dir: secrets",
                "dir: shared",
                "could pose as the front proxy",
            ),
            ("{name: c3", "{name: C1", "c1 is repeated"),
            ("role:", "pod_cidr: 10.0.0.0/8\nrole:", "overlap"),
            (
                "role:",
                "container_images: {hyperkube: x}\nrole:",
                "no hyperkube",
            ),
        ] {
            run(&|settings| settings.replace(from, to)).refused_for(cause);
            assert_eq!(sandbox.snapshot(), "");
        }

        // As the cfssl scripts make them.
        sandbox.make_ca("proxy-ca");
        sandbox.sh(r#"cp proxy-ca.pem secrets; openssl ecparam -name prime256v1 -genkey -out secrets/signing-key.pem
            echo '{"CN":"aggregator"}' | cfssl gencert -ca proxy-ca.pem -ca-key proxy-ca-key.pem - | cfssljson -bare secrets/proxy"#);
        let folder = sandbox.path("secrets");
        let server = Server::start(move |request| match request.header("authorization") {
            Some(given)
                if given == format!("Basic {}", BASE64_STANDARD.encode("apiserver:5ec2e7")) =>
            {
                Response::file(&folder, request)
            }
            _ => Response::new(401, ""),
        });
        let fetching = |password: &str| {
            run(&|settings| {
                let settings = settings.replace(
                    "dir: secrets",
                    &format!("url: '{}', password: {password}", server.url),
                );
                settings.replace("etcd_cfssl", "networking: none\netcd_shares_ca: true\n#")
            })
        };
        assert!(
            !fetching("5ec2e8")
                .refused_for("HTTP 401")
                .stderr()
                .contains("5ec2e8")
        );
        assert!(!fetching("5ec2e7").succeeds().stdout().contains("flannel"));
        assert_eq!(fetching("5ec2e8").succeeds().stdout(), "up to date\n");
        sandbox.sh("cmp <(openssl pkey -pubout -in secrets/signing-key.pem) root/etc/kubernetes/pki/apiserver/signing-key.pub; grep -q allowed-names=aggregator root/etc/kubernetes/manifests/kube-apiserver.yaml");
        let owners = sandbox.sh("cd root/etc/kubernetes/pki; stat -Lc %a:%u etcd/peer-key.pem {apiserver,controller-manager}/signing-key.pem admin/admin-key.pem | xargs");
        assert_eq!(owners, "600:232 600:61001 600:61002 600:0");
    });
}
