//! The admin port: the status page and its data, /metrics and /healthz. No route here changes
//! anything.

use std::sync::Arc;

use anyhow::Result;
use axum::Router;
use axum::extract::{Path, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use base64::prelude::*;
use serde_json::json;
use sha2::{Digest, Sha256};
use tokio::sync::Semaphore;

use glowplug_base::text;

use super::metrics;
use super::response::{Answer, Problem, Shared, as_json, blocking};
use crate::shared::Server;
use crate::store::{Db, cluster_facts, problems};
use crate::{details, overview};

const PAGE: &str = include_str!("page/index.html");
const STYLE: &str = include_str!("page/style.css");
const SCRIPT: &str = include_str!("page/script.js");

/// Reading a large fleet takes time and memory, so only one request reads at a time.
static READ_PERMIT: Semaphore = Semaphore::const_new(1);

pub fn routes() -> Router<Arc<Server>> {
    Router::new()
        .route("/", get(page))
        .route("/machines", get(machines))
        .route("/machines/{name}", get(machine))
        .route("/metrics", get(metrics))
        .route("/healthz", get(health))
}

/// Serves the status page. Its content security policy allows only the page's own script and style.
async fn page() -> Response {
    let [style, script] =
        [STYLE, SCRIPT].map(|source| BASE64_STANDARD.encode(Sha256::digest(source)));
    let policy = format!(
        "default-src 'none'; connect-src 'self'; img-src data:; style-src 'sha256-{style}'; \
         script-src 'sha256-{script}'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    );
    let headers = [
        (header::CONTENT_TYPE, "text/html; charset=utf-8"),
        (header::CONTENT_SECURITY_POLICY, &policy),
        (header::CACHE_CONTROL, "no-cache"),
    ];
    let page = PAGE
        .replace("<!-- style -->", &format!("<style>{STYLE}</style>"))
        .replace(
            "<!-- script -->",
            &format!("<script type=\"module\">{SCRIPT}</script>"),
        );
    (headers, page).into_response()
}

async fn read(
    server: Arc<Server>,
    work: impl FnOnce(&Server, &Db) -> Result<Response> + Send + 'static,
) -> Result<Response> {
    let permit = READ_PERMIT.acquire().await?;
    blocking(move || {
        let _permit = permit;
        server.store.read(|db| work(&server, db))
    })
    .await
}

async fn machines(State(server): Shared) -> Answer {
    let answer = read(server, |server, db| {
        let mut problems = problems::every(db)?;
        problems.extend(server.store.is_failing().then(|| UNWRITABLE.to_owned()));
        let head = json!({ "cluster": server.fleet().cluster.name, "now": text::date(text::unix_now()), "problems": problems });
        Ok(as_json(&Overview {
            head,
            machines: overview::rows(db, &server.store.folder, text::unix_now())?,
        }))
    });
    Ok(answer.await?)
}

#[derive(serde::Serialize)]
struct Overview {
    #[serde(flatten)]
    head: serde_json::Value,
    machines: Vec<overview::Row>,
}

async fn machine(State(server): Shared, Path(name): Path<String>) -> Answer {
    let answer = read(server, move |server, db| {
        Ok(as_json(&details::of(db, &server.store.folder, &name)?))
    });
    answer
        .await
        .map_err(|error| Problem::new(StatusCode::NOT_FOUND, error))
}

async fn metrics(State(server): Shared) -> Answer {
    let content_type = [(header::CONTENT_TYPE, "text/plain; version=0.0.4")];
    Ok(read(server, move |server, db| {
        Ok((content_type, metrics::text(server, db)?).into_response())
    })
    .await?)
}

const UNWRITABLE: &str = "the state cannot be written; is its disk full?";

async fn health(State(server): Shared) -> Answer {
    server.store.read(cluster_facts::name)?;
    match server.store.is_failing() {
        true => Err(Problem::new(StatusCode::SERVICE_UNAVAILABLE, UNWRITABLE)),
        false => Ok("ok\n".into_response()),
    }
}
