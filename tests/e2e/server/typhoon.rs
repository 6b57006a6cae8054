//! A running cluster that is laid out as Typhoon's is imported, and every controller is replaced.
//! etcd, Kubernetes and the server are real; wiping a host's files stands in for its reinstall.

use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use crate::controllers::{COMPONENTS, soon, start_etcd, start_pod};
use crate::support::cluster::SANDBOX_KUBELET_FLAGS;
use crate::support::hosts::{HUB, Host};
use crate::support::typhoon::{self, TOKEN};
use crate::support::{Daemon, Sandbox, sandboxed};

const ADMIN: &str = "kubectl --kubeconfig typhoon/admin.conf --request-timeout 30s";
const KUBELET_PAIR: &str = "/var/lib/kubelet/pki/kubelet-client-current.pem";

/// A load balancer that gives each connection to the next controller that is not `resting`.
fn start_balancer(resting: Arc<AtomicUsize>) {
    let listener = TcpListener::bind((HUB, 6443)).unwrap();
    let pass = |mut from: TcpStream, mut to: TcpStream| {
        thread::spawn(move || {
            let _ = std::io::copy(&mut from, &mut to);
            to.shutdown(Shutdown::Both)
        })
    };
    thread::spawn(move || {
        for (connection_number, client) in listener.incoming().flatten().enumerate() {
            let mut order = (0..3).map(|step| (connection_number + step) % 3);
            let server = order.find_map(|index| {
                let address = format!("192.0.2.{}:6443", 11 + index);
                (index != resting.load(Relaxed)).then(|| TcpStream::connect(address).ok())?
            });
            if let Some(server) = server {
                pass(client.try_clone().unwrap(), server.try_clone().unwrap());
                pass(server, client);
            }
        }
    });
}

fn start_old_etcd(host: &Host<'_>) -> Daemon {
    host.sh("mkdir -p /etc/kubernetes; cp -r typhoon /etc/kubernetes/pki");
    let url = |name: &str, port: u16| format!("https://{name}.example.com:{port}");
    let members = ["c1", "c2", "c3"].map(|name| format!("{name}={}", url(name, 2380)));
    let (name, members) = (&host.name, members.join(","));
    let (client, peer) = (url(name, 2379), url(name, 2380));
    host.start(
        "old-etcd",
        &format!(
            "env -C /etc/kubernetes/pki etcd --name {name} --data-dir /var/lib/etcd --initial-cluster {members} \
            --advertise-client-urls {client} --initial-advertise-peer-urls {peer} --strict-reconfig-check \
            --listen-client-urls https://0.0.0.0:2379 --listen-peer-urls https://0.0.0.0:2380 \
            --trusted-ca-file etcd-ca.crt --cert-file server.crt --key-file server.key --client-cert-auth \
            --peer-trusted-ca-file etcd-ca.crt --peer-cert-file peer.crt --peer-key-file peer.key --peer-client-cert-auth"
        ),
    )
}

fn start_old(host: &Host<'_>, name: &str) -> Daemon {
    let flags = typhoon::flags(name).join("' '");
    host.start(&format!("old-{name}"), &format!("{name} '{flags}'"))
}

/// Creates what Typhoon's manifests give to kubelets, and some objects of the user's.
fn fill(first: &Host<'_>) {
    let ([id, secret], requests) = (
        TOKEN,
        "system:certificates.k8s.io:certificatesigningrequests",
    );
    soon(first, &format!("{ADMIN} get serviceaccount default"));
    first.sh(&format!(
        "{ADMIN} -n kube-system create secret generic bootstrap-token-{id} --type bootstrap.kubernetes.io/token \
            --from-literal token-id={id} --from-literal token-secret={secret} --from-literal usage-bootstrap-authentication=true
        bind() {{ {ADMIN} create clusterrolebinding $1 --clusterrole $2 --group $3; }}
        bind ask system:node-bootstrapper system:bootstrappers
        bind new {requests}:nodeclient system:bootstrappers; bind renew {requests}:selfnodeclient system:nodes
        {ADMIN} -n kube-system create configmap coredns --from-literal Corefile=typhoons
        {ADMIN} create secret generic precious --from-literal word=sesame
        {ADMIN} create token default --duration 24h > token"
    ));
}

