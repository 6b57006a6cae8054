//! The editions of glowplug's defaults.
//!
//! An edition is one row of default values for documented settings. No code may behave differently
//! for one edition than for another. A cluster keeps the edition that it began with, so a released
//! row never changes: a new default needs a new row.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::version::is_at_least;

struct Edition {
    /// The value of the `defaults` setting.
    name: &'static str,
    kubernetes_version: &'static str,
    etcd_before_kubernetes_1_34: &'static str,
    etcd_from_kubernetes_1_34: &'static str,
    cni_version: &'static str,
    coredns_image: &'static str,
    flannel_image: &'static str,
    flannel_cni_image: &'static str,
    cilium_agent_image: &'static str,
    cilium_operator_image: &'static str,
    encrypt_secrets: bool,
}

const EDITION_1: Edition = Edition {
    name: "1",
    kubernetes_version: "v1.34.3",
    etcd_before_kubernetes_1_34: "v3.5.21",
    etcd_from_kubernetes_1_34: "v3.6.5",
    cni_version: "v1.8.0",
    coredns_image: "registry.k8s.io/coredns/coredns:v1.13.1",
    flannel_image: "docker.io/flannel/flannel:v0.27.0",
    flannel_cni_image: "quay.io/poseidon/flannel-cni:v0.4.2",
    cilium_agent_image: "quay.io/cilium/cilium:v1.18.9",
    cilium_operator_image: "quay.io/cilium/operator-generic:v1.18.9",
    encrypt_secrets: false,
};

const EDITION_2: Edition = Edition {
    name: "2",
    kubernetes_version: "v1.36.5",
    etcd_before_kubernetes_1_34: "v3.5.32",
    etcd_from_kubernetes_1_34: "v3.6.15",
    coredns_image: "registry.k8s.io/coredns/coredns:v1.14.2",
    flannel_image: "ghcr.io/flannel-io/flannel:v0.28.9",
    ..EDITION_1
};

const EDITION_3: Edition = Edition {
    name: "3",
    cilium_agent_image: "quay.io/cilium/cilium:v1.19.8",
    cilium_operator_image: "quay.io/cilium/operator-generic:v1.19.8",
    encrypt_secrets: true,
    ..EDITION_2
};

const EDITIONS: [Edition; 3] = [EDITION_1, EDITION_2, EDITION_3];

/// One edition of the defaults. A newer edition compares as greater. An edition is serialised as
/// its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(try_from = "String", into = "String")]
pub struct Defaults {
    row: usize,
}

/// The versions that are recorded at first use. They apply wherever the settings do not give a
/// version.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Baseline {
    pub defaults: Defaults,
    pub kubernetes_version: String,
}

impl Defaults {
    pub const NEWEST: Self = Self {
        row: EDITIONS.len() - 1,
    };
    /// The newest edition that needs no encryption key. An imported cluster has no such key, and
    /// neither has a node whose settings were written by hand.
    pub const WITHOUT_KEY: Self = Self { row: 1 };

    pub fn names() -> [&'static str; EDITIONS.len()] {
        EDITIONS.map(|edition| edition.name)
    }

    pub fn from_name(name: &str) -> Option<Self> {
        let row = EDITIONS.iter().position(|edition| edition.name == name)?;
        Some(Self { row })
    }

    fn edition(self) -> &'static Edition {
        &EDITIONS[self.row]
    }

    pub fn name(self) -> &'static str {
        self.edition().name
    }

    pub fn baseline(self) -> Baseline {
        Baseline {
            defaults: self,
            kubernetes_version: self.edition().kubernetes_version.to_owned(),
        }
    }

    /// The default of `encrypt_secrets`.
    pub fn encrypts_secrets(self) -> bool {
        self.edition().encrypt_secrets
    }

    pub fn cni_version(self) -> &'static str {
        self.edition().cni_version
    }

    pub fn etcd_version(self, kubernetes_version: &str) -> &'static str {
        match is_at_least(kubernetes_version, (1, 34)) {
            true => self.edition().etcd_from_kubernetes_1_34,
            false => self.edition().etcd_before_kubernetes_1_34,
        }
    }
}

impl TryFrom<String> for Defaults {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        Self::from_name(&name).ok_or_else(|| format!("unknown edition of defaults: {name}"))
    }
}

impl From<Defaults> for String {
    fn from(defaults: Defaults) -> Self {
        defaults.name().to_owned()
    }
}

impl Baseline {
    /// Returns the versions of a node, rendered folder or cluster that is in use but has no
    /// recorded versions. Only the first release of glowplug recorded none.
    pub fn unrecorded() -> Self {
        Defaults { row: 0 }.baseline()
    }

    /// The default container images, by their keys in `container_images`.
    pub fn images(&self) -> BTreeMap<&'static str, String> {
        let kubernetes_images = [
            "kube_apiserver",
            "kube_controller_manager",
            "kube_scheduler",
            "kube_proxy",
        ]
        .map(|key| {
            let (name, tag) = (key.replace('_', "-"), &self.kubernetes_version);
            (key, format!("registry.k8s.io/{name}:{tag}"))
        });
        let edition = self.defaults.edition();
        let add_on_images = [
            ("coredns", edition.coredns_image),
            ("flannel", edition.flannel_image),
            ("flannel_cni", edition.flannel_cni_image),
            ("cilium_agent", edition.cilium_agent_image),
            ("cilium_operator", edition.cilium_operator_image),
        ]
        .map(|(key, image)| (key, image.to_owned()));
        kubernetes_images.into_iter().chain(add_on_images).collect()
    }
}
