//! The client for glowplug-server. It enrols the machine's key, and then signs as cfssl does.

use std::path::PathBuf;
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Serialize;
use serde_json::{Value, json};
use tracing::info;

use glowplug_base::fetch::{self, Fetcher, Method, Reply, RetryError, Route, Url, redacted, tls};
use glowplug_base::pki::authority::Authority;
use glowplug_base::pki::leaf::{self, Profile, Request};
use glowplug_base::pki::pins::digests;
use glowplug_base::pki::tpm::{self, Tpm};
use glowplug_base::text;
use glowplug_base::yaml::Fields;
use glowplug_cluster::protocol::{
    self, Enrolment, EnrolmentResponse, Poll, PollResponse, RunReport, TpmStep,
};

use crate::issuer::{Caller, Issuer};

/// An order holds a whole settings file.
const MAX_REPLY_BYTES: u64 = 8 << 20;

#[derive(Clone, Default)]
pub struct Settings {
    pub(super) url: Option<Url>,
    /// Of the CA behind the server's TLS certificate, which signs nothing else.
    pins: Vec<String>,
    tpm: Option<PathBuf>,
    pub is_for_etcd: bool,
}

impl Settings {
    pub fn read(fields: &mut Fields<'_>) -> Self {
        let url = fields.require("url").and_then(|field| field.parse(url));
        fields.require("ca_sha256");
        Self {
            url,
            pins: digests(fields),
            tpm: fields.parse("tpm", |written| Ok(written.into())),
            is_for_etcd: false,
        }
    }
}

fn url(written: &str) -> Result<Url> {
    let url = fetch::web_url(written)?;
    ensure!(
        url.scheme() == "https" && url.path() == "/" && url.username().is_empty(),
        "expected glowplug-server's TLS address, such as https://pxe.example.com:8443"
    );
    Ok(url)
}

pub struct Client {
    url: Url,
    label: &'static str,
    fetcher: Fetcher,
    node_name: String,
    fingerprint: String,
    tpm: PathBuf,
    enrolled: OnceLock<()>,
}

impl Client {
    pub fn new(settings: &Settings, timeout: Duration, caller: Caller) -> Result<Self> {
        let identity = tls::Identity::parse(&caller.pair.certificate, &caller.pair.key)?;
        // A proxy would hide the machine's address, by which it may be admitted.
        let fetcher = Fetcher::new(timeout, Route::Direct, &[])?;
        Ok(Self {
            url: settings.url.clone().context("the server has no url")?,
            label: if settings.is_for_etcd {
                protocol::ETCD_LABEL
            } else {
                ""
            },
            fetcher: fetcher.pinned(&settings.pins, identity),
            node_name: caller.node_name,
            fingerprint: leaf::key_digest(&caller.pair.key).context("the machine's key")?,
            tpm: settings.tpm.clone().unwrap_or(caller.tpm),
            enrolled: OnceLock::new(),
        })
    }

    fn request(&self, method: Method, path: &str) -> fetch::Request {
        let mut url = self.url.clone();
        url.set_path(path);
        fetch::Request::new(method, url)
    }

    fn post(&self, path: &str, body: &impl Serialize) -> fetch::Request {
        self.request(Method::Post, path)
            .body("application/json", json!(body).to_string())
    }

    fn ask(&self, request: &fetch::Request) -> Result<Vec<u8>, RetryError> {
        let Reply { status, body, .. } = self.fetcher.exchange(request, MAX_REPLY_BYTES)?;
        if status.is_success() {
            return Ok(body);
        }
        let answer: Value = serde_json::from_slice(&body).unwrap_or_default();
        let message = answer["errors"][0]["message"].as_str();
        let message = text::shorten(message.unwrap_or("is this glowplug-server?"), 600);
        // The server's own signer is out of reach.
        Err(match status.0 {
            424 => RetryError::transient(anyhow!(message)),
            _ => RetryError::Final(anyhow!("the server answered HTTP {status}: {message}")),
        })
    }

    /// One try, with a key that has been admitted.
    pub fn poll(&self, poll: &Poll) -> Result<PollResponse> {
        let body = self.ask(&self.post(protocol::POLL_PATH, poll))?;
        serde_json::from_slice(&body).context("the server's answer")
    }

    /// Enrols first, and retries.
    fn call(&self, request: &fetch::Request) -> Result<Vec<u8>> {
        let shown = redacted(&self.url);
        if self.enrolled.get().is_none() {
            let mut failure = None;
            let enrolled = self
                .fetcher
                .patience()
                .retry(&shown, || self.enrol(&mut failure));
            enrolled.with_context(|| format!("enrolling with {shown}"))?;
            self.enrolled.get_or_init(|| ());
        }
        self.fetcher.patience().retry(&shown, || self.ask(request))
    }