fn start_old_kubelet(worker: &Host<'_>) -> Daemon {
    worker.sh("echo '---
        {apiVersion: kubelet.config.k8s.io/v1beta1, kind: KubeletConfiguration, rotateCertificates: true, failSwapOn: false,
        authentication: {x509: {clientCAFile: '$PWD'/typhoon/kube-ca.crt}}}' > kubelet.yaml");
    let kubelet = worker.start(
        "kubelet",
        &format!("kubelet --config kubelet.yaml --bootstrap-kubeconfig typhoon/kubelet.conf --kubeconfig /var/lib/kubelet/kubeconfig {SANDBOX_KUBELET_FLAGS}"),
    );
    soon(worker, &format!("test -s {KUBELET_PAIR}"));
    soon(
        worker,
        &format!("{ADMIN} get --raw /api/v1/nodes/w1.example.com/proxy/configz"),
    );
    kubelet
}

fn replace(sandbox: &Sandbox, host: &Host<'_>) -> Vec<Daemon> {
    let name = &host.name;
    sandbox
        .operate(&format!("reinstall {name} --yes"))
        .succeeds();
    host.sh(&format!(
        "rm -r /var/lib/etcd /etc/kubernetes; mkdir -p /etc/glowplug
        glowplug-server --state state settings {name} > /etc/glowplug/node.yaml"
    ));
    // The machine has not booted from the network, so it is not admitted by its address.
    host.run("glowplug node --timeout 0").exits(2);
    sandbox.operate(&format!("approve {name}")).succeeds();
    host.sh("glowplug node");
    soon(host, "glowplug etcd join | grep 'joins the cluster'");
    let mut running = vec![start_etcd(host)];
    // The second command tells the server that the controller has joined, as `follow` would.
    host.sh("glowplug etcd promote --timeout 120; glowplug node");
    running.push(start_pod(host, COMPONENTS[0]));
    host.sh("glowplug apply --timeout 180");
    running.push(start_pod(host, COMPONENTS[1]));
    running
}

/// Checks that the API answers both the old administrator and the old token's account. Clients
/// retry a failed request, which can happen when etcd changes its leader, or when the request
/// reaches a learner before it is promoted.
fn both_answer(sandbox: &Sandbox) -> Result<(), String> {
    let script = format!(
        "past_learner() {{
            for _ in {{1..50}}; do
                \"$@\" 2> refusal && return; grep -q 'not supported for learner' refusal || break; sleep 0.1
            done
            cat refusal >&2; return 1
        }}
        twice() {{ past_learner \"$@\" || past_learner \"$@\"; }}
        twice {ADMIN} get secret precious -o jsonpath={{.data.word}} | base64 -d | grep sesame
        twice kubectl --request-timeout 30s -s https://k8s.example.com:6443 --certificate-authority typhoon/kube-ca.crt \
            --token $(cat token) auth whoami | grep system:serviceaccount:default:default"
    );
    let ran = sandbox.run(&script);
    ran.output
        .status
        .success()
        .then_some(())
        .ok_or(ran.stderr())
}

/// Stops the client's thread, even when a step of the test panics.
struct Raise<'a>(&'a AtomicBool);

impl Drop for Raise<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

