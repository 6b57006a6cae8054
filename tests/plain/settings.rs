//! Mistakes in the node's settings file.

use crate::support::configs::{CLUSTER, render};
use crate::support::in_folder;

#[test]
fn mistakes_are_named_with_their_line_before_anything_is_written() {
    in_folder(|sandbox| {
        for (setting, cause) in [
            (
                "node_lables: []",
                "line 7: node_lables: unknown key; did you mean node_labels?",
            ),
            ("  auth_kye: x", "line 7: cfssl.auth_kye: unknown key"),
            (
                "node_labels:\n- a=b\n- node-role.kubernetes.io/worker=",
                "line 9: node_labels[1]: the kubelet refuses to start with the label node-role",
            ),
            ("node_labels: [a=b, a=c]", "\"a=c\" repeats"),
            ("node_labels: ['a=b --v=9']", "the label \"a=b --v=9\""),
            ("node_labels: {a: b}", "node_labels: expected a list"),
            ("node_taints: [a=b]", "the taint \"a=b\""),
            (
                "system_reserved_memory: 2GB",
                "system_reserved_memory: \"2GB\" is not a quantity",
            ),
            (
                "eviction_threshold_memory_hard: -1",
                "eviction_threshold_memory_hard",
            ),
            ("service_cidr: 10.3.0.0/33", "\"10.3.0.0/33\" is not a CIDR"),
            ("service_cidr: 10.3.0.0/29", "too small"),
            ("cluster_dns: [10.3.0.300]", "not an IP address"),
            (
                "feature_gates: {NodeSwap: maybe}",
                "feature_gates.NodeSwap: expected true or false",
            ),
            (
                "kubelet_config: {kubeReserved: {memory: lots}}",
                "kubelet_config.kubeReserved.memory",
            ),
            (
                "kubelet_config: {evictionSoft: {pid.available: 5%}}",
                "evictionSoftGracePeriod",
            ),
            ("system_reserved_memory: 512m", "write Mi or M"),
            ("cfssl_node_renew_timer: garbage", "calendar event"),
            (
                "kubelet_config: {cpuManagerPolicy: Static}",
                "in lower case",
            ),
            ("kubelet_config: {podCIDR: 10.2.0.0}", "is not a CIDR"),
            ("cloud_provider: azure", "use aws or gce"),
            ("node_ip: 192.0.2.11", "duplicate"),
            ("kubeconfig: /somewhere", "not both"),
            ("role: a\ncluster_domain_suffix: a_b\nx: 1", "3 mistakes"),
        ] {
            sandbox.write_settings(setting);
            sandbox.node("").refused_for(cause);
            assert!(!sandbox.path("root").exists());
        }
        for (contents, cause) in [
            ("", "cfssl is missing"),
            ("- a", "expected keys and values"),
            ("cfssl: {servers: [a]}", "master_address is missing"),
        ] {
            sandbox.write("node.yaml", contents);
            sandbox.node("").refused_for(cause);
        }
    });
}

#[test]
fn a_broken_file_does_not_show_its_secret() {
    in_folder(|sandbox| {
        for contents in [
            "cfssl:\n  auth_key: \"5ec2e7\n  servers: [",
            "cfssl: {auth_key: 5ec2e7z}",
            "cfssl: 5ec2e7",
            "kubeconfig: 'token: 5ec2e7'",
        ] {
            sandbox.write("node.yaml", contents);
            assert!(
                !sandbox.node("-v").exits(2).stderr().contains("5ec2e7"),
                "{contents}"
            );
        }
    });
}

#[test]
fn a_name_too_long_for_its_label_needs_that_label_given() {
    in_folder(|sandbox| {
        let label = "node_labels: [kubernetes.io/hostname=w1]";
        for (length, more, status) in [(63, "", 0), (64, "", 2), (64, label, 0)] {
            let name = format!("{}.example.com", "n".repeat(length - 12));
            sandbox.write_settings(more);
            sandbox.write(
                "node.yaml",
                sandbox
                    .read("node.yaml")
                    .replace("Node1.Example.COM", &name),
            );
            let cluster = CLUSTER.replace("W1.example.com", &name);
            let edited = cluster.replace(
                "{name: w1",
                &format!("{{{}name: w1", more.replace(']', "], ")),
            );
            for ran in [
                sandbox.node("--dry-run"),
                render(sandbox, &(cluster + more), ""),
                render(sandbox, &edited, ""),
            ] {
                assert_eq!(
                    ran.exits(status).stderr().contains("more than 63"),
                    status == 2
                );
            }
        }
    });
}
