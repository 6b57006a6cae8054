//! The TLS port: what an admitted key may do.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use anyhow::Result;
use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, Path, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Router};
use serde::Deserialize;
use serde_json::json;

use super::answer::{Answer, Peer, Problem, Shared, as_json, blocking, fingerprint, parse, refuse};
use super::reporter::reporter;
use super::{enrolment, polls};
use crate::kube::control_plane::{ENCRYPTION_KEY, SERVICE_ACCOUNT_KEY};
use crate::pki::leaf;
use crate::pki::secrets::encryption_key_digest;
use crate::pki::server::protocol::{self, ETCD_LABEL, Run};
use crate::pki::settings::Purpose;
use crate::provision::cluster_file::Machine;
use crate::server::admission;
use crate::server::fleet::{Fleet, Listed};
use crate::server::shared::Server;
use crate::server::signing::{Signer, csr::Csr, policy};
use crate::server::store::certificates::{self, MAX_CERTIFICATES, Signed};
use crate::server::store::events::{self, Kind};
use crate::server::store::{machines, standings, vault};
use crate::text;

const MAX_BODY_BYTES: usize = 32 << 10;

pub fn routes() -> Router<Arc<Server>> {
    Router::new()
        .route(protocol::ENROL_PATH, post(enrolment::enrol))
        .route(protocol::INFO_PATH, post(info))
        .route(protocol::SIGN_PATH, post(sign))
        .route(&format!("{}{{name}}", protocol::SECRETS_PATH), get(secret))
        .route(protocol::RUN_PATH, post(run))
        .route(protocol::POLL_PATH, post(polls::poll))
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
}

/// The body of cfssl's calls. Its `subject`, `profile` and the rest have no effect.
#[derive(Deserialize)]
struct Call {
    certificate_request: Option<String>,
    hosts: Option<Vec<String>>,
    label: Option<String>,
}

/// The machine whose key the peer has.
async fn admitted<'a>(
    server: &Server,
    fleet: &'a Fleet,
    peer: &Peer,
) -> Result<Listed<'a>, Problem> {
    let key = fingerprint(peer)?;
    match server.store.read(|db| admission::holder(db, key))? {
        Ok(record) => {
            let is_same = |(own, _): &Listed<'_>| {
                (&own.member.domain, own.is_controller)
                    == (&record.listing.domain, record.listing.is_controller)
            };
            let listed = fleet.with_id(record.id).filter(is_same);
            Ok(listed.ok_or_else(|| anyhow::anyhow!("the cluster file is being taken up"))?)
        }
        Err((machine, why)) => Err(refuse(server, peer, machine, why).await),
    }
}

fn purpose(call: &Call, machine: &Machine) -> Result<Purpose> {
    match call.label.as_deref().unwrap_or_default() {
        "" => Ok(Purpose::Cluster),
        ETCD_LABEL if machine.is_controller => Ok(Purpose::Etcd),
        ETCD_LABEL => anyhow::bail!(
            "{} is a worker, and gets nothing of etcd's",
            machine.member.name
        ),
        other => anyhow::bail!(
            "the label {:?} is unknown; give none, or {ETCD_LABEL}",
            text::excerpt(other)
        ),
    }
}

fn certificate(pem: &str) -> Response {
    as_json(
        &json!({ "success": true, "result": { "certificate": pem }, "errors": [], "messages": [] }),
    )
}

/// A failure gets a status whose body the node reads, and after which it tries again.
async fn ask(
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
    let (machine, id) = admitted(&server, &fleet, &peer).await?;
    match purpose(&parse(&body)?, machine) {
        Ok(purpose) => Ok(certificate(
            &ask(fleet.signer(purpose), Signer::bundle).await?,
        )),
        Err(why) => Err(refuse(&server, &peer, id, why).await),
    }
}

/// Its `node_ip`. Without one: what its domain resolves to, or where it asks from, unless that is
/// known to be another machine's or the API's.
async fn addresses(
    server: &Server,
    fleet: &Fleet,
    machine: &Machine,
    from: IpAddr,
    asked: &BTreeSet<String>,
) -> Vec<IpAddr> {
    if !machine.node_ips.is_empty() {
        return machine.node_ips.clone();
    }
    let mut own = server.resolver.addresses(&machine.member.domain).await;
    if !own.contains(&from) && asked.contains(&from.to_string()) && !from.is_loopback() {
        let mut is_taken = false;
        if let Some(controller) = &fleet.cluster.node.controller {
            let members = controller.members.iter().map(|member| &member.domain);
            for host in members.chain(&controller.plane.api_servers) {
                is_taken |= server.resolver.addresses(host).await.contains(&from);
            }
            is_taken |= controller
                .plane
                .service_cidrs
                .iter()
                .any(|own| own.contains(&from));
        }
        own.extend((!is_taken).then_some(from));
    }
    own.retain(|address| !fleet.fixed_addresses.contains(address));
    own
}

