//! The add-ons' manifests and the service-account key, as `render` writes them.

use serde_json::Value;

use crate::support::configs::{CLUSTER, render};
use crate::support::{Sandbox, in_folder};

fn pod_template(sandbox: &Sandbox, cluster: &str, workload: &str) -> Value {
    render(sandbox, cluster, "").succeeds();
    let manifest = sandbox.read(&format!("out/assets/manifests/{workload}.yaml"));
    serde_saphyr::from_str::<Value>(&manifest).unwrap()["spec"]["template"].take()
}

#[test]
fn a_changed_config_map_replaces_only_the_pods_that_do_not_reload_it() {
    in_folder(|sandbox| {
        let dual_stack =
            "pod_cidr: 10.2.0.0/16,fd00:2::/56\nservice_cidr: 10.3.0.0/16,fd00:3::/112";
        for (workload, networking, change, restarts) in [
            (
                "kube-proxy-daemonset",
                "flannel",
                "external_apiserver_port: 443",
                true,
            ),
            (
                "flannel-daemonset",
                "flannel",
                "pod_cidr: 10.4.0.0/16",
                true,
            ),
            (
                "flannel-daemonset",
                "flannel",
                "external_apiserver_port: 443",
                false,
            ),
            ("cilium-daemonset", "cilium", dual_stack, true),
            ("cilium-operator-deployment", "cilium", dual_stack, true),
            (
                "kube-dns-deployment",
                "flannel",
                "cluster_domain_suffix: k8s.test",
                false,
            ),
        ] {
            let direct = CLUSTER.replace("api_servers: [k8s.example.com]", "master_address: k8s");
            let cluster = format!("{direct}networking: {networking}\n");
            let before = pod_template(sandbox, &cluster, workload);
            let after = pod_template(sandbox, &format!("{cluster}{change}\n"), workload);
            assert_eq!(before != after, restarts, "{workload} after {change}");
        }
    });
}

#[test]
fn flannel_uses_the_interface_of_the_nodes_address_unless_others_are_named() {
    in_folder(|sandbox| {
        for (setting, expected) in [
            ("", "--iface=$(POD_IP)"),
            (
                "flannel_interface: [bond0.20, eth1]",
                "--iface=bond0.20 --iface=eth1",
            ),
        ] {
            let pod = pod_template(
                sandbox,
                &format!("{CLUSTER}{setting}\n"),
                "flannel-daemonset",
            );
            let command = pod["spec"]["containers"][0]["command"].as_array().unwrap();
            let words = command.iter().filter_map(Value::as_str);
            let flags = Vec::from_iter(words.filter(|word| word.starts_with("--iface")));
            assert_eq!(flags.join(" "), expected);
        }
        for (setting, cause) in [
            ("192.0.2.7", "one node only"),
            ("$(POD_NAME)", "expected an interface's name"),
            ("eth1\nnetworking: cilium", "does not run flannel"),
        ] {
            render(
                sandbox,
                &format!("{CLUSTER}flannel_interface: {setting}\n"),
                "",
            )
            .refused_for(cause);
        }
    });
}

#[test]
fn a_cilium_that_cannot_start_on_fedora_coreos_is_named_with_its_cure() {
    in_folder(|sandbox| {
        let mixed = CLUSTER.replace("name: w1,", "name: w1, os: fedora-coreos,");
        let warnings = |cluster: &str, more: &str| {
            let cluster = format!("{cluster}networking: cilium\n{more}\n");
            render(sandbox, &cluster, "--dry-run").succeeds().stderr()
        };
        let warning = warnings(&mixed, "defaults: 2");
        assert!(warning.contains("w1: Cilium's image"), "{warning}");
        let cure = warning
            .split('`')
            .find(|part| part.starts_with("container_images"));
        let cured = format!("defaults: 2\n{}", cure.unwrap());
        for (cluster, more) in [(&*mixed, &*cured), (&mixed, ""), (CLUSTER, "defaults: 2")] {
            assert!(!warnings(cluster, more).contains("Cilium"), "{more}");
        }
    });
}

#[test]
fn a_new_cluster_gets_an_rsa_key_and_an_existing_key_stays() {
    in_folder(|sandbox| {
        let path = "out/secrets/signing-key.pem";
        render(sandbox, CLUSTER, "").succeeds();
        let key = rcgen::KeyPair::from_pem(&sandbox.read(path)).unwrap();
        assert_eq!(key.algorithm(), &rcgen::PKCS_RSA_SHA256);
        let ecdsa_key = rcgen::KeyPair::generate().unwrap().serialize_pem();
        sandbox.write(path, &ecdsa_key);
        render(sandbox, CLUSTER, "").succeeds();
        assert_eq!(sandbox.read(path), ecdsa_key);
    });
}
