//! What a node and glowplug-server say to each other over mutual TLS, beside cfssl's two calls.

use serde::{Deserialize, Serialize};

pub const ENROL_PATH: &str = "/v1/enrol";
pub const RUN_PATH: &str = "/v1/run";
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
pub enum Verdict {
    Enrolled,
    Pending {
        reason: String,
        /// What an operator would run.
        command: String,
        /// The TPM whose proof would admit the key.
        #[serde(default)]
        tpm_ek_sha256: Option<String>,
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
pub struct Run {
    /// The certificates that it stored.
    pub renewed: Vec<String>,
    pub error: Option<String>,
    /// On a controller, the digest of the service accounts' public key.
    pub signing_key: Option<String>,
}
