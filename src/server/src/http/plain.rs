//! The plain HTTP port: Matchbox's routes, and installers' reports. No response here holds a
//! secret, unless its URL is secret too.

use std::sync::Arc;

use anyhow::anyhow;
use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, Path, State};
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::{get, post};
use axum::{Extension, Router};

use glowplug_base::text;
use glowplug_installer::install::report::{MAX_REPORT_BYTES, Report};
use glowplug_installer::os::provisioner::Config;

use super::boots::{self, CHAIN, Labels, label, mac_in, next_boot, stages};
use super::response::{Answer, Peer, Problem, Shared, parse};
use super::{files, media};
use crate::installs::{self, Next};
use crate::shared::Server;
use crate::store::unknown;

pub fn routes() -> Router<Arc<Server>> {
    Router::new()
        .route("/", get(async || "glowplug-server\n"))
        .route("/boot.ipxe", get(async || CHAIN))
        .route("/boot.ipxe.0", get(async || CHAIN))
        .route("/ipxe", get(boots::ipxe))
        .route("/arguments", get(boots::arguments))
        .route("/ignition", get(ignition))
        .route("/generic", get(generic))
        .route("/assets/{*path}", get(files::asset))
        .route("/media/{id}/glowplug.iso", get(media::iso))
        .route("/loaders/{name}", get(loader))
        .route("/report", post(report))
        .layer(DefaultBodyLimit::max(MAX_REPORT_BYTES))
}

fn config(server: &Server, labels: &Labels) -> Result<Config, Problem> {
    let (mac, fleet) = (mac_in(labels)?, server.fleet());
    let listed = fleet.with_mac(mac);
    let (machine, id) = listed.ok_or_else(|| {
        Problem::not_found("the cluster file has no machine with this MAC address")
    })?;
    // An installer fetches its configs after it boots, so the cluster file may have changed in
    // between.
    let plan = match next_boot(server, &fleet, id)? {
        Next::Installer(plan) => Some(plan),
        Next::Disk | Next::Wipe(_) => None,
        Next::Held { reason, .. } => return Err(anyhow!(reason).into()),
        Next::Later => return Err(anyhow!("the cluster file is being reloaded; try again").into()),
    };
    if label(labels, "os") != Some("installed") {
        // A live image gets its install id from this config.
        return Ok(stages(server, &fleet, machine, plan.as_ref())?.install_config);
    }
    if plan.is_some() && server.reports.allows(mac) {
        (server.store)
            .write_best_effort(move |db| installs::config_fetched(db, id, text::unix_now()));
    }
    Ok(stages(server, &fleet, machine, None)?.installed_config)
}

async fn ignition(State(server): Shared, labels: Labels) -> Answer {
    match config(&server, &labels)? {
        Config::Ignition(config) => Ok((
            [(header::CONTENT_TYPE, "application/json")],
            config.to_string(),
        )
            .into_response()),
        Config::Generic(_) => Err(Problem::not_found("this machine's config is at /generic")),
    }
}

async fn generic(State(server): Shared, labels: Labels) -> Answer {
    match config(&server, &labels)? {
        Config::Generic(text) => Ok(text.into_response()),
        Config::Ignition(_) => Err(Problem::not_found("this machine's config is at /ignition")),
    }
}

async fn loader(State(server): Shared, Path(name): Path<String>) -> Answer {
    let bytes = server
        .loaders
        .ipxe(&name)
        .ok_or_else(|| Problem::not_found("there is no such loader"))?;
    Ok(([(header::CONTENT_TYPE, "application/efi")], bytes).into_response())
}

async fn report(
    State(server): Shared,
    Extension(peer): Extension<Peer>,
    labels: Labels,
    body: Bytes,
) -> Answer {
    let mac = mac_in(&labels)?;
    if server.store.is_backlogged() || !server.allows(peer.address) || !server.reports.allows(mac) {
        return Err(Problem::too_many_requests());
    }
    let (report, id) = (
        parse::<Report>(&body)?.bounded(),
        server.fleet().with_mac(mac).map(|(_, id)| id),
    );
    let is_accepted = server.store.write(move |db| {
        if id.is_none() {
            unknown::record(db, &mac.to_string(), &peer.address.to_string())?;
        }
        installs::record_report(db, id, &mac.to_string(), report, text::unix_now())
    });
    match is_accepted.await? {
        true => Ok(StatusCode::NO_CONTENT.into_response()),
        false => Err(Problem::new(
            StatusCode::CONFLICT,
            "the server did not ask for this install",
        )),
    }
}
