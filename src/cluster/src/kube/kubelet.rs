//! The kubelet's config file and flags.

use std::collections::BTreeMap;
use std::net::IpAddr;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value, json};

use glowplug_base::text;

use super::flags::{self, Flags, Overrides};
use super::labels::{Label, Taint};
use super::{duration, names, quantity};

pub const CONFIG_PATH: &str = "/etc/kubernetes/config/node-kubelet-conf.yaml";
pub const ENVIRONMENT_PATH: &str = "/etc/kubernetes/config/kubelet.env";
pub const KUBECONFIG_PATH: &str = "/var/lib/kubelet/kubeconfig";
pub const BOOTSTRAP_KUBECONFIG_PATH: &str = "/etc/kubernetes/kubeconfig";
pub const BOOTSTRAP_CA_PATH: &str = "/etc/kubernetes/ca.crt";
pub const MANIFEST_FOLDER: &str = "/etc/kubernetes/manifests";
pub const API_SERVER_MANIFEST: &str = "/etc/kubernetes/manifests/kube-apiserver.yaml";
pub const CERTIFICATE_FOLDER: &str = "/etc/kubernetes/ssl";

pub const SYSCTL_PATH: &str = "/etc/sysctl.d/glowplug-kubelet.conf";
/// The kubelet sets these itself. With `protectKernelDefaults`, it exits unless they are already set.
const KERNEL_TUNABLES: &str = "vm.overcommit_memory = 1
vm.panic_on_oom = 0
kernel.panic = 10
kernel.panic_on_oops = 1
kernel.keys.root_maxkeys = 1000000
kernel.keys.root_maxbytes = 25000000
";

const RESERVE_FIELDS: [&str; 2] = ["systemReserved", "kubeReserved"];
const MEMORY_SIGNAL: &str = "memory.available";

#[derive(Clone)]
pub struct Kubelet {
    pub cluster_dns: Vec<IpAddr>,
    pub cluster_domain: String,
    pub labels: Vec<Label>,
    pub taints: Vec<Taint>,
    pub feature_gates: BTreeMap<String, bool>,
    pub eviction_memory_hard: String,
    pub eviction_memory_soft: Option<String>,
    pub reserved_cpu: String,
    pub reserved_memory: String,
    /// The user's `kubelet_config`, which overrides every other field.
    pub overrides: Map<String, Value>,
    pub extra_args: Overrides,
}

/// Where the kubelet's certificates come from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Enrolment {
    Files,
    TlsBootstrap,
}

impl Kubelet {
    /// Returns the KubeletConfiguration. `cpu_policy` is the policy that the CPU manager currently
    /// uses, if there is one.
    pub fn config(&self, enrolment: Enrolment, cpu_policy: Option<&str>) -> Value {
        let ssl = |name: &str| format!("{CERTIFICATE_FOLDER}/{name}.pem");
        let has_files = enrolment == Enrolment::Files;
        let soft = self.eviction_memory_soft.as_ref();
        let client_ca = if has_files {
            ssl("ca")
        } else {
            BOOTSTRAP_CA_PATH.to_owned()
        };
        // The two shutdown grace periods must be consistent. If the user sets either one, neither
        // gets a default.
        let is_graceful = !self
            .overrides
            .keys()
            .any(|key| key.starts_with("shutdownGracePeriod"));
        let fields = json!({
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "authentication": {
                "anonymous": { "enabled": false },
                "webhook": { "enabled": true },
                "x509": { "clientCAFile": client_ca },
            },
            "authorization": { "mode": "Webhook" },
            "tlsCertFile": has_files.then(|| ssl("kubelet")),
            "tlsPrivateKeyFile": has_files.then(|| ssl("kubelet-key")),
            // With rotation on, the kubelet would not reload the certificate files that glowplug
            // renews.
            "rotateCertificates": !has_files,
            "readOnlyPort": 0,
            "cgroupDriver": "systemd",
            "cpuManagerPolicy": cpu_policy,
            "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
            "clusterDNS": self.cluster_dns,
            "clusterDomain": self.cluster_domain,
            "resolvConf": "/run/systemd/resolve/resolv.conf",
            "staticPodPath": MANIFEST_FOLDER,
            // The default folder is in /usr, which is read-only on Flatcar.
            "volumePluginDir": "/var/lib/kubelet/volumeplugins",
            "serializeImagePulls": false,
            "failSwapOn": false,
            "featureGates": (!self.feature_gates.is_empty()).then_some(&self.feature_gates),
            "registerWithTaints": (!self.taints.is_empty()).then_some(&self.taints),
            "systemReserved": { "cpu": self.reserved_cpu, "memory": self.reserved_memory },
            // Setting one signal drops the kubelet's defaults for all the others, so those defaults
            // are repeated here.
            "evictionHard": {
                MEMORY_SIGNAL: self.eviction_memory_hard,
                "nodefs.available": "10%",
                "nodefs.inodesFree": "5%",
                "imagefs.available": "15%",
                "imagefs.inodesFree": "5%",
            },
            "evictionSoft": soft.map(|amount| json!({ MEMORY_SIGNAL: amount })),
            "evictionSoftGracePeriod": soft.map(|_| json!({ MEMORY_SIGNAL: "1m" })),
            "evictionMaxPodGracePeriod": soft.map(|_| 30),
            "shutdownGracePeriod": is_graceful.then_some("45s"),
            "shutdownGracePeriodCriticalPods": is_graceful.then_some("30s"),
        });
        let mut config = Value::Null;
        merge(&mut config, fields);
        merge(&mut config, self.overrides.clone().into());
        config
    }

