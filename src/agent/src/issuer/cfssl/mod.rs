//! The client for cfssl's API. `Signer` implements `Issuer`, and `issuer::certify` verifies the
//! certificates that it returns.

mod client_config;
pub mod settings;

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use base64::prelude::*;
use hmac::{Hmac, Mac};
use serde_json::{Value, json};
use sha2::Sha256;
use tracing::warn;

use glowplug_base::fetch::{
    self, Fetcher, Location, Method, Reply, RetryError, Route, Status, Url, redacted,
};
use glowplug_base::pki::authority::Authority;
use glowplug_base::pki::leaf::{Profile, Request};
use glowplug_base::sys::files;
use glowplug_base::text;

use crate::issuer::Issuer;
use settings::{AuthKey, Cfssl, decode_key};

const MAX_REPLY_BYTES: u64 = 1 << 20;
const MAX_KEY_FILE_BYTES: u64 = 4096;

pub struct Signer {
    /// One remote for each profile, in the order of `Profile`'s variants.
    remotes: [Remote; 2],
    label: Option<String>,
    fetcher: Fetcher,
    timeout: Duration,
    /// The index of the server that last answered successfully. That server is tried first.
    preferred: AtomicUsize,
}

struct Remote {
    /// The profile's name in the cfssl server's config.
    profile: String,
    servers: Vec<Url>,
    auth_key: Option<AuthKey>,
}

impl Remote {
    fn new(settings: &Cfssl, profile: &str) -> Result<Self> {
        let (profile, servers, auth_key) = (
            profile.to_owned(),
            settings.servers.clone(),
            settings.auth_key.clone(),
        );
        let Some(path) = &settings.config_file else {
            return Ok(Self {
                profile,
                servers,
                auth_key,
            });
        };
        let bytes = files::read(path, MAX_REPLY_BYTES).context("cfssl's config_file")?;
        let read = || {
            client_config::remote(
                &serde_json::from_str(text::decode(&bytes)?).context("it is not JSON")?,
                &profile,
                |name| std::env::var(name).ok(),
            )
        };
        let (file_servers, file_key) = read().with_context(|| path.display().to_string())?;
        Ok(Self {
            profile,
            servers: if servers.is_empty() {
                file_servers
            } else {
                servers
            },
            auth_key: auth_key.or(file_key),
        })
    }
}

impl Signer {
    pub fn new(settings: &Cfssl, timeout: Duration) -> Result<Self> {
        let ca_files = Vec::from_iter(settings.tls_ca_file.clone().map(Location::Path));
        let mut fetcher = Fetcher::new(timeout, Route::Environment, &ca_files)?;
        if let Some((certificate, key)) = &settings.tls_identity {
            fetcher = fetcher
                .with_identity(certificate, key)
                .context("tls_cert_file and tls_key_file")?;
        }
        let remotes = [
            Remote::new(settings, &settings.profiles.client)?,
            Remote::new(settings, &settings.profiles.client_server)?,
        ];
        Ok(Self {
            remotes,
            label: settings.label.clone(),
            fetcher,
            timeout,
            preferred: AtomicUsize::new(0),
        })
    }

    /// Returns the profile's auth key. A key file is read only when a certificate must be signed,
    /// so a node with valid certificates does not need the file.
    fn auth_key(&self, profile: Profile) -> Result<Option<Vec<u8>>> {
        match &self.remotes[profile as usize].auth_key {
            None => Ok(None),
            Some(AuthKey::Bytes(key)) => Ok(Some(key.clone())),
            Some(AuthKey::File(path)) => {
                let bytes = files::wait_for_first(
                    std::slice::from_ref(path),
                    MAX_KEY_FILE_BYTES,
                    self.timeout,
                )
                .context("cfssl's auth_key_file")?;
                text::decode(&bytes)
                    .and_then(decode_key)
                    .map(Some)
                    .with_context(|| path.display().to_string())
            }
        }
    }

    /// Adds the profile and the label to a request body. They select the signer on the server.
    fn with_profile_and_label(&self, profile: Profile, mut body: Value) -> Value {
        body["profile"] = self.remotes[profile as usize].profile.as_str().into();
        if let Some(label) = &self.label {
            body["label"] = label.as_str().into();
        }
        body
    }

    /// Tries each server in order until one succeeds. If all fail and at least one failure is
    /// transient, the whole list is retried.
    fn post_with_failover(&self, profile: Profile, endpoint: &str, body: &Value) -> Result<String> {
        let servers = &self.remotes[profile as usize].servers;
        self.fetcher.backoff().retry("cfssl", || {
            let first = self.preferred.load(Relaxed) % servers.len();
            let (mut failures, mut has_transient_failure) = (Vec::new(), false);
            for index in (first..servers.len()).chain(0..first) {
                let error = match self.post_once(&servers[index], endpoint, body) {
                    Ok(certificate) => {
                        failures
                            .iter()
                            .for_each(|failure| warn!("skipped the failing server {failure}"));
                        self.preferred.store(index, Relaxed);
                        return Ok(certificate);
                    }
                    Err(RetryError::Final(error)) => error,
                    Err(RetryError::Transient(error, _)) => {
                        has_transient_failure = true;
                        error
                    }
                };
                failures.push(format!("{}: {error:#}", redacted(&servers[index])));
            }
            let error = anyhow!(failures.join("; "));
            Err(if has_transient_failure {
                RetryError::transient(error)
            } else {
                RetryError::Final(error)
            })
        })
    }