    /// A TPM is slow, so after a `failure` it is not tried again in this run.
    fn enrol(&self, failure: &mut Option<String>) -> Result<(), RetryError> {
        let mut verdict = self.verdict(failure.clone().map(TpmStep::Failure))?;
        if let EnrolmentResponse::Pending {
            tpm_ek_sha256: wanted,
            asks_for_tpm,
            ..
        } = &verdict
            && (wanted.is_some() || *asks_for_tpm)
            && failure.is_none()
        {
            verdict = match self.prove(wanted.as_deref()) {
                Err(RetryError::Final(error)) => {
                    let cause = failure.insert(format!("{error:#}")).clone();
                    self.verdict(Some(TpmStep::Failure(cause)))?
                }
                other => other?,
            };
        }
        match verdict {
            EnrolmentResponse::Enrolled => Ok(()),
            EnrolmentResponse::Pending {
                reason, command, ..
            } => Err(RetryError::transient(anyhow!(
                "this machine's key {} is pending: {}; on the server, run: {}",
                self.fingerprint,
                text::shorten(&reason, 600),
                text::shorten(&command, 600)
            ))),
            EnrolmentResponse::Challenge { .. } => Err(RetryError::Final(anyhow!(
                "the server sent a challenge that was not asked for"
            ))),
        }
    }

    fn verdict(&self, tpm: Option<TpmStep>) -> Result<EnrolmentResponse, RetryError> {
        let enrolment = Enrolment {
            node_name: self.node_name.clone(),
            tpm,
            has_tpm: self.tpm.exists(),
        };
        let body = self.ask(&self.post(protocol::ENROL_PATH, &enrolment))?;
        serde_json::from_slice(&body)
            .context("the server's answer")
            .map_err(RetryError::Final)
    }

    /// The proof goes only to the pinned server and names this key, so it cannot be relayed.
    fn prove(&self, wanted: Option<&str>) -> Result<EnrolmentResponse, RetryError> {
        info!("proving to the server that this machine has its TPM");
        let open = || {
            let mut tpm = Tpm::open(&self.tpm)?;
            anyhow::Ok((tpm.endorsement_key(wanted)?, tpm.attestation_key()?, tpm))
        };
        let (endorsement, attestation, mut tpm) = open().map_err(RetryError::Final)?;
        let verdict = self.verdict(Some(TpmStep::Keys {
            endorsement: hex::encode(&endorsement.public),
            attestation: hex::encode(&attestation.public),
        }))?;
        let EnrolmentResponse::Challenge { blob, wrapped } = verdict else {
            return Ok(verdict);
        };
        let mut activate = || {
            let (blob, wrapped) = (hex::decode(&blob)?, hex::decode(&wrapped)?);
            let secret = tpm.activate(&attestation, &endorsement, &blob, &wrapped)?;
            anyhow::Ok(hex::encode(tpm::proof(&secret, &self.fingerprint)))
        };
        self.verdict(Some(TpmStep::Proof(activate().map_err(RetryError::Final)?)))
    }

    fn certificate(&self, path: &str, mut body: Value) -> Result<String> {
        body["label"] = self.label.into();
        let answer: Value = serde_json::from_slice(&self.call(&self.post(path, &body))?)?;
        match answer["result"]["certificate"].as_str() {
            Some(certificate) => Ok(certificate.to_owned()),
            None => bail!("the server's answer holds no certificate"),
        }
    }
}

impl Issuer for Client {
    fn authorities(&self) -> Result<Vec<Authority>> {
        let bundle = self.certificate(protocol::INFO_PATH, json!({}))?;
        Authority::parse_all(bundle.as_bytes()).context("the server's answer to info")
    }

    fn await_credentials(&self, _: Profile) -> Result<()> {
        Ok(())
    }

    fn sign(&self, request: &Request, signing_request: &str) -> Result<String> {
        let body = json!({ "certificate_request": signing_request, "hosts": request.hosts });
        self.certificate(protocol::SIGN_PATH, body)
    }

    fn describe(&self, _: Profile) -> String {
        "glowplug-server".to_owned()
    }

    fn secret(&self, name: &str) -> Result<Vec<u8>> {
        self.call(&self.request(Method::Get, &format!("{}{name}", protocol::SECRETS_PATH)))
    }

    fn report(&self, run: &RunReport) {
        let _ = self.ask(&self.post(protocol::RUN_PATH, run));
    }
}
