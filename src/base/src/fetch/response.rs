//! Reads a response's status and headers.

use std::fmt;

use reqwest::blocking::Response;
use reqwest::header;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status(pub u16);

impl Status {
    pub const UNAUTHORIZED: Self = Self(401);
    pub const NOT_FOUND: Self = Self(404);
    pub const CONFLICT: Self = Self(409);

    pub(super) fn of(response: &Response) -> Self {
        Self(response.status().as_u16())
    }

    pub fn is_success(self) -> bool {
        (200..300).contains(&self.0)
    }

    pub fn is_transient(self) -> bool {
        matches!(self.0, 408 | 429 | 500..600)
    }
}

impl fmt::Display for Status {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}", self.0)?;
        let reason = reqwest::StatusCode::from_u16(self.0)
            .ok()
            .and_then(|status| status.canonical_reason());
        reason.map_or(Ok(()), |reason| write!(formatter, " {reason}"))
    }
}

/// Whether the body ends only when the connection closes. Such a body has neither a length nor
/// chunks, so a truncated one looks complete.
pub fn ends_with_connection(response: &Response) -> bool {
    ![header::CONTENT_LENGTH, header::TRANSFER_ENCODING]
        .iter()
        .any(|name| response.headers().contains_key(name))
}

pub(super) fn date(response: &Response) -> Option<i64> {
    let value = response.headers().get(header::DATE)?.to_str().ok()?;
    let since_epoch = httpdate::parse_http_date(value)
        .ok()?
        .duration_since(std::time::UNIX_EPOCH);
    since_epoch.ok()?.as_secs().try_into().ok()
}
