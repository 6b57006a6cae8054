//! What describes a control plane, and where its processes find their files.

use std::collections::BTreeMap;

use ipnet::IpNet;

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

/// A process's own folder and account. A pod mounts the whole folder, so that it sees renewals.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Home {
    pub folder: &'static str,
    pub owner: u32,
}

/// Flatcar's etcd account. The other numbers belong to no account, and lie between systemd's
/// ranges.
pub const ETCD: Home = Home {
    folder: "/etc/kubernetes/pki/etcd",
    owner: 232,
};
pub const API_SERVER: Home = Home {
    folder: "/etc/kubernetes/pki/apiserver",
    owner: 61001,
};
pub const CONTROLLER_MANAGER: Home = Home {
    folder: "/etc/kubernetes/pki/controller-manager",
    owner: 61002,
};
pub const SCHEDULER: Home = Home {
    folder: "/etc/kubernetes/pki/scheduler",
    owner: 61003,
};
pub const ADMIN: Home = Home {
    folder: "/etc/kubernetes/pki/admin",
    owner: 0,
};

impl Home {
    pub fn file(&self, name: &str) -> String {
        format!("{}/{name}", self.folder)
    }
}

#[derive(Clone)]
pub struct ControlPlane {
    /// Never empty.
    pub api_servers: Vec<String>,
    pub external_port: u16,
    pub etcd_servers: Vec<String>,
    pub pod_cidr: IpNet,
    pub service_cidr: IpNet,
    pub cluster_domain: String,
    pub has_cloud: bool,
    pub has_aggregation: bool,
    pub has_flannel: bool,
    pub trusted_certs_dir: String,
    /// It has every key of `default_images`.
    pub images: BTreeMap<&'static str, String>,
}

pub fn default_images(kubernetes_version: &str) -> BTreeMap<&'static str, String> {
    let own = [
        "kube_apiserver",
        "kube_controller_manager",
        "kube_scheduler",
        "kube_proxy",
    ]
    .map(|key| {
        (
            key,
            format!(
                "registry.k8s.io/{}:{kubernetes_version}",
                key.replace('_', "-")
            ),
        )
    });
    let others = [
        ("coredns", "registry.k8s.io/coredns/coredns:v1.13.1"),
        ("flannel", "docker.io/flannel/flannel:v0.27.0"),
        ("flannel_cni", "quay.io/poseidon/flannel-cni:v0.4.2"),
    ];
    own.into_iter()
        .chain(others.map(|(key, image)| (key, image.to_owned())))
        .collect()
}

impl ControlPlane {
    pub fn external_url(&self) -> String {
        names::https_url(&self.api_servers[0], self.external_port)
    }

    /// Every name by which clients anywhere reach the API.
    pub fn api_names(&self) -> Vec<String> {
        let in_cluster =
            ["kubernetes", "kubernetes.default", "kubernetes.default.svc"].map(String::from);
        let derived = [
            format!("kubernetes.default.svc.{}", self.cluster_domain),
            names::host_in(self.service_cidr, 1).to_string(),
        ];
        [&self.api_servers[..], &in_cluster, &derived].concat()
    }

    pub fn secret_names(&self) -> Vec<&'static str> {
        [SERVICE_ACCOUNT_KEY]
            .into_iter()
            .chain(
                FRONT_PROXY_FILES
                    .into_iter()
                    .filter(|_| self.has_aggregation),
            )
            .collect()
    }
}
