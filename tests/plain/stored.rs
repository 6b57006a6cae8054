//! What earlier releases stored on a node. The files are never made anew; their keys protect nothing.

use crate::support::configs::with_readable_ssh_key;
use crate::support::{Sandbox, checkout, in_folder};

const NODE: &str = "--root root --config root/etc/glowplug/node.yaml";

fn unpack(sandbox: &Sandbox, name: &str, folder: &str) {
    let archive = format!("{}/tests/data/{name}-0.1.tar.gz", checkout());
    sandbox.sh(&format!(
        "mkdir -p {folder}; tar -C {folder} -xpzf {archive}"
    ));
}

#[test]
fn its_settings_certificates_and_record_open_whole() {
    in_folder(|sandbox| {
        unpack(sandbox, "node", "root");
        // Hardening adds the kubelet's graceful shutdown, and changes nothing else that was stored.
        let changed_lines = sandbox.sh(&format!(
            "cp -a root before; glowplug node --boot {NODE} > /dev/null
            (diff -r -x versions.json -x '*.prom' before root || true) | grep '^[<>]'"
        ));
        assert_eq!(
            changed_lines,
            "> shutdownGracePeriod: 45s\n> shutdownGracePeriodCriticalPods: 30s"
        );
        let status: serde_json::Value =
            serde_json::from_str(&sandbox.sh(&format!("glowplug status --json {NODE}"))).unwrap();
        let record: serde_json::Value =
            serde_json::from_str(&sandbox.read("root/oem/glowplug/install.json")).unwrap();
        assert_eq!(status["install"], record);
        assert!(
            status["healthy"] == true && status["changes"] == serde_json::json!([]),
            "{status}"
        );
    });
}

#[test]
fn its_controller_and_its_rendered_cluster_keep_their_versions_and_are_hardened() {
    in_folder(|sandbox| {
        unpack(sandbox, "controller", ".");
        sandbox.write(
            "cluster.yaml",
            with_readable_ssh_key(&sandbox.read("cluster.yaml")),
        );
        let images = "grep -rhoE 'image: .*' out/assets | sort";
        let images_before = sandbox.sh(images);
        sandbox.sh("glowplug render cluster.yaml -o out --allow-secrets");
        assert!(images_before.contains("coredns:v1.13.1"));
        assert_eq!(sandbox.sh(images), images_before);
        assert!(
            sandbox
                .read("out/matchbox/ignition/mercury-controller-c1.ign")
                .contains("etcd-v3.6.5")
        );

        let pod = || sandbox.read("root/etc/kubernetes/manifests/kube-apiserver.yaml");
        // At boot no signer is asked.
        let run_with = |line: &str| {
            sandbox.sh(&format!(
                "(cat root/etc/glowplug/node.yaml; echo '{line}') > node.yaml; glowplug node --boot --root root --config node.yaml"
            ))
        };
        assert!(!pod().contains("--profiling=false"));
        assert!(run_with("").contains("versions.json"));
        let hardened = pod();
        assert!(hardened.contains("--profiling=false"));
        assert!(hardened.contains("kube-apiserver:v1.34.3"));
        let manifests = sandbox.sh("ls root/etc/kubernetes/cluster-manifests out/assets/manifests");
        assert!(
            manifests.contains("kube-dns-deployment") && !manifests.contains("coredns-deployment")
        );
        assert_eq!(run_with(""), "up to date");
        run_with("defaults: 2");
        assert_eq!(pod(), hardened);
        assert!(!run_with("").contains("manifests"));
    });
}

#[test]
fn the_record_and_the_upgrade_journal_of_650c61d_open_whole() {
    in_folder(|sandbox| {
        sandbox.sh(&format!(
            "mkdir -p root/var/lib; cp -r {}/tests/data/node-650c61d root/var/lib/glowplug",
            checkout()
        ));
        let upgrade = |line: &str| {
            sandbox.write(
                "new.yaml",
                format!(
                    "role: controller\nnode_name: c1.example.com\nnode_ip: 192.0.2.11\napi_servers: [c1.example.com]\n\
                     controllers: [{{name: c1, domain: c1.example.com}}]\ncfssl: {{servers: [ca.example.com]}}\n\
                     etcd_shares_ca: true\n{line}\n"
                ),
            );
            sandbox.run("glowplug upgrade new.yaml --root root")
        };
        // The journal is undone, and then the record refuses the settings before any signer is asked.
        upgrade("pod_cidr: 10.9.0.0/16").fails(1, "pod_cidr cannot change from 10.2.0.0/16");
        sandbox.sh(&format!(
            "cmp {0}/0 root/etc/systemd/system/glowplug-renew.service; cmp {0}/1 root/etc/kubernetes/config/node-kubelet-conf.yaml",
            format_args!("{}/tests/data/node-650c61d/undo", checkout())
        ));
        upgrade("kubernetes_version: v1.34.3").refused_for("from v1.36.5 to v1.34.3");
    });
}