    fn post_once(&self, server: &Url, endpoint: &str, body: &Value) -> Result<String, RetryError> {
        let mut url = server.clone();
        url.set_path(&format!(
            "{}/api/v1/cfssl/{endpoint}",
            server.path().trim_end_matches('/')
        ));
        let post = fetch::Request::new(Method::Post, url);
        let post = match body.get("token") {
            Some(_) => post.body("application/json", body.to_string()),
            None => post.public_body("application/json", body.to_string()),
        };
        certificate_in(&self.fetcher.exchange(&post, MAX_REPLY_BYTES)?, endpoint)
            .map_err(RetryError::Final)
    }
}

impl Issuer for Signer {
    fn authorities(&self) -> Result<Vec<Authority>> {
        let body = self.with_profile_and_label(Profile::Client, json!({}));
        let bundle = self
            .post_with_failover(Profile::Client, "info", &body)
            .context("asking cfssl for its CA")?;
        Authority::parse_all(bundle.as_bytes()).context("cfssl's answer to info")
    }

    fn wait_for_credentials(&self, profile: Profile) -> Result<()> {
        self.auth_key(profile).map(drop)
    }

    fn sign(&self, request: &Request, signing_request: &str) -> Result<String> {
        let profile = request.profile;
        let body = self.with_profile_and_label(
            profile,
            json!({ "certificate_request": signing_request, "hosts": request.hosts }),
        );
        let certificate = match self.auth_key(profile)? {
            Some(key) => self.post_with_failover(
                profile,
                "authsign",
                &authenticated_request(&key, body.to_string().as_bytes())?,
            ),
            None => self.post_with_failover(profile, "sign", &body),
        };
        certificate.with_context(|| {
            format!(
                "signing with the profile {}",
                self.remotes[profile as usize].profile
            )
        })
    }

    fn describe(&self, profile: Profile) -> String {
        format!("cfssl's profile {}", self.remotes[profile as usize].profile)
    }
}

fn authenticated_request(key: &[u8], request: &[u8]) -> Result<Value> {
    let token = Hmac::<Sha256>::new_from_slice(key)
        .context("the auth key")?
        .chain_update(request)
        .finalize()
        .into_bytes();
    Ok(json!({
        "token": BASE64_STANDARD.encode(token),
        "request": BASE64_STANDARD.encode(request),
    }))
}

fn certificate_in(reply: &Reply, endpoint: &str) -> Result<String> {
    let answer: Value = serde_json::from_slice(&reply.body).unwrap_or_default();
    if let Some(certificate) = answer["result"]["certificate"]
        .as_str()
        .filter(|_| reply.status.is_success())
    {
        return Ok(certificate.to_owned());
    }
    let message = text::excerpt(
        answer["errors"][0]["message"]
            .as_str()
            .unwrap_or("with no certificate"),
    );
    let advice = match (reply.status, message.as_str(), endpoint) {
        (_, "invalid token", _) => {
            "the auth key is wrong, or the server lacks this profile (set profiles) and used its default one's key"
        }
        (_, "authentication required", _) => "the profile needs a key; set auth_key_file",
        (_, "no authentication provider", _) => {
            "the profile takes no key; leave auth_key and auth_key_file out"
        }
        (Status::NOT_FOUND, _, "sign") => {
            "this endpoint is off, which happens when every profile needs a key; set auth_key_file"
        }
        (Status::NOT_FOUND, _, "authsign") => {
            "this endpoint is off, which happens when no profile has a key or the signer failed to load; see cfssl's log"
        }
        (Status::NOT_FOUND, ..) => {
            "this endpoint is off, or this is not a cfssl server; check the URL and cfssl's log"
        }
        _ if message.contains("label") || message.contains("signer") => {
            "check label, which names one of multirootca's CAs"
        }
        _ => "check the URL, the names under profiles, the label and cfssl's log",
    };
    Err(anyhow!(
        "{endpoint} answered HTTP {} {message}: {advice}",
        reply.status.0
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_token_is_the_one_that_cfssl_computes() {
        let key = decode_key("00112233445566778899AABBccddeeff\r\n").unwrap();
        let body = authenticated_request(&key, br#"{"profile":"client"}"#).unwrap();
        assert_eq!(body["request"], "eyJwcm9maWxlIjoiY2xpZW50In0=");
        assert_eq!(
            body["token"],
            "VBD2amYoWFY2GDPb03Vk5Bzpr2nGvtl/otodaUUpMCk="
        );
    }
}
