//! Reads inputs from paths and over HTTP, with retries, resumption, proxies and extra CAs. The
//! entry point is `Fetcher`.
//!
//! This module writes no files and does not interpret what it fetches. No other module uses the
//! HTTP client crate directly.

mod client;
mod download;
mod location;
pub mod pem;
mod proxies;
mod request;
mod response;
mod retry;
pub mod tls;

use std::fs::File;
use std::io::Read;
use std::net::IpAddr;
use std::path::Path;
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use reqwest::blocking::{ClientBuilder, Response};
use reqwest::{header, redirect};
use rustls::pki_types::CertificateDer;
use tracing::debug;

use crate::sys::files;
use client::Client;
use download::Download;
pub use location::{Location, redacted, web_url, without_logins};
pub use pem::MAX_CA_BYTES;
pub use proxies::{PROXY_LOGIN_PATH, PROXY_PATH, Proxies};
pub use request::{Method, Request};
pub use reqwest::Url;
pub use response::Status;
use response::ends_with_connection;
pub use retry::{
    Backoff, GaveUp, NoSuchHost, Rejected, RetryError, poll_until_ready,
    poll_until_ready_with_clock,
};
use tls::Anchors;

/// Every PEM file in this folder is trusted for TLS.
pub const CA_FOLDER: &str = "/etc/glowplug/ca";
const MAX_STALL: Duration = Duration::from_secs(15);

#[derive(Clone, Default)]
pub enum Route {
    /// Use `http_proxy`, `https_proxy` and `no_proxy` from the environment or from `PROXY_PATH`.
    #[default]
    Environment,
    Through(Proxies),
    Direct,
}

pub struct Fetcher {
    /// How long to keep retrying without progress.
    timeout: Duration,
    /// How long one request may stall, if that does not follow from `timeout`.
    stall_limit: Option<Duration>,
    route: Route,
    extra_cas: Vec<CertificateDer<'static>>,
    identity: Option<tls::Identity>,
    anchors: Anchors,
    /// The local address to connect from, instead of the one that the kernel would choose.
    source: Option<IpAddr>,
    client: OnceLock<Client>,
}

/// An open input of any size.
pub struct Stream {
    pub reader: Box<dyn Read + Send>,
    pub len: Option<u64>,
}

pub struct Reply {
    pub status: Status,
    pub body: Vec<u8>,
    /// The server's time from its Date header, in seconds since 1970.
    pub date: Option<i64>,
    headers: header::HeaderMap,
    may_be_truncated: bool,
}

impl Fetcher {
    pub fn new(timeout: Duration, route: Route, ca_files: &[Location]) -> Result<Self> {
        let mut fetcher = Self {
            timeout,
            stall_limit: None,
            route,
            extra_cas: Vec::new(),
            identity: None,
            anchors: Anchors::Public,
            source: None,
            client: OnceLock::new(),
        };
        let installed = files::entries(Path::new(CA_FOLDER))
            .into_iter()
            .map(Location::Path);
        for location in installed.chain(ca_files.iter().cloned()) {
            let bundle = fetcher.read(&location, MAX_CA_BYTES)?;
            fetcher.extra_cas.extend(
                pem::certificates(&bundle).with_context(|| format!("the CA file {location}"))?,
            );
            fetcher.client.take();
        }
        Ok(fetcher)
    }

    /// Sets the client certificate to present to servers that ask for one.
    pub fn with_identity(self, certificate: &Path, key: &Path) -> Result<Self> {
        let identity = tls::Identity::parse(
            &files::read(certificate, MAX_CA_BYTES)?,
            &files::read(key, MAX_CA_BYTES)?,
        );
        Ok(Self {
            identity: Some(identity.with_context(|| certificate.display().to_string())?),
            client: OnceLock::new(),
            ..self
        })
    }

    /// Trusts only servers that present a pinned CA. A pin is the digest of the CA's public key or
    /// of its certificate.
    pub fn pinned(self, pins: &[String], identity: tls::Identity) -> Self {
        Self {
            identity: Some(identity),
            anchors: Anchors::Pinned(pins.to_vec()),
            client: OnceLock::new(),
            ..self
        }
    }

    /// Trusts only a server whose own certificate has this digest.
    pub fn with_certificate_digest(self, pin: &str) -> Self {
        Self {
            anchors: Anchors::Certificate(pin.to_owned()),
            client: OnceLock::new(),
            ..self
        }
    }

