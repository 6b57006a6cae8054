//! The settings that production needs, against a real API server.

use crate::controllers::{COMPONENTS, ETCDCTL, KUBECTL, set_up, soon, start_etcd, start_pod};
use crate::support::http::Server;
use crate::support::sandboxed;

const SETTINGS: &str = "node_ip: [192.0.2.11, 'fd00::11']
pod_cidr: 10.2.0.0/16, fd00:2::/56
service_cidr: [10.3.0.0/16, 'fd00:3::/112']
cluster_dns: [10.3.0.53, 'fd00:3::53']
networking: cilium
node_labels: [rack=a, old=yes]
encrypt_secrets: true
audit_policy: {rules: [{level: metadata, omitManagedFields: yes, resources: [{resources: [secrets]}]}]}
extra_args:
  kube_apiserver: {oidc-issuer-url: 'https://127.0.0.1:1', oidc-client-id: k8s, profiling: null}
  etcd: {quota-backend-bytes: 4294967296, data-dir: /var/lib/fast/etcd}
";
const DEFINITION: &str = "apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: racks.example.com}
spec:
  group: example.com
  scope: Namespaced
  names: {kind: Rack, plural: racks}
  versions: [{name: v1, served: true, storage: true, schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: on}}}]
---
{apiVersion: v1, kind: Namespace, metadata: {name: site}}
";

#[test]
fn a_dual_stack_controller_encrypts_audits_and_follows_its_settings() {
    sandboxed(|sandbox| {
        let hosts = sandbox.start_hosts(&["c1"]);
        let host = &hosts[0];
        sandbox.write("mirror/definition.yaml", DEFINITION);
        let mirror = host.enter(|| Server::mirror(&sandbox.path("mirror"), |_| None));
        let hash = sandbox.sh("sha256sum < mirror/definition.yaml | cut -c-64");
        let definition = format!("{{url: '{}/definition.yaml', hash: {hash}}}", mirror.url);
        let rack = "{apiVersion: example.com/v1, kind: Rack, metadata: {name: a, namespace: site, labels: {a: 'no'}}, spec: {full: yes}}";
        let more = format!("{SETTINGS}extra_manifests: [{rack}, {definition}]\n");
        let _signers = set_up(sandbox, &hosts, &more);
        sandbox.sh(&format!(
            "sed s/{hash}/{}/ controller.yaml > other.yaml",
            "a".repeat(64)
        ));
        host.run("glowplug node --config other.yaml")
            .refused_for("its hash is");
        sandbox.sh("rm -r mirror");
        let edit = |script: &str| {
            host.run(&format!(
                "sed -i '{script}' /etc/glowplug/node.yaml; glowplug node"
            ))
        };
        assert_eq!(edit("").succeeds().stdout(), "up to date\n");

        let _running = [start_etcd(host), start_pod(host, COMPONENTS[0])];
        let applied = host.sh("glowplug apply --timeout 180");
        assert!(applied.contains("DaemonSet cilium") && !applied.contains("kube-proxy"));
        let get = |what: &str, field: &str| {
            host.sh(&format!("{KUBECTL} get {what} -o 'jsonpath={{{field}}}'"))
        };
        assert_eq!(get("-n site rack a", ".spec"), r#"{"full":true}"#);
        let dns = || get("-n kube-system service coredns", ".spec.clusterIPs[*]");
        assert_eq!(dns(), "10.3.0.53 fd00:3::53");
        let _manager = start_pod(host, COMPONENTS[1]);
        host.sh(&format!(
            "{KUBECTL} create secret generic one --from-literal key=swordfish"
        ));
        let stored = host.sh(&format!("{ETCDCTL} get /registry/secrets/default/one"));
        assert!(stored.contains("k8s:enc:secretbox") && !stored.contains("swordfish"));
        soon(
            host,
            r#"grep '"verb":"create".*"name":"one"' /var/log/kubernetes/audit.log"#,
        );

        sandbox.write("node.json", r#"{"apiVersion": "v1", "kind": "Node", "metadata": {"name": "c1.example.com", "labels": {"rack": "a", "old": "yes", "theirs": "x"}}}"#);
        host.sh(&format!("{KUBECTL} create -f node.json"));
        soon(
            host,
            &format!(
                "{KUBECTL} get node c1.example.com -o jsonpath={{.spec.podCIDRs}} | grep '10.2.0.0/24.*fd00:2::/64'"
            ),
        );
        edit("s/rack=a, old=yes/rack=b/; s/10.3.0.53/10.3.0.54/").succeeds();
        assert_eq!(
            get("node c1.example.com", ".metadata.labels"),
            r#"{"node.kubernetes.io/controller":"true","rack":"b","role":"controller","theirs":"x"}"#
        );
        edit("s/, .fd00:3::53.//").succeeds();
        host.sh("glowplug apply; glowplug status");
        assert_eq!(dns(), "10.3.0.54");

        edit("s/labels: {a:/lables: {a:/").succeeds();
        host.run("glowplug apply").fails(1, "lables");
        host.sh("test -d /var/lib/fast/etcd/member; grep -r ReadWritePaths=/var/lib/fast/etcd /etc/systemd/system/etcd-member.service.d");

        // The key outlives every change of mind.
        edit("/^encrypt_secrets/d").succeeds();
        host.sh("grep -A1 identity /etc/kubernetes/pki/apiserver/encryption.yaml | grep secretbox");
        host.sh("head -c 32 /dev/urandom | base64 > /etc/glowplug/secrets/encryption.key");
        edit("").refused_for("put that key back");
        host.run("rm /etc/glowplug/secrets/encryption.key; glowplug node --timeout 0")
            .refused_for("encryption.key is missing");
    });
}

#[test]
fn the_timers_run_renews_and_leaves_all_else() {
    sandboxed(|sandbox| {
        let _cfssl = sandbox.start_cfssl("");
        sandbox.node("").succeeds();
        let config = "root/etc/kubernetes/config/node-kubelet-conf.yaml";
        sandbox.sh(&format!(
            "echo 'maxPods: 7' >> {config}; sed -i 's/^node_ip.*/node_ip: 192.0.2.77/' node.yaml"
        ));
        let before = sandbox.snapshot();
        let said = sandbox.node("--renew").succeeds().stdout();
        assert!(
            said.contains("left /etc/kubernetes/config/kubelet.env") && !said.contains("wrote")
        );
        assert_eq!(sandbox.snapshot(), before);
        let status = sandbox
            .run("glowplug status --config node.yaml --root root")
            .exits(1);
        assert!(
            status
                .stdout()
                .contains(&format!("would write {}", &config[4..]))
        );

        sandbox.sh("rm root/etc/kubernetes/ssl/node.pem");
        let said = sandbox.node("--renew").succeeds().stdout();
        assert_eq!(said.matches("wrote").count(), 2, "{said}");
        assert!(sandbox.read(config).ends_with("maxPods: 7\n"));
    });
}
