//! The settings of a control plane, and the paths of its components' files.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::defaults::Baseline;
use super::flags::ExtraArgs;
use super::{balancer, names};

pub const API_PORT: u16 = 6443;
/// The user name with which the API server authenticates to kubelets. The manifests grant this user
/// access to the kubelet API.
pub const KUBELET_CLIENT_NAME: &str = "kube-apiserver-kubelet-client";
/// The common name in the API server's serving certificate.
pub const API_SERVER_NAME: &str = "kube-apiserver";
pub const FRONT_PROXY_CA_NAME: &str = "front-proxy-ca";
pub const FRONT_PROXY_NAME: &str = "front-proxy-client";

/// The key that signs service-account tokens. cfssl cannot issue it or the other shared secrets
/// below. Their file names are the ones that the cfssl scripts use.
pub const SERVICE_ACCOUNT_KEY: &str = "signing-key.pem";
/// The public key is a separate file, because the API server cannot extract it from a PKCS#8 EC
/// key.
pub const SERVICE_ACCOUNT_PUBLIC_KEY: &str = "signing-key.pub";
pub const FRONT_PROXY_FILES: [&str; 3] = ["proxy-ca.pem", "proxy.pem", "proxy-key.pem"];
pub const ENCRYPTION_KEY: &str = "encryption.key";
/// The private key of the cluster's CA. Controllers have it only while they sign certificates for
/// kubelets.
pub const CA_KEY: &str = "ca-key.pem";
/// The certificate for `CA_KEY`. The controller manager needs it alone in a file.
pub const SIGNING_CA: &str = "signing-ca.pem";
pub const ISSUER_FLAG: &str = "service-account-issuer";
pub const AUDIT_FOLDER: &str = "/var/log/kubernetes";

/// A component's folder, and the user id that owns it. A pod mounts the whole folder, so that it
/// sees renewed certificates.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct ComponentFolder {
    pub folder: &'static str,
    pub owner: u32,
}

/// The owner is Flatcar's etcd account. The ids from 61001 below belong to no account, and are
/// outside the ranges that systemd allocates from.
pub const ETCD: ComponentFolder = ComponentFolder {
    folder: "/etc/kubernetes/pki/etcd",
    owner: 232,
};
pub const API_SERVER: ComponentFolder = ComponentFolder {
    folder: "/etc/kubernetes/pki/apiserver",
    owner: 61001,
};
pub const CONTROLLER_MANAGER: ComponentFolder = ComponentFolder {
    folder: "/etc/kubernetes/pki/controller-manager",
    owner: 61002,
};
pub const SCHEDULER: ComponentFolder = ComponentFolder {
    folder: "/etc/kubernetes/pki/scheduler",
    owner: 61003,
};
pub const ADMIN: ComponentFolder = ComponentFolder {
    folder: "/etc/kubernetes/pki/admin",
    owner: 0,
};

impl ComponentFolder {
    pub fn file(&self, name: &str) -> String {
        format!("{}/{name}", self.folder)
    }
}

/// Whether Secrets are encrypted in etcd. Every API server must be able to read encrypted Secrets
/// before any writes them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Encryption {
    Off,
    Read,
    On,
}

/// Which add-ons glowplug's manifests provide.
#[derive(Clone, Copy)]
pub struct Components {
    pub coredns: bool,
    pub kube_proxy: bool,
    pub flannel: bool,
    pub cilium: bool,
}

#[derive(Clone)]
pub struct Volume {
    pub path: String,
    pub is_writable: bool,
}

/// Former API names or issuers, which clients may still be using.
#[derive(Clone)]
pub enum Overlap {
    /// The settings list the values explicitly.
    Listed(BTreeSet<String>),
    /// The settings have no list, so the controller keeps the values from its earlier settings.
    Remembered(BTreeSet<String>),
}

impl Overlap {
    pub fn values(&self) -> &BTreeSet<String> {
        let (Self::Listed(values) | Self::Remembered(values)) = self;
        values
    }
}

