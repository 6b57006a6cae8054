//! Brings stored Secrets up to date with a new encryption key or service-account key.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use base64::prelude::*;
use serde::Deserialize;
use serde_json::{Value, json};

use glowplug_base::fetch::{Method, Status};
use glowplug_base::pki::leaf;
use glowplug_base::sys::threads;
use glowplug_base::{text, yaml};
use glowplug_cluster::kube::control_plane::{API_SERVER, Encryption, SERVICE_ACCOUNT_KEY};
use glowplug_cluster::kube::kubelet::API_SERVER_MANIFEST;
use glowplug_cluster::node_task::SecretScan;

use super::{TIME_SLICE, merge_patch};
use crate::api::{self, Api, Client, User, segment};
use crate::etcd::local::LocalMember;
use crate::objects::{self, Metadata, Pod};
use crate::record;
use crate::root::Root;

const ENCRYPTED: &[u8] = b"k8s:enc:";
const SECRETBOX: &str = "k8s:enc:secretbox:v1:";
/// A Secret may have 1 MiB, so a page is kept short.
const PAGE_ITEMS: usize = 16;

/// Whether a value in etcd must be written again, now that `key_name` is the key in use.
fn is_stale(value: &[u8], key_name: &str, encryption: Encryption) -> bool {
    match value.strip_prefix(SECRETBOX.as_bytes()) {
        Some(named) => !named.starts_with(format!("{key_name}:").as_bytes()),
        None => encryption == Encryption::On && !value.starts_with(ENCRYPTED),
    }
}

/// Returns the start of the keys under which the API server stores Secrets.
fn etcd_prefix(root: &Root) -> Result<String> {
    let manifest = root.read_if_present(API_SERVER_MANIFEST)?;
    let manifest = yaml::parse(text::decode(&manifest.context("no API server runs here")?)?)?;
    let pod: Pod = objects::read_or_default(&manifest.to_json());
    let mut arguments = (pod.spec.containers.iter()).flat_map(|container| &container.command);
    let prefix = arguments.find_map(|argument| argument.strip_prefix("--etcd-prefix="));
    let prefix = prefix.unwrap_or("registry").trim_matches('/');
    Ok(format!("/{prefix}/secrets/").replace("//", "/"))
}

/// Scans etcd's Secrets from the key `from`, and rewrites each that is not stored under `key_name`.
pub fn rewrite(key_name: &str, from: Option<String>, root: &Root) -> Result<SecretScan> {
    let (started, prefix) = (Instant::now(), etcd_prefix(root)?);
    let encryption = record::read(root)?.map_or(Encryption::On, |facts| facts.encryption);
    let (api, local) = (Client::open(root, User::Admin)?, LocalMember::open(root)?);
    let etcd = local.gateway(&local.client_url)?;
    // The character after `/` ends the range.
    let end = format!("{}0", prefix.trim_end_matches('/'));
    let mut scan = SecretScan {
        rewritten: 0,
        next: from.or(Some(prefix.clone())),
    };
    while let Some(start) = scan
        .next
        .as_ref()
        .filter(|_| started.elapsed() < TIME_SLICE)
    {
        let mut page = etcd.range(start, &end, PAGE_ITEMS)?;
        scan.next = page.last().map(|(key, _)| format!("{key}\0"));
        page.retain(|(_, value)| is_stale(value, key_name, encryption));
        threads::each(&page, |(key, _)| {
            let name = key.strip_prefix(&prefix).unwrap_or(key);
            write_unchanged(&api, name).with_context(|| format!("the Secret {name}"))
        })?;
        scan.rewritten += page.len();
    }
    Ok(scan)
}

fn path_of(namespace: &str, name: &str) -> String {
    let [namespace, name] = [namespace, name].map(segment);
    format!("/api/v1/namespaces/{namespace}/secrets/{name}")
}

/// The API server encrypts a Secret again even if a write changes nothing.
fn write_unchanged(api: &dyn Api, qualified_name: &str) -> Result<()> {
    let (namespace, name) = (qualified_name.split_once('/')).context("its key is malformed")?;
    let path = path_of(namespace, name);
    let Some(secret) = api.get(&path)? else {
        return Ok(());
    };
    match api.request(Method::Put, &path, Some(("application/json", &secret)))? {
        // Somebody else has just written it, and the next scan checks the result.
        (Status::CONFLICT, _) => Ok(()),
        response => Ok(api::check_response(response).map(drop)?),
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct TokenSecret {
    metadata: Metadata,
    data: TokenData,
}

#[derive(Default, Deserialize)]
struct TokenData {
    token: Option<String>,
}

/// Returns the SHA-256 digest of the public key that signed a token, which is given in base64.
fn signer_of(token: &str) -> Option<String> {
    let token = String::from_utf8(BASE64_STANDARD.decode(token).ok()?).ok()?;
    let header = BASE64_URL_SAFE_NO_PAD.decode(token.split('.').next()?);
    let header: Value = serde_json::from_slice(&header.ok()?).ok()?;
    let digest = BASE64_URL_SAFE_NO_PAD.decode(header["kid"].as_str()?);
    digest.ok().map(hex::encode)
}

/// Has the controller manager sign the token of each token Secret again, because such tokens never
/// expire or renew. Fails until a pass finds none from an old key.
pub fn renew_tokens(root: &Root) -> Result<()> {
    let key = root.read_if_present(&API_SERVER.file(SERVICE_ACCOUNT_KEY))?;
    let signer = key.and_then(|key| leaf::key_digest(&key));
    let signer = signer.context("this controller has no service-account key")?;
    let api = Client::open(root, User::Admin)?;
    let query = "/api/v1/secrets?fieldSelector=type%3Dkubernetes.io%2Fservice-account-token";
    let mut stale: Vec<TokenSecret> = api::read_all(&api, query)?;
    stale.retain(|secret| {
        (secret.data.token.as_ref()).is_some_and(|token| signer_of(token).as_ref() != Some(&signer))
    });
    for TokenSecret { metadata, .. } in &stale {
        let (namespace, name) = (&metadata.namespace, &metadata.name);
        let without_token = json!({ "data": { "token": null } });
        merge_patch(&api, &path_of(namespace, name), &without_token).map_err(|error| {
            anyhow::Error::from(error).context(format!(
                "the token Secret {namespace}/{name} cannot be renewed; delete it"
            ))
        })?;
    }
    ensure!(
        stale.is_empty(),
        "{} token Secret(s) are getting new tokens",
        stale.len()
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_stale_unless_it_has_exactly_the_new_keys_name() {
        for (value, encryption, expected) in [
            ("k8s:enc:secretbox:v1:key-2:data", Encryption::On, false),
            ("k8s:enc:secretbox:v1:key-22:data", Encryption::On, true),
            ("k8s:enc:secretbox:v1:key1:data", Encryption::Read, true),
            ("k8s:enc:kms:v2:vault:data", Encryption::On, false),
            ("k8s\0plain", Encryption::On, true),
            ("k8s\0plain", Encryption::Read, false),
        ] {
            assert_eq!(
                is_stale(value.as_bytes(), "key-2", encryption),
                expected,
                "{value}"
            );
        }
    }
}
