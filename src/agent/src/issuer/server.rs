//! The client for glowplug-server. It enrols the machine's key, then requests certificates with the
//! same kind of API as cfssl's.

use std::net::{IpAddr, UdpSocket};
use std::path::PathBuf;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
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
use glowplug_cluster::diagnostics::{DiagnosticAnswer, DiagnosticRequest};
use glowplug_cluster::protocol::{
    self, AwaitApproval, Enrolment, EnrolmentResponse, Poll, PollResponse, RunReport, StoredSecret,
    TpmStep,
};
use glowplug_cluster::turn::{self, Turn};

use crate::issuer::{Caller, Issuer};
use crate::system::configs;

/// The limit is large because a rollout order contains a whole settings file.
const MAX_REPLY_BYTES: u64 = 8 << 20;

#[derive(Clone, Default)]
pub struct Settings {
    pub(super) url: Option<Url>,
    /// The digests of the CA that signed the server's TLS certificate. That CA signs nothing else.
    pins: Vec<String>,
    tpm: Option<PathBuf>,
    pub is_for_etcd: bool,
    /// After a rotation, the digests of etcd's CAs, with the one that signs first.
    pub(super) etcd_ca_digests: Vec<String>,
    /// After a rotation, a text that changes whenever a controller must fetch its secrets again.
    pub secrets_version: Option<String>,
}

impl Settings {
    pub fn read(fields: &mut Fields<'_>) -> Self {
        let url = fields.require("url").and_then(|field| field.parse(url));
        fields.require("ca_sha256");
        Self {
            url,
            pins: digests(fields, "ca_sha256"),
            etcd_ca_digests: digests(fields, "etcd_ca_sha256"),
            secrets_version: fields.parse("secrets_version", |input| Ok(input.to_owned())),
            tpm: fields.parse("tpm", |input| Ok(input.into())),
            is_for_etcd: false,
        }
    }
}

fn url(input: &str) -> Result<Url> {
    let url = fetch::web_url(input)?;
    ensure!(
        url.scheme() == "https" && url.path() == "/" && url.username().is_empty(),
        "expected glowplug-server's TLS address, such as https://pxe.example.com:8443"
    );
    Ok(url)
}

/// The error for a key that the server has recorded, but not admitted.
#[derive(Debug)]
struct PendingKey(String);

impl std::fmt::Display for PendingKey {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str(&self.0)
    }
}

impl std::error::Error for PendingKey {}

pub struct Client {
    url: Url,
    label: &'static str,
    fetcher: Fetcher,
    node_name: String,
    fingerprint: String,
    tpm: PathBuf,
    token: Option<String>,
    enrolled: OnceLock<()>,
}

