//! Finds the overrides of the kubelet's config and flags that undo glowplug's own setup, as those
//! from kubeadm do. The kubelet would start with most of them, and fail only later.

use std::net::IpAddr;

use ipnet::IpNet;
use serde_json::{Map, Value};

use super::flags;
use super::kubelet::{BOOTSTRAP_KUBECONFIG_PATH, CONFIG_PATH, Enrolment, KUBECONFIG_PATH, Kubelet};
use super::version::is_at_least;

/// What decides whether an override can work on a node.
pub struct NodeContext<'a> {
    pub enrolment: Enrolment,
    pub is_controller: bool,
    pub service_cidrs: &'a [IpNet],
    /// The kubelet's version, if that is known.
    pub version: Option<&'a str>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Override {
    /// A JSON pointer into the kubelet's config.
    Field(&'static str),
    Flag(&'static str),
}

#[derive(Debug)]
pub struct Conflict {
    pub source: Override,
    pub message: String,
    /// False if the override works on a machine that the user has set up for it.
    pub is_certain: bool,
}

/// An option of the kubelet that glowplug's setup depends on.
struct Rule {
    field: &'static str,
    flag: &'static str,
    /// The kubelet's own default, which applies if the field is removed.
    default: &'static str,
    consequence: &'static str,
    /// The setting that changes this option properly, if there is one.
    setting: Option<&'static str>,
    /// Whether a value other than glowplug's works too.
    also_allows: fn(&str, &NodeContext<'_>) -> bool,
    is_certain: bool,
}

impl Rule {
    const fn new(field: &'static str, flag: &'static str, consequence: &'static str) -> Self {
        Self {
            field,
            flag,
            default: "",
            consequence,
            setting: None,
            also_allows: |_, _| false,
            is_certain: true,
        }
    }
}

/// A kubelet that bootstraps has no serving certificate from glowplug, and its cluster signs CSRs.
fn bootstraps(_: &str, node: &NodeContext<'_>) -> bool {
    node.enrolment == Enrolment::TlsBootstrap
}

/// Another Service may serve DNS, and so may a cache on the node's link-local address.
fn are_cluster_addresses(list: &str, node: &NodeContext<'_>) -> bool {
    list.split(',').all(|address| match address.parse() {
        Ok(IpAddr::V4(address)) if address.is_link_local() => true,
        Ok(address) => (node.service_cidrs.iter()).any(|cidr| cidr.contains(&address)),
        Err(_) => false,
    })
}

const NOT_SERVED: &str = "the kubelet would not serve the certificate that glowplug renews";
const RULES: [Rule; 15] = [
    Rule::new(
        "/authentication/x509/clientCAFile",
        "client-ca-file",
        "the kubelet would not trust the cluster's CA, so kubectl logs and exec would fail",
    ),
    Rule {
        default: "false",
        ..Rule::new(
            "/authentication/anonymous/enabled",
            "anonymous-auth",
            "the kubelet would accept requests from anyone",
        )
    },
    Rule {
        default: "true",
        ..Rule::new(
            "/authentication/webhook/enabled",
            "authentication-token-webhook",
            "the kubelet would refuse the tokens of metrics-server and Prometheus",
        )
    },
    Rule {
        default: "Webhook",
        ..Rule::new(
            "/authorization/mode",
            "authorization-mode",
            "every node and every pod could run commands in this node's pods",
        )
    },
    Rule {
        also_allows: bootstraps,
        ..Rule::new("/tlsCertFile", "tls-cert-file", NOT_SERVED)
    },
    Rule {
        also_allows: bootstraps,
        ..Rule::new("/tlsPrivateKeyFile", "tls-private-key-file", NOT_SERVED)
    },
    Rule {
        default: "false",
        ..Rule::new(
            "/rotateCertificates",
            "rotate-certificates",
            "the kubelet's certificate would expire: with cfssl or the server, glowplug renews it and nobody signs the kubelet's CSRs, and with a kubeconfig, only the kubelet renews it",
        )
    },
    Rule {
        default: "false",
        also_allows: bootstraps,
        ..Rule::new(
            "/serverTLSBootstrap",
            "rotate-server-certificates",
            "the kubelet would wait for a CSR that nobody signs, although glowplug gives it a serving certificate",
        )
    },
    Rule {
        also_allows: |path, node| path.is_empty() && !node.is_controller,
        ..Rule::new(
            "/staticPodPath",
            "pod-manifest-path",
            "the kubelet would not run the static pods, such as the control plane",
        )
    },
    Rule {
        setting: Some("cluster_dns or service_cidr"),
        also_allows: are_cluster_addresses,
        ..Rule::new(
            "/clusterDNS",
            "cluster-dns",
            "pods would not reach the cluster's DNS",
        )
    },
    Rule {
        setting: Some("cluster_domain_suffix"),
        ..Rule::new(
            "/clusterDomain",
            "cluster-domain",
            "pods would look Services up in a domain that the cluster's DNS does not serve",
        )
    },
    Rule {
        is_certain: false,
        also_allows: |path, _| path != "/etc/resolv.conf" && !path.ends_with("/stub-resolv.conf"),
        ..Rule::new(
            "/resolvConf",
            "resolv-conf",
            "CoreDNS would forward to itself and stop, if that file names systemd-resolved's local address as it does on Fedora CoreOS",
        )
    },
    Rule {
        is_certain: false,
        default: "cgroupfs",
        ..Rule::new(
            "/cgroupDriver",
            "cgroup-driver",
            "no pod would start, unless containerd is of version 2 or is set to the same driver",
        )
    },
    Rule {
        is_certain: false,
        also_allows: |endpoint, _| endpoint.is_empty() || endpoint.ends_with("/containerd.sock"),
        ..Rule::new(
            "/containerRuntimeEndpoint",
            "container-runtime-endpoint",
            "the kubelet would not start, unless you install that runtime",
        )
    },
    Rule {
        is_certain: false,
        setting: Some("node_taints"),
        ..Rule::new(
            "/registerWithTaints",
            "register-with-taints",
            "a new Node would get neither node_taints nor a controller's taint",
        )
    },
];

/// The flags that kubeadm has written, each with the first minor version that refuses it.
const REMOVED_FLAGS: [(&str, u16); 3] = [
    ("network-plugin", 24),
    ("container-runtime", 27),
    ("pod-infra-container-image", 35),
];

pub fn find(kubelet: &Kubelet, node: &NodeContext<'_>) -> Vec<Conflict> {
    let without_overrides = Kubelet {
        overrides: Map::new(),
        ..kubelet.clone()
    };
    let [own_config, config] =
        [&without_overrides, kubelet].map(|kubelet| kubelet.config(node.enrolment, None));
    let mut conflicts = Vec::new();
    for rule in &RULES {
        let own_value = rule.value_in(&own_config);
        let field = (Override::Field(rule.field), rule.value_in(&config));
        let flag = (kubelet.extra_args.get(rule.flag))
            .filter(|values| !values.is_empty())
            .map(|values| (Override::Flag(rule.flag), values.join(",")));
        for (source, value) in [field].into_iter().chain(flag) {
            if !rule.is_same(&value, &own_value) && !(rule.also_allows)(&value, node) {
                conflicts.push(Conflict {
                    is_certain: rule.is_certain,
                    ..conflict(source, rule.consequence, &own_value, rule.setting)
                });
            }
        }
    }
    conflicts.extend(file_flags(kubelet, node));
    conflicts.extend(removed_flags(kubelet, node));
    conflicts
}

impl Rule {
    /// Returns the field's effective value, written as its flag would be.
    fn value_in(&self, config: &Value) -> String {
        match config.pointer(self.field) {
            Some(Value::Bool(value)) => value.to_string(),
            Some(Value::String(value)) if !value.is_empty() => value.clone(),
            Some(Value::Array(items)) => {
                let texts =
                    (items.iter()).filter_map(|item| item.as_str().or(item["key"].as_str()));
                Vec::from_iter(texts).join(",")
            }
            _ => self.default.to_owned(),
        }
    }

    fn is_same(&self, value: &str, own_value: &str) -> bool {
        match flags::boolean(own_value) {
            Some(own_value) => flags::boolean(value) == Some(own_value),
            None if self.field == "/clusterDomain" => {
                value.trim_end_matches('.').eq_ignore_ascii_case(own_value)
            }
            None if self.field == "/registerWithTaints" => {
                own_value.split(',').all(|key| value.contains(key))
            }
            None => is_same_path(value, own_value),
        }
    }
}

/// Compares two values, and ignores a doubled or a trailing slash.
fn is_same_path(left: &str, right: &str) -> bool {
    std::path::Path::new(left) == std::path::Path::new(right)
}

fn conflict(source: Override, consequence: &str, own: &str, setting: Option<&str>) -> Conflict {
    let name = match source {
        Override::Field(pointer) => pointer[1..].replace('/', "."),
        Override::Flag(name) => format!("--{name}"),
    };
    let remedy = match (setting, own) {
        (Some(setting), _) => format!("leave it out to get {own}, or set {setting} instead"),
        (None, "") => "leave it out".to_owned(),
        (None, _) => format!("leave it out to get {own}"),
    };
    Conflict {
        source,
        message: format!("with this {name}, {consequence}; {remedy}"),
        is_certain: true,
    }
}

/// Checks the flags that name glowplug's files. They have no field in the config.
fn file_flags(kubelet: &Kubelet, node: &NodeContext<'_>) -> impl Iterator<Item = Conflict> {
    let bootstrap_path = match node.enrolment {
        Enrolment::TlsBootstrap => BOOTSTRAP_KUBECONFIG_PATH,
        Enrolment::Files => "",
    };
    let no_credentials = "the kubelet would not use the credentials that glowplug gives it";
    let own_flags = [
        (
            "config",
            CONFIG_PATH,
            "the kubelet would not read the config that glowplug writes",
        ),
        ("kubeconfig", KUBECONFIG_PATH, no_credentials),
        ("bootstrap-kubeconfig", bootstrap_path, no_credentials),
    ];
    own_flags
        .into_iter()
        .filter_map(|(flag, own_path, consequence)| {
            let path = kubelet.extra_args.get(flag)?.last();
            (!is_same_path(path.map_or("", String::as_str), own_path))
                .then(|| conflict(Override::Flag(flag), consequence, own_path, None))
        })
}

fn removed_flags(kubelet: &Kubelet, node: &NodeContext<'_>) -> impl Iterator<Item = Conflict> {
    REMOVED_FLAGS.into_iter().filter_map(|(flag, minor)| {
        kubelet.extra_args.get(flag)?.first()?;
        let consequence = format!("a kubelet of 1.{minor} or later would refuse to start");
        is_at_least(node.version?, (1, minor))
            .then(|| conflict(Override::Flag(flag), &consequence, "", None))
    })
}
