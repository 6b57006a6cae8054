//! Checks every object that the settings can produce against Kubernetes's own API types.

use std::collections::BTreeSet;

use k8s_openapi::api::apps::v1::{DaemonSet, Deployment};
use k8s_openapi::api::core::v1::{ConfigMap, Pod, Service, ServiceAccount};
use k8s_openapi::api::rbac::v1::{ClusterRole, ClusterRoleBinding};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use glowplug_cluster::kube::manifests::{self, documents};
use glowplug_cluster::kube::static_pods;

use super::NodeSettings;

const CONTROLLER: &str = "role: controller
api_servers: [k8s.example.com]
controllers: [{name: c1, domain: c1.example.com}]
cfssl: {servers: [ca.example.com]}
etcd_shares_ca: true
";

fn round_trip<T: DeserializeOwned + Serialize>(object: &Value) -> serde_json::Result<Value> {
    serde_json::to_value(serde_json::from_value::<T>(object.clone())?)
}

/// Converts the object to its API type and back. The API types drop unknown fields, so a misspelt
/// field is missing from the result.
fn through_api_type(object: &Value) -> serde_json::Result<Value> {
    match documents::string_or_empty(&object["kind"]) {
        "ClusterRole" => round_trip::<ClusterRole>(object),
        "ClusterRoleBinding" => round_trip::<ClusterRoleBinding>(object),
        "ConfigMap" => round_trip::<ConfigMap>(object),
        "DaemonSet" => round_trip::<DaemonSet>(object),
        "Deployment" => round_trip::<Deployment>(object),
        "Pod" => round_trip::<Pod>(object),
        "Service" => round_trip::<Service>(object),
        "ServiceAccount" => round_trip::<ServiceAccount>(object),
        kind => panic!("add the kind {kind} to this test"),
    }
}

fn objects_for(more_settings: &str) -> Vec<Value> {
    let source = format!("{CONTROLLER}{more_settings}");
    let settings = NodeSettings::parse(source.as_bytes(), None).unwrap();
    let plane = settings.controller.unwrap().plane;
    let pods = static_pods::all(&plane, "192.0.2.1".parse().ok(), Some("front-proxy"));
    let files = manifests::files(&plane).unwrap();
    let texts = files.into_iter().filter_map(|(_, text)| text);
    let add_ons = texts.flat_map(|text| documents::objects(&text).unwrap());
    add_ons.chain(pods.map(|pod| pod.manifest)).collect()
}

#[test]
fn every_manifest_has_only_fields_and_types_that_kubernetes_knows() {
    let dual_stack = "pod_cidr: 10.2.0.0/16,fd00:2::/56\nservice_cidr: 10.3.0.0/16,fd00:3::/112\n";
    let mut workloads = BTreeSet::new();
    for settings in [
        "",
        dual_stack,
        "flannel_interface: [bond0.20, eth1]",
        "networking: cilium",
        &format!("{dual_stack}networking: cilium"),
        "kubernetes_version: v1.30.0\ncloud_provider: aws\nencrypt_secrets: true",
        "extra_volumes: {kube_apiserver: [/etc/oidc]}\ntrusted_certs_dir: /etc/pki/tls/certs",
    ] {
        for object in objects_for(settings) {
            assert_eq!(through_api_type(&object).unwrap(), object, "{settings}");
            workloads.insert(documents::string_or_empty(&object["metadata"]["name"]).to_owned());
        }
    }
    for name in manifests::WORKLOADS {
        assert!(workloads.contains(name), "{name} was never checked");
    }
}

#[test]
fn a_misspelt_field_and_a_wrong_type_are_both_noticed() {
    let pod = objects_for("").pop().unwrap();
    let (mut misspelt, mut mistyped) = (pod.clone(), pod);
    misspelt["spec"]["hostNetworks"] = json!(true);
    assert_ne!(through_api_type(&misspelt).unwrap(), misspelt);
    mistyped["spec"]["hostNetwork"] = json!("true");
    assert!(through_api_type(&mistyped).is_err());
}
