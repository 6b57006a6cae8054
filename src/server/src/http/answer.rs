//! What every route is given, and how it answers or refuses.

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

/// Who sent a request.
#[derive(Clone)]
pub struct Peer {
    pub address: IpAddr,
    /// Of the key that it has shown to hold, by TLS.
    pub fingerprint: Option<String>,
}

/// Any answer but a success. It has cfssl's form, so that its clients show the cause.
pub struct Problem(StatusCode, String);

impl Problem {
    pub fn new(status: StatusCode, message: impl std::fmt::Display) -> Self {
        Self(status, without_logins(&format!("{message:#}")))
    }

    pub fn not_found(message: &str) -> Self {
        Self::new(StatusCode::NOT_FOUND, message)
    }

    pub fn too_often() -> Self {
        Self::new(
            StatusCode::TOO_MANY_REQUESTS,
            "too many requests; slow down",
        )
    }
}

/// The server's own trouble, which may pass.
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

/// Whatever its media type claims, as cfssl has it.
pub fn parse<T: DeserializeOwned>(body: &Bytes) -> Result<T, Problem> {
    serde_json::from_slice(body).map_err(|error| {
        let cause = text::excerpt(&error.to_string());
        Problem::new(
            StatusCode::BAD_REQUEST,
            format!("the body is not the JSON that this route takes: {cause}"),
        )
    })
}

/// Runs what may block, away from the threads that answer others.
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

/// Records it first, unless the sender is refused too often for that.
pub async fn refuse(
    server: &Server,
    peer: &Peer,
    machine: i64,
    why: impl std::fmt::Display,
) -> Problem {
    if !server.allows(peer.address) {
        return Problem::too_often();
    }
    let text = format!("refused a request from {}: {why:#}", peer.address);
    let _ = server
        .store
        .write(move |db| events::record(db, machine, EventKind::Refusal, &text))
        .await;
    Problem::new(StatusCode::FORBIDDEN, why)
}