    /// Trusts only a server whose certificate has the address `name` and comes from one of the CAs in
    /// `ca_file`, whatever host the request goes to.
    pub fn expecting(self, name: IpAddr, ca_file: &Path) -> Result<Self> {
        let cas = pem::certificates(&files::read(ca_file, MAX_CA_BYTES)?);
        Ok(Self {
            extra_cas: cas.with_context(|| ca_file.display().to_string())?,
            anchors: Anchors::PrivateFor(name.into()),
            client: OnceLock::new(),
            ..self
        })
    }

    /// Returns a copy that connects from this local address, and so only to a server's addresses of
    /// the same family.
    pub fn with_source(&self, source: IpAddr) -> Self {
        Self {
            identity: self.identity.clone(),
            anchors: self.anchors.clone(),
            source: Some(source),
            ..self.without_identity_or_pins()
        }
    }

    /// Returns a copy that gives up within seconds. The copy has no client certificate or pins.
    pub fn with_short_timeout(&self) -> Self {
        Self {
            timeout: self.timeout.min(Duration::from_secs(6)),
            ..self.without_identity_or_pins()
        }
    }

    /// Returns a copy that also trusts `cas`, and uses `proxies` unless a route was set explicitly.
    /// The copy has no client certificate or pins.
    pub fn with_proxies_and_cas(&self, proxies: &Proxies, cas: &[CertificateDer<'static>]) -> Self {
        let mut fetcher = self.without_identity_or_pins();
        fetcher.extra_cas.extend_from_slice(cas);
        if matches!(fetcher.route, Route::Environment) && !proxies.is_empty() {
            fetcher.route = Route::Through(proxies.clone());
        }
        fetcher
    }

    fn without_identity_or_pins(&self) -> Self {
        Self {
            timeout: self.timeout,
            stall_limit: None,
            route: self.route.clone(),
            extra_cas: self.extra_cas.clone(),
            identity: None,
            anchors: Anchors::Public,
            source: self.source,
            client: OnceLock::new(),
        }
    }

    /// Changes the timeout, and keeps the client certificate and pins.
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self {
            timeout,
            client: OnceLock::new(),
            ..self
        }
    }

    /// Lets each request stall for `limit`, for a server that answers only after long work.
    pub fn with_stall_limit(self, limit: Duration) -> Self {
        Self {
            stall_limit: Some(limit),
            client: OnceLock::new(),
            ..self
        }
    }

    pub fn backoff(&self) -> Backoff {
        Backoff::new(self.timeout)
    }

    /// Reads a small document into memory. An interrupted transfer is restarted, never resumed.
    pub fn read(&self, location: &Location, limit: u64) -> Result<Vec<u8>> {
        match location {
            Location::Path(path) => files::read(path, limit),
            Location::Url(url) => self.get(&Request::get(url), limit),
        }
    }

    /// Sends a request with retries, and returns the body of the successful response.
    pub fn get(&self, request: &Request, limit: u64) -> Result<Vec<u8>> {
        let redacted_url = redacted(&request.url);
        debug!("fetching {redacted_url}");
        let attempt = || self.exchange(request, limit)?.success();
        self.backoff()
            .retry(&redacted_url, attempt)
            .with_context(|| format!("fetching {redacted_url}"))
    }

    /// Like `read`, but returns `None` if the file does not exist.
    pub fn read_if_present(&self, location: &Location, limit: u64) -> Result<Option<Vec<u8>>> {
        if let Location::Path(path) = location {
            return files::read_if_present(path, limit);
        }
        match self.read(location, limit) {
            Err(error) if is_not_found(&error) => Ok(None),
            other => other.map(Some),
        }
    }

    pub fn open(&self, location: &Location) -> Result<Stream> {
        self.open_after(location, &mut std::io::empty())
    }

