//! The route to which a node sends its answer to a diagnostic request.

use anyhow::Result;
use axum::Extension;
use axum::body::{Body, to_bytes};
use axum::extract::State;
use axum::http::StatusCode;

use glowplug_base::text;
use glowplug_cluster::diagnostics::{DiagnosticAnswer, DiagnosticRequest, MAX_OUTPUT_BYTES};

use super::reporter::reporter;
use super::response::{Answer, Peer, Problem, Shared, as_json, parse};
use crate::shared::Server;
use crate::store::diagnostics;

/// JSON's escapes can double the size of the output.
const MAX_BODY_BYTES: usize = 3 * MAX_OUTPUT_BYTES;

pub async fn exchange(
    State(server): Shared,
    Extension(peer): Extension<Peer>,
    body: Body,
) -> Answer {
    // The body is large, so it is read only from an admitted key.
    let machine = reporter(&server, &server.fleet(), &peer)?.1.machine;
    let body = to_bytes(body, MAX_BODY_BYTES).await;
    let body = body.map_err(|error| Problem::new(StatusCode::PAYLOAD_TOO_LARGE, error))?;
    if let Some(answer) = parse::<Option<DiagnosticAnswer>>(&body)? {
        let answer = answer.sanitised();
        (server.store)
            .write(move |db| diagnostics::answer(db, machine, &answer))
            .await?;
    }
    Ok(as_json(&new_requests(&server, machine).await?))
}

/// Returns the requests to send to the machine. It writes only if there are any.
pub async fn new_requests(server: &Server, machine: i64) -> Result<Vec<DiagnosticRequest>> {
    let now = text::unix_now();
    match (server.store).read(|db| diagnostics::has_undelivered(db, machine, now))? {
        true => {
            (server.store)
                .write(move |db| diagnostics::deliver(db, machine, now))
                .await
        }
        false => Ok(Vec::new()),
    }
}
