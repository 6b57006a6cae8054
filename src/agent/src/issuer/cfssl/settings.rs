//! The settings for connecting to a cfssl signer.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};

use glowplug_base::fetch::Url;
use glowplug_base::yaml::{Field, Fields};

#[derive(Clone, PartialEq, Eq)]
pub struct Cfssl {
    pub servers: Vec<Url>,
    pub auth_key: Option<AuthKey>,
    pub profiles: Profiles,
    /// Selects which of multirootca's CAs signs.
    pub label: Option<String>,
    /// A file of extra CAs to trust for HTTPS connections to the servers.
    pub tls_ca_file: Option<PathBuf>,
    /// The client certificate and its key, for mutual TLS.
    pub tls_identity: Option<(PathBuf, PathBuf)>,
    /// A config file for cfssl's own client. It supplies the servers and the auth key if these
    /// settings omit them.
    pub config_file: Option<PathBuf>,
}

/// The names of the two profiles in the cfssl server's config.
#[derive(Clone, PartialEq, Eq)]
pub struct Profiles {
    pub client: String,
    pub client_server: String,
}

impl Profiles {
    fn read(field: Option<Field<'_>>) -> Self {
        const KEYS: [&str; 2] = ["client", "client-server"];
        let names =
            field.map(|field| field.fields(|fields| KEYS.map(|key| fields.parse(key, name))));
        let [client, client_server] = names.unwrap_or_default();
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
                "servers is missing or empty; list at least one, \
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

    /// Whether both settings have the same label and a server in common, and so use the same CA.
    pub fn shares_signer_with(&self, other: &Self) -> bool {
        self.label == other.label
            && self
                .servers
                .iter()
                .any(|server| other.servers.contains(server))
    }
}

fn name(input: &str) -> Result<String> {
    Ok(input.to_owned())
}

fn path(input: &str) -> Result<PathBuf> {
    Ok(input.into())
}

fn tls_identity(fields: &mut Fields<'_>) -> Option<(PathBuf, PathBuf)> {
    let (certificate, key) = (
        fields.parse("tls_cert_file", path),
        fields.parse("tls_key_file", path),
    );
    if certificate.is_some() != key.is_some() {
        fields
            .whole
            .reject("tls_cert_file and tls_key_file must be set together");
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

/// Decodes a hex auth key. The error never includes any part of the key.
pub fn decode_key(input: &str) -> Result<Vec<u8>> {
    let key = hex::decode(input.trim()).ok().filter(|key| !key.is_empty());
    key.context("the cfssl auth key must be an even number of hex digits, and nothing else")
}

/// Parses a comma-separated list of servers, in the formats that cfssl's own client accepts.
pub fn server_list(input: &str) -> Result<Vec<Url>> {
    input.split(',').map(str::trim).map(server).collect()
}

fn server(input: &str) -> Result<Url> {
    let has_port = input
        .rsplit_once(':')
        .is_some_and(|(_, port)| port.parse::<u16>().is_ok());
    let url = match (input.contains("://"), has_port) {
        (true, _) => Url::parse(input),
        (false, true) => Url::parse(&format!("http://{input}")),
        (false, false) => Url::parse(&format!("http://{input}:8888")),
    };
    let Ok(url) = url else {
        bail!("expected a URL, such as http://ca.example.com:8888")
    };
    ensure!(
        matches!(url.scheme(), "http" | "https"),
        "a cfssl server's URL must use http or https"
    );
    Ok(url)
}
