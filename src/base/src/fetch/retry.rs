//! Which failures are worth another try, and for how long.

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
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

pub enum RetryError {
    /// It may pass. The server may have said how long to wait.
    Transient(anyhow::Error, Option<Duration>),
    Final(anyhow::Error),
}

impl RetryError {
    pub fn transient(error: anyhow::Error) -> Self {
        Self::Transient(error, None)
    }

    pub(super) fn of_request(error: reqwest::Error) -> Self {
        // The URL may hold a secret; callers name a redacted one.
        let error = error.without_url();
        if error.is_builder() {
            return Self::Final(error.into());
        }
        let causes = causes(&error);
        let root = causes.last().map(ToString::to_string).unwrap_or_default();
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
                "the answer is not HTTP ({root}); check the port and the scheme"
            ));
        }
        // The resolver and the proxy tunnel report these only as text.
        let resolver_is_down = root.contains("Try again") || root.contains("Temporary failure");
        if error.is_dns() && !resolver_is_down {
            return Self::Final(anyhow!(root).context(NoSuchHost));
        }
        if root.contains("proxy authentication required") {
            return Self::Final(anyhow!(
                "the proxy wants a user and password; put them in its URL"
            ));
        }
        Self::transient(if error.is_timeout() {
            anyhow!("timed out: the server did not answer, or stalled")
        } else {
            anyhow!(root)
        })
    }

    /// A body that breaks off can always be asked for again.
    pub fn of_body(error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::FileTooLarge {
            return Self::Final(error.into());
        }
        let root = causes(&error)
            .last()
            .map(ToString::to_string)
            .unwrap_or_default();
        Self::transient(anyhow!("the download broke off or stalled: {root}"))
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

/// For a caller that makes only one try.
impl From<RetryError> for anyhow::Error {
    fn from(setback: RetryError) -> Self {
        let (RetryError::Transient(error, _) | RetryError::Final(error)) = setback;
        error
    }
}

/// The server answered with a status that is no success.
#[derive(Debug)]
pub struct Rejected(pub Status);

impl std::fmt::Display for Rejected {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "the server answered HTTP {}", self.0)
    }
}

impl Error for Rejected {}

/// The deadline passed while failures were still transient.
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

/// The chain of causes, including what an I/O error wraps, which `source` steps over.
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
            "the server wants a client certificate that it trusts; for cfssl, set tls_cert_file and tls_key_file"
        ),
        other => anyhow!("TLS failed: {other}"),
    }
}

/// Capped, jittered back-off, until there has been no progress for `limit`.
pub struct Backoff {
    limit: Duration,
    since: Instant,
    pause: Duration,
}

impl Backoff {
    pub fn new(limit: Duration) -> Self {
        Self {
            limit,
            since: Instant::now(),
            pause: FIRST_PAUSE,
        }
    }

    pub fn reset(&mut self) {
        *self = Self::new(self.limit);
    }

    /// Sleeps until the next try, or returns the error if there is to be none.
    pub fn wait(&mut self, subject: &str, setback: RetryError) -> Result<()> {
        let (error, asked) = match setback {
            RetryError::Final(error) => return Err(error),
            RetryError::Transient(error, asked) => (error, asked),
        };
        let left = self.limit.saturating_sub(self.since.elapsed());
        if left.is_zero() {
            return Err(error.context(GaveUp(self.limit)));
        }
        let pause = self
            .pause
            .mul_f64(0.5 + fastrand::f64() / 2.0)
            .max(asked.unwrap_or_default())
            .min(left);
        self.pause = (self.pause * 2).min(LONGEST_PAUSE);
        warn!(
            "{subject}: {error:#}; trying again in {:.1} s, for {} s more",
            pause.as_secs_f64(),
            left.as_secs()
        );
        std::thread::sleep(pause);
        Ok(())
    }

    pub fn retry<T>(
        mut self,
        subject: &str,
        mut attempt: impl FnMut() -> Result<T, RetryError>,
    ) -> Result<T> {
        loop {
            match attempt() {
                Ok(value) => return Ok(value),
                Err(setback) => self.wait(subject, setback)?,
            }
        }
    }
}

/// Waits for something to come about, looking every second. It says what it waits for whenever that
/// changes.
pub fn poll_until_ready<T>(
    limit: Duration,
    look: impl FnMut() -> Result<T, RetryError>,
) -> Result<T> {
    poll_until_ready_with_clock(&SystemClock, limit, look)
}

/// As `await_state`, by the given clock.
pub fn poll_until_ready_with_clock<T>(
    clock: &dyn Clock,
    limit: Duration,
    mut look: impl FnMut() -> Result<T, RetryError>,
) -> Result<T> {
    let (started, mut told) = (clock.instant(), String::new());
    loop {
        let cause = match look() {
            Ok(value) => return Ok(value),
            Err(RetryError::Final(error)) => return Err(error),
            Err(RetryError::Transient(error, _)) => format!("{error:#}"),
        };
        anyhow::ensure!(
            clock.instant() - started < limit,
            "{cause} (after {} s)",
            limit.as_secs()
        );
        if cause != told {
            tracing::info!("waiting: {cause}");
            told = cause;
        }
        clock.sleep(Duration::from_secs(1));
    }
}
