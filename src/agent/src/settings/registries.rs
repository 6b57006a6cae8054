//! Reads `registries`.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};

use glowplug_base::fetch::{Url, pem, web_url};
use glowplug_base::yaml::{Field, Fields};
use glowplug_cluster::kube::names;

/// containerd's name for every registry that has no entry of its own.
pub const ANY_REGISTRY: &str = "_default";
const MAX_REGISTRIES: usize = 100;
pub const STORE_THE_LOGIN: &str =
    "store the login with glowplug-server secret set NAME, and give that name as secret";

pub struct Registry {
    pub mirror: Option<Url>,
    /// The CA certificates of the mirror, or of the registry if it has no mirror, in PEM.
    pub ca: Option<String>,
    /// The name of the secret that holds the login for that same host.
    pub secret: Option<String>,
}

/// Returns the registries by their hosts, as image names spell them.
pub fn read(fields: &mut Fields<'_>) -> BTreeMap<String, Registry> {
    let entries = fields.get("registries").map(|field| field.entries());
    let entries = entries.unwrap_or_default();
    if let Some((_, field)) = entries.get(MAX_REGISTRIES) {
        field.reject(format_args!(
            "over the limit of {MAX_REGISTRIES} registries"
        ));
        return BTreeMap::new();
    }
    let mut registries = BTreeMap::new();
    for (key, field) in entries.iter().filter(|(_, field)| !field.node.is_blank()) {
        if let Some((host, registry)) = entry(key, field)
            && registries.insert(host, registry).is_some()
        {
            field.reject("this registry is listed twice");
        }
    }
    registries
}

fn entry(key: &str, field: &Field<'_>) -> Option<(String, Registry)> {
    let registry = field.fields(|fields| {
        for login in ["username", "password"]
            .into_iter()
            .filter_map(|key| fields.get(key))
        {
            login.reject(STORE_THE_LOGIN);
        }
        Registry {
            mirror: fields.parse("mirror", mirror),
            ca: fields.parse("ca", certificates),
            secret: fields.parse("secret", names::secret_name),
        }
    });
    let host = field.check(host(key))?;
    let has_login = registry.secret.is_some();
    match &registry.mirror {
        Some(mirror) if has_login && mirror.scheme() == "http" => {
            field.reject("the login would be sent unencrypted; give the mirror an https URL")
        }
        None if has_login && host == ANY_REGISTRY => {
            field.reject("a login is for one host; give a mirror, or name the registry")
        }
        _ => {}
    }
    Some((host, registry))
}

fn host(input: &str) -> Result<String> {
    if ["*", ANY_REGISTRY].contains(&input.trim()) {
        return Ok(ANY_REGISTRY.to_owned());
    }
    let host = input.trim().to_lowercase();
    let parsed = names::host_and_port(&format!("https://{host}"))
        .filter(|_| !host.contains(['/', '@', '?', '#', '\\']));
    (parsed.and_then(|(name, _)| names::host(&name).ok()))
        .context("expected a registry's host, such as docker.io or registry.example.com:5000, or \"*\" for all")?;
    Ok(host)
}

fn mirror(input: &str) -> Result<Url> {
    let url = match input.contains("://") {
        true => web_url(input)?,
        false => web_url(&format!("https://{input}"))?,
    };
    ensure!(
        url.username().is_empty() && url.password().is_none(),
        STORE_THE_LOGIN
    );
    ensure!(
        url.query().is_none() && url.fragment().is_none(),
        "expected a URL such as https://registry.example.com:5000"
    );
    Ok(url)
}

fn certificates(input: &str) -> Result<String> {
    ensure!(
        pem::private_key(input.as_bytes()).is_none(),
        "it holds a private key; give only the CA's certificate"
    );
    Ok(pem::encode(&pem::certificates(input.as_bytes())?))
}
