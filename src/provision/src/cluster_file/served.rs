//! Describes which program serves a cluster file, and reads the keys that only glowplug-server
//! uses.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value, json};

use glowplug_base::pki::pins;
use glowplug_base::text;
use glowplug_base::yaml::Fields;
use glowplug_cluster::kube::names;
use glowplug_cluster::settings::{self, Reader};

use super::backups::Backups;

/// The keys for the upstream signers that the server forwards requests to. Nodes never get these
/// keys.
pub const UPSTREAM_KEYS: [&str; 2] = ["cfssl", "etcd_cfssl"];
const DAY: Duration = Duration::from_secs(86_400);

#[derive(Clone, Copy, serde::Deserialize, serde::Serialize)]
pub enum ServedBy {
    Matchbox { allows_secrets: bool },
    Server { http_port: u16, tls_port: u16 },
}

impl ServedBy {
    /// The default ports, for a command that reads the server's cluster file but serves nothing.
    pub const USUAL_SERVER: Self = Self::Server {
        http_port: 8080,
        tls_port: 8443,
    };

    /// Returns the reason why configs may not hold secrets, or `None` if secrets are allowed.
    pub fn exposure(self) -> Option<&'static str> {
        match self {
            Self::Matchbox { allows_secrets } => (!allows_secrets).then_some(
                "Matchbox would give this secret to anyone who asks; deliver it over SSH \
                 as a file, or add --allow-secrets",
            ),
            Self::Server { .. } => Some(
                "configs are served to anyone who asks, so they may hold no secret; \
                 store this one with `glowplug-server secret set NAME < FILE`, and use it with \
                 `secret_files: [{path: PATH, secret: NAME}]`, or as `secret: NAME` in proxy or extra_manifests",
            ),
        }
    }
}

/// How a machine's key becomes trusted.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Admission {
    Address,
    #[default]
    Approve,
    /// The machine's TPM attests the key. The value is the digest of the TPM's endorsement key.
    Tpm(String),
}

impl Admission {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Address => "address",
            Self::Approve => "approve",
            Self::Tpm(_) => "tpm",
        }
    }

    /// Reads a machine's admission mode. `of_cluster` names the cluster's default mode.
    pub(super) fn read(fields: &mut Fields<'_>, of_cluster: &str) -> Self {
        let mode = fields.choice("admission", settings::choices("admission"));
        match (fields.get("tpm_ek_sha256"), mode.unwrap_or(of_cluster)) {
            (Some(digest), _) => {
                if mode.is_some_and(|mode| mode != "tpm") {
                    digest.reject("this implies admission: tpm; leave one of the two out");
                }
                Self::Tpm(digest.parse(pins::digest).unwrap_or_default())
            }
            (None, "tpm") => {
                fields.whole.reject(
                    "tpm_ek_sha256 is missing, and admission: tpm needs it; an inventory boot shows it",
                );
                Self::Approve
            }
            (None, "approve") => Self::Approve,
            (None, _) => Self::Address,
        }
    }
}

/// What a node's settings say about the server's keys. A CA is named by the digest of its key.
#[derive(Default)]
pub struct TrustedKeys {
    /// The CAs that may sign the server's TLS certificate.
    pub server_cas: Vec<String>,
    /// This and the next two fields are empty until their keys are first rotated. The CA that signs
    /// comes first.
    pub cluster_cas: Vec<String>,
    pub etcd_cas: Vec<String>,
    pub secrets_version: Option<String>,
}

pub struct Served {
    /// The name or address by which machines reach the server.
    pub address: String,
    pub tls_port: u16,
    /// The server fills this in after the file has been validated.
    pub keys: TrustedKeys,
    pub backups: Option<Backups>,
    /// The name of the admission mode for machines that do not set their own.
    pub admission: &'static str,
    pub certificate_lifetime: Duration,
    pub takes_inventory: bool,
    /// The values of `UPSTREAM_KEYS`, as written in the file.
    pub upstreams: Map<String, Value>,
}

