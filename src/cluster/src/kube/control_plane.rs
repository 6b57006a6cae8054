//! What describes a control plane, and where its processes find their files.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::defaults::Baseline;
use super::flags::ExtraArgs;
use super::names;

pub const API_PORT: u16 = 6443;
/// The API server's name before kubelets, which the manifests give the right to their API.
pub const KUBELET_CLIENT_NAME: &str = "kube-apiserver-kubelet-client";
pub const FRONT_PROXY_NAME: &str = "front-proxy-client";

/// What cfssl cannot issue, by the names that the cfssl scripts use.
pub const SERVICE_ACCOUNT_KEY: &str = "signing-key.pem";
/// The API server cannot take the public half out of an EC key in PKCS#8, so it gets that apart.
pub const SERVICE_ACCOUNT_PUBLIC_KEY: &str = "signing-key.pub";
pub const FRONT_PROXY_FILES: [&str; 3] = ["proxy-ca.pem", "proxy.pem", "proxy-key.pem"];
pub const ENCRYPTION_KEY: &str = "encryption.key";
/// Of the cluster's CA. Controllers have it only while they sign for kubelets.
pub const CA_KEY: &str = "ca-key.pem";
/// The controller manager takes that CA's certificate by itself.
pub const SIGNING_CA: &str = "signing-ca.pem";
pub const ISSUER_FLAG: &str = "service-account-issuer";
pub const AUDIT_FOLDER: &str = "/var/log/kubernetes";

/// A process's own folder and account. A pod mounts the whole folder, so that it sees renewals.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct ComponentFolder {
    pub folder: &'static str,
    pub owner: u32,
}

/// Flatcar's etcd account. The other numbers belong to no account, and lie between systemd's
/// ranges.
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

/// Of Secrets in etcd. Every API server must be able to read them before any encrypts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Encryption {
    Off,
    Read,
    On,
}

/// The parts that glowplug's own manifests provide.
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

/// Values that the settings no longer call for, but that clients may still use.
#[derive(Clone)]
pub enum Overlap {
    /// The settings list them.
    Listed(BTreeSet<String>),
    /// The settings are silent, so the controller keeps what earlier settings gave it.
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
    /// Never empty.
    pub api_servers: Vec<String>,
    /// Hosts that stay in the API server's certificate beside `api_servers`.
    pub former_api_names: Overlap,
    pub external_port: u16,
    pub etcd_servers: Vec<String>,
    /// One for each family, and so never empty. The first is the main one.
    pub pod_cidrs: Vec<IpNet>,
    pub service_cidrs: Vec<IpNet>,
    /// Of CoreDNS's Service.
    pub dns_addresses: Vec<IpAddr>,
    pub cluster_domain: String,
    pub has_cloud: bool,
    /// None if the settings are silent.
    pub aggregation: Option<bool>,
    pub components: Components,
    pub trusted_certs_dir: Option<String>,
    /// It has every key of `Baseline::images`.
    pub images: BTreeMap<&'static str, String>,
    pub extra_args: ExtraArgs,
    pub extra_volumes: BTreeMap<&'static str, Vec<Volume>>,
    pub encryption: Encryption,
    pub audit_policy: Option<Value>,
    pub token_issuer: Option<String>,
    /// Issuers whose tokens stay valid, though no new token names them.
    pub accepted_issuers: Overlap,
    /// Whether kubelets that bootstrap by a token are served too.
    pub signs_for_kubelets: bool,
}

impl ControlPlane {
    pub fn external_url(&self) -> String {
        names::https_url(&self.api_servers[0], self.external_port)
    }

    /// Every name by which clients anywhere reach the API, including its former names.
    pub fn api_names(&self) -> Vec<String> {
        let present = self.present_api_names();
        let former = self.former_api_names.values().iter();
        let former = former.filter(|name| !present.contains(name));
        present.iter().chain(former).cloned().collect()
    }

    /// The API's names without its former ones.
    pub fn present_api_names(&self) -> Vec<String> {
        let in_cluster =
            ["kubernetes", "kubernetes.default", "kubernetes.default.svc"].map(String::from);
        let derived = [format!("kubernetes.default.svc.{}", self.cluster_domain)];
        let addresses = self.service_cidrs.iter();
        let addresses: Vec<_> = addresses
            .map(|&cidr| names::host_in(cidr, 1).to_string())
            .collect();
        [&self.api_servers[..], &in_cluster, &derived, &addresses].concat()
    }

    /// The service-account issuers without the accepted ones. The first is named in new tokens.
    pub fn present_issuers(&self) -> Vec<String> {
        if let Some(issuers) = self.extra_args.of("kube_apiserver").get(ISSUER_FLAG) {
            return issuers.clone();
        }
        let default = || format!("https://kubernetes.default.svc.{}", self.cluster_domain);
        vec![self.token_issuer.clone().unwrap_or_else(default)]
    }

    /// The one that the API server listens on.
    pub fn api_port(&self) -> u16 {
        let given = self.extra_args.of("kube_apiserver").get("secure-port");
        given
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

    /// Aggregation that no setting asked for does without its secrets, by staying off.
    pub fn can_do_without(&self, secret: &str) -> bool {
        self.aggregation.is_none() && FRONT_PROXY_FILES.contains(&secret)
    }
}