    /// Returns the sysctl settings without which this kubelet would not start.
    pub fn required_sysctls(&self) -> Option<&'static str> {
        let flag =
            (self.extra_args.get("protect-kernel-defaults")).and_then(|values| values.last());
        let field = self.overrides.get("protectKernelDefaults");
        let is_protected = flag.map_or(field.and_then(Value::as_bool), |flag| flags::boolean(flag));
        is_protected?.then_some(KERNEL_TUNABLES)
    }

    /// Returns the environment file with the kubelet's flags. No value needs escaping, because all
    /// have been validated to contain no space, quote or `$`.
    pub fn environment(
        &self,
        enrolment: Enrolment,
        name: &str,
        addresses: &[IpAddr],
        has_cloud: bool,
    ) -> String {
        let labels: Vec<_> = self
            .labels
            .iter()
            .map(|Label { key, value }| format!("{key}={value}"))
            .collect();
        // The API server verifies the kubelet's certificate against these addresses. The kubelet
        // refuses a loopback address.
        let addresses = Vec::from_iter(addresses.iter().filter(|address| !address.is_loopback()));
        let flags = [
            Some(("config", CONFIG_PATH.to_owned())),
            Some(("kubeconfig", KUBECONFIG_PATH.to_owned())),
            (enrolment == Enrolment::TlsBootstrap)
                .then(|| ("bootstrap-kubeconfig", BOOTSTRAP_KUBECONFIG_PATH.to_owned())),
            Some(("hostname-override", name.to_owned())),
            (!addresses.is_empty()).then(|| ("node-ip", names::joined(&addresses))),
            (!labels.is_empty()).then(|| ("node-labels", labels.join(","))),
            has_cloud.then(|| ("cloud-provider", "external".to_owned())),
        ];
        let flags = Flags::merged(flags.into_iter().flatten().collect(), &self.extra_args);
        format!(
            "KUBELET_ARGS=\"{}\"\n",
            Vec::from_iter(flags.words()).join(" ")
        )
    }
}

/// Extracts the node's addresses from a file that `Kubelet::environment` generated.
pub fn addresses_in(environment: &str) -> Vec<IpAddr> {
    let (_, flags) = split_environment(environment);
    let lists = flags
        .iter()
        .filter_map(|flag| flag.strip_prefix("--node-ip="));
    let addresses = lists.flat_map(|list| list.split(','));
    addresses
        .filter_map(|address| address.parse().ok())
        .collect()
}

/// Splits a file that `Kubelet::environment` generated into the node's labels and the other flags.
pub fn split_environment(environment: &str) -> (Vec<Label>, Vec<&str>) {
    const FLAG: &str = "--node-labels=";
    let words = text::assignment(environment, "KUBELET_ARGS").unwrap_or_default();
    let (labels, others): (Vec<_>, _) = words.split(' ').partition(|word| word.starts_with(FLAG));
    let labels = labels.iter().flat_map(|word| word[FLAG.len()..].split(','));
    let labels = labels.filter_map(|label| Label::parse(label).ok());
    (labels.collect(), others)
}

/// Applies a JSON merge patch: maps are merged, null removes a key, and any other value replaces
/// the old one.
fn merge(base: &mut Value, patch: Value) {
    let Value::Object(patch) = patch else {
        return *base = patch;
    };
    let mut merged = if let Value::Object(map) = base.take() {
        map
    } else {
        Map::new()
    };
    for (key, value) in patch {
        match value {
            Value::Null => drop(merged.shift_remove(&key)),
            value => merge(merged.entry(key).or_insert(Value::Null), value),
        }
    }
    *base = merged.into();
}

pub fn cpu_policy(config: &Value) -> &str {
    config["cpuManagerPolicy"].as_str().unwrap_or("none")
}