    /// Opens the part of a file that follows `existing`, the first bytes that the caller already
    /// has. The stream's `len` is still the length of the whole file.
    pub fn open_after(&self, location: &Location, existing: &mut dyn Read) -> Result<Stream> {
        debug!("opening {location}");
        match location {
            Location::Url(url) => {
                let download = Download::start(
                    self.client()?.clone(),
                    url.clone(),
                    self.backoff(),
                    existing,
                )?;
                Ok(Stream {
                    len: download.len(),
                    reader: Box::new(download),
                })
            }
            Location::Path(path) => {
                let mut file = File::open(path).with_context(|| format!("opening {location}"))?;
                let metadata = file
                    .metadata()
                    .with_context(|| format!("examining {location}"))?;
                ensure!(!metadata.is_dir(), "{location} is a folder, not a file");
                if let skipped @ 1.. = std::io::copy(existing, &mut std::io::sink())? {
                    std::io::Seek::seek(&mut file, std::io::SeekFrom::Start(skipped))?;
                }
                Ok(Stream {
                    len: metadata.is_file().then_some(metadata.len()),
                    reader: Box::new(file),
                })
            }
        }
    }

    /// Sends a request without retries. A transient status is an error; any other is a `Reply`.
    pub fn exchange(&self, request: &Request, limit: u64) -> Result<Reply, RetryError> {
        let mut reply = self.exchange_once(request, limit, false)?;
        // A body without a length may have been truncated. The only way to find out is to request
        // it again and see whether more arrives.
        while request.method == Method::Get && reply.may_be_truncated && reply.status.is_success() {
            match self.exchange_once(request, limit, false) {
                Ok(repeated)
                    if repeated.status == reply.status
                        && repeated.body.len() > reply.body.len()
                        && repeated.body.starts_with(&reply.body) =>
                {
                    reply = repeated
                }
                _ => break,
            }
        }
        Ok(reply)
    }

    /// Like `exchange`, but a transient status is a `Reply` too. Use this for servers whose error
    /// bodies explain the failure.
    pub fn exchange_any_status(&self, request: &Request, limit: u64) -> Result<Reply, RetryError> {
        self.exchange_once(request, limit, true)
    }

    fn exchange_once(
        &self,
        request: &Request,
        limit: u64,
        accepts_any_status: bool,
    ) -> Result<Reply, RetryError> {
        let response = request.send(
            self.client().map_err(RetryError::Final)?,
            &header::HeaderMap::new(),
        )?;
        let (status, may_be_truncated) = (Status::of(&response), ends_with_connection(&response));
        if status.is_transient() && !accepts_any_status {
            return Err(RetryError::of_status(&response));
        }
        let (date, headers) = (response::date(&response), response.headers().clone());
        let body = BodyWithDeadline {
            response,
            deadline: std::time::Instant::now() + self.timeout.max(self.stall_limit()),
        };
        Ok(Reply {
            status,
            body: files::read_limited(body, limit).map_err(RetryError::of_body)?,
            date,
            headers,
            may_be_truncated,
        })
    }

    /// How long a request may stall. The limit leaves time to retry before the overall timeout.
    fn stall_limit(&self) -> Duration {
        let share = (self.timeout / 3).clamp(Duration::from_secs(1), MAX_STALL);
        self.stall_limit.unwrap_or(share)
    }

    fn client(&self) -> Result<&Client> {
        if let Some(client) = self.client.get() {
            return Ok(client);
        }
        let tls = tls::client_config(&self.extra_cas, &self.anchors, self.identity.as_ref())?;
        let builder = ClientBuilder::new()
            .user_agent(concat!("glowplug/", env!("CARGO_PKG_VERSION")))
            .tls_backend_preconfigured(tls)
            .timeout(self.stall_limit())
            .local_address(self.source)
            .redirect(redirect::Policy::none());
        let client = Client::new(builder, &self.route)?;
        Ok(self.client.get_or_init(|| client))
    }
}

/// Whether the error means that a file does not exist. Object stores answer 403 for a missing file.
pub fn is_not_found(error: &anyhow::Error) -> bool {
    error
        .downcast_ref()
        .is_some_and(|Rejected(status)| matches!(status.0, 403 | 404 | 410))
        || error
            .downcast_ref::<std::io::Error>()
            .is_some_and(|error| error.kind() == std::io::ErrorKind::NotFound)
}

impl Reply {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    pub fn success(self) -> Result<Vec<u8>, RetryError> {
        if self.status.is_success() {
            Ok(self.body)
        } else {
            Err(RetryError::Final(Rejected(self.status).into()))
        }
    }
}

/// A response body with a deadline, so that a server cannot trickle it out forever.
struct BodyWithDeadline {
    response: Response,
    deadline: std::time::Instant,
}

impl Read for BodyWithDeadline {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        if std::time::Instant::now() > self.deadline {
            return Err(std::io::ErrorKind::TimedOut.into());
        }
        self.response.read(buffer)
    }
}