#[test]
fn every_controller_is_replaced_while_old_credentials_and_workers_go_on() {
    sandboxed(|sandbox| {
        let hosts = sandbox.start_hosts(&["c1", "c2", "c3", "w1"]);
        let (controllers, worker) = (&hosts[..3], &hosts[3]);
        sandbox.sh(&format!("echo {HUB} k8s.example.com >> hosts"));
        let (state, resting) = (sandbox.make_typhoon(), Arc::new(AtomicUsize::new(3)));
        start_balancer(resting.clone());
        let mut running: Vec<_> = controllers
            .iter()
            .map(|host| vec![start_old_etcd(host)])
            .collect();
        for name in &COMPONENTS[..2] {
            for (host, daemons) in controllers.iter().zip(&mut running) {
                daemons.push(start_old(host, name));
                soon(
                    host,
                    &format!(
                        "{ADMIN} get --raw /readyz --tls-server-name k8s.example.com -s https://127.0.0.1:6443"
                    ),
                );
            }
        }
        fill(&hosts[0]);
        let _containerd = worker.enter(|| sandbox.start_containerd());
        let kubelet = start_old_kubelet(worker);

        sandbox.import(&state).succeeds();
        let server = sandbox.start_server("");
        let is_over = AtomicBool::new(false);
        thread::scope(|scope| {
            let client = scope.spawn(|| {
                let mut answers = Vec::new();
                while !is_over.load(Relaxed) {
                    answers.push(both_answer(sandbox));
                    thread::sleep(Duration::from_millis(500));
                }
                answers
            });
            let ending = Raise(&is_over);
            for (index, host) in controllers.iter().enumerate() {
                resting.store(index, Relaxed);
                running[index].clear();
                running[index] = replace(sandbox, host);
                resting.store(3, Relaxed);
            }
            drop(ending);
            let answers = client.join().unwrap();
            assert!(answers.len() > 3, "{answers:?}");
            let failures = Vec::from_iter(answers.into_iter().filter_map(Result::err));
            assert!(failures.is_empty(), "{failures:?}");
        });
        both_answer(sandbox).unwrap();
        let corefile =
            format!("{ADMIN} -n kube-system get configmap coredns -o jsonpath={{.data.Corefile}}");
        assert_eq!(sandbox.sh(&corefile), "typhoons");
        assert_eq!(
            sandbox.sh(&format!("{ADMIN} get daemonsets -A -o name")),
            ""
        );

        // The old worker is still reached, can renew, and can start over from its token.
        soon(
            worker,
            &format!("{ADMIN} get --raw /api/v1/nodes/w1.example.com/proxy/configz"),
        );
        worker.sh(&format!(
            "request=$(openssl req -new -key {KUBELET_PAIR} -subj /O=system:nodes/CN=system:node:w1.example.com | base64 -w0)
            echo \"{{apiVersion: certificates.k8s.io/v1, kind: CertificateSigningRequest, metadata: {{name: again}}, spec: {{request: $request,
                signerName: kubernetes.io/kube-apiserver-client-kubelet, usages: [digital signature, client auth]}}}}\" |
                sed '1i ---' | kubectl --kubeconfig /var/lib/kubelet/kubeconfig create --validate=false -f -"
        ));
        soon(
            worker,
            &format!(
                "{ADMIN} get csr again -o jsonpath={{.status.certificate}} | base64 -d | openssl verify -CAfile typhoon/kube-ca.crt"
            ),
        );
        drop(kubelet);
        worker.sh("rm -r /var/lib/kubelet/pki /var/lib/kubelet/kubeconfig");
        drop(start_old_kubelet(worker));

        // Once no such worker is left, the CA's key leaves the controllers.
        sandbox.sh("for name in w1 w2; do glowplug-server --state state retire $name --yes; done");
        sandbox.edit_cluster("kubelet_bootstrap: true", "");
        let copies = "find /etc/glowplug /etc/kubernetes -name ca-key.pem | wc -l";
        assert_eq!(hosts[0].sh(copies), "2");
        hosts[0].sh(
            "glowplug-server --state state settings c1 > /etc/glowplug/node.yaml; glowplug node",
        );
        assert_eq!(hosts[0].sh(copies), "0");

        drop(server);
        sandbox.operate("reissue").succeeds();
        let _server = sandbox.start_server("");
        hosts[0].sh("glowplug node --force; cd /etc/kubernetes/pki/apiserver
            for name in ca etcd-ca proxy-ca proxy; do openssl x509 -in $name.pem -checkend 300000000; done
            openssl verify -CAfile ca.pem ~/typhoon/admin.crt; openssl verify -CAfile ~/typhoon/aggregation-ca.crt proxy.pem");
        both_answer(sandbox).unwrap();
    });
}
