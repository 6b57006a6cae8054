//! What every route receives, and how it builds a response or an error.

use std::net::IpAddr;
use std::sync::Arc;

use axum::body::Bytes;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;

use glowplug_base::fetch::without_logins;
use glowplug_base::text;

use crate::shared::Server;
use crate::store::events::{self, EventKind};

pub type Shared = axum::extract::State<Arc<Server>>;

/// The client that sent a request.
#[derive(Clone)]
pub struct Peer {
    pub address: IpAddr,
    /// The fingerprint of the key that the client proved to hold in the TLS handshake.
    pub fingerprint: Option<String>,
}

/// An error response. The body has cfssl's format, so that cfssl's clients show the cause.
pub struct Problem(StatusCode, String);

impl Problem {
    pub fn new(status: StatusCode, message: impl std::fmt::Display) -> Self {
        Self(status, without_logins(&format!("{message:#}")))
    }

    pub fn not_found(message: &str) -> Self {
        Self::new(StatusCode::NOT_FOUND, message)
    }

    pub fn too_many_requests() -> Self {
        Self::new(
            StatusCode::TOO_MANY_REQUESTS,
            "too many requests; slow down",
        )
    }
}

/// An internal error becomes a 503, because a retry may succeed.
impl From<anyhow::Error> for Problem {
    fn from(error: anyhow::Error) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, error)
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let errors = json!([{ "code": self.0.as_u16(), "message": self.1 }]);
        let body = json!({ "success": false, "result": null, "errors": errors, "messages": [] });
        (self.0, as_json(&body)).into_response()
    }
}

pub type Answer = Result<Response, Problem>;

pub fn as_json(value: &impl Serialize) -> Response {
    let body = serde_json::to_vec(value).unwrap_or_default();
    ([(header::CONTENT_TYPE, "application/json")], body).into_response()
}

/// Parses the body as JSON whatever its content type says, as cfssl does.
pub fn parse<T: DeserializeOwned>(body: &Bytes) -> Result<T, Problem> {
    serde_json::from_slice(body).map_err(|error| {
        let cause = text::excerpt(&error.to_string());
        Problem::new(
            StatusCode::BAD_REQUEST,
            format!("the body is not the JSON that this route expects: {cause}"),
        )
    })
}

/// Runs work that may block on a separate thread, so that other requests are not held up.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> anyhow::Result<T> + Send + 'static,
) -> anyhow::Result<T> {
    tokio::task::spawn_blocking(work).await?
}

pub fn fingerprint(peer: &Peer) -> Result<&str, Problem> {
    let missing = || {
        Problem::new(
            StatusCode::UNAUTHORIZED,
            "give the machine's key as the client certificate",
        )
    };
    peer.fingerprint.as_deref().ok_or_else(missing)
}

/// Records the refusal as an event and returns a 403. A client that is over its rate limit gets a
/// 429 instead, and nothing is recorded.
pub async fn refuse(
    server: &Server,
    peer: &Peer,
    machine: i64,
    reason: impl std::fmt::Display,
) -> Problem {
    if !server.allows(peer.address) {
        return Problem::too_many_requests();
    }
    let text = format!("refused a request from {}: {reason:#}", peer.address);
    let _ = server
        .store
        .write(move |db| events::record(db, machine, EventKind::Refusal, &text))
        .await;
    Problem::new(StatusCode::FORBIDDEN, reason)
}
