//! What a node and glowplug-server say to each other over mutual TLS, beside cfssl's two calls.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::etcd_copy::EtcdHealth;
use crate::kube::upgrade::NodeFacts;

pub const ENROL_PATH: &str = "/v1/enrol";
pub const RUN_PATH: &str = "/v1/run";
pub const POLL_PATH: &str = "/v1/poll";
/// Followed by a secret's name.
pub const SECRETS_PATH: &str = "/v1/secrets/";
pub const SIGN_PATH: &str = "/api/v1/cfssl/sign";
pub const INFO_PATH: &str = "/api/v1/cfssl/info";
pub const ETCD_LABEL: &str = "etcd";

/// Asks that the key of this connection be admitted.
#[derive(Deserialize, Serialize)]
pub struct Enrolment {
    pub node_name: String,
    #[serde(default)]
    pub tpm: Option<TpmStep>,
    #[serde(default)]
    pub has_tpm: bool,
}

/// Bytes are in hex.
#[derive(Clone, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum TpmStep {
    /// Each is a TPMT_PUBLIC.
    Keys {
        endorsement: String,
        attestation: String,
    },
    /// The HMAC of the key's fingerprint, under the challenge's secret.
    Proof(String),
    /// Why the node can give none.
    Failure(String),
}

#[derive(Deserialize, Serialize)]
#[serde(tag = "state", rename_all = "snake_case")]
pub enum EnrolmentResponse {
    Enrolled,
    Pending {
        reason: String,
        /// What an operator would run.
        command: String,
        /// The TPM whose proof would admit the key.
        #[serde(default)]
        tpm_ek_sha256: Option<String>,
        /// Whether the node is to prove whichever TPM it has, for the server to remember.
        #[serde(default)]
        asks_for_tpm: bool,
    },
    /// TPM2_ActivateCredential's two parameters.
    Challenge {
        blob: String,
        wrapped: String,
    },
}

/// How a run of `glowplug node` ended.
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct RunReport {
    /// The certificates that it stored.
    pub renewed: Vec<String>,
    pub error: Option<String>,
    /// On a controller, the digest of the service accounts' public key.
    pub signing_key: Option<String>,
    /// The same for its `encryption.key`.
    pub encryption_key: Option<String>,
    pub standing: Option<NodeStatus>,
}

/// What a node runs. What it does not know is absent.
#[derive(Clone, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default)]
pub struct NodeStatus {
    /// A digest for each key of its settings.
    pub settings: BTreeMap<String, String>,
    pub facts: Option<NodeFacts>,
    /// The digest of its glowplug, if a rollout can replace that.
    pub glowplug: Option<String>,
    /// The programs that are not yet those of its own settings.
    pub programs_behind: Vec<String>,
    /// Whether this controller has, or has had, a member of etcd.
    pub holds_etcd: Option<bool>,
    /// Only `follow` reports this.
    pub etcd_health: Option<EtcdHealth>,
    pub boot_id: Option<String>,
    /// Its system has downloaded an update.
    pub awaits_reboot: bool,
}

/// Asks whether it is this node's turn in a rollout.
#[derive(Deserialize, Serialize)]
pub struct Poll {
    pub standing: NodeStatus,
    /// False for one that only wants to know of etcd.
    pub takes_orders: bool,
    #[serde(default)]
    pub progress: Option<Progress>,
}

#[derive(Clone, Deserialize, Serialize)]
pub struct Progress {
    /// The order's id.
    pub order: String,
    pub stage: Stage,
    pub text: String,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    Working,
    Done,
    Failed,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct PollResponse {
    pub order: Option<UpgradeOrder>,
    pub ask_again_seconds: u64,
    /// For a controller: whether the cluster has or had etcd apart from its own, if the server can tell.
    pub others_hold_etcd: Option<bool>,
}

/// A glowplug of any release must be able to read this, since it is how it gets a newer one. So
/// fields are only ever added, with defaults.
#[derive(Clone, Deserialize, Serialize)]
pub struct UpgradeOrder {
    pub id: String,
    pub settings: String,
    pub glowplug: Source,
    /// The downloads that the server's cache has, by their paths in it.
    pub cached: BTreeMap<String, Source>,
    pub limits: Limits,
    /// The boot that is to end. A node in any other has rebooted already.
    pub reboot_from: Option<String>,
}

#[derive(Clone, Deserialize, Serialize)]
pub struct Source {
    pub url: String,
    /// In Ignition's form.
    pub hash: String,
}

#[derive(Clone, Copy, Default, Deserialize, Serialize)]
pub struct Limits {
    pub health_seconds: u32,
    pub drain_seconds: u32,
    pub skips_drain: bool,
}
