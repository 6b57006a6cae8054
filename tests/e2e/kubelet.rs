//! A real kubelet registers with a real API server, from the files that glowplug wrote.

use serde_json::json;

use crate::support::{eventually, sandboxed};

const NODE: &str = "/api/v1/nodes/node1.example.com";

#[test]
fn registers_with_certificates_from_cfssl_and_loads_every_setting() {
    sandboxed(|sandbox| {
        sandbox.become_node();
        let _cfssl = sandbox.start_cfssl(
            "node_labels: [rack=a1, node.kubernetes.io/pool=yes, example.com/empty]
node_taints: ['dedicated=on:NoSchedule', '1e3:PreferNoSchedule']
service_cidr: 10.96.0.0/12
cluster_domain_suffix: k8s.example.com
feature_gates: {KubeletPodResourcesGet: false}
eviction_threshold_memory_hard: 104857600
eviction_threshold_memory_soft: 5%
system_reserved_cpu: 0.25
system_reserved_memory: 300Mi
kubelet_config:
  maxPods: 42
  serializeImagePulls: yes
  providerID: 1.10
  kubeReserved: {cpu: 1}
  authentication: {webhook: {cacheTTL: 7s}}
",
        );
        sandbox.sh("glowplug node --config node.yaml");
        let _control_plane = sandbox.start_control_plane("--kubelet-certificate-authority ca.pem");
        let _kubelet = sandbox.start_kubelet();

        let node = sandbox.await_object(NODE);
        for (key, value) in [
            ("rack", "a1"),
            ("node.kubernetes.io/pool", "yes"),
            ("example.com/empty", ""),
            ("role", "worker"),
        ] {
            assert_eq!(node["metadata"]["labels"][key], value);
        }
        let taints = [
            json!({"key": "dedicated", "value": "on", "effect": "NoSchedule"}),
            json!({"key": "1e3", "effect": "PreferNoSchedule"}),
        ];
        assert_eq!(node["spec"]["taints"].as_array().unwrap()[..2], taints);

        // The API server checks the kubelet's certificate on the way, and the kubelet authorises the API server.
        let loaded = &sandbox.await_object(&format!("{NODE}/proxy/configz"))["kubeletconfig"];
        for (pointer, value) in [
            ("/authorization/mode", json!("Webhook")),
            ("/authentication/anonymous/enabled", json!(false)),
            (
                "/authentication/webhook",
                json!({"enabled": true, "cacheTTL": "7s"}),
            ),
            ("/clusterDNS", json!(["10.96.0.10"])),
            ("/clusterDomain", json!("k8s.example.com")),
            ("/featureGates", json!({"KubeletPodResourcesGet": false})),
            ("/evictionHard/memory.available", json!("104857600")),
            ("/evictionSoft", json!({"memory.available": "5%"})),
            ("/systemReserved", json!({"cpu": "0.25", "memory": "300Mi"})),
            ("/kubeReserved", json!({"cpu": "1"})),
            ("/serializeImagePulls", json!(true)),
            ("/providerID", json!("1.10")),
            ("/maxPods", json!(42)),
        ] {
            assert_eq!(loaded.pointer(pointer), Some(&value), "{pointer}");
        }
        assert!(!sandbox.read("kubelet.log").contains("strict decoding"));
        let as_node = "kubectl --kubeconfig /var/lib/kubelet/kubeconfig";
        assert!(
            sandbox
                .run(&format!("{as_node} get --raw {NODE}/proxy/configz"))
                .exits(1)
                .stderr()
                .contains("Forbidden")
        );
    });
}

#[test]
fn registers_by_tls_bootstrap_from_typhoons_kubeconfig() {
    sandboxed(|sandbox| {
        sandbox.become_node();
        sandbox.make_ca("ca");
        let kubeconfig = json!({
            "apiVersion": "v1", "kind": "Config",
            "clusters": [{"name": "local", "cluster": {"server": "https://192.0.2.10:6443", "certificate-authority-data": sandbox.sh("base64 ca.pem")}}],
            "users": [{"name": "kubelet", "user": {"token": "abcdef.0123456789abcdef"}}],
            "contexts": [{"context": {"cluster": "local", "user": "kubelet"}}],
        });
        sandbox.write(
            "node.yaml",
            json!({"node_name": "node1.example.com", "kubeconfig": kubeconfig.to_string()})
                .to_string(),
        );
        assert!(
            sandbox
                .sh("glowplug node --config node.yaml")
                .ends_with("wrote /etc/kubernetes/kubeconfig")
        );
        // As Typhoon's own kubelet unit takes the CA out.
        sandbox.sh("cd /etc/kubernetes; grep certificate-authority-data kubeconfig | awk '{print $2}' | base64 -d | cmp - ca.crt
                    cmp ca.crt ~/ca.pem; test $(stat -c %a kubeconfig) = 600; test ! -e /var/lib/kubelet/kubeconfig");

        let _control_plane = sandbox.start_control_plane("--enable-bootstrap-token-auth");
        for creation in [
            "secret generic -n kube-system bootstrap-token-abcdef --type bootstrap.kubernetes.io/token --from-literal token-id=abcdef \
             --from-literal token-secret=0123456789abcdef --from-literal usage-bootstrap-authentication=true",
            "clusterrolebinding ask --group system:bootstrappers --clusterrole system:node-bootstrapper",
            "clusterrolebinding approve --group system:bootstrappers --clusterrole system:certificates.k8s.io:certificatesigningrequests:nodeclient",
        ] {
            eventually(creation, || sandbox.kubectl(&format!("create {creation}")));
        }
        let _signer = sandbox.start(
            "controller-manager",
            "kube-controller-manager --kubeconfig admin.conf --leader-elect=false --secure-port 0 --controllers csrapproving,csrsigning \
             --cluster-signing-cert-file ca.pem --cluster-signing-key-file ca-key.pem",
        );
        let _kubelet = sandbox.start_kubelet();
        assert_eq!(
            sandbox.await_object(NODE)["metadata"]["labels"]["node.kubernetes.io/node"],
            ""
        );
        assert_eq!(sandbox.sh("glowplug node --config node.yaml"), "up to date");
    });
}
