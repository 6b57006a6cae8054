//! The TLS port: the routes that an admitted key may use.

use std::net::IpAddr;
use std::sync::Arc;

use anyhow::{Context, Result};
use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, Path, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Router};
use base64::prelude::*;
use serde::Deserialize;
use serde_json::json;

use glowplug_agent::issuer::settings::Purpose;
use glowplug_base::text;
use glowplug_cluster::kube::control_plane::{ENCRYPTION_KEY, Encryption};
use glowplug_cluster::protocol::{self, ETCD_LABEL, RunReport, StoredSecret};
use glowplug_provision::cluster_file::Machine;

use super::reporter::reporter;
use super::response::{
    Answer, Peer, Problem, Shared, as_json, blocking, fingerprint, parse, refuse,
};
use super::{diagnostics, enrolment, polls, snapshots};
use crate::admission::{self, Holder};
use crate::fleet::Fleet;
use crate::rotation::keyring;
use crate::shared::Server;
use crate::signing::Signer;
use crate::signing::csr::Csr;
use crate::signing::policy::{self, Entitlement, Requester};
use crate::store::certificates::{self, MAX_CERTIFICATES, Signed};
use crate::store::events::{self, EventKind};
use crate::store::keys::Key;
use crate::store::{cluster_facts, machines, node_status, stored_secrets};
use crate::{reports, resolver};

const MAX_BODY_BYTES: usize = 32 << 10;

pub fn routes() -> Router<Arc<Server>> {
    Router::new()
        .route(protocol::ENROL_PATH, post(enrolment::enrol))
        .route(
            protocol::AWAIT_APPROVAL_PATH,
            post(enrolment::await_approval),
        )
        .route(protocol::INFO_PATH, post(info))
        .route(protocol::SIGN_PATH, post(sign))
        .route(&format!("{}{{name}}", protocol::SECRETS_PATH), get(secret))
        .route(
            &format!("{}{{name}}", protocol::STORED_SECRETS_PATH),
            get(stored_secret),
        )
        .route(protocol::RUN_PATH, post(run))
        .route(protocol::POLL_PATH, post(polls::poll))
        .route(glowplug_cluster::turn::PATH, get(polls::turn))
        .route(protocol::DIAGNOSTICS_PATH, post(diagnostics::exchange))
        .route(
            &format!(
                "{}{{transfer}}/{{offset}}/{{size}}",
                protocol::SNAPSHOT_PATH
            ),
            get(snapshots::send).put(snapshots::receive),
        )
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
}

/// The body of a request to cfssl's API. Its `subject`, `profile` and other fields are ignored.
#[derive(Deserialize)]
struct CfsslRequest {
    certificate_request: Option<String>,
    hosts: Option<Vec<String>>,
    label: Option<String>,
}

/// Returns the client's admitted key, and the machine that the key belongs to.
async fn admitted<'a>(
    server: &Server,
    fleet: &'a Fleet,
    peer: &Peer,
) -> Result<(&'a Machine, Key), Problem> {
    let fingerprint = fingerprint(peer)?;
    match server.store.read(|db| admission::holder(db, fingerprint))? {
        Ok(Holder { record, key }) => {
            let (machine, _) = (fleet.with_id(record.id))
                .context("the cluster file is being reloaded; try again")?;
            Ok((machine, key))
        }
        Err((machine, reason)) => Err(refuse(server, peer, machine, reason).await),
    }
}

fn purpose(call: &CfsslRequest, machine: &Machine, key: &Key) -> Result<Purpose> {
    match call.label.as_deref().unwrap_or_default() {
        "" => Ok(Purpose::Cluster),
        ETCD_LABEL if key.is_controller => Ok(Purpose::Etcd),
        ETCD_LABEL => anyhow::bail!(
            "{} is a worker, and may not use etcd's CA",
            machine.member.name
        ),
        other => anyhow::bail!(
            "the label {:?} is unknown; give no label, or {ETCD_LABEL}",
            text::excerpt(other)
        ),
    }
}

