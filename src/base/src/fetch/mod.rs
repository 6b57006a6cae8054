//! Reads inputs from paths and over HTTP, with retries, resumption, proxies and extra CAs. The
//! entry point is `Fetcher`.
//! It writes no file and does not know what it fetches. No other folder names the HTTP client's
//! crate.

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
use std::path::Path;
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use reqwest::blocking::{Client, Response};
use reqwest::{header, redirect};
use rustls::pki_types::CertificateDer;
use tracing::debug;

use crate::sys::files;
use download::Download;
pub use location::{Location, redacted, web_url, without_logins};
pub use pem::MAX_CA_BYTES;
pub use proxies::{PROXY_PATH, Proxies};
pub use request::{Method, Request};
pub use reqwest::Url;
pub use response::Status;
use response::ends_with_connection;
pub use retry::{
    Backoff, GaveUp, NoSuchHost, Rejected, RetryError, poll_until_ready,
    poll_until_ready_with_clock,
};

/// Every PEM file here is trusted for TLS.
pub const CA_FOLDER: &str = "/etc/glowplug/ca";
const LONGEST_STALL: Duration = Duration::from_secs(15);

#[derive(Clone, Default)]
pub enum Route {
    /// By `http_proxy`, `https_proxy` and `no_proxy`, from the environment or `PROXY_PATH`.
    #[default]
    Environment,
    Through(Proxies),
    Direct,
}

pub struct Fetcher {
    /// How long to go on retrying without progress.
    timeout: Duration,
    route: Route,
    extra_cas: Vec<CertificateDer<'static>>,
    identity: Option<tls::Identity>,
    /// If there are any, only a CA with one of these digests is trusted.
    pins: Vec<String>,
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
    /// The server's own time, in seconds since 1970.
    pub date: Option<i64>,
    may_be_cut: bool,
}

