//! `glowplug apply` over add-ons that are already running, against a real API server. There is no
//! controller manager, so the tests set the status of a Deployment themselves.

use serde_json::{Value, json};

use crate::controllers::{COMPONENTS, KUBECTL, set_up, soon, start_etcd, start_pod};
use crate::support::hosts::Host;
use crate::support::{Ran, checkout, sandboxed};

/// A webhook that cannot be reached, and that ConfigMaps with the label `guarded` must pass.
const WEBHOOK: &str = "{apiVersion: admissionregistration.k8s.io/v1, kind: ValidatingWebhookConfiguration,
    metadata: {name: guard}, webhooks: [{name: guard.example.com, sideEffects: None, admissionReviewVersions: [v1],
    clientConfig: {url: 'https://127.0.0.1:1'}, objectSelector: {matchLabels: {guarded: a}},
    rules: [{apiGroups: [''], apiVersions: [v1], resources: [configmaps], operations: [CREATE]}]}]}";
const DNS_POLICY: &str = "{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: dns},
    spec: {egress: [{to: [{namespaceSelector: {}, podSelector: {matchLabels: {k8s-app: coredns}}}]}]}}";

struct Controller<'a>(&'a Host<'a>);

impl Controller<'_> {
    #[track_caller]
    fn kubectl(&self, arguments: &str) -> String {
        self.0.sh(&format!("{KUBECTL} -n kube-system {arguments}"))
    }

    #[track_caller]
    fn get(&self, object: &str) -> Value {
        serde_json::from_str(&self.kubectl(&format!("get {object} -o json"))).unwrap()
    }

    fn create(&self, object: &str) {
        self.kubectl(&format!("create -f - <<'END'\n---\n{object}\nEND"));
    }

    fn install_typhoons(&self, add_on: &str) {
        let folder = format!("{}/tests/data/typhoon-add-ons", checkout());
        self.kubectl(&format!("apply -f {folder}/{add_on}.yaml"));
    }

    fn set_ready(&self, deployment: &str) {
        let status = json!({ "status": { "replicas": 1, "readyReplicas": 1 } });
        self.kubectl(&format!(
            "patch deployment {deployment} --subresource status --type merge -p '{status}'"
        ));
    }

    /// Writes the manifests for the usual settings and `more`, and applies them in one round.
    fn apply(&self, more: &str) -> Ran {
        self.0.sh(&format!(
            "cat controller.yaml - > /etc/glowplug/node.yaml <<'END'\n{more}\nEND\nglowplug node"
        ));
        self.0.run("glowplug apply --timeout 0")
    }

    /// Checks that the workload `before` was updated in place, and that its pods are exactly those
    /// that a new cluster would get.
    #[track_caller]
    fn assert_taken_over(&self, before: &Value) {
        let kind = before["kind"].as_str().unwrap().to_lowercase();
        let name = before["metadata"]["name"].as_str().unwrap();
        let after = self.get(&format!("{kind} {name}"));
        assert_eq!(after["metadata"]["uid"], before["metadata"]["uid"]);
        let fresh = self.0.sh(&format!(
            "sed 's/namespace: kube-system/namespace: default/' /etc/kubernetes/cluster-manifests/{name}-{kind}.yaml |
                {KUBECTL} create --dry-run=server -o json -f -"
        ));
        let mut expected = serde_json::from_str::<Value>(&fresh).unwrap()["spec"].take();
        let selector = &before["spec"]["selector"];
        for (label, value) in selector["matchLabels"].as_object().unwrap() {
            expected["template"]["metadata"]["labels"][label] = value.clone();
        }
        expected["selector"] = selector.clone();
        assert_eq!(after["spec"], expected);
    }

    /// Checks that another `apply` changes none of these objects' specs or data.
    #[track_caller]
    fn assert_settled(&self, objects: &str) {
        let read = || {
            self.kubectl(&format!(
                "get {objects} -o 'jsonpath={{.items[*].spec}}{{.items[*].data}}'"
            ))
        };
        let before = read();
        self.0.sh("glowplug apply");
        assert_eq!(read(), before);
    }
}

#[test]
fn running_add_ons_are_taken_over_without_a_gap() {
    sandboxed(|sandbox| {
        let hosts = sandbox.start_hosts(&["c1"]);
        let _signers = set_up(sandbox, &hosts, "");
        let _running = [start_etcd(&hosts[0]), start_pod(&hosts[0], COMPONENTS[0])];
        soon(
            &hosts[0],
            &format!("{KUBECTL} get --raw /readyz && {KUBECTL} get service kubernetes"),
        );
        let controller = Controller(&hosts[0]);
        dns_moves_once_the_new_pods_can_answer(&controller);
        kube_proxy_and_flannel_are_updated_in_place(&controller);
        controller.kubectl("delete daemonset flannel kube-proxy");
        cilium_is_updated_in_place_and_keeps_its_addresses(&controller);
        every_object_is_tried_and_every_failure_is_named(&controller);
    });
}