fn certificate(pem: &str) -> Response {
    as_json(
        &json!({ "success": true, "result": { "certificate": pem }, "errors": [], "messages": [] }),
    )
}

/// Runs `work` on the signer. A failure becomes a 424, because a node reads the body of that status
/// and then retries.
async fn call_signer(
    signer: Arc<Signer>,
    work: impl FnOnce(&Signer) -> Result<String> + Send + 'static,
) -> Result<String, Problem> {
    let answer = match *signer {
        Signer::Own(_) => work(&signer),
        Signer::Upstream(_) => blocking(move || work(&signer)).await,
    };
    answer.map_err(|error| {
        Problem::new(
            StatusCode::FAILED_DEPENDENCY,
            error.context("the server's signer"),
        )
    })
}

async fn info(State(server): Shared, Extension(peer): Extension<Peer>, body: Bytes) -> Answer {
    let fleet = server.fleet();
    let (machine, key) = admitted(&server, &fleet, &peer).await?;
    let id = key.machine;
    match purpose(&parse(&body)?, machine, &key) {
        Ok(purpose) => Ok(certificate(
            &call_signer(fleet.signer(purpose), Signer::bundle).await?,
        )),
        Err(reason) => Err(refuse(&server, &peer, id, reason).await),
    }
}

/// Returns the machine's `node_ip` addresses. If it has none, or still runs without one, the result
/// also has the addresses of its domain and the sources of its latest requests, except those that
/// belong to another machine or to a Service.
async fn listed_addresses(
    server: &Server,
    fleet: &Fleet,
    (machine, key): (&Machine, &Key),
    entitlement: &Entitlement,
    from: IpAddr,
) -> Vec<IpAddr> {
    let mut discovered = Vec::new();
    if machine.node_ips.is_empty() || entitlement.finds_its_address {
        discovered = server.resolver.addresses(&key.domain).await;
        let services = &fleet.cluster.node.networks.services;
        let mut sources = server.recent_sources.record(key, from);
        sources.retain(|source| {
            !source.is_loopback() && !services.iter().any(|range| range.contains(source))
        });
        discovered.extend(sources);
        discovered.retain(|address| !fleet.fixed_addresses.contains(address));
    }
    [machine.node_ips.clone(), discovered].concat()
}

async fn sign(State(server): Shared, Extension(peer): Extension<Peer>, body: Bytes) -> Answer {
    let fleet = server.fleet();
    let (machine, key) = admitted(&server, &fleet, &peer).await?;
    let id = key.machine;
    let call: CfsslRequest = parse(&body)?;
    let mut entitlement =
        (server.store).read(|db| Entitlement::read(db, &key, text::unix_now()))?;
    let checked = async {
        let purpose = purpose(&call, machine, &key)?;
        let csr = Csr::parse(call.certificate_request.as_deref().unwrap_or_default())?;
        let asked = policy::requested_names(&csr, call.hosts.as_deref().unwrap_or_default());
        let listed =
            listed_addresses(&server, &fleet, (machine, &key), &entitlement, peer.address).await;
        let unresolved = entitlement.unresolved.iter().cloned().collect();
        let resolved = resolver::addresses_of_all(&server.resolver, unresolved).await;
        (entitlement.reserved).extend(resolved.iter().flatten().map(ToString::to_string));
        entitlement
            .serving_names
            .extend(fleet.former_api_names.iter().cloned());
        let requester = Requester {
            machine,
            key: &key,
            entitlement: &entitlement,
            listed_addresses: &listed,
        };
        let request = policy::grant(&fleet.cluster, &requester, purpose, &csr, asked)?;
        anyhow::Ok((purpose, request, csr))
    };
    let (purpose, request, csr) = match checked.await {
        Ok(granted) => granted,
        Err(reason) => return Err(refuse(&server, &peer, id, reason).await),
    };
    let lifetime = fleet.certificate_lifetime;
    let chain = call_signer(fleet.signer(purpose), move |signer| {
        signer.sign(&request, &csr, lifetime)
    })
    .await?;
    let (signed, key) = (Signed::read(&chain)?, key.fingerprint);
    // The certificate is returned only after it is recorded, and only if the machine has not been
    // retired in the meantime.
    let recorded = server
        .store
        .write(move |db| match admission::holder(db, &key)? {
            Err((_, reason)) => Ok(Err(reason)),
            Ok(_) if !certificates::has_room(db, id)? => Ok(Err(format!(
                "the machine holds {MAX_CERTIFICATES} certificates already"
            ))),
            Ok(Holder { mut record, .. }) => {
                record.heard_at = Some(text::unix_now());
                machines::save(db, &record)?;
                certificates::record(db, id, &signed).map(Ok)
            }
        });
    match recorded.await? {
        Ok(()) => Ok(certificate(&chain)),
        Err(reason) => Err(refuse(&server, &peer, id, reason).await),
    }
}

