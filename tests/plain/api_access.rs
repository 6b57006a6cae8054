//! How the cluster file tells nodes, add-ons and people to reach the API.

use serde_json::{Value, json};

use crate::support::configs::{CLUSTER, render, source};
use crate::support::{Sandbox, in_folder};

const API_SERVERS: &str = "api_servers: [k8s.example.com]";

/// Returns the cluster with two controllers, and with `keys` instead of `api_servers`. The second
/// controller has a fixed address.
fn cluster(keys: &str) -> String {
    let second = "  - {name: c2, mac: 52-54-00-00-00-02, domain: c2.example.com, \
        network: {addresses: 192.0.2.12/24, gateways: 192.0.2.1, name_servers: 192.0.2.2}}\nworkers:";
    CLUSTER
        .replace(API_SERVERS, keys)
        .replace("workers:", second)
}

fn worker_settings(sandbox: &Sandbox) -> Value {
    serde_saphyr::from_str(&source(sandbox, "worker-w1", "/etc/glowplug/node.yaml")).unwrap()
}

#[test]
fn nodes_and_add_ons_use_the_balancer_unless_the_file_has_a_master_address() {
    let controllers = json!(["c1.example.com:6443", "192.0.2.12:6443"]);
    for (keys, backends, proxy_server) in [
        ("", &controllers, "127.0.0.1:7445"),
        (API_SERVERS, &controllers, "127.0.0.1:7445"),
        (
            "api_backends: [A.example.com, 'b:443']",
            &json!(["a.example.com:6443", "b:443"]),
            "127.0.0.1:7445",
        ),
        (
            "master_address: lb.example.com:443",
            &Value::Null,
            "lb.example.com:443",
        ),
    ] {
        in_folder(|sandbox| {
            render(sandbox, &cluster(keys), "").succeeds();
            let settings = worker_settings(sandbox);
            assert_eq!(&settings["api_backends"], backends, "{keys}");
            assert_eq!(
                settings["master_address"].is_null(),
                !backends.is_null(),
                "{keys}"
            );
            let proxy = sandbox.read("out/assets/manifests/kubeconfig-in-cluster-configmap.yaml");
            assert!(proxy.contains(proxy_server), "{keys}: {proxy}");
            let api_server = sandbox.read("out/assets/static-manifests/kube-apiserver.yaml");
            let has_local_etcd = api_server.contains("--etcd-servers=https://127.0.0.1:2379");
            assert_eq!(has_local_etcd, !backends.is_null(), "{keys}");
        });
    }
}

#[test]
fn a_virtual_address_or_a_backend_that_cannot_work_is_refused() {
    in_folder(|sandbox| {
        for (keys, cause) in [
            ("api_vip: 192.0.2.12", "also its own address"),
            ("api_vip: 192.0.2.1", "also its gateway"),
            ("api_vip: 192.0.2.2", "also its name server"),
            (
                "api_vip: 198.51.100.5",
                "in none of this controller's subnets",
            ),
            ("api_vip: 10.3.0.5", "service_cidr 10.3.0.0/16 contains"),
            ("api_vip: 127.0.0.5", "cannot move"),
            (
                "api_vip: [192.0.2.100, 192.0.2.101]",
                "one for IPv4 and one for IPv6",
            ),
            ("api_vip: k8s.example.com", "not an IP address"),
            ("api_backends: 127.0.0.1:7445", "the balancer's own address"),
            (
                &format!("api_backends: [{}]", ["a"; 17].join(", ")),
                "at most 16",
            ),
        ] {
            render(sandbox, &cluster(keys), "").refused_for(cause);
        }
        render(sandbox, &cluster("api_vip: 192.0.2.100"), "").succeeds();
    });
}