impl Client {
    pub fn new(settings: &Settings, timeout: Duration, caller: Caller) -> Result<Self> {
        let identity = tls::Identity::parse(&caller.pair.certificate, &caller.pair.key)?;
        // Connect directly. The server may admit a machine by its address, which a proxy would
        // hide.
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
            token: caller.token,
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

    fn send_once(&self, request: &fetch::Request) -> Result<Vec<u8>, RetryError> {
        exchange(&self.fetcher, request)
    }

    /// Returns a fetcher that connects from each of those `addresses` that this machine has. The
    /// server believes that a machine has an address only if a request comes from it, and the
    /// kernel may prefer another one, such as a SLAAC address on a dual-stack network.
    fn fetchers_from(&self, addresses: &[IpAddr]) -> Vec<Fetcher> {
        let is_local =
            |address: &&IpAddr| !address.is_loopback() && UdpSocket::bind((**address, 0)).is_ok();
        let local_addresses = addresses.iter().filter(is_local);
        local_addresses
            .map(|&address| self.fetcher.with_source(address))
            .collect()
    }

    /// Polls the server once, without retrying. The machine's key must already be enrolled.
    pub fn poll(&self, poll: &Poll) -> Result<PollResponse> {
        let body = self.send_once(&self.post(protocol::POLL_PATH, poll))?;
        serde_json::from_slice(&body).context("the server's answer")
    }

    /// Fetches the rest of this machine's turn in a rollout. An older server has nothing more.
    pub fn turn(&self) -> Result<Turn> {
        let request = self.request(Method::Get, turn::PATH);
        match self.fetcher.get(&request, configs::MAX_BYTES * 2) {
            Err(error) if fetch::is_not_found(&error) => Ok(Turn::default()),
            body => serde_json::from_slice(&body?).context("the server's answer"),
        }
    }

    /// Sends the answer to a diagnostic request, if there is one, and returns any new requests.
    pub fn exchange_diagnostics(
        &self,
        answer: Option<&DiagnosticAnswer>,
    ) -> Result<Vec<DiagnosticRequest>> {
        let body = self.send_once(&self.post(protocol::DIAGNOSTICS_PATH, &answer))?;
        serde_json::from_slice(&body).context("the server's answer")
    }

    fn snapshot_request(
        &self,
        method: Method,
        transfer: &str,
        offset: u64,
        size: u64,
    ) -> fetch::Request {
        let path = format!("{}{transfer}/{offset}/{size}", protocol::SNAPSHOT_PATH);
        self.request(method, &path)
    }

    pub fn send_snapshot_piece(
        &self,
        transfer: &str,
        offset: u64,
        size: u64,
        piece: Vec<u8>,
    ) -> Result<()> {
        let request = self.snapshot_request(Method::Put, transfer, offset, size);
        let request = request.body("application/octet-stream", piece);
        self.send_with_retries(&request, &[]).map(drop)
    }

    pub fn snapshot_piece(&self, transfer: &str, offset: u64, size: u64) -> Result<Vec<u8>> {
        self.send_with_retries(
            &self.snapshot_request(Method::Get, transfer, offset, size),
            &[],
        )
    }

    /// Whether the server answers, and no longer admits this machine's key.
    pub fn is_forgotten(&self) -> bool {
        let request = self.post(protocol::DIAGNOSTICS_PATH, &Value::Null);
        (self.fetcher.exchange(&request, MAX_REPLY_BYTES)).is_ok_and(|reply| reply.status.0 == 403)
    }

    /// Sends a request with retries, after enrolling the machine's key if this client has not yet
    /// done so. If the server refuses it, it is sent from each of `claimed_addresses` too.
    fn send_with_retries(
        &self,
        request: &fetch::Request,
        claimed_addresses: &[IpAddr],
    ) -> Result<Vec<u8>> {
        let redacted_url = redacted(&self.url);
        if self.enrolled.get().is_none() {
            self.enrol_with_retries(&redacted_url)
                .with_context(|| format!("enrolling with {redacted_url}"))?;
            self.enrolled.get_or_init(|| ());
        }
        let attempt = || match self.send_once(request) {
            Err(refusal @ RetryError::Final(_)) => (self.fetchers_from(claimed_addresses).iter())
                .find_map(|fetcher| exchange(fetcher, request).ok())
                .ok_or(refusal),
            outcome => outcome,
        };
        self.fetcher.backoff().retry(&redacted_url, attempt)
    }

    fn enrol_with_retries(&self, redacted_url: &str) -> Result<()> {
        let (mut backoff, mut tpm_failure) = (self.fetcher.backoff(), None);
        while let Err(failure) = self.enrol(&mut tpm_failure) {
            let is_pending =
                matches!(&failure, RetryError::Transient(error, _) if error.is::<PendingKey>());
            let pause = backoff.next_pause(redacted_url, failure)?;
            let started = Instant::now();
            if !(is_pending && self.is_approved_within(pause)) {
                std::thread::sleep(pause.saturating_sub(started.elapsed()));
            }
        }
        Ok(())
    }

    /// Waits at the server, so that the node goes on as soon as an operator has approved its key.
    fn is_approved_within(&self, pause: Duration) -> bool {
        let request = AwaitApproval {
            node_name: self.node_name.clone(),
            milliseconds: pause.as_millis() as u64,
        };
        let body = self.send_once(&self.post(protocol::AWAIT_APPROVAL_PATH, &request));
        body.is_ok_and(|body| serde_json::from_slice(&body).unwrap_or(false))
    }

    /// Makes one attempt to enrol. `tpm_failure` remembers a TPM error between attempts, because a
    /// TPM is slow and is not tried again in the same run.
    fn enrol(&self, tpm_failure: &mut Option<String>) -> Result<(), RetryError> {
        let (bound_fetcher, mut response) =
            self.begin_enrolment(tpm_failure.clone().map(TpmStep::Failure))?;
        let fetcher = bound_fetcher.as_ref().unwrap_or(&self.fetcher);
        if let EnrolmentResponse::Pending {
            tpm_ek_sha256: expected_key_digest,
            asks_for_tpm,
            ..
        } = &response
            && (expected_key_digest.is_some() || *asks_for_tpm)
            && tpm_failure.is_none()
        {
            response = match self.prove_tpm(fetcher, expected_key_digest.as_deref()) {
                Err(RetryError::Final(error)) => {
                    let cause = tpm_failure.insert(format!("{error:#}")).clone();
                    self.send_tpm_step(fetcher, TpmStep::Failure(cause))?
                }
                other => other?,
            };
        }
        match response {
            EnrolmentResponse::Enrolled => Ok(()),
            EnrolmentResponse::Pending {
                reason, command, ..
            } => Err(RetryError::transient(Error::new(PendingKey(format!(
                "this machine's key {} is pending: {}; on the server, run: {}",
                self.fingerprint,
                text::shorten(&reason, 600),
                text::shorten(&command, 600)
            ))))),
            EnrolmentResponse::Challenge { .. } | EnrolmentResponse::OtherSource { .. } => Err(
                RetryError::Final(anyhow!("the server's answer does not fit the request")),
            ),
        }
    }

    /// Sends an attempt's first request, from an address by which the server knows this machine if
    /// that is possible. Also returns the fetcher that it used, unless that is the usual one.
    fn begin_enrolment(
        &self,
        tpm: Option<TpmStep>,
    ) -> Result<(Option<Fetcher>, EnrolmentResponse), RetryError> {
        let mut enrolment = self.enrolment(tpm);
        enrolment.can_change_source = true;
        let addresses = match self.send_enrolment(&self.fetcher, &enrolment)? {
            EnrolmentResponse::OtherSource { addresses } => addresses,
            response => return Ok((None, response)),
        };
        enrolment.can_change_source = false;
        for fetcher in self.fetchers_from(&addresses) {
            if let Ok(response) = self.send_enrolment(&fetcher, &enrolment) {
                return Ok((Some(fetcher), response));
            }
        }
        Ok((None, self.send_enrolment(&self.fetcher, &enrolment)?))
    }

    fn enrolment(&self, tpm: Option<TpmStep>) -> Enrolment {
        Enrolment {
            node_name: self.node_name.clone(),
            tpm,
            has_tpm: self.tpm.exists(),
            can_change_source: false,
            token: self.token.clone(),
        }
    }

    fn send_tpm_step(
        &self,
        fetcher: &Fetcher,
        step: TpmStep,
    ) -> Result<EnrolmentResponse, RetryError> {
        self.send_enrolment(fetcher, &self.enrolment(Some(step)))
    }

    fn send_enrolment(
        &self,
        fetcher: &Fetcher,
        enrolment: &Enrolment,
    ) -> Result<EnrolmentResponse, RetryError> {
        let body = exchange(fetcher, &self.post(protocol::ENROL_PATH, enrolment))?;
        serde_json::from_slice(&body)
            .context("the server's answer")
            .map_err(RetryError::Final)
    }

    /// Proves to the server that this machine has the expected TPM. The proof cannot be relayed,
    /// because it is sent only to the pinned server and is bound to this machine's key.
    fn prove_tpm(
        &self,
        fetcher: &Fetcher,
        expected_key_digest: Option<&str>,
    ) -> Result<EnrolmentResponse, RetryError> {
        info!("proving to the server that this machine has its TPM");
        let open = || {
            let mut tpm = Tpm::open(&self.tpm)?;
            anyhow::Ok((
                tpm.endorsement_key(expected_key_digest)?,
                tpm.attestation_key()?,
                tpm,
            ))
        };
        let (endorsement, attestation, mut tpm) = open().map_err(RetryError::Final)?;
        let response = self.send_tpm_step(
            fetcher,
            TpmStep::Keys {
                endorsement: hex::encode(&endorsement.public),
                attestation: hex::encode(&attestation.public),
            },
        )?;
        let EnrolmentResponse::Challenge { blob, wrapped } = response else {
            return Ok(response);
        };
        let mut activate = || {
            let (blob, wrapped) = (hex::decode(&blob)?, hex::decode(&wrapped)?);
            let secret = tpm.activate(&attestation, &endorsement, &blob, &wrapped)?;
            anyhow::Ok(hex::encode(tpm::proof(&secret, &self.fingerprint)))
        };
        self.send_tpm_step(
            fetcher,
            TpmStep::Proof(activate().map_err(RetryError::Final)?),
        )
    }

    fn certificate(&self, path: &str, mut body: Value, addresses: &[IpAddr]) -> Result<String> {
        body["label"] = self.label.into();
        let answer: Value =
            serde_json::from_slice(&self.send_with_retries(&self.post(path, &body), addresses)?)?;
        match answer["result"]["certificate"].as_str() {
            Some(certificate) => Ok(certificate.to_owned()),
            None => bail!("the server's answer holds no certificate"),
        }
    }
}

fn exchange(fetcher: &Fetcher, request: &fetch::Request) -> Result<Vec<u8>, RetryError> {
    let Reply { status, body, .. } = fetcher.exchange(request, MAX_REPLY_BYTES)?;
    if status.is_success() {
        return Ok(body);
    }
    let answer: Value = serde_json::from_slice(&body).unwrap_or_default();
    let message = answer["errors"][0]["message"].as_str();
    let message = text::shorten(message.unwrap_or("is this glowplug-server?"), 600);
    // HTTP 424 means that the server cannot reach its upstream signer, so a retry may succeed.
    Err(match status.0 {
        424 => RetryError::transient(anyhow!(message)),
        _ => RetryError::Final(anyhow!("the server answered HTTP {status}: {message}")),
    })
}

impl Issuer for Client {
    fn authorities(&self) -> Result<Vec<Authority>> {
        let bundle = self.certificate(protocol::INFO_PATH, json!({}), &[])?;
        Authority::parse_all(bundle.as_bytes()).context("the server's answer to info")
    }

    fn wait_for_credentials(&self, _: Profile) -> Result<()> {
        Ok(())
    }

    fn sign(&self, request: &Request, signing_request: &str) -> Result<String> {
        let body = json!({ "certificate_request": signing_request, "hosts": request.hosts });
        let addresses = request.hosts.iter().filter_map(|host| host.parse().ok());
        self.certificate(protocol::SIGN_PATH, body, &Vec::from_iter(addresses))
    }

    fn describe(&self, _: Profile) -> String {
        "glowplug-server".to_owned()
    }

    fn secret(&self, name: &str) -> Result<Vec<u8>> {
        self.send_with_retries(
            &self.request(Method::Get, &format!("{}{name}", protocol::SECRETS_PATH)),
            &[],
        )
    }

    fn stored_secret(&self, name: &str) -> Result<StoredSecret> {
        let path = format!("{}{name}", protocol::STORED_SECRETS_PATH);
        let body = self.send_with_retries(&self.request(Method::Get, &path), &[])?;
        (serde_json::from_slice(&body).ok()).context("the server's answer is not a secret")
    }

    fn report(&self, run: &RunReport) {
        let _ = self.send_once(&self.post(protocol::RUN_PATH, run));
    }
}