/// Refuses combinations of fields that would stop the kubelet from starting. `capacity` is the
/// machine's number of cores and its memory in bytes.
pub fn check(config: &Value, capacity: Option<(usize, u64)>) -> Result<()> {
    let reserved = |resource: &str| -> Result<f64> {
        RESERVE_FIELDS
            .iter()
            .filter_map(|field| config[field][resource].as_str())
            .map(quantity::parse)
            .sum()
    };
    if cpu_policy(config) == "static"
        && reserved("cpu")? == 0.0
        && config["reservedSystemCPUs"].is_null()
    {
        bail!("the static CPU manager policy needs a system_reserved_cpu above 0");
    }
    for signal in config["evictionSoft"]
        .as_object()
        .into_iter()
        .flat_map(Map::keys)
    {
        config["evictionSoftGracePeriod"]
            .get(signal)
            .with_context(|| {
                format!("evictionSoft has {signal}, so evictionSoftGracePeriod needs it too")
            })?;
    }
    check_pairs(config)?;
    if let Some((cores, memory)) = capacity {
        let evicted = config["evictionHard"][MEMORY_SIGNAL]
            .as_str()
            .map(|amount| quantity::threshold(amount, memory as f64));
        let set_aside = reserved("memory")? + evicted.transpose()?.unwrap_or(0.0);
        ensure!(
            set_aside <= memory as f64,
            "system_reserved_memory and eviction_threshold_memory_hard set aside {}, but the machine has {}; lower them",
            text::size(set_aside as u64),
            text::size(memory)
        );
        ensure!(
            reserved("cpu")? <= cores as f64,
            "system_reserved_cpu is more than the machine's {cores} core(s); lower it"
        );
    }
    Ok(())
}

/// Checks the pairs of fields that must be consistent with each other.
fn check_pairs(config: &Value) -> Result<()> {
    let seconds = |field: &str| {
        config[field]
            .as_str()
            .and_then(|duration_text| duration::parse(duration_text).ok())
    };
    let low = config["imageGCLowThresholdPercent"].as_i64().unwrap_or(80);
    let high = config["imageGCHighThresholdPercent"].as_i64().unwrap_or(85);
    ensure!(
        low < high,
        "imageGCLowThresholdPercent ({low}) must be below imageGCHighThresholdPercent ({high})"
    );
    ensure!(
        config["serializeImagePulls"] != true
            || config["maxParallelImagePulls"]
                .as_i64()
                .is_none_or(|pulls| pulls == 1),
        "maxParallelImagePulls above 1 needs serializeImagePulls to be false"
    );
    ensure!(
        seconds("shutdownGracePeriodCriticalPods").unwrap_or(0.0)
            <= seconds("shutdownGracePeriod").unwrap_or(0.0),
        "shutdownGracePeriodCriticalPods is a part of shutdownGracePeriod, and cannot be longer"
    );
    let minimum_age = seconds("imageMinimumGCAge")
        .filter(|&age| age != 0.0)
        .unwrap_or(120.0);
    ensure!(
        seconds("imageMaximumGCAge").is_none_or(|age| age == 0.0 || age > minimum_age),
        "imageMaximumGCAge must be above imageMinimumGCAge ({minimum_age} s)"
    );
    check_cgroups(config)
}

/// Checks the cgroup fields. An enforced reservation needs a cgroup, and some cgroup fields require
/// or exclude other fields.
fn check_cgroups(config: &Value) -> Result<()> {
    let is_set = |field: &str| config[field].as_str().is_some_and(|text| !text.is_empty());
    ensure!(
        !is_set("systemCgroups") || is_set("cgroupRoot"),
        "systemCgroups needs cgroupRoot"
    );
    ensure!(
        !is_set("reservedSystemCPUs")
            || !(is_set("systemReservedCgroup") || is_set("kubeReservedCgroup")),
        "reservedSystemCPUs cannot be combined with systemReservedCgroup or kubeReservedCgroup"
    );
    let enforced: Vec<_> = config["enforceNodeAllocatable"]
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(Value::as_str)
        .collect();
    ensure!(
        enforced.len() < 2 || !enforced.contains(&"none"),
        "none cannot be combined with other values in enforceNodeAllocatable"
    );
    for (reserve, cgroup) in [
        ("system-reserved", "systemReservedCgroup"),
        ("kube-reserved", "kubeReservedCgroup"),
    ] {
        let is_enforced = enforced.iter().any(|item| item.starts_with(reserve));
        ensure!(
            !is_enforced || is_set(cgroup),
            "{reserve} in enforceNodeAllocatable needs {cgroup}"
        );
    }
    Ok(())
}
