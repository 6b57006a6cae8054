//! Kubeconfig files.

use anyhow::{Context, Result, ensure};
use base64::prelude::*;
use serde_json::{Value, json};

use glowplug_base::fetch::pem;
use glowplug_base::{text, yaml};

/// The cluster's name in the kubeconfigs that are written to a machine.
const LOCAL: &str = "local";

pub enum Ca<'a> {
    Path(&'a str),
    Embedded(&'a [u8]),
}

/// Returns a kubeconfig that refers to its certificate and key by path. Kubernetes components
/// reload renewed certificates only if they are given by path.
pub fn with_files(
    server: &str,
    user: &str,
    ca: Ca<'_>,
    certificate: &str,
    key: &str,
) -> Result<String> {
    render(
        LOCAL,
        server,
        user,
        ca,
        json!({ "client-certificate": certificate, "client-key": key }),
    )
}

/// Returns a kubeconfig that embeds its certificates and key, so that it is a single file to copy.
/// Its entries are named after `cluster`, so it can be merged with other clusters' kubeconfigs.
pub fn self_contained(
    cluster: &str,
    server: &str,
    user: &str,
    ca: &[u8],
    certificate: &[u8],
    key: &[u8],
) -> Result<String> {
    let [certificate, key] = [certificate, key].map(|pem| BASE64_STANDARD.encode(pem));
    let credentials = json!({ "client-certificate-data": certificate, "client-key-data": key });
    let user = format!("{cluster}-{user}");
    render(cluster, server, &user, Ca::Embedded(ca), credentials)
}

/// Returns a kubeconfig that uses the service-account token and CA that are mounted into every pod.
pub fn for_pods(server: &str) -> Result<String> {
    const FOLDER: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
    render(
        LOCAL,
        server,
        "service-account",
        Ca::Path(&format!("{FOLDER}/ca.crt")),
        json!({ "tokenFile": format!("{FOLDER}/token") }),
    )
}

fn render(
    cluster: &str,
    server: &str,
    user: &str,
    ca: Ca<'_>,
    credentials: Value,
) -> Result<String> {
    let (ca_key, ca) = match ca {
        Ca::Path(path) => ("certificate-authority", path.to_owned()),
        Ca::Embedded(bundle) => ("certificate-authority-data", BASE64_STANDARD.encode(bundle)),
    };
    let context = format!("{user}-context");
    yaml::render(&json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{ "name": cluster, "cluster": { "server": server, ca_key: ca } }],
        "users": [{ "name": user, "user": credentials }],
        "contexts": [{ "name": context, "context": { "cluster": cluster, "user": user } }],
        "current-context": context,
    }))
}

/// Typhoon's kubeconfig, whose token lets a kubelet ask the cluster for its own certificate.
#[derive(Clone)]
pub struct Bootstrap {
    config: Value,
    pub ca_pem: Vec<u8>,
}

impl Bootstrap {
    /// Validates a bootstrap kubeconfig. Every scalar in `config` must be a string, exactly as it
    /// was written, because a token can look like a number. The errors never quote a value, because
    /// one of the values is the token.
    pub fn new(mut config: Value) -> Result<Self> {
        restore_booleans(&mut config);
        let clusters = config["clusters"].as_array().map_or(0, Vec::len);
        ensure!(
            clusters == 1,
            "it must be a kubeconfig with exactly one cluster"
        );
        let cluster = &config["clusters"][0]["cluster"];
        ensure!(
            cluster["server"]
                .as_str()
                .is_some_and(|server| server.starts_with("https://")),
            "its cluster needs an https:// server"
        );
        let encoded = cluster["certificate-authority-data"]
            .as_str()
            .context("its cluster needs certificate-authority-data")?;
        let ca_pem = BASE64_STANDARD
            .decode(encoded.split_whitespace().collect::<String>())
            .ok();
        let ca_pem = ca_pem.context("its certificate-authority-data is not base64")?;
        let ca_pem =
            pem::encode(&pem::certificates(&ca_pem).context("its certificate-authority-data")?)
                .into_bytes();
        ensure!(
            config["users"][0]["user"]
                .as_object()
                .is_some_and(|user| !user.is_empty()),
            "it needs a user with a token"
        );
        ensure!(
            config["contexts"][0]["context"].is_object(),
            "it needs a context that joins its cluster and user"
        );
        Ok(Self { config, ca_pem })
    }

    /// Returns the kubeconfig as YAML. Typhoon's kubelet unit extracts the CA with grep and awk, so
    /// the CA must be one unquoted word on the same line as its key.
    pub fn render(&self, server: Option<&str>) -> Result<String> {
        let mut config = self.config.clone();
        let cluster = &mut config["clusters"][0]["cluster"];
        cluster["certificate-authority-data"] = BASE64_STANDARD.encode(&self.ca_pem).into();
        if let Some(server) = server {
            cluster["server"] = server.into();
        }
        yaml::render(&config)
    }
}

fn restore_booleans(value: &mut Value) {
    const KEYS: [&str; 4] = [
        "insecure-skip-tls-verify",
        "disable-compression",
        "provideClusterInfo",
        "colors",
    ];
    match value {
        Value::Array(items) => items.iter_mut().for_each(restore_booleans),
        Value::Object(entries) => {
            for (key, value) in entries {
                match value
                    .as_str()
                    .and_then(text::boolean)
                    .filter(|_| KEYS.contains(&key.as_str()))
                {
                    Some(boolean) => *value = boolean.into(),
                    None => restore_booleans(value),
                }
            }
        }
        _ => {}
    }
}