fn dns_moves_once_the_new_pods_can_answer(controller: &Controller<'_>) {
    let settings = "networking: none\ncomponents: {kube_proxy: false}";
    controller.install_typhoons("coredns");
    controller.set_ready("coredns");
    let before = controller.get("service coredns");
    controller
        .apply(settings)
        .fails(1, "kube-dns has no ready pod");
    controller.set_ready("kube-dns");
    controller.create(DNS_POLICY);
    controller
        .apply(settings)
        .fails(1, "k8s-app=coredns: kube-system/dns");
    assert_eq!(controller.get("service coredns")["spec"], before["spec"]);
    controller.get("deployment coredns");

    controller.kubectl("delete networkpolicy dns");
    controller.apply(settings).succeeds();
    let after = controller.get("service coredns");
    assert_eq!(after["metadata"]["uid"], before["metadata"]["uid"]);
    let labels = &controller.get("deployment kube-dns")["spec"]["template"]["metadata"]["labels"];
    assert_eq!(*labels, json!({ "k8s-app": "kube-dns" }));
    for service in [
        after,
        controller.get("service -l k8s-app=kube-dns")["items"][0].take(),
    ] {
        assert_eq!(service["spec"]["selector"], *labels);
    }
    assert_eq!(
        controller.kubectl("get deployments -o name"),
        "deployment.apps/kube-dns"
    );
}

fn kube_proxy_and_flannel_are_updated_in_place(controller: &Controller<'_>) {
    controller.install_typhoons("flannel");
    controller.kubectl("set env daemonset/kube-proxy EDITED=yes");
    let before = ["kube-proxy", "flannel"].map(|name| controller.get(&format!("daemonset {name}")));
    controller
        .apply("networking: cilium")
        .fails(1, "flannel already provides the pod network");
    assert!(
        !controller
            .kubectl("get daemonsets,deployments -o name")
            .contains("cilium")
    );

    controller.apply("").succeeds();
    before
        .iter()
        .for_each(|workload| controller.assert_taken_over(workload));
    let network =
        controller.kubectl(r"get configmap flannel-config -o 'jsonpath={.data.net-conf\.json}'");
    assert!(network.contains(r#""Port":4789"#), "{network}");
    controller.assert_settled("daemonset/kube-proxy daemonset/flannel configmap/flannel-config");

    let moved = json!({ "data": { "net-conf.json": r#"{"Network": "10.20.0.0/14"}"# } });
    controller.kubectl(&format!("patch configmap flannel-config -p '{moved}'"));
    controller.apply("").fails(1, "the range 10.20.0.0/14");
}

fn cilium_is_updated_in_place_and_keeps_its_addresses(controller: &Controller<'_>) {
    controller.install_typhoons("cilium");
    let before =
        ["daemonset cilium", "deployment cilium-operator"].map(|name| controller.get(name));
    controller
        .apply("networking: cilium\ncontainer_images: {cilium_agent: 'a:v1.20.2', cilium_operator: 'o:v1.20.2'}")
        .fails(1, "from v1.18.9 to v1.20.2");
    let replace_kube_proxy = |value: &str| {
        let patch = json!({ "data": { "kube-proxy-replacement": value } });
        controller.kubectl(&format!("patch configmap cilium -p '{patch}'"));
    };
    replace_kube_proxy("false");
    controller
        .apply("networking: cilium")
        .fails(1, "leaves Services to kube-proxy");
    assert_eq!(controller.get("daemonset cilium"), before[0]);

    replace_kube_proxy("true");
    controller.apply("networking: cilium").succeeds();
    before
        .iter()
        .for_each(|workload| controller.assert_taken_over(workload));
    controller.kubectl("delete configmap cilium");
    controller
        .assert_settled("daemonset/cilium deployment/cilium-operator configmap/cilium-config");
    let config = &controller.get("configmap cilium-config")["data"];
    assert!(config["ipam"] == "cluster-pool" && config["cluster-pool-ipv4-cidr"] == "10.2.0.0/16");
    controller.kubectl("auth can-i get daemonsets/ztunnel-cilium --as system:serviceaccount:kube-system:cilium-operator");
}

fn every_object_is_tried_and_every_failure_is_named(controller: &Controller<'_>) {
    controller.create(WEBHOOK);
    soon(
        controller.0,
        &format!(
            "! {KUBECTL} create configmap probe --dry-run=client -o yaml |
                {KUBECTL} label --local -f - guarded=a -o yaml | {KUBECTL} create --dry-run=server -f -"
        ),
    );
    let extras = [
        "name: pool, labels: {guarded: a}",
        "name: Invalid",
        "name: last",
    ]
    .map(|metadata| format!("{{apiVersion: v1, kind: ConfigMap, metadata: {{{metadata}}}}}"));
    controller
        .apply(&format!(
            "networking: cilium\nextra_manifests: [{}]",
            extras.join(", ")
        ))
        .fails(1, "failed calling webhook")
        .fails(1, "ConfigMap Invalid");
    controller.get("configmap last -n default");
}