#[derive(Clone)]
pub struct ControlPlane {
    pub baseline: Baseline,
    /// The API's host names and addresses, which every controller's certificate has.
    pub api_servers: Vec<String>,
    /// The addresses that move from one controller to another, at most one for each family.
    pub virtual_addresses: Vec<IpAddr>,
    /// Whether the add-ons reach the API through the balancer on their node.
    pub has_balancers: bool,
    /// The hosts that stay in the API server's certificate in addition to `api_servers`.
    pub former_api_names: Overlap,
    /// Where a client with no balancer reaches the API: the first of `api_servers`, or else the
    /// first controller.
    pub external_host: String,
    pub external_port: u16,
    pub etcd_servers: Vec<String>,
    /// Whether each API server uses only the etcd member on its own machine. With all members, a
    /// silent one would stall a share of every API server's requests until its connections time out.
    pub uses_local_etcd: bool,
    /// One range for each address family, so there is at least one. The first is the primary range.
    pub pod_cidrs: Vec<IpNet>,
    pub service_cidrs: Vec<IpNet>,
    /// The addresses of CoreDNS's Service.
    pub dns_addresses: Vec<IpAddr>,
    pub cluster_domain: String,
    /// Whether CoreDNS passes other names on to its node's name servers.
    pub forwards_dns: bool,
    pub has_cloud: bool,
    /// The value of `enable_aggregation`, or `None` if it is not set.
    pub aggregation: Option<bool>,
    pub components: Components,
    /// The interfaces that flannel tries, in order. If there are none, it uses the one that has the
    /// node's address.
    pub flannel_interfaces: Vec<String>,
    pub trusted_certs_dir: Option<String>,
    /// The image of each component. The map has every key that `Baseline::images` has.
    pub images: BTreeMap<&'static str, String>,
    pub extra_args: ExtraArgs,
    pub extra_volumes: BTreeMap<&'static str, Vec<Volume>>,
    pub encryption: Encryption,
    pub audit_policy: Option<Value>,
    pub token_issuer: Option<String>,
    /// The issuers whose tokens stay valid, although no new token uses them.
    pub accepted_issuers: Overlap,
    /// Whether the control plane also signs certificates for kubelets that bootstrap with a token.
    pub signs_for_kubelets: bool,
}

impl ControlPlane {
    pub fn external_url(&self) -> String {
        names::https_url(&self.external_host, self.external_port)
    }

    pub fn virtual_url(&self) -> Option<String> {
        let address = self.virtual_addresses.first()?;
        Some(names::https_url(&address.to_string(), self.api_port()))
    }

    /// Returns the host and port at which kube-proxy and the pod network reach the API. They cannot
    /// use its Service, because they are what makes Services work.
    pub fn address_for_add_ons(&self) -> (String, u16) {
        match self.has_balancers {
            true => (balancer::ADDRESS.ip().to_string(), balancer::ADDRESS.port()),
            false => (self.external_host.clone(), self.external_port),
        }
    }

    /// Returns every name at which clients reach the API, from inside or outside the cluster. This
    /// includes its former names.
    pub fn api_names(&self) -> Vec<String> {
        let current = self.present_api_names();
        let former = self.former_api_names.values().iter();
        let former = former.filter(|name| !current.contains(name));
        current.iter().chain(former).cloned().collect()
    }

    /// Returns the API's names, except its former ones.
    pub fn present_api_names(&self) -> Vec<String> {
        let in_cluster =
            ["kubernetes", "kubernetes.default", "kubernetes.default.svc"].map(String::from);
        let derived = [format!("kubernetes.default.svc.{}", self.cluster_domain)];
        let addresses = self.service_cidrs.iter();
        let addresses: Vec<_> = addresses
            .map(|&cidr| names::host_in(cidr, 1))
            .chain(self.virtual_addresses.iter().copied())
            .map(|address| address.to_string())
            .collect();
        [&self.api_servers[..], &in_cluster, &derived, &addresses].concat()
    }

    /// Returns the service-account issuers, except those in `accepted_issuers`. New tokens use the
    /// first one.
    pub fn present_issuers(&self) -> Vec<String> {
        if let Some(issuers) = self.extra_args.of("kube_apiserver").get(ISSUER_FLAG) {
            return issuers.clone();
        }
        let default = || format!("https://kubernetes.default.svc.{}", self.cluster_domain);
        vec![self.token_issuer.clone().unwrap_or_else(default)]
    }

    /// Returns the port that the API server listens on, which may differ from `external_port`.
    pub fn api_port(&self) -> u16 {
        let user_values = self.extra_args.of("kube_apiserver").get("secure-port");
        user_values
            .and_then(|values| values.last()?.parse().ok())
            .unwrap_or(API_PORT)
    }

    pub fn wants_aggregation(&self) -> bool {
        self.aggregation.unwrap_or(true)
    }

    pub fn secret_names(&self) -> Vec<&'static str> {
        let mut names = vec![SERVICE_ACCOUNT_KEY];
        if self.wants_aggregation() {
            names.extend(FRONT_PROXY_FILES);
        }
        names.extend((self.encryption != Encryption::Off).then_some(ENCRYPTION_KEY));
        names.extend(self.signs_for_kubelets.then_some(CA_KEY));
        names
    }

    /// Whether a controller can run without `secret`. If `enable_aggregation` is not set and the
    /// front proxy's secrets are missing, aggregation simply stays off.
    pub fn is_optional_secret(&self, secret: &str) -> bool {
        self.aggregation.is_none() && FRONT_PROXY_FILES.contains(&secret)
    }
}
