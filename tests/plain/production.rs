//! What the settings for production put in the manifests, and which are refused.

use serde_json::{Value, json};

use crate::support::configs::{CLUSTER, render};
use crate::support::{Sandbox, in_folder};

fn pod(sandbox: &Sandbox, name: &str) -> Value {
    sandbox.yaml(&format!("out/assets/static-manifests/kube-{name}.yaml"))["spec"].take()
}

fn flags(pod: &Value, name: &str) -> Vec<String> {
    let command = pod["containers"][0]["command"].as_array().unwrap().iter();
    let values = command.filter_map(|word| word.as_str()?.strip_prefix(&format!("--{name}=")));
    values.map(str::to_owned).collect()
}

#[test]
fn a_new_cluster_gets_the_safe_defaults_and_keeps_its_versions() {
    in_folder(|sandbox| {
        render(
            sandbox,
            &format!("{CLUSTER}kubernetes_version: 1.33.4\n"),
            "",
        )
        .succeeds();
        let before = sandbox.sh("cat out/matchbox/ignition/* out/assets/*/*");
        render(sandbox, CLUSTER, "").succeeds();
        assert_eq!(
            sandbox.sh("cat out/matchbox/ignition/* out/assets/*/*"),
            before
        );
        for name in ["apiserver", "controller-manager", "scheduler"] {
            let pod = pod(sandbox, name);
            assert_eq!(pod["priorityClassName"], "system-node-critical");
            assert_eq!(flags(&pod, "profiling"), ["false"]);
            assert_eq!(flags(&pod, "bind-address").is_empty(), name == "apiserver");
        }
        let api = pod(sandbox, "apiserver");
        assert_eq!(
            api["containers"][0]["readinessProbe"]["httpGet"]["path"],
            "/readyz"
        );
        assert_eq!(
            flags(&api, "requestheader-allowed-names"),
            ["front-proxy-client"]
        );
    });
}

#[test]
fn flags_volumes_and_components_reach_the_manifests() {
    in_folder(|sandbox| {
        sandbox.write(
            "more.yaml",
            "\u{feff}apiVersion: v1\r\nkind: Namespace\r\nmetadata: {name: more}\r\n",
        );
        let more = "extra_args:
  kube_apiserver: {--oidc-client-id: 0123, profiling: null, tls-sni-cert-key: [a, 'b $(POD_IP)']}
  kube_scheduler: {secure-port: 9999}
extra_volumes: {kube_scheduler: [/etc/a/, {path: /var/b, writable: yes}]}
components: {coredns: {enable: false}, kube_proxy: no}
extra_manifests: [more.yaml]
";
        render(sandbox, &format!("{CLUSTER}{more}"), "").succeeds();
        let (api, scheduler) = (pod(sandbox, "apiserver"), pod(sandbox, "scheduler"));
        assert_eq!(flags(&api, "oidc-client-id"), ["0123"]);
        assert_eq!(flags(&api, "tls-sni-cert-key"), ["a", "b $$(POD_IP)"]);
        // The API server refuses an authentication config beside OIDC's flags.
        assert!(
            flags(&api, "profiling").is_empty() && flags(&api, "authentication-config").is_empty()
        );
        assert_eq!(
            api["containers"][0]["livenessProbe"]["tcpSocket"]["port"],
            6443
        );
        let container = &scheduler["containers"][0];
        assert_eq!(container["livenessProbe"]["httpGet"]["port"], 9999);
        let mounts = [2, 3].map(|index| &container["volumeMounts"][index]);
        assert_eq!(
            json!(mounts.map(|mount| [&mount["mountPath"], &mount["readOnly"]])),
            json!([["/etc/a", true], ["/var/b", false]])
        );
        let names = sandbox.sh("ls out/assets/manifests | cut -d- -f1 | uniq | xargs");
        assert_eq!(names, "extra flannel kube");
    });
}

#[test]
fn an_encryption_key_is_made_once_and_never_again() {
    in_folder(|sandbox| {
        let cluster = format!("{CLUSTER}encrypt_secrets: true\n");
        render(sandbox, &cluster, "").succeeds();
        let key = sandbox.read("out/secrets/encryption.key");
        assert_eq!(
            sandbox.sh("base64 -d out/secrets/encryption.key | wc -c"),
            "32"
        );
        render(sandbox, CLUSTER, "").succeeds();
        render(sandbox, &cluster, "").succeeds();
        assert_eq!(sandbox.read("out/secrets/encryption.key"), key);
        sandbox.sh("rm -r out/secrets");
        render(sandbox, &cluster, "").refused_for("lacks encryption.key");
    });
}

