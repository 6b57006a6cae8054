//! The parts of Kubernetes objects and configuration files that the agent reads. Unknown fields are
//! ignored, and missing fields have their default value.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use glowplug_cluster::kube::manifests;
use glowplug_cluster::kube::version::Version;

/// Reads `value` as a `T`, or returns the default if it does not fit.
pub fn read_or_default<T: DeserializeOwned + Default>(value: &Value) -> T {
    T::deserialize(value).unwrap_or_default()
}

/// Reads a field that may be null, or that a user may have written with the wrong type. Such a
/// field counts as missing, so that the rest of the document can still be read.
fn lenient<'de, D: Deserializer<'de>, T: DeserializeOwned + Default>(
    deserializer: D,
) -> Result<T, D::Error> {
    Ok(read_or_default(&Value::deserialize(deserializer)?))
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    pub name: String,
    pub namespace: String,
    pub uid: String,
    pub annotations: Annotations,
    pub creation_timestamp: Option<String>,
    pub deletion_timestamp: Option<String>,
    pub owner_references: Vec<OwnerReference>,
}

/// The annotations that glowplug sets.
#[derive(Default, Deserialize)]
pub struct Annotations {
    /// Marks a Node that glowplug cordoned, and says whether the Node was ready at that time.
    #[serde(rename = "glowplug/cordoned")]
    pub cordoned: Option<String>,
    /// A digest that changes when a pod must restart to read its files again.
    #[serde(rename = "glowplug/inputs")]
    pub inputs: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct OwnerReference {
    pub kind: String,
    pub uid: String,
    pub controller: bool,
}

#[derive(Default, Deserialize)]
pub struct Conditions(Vec<Condition>);

#[derive(Default, Deserialize)]
#[serde(default)]
struct Condition {
    r#type: String,
    status: String,
    message: String,
}

impl Conditions {
    fn ready(&self) -> Option<&Condition> {
        self.0.iter().find(|condition| condition.r#type == "Ready")
    }

    fn is_ready(&self) -> bool {
        self.ready().is_some_and(|ready| ready.status == "True")
    }

    pub fn ready_message(&self) -> &str {
        self.ready().map_or("", |ready| &ready.message)
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Node {
    pub metadata: Metadata,
    pub spec: NodeSpec,
    pub status: NodeStatus,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct NodeList {
    pub items: Vec<Node>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct NodeSpec {
    #[serde(deserialize_with = "lenient")]
    pub unschedulable: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeStatus {
    pub conditions: Conditions,
    pub node_info: NodeInfo,
    #[serde(deserialize_with = "lenient")]
    addresses: Vec<NodeAddress>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct NodeAddress {
    r#type: String,
    address: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeInfo {
    pub kubelet_version: String,
    /// Such as `containerd://2.1.5`.
    pub container_runtime_version: String,
}

impl Node {
    pub fn internal_ip(&self) -> Option<std::net::IpAddr> {
        let mut addresses = self.status.addresses.iter();
        let internal = addresses.find(|address| address.r#type == "InternalIP")?;
        internal.address.parse().ok()
    }

    /// Whether the kubelet has stopped reporting.
    pub fn is_silent(&self) -> bool {
        (self.status.conditions.ready()).is_some_and(|ready| ready.status == "Unknown")
    }

    pub fn is_ready(&self) -> bool {
        self.status.conditions.is_ready()
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct PodList {
    pub items: Vec<Pod>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Pod {
    pub metadata: Metadata,
    pub spec: PodSpec,
    pub status: PodStatus,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSpec {
    pub node_name: String,
    pub containers: Vec<Container>,
    pub volumes: Vec<Volume>,
}

/// The fields of a container that the API server returns as they were written.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Container {
    pub image: String,
    pub command: Vec<String>,
    pub volume_mounts: Vec<VolumeMount>,
    #[serde(deserialize_with = "lenient")]
    env: Vec<Variable>,
}

#[derive(Default, Deserialize, PartialEq)]
#[serde(default)]
struct Variable {
    name: String,
    value: String,
}

impl Container {
    /// Whether this container runs what `wanted` describes. Admission may have added variables.
    pub fn runs_as(&self, wanted: &Self) -> bool {
        self.image == wanted.image
            && self.command == wanted.command
            && (wanted.env.iter()).all(|variable| self.env.contains(variable))
    }
}

#[derive(Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "camelCase")]
pub struct VolumeMount {
    mount_path: String,
    read_only: bool,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct Volume {
    host_path: Option<HostPath>,
    config_map: Option<ConfigMapSource>,
    projected: Option<Projection>,
}

#[derive(Default, Deserialize, PartialEq)]
#[serde(default)]
struct Projection {
    #[serde(deserialize_with = "lenient")]
    sources: Vec<ProjectedSource>,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "camelCase")]
struct ProjectedSource {
    service_account_token: Option<Value>,
}

#[derive(Default, Deserialize, PartialEq)]
#[serde(default)]
struct ConfigMapSource {
    name: String,
}

#[derive(Deserialize, PartialEq)]
struct HostPath {
    path: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodStatus {
    pub phase: String,
    conditions: Conditions,
    container_statuses: Vec<ContainerStatus>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ContainerStatus {
    state: ContainerState,
}

#[derive(Default, Deserialize)]
struct ContainerState {
    running: Option<RunningState>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct RunningState {
    started_at: Option<String>,
}

impl Pod {
    pub fn is_ready(&self) -> bool {
        self.status.conditions.is_ready()
    }

    pub fn is_terminating(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
    }

    /// The object that manages the pod.
    pub fn controller(&self) -> Option<&OwnerReference> {
        let mut owners = self.metadata.owner_references.iter();
        owners.find(|owner| owner.controller)
    }

    /// The kind of the object that manages the pod, such as `ReplicaSet`.
    pub fn controller_kind(&self) -> Option<&str> {
        Some(&self.controller()?.kind)
    }

    pub fn label(&self) -> String {
        format!("{}/{}", self.metadata.namespace, self.metadata.name)
    }

    /// Whether the pod mounts a service-account token, or the cluster's CA.
    pub fn has_api_credentials(&self) -> bool {
        self.spec.volumes.iter().any(|volume| {
            let mut sources = volume
                .projected
                .iter()
                .flat_map(|projection| &projection.sources);
            sources.any(|source| source.service_account_token.is_some())
                || (volume.config_map.as_ref())
                    .is_some_and(|source| source.name == "kube-root-ca.crt")
        })
    }

    /// When the pod's first container started, if that container is running.
    pub fn running_since(&self) -> Option<std::time::SystemTime> {
        let state = &self.status.container_statuses.first()?.state;
        humantime::parse_rfc3339(state.running.as_ref()?.started_at.as_ref()?).ok()
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Lease {
    pub spec: LeaseSpec,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct LeaseSpec {
    pub renew_time: String,
}

/// What glowplug needs to know of a manifest of any kind. The API server validates the manifest.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ObjectSummary {
    pub api_version: String,
    pub kind: String,
    pub metadata: ObjectName,
    #[serde(deserialize_with = "lenient")]
    pub spec: SpecSummary,
}

#[derive(Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct ObjectName {
    pub name: String,
    #[serde(deserialize_with = "lenient")]
    pub namespace: Option<String>,
}

#[derive(Default, Deserialize)]
pub struct SpecSummary {
    /// The address of a Service.
    #[serde(rename = "clusterIP")]
    pub cluster_ip: Option<String>,
    /// The pod template of a workload, such as a DaemonSet.
    pub template: Option<PodTemplate>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct PodTemplate {
    #[serde(deserialize_with = "lenient")]
    pub metadata: Metadata,
    pub spec: PodSpec,
}

impl ObjectSummary {
    pub fn is_in_kube_system(&self) -> bool {
        self.metadata.namespace.as_deref() == Some("kube-system")
    }

    /// The first container of a workload's pod template.
    pub fn main_container(&self) -> Option<&Container> {
        self.spec.template.as_ref()?.spec.containers.first()
    }

    /// The version in the tag of the main container's image.
    pub fn image_version(&self) -> Option<Version> {
        manifests::image_version(&self.main_container()?.image)
    }

    /// Whether a workload's pods mount the ConfigMap `name`.
    pub fn mounts_config_map(&self, name: &str) -> bool {
        let volumes = self.spec.template.iter().flat_map(|pod| &pod.spec.volumes);
        let mut sources = volumes.filter_map(|volume| volume.config_map.as_ref());
        sources.any(|source| source.name == name)
    }
}

/// The discovery document of one API group version.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ResourceList {
    #[serde(deserialize_with = "lenient")]
    pub resources: Vec<Resource>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Resource {
    /// The plural name in URLs. The name of a subresource has a slash.
    pub name: String,
    pub kind: String,
    pub namespaced: bool,
}

/// The API server's answer at `/version`.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct VersionInfo {
    pub git_version: Option<String>,
}

/// The `Status` object that comes with a failed request.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ErrorStatus {
    pub message: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Kubeconfig {
    #[serde(deserialize_with = "lenient")]
    clusters: Vec<NamedCluster>,
    #[serde(deserialize_with = "lenient")]
    users: Vec<NamedUser>,
}

#[derive(Deserialize)]
struct NamedCluster {
    cluster: KubeconfigCluster,
}

#[derive(Deserialize)]
struct NamedUser {
    user: KubeconfigUser,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct KubeconfigCluster {
    pub server: String,
    pub certificate_authority: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct KubeconfigUser {
    pub client_certificate: Option<String>,
    pub client_key: Option<String>,
}

impl Kubeconfig {
    /// Returns the first cluster. A node's kubeconfigs have only one.
    pub fn cluster(&self) -> Option<&KubeconfigCluster> {
        self.clusters.first().map(|named| &named.cluster)
    }

    /// Returns the first user. A node's kubeconfigs have only one.
    pub fn user(&self) -> Option<&KubeconfigUser> {
        self.users.first().map(|named| &named.user)
    }
}

/// A `KubeletConfiguration`. Users can set any of its fields, so each is read leniently.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct KubeletConfig {
    #[serde(deserialize_with = "lenient")]
    pub address: Option<std::net::IpAddr>,
    #[serde(deserialize_with = "lenient")]
    pub port: Option<u16>,
    #[serde(deserialize_with = "lenient")]
    pub tls_cert_file: Option<String>,
    #[serde(rename = "serverTLSBootstrap", deserialize_with = "lenient")]
    pub server_tls_bootstrap: bool,
    #[serde(deserialize_with = "lenient")]
    pub container_runtime_endpoint: Option<String>,
    #[serde(deserialize_with = "lenient")]
    pub healthz_bind_address: Option<String>,
    #[serde(deserialize_with = "lenient")]
    pub healthz_port: Option<u64>,
    #[serde(deserialize_with = "lenient")]
    pub eviction_hard: EvictionThresholds,
    #[serde(deserialize_with = "lenient")]
    pub eviction_soft: EvictionThresholds,
}

#[derive(Default, Deserialize)]
pub struct EvictionThresholds {
    #[serde(rename = "memory.available")]
    pub memory_available: Option<String>,
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_field_of_the_wrong_type_does_not_hide_the_rest_of_a_users_document() {
        let summary: ObjectSummary = read_or_default(&json!({
            "apiVersion": "example.com/v1",
            "kind": "Widget",
            "metadata": { "name": "one", "namespace": 7, "annotations": [] },
            "spec": { "template": "{{ text }}" },
        }));
        assert!(summary.kind == "Widget" && summary.metadata.name == "one");
        assert!(summary.metadata.namespace.is_none() && summary.main_container().is_none());

        let config: KubeletConfig =
            read_or_default(&json!({ "port": 70000, "address": "", "healthzPort": 0 }));
        assert_eq!((config.port, config.healthz_port), (None, Some(0)));
    }

    #[test]
    fn a_pod_has_a_controller_only_if_an_owner_says_so() {
        let pod = |owners: Value| {
            Pod::deserialize(json!({ "metadata": { "ownerReferences": owners } })).unwrap()
        };
        assert_eq!(pod(json!([{ "kind": "Job" }])).controller_kind(), None);
        let owners = json!([{ "kind": "Job" }, { "kind": "DaemonSet", "controller": true }]);
        assert_eq!(pod(owners).controller_kind(), Some("DaemonSet"));
    }
}
