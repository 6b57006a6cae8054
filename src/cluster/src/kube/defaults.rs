//! The editions of glowplug's defaults. A cluster keeps the one that it began with, so an edition
//! never changes once it is released: a new default needs a new one.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::version::is_at_least;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub enum Defaults {
    #[serde(rename = "1")]
    First,
    #[serde(rename = "2")]
    Second,
    /// As the second, and Secrets are encrypted.
    #[serde(rename = "3")]
    Third,
}

/// What is recorded at first use, and stands wherever the settings are silent.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Baseline {
    pub defaults: Defaults,
    pub kubernetes_version: String,
}

impl Defaults {
    pub const ALL: [Self; 3] = [Self::First, Self::Second, Self::Third];
    pub const NEWEST: Self = Self::Third;
    /// The newest that needs no encryption key. An imported cluster has none, and neither has a
    /// node whose settings were written by hand.
    pub const WITHOUT_KEY: Self = Self::Second;

    /// As settings have it.
    pub fn name(self) -> &'static str {
        ["1", "2", "3"][self as usize]
    }

    pub fn baseline(self) -> Baseline {
        Baseline {
            defaults: self,
            kubernetes_version: ["v1.34.3", "v1.36.5", "v1.36.5"][self as usize].to_owned(),
        }
    }

    /// The default of `encrypt_secrets`.
    pub fn encrypts_secrets(self) -> bool {
        self >= Self::Third
    }

    pub fn cni_version(self) -> &'static str {
        "v1.8.0"
    }

    pub fn etcd_version(self, kubernetes_version: &str) -> &'static str {
        match (self, is_at_least(kubernetes_version, (1, 34))) {
            (Self::First, false) => "v3.5.21",
            (Self::First, true) => "v3.6.5",
            (Self::Second | Self::Third, false) => "v3.5.32",
            (Self::Second | Self::Third, true) => "v3.6.15",
        }
    }
}

impl Baseline {
    /// By their keys in `container_images`.
    pub fn images(&self) -> BTreeMap<&'static str, String> {
        let own = [
            "kube_apiserver",
            "kube_controller_manager",
            "kube_scheduler",
            "kube_proxy",
        ]
        .map(|key| {
            let (name, tag) = (key.replace('_', "-"), &self.kubernetes_version);
            (key, format!("registry.k8s.io/{name}:{tag}"))
        });
        let [coredns, flannel] = match self.defaults {
            Defaults::First => [
                "registry.k8s.io/coredns/coredns:v1.13.1",
                "docker.io/flannel/flannel:v0.27.0",
            ],
            Defaults::Second | Defaults::Third => [
                "registry.k8s.io/coredns/coredns:v1.14.2",
                "ghcr.io/flannel-io/flannel:v0.28.9",
            ],
        };
        let others = [
            ("coredns", coredns),
            ("flannel", flannel),
            ("flannel_cni", "quay.io/poseidon/flannel-cni:v0.4.2"),
            ("cilium_agent", "quay.io/cilium/cilium:v1.18.9"),
            ("cilium_operator", "quay.io/cilium/operator-generic:v1.18.9"),
        ];
        own.into_iter()
            .chain(others.map(|(key, image)| (key, image.to_owned())))
            .collect()
    }
}
