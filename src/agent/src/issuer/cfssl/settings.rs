//! How to reach a cfssl signer.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};

use glowplug_base::fetch::Url;
use glowplug_base::yaml::{Field, Fields};

#[derive(Clone, PartialEq, Eq)]
pub struct Cfssl {
    pub servers: Vec<Url>,
    pub auth_key: Option<AuthKey>,
    pub profiles: Profiles,
    /// Which of multirootca's CAs signs.
    pub label: Option<String>,
    /// Extra CAs for HTTPS to the servers.
    pub tls_ca_file: Option<PathBuf>,
    /// A certificate and its key, for mutual TLS.
    pub tls_identity: Option<(PathBuf, PathBuf)>,
    /// cfssl's own client config, for the servers and key that are not given here.
    pub config_file: Option<PathBuf>,
}

/// The server's own names for the two profiles.
#[derive(Clone, PartialEq, Eq)]
pub struct Profiles {
    pub client: String,
    pub client_server: String,
}

impl Profiles {
    fn read(field: Option<Field<'_>>) -> Self {
        const KEYS: [&str; 2] = ["client", "client-server"];
        let given =
            field.map(|field| field.fields(|fields| KEYS.map(|key| fields.parse(key, name))));
        let [client, client_server] = given.unwrap_or_default();
        Self {
            client: client.unwrap_or_else(|| KEYS[0].into()),
            client_server: client_server.unwrap_or_else(|| KEYS[1].into()),
        }
    }
}

#[derive(Clone, PartialEq, Eq)]
pub enum AuthKey {
    Bytes(Vec<u8>),
    File(PathBuf),
}

impl Cfssl {
    pub fn read(fields: &mut Fields<'_>) -> Self {
        let servers = fields.one_or_more("servers");
        let config_file = fields.parse("config_file", path);
        if servers.is_empty() && config_file.is_none() {
            fields.whole.reject(
                "servers is missing or empty; list one at least, \
                 such as http://ca.example.com:8888",
            );
        }
        let servers = servers.iter().filter_map(|item| item.parse(server_list));
        Self {
            servers: servers.flatten().collect(),
            auth_key: auth_key(fields),
            profiles: Profiles::read(fields.get("profiles")),
            label: fields.parse("label", name),
            tls_ca_file: fields.parse("tls_ca_file", path),
            tls_identity: tls_identity(fields),
            config_file,
        }
    }

    /// Whether the two surely reach one CA.
    pub fn shares_signer_with(&self, other: &Self) -> bool {
        self.label == other.label
            && self
                .servers
                .iter()
                .any(|server| other.servers.contains(server))
    }
}

fn name(written: &str) -> Result<String> {
    Ok(written.to_owned())
}

fn path(written: &str) -> Result<PathBuf> {
    Ok(written.into())
}

fn tls_identity(fields: &mut Fields<'_>) -> Option<(PathBuf, PathBuf)> {
    let (certificate, key) = (
        fields.parse("tls_cert_file", path),
        fields.parse("tls_key_file", path),
    );
    if certificate.is_some() != key.is_some() {
        fields
            .whole
            .reject("tls_cert_file and tls_key_file go together");
    }
    certificate.zip(key)
}

fn auth_key(fields: &mut Fields<'_>) -> Option<AuthKey> {
    match (
        fields.parse("auth_key", decode_key),
        fields.parse("auth_key_file", path),
    ) {
        (Some(_), Some(_)) => {
            fields
                .whole
                .reject("give auth_key or auth_key_file, not both");
            None
        }
        (bytes, file) => bytes.map(AuthKey::Bytes).or(file.map(AuthKey::File)),
    }
}

/// The error never shows any of the key.
pub fn decode_key(written: &str) -> Result<Vec<u8>> {
    let key = hex::decode(written.trim())
        .ok()
        .filter(|key| !key.is_empty());
    key.context("the cfssl auth key must be an even number of hex digits, and nothing else")
}

/// The forms that cfssl's own client takes, joined by commas.
pub fn server_list(written: &str) -> Result<Vec<Url>> {
    written.split(',').map(str::trim).map(server).collect()
}

fn server(written: &str) -> Result<Url> {
    let has_port = written
        .rsplit_once(':')
        .is_some_and(|(_, port)| port.parse::<u16>().is_ok());
    let url = match (written.contains("://"), has_port) {
        (true, _) => Url::parse(written),
        (false, true) => Url::parse(&format!("http://{written}")),
        (false, false) => Url::parse(&format!("http://{written}:8888")),
    };
    let Ok(url) = url else {
        bail!("expected a URL, such as http://ca.example.com:8888")
    };
    ensure!(
        matches!(url.scheme(), "http" | "https"),
        "a cfssl server is reached by http or https"
    );
    Ok(url)
}
