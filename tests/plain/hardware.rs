//! The cluster file's keys for real servers: the network, the architecture and a mirrored root.

use serde_json::Value;

use crate::support::configs::{CLUSTER, data, download_url, first_yaml, render, source};
use crate::support::{Sandbox, in_folder};

fn with_worker(worker_keys: &str) -> String {
    CLUSTER.replace(
        "W1.example.com}",
        &format!("w1.example.com, {worker_keys}}}"),
    )
}

fn boot(sandbox: &Sandbox, name: &str) -> Value {
    data(sandbox, &format!("profiles/mercury-install-{name}.json"))["boot"].take()
}

fn own_arguments(sandbox: &Sandbox) -> String {
    let all: Vec<String> = serde_json::from_value(boot(sandbox, "w1")["args"].take()).unwrap();
    all[3..].join(" ")
}

#[test]
fn the_manuals_network_becomes_arguments_and_leaves_ignition_nothing_to_fetch() {
    in_folder(|sandbox| {
        let head = CLUSTER.split("workers:").next().unwrap();
        let head = head.replace("c1.example.com}", "c1.example.com, network: null}");
        // Ignition fetches a download whose digest is known, unless the network is in its way.
        let hash = "a".repeat(64);
        let download = format!("downloads: {{kubelet: {{url: 'https://a/k', hash: {hash}}}}}\n");
        let head = head + &download;
        render(
            sandbox,
            &(head + &first_yaml(sandbox, "reference/network")),
            "",
        )
        .succeeds();
        assert_eq!(
            own_arguments(sandbox),
            "bond=bond0:52-54-00-b2-2f-86,52-54-00-b2-2f-87:mode=802.3ad,lacp_rate=fast,xmit_hash_policy=layer3+4:9000 \
             vlan=vlan100:bond0 ip=10.0.0.21::10.0.0.1:24::vlan100:none:9000 ip=[fd00::21]::[fd00::1]:64::vlan100:none:9000 \
             rd.route=10.9.0.0/16:10.0.0.254:vlan100 vlan=vlan200:bond0 ip=10.8.0.21:::24::vlan200:none:1500 nameserver=10.0.0.53"
        );
        assert_eq!(source(sandbox, "worker-w1", "/opt/bin/kubelet"), "");
        assert_eq!(
            download_url(sandbox, "worker-w1", "/opt/bin/kubelet"),
            "https://a/k"
        );
        assert!(source(sandbox, "controller-c1", "/opt/bin/kubelet").starts_with("https://"));

        let worker_keys = "network: {addresses: [10.1.0.2/24, auto6], gateways: [10.0.0.1, 10.1.0.1], routes: [{to: 'fd00::/8', via: 'fe80::1'}]}";
        render(sandbox, &(with_worker(worker_keys) + &download), "").succeeds();
        let arguments = own_arguments(sandbox);
        assert!(
            arguments.contains("::10.1.0.1:24:")
                && arguments.contains("rd.route=[fd00::/8]:[fe80::1]:")
        );
        assert_eq!(source(sandbox, "worker-w1", "/opt/bin/kubelet"), "");

        render(sandbox, &with_worker("network: {mtu: 9000}"), "").succeeds();
        assert_eq!(
            own_arguments(sandbox),
            "ip=52-54-00-b2-2f-86:dhcp,auto6:9000"
        );
    });
}

#[test]
fn what_a_machine_could_not_be_given_is_refused() {
    in_folder(|sandbox| {
        for (worker_keys, cause) in [
            ("network: {addresses: 10.0.0.5}", "prefix length"),
            ("network: {adresses: dhcp}", "did you mean addresses?"),
            ("network: {bond: lacp}", "under ports"),
            (
                "network: {ports: [020000000001, 020000000002]}",
                "join them with a bond",
            ),
            (
                "network: {ports: [020000000001, 020000000001], bond: 4}",
                "twice",
            ),
            (
                "network: {ports: 020000000001, bond: {mode: 1, lacp_rate: fast}}",
                "needs mode=802.3ad",
            ),
            ("network: {vlan: 7, vlans: {7: {}}}", "vlan7 twice"),
            ("network: {bond: {miimon: 50}}", "mode is missing"),
            ("network: {ports: 52-54-00-A1-9C-AE}", "is repeated"),
            (
                "network: {mtu: 1500, vlans: {7: {mtu: 9000}}}",
                "raise that one",
            ),
            ("network: {addresses: 10.0.0.0/24}", "is a network"),
            ("network: {addresses: auto6, mtu: 1000}", "under 1280"),
            ("network: {vlan: 4095}", "from 1 to 4094"),
            ("network: {gateways: 10.0.0.1}", "no fixed address"),
            (
                "network: {addresses: dhcp, routes: [{to: 'fd00::/8', via: 'fe80::1'}]}",
                "no address of its family",
            ),
            (
                "network: {vlan: 7}, kernel_args: [ip=dhcp]",
                "one of the two",
            ),
            (
                "network: {vlan: 7}, installer: flatcar",
                "installer: glowplug",
            ),
            ("install_disk: sda, root_mirror: sda", "name a second disk"),
            ("architecture: arm64, os: fedora-atomic", "but amd64"),
        ] {
            render(sandbox, &with_worker(worker_keys), "").refused_for(cause);
        }
    });
}

#[test]
fn a_cluster_mixes_architectures_and_mirrors_a_root() {
    in_folder(|sandbox| {
        let worker_keys = "architecture: ARM64, root_mirror: 'serial=S3 Z9'";
        render(
            sandbox,
            &(with_worker(worker_keys) + "cached_install: true"),
            "",
        )
        .succeeds();
        assert_eq!(
            ["c1", "w1"].map(|name| boot(sandbox, name)["kernel"].take()),
            [
                "/assets/glowplug/glowplug-vmlinuz",
                "/assets/glowplug/aarch64/glowplug-vmlinuz"
            ]
        );
        let script = source(sandbox, "install-w1", "/opt/installer");
        for flag in [
            "-B arm64-usr",
            "/assets/flatcar-arm64 ",
            "--root-mirror 'serial=S3 Z9'",
        ] {
            assert!(script.contains(flag), "{script}");
        }
        for path in ["/opt/bin/kubelet", "/opt/downloads/cni.tar.gz"] {
            let urls = ["controller-c1", "worker-w1"].map(|name| download_url(sandbox, name, path));
            assert_eq!(urls.map(|url| url.contains("arm64")), [false, true]);
        }
    });
}