async fn secret(
    State(server): Shared,
    Extension(peer): Extension<Peer>,
    Path(name): Path<String>,
) -> Answer {
    let fleet = server.fleet();
    let (machine, key) = admitted(&server, &fleet, &peer).await?;
    let id = key.machine;
    // An edit that turns encryption off does not take the key from a controller that still uses it.
    let status = server.store.read(|db| node_status::get(db, id))?;
    let encrypts = status.is_some_and(|status| status.facts().encryption != Encryption::Off);
    let controller = fleet.cluster.node.controller.as_ref();
    let is_needed = controller
        .is_some_and(|controller| controller.plane.secret_names().contains(&name.as_str()))
        || (encrypts && name == ENCRYPTION_KEY);
    if !key.is_controller || !is_needed {
        let reason = format!(
            "{} may not have the secret {}",
            machine.member.name,
            text::excerpt(&name)
        );
        return Err(refuse(&server, &peer, id, reason).await);
    }
    let secret = server.store.write(move |db| {
        events::record(db, id, EventKind::Secret, &format!("fetched {name}"))?;
        cluster_facts::change(db, |facts| facts.has_sent_secrets = true)?;
        keyring::controller_secret(db, &name)
    });
    Ok(secret.await?.into_response())
}

async fn stored_secret(
    State(server): Shared,
    Extension(peer): Extension<Peer>,
    Path(name): Path<String>,
) -> Answer {
    let fleet = server.fleet();
    let (machine, key) = admitted(&server, &fleet, &peer).await?;
    let id = key.machine;
    let status = server.store.read(|db| node_status::get(db, id))?;
    // A worker that the file turns into a controller is not one until it is reinstalled.
    let is_named = status.is_some_and(|status| status.wanted.secrets.contains_key(&name))
        && (key.is_controller || !machine.is_controller);
    if !is_named {
        let (name, machine) = (text::excerpt(&name), &machine.member.name);
        let reason = format!("the cluster file does not name the secret {name} for {machine}");
        return Err(refuse(&server, &peer, id, reason).await);
    }
    let Some((version, contents)) = server.store.read(|db| stored_secrets::get(db, &name))? else {
        let reason = format!("it is not stored; run glowplug-server secret set {name}");
        return Err(Problem::not_found(&reason));
    };
    let event = format!("fetched the secret {name}");
    let recorded =
        (server.store).write(move |db| events::record(db, id, EventKind::Secret, &event));
    recorded.await?;
    Ok(as_json(&StoredSecret {
        version,
        contents: BASE64_STANDARD.encode(contents),
    }))
}

async fn run(State(server): Shared, Extension(peer): Extension<Peer>, body: Bytes) -> Answer {
    let fleet = server.fleet();
    let (_, key) = reporter(&server, &fleet, &peer)?;
    let run: RunReport = parse(&body)?;
    let stored =
        (server.store).write(move |db| reports::record_run(db, key.machine, run, text::unix_now()));
    stored.await?;
    Ok(StatusCode::NO_CONTENT.into_response())
}
