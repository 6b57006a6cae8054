//! The admin port: the status page and its data, /metrics and /healthz. No route here changes
//! anything.

use std::sync::Arc;

use anyhow::Result;
use axum::Router;
use axum::extract::{Path, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use serde_json::json;
use tokio::sync::Semaphore;

use glowplug_base::text;

use super::response::{Answer, Problem, Shared, as_json, blocking};
use super::{metrics, page};
use crate::details;
use crate::overview::Overview;
use crate::shared::Server;
use crate::store::{Db, problems};

/// Reading a large fleet takes time and memory, so only one request reads at a time.
static READ_PERMIT: Semaphore = Semaphore::const_new(1);

pub fn routes() -> Router<Arc<Server>> {
    Router::new()
        .route("/", get(page::index))
        .route("/page/{name}", get(page::file))
        .route("/machines", get(machines))
        .route("/machines/{name}", get(machine))
        .route("/metrics", get(metrics))
        .route("/healthz", get(health))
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
        problems.extend(server.state_problem());
        let head = json!({ "cluster": server.fleet().cluster.name, "now": text::date(text::unix_now()), "problems": problems });
        Ok(as_json(&PageData {
            head,
            overview: Overview::read(db, &server.store.folder, text::unix_now())?,
        }))
    });
    Ok(answer.await?)
}

#[derive(serde::Serialize)]
struct PageData {
    #[serde(flatten)]
    head: serde_json::Value,
    #[serde(flatten)]
    overview: Overview,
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

async fn health(State(server): Shared) -> Answer {
    match blocking(move || Ok(server.state_problem())).await? {
        Some(problem) => Err(Problem::new(StatusCode::SERVICE_UNAVAILABLE, problem)),
        None => Ok("ok\n".into_response()),
    }
}