impl Served {
    /// Returns the server's settings and the plain HTTP endpoint. The settings are `None` only when
    /// Matchbox serves the file.
    pub(super) fn read(
        fields: &mut Fields<'_>,
        by: ServedBy,
        folder: &Path,
    ) -> (Option<Self>, Option<String>) {
        let ServedBy::Server {
            http_port,
            tls_port,
        } = by
        else {
            let server_keys = settings::read_by(Reader::Server);
            for field in server_keys.into_iter().filter_map(|key| fields.get(key)) {
                field.reject("only glowplug-server reads this; run that on the file instead");
            }
            let field = fields.require("matchbox_http_endpoint");
            return (None, field.and_then(|field| field.parse(endpoint)));
        };
        refuse_matchbox_only_keys(fields);
        let address = fields
            .require("server_address")
            .and_then(|field| field.parse(address));
        let endpoint = address
            .as_ref()
            .map(|host| names::https_url(host, http_port).replacen("https", "http", 1));
        let served = Self {
            address: address.unwrap_or_default(),
            tls_port,
            keys: TrustedKeys {
                server_cas: vec!["0".repeat(64)],
                ..TrustedKeys::default()
            },
            admission: fields
                .choice("admission", settings::choices("admission"))
                .unwrap_or(Admission::default().name()),
            backups: Backups::read(fields, folder),
            certificate_lifetime: lifetime(fields).unwrap_or(DAY * 365),
            takes_inventory: fields
                .choice("unknown_machines", settings::choices("unknown_machines"))
                == Some("inventory"),
            upstreams: fields.as_written(&UPSTREAM_KEYS),
        };
        (Some(served), endpoint)
    }

    /// Returns the `server` section of a node's settings.
    pub fn node_section(&self, keys: &TrustedKeys, is_controller: bool) -> Value {
        let mut section = json!({ "url": names::https_url(&self.address, self.tls_port) });
        let mut add = |key: &str, values: &[String]| match values {
            [] => {}
            [only] => section[key] = json!(only),
            several => section[key] = json!(several),
        };
        add("ca_sha256", &keys.server_cas);
        add("cluster_ca_sha256", &keys.cluster_cas);
        if is_controller {
            add("etcd_ca_sha256", &keys.etcd_cas);
            add("secrets_version", keys.secrets_version.as_slice());
        }
        section
    }
}

fn refuse_matchbox_only_keys(fields: &mut Fields<'_>) {
    for (key, reason) in [
        (
            "matchbox_http_endpoint",
            "glowplug-server does not use this key; set server_address instead",
        ),
        (
            "server",
            "the server writes this for each node; leave it out",
        ),
        (
            "kubeconfig",
            "the server signs for every node; leave it out",
        ),
    ] {
        fields.get(key).inspect(|field| field.reject(reason));
    }
}

fn address(written: &str) -> Result<String> {
    let host = names::host(written.trim_matches(['[', ']'])).ok();
    host.filter(|host| !matches!(host.as_str(), "0.0.0.0" | "::"))
        .context(
            "expected the name or address by which machines reach the server, such as \
         pxe.example.com; --listen and --tls-listen give the ports",
        )
}

fn lifetime(fields: &mut Fields<'_>) -> Option<Duration> {
    let field = fields.get("certificate_lifetime")?;
    let (lifetime, line) = (field.parse(text::lifetime)?, field.node.line);
    if fields.get("cfssl").is_some() {
        fields.warnings().add(format_args!(
            "line {line}: certificate_lifetime does not apply to cfssl, whose profiles set their own lifetimes"));
    } else if lifetime < DAY * 7 && fields.get("cfssl_node_renew_timer").is_none() {
        fields.warnings().add(format_args!(
            "line {line}: certificate_lifetime is short for nodes that renew once a day; set cfssl_node_renew_timer"));
    }
    Some(lifetime)
}

/// Parses Matchbox's endpoint. The URL goes into iPXE scripts, shell scripts and kickstarts, so it
/// may hold no character that is special in any of them.
fn endpoint(written: &str) -> Result<String> {
    let url = glowplug_base::fetch::web_url(written)?;
    let is_plain = url
        .as_str()
        .chars()
        .all(|letter| letter.is_ascii_alphanumeric() || ":/.-_[]".contains(letter));
    ensure!(
        is_plain,
        "expected a plain URL with no user or query, such as http://matchbox.example.com:8080"
    );
    Ok(url.as_str().trim_end_matches('/').to_owned())
}
