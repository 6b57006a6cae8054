//! A large download that reads as one stream, and resumes whenever the connection breaks.

use std::io::{self, Read};

use anyhow::{Context, Result, anyhow};
use reqwest::blocking::Response;
use reqwest::header::{self, HeaderMap, HeaderValue};
use reqwest::{StatusCode, Url};
use tracing::warn;

use super::client::Client;
use super::location::redacted;
use super::request::Request;
use super::response::ends_with_connection;
use super::retry::{Backoff, RetryError};

/// The headers that identify one version of a file. A server may send any of them, or none.
#[derive(Clone, Default)]
struct FileVersion {
    etag: Option<HeaderValue>,
    modified: Option<HeaderValue>,
    len: Option<u64>,
}

impl FileVersion {
    fn of(response: &Response, len: Option<u64>) -> Self {
        let get = |name| response.headers().get(name).cloned();
        // HTTP does not allow a weak ETag in If-Range.
        let etag = get(header::ETAG).filter(|tag| !tag.as_bytes().starts_with(b"W/"));
        Self {
            etag,
            modified: get(header::LAST_MODIFIED),
            len,
        }
    }

    fn or(self, other: Self) -> Self {
        Self {
            etag: self.etag.or(other.etag),
            modified: self.modified.or(other.modified),
            len: self.len.or(other.len),
        }
    }

    fn differs_from(&self, other: &Self) -> bool {
        fn differ<T: PartialEq>(first: &Option<T>, second: &Option<T>) -> bool {
            first.is_some() && second.is_some() && first != second
        }
        differ(&self.etag, &other.etag)
            || differ(&self.modified, &other.modified)
            || differ(&self.len, &other.len)
    }
}

pub struct Download {
    client: Client,
    url: Url,
    backoff: Backoff,
    response: Option<Response>,
    version: FileVersion,
    received: u64,
    /// The checksum of every byte received. If the server ignores a range request and sends the
    /// file from the start, the checksum shows whether the file is still the same.
    checksum: Checksum,
    /// How many of the `received` bytes the caller already had when the download started.
    existing_len: u64,
    /// The offset at which a response without a length ended. The offset is the real end of the
    /// file only if the server has no more bytes after it.
    apparent_end: Option<u64>,
}

impl Download {
    /// Starts the download after `existing`, the first bytes of the file, which the caller already
    /// has.
    pub fn start(
        client: Client,
        url: Url,
        backoff: Backoff,
        existing: &mut dyn Read,
    ) -> Result<Self> {
        let mut checksum = Checksum::default();
        let received = io::copy(existing, &mut checksum)?;
        let mut download = Self {
            client,
            url,
            backoff,
            response: None,
            version: FileVersion::default(),
            received,
            checksum,
            existing_len: received,
            apparent_end: None,
        };
        download.with_retries(Self::connect)?;
        Ok(download)
    }

    pub fn len(&self) -> Option<u64> {
        self.version.len
    }

    fn with_retries<T>(
        &mut self,
        mut attempt: impl FnMut(&mut Self) -> Result<T, RetryError>,
    ) -> Result<T> {
        // Time between reads, such as waiting for a slow disk, must not count as a server stall.
        self.backoff.reset();
        loop {
            match attempt(self) {
                Ok(value) => return Ok(value),
                Err(error) => {
                    self.response = None;
                    let url = redacted(&self.url);
                    self.backoff
                        .wait(&url, error)
                        .with_context(|| format!("downloading {url}"))?;
                }
            }
        }
    }

    /// Returns the headers that request the rest of the same version of the file.
    fn resumption_headers(&self) -> HeaderMap {
        let mut headers = HeaderMap::new();
        if self.received > 0 {
            headers.extend(
                format!("bytes={}-", self.received)
                    .try_into()
                    .ok()
                    .map(|range| (header::RANGE, range)),
            );
            if let Some(validator) = self
                .version
                .etag
                .as_ref()
                .or(self.version.modified.as_ref())
            {
                headers.insert(header::IF_RANGE, validator.clone());
            }
        }
        headers
    }