async fn sign(State(server): Shared, Extension(peer): Extension<Peer>, body: Bytes) -> Answer {
    let fleet = server.fleet();
    let (machine, id) = admitted(&server, &fleet, &peer).await?;
    let call: Call = parse(&body)?;
    let judged = async {
        let purpose = purpose(&call, machine)?;
        let csr = Csr::parse(call.certificate_request.as_deref().unwrap_or_default())?;
        let asked = policy::asked_names(&csr, call.hosts.as_deref().unwrap_or_default());
        let own = addresses(&server, &fleet, machine, peer.address, &asked).await;
        let request = policy::grant(&fleet.cluster, machine, &own, purpose, &csr, asked)?;
        anyhow::Ok((purpose, request, csr))
    };
    let (purpose, request, csr) = match judged.await {
        Ok(granted) => granted,
        Err(why) => return Err(refuse(&server, &peer, id, why).await),
    };
    let lifetime = fleet.certificate_lifetime;
    let chain = ask(fleet.signer(purpose), move |signer| {
        signer.sign(&request, &csr, lifetime)
    })
    .await?;
    let (signed, key) = (Signed::read(&chain)?, fingerprint(&peer)?.to_owned());
    // It is handed over only once it is on record, and only if no `retire` came in between.
    let recorded = server
        .store
        .write(move |db| match admission::holder(db, &key)? {
            Err((_, why)) => Ok(Err(why)),
            Ok(_) if !certificates::has_room(db, id)? => Ok(Err(format!(
                "the machine holds {MAX_CERTIFICATES} certificates already"
            ))),
            Ok(mut record) => {
                record.heard_at = Some(text::unix_now());
                machines::save(db, &record)?;
                certificates::record(db, id, &signed).map(Ok)
            }
        });
    match recorded.await? {
        Ok(()) => Ok(certificate(&chain)),
        Err(why) => Err(refuse(&server, &peer, id, why).await),
    }
}

async fn secret(
    State(server): Shared,
    Extension(peer): Extension<Peer>,
    Path(name): Path<String>,
) -> Answer {
    let fleet = server.fleet();
    let (machine, id) = admitted(&server, &fleet, &peer).await?;
    let controller = fleet
        .cluster
        .node
        .controller
        .as_ref()
        .filter(|_| machine.is_controller);
    if !controller.is_some_and(|own| own.plane.secret_names().contains(&name.as_str())) {
        let why = format!(
            "{} may not have the secret {}",
            machine.member.name,
            text::excerpt(&name)
        );
        return Err(refuse(&server, &peer, id, why).await);
    }
    let secret = server.store.write(move |db| {
        events::record(db, id, Kind::Secret, &format!("fetched {name}"))?;
        vault::set(db, vault::SECRETS_SENT, Some("yes"))?;
        vault::require(db, &name)
    });
    Ok(secret.await?.into_response())
}

async fn run(State(server): Shared, Extension(peer): Extension<Peer>, body: Bytes) -> Answer {
    let fleet = server.fleet();
    let (_, id) = reporter(&server, &fleet, &peer)?;
    let run: Run = parse(&body)?;
    let stored = server.store.write(move |db| {
        let own_key = leaf::key_digest(vault::require(db, SERVICE_ACCOUNT_KEY)?.as_bytes());
        let own_encryption_key = vault::get(db, ENCRYPTION_KEY)?.and_then(|own| encryption_key_digest(own.as_bytes()));
        let keys = [
            (SERVICE_ACCOUNT_KEY, run.signing_key, own_key),
            (ENCRYPTION_KEY, run.encryption_key, own_encryption_key),
        ];
        let other = keys.into_iter().find(|(_, theirs, ours)| theirs.is_some() && theirs != ours);
        let problem = match (run.error, other) {
            (Some(error), _) => Some(format!("glowplug node failed: {}", text::shorten(&error, 500))),
            (None, Some((name, ..))) => Some(format!(
                "its {name} is not the server's, which a new controller would get; see glowplug-server adopt"
            )),
            _ => None,
        };
        if let Some(standing) = run.standing {
            standings::hear(db, id, standing)?;
        }
        let renewed = (!run.renewed.is_empty()).then(|| format!("renewed {}", run.renewed.join(", ")));
        for text in renewed.iter().chain(&problem) {
            events::record(db, id, Kind::Node, text)?;
        }
        machines::change(db, id, |own| (own.problem, own.heard_at) = (problem, Some(text::unix_now())))
    });
    stored.await?;
    Ok(StatusCode::NO_CONTENT.into_response())
}