impl Fetcher {
    pub fn new(timeout: Duration, route: Route, ca_files: &[Location]) -> Result<Self> {
        let mut fetcher = Self {
            timeout,
            route,
            extra_cas: Vec::new(),
            identity: None,
            pins: Vec::new(),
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

    /// Presents this certificate to servers that ask for one.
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

    /// Trusts only a server that presents a CA with one of these digests, of its key or of itself.
    pub fn pinned(self, pins: &[String], identity: tls::Identity) -> Self {
        Self {
            identity: Some(identity),
            pins: pins.to_vec(),
            client: OnceLock::new(),
            ..self
        }
    }

    /// The same, but it gives up within seconds.
    pub fn hasty(&self) -> Self {
        Self {
            timeout: self.timeout.min(Duration::from_secs(6)),
            ..self.anonymous()
        }
    }

    /// The same with more CAs, and with these proxies unless it was given a route of its own.
    pub fn extended(&self, proxies: &Proxies, cas: &[CertificateDer<'static>]) -> Self {
        let mut own = self.anonymous();
        own.extra_cas.extend_from_slice(cas);
        if matches!(own.route, Route::Environment) && !proxies.is_empty() {
            own.route = Route::Through(proxies.clone());
        }
        own
    }

    fn anonymous(&self) -> Self {
        Self {
            timeout: self.timeout,
            route: self.route.clone(),
            extra_cas: self.extra_cas.clone(),
            identity: None,
            pins: Vec::new(),
            client: OnceLock::new(),
        }
    }

    /// The same, with its identity too.
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self {
            timeout,
            client: OnceLock::new(),
            ..self
        }
    }

    pub fn patience(&self) -> Backoff {
        Backoff::new(self.timeout)
    }

    /// Reads a small document whole. A broken one is fetched again from the start, never spliced.
    pub fn read(&self, location: &Location, limit: u64) -> Result<Vec<u8>> {
        match location {
            Location::Path(path) => files::read(path, limit),
            Location::Url(url) => self.get(&Request::get(url), limit),
        }
    }

    /// The body of a request's success, with retries.
    pub fn get(&self, request: &Request, limit: u64) -> Result<Vec<u8>> {
        let shown = redacted(&request.url);
        debug!("fetching {shown}");
        let attempt = || self.exchange(request, limit)?.success();
        self.patience()
            .retry(&shown, attempt)
            .with_context(|| format!("fetching {shown}"))
    }

    /// As `read`, but a file that is not there is no error.
    pub fn read_if_present(&self, location: &Location, limit: u64) -> Result<Option<Vec<u8>>> {
        if let Location::Path(path) = location {
            return files::read_if_present(path, limit);
        }
        match self.read(location, limit) {
            Err(error) if is_absence(&error) => Ok(None),
            other => other.map(Some),
        }
    }

    pub fn open(&self, location: &Location) -> Result<Stream> {
        self.open_after(location, &mut std::io::empty())
    }

    /// What follows `known`, which is the file's start. The length is still that of the whole.
    pub fn open_after(&self, location: &Location, known: &mut dyn Read) -> Result<Stream> {
        debug!("opening {location}");
        match location {
            Location::Url(url) => {
                let download =
                    Download::start(self.client()?.clone(), url.clone(), self.patience(), known)?;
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
                if let skipped @ 1.. = std::io::copy(known, &mut std::io::sink())? {
                    std::io::Seek::seek(&mut file, std::io::SeekFrom::Start(skipped))?;
                }
                Ok(Stream {
                    len: metadata.is_file().then_some(metadata.len()),
                    reader: Box::new(file),
                })
            }
        }
    }

    /// One try at a request. Any status that is not transient is a reply.
    pub fn exchange(&self, request: &Request, limit: u64) -> Result<Reply, RetryError> {
        let mut reply = self.exchange_once(request, limit, false)?;
        // Only a second answer can show that a body with no length was cut.
        while request.method == Method::Get && reply.may_be_cut && reply.status.is_success() {
            match self.exchange_once(request, limit, false) {
                Ok(again)
                    if again.status == reply.status
                        && again.body.len() > reply.body.len()
                        && again.body.starts_with(&reply.body) =>
                {
                    reply = again
                }
                _ => break,
            }
        }
        Ok(reply)
    }

    /// One try, in which every status is a reply. For a server whose errors say why.
    pub fn exchange_any(&self, request: &Request, limit: u64) -> Result<Reply, RetryError> {
        self.exchange_once(request, limit, true)
    }

    fn exchange_once(
        &self,
        request: &Request,
        limit: u64,
        takes_any: bool,
    ) -> Result<Reply, RetryError> {
        let response = request.send(
            self.client().map_err(RetryError::Final)?,
            &header::HeaderMap::new(),
        )?;
        let (status, may_be_cut) = (Status::of(&response), ends_with_connection(&response));
        if status.is_transient() && !takes_any {
            return Err(RetryError::of_status(&response));
        }
        let date = response::date(&response);
        let body = Timed {
            response,
            until: std::time::Instant::now() + self.timeout.max(self.stall_limit()),
        };
        Ok(Reply {
            status,
            body: files::read_limited(body, limit).map_err(RetryError::of_body)?,
            date,
            may_be_cut,
        })
    }

    /// Short enough that a stall is retried before the deadline.
    fn stall_limit(&self) -> Duration {
        (self.timeout / 3).clamp(Duration::from_secs(1), LONGEST_STALL)
    }

    fn client(&self) -> Result<&Client> {
        if let Some(client) = self.client.get() {
            return Ok(client);
        }
        let tls = tls::client_config(&self.extra_cas, &self.pins, self.identity.as_ref())?;
        let builder = Client::builder()
            .user_agent(concat!("glowplug/", env!("CARGO_PKG_VERSION")))
            .tls_backend_preconfigured(tls)
            .timeout(self.stall_limit())
            .redirect(redirect::Policy::none());
        let builder = match &self.route {
            Route::Environment => match Proxies::of_file(PROXY_PATH.as_ref())? {
                Some(proxies) => proxies.apply(builder)?,
                None => builder,
            },
            Route::Direct => builder.no_proxy(),
            Route::Through(proxies) => proxies.apply(builder)?,
        };
        let client = builder.build().context("setting up HTTP")?;
        Ok(self.client.get_or_init(|| client))
    }
}

/// Whether a file is not there. Object stores answer 403 for that.
pub fn is_absence(error: &anyhow::Error) -> bool {
    error
        .downcast_ref()
        .is_some_and(|Rejected(status)| matches!(status.0, 403 | 404 | 410))
        || error
            .downcast_ref::<std::io::Error>()
            .is_some_and(|error| error.kind() == std::io::ErrorKind::NotFound)
}

impl Reply {
    pub fn success(self) -> Result<Vec<u8>, RetryError> {
        if self.status.is_success() {
            Ok(self.body)
        } else {
            Err(RetryError::Final(Rejected(self.status).into()))
        }
    }
}

/// A document's body, which a server may not trickle out for ever.
struct Timed {
    response: Response,
    until: std::time::Instant,
}

impl Read for Timed {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        if std::time::Instant::now() > self.until {
            return Err(std::io::ErrorKind::TimedOut.into());
        }
        self.response.read(buffer)
    }
}
