//! The messages that a node and glowplug-server exchange over mutual TLS. The bodies of the two
//! cfssl calls are not defined here.

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use glowplug_base::text;

use crate::diagnostics::DiagnosticRequest;
use crate::etcd_copy::EtcdHealth;
use crate::kube::upgrade::NodeFacts;
use crate::turn::Upcoming;

pub const ENROL_PATH: &str = "/v1/enrol";
pub const AWAIT_APPROVAL_PATH: &str = "/v1/await-approval";
pub const RUN_PATH: &str = "/v1/run";
pub const POLL_PATH: &str = "/v1/poll";
pub const DIAGNOSTICS_PATH: &str = "/v1/diagnostics";
/// The name of a secret is appended to this path.
pub const SECRETS_PATH: &str = "/v1/secrets/";
/// The name of a secret that an operator has stored is appended to this path.
pub const STORED_SECRETS_PATH: &str = "/v1/stored-secrets/";
/// A transfer's id, the piece's offset and the snapshot's size are appended to this path.
pub const SNAPSHOT_PATH: &str = "/v1/snapshots/";
pub const SNAPSHOT_PIECE_BYTES: usize = 4 << 20;
pub const SIGN_PATH: &str = "/api/v1/cfssl/sign";
pub const INFO_PATH: &str = "/api/v1/cfssl/info";
pub const ETCD_LABEL: &str = "etcd";

/// A request to admit the client key of this TLS connection.
#[derive(Deserialize, Serialize)]
pub struct Enrolment {
    pub node_name: String,
    #[serde(default)]
    pub tpm: Option<TpmStep>,
    #[serde(default)]
    pub has_tpm: bool,
    /// Whether the server may answer with `OtherSource`.
    #[serde(default)]
    pub can_change_source: bool,
    /// The one-time token from the ISO that installed the machine.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub token: Option<String>,
}

/// A request that the server answers with `true` as soon as the client key of this TLS connection
/// is admitted, or with `false` after the given time. It changes nothing.
#[derive(Deserialize, Serialize)]
pub struct AwaitApproval {
    pub node_name: String,
    pub milliseconds: u64,
}

/// A node's message in the TPM attestation. All binary values are hex-encoded.
#[derive(Clone, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum TpmStep {
    /// The TPM's two public keys, each as a TPMT_PUBLIC structure.
    Keys {
        endorsement: String,
        attestation: String,
    },
    /// The HMAC of the node key's fingerprint, keyed with the challenge's secret.
    Proof(String),
    /// The reason why the node cannot give a proof.
    Failure(String),
}

#[derive(Deserialize, Serialize)]
#[serde(tag = "state", rename_all = "snake_case")]
pub enum EnrolmentResponse {
    Enrolled,
    Pending {
        reason: String,
        /// The command that an operator can run to resolve this.
        command: String,
        /// Identifies the TPM whose proof would admit the key.
        #[serde(default)]
        tpm_ek_sha256: Option<String>,
        /// Whether the node should send a proof from whichever TPM it has, so that the server can
        /// remember that TPM.
        #[serde(default)]
        asks_for_tpm: bool,
    },
    /// The request came from none of these addresses, by which the server knows the machine. The
    /// server has recorded nothing, and the node asks again, from one of them if it can.
    OtherSource {
        addresses: Vec<IpAddr>,
    },
    /// The two parameters that the node passes to TPM2_ActivateCredential.
    Challenge {
        blob: String,
        wrapped: String,
    },
}

/// The result of one run of `glowplug node`.
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct RunReport {
    /// The certificates that the run stored.
    pub renewed: Vec<String>,
    pub error: Option<String>,
    /// On a controller, the digest of the service accounts' public key.
    pub signing_key: Option<String>,
    /// On a controller, the digest of `encryption.key`.
    pub encryption_key: Option<String>,
    pub standing: Option<NodeStatus>,
}

/// A node's report of what it runs. The node leaves out whatever it does not know.
#[derive(Clone, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default)]
pub struct NodeStatus {
    /// A digest of each value in the node's settings, by key.
    pub settings: BTreeMap<String, String>,
    pub facts: Option<NodeFacts>,
    /// The digest of the node's glowplug binary, if a rollout can replace that binary.
    pub glowplug: Option<String>,
    /// The installed programs that do not yet match the node's settings.
    pub programs_behind: Vec<String>,
    /// Whether this controller is, or has ever been, a member of etcd.
    pub holds_etcd: Option<bool>,
    /// Only `glowplug follow` reports etcd's health.
    pub etcd_health: Option<EtcdHealth>,
    pub boot_id: Option<String>,
    /// Whether the OS has downloaded an update that needs a reboot.
    pub awaits_reboot: bool,
    /// The version of each stored secret that the node has.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub secrets: BTreeMap<String, String>,
}

