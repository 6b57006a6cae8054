//! The routes by which a machine asks for its key to be admitted, and waits for that.

use std::time::Duration;

use anyhow::{Result, ensure};
use axum::Extension;
use axum::body::Bytes;
use axum::extract::State;
use axum::http::StatusCode;

use glowplug_base::text;
use glowplug_cluster::protocol::{AwaitApproval, Enrolment, EnrolmentResponse, TpmStep};
use glowplug_provision::cluster_file::served::Admission;

use super::response::{Answer, Peer, Problem, Shared, as_json, fingerprint, parse, refuse};
use crate::admission::{self, CONFLICT, Claim, Decision, Evidence, UNPROVED};
use crate::overview;
use crate::shared::Server;
use crate::store::events::NO_MACHINE;
use crate::store::keys::{self, Key};
use crate::store::{machines, media};

const MAX_APPROVAL_WAIT: Duration = Duration::from_secs(5);

/// Whether the key is admitted with this domain. A machine keeps the domain that it was admitted
/// with, whatever the cluster file says now.
fn is_enrolled(server: &Server, fingerprint: &str, node_name: &str) -> Result<bool> {
    let holder = server.store.read(|db| admission::holder(db, fingerprint))?;
    Ok(holder.is_ok_and(|holder| holder.key.domain == node_name))
}

pub async fn await_approval(
    State(server): Shared,
    Extension(peer): Extension<Peer>,
    body: Bytes,
) -> Answer {
    let (fingerprint, request) = (fingerprint(&peer)?, parse::<AwaitApproval>(&body)?);
    let limit = Duration::from_millis(request.milliseconds).min(MAX_APPROVAL_WAIT);
    let deadline = tokio::time::Instant::now() + limit;
    let mut events = server.new_events.subscribe();
    while !is_enrolled(&server, fingerprint, &request.node_name)? {
        if (tokio::time::timeout_at(deadline, events.changed()).await).is_err() {
            return Ok(as_json(&false));
        }
    }
    Ok(as_json(&true))
}

pub async fn enrol(State(server): Shared, Extension(peer): Extension<Peer>, body: Bytes) -> Answer {
    let (fingerprint, fleet) = (fingerprint(&peer)?, server.fleet());
    let enrolment: Enrolment = parse(&body)?;
    if is_enrolled(&server, fingerprint, &enrolment.node_name)? {
        return Ok(as_json(&EnrolmentResponse::Enrolled));
    }
    let Some((machine, id)) = fleet.with_domain(&enrolment.node_name) else {
        let reason = format!(
            "the cluster file has no machine with the domain {}",
            text::excerpt(&enrolment.node_name)
        );
        return Err(refuse(&server, &peer, NO_MACHINE, reason).await);
    };
    if !server.allows(peer.address) {
        return Err(Problem::too_many_requests());
    }
    // A token does not stand in for a TPM that the cluster file names.
    let mut token = (enrolment.token).filter(|_| !matches!(machine.admission, Admission::Tpm(_)));
    if let Some(offered) = &token
        && !(server.store).read(|db| media::is_token_of(db, id, offered, text::unix_now()))?
    {
        token = None;
    }
    // Under `approve`, the address decides whether `approve --all` admits the key.
    let needs_addresses = match machine.admission {
        _ if token.is_some() => false,
        Admission::Address => true,
        Admission::Approve => enrolment.can_change_source,
        Admission::Tpm(_) => false,
    };
    let addresses = match &machine.node_ips[..] {
        _ if !needs_addresses => Vec::new(),
        [] => server.resolver.addresses(&machine.member.domain).await,
        fixed => fixed.to_vec(),
    };
    if enrolment.can_change_source && !addresses.is_empty() && !addresses.contains(&peer.address) {
        return Ok(as_json(&EnrolmentResponse::OtherSource { addresses }));
    }
    let (remembered_tpm, has_proved) = server.store.read(|db| {
        let has_proved = |key: &Key| key.fingerprint == fingerprint && key.tpm.is_some();
        Ok((
            machines::get(db, id)?.tpm,
            keys::of(db, id)?.iter().any(has_proved),
        ))
    })?;
    let expected = match &machine.admission {
        Admission::Tpm(digest) => Some(digest.clone()),
        Admission::Approve => remembered_tpm,
        Admission::Address => None,
    };
    let mut needs_proof = false;
    let tpm = |proved| Evidence::Tpm {
        expected: expected.clone(),
        proved,
    };
    let evidence = match enrolment.tpm {
        _ if let Some(token) = token => Evidence::Token(token),
        _ if machine.admission == Admission::Address => Evidence::Addresses(addresses),
        None if expected.is_some() || (enrolment.has_tpm && !has_proved) => {
            needs_proof = true;
            tpm(Err(UNPROVED.to_owned()))
        }
        None => Evidence::Nothing,
        Some(TpmStep::Keys {
            endorsement,
            attestation,
        }) => {
            let (challenges, wanted) = (&server.challenges, expected.as_deref());
            match challenges.open(id, fingerprint, wanted, &endorsement, &attestation) {
                Ok(challenge) => return Ok(as_json(&challenge)),
                Err(error) => tpm(Err(text::excerpt(&error.to_string()))),
            }
        }
        Some(TpmStep::Proof(proof)) => {
            let closed = (server.challenges).close(id, fingerprint, expected.as_deref(), &proof);
            tpm(closed.map_err(|error| error.to_string()))
        }
        Some(TpmStep::Failure(cause)) => tpm(Err(text::shorten(&cause, 300))),
    };
    let claim = Claim {
        fingerprint: fingerprint.to_owned(),
        domain: enrolment.node_name,
        address: peer.address,
        evidence,
    };
    let (name, server_handle, checked_fleet) =
        (&machine.member.name, server.clone(), fleet.clone());
    let decision = server.store.write(move |db| {
        // The evidence was checked against that cluster file's `admission`, which may have changed.
        ensure!(
            server_handle.is_current(&checked_fleet),
            "the cluster file is being reloaded; try again"
        );
        admission::enrol(db, id, &claim, text::unix_now())
    });
    let (reason, arguments) = match decision.await? {
        Decision::Known | Decision::Admit(_) => return Ok(as_json(&EnrolmentResponse::Enrolled)),
        Decision::Refuse(reason) => return Err(Problem::new(StatusCode::FORBIDDEN, reason)),
        Decision::Wait(reason) => (reason, overview::approval(name, fingerprint)),
        Decision::Conflict => {
            needs_proof = false;
            (CONFLICT.to_owned(), format!("show {name}"))
        }
    };
    Ok(as_json(&EnrolmentResponse::Pending {
        reason,
        command: server.store.folder.command(&arguments),
        asks_for_tpm: needs_proof && expected.is_none(),
        tpm_ek_sha256: expected.filter(|_| needs_proof),
    }))
}
