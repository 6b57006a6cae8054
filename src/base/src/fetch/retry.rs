//! Decides which failures to retry, and for how long.

use std::error::Error;
use std::io;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use reqwest::blocking::Response;
use rustls::CertificateError;
use tracing::warn;

use super::response::Status;
use crate::sys::wait::{Clock, SystemClock};
use crate::text;

const FIRST_PAUSE: Duration = Duration::from_millis(200);
const MAX_PAUSE: Duration = Duration::from_secs(5);

pub enum RetryError {
    /// A retry may succeed. The duration is the server's Retry-After, if it sent one.
    Transient(anyhow::Error, Option<Duration>),
    Final(anyhow::Error),
}

impl RetryError {
    pub fn transient(error: anyhow::Error) -> Self {
        Self::Transient(error, None)
    }

    /// Classifies the failure of a request, and names the proxy if it went through one.
    pub(super) fn of_request(error: reqwest::Error, proxy: Option<String>) -> Self {
        let Some(proxy) = proxy else {
            return Self::of_connection(error);
        };
        // The proxy is the only host that this machine looks up and connects to.
        let is_unreachable = error.is_dns()
            || (causes(&error).iter()).any(|cause| cause.to_string() == "tcp connect error");
        let context = if is_unreachable {
            format!("the proxy {proxy} cannot be reached")
        } else if error.is_timeout() {
            format!("no answer from the proxy {proxy}, or from the server behind it")
        } else {
            format!("through the proxy {proxy}")
        };
        match Self::of_connection(error) {
            Self::Transient(error, pause) => Self::Transient(error.context(context), pause),
            Self::Final(error) => Self::Final(error.context(context)),
        }
    }

    fn of_connection(error: reqwest::Error) -> Self {
        // The URL may contain a secret. Callers add a redacted URL to the error instead.
        let error = error.without_url();
        if error.is_builder() {
            return Self::Final(error.into());
        }
        let causes = causes(&error);
        let root_cause = causes.last().map(ToString::to_string).unwrap_or_default();
        if let Some(tls) = causes
            .iter()
            .find_map(|cause| cause.downcast_ref::<rustls::Error>())
        {
            return Self::Final(explain_tls(tls));
        }
        if causes
            .iter()
            .any(|cause| cause.downcast_ref().is_some_and(hyper::Error::is_parse))
        {
            return Self::Final(anyhow!(
                "the answer is not HTTP ({root_cause}); check the port and the scheme"
            ));
        }
        // The resolver and the proxy tunnel report the following failures only as text.
        let resolver_is_down =
            root_cause.contains("Try again") || root_cause.contains("Temporary failure");
        if error.is_dns() && !resolver_is_down {
            return Self::Final(anyhow!(root_cause).context(NoSuchHost));
        }
        if root_cause.contains("proxy authorization required") {
            return Self::Final(anyhow!(
                "the proxy requires a user and password; put them in its URL"
            ));
        }
        Self::transient(if error.is_timeout() {
            anyhow!("timed out: the server did not answer, or stalled")
        } else {
            anyhow!(root_cause)
        })
    }

    /// Classifies an error from reading a body. All are transient, except exceeding the size limit.
    pub fn of_body(error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::FileTooLarge {
            return Self::Final(error.into());
        }
        let root_cause = causes(&error)
            .last()
            .map(ToString::to_string)
            .unwrap_or_default();
        Self::transient(anyhow!("the download broke off or stalled: {root_cause}"))
    }

    pub(super) fn of_status(response: &Response) -> Self {
        let status = Status::of(response);
        if !status.is_transient() {
            return Self::Final(Rejected(status).into());
        }
        let seconds = response
            .headers()
            .get("retry-after")
            .and_then(|value| value.to_str().ok()?.parse().ok());
        Self::Transient(Rejected(status).into(), seconds.map(Duration::from_secs))
    }
}

/// Unwraps the error, for callers that do not retry.
impl From<RetryError> for anyhow::Error {
    fn from(failure: RetryError) -> Self {
        let (RetryError::Transient(error, _) | RetryError::Final(error)) = failure;
        error
    }
}

/// The server answered with an unsuccessful status.
#[derive(Debug)]
pub struct Rejected(pub Status);

impl std::fmt::Display for Rejected {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "the server answered HTTP {}", self.0)
    }
}

impl Error for Rejected {}

/// The timeout expired while the request was still being retried.
#[derive(Debug)]
pub struct GaveUp(Duration);

impl std::fmt::Display for GaveUp {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            formatter,
            "gave up after {} s without progress (--timeout sets this)",
            self.0.as_secs()
        )
    }
}

#[derive(Debug)]
pub struct NoSuchHost;

impl std::fmt::Display for NoSuchHost {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("DNS does not know the host; check its name")
    }
}

/// Returns the chain of causes, including the error inside an I/O error, which `source` skips.
fn causes<'a>(error: &'a (dyn Error + 'static)) -> Vec<&'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |&cause| {
        match cause.downcast_ref::<io::Error>() {
            Some(io) => Some(io.get_ref()?),
            None => cause.source(),
        }
    })
    .collect()
}