#[test]
fn what_would_stop_or_expose_the_cluster_is_refused() {
    in_folder(|sandbox| {
        let secret = "{apiVersion: v1, kind: Secret, metadata: {name: a}, stringData: {b: 5ec2e7}}";
        for (setting, cause) in [
            (
                "extra_args: {kube_apiservr: {v: 2}}",
                "did you mean kube_apiserver?",
            ),
            ("extra_args: {etcd: {'v=2': x}}", "expected a flag's name"),
            ("extra_args: {etcd: {a: \"b\\nETCD_NAME=c\"}}", "one line"),
            ("extra_args: {kubelet: {a: 'b --c'}}", "use kubelet_config"),
            ("extra_args: {kubelet: {v: 1, --v: 2}}", "given twice"),
            ("extra_volumes: {etcd: [/a]}", "only the three static pods"),
            ("extra_volumes: {kube_apiserver: [a]}", "absolute path"),
            (
                "extra_volumes: {kube_apiserver: [/a, /a/]}",
                "mounted already",
            ),
            ("audit_policy: {kind: Policy}", "needs rules"),
            (
                "audit_policy: {rules: [{level: All}]}",
                "use None or Metadata",
            ),
            (
                "audit_policy: {rules: [{level: None, user: [a]}]}",
                "did you mean users?",
            ),
            (
                "extra_manifests: ['https://example.com/a.yaml']",
                "needs its digest",
            ),
            ("extra_manifests: ['kind: Pod']", "needs an apiVersion"),
            ("extra_manifests: [nowhere.yaml]", "nowhere.yaml"),
            (&format!("extra_manifests: [{secret}]"), "the Secret a"),
            ("components: {dns: false}", "unknown key"),
            ("pod_cidr: 10.2.0.0/16,10.4.0.0/16", "one for IPv6"),
            ("pod_cidr: 10.2.0.0/16,fd00::/56", "different families"),
            (
                "pod_cidr: [10.2.0.0/16, 'fd00::/56']\nservice_cidr: 10.3.0.0/16,fd00::/112",
                "overlap",
            ),
            ("cluster_dns: 10.3.0.1", "the API's"),
            (
                "extra_args: {etcd: {quota-backend-bytes: 8GiB}}",
                "number of bytes",
            ),
            (
                "extra_args: {etcd: {listen-client-http-urls: 'https://0.0.0.0:2382'}}",
                "checks etcd's quorum",
            ),
            ("defaults: 4", "use 1 or 2 or 3"),
        ] {
            let refusal = render(sandbox, &format!("{CLUSTER}{setting}\n"), "").refused_for(cause);
            assert!(!refusal.stderr().contains("5ec2e7") && !sandbox.path("out").exists());
        }
        for (address, cause) in [
            ("10.2.0.9", "pod_cidr 10.2.0.0/16 overlaps"),
            ("'fd00::9'", "different families"),
        ] {
            let cluster = CLUSTER.replace("name: w1,", &format!("node_ip: {address}, name: w1,"));
            render(sandbox, &cluster, "").refused_for(cause);
        }
    });
}

#[test]
fn an_override_that_undoes_the_kubelets_setup_is_refused() {
    in_folder(|sandbox| {
        let field = |text: &str| format!("kubelet_config: {{{text}}}");
        let flag = |text: &str| format!("extra_args: {{kubelet: {{{text}}}}}");
        let gates =
            |list: &str| format!("extra_args: {{kube_scheduler: {{feature-gates: '{list}'}}}}");
        for (setting, cause) in [
            (field("authentication: null"), "x509.clientCAFile"),
            (field("authorization: {mode: AlwaysAllow}"), "get Webhook"),
            (field("tlsCertFile: /a.pem"), "tlsCertFile"),
            (field("serverTLSBootstrap: true"), "nobody signs"),
            (field("staticPodPath: null"), "control plane"),
            (field("clusterDNS: []"), "set cluster_dns"),
            (field("clusterDomain: a.local"), "set cluster_domain_suffix"),
            (flag("anonymous-auth: true"), "from anyone"),
            (flag("rotate-certificates: 1"), "would expire"),
            (
                flag("cluster-dns: [10.3.0.10, 10.96.0.10]"),
                "--cluster-dns",
            ),
            (flag("config: null"), "--config"),
            (
                flag("kubeconfig: /etc/kubernetes/kubelet.conf"),
                "--kubeconfig",
            ),
            (flag("bootstrap-kubeconfig: /a"), "--bootstrap-kubeconfig"),
            (flag("pod-infra-container-image: pause"), "1.35 or later"),
            (flag("feature-gates: NodeSwap=false"), "locked to true"),
            (
                gates("MemoryQoS=true,CSIMigrationPortworx=true"),
                "no longer has",
            ),
            (gates("MemoryQoS"), "write NAME=true"),
            ("feature_gates: {NodeSwop: true}".into(), "mean NodeSwap?"),
        ] {
            render(sandbox, &format!("{CLUSTER}{setting}\n"), "").refused_for(cause);
        }
        for setting in [
            field("staticPodPath: /etc/kubernetes/manifests/, clusterDomain: Cluster.local."),
            field("authorization: null, rotateCertificates: null, serverTLSBootstrap: false"),
            field("clusterDNS: [169.254.20.10, 10.3.0.53]"),
            flag(
                "anonymous-auth: 0, client-ca-file: /etc/kubernetes/ssl/ca.pem, cluster-dns: null",
            ),
            gates("kube:MemoryQoS=true, AllBeta=false"),
        ] {
            render(sandbox, &format!("{CLUSTER}{setting}\n"), "").succeeds();
        }
    });
}