    fn connect(&mut self) -> Result<(), RetryError> {
        let headers = self.resumption_headers();
        let mut response = Request::get(&self.url).send(&self.client, &headers)?;
        let (start, len) = match response.status() {
            StatusCode::OK => (0, response.content_length()),
            StatusCode::PARTIAL_CONTENT => content_range(&response)
                .filter(|&(start, _)| start == self.received || start == 0)
                .ok_or_else(|| {
                    RetryError::Final(anyhow!(
                        "the server sent a different byte range from the one requested"
                    ))
                })?,
            StatusCode::RANGE_NOT_SATISFIABLE if self.is_at_apparent_end() => {
                self.version.len = Some(self.received);
                return Ok(());
            }
            StatusCode::RANGE_NOT_SATISFIABLE | StatusCode::PRECONDITION_FAILED
                if self.received > 0 =>
            {
                return Err(file_changed_error());
            }
            _ => return Err(RetryError::of_status(&response)),
        };
        let version = FileVersion::of(&response, len);
        if self.received > 0
            && (version.differs_from(&self.version) || len.is_some_and(|len| len < self.received))
        {
            return Err(file_changed_error());
        } else if self.received > 0 && start == 0 {
            self.skip_received(&mut response)?;
        }
        self.version = if self.received == 0 {
            version
        } else {
            self.version.clone().or(version)
        };
        self.response = Some(response);
        Ok(())
    }

    fn skip_received(&self, response: &mut Response) -> Result<(), RetryError> {
        let mut resent = Checksum::default();
        let skipped = io::copy(&mut response.take(self.received), &mut resent)
            .map_err(RetryError::of_body)?;
        // The caller's bytes may come from a different, longer file. Retrying would not fix that.
        if skipped < self.received && self.received == self.existing_len {
            return Err(file_changed_error());
        } else if skipped < self.received {
            return Err(RetryError::of_body(io::ErrorKind::UnexpectedEof.into()));
        }
        if resent.0.sum64() != self.checksum.0.sum64() {
            return Err(file_changed_error());
        }
        Ok(())
    }

    fn is_at_apparent_end(&self) -> bool {
        self.version.len.is_none() && self.apparent_end == Some(self.received)
    }

    fn try_read(&mut self, buffer: &mut [u8]) -> Result<usize, RetryError> {
        if buffer.is_empty() || self.version.len == Some(self.received) {
            return Ok(0);
        }
        if self.response.is_none() {
            self.connect()?;
        }
        let count = self
            .response
            .as_mut()
            .map_or(Ok(0), |body| body.read(buffer))
            .map_err(RetryError::of_body)?;
        if count == 0 && self.version.len.is_some_and(|len| self.received < len) {
            return Err(RetryError::of_body(io::ErrorKind::UnexpectedEof.into()));
        }
        if count == 0 && self.version.len.is_none() {
            if self
                .response
                .take()
                .is_some_and(|response| ends_with_connection(&response))
                && !self.is_at_apparent_end()
            {
                self.apparent_end = Some(self.received);
                return self.try_read(buffer);
            }
            self.version.len = Some(self.received);
        }
        self.received += count as u64;
        self.checksum.0.write(&buffer[..count]);
        Ok(count)
    }
}

impl Read for Download {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.with_retries(|download| download.try_read(buffer)) {
            // A single-use URL refuses the request that confirms the end of the file. Accept the
            // file anyway, because its signature or hash will reveal any truncation.
            Err(error) if self.is_at_apparent_end() => {
                warn!(
                    "the server gave no length, and did not confirm that the file is complete: {error:#}"
                );
                self.version.len = Some(self.received);
                Ok(0)
            }
            other => other.map_err(io::Error::other),
        }
    }
}

#[derive(Default)]
struct Checksum(crc64fast::Digest);

impl io::Write for Checksum {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn file_changed_error() -> RetryError {
    RetryError::Final(anyhow!(
        "the file changed on the server during the download; start again once the mirror has finished updating"
    ))
}

/// Parses the first byte's offset and the total length from a header such as `Content-Range: bytes
/// 5-9/10`.
fn content_range(response: &Response) -> Option<(u64, Option<u64>)> {
    let range = response
        .headers()
        .get(header::CONTENT_RANGE)?
        .to_str()
        .ok()?
        .strip_prefix("bytes ")?;
    Some((
        range.split_once('-')?.0.parse().ok()?,
        range.split_once('/')?.1.parse().ok(),
    ))
}