fn explain_tls(error: &rustls::Error) -> anyhow::Error {
    use CertificateError::{
        Expired, ExpiredContext, NotValidYet, NotValidYetContext, UnknownIssuer,
    };
    use rustls::AlertDescription::{BadCertificate, CertificateRequired, UnknownCA};
    match error {
        rustls::Error::InvalidCertificate(NotValidYet | NotValidYetContext { .. }) => anyhow!(
            "the server's TLS certificate is not valid yet by this machine's clock, which says {}; set the clock",
            text::date(text::unix_now())
        ),
        rustls::Error::InvalidCertificate(Expired | ExpiredContext { .. }) => anyhow!(
            "the server's TLS certificate has expired by this machine's clock, which says {}; renew it, or set the clock",
            text::date(text::unix_now())
        ),
        rustls::Error::InvalidCertificate(UnknownIssuer) => {
            anyhow!(
                "the server's TLS certificate has an unknown issuer; add its CA with --ca-file, tls_ca_file or SSL_CERT_FILE"
            )
        }
        rustls::Error::InvalidCertificate(CertificateError::ApplicationVerificationFailure) => {
            anyhow!(
                "the server's TLS certificate is not from the CA that ca_sha256 names; check that and the url, or restore the server's state"
            )
        }
        rustls::Error::AlertReceived(CertificateRequired | BadCertificate | UnknownCA) => anyhow!(
            "the server requires a client certificate that it trusts; for cfssl, set tls_cert_file and tls_key_file"
        ),
        other => anyhow!("TLS failed: {other}"),
    }
}

/// Exponential backoff with a cap and jitter. It gives up after `limit` without progress.
pub struct Backoff {
    limit: Duration,
    started: Instant,
    pause: Duration,
    longest_pause: Duration,
    warned_at: Option<Instant>,
}

impl Backoff {
    pub fn new(limit: Duration) -> Self {
        Self {
            limit,
            started: Instant::now(),
            pause: FIRST_PAUSE,
            longest_pause: MAX_PAUSE,
            warned_at: None,
        }
    }

    /// Keeps every pause short. Use it for a program on this machine, which retries cannot overload.
    pub fn local(limit: Duration) -> Self {
        Self {
            longest_pause: FIRST_PAUSE,
            ..Self::new(limit)
        }
    }

    pub fn reset(&mut self) {
        (self.started, self.pause) = (Instant::now(), FIRST_PAUSE);
    }

    /// Sleeps until the next attempt. Returns the error instead if it is final or the time is up.
    pub fn wait(&mut self, subject: &str, failure: RetryError) -> Result<()> {
        self.next_pause(subject, failure).map(std::thread::sleep)
    }

    /// Like `wait`, but leaves the pause to the caller, which may be able to end it early.
    pub fn next_pause(&mut self, subject: &str, failure: RetryError) -> Result<Duration> {
        let (error, retry_after) = match failure {
            RetryError::Final(error) => return Err(error),
            RetryError::Transient(error, retry_after) => (error, retry_after),
        };
        let remaining = self.limit.saturating_sub(self.started.elapsed());
        if remaining.is_zero() {
            return Err(error.context(GaveUp(self.limit)));
        }
        let pause = self
            .pause
            .mul_f64(0.5 + fastrand::f64() / 2.0)
            .max(retry_after.unwrap_or_default())
            .min(remaining);
        self.pause = (self.pause * 2).min(self.longest_pause);
        // A `local` backoff tries several times a second, so it does not log every try.
        let is_recent = |at: Instant| self.longest_pause < MAX_PAUSE && at.elapsed() < MAX_PAUSE;
        if !self.warned_at.is_some_and(is_recent) {
            self.warned_at = Some(Instant::now());
            warn!(
                "{subject}: {error:#}; trying again in {:.1} s, for {} s more",
                pause.as_secs_f64(),
                remaining.as_secs()
            );
        }
        Ok(pause)
    }

    pub fn retry<T>(
        mut self,
        subject: &str,
        mut attempt: impl FnMut() -> Result<T, RetryError>,
    ) -> Result<T> {
        loop {
            match attempt() {
                Ok(value) => return Ok(value),
                Err(failure) => self.wait(subject, failure)?,
            }
        }
    }
}

/// Calls `check` every second until it succeeds, fails permanently or reaches `limit`. Logs the
/// reason for waiting whenever the reason changes.
pub fn poll_until_ready<T>(
    limit: Duration,
    check: impl FnMut() -> Result<T, RetryError>,
) -> Result<T> {
    poll_until_ready_with_clock(&SystemClock, limit, check)
}

/// Like `poll_until_ready`, but uses the given clock.
pub fn poll_until_ready_with_clock<T>(
    clock: &dyn Clock,
    limit: Duration,
    mut check: impl FnMut() -> Result<T, RetryError>,
) -> Result<T> {
    let (started, mut last_logged) = (clock.instant(), String::new());
    loop {
        let cause = match check() {
            Ok(value) => return Ok(value),
            Err(RetryError::Final(error)) => return Err(error),
            Err(RetryError::Transient(error, _)) => format!("{error:#}"),
        };
        anyhow::ensure!(
            clock.instant() - started < limit,
            "{cause} (after {} s)",
            limit.as_secs()
        );
        if cause != last_logged {
            tracing::info!("waiting: {cause}");
            last_logged = cause;
        }
        clock.sleep(Duration::from_secs(1));
    }
}