#[derive(Deserialize, Serialize)]
pub struct StoredSecret {
    /// A random text that changes with the contents. A digest would let others guess a password.
    pub version: String,
    /// The contents, in base64.
    pub contents: String,
}

/// A node's request for its next upgrade order, if a rollout has reached it.
#[derive(Deserialize, Serialize)]
pub struct Poll {
    pub standing: NodeStatus,
    /// False if the node is only asking whether the cluster has etcd.
    pub takes_orders: bool,
    #[serde(default)]
    pub progress: Option<Progress>,
    /// Only `glowplug follow` sends this, and only since version 0.2.0.
    #[serde(default)]
    pub health: Option<HealthReport>,
    /// The last step for which the node has begun to download what it needs.
    #[serde(default)]
    pub prefetched_step: Option<i64>,
}

/// What a node has most recently found out about its own health.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default)]
pub struct HealthReport {
    /// Whether the API says that the Node is Ready. `None` until the node has asked for the first
    /// time. A node that cannot reach the API is not ready.
    pub is_ready: Option<bool>,
    /// Why the node is not ready.
    pub reason: String,
    pub address: Option<IpAddr>,
    pub versions: Versions,
    pub doctor_failure: Option<DoctorFailure>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default)]
pub struct Versions {
    /// The operating system's id and version, such as `flatcar 4459.2.1`.
    pub system: Option<String>,
    /// The version that the kubelet has registered in its Node.
    pub kubelet: Option<String>,
    pub glowplug: Option<String>,
}

/// The first check of `glowplug doctor` that failed.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default)]
pub struct DoctorFailure {
    pub check: String,
    pub cause: String,
    pub remedy: String,
}

impl HealthReport {
    /// Returns the report with each text cut to a bounded length, and safe to print on one line.
    pub fn sanitised(self) -> Self {
        let name = |name: &str| text::shorten(name, 64);
        let sentence = |sentence: &str| text::shorten(sentence, 500);
        Self {
            reason: sentence(&self.reason),
            versions: Versions {
                system: self.versions.system.as_deref().map(name),
                kubelet: self.versions.kubelet.as_deref().map(name),
                glowplug: self.versions.glowplug.as_deref().map(name),
            },
            doctor_failure: self.doctor_failure.map(|failure| DoctorFailure {
                check: name(&failure.check),
                cause: sentence(&failure.cause),
                remedy: sentence(&failure.remedy),
            }),
            ..self
        }
    }
}

#[derive(Clone, Deserialize, Serialize)]
pub struct Progress {
    /// The id of the `UpgradeOrder` that the node is reporting on.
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
    /// Zero if the server has already held this answer back.
    pub ask_again_seconds: u64,
    /// Sent to controllers: whether the cluster has or had etcd data other than this controller's
    /// current copy. `None` if the server cannot tell.
    pub others_hold_etcd: Option<bool>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub diagnostics: Vec<DiagnosticRequest>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub upcoming: Option<Upcoming>,
}

/// An instruction to a node to upgrade itself.
///
/// Every release of glowplug must be able to parse this, because it is how a node gets a newer
/// release. So never remove a field, and give each new field a default.
#[derive(Clone, Deserialize, Serialize)]
pub struct UpgradeOrder {
    pub id: String,
    pub settings: String,
    pub glowplug: Source,
    /// The downloads that the server has cached, keyed by their paths in the cache.
    pub cached: BTreeMap<String, Source>,
    pub limits: Limits,
    /// If the node must reboot, the id of the boot to end. A node with a different boot id has
    /// already rebooted.
    pub reboot_from: Option<String>,
}

#[derive(Clone, Deserialize, Serialize)]
pub struct Source {
    pub url: String,
    /// The file's hash in Ignition's format, such as `sha256-HEX`.
    pub hash: String,
}

#[derive(Clone, Copy, Default, Deserialize, Serialize)]
pub struct Limits {
    pub health_seconds: u32,
    pub drain_seconds: u32,
    pub skips_drain: bool,
}
