//! The route by which a machine asks for its key to be admitted.

use axum::Extension;
use axum::body::Bytes;
use axum::extract::State;
use axum::http::StatusCode;

use super::answer::{Answer, Peer, Problem, Shared, as_json, fingerprint, parse, refuse};
use crate::pki::server::protocol::{Enrolment, TpmStep, Verdict};
use crate::provision::cluster_file::served::Admission;
use crate::server::admission::{self, CONFLICT, Claim, Decision, Evidence, UNPROVED};
use crate::server::overview;
use crate::server::store::events::NO_MACHINE;
use crate::text;

pub async fn enrol(State(server): Shared, Extension(peer): Extension<Peer>, body: Bytes) -> Answer {
    let (key, asked, fleet) = (
        fingerprint(&peer)?,
        parse::<Enrolment>(&body)?,
        server.fleet(),
    );
    let Some((machine, id)) = fleet.with_domain(&asked.node_name) else {
        let why = format!(
            "the cluster file has no machine with the domain {}",
            text::excerpt(&asked.node_name)
        );
        return Err(refuse(&server, &peer, NO_MACHINE, why).await);
    };
    if server
        .store
        .read(|db| admission::holder(db, key))?
        .is_ok_and(|own| own.id == id)
    {
        return Ok(as_json(&Verdict::Enrolled));
    }
    if !server.allows(peer.address) {
        return Err(Problem::too_often());
    }
    let mut tpm_ek_sha256 = None;
    let evidence = match (&machine.admission, asked.tpm) {
        (Admission::Approve, _) => Evidence::Nothing,
        (Admission::Address, _) => Evidence::Addresses(match &machine.node_ips[..] {
            own @ [_, ..] => own.to_vec(),
            [] => server.resolver.addresses(&machine.member.domain).await,
        }),
        (Admission::Tpm(wanted), None) => {
            tpm_ek_sha256 = Some(wanted.clone());
            Evidence::Tpm(Err(UNPROVED.to_owned()))
        }
        (
            Admission::Tpm(wanted),
            Some(TpmStep::Keys {
                endorsement,
                attestation,
            }),
        ) => {
            match server
                .challenges
                .open(id, key, wanted, &endorsement, &attestation)
            {
                Ok(challenge) => return Ok(as_json(&challenge)),
                Err(error) => Evidence::Tpm(Err(text::excerpt(&error.to_string()))),
            }
        }
        (Admission::Tpm(wanted), Some(TpmStep::Proof(proof))) => {
            let closed = server.challenges.close(id, key, wanted, &proof);
            Evidence::Tpm(closed.map_err(|error| error.to_string()))
        }
        (Admission::Tpm(_), Some(TpmStep::Failure(cause))) => {
            Evidence::Tpm(Err(text::shorten(&cause, 300)))
        }
    };
    let claim = Claim {
        fingerprint: key.to_owned(),
        address: peer.address,
        evidence,
    };
    let name = &machine.member.name;
    let (reason, arguments) = match server
        .store
        .write(move |db| admission::enrol(db, id, &claim))
        .await?
    {
        Decision::Known | Decision::Admit(_) => return Ok(as_json(&Verdict::Enrolled)),
        Decision::Refuse(why) => return Err(Problem::new(StatusCode::FORBIDDEN, why)),
        Decision::Wait(why) => (why, overview::approval(name, key)),
        Decision::Conflict => {
            tpm_ek_sha256 = None;
            (CONFLICT.to_owned(), format!("show {name}"))
        }
    };
    Ok(as_json(&Verdict::Pending {
        reason,
        command: server.store.folder.command(&arguments),
        tpm_ek_sha256,
    }))
}
