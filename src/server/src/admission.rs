//! Decides whether a key is admitted for a machine. `decide` holds the rules, and `enrol` applies
//! them inside one transaction, so that at most one of several racing keys is admitted.

use std::net::IpAddr;

use anyhow::{Result, ensure};

use glowplug_cluster::etcd_copy::EtcdEvent;
use glowplug_cluster::lifecycle::{Event, State};
use glowplug_cluster::protocol::HealthReport;

use super::store::events::{self, EventKind};
use super::store::keys::{self, Key, Status};
use super::store::machines::{self, FirstRun, Record};
use super::store::{Db, certificates, health_reports, media, node_status};

/// What a request offers as proof of the machine's identity.
pub enum Evidence {
    /// The machine's known addresses, under `admission: address`.
    Addresses(Vec<IpAddr>),
    Nothing,
    /// The token from the ISO that the machine's own BMC was given.
    Token(String),
    Tpm {
        /// The digest of the TPM that would admit the key, if one would.
        expected: Option<String>,
        /// The digest of the TPM that the node proved to have, or why the proof failed.
        proved: Result<String, String>,
    },
}

pub struct Claim {
    pub fingerprint: String,
    /// The name that the node gives itself.
    pub domain: String,
    pub address: IpAddr,
    pub evidence: Evidence,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Decision {
    /// The key is already admitted.
    Known,
    /// The key is admitted now. The text says how.
    Admit(String),
    /// The key stays pending. The text says why.
    Wait(String),
    /// The machine has another key.
    Conflict,
    Refuse(String),
}

pub const UNPROVED: &str = "it has yet to prove its TPM";
pub const CONFLICT: &str = "the machine has enrolled with another key";
const BY_APPROVAL: &str = "it needs your approval";

/// `history` is the claimed key's row as an admitted or former key, for any machine.
fn decide(record: &Record, history: Option<&Key>, claim: &Claim, now: i64) -> Decision {
    let (name, address, state) = (&record.listing.name, claim.address, record.state(now));
    let wait = |reason: &str| Decision::Wait(reason.to_owned());
    let admitted = history.filter(|key| key.status == Status::Admitted);
    match (&state, admitted) {
        _ if !record.is_listed() => {
            return Decision::Refuse(format!("the cluster file no longer has {name}"));
        }
        (State::Retired { .. }, _) => return Decision::Refuse(format!("{name} is retired")),
        (_, Some(key)) if key.machine != record.id => {
            return Decision::Refuse(format!(
                "this key belongs to another machine, not to {name}"
            ));
        }
        (_, Some(key)) if key.domain != claim.domain => {
            return Decision::Refuse(format!(
                "this key was admitted as {}; to give it the new domain, run glowplug-server approve {name} --key {}",
                key.domain, key.fingerprint
            ));
        }
        (_, Some(_)) => return Decision::Known,
        (State::Enrolled, None) => return Decision::Conflict,
        // Otherwise the old system, which is still running, would take the place of the new one.
        (State::Reinstalling(_), None) if history.is_some() => {
            return wait("the key was forgotten for a reinstall, which approving it would cancel");
        }
        _ if history.is_some() => {
            return wait("the key was forgotten at a reinstall or a retirement");
        }
        (State::Reinstalling(order), None) if order.booted_at.is_none() => {
            return wait(
                "the machine is to be reinstalled, and has not booted from the network yet",
            );
        }
        _ => {}
    }
    match &claim.evidence {
        Evidence::Nothing => wait(BY_APPROVAL),
        Evidence::Token(_) => Decision::Admit("by the token in its ISO".to_owned()),
        Evidence::Tpm { expected, proved } => match (expected, proved) {
            (Some(expected), Ok(proved)) if expected == proved => {
                Decision::Admit("by its TPM".to_owned())
            }
            (_, Err(reason)) if expected.is_some() || reason == UNPROVED => wait(reason),
            _ => wait(BY_APPROVAL),
        },
        Evidence::Addresses(known) if known.is_empty() => {
            wait("the server cannot resolve the machine's domain, and it has no node_ip")
        }
        Evidence::Addresses(known) if !known.contains(&address) => {
            Decision::Wait(format!("it {}", describe_other_source(address, known)))
        }
        Evidence::Addresses(_) if state.window().is_none() => {
            wait("the 24-hour window for enrolment by address is closed")
        }
        Evidence::Addresses(_) => Decision::Admit("by its address".to_owned()),
    }
}

/// Says that a key comes from none of its machine's addresses, of which there must be at least one.
/// The caller supplies the subject of the sentence.
pub fn describe_other_source(source: IpAddr, known: &[IpAddr]) -> String {
    let same_family = (known.iter()).find(|address| address.is_ipv4() == source.is_ipv4());
    let advice = match same_family {
        Some(_) => "",
        None => "; server_address must be reachable in that address family",
    };
    let address = same_family.unwrap_or(&known[0]);
    format!("comes from {source}, and the machine's address is {address}{advice}")
}

pub fn enrol(db: &Db, machine: i64, claim: &Claim, now: i64) -> Result<Decision> {
    let (record, fingerprint) = (machines::get(db, machine)?, &claim.fingerprint);
    if let Evidence::Token(token) = &claim.evidence {
        ensure!(
            media::is_token_of(db, machine, token, now)?,
            "the token has just been used"
        );
    }
    let known = keys::of(db, machine)?;
    let earlier = known
        .into_iter()
        .find(|key| key.fingerprint == *fingerprint);
    let decision = decide(
        &record,
        keys::history(db, fingerprint)?.as_ref(),
        claim,
        now,
    );
    let proved_tpm = match &claim.evidence {
        Evidence::Tpm { proved, .. } => proved.clone().ok(),
        _ => None,
    };
    let key = |reason: &str| Key {
        machine,
        fingerprint: fingerprint.clone(),
        status: Status::Pending,
        address: claim.address.to_string(),
        at: Some(now),
        reason: reason.to_owned(),
        domain: claim.domain.clone(),
        is_controller: record.listing.is_controller,
        tpm: (proved_tpm.clone()).or(earlier.as_ref().and_then(|key| key.tpm.clone())),
    };
    let record_refusal = |reason: &str| {
        let text = format!(
            "the key {fingerprint} from {} is not admitted: {reason}",
            claim.address
        );
        events::record(db, machine, EventKind::Refusal, &text)
    };
    let wait = |reason: &str| {
        if earlier.as_ref().is_none_or(|key| key.reason != reason) {
            record_refusal(reason)?;
        }
        keys::record_pending(db, &key(reason))
    };
    match &decision {
        Decision::Known => Ok(()),
        Decision::Admit(how) => admit(db, &key(how), now),
        Decision::Wait(reason) => wait(reason),
        Decision::Conflict => wait(CONFLICT),
        Decision::Refuse(reason) => record_refusal(reason),
    }?;
    Ok(decision)
}

/// Makes `key` the machine's only key. The key's `reason` says how it was admitted. A machine with
/// a key has a system on its disk, so this ends any reinstall.
pub fn admit(db: &Db, key: &Key, now: i64) -> Result<()> {
    let (machine, Key { fingerprint, .. }) = (key.machine, key);
    let was_admitted =
        keys::history(db, fingerprint)?.is_some_and(|earlier| earlier.machine == machine);
    let replaced = keys::forget(db, machine)?;
    media::void_token(db, machine)?;
    if was_admitted && replaced.is_none() {
        certificates::mark_current_again(db, machine)?;
        node_status::end_install(db, machine, true)?;
    } else if !was_admitted {
        // A new key means that the machine has a new disk.
        certificates::mark_superseded(db, machine)?;
        machines::change(db, machine, |record| record.first_run = FirstRun::Awaited)?;
        if keys::of(db, machine)?
            .iter()
            .any(|earlier| earlier.status == Status::Former)
        {
            machines::apply_to_etcd(db, machine, EtcdEvent::DiskReplaced)?;
        }
    }
    keys::admit(
        db,
        &Key {
            at: Some(now),
            ..key.clone()
        },
    )?;
    let (before, _) = machines::apply(db, machine, Event::KeyAdmitted, now)?;
    if before.is_imported() {
        machines::apply_to_etcd(db, machine, EtcdEvent::DiskReplaced)?;
    }
    if key.is_controller {
        machines::apply_to_etcd(db, machine, EtcdEvent::MayRun)?;
    }
    node_status::set_identity(db, machine, &key.domain, key.is_controller)?;
    // What the machine's previous system reported no longer holds.
    health_reports::set(db, machine, Some(&HealthReport::default()))?;
    machines::change(db, machine, |record| {
        (record.heard_at, record.problem) = (Some(now), None);
        record.tpm.clone_from(&key.tpm);
    })?;
    let ending = match before {
        State::Reinstalling(_) => "; that ends its reinstall",
        _ => "",
    };
    let (address, how) = (&key.address, &key.reason);
    let text = format!("the key {fingerprint} from {address} is admitted {how}{ending}");
    events::record(db, machine, EventKind::Admission, &text)
}

/// An admitted key, and the machine that it belongs to.
pub struct Holder {
    pub record: Record,
    pub key: Key,
}

/// Returns the key's holder. If there is none, returns the id of the machine concerned and the
/// reason.
pub fn holder(db: &Db, fingerprint: &str) -> Result<Result<Holder, (i64, String)>> {
    let Some(key) = keys::history(db, fingerprint)? else {
        let reason = "this key has not been admitted".to_owned();
        return Ok(Err((events::NO_MACHINE, reason)));
    };
    let record = machines::get(db, key.machine)?;
    let name = &record.listing.name;
    let reason = match key.status {
        _ if record.is_retired() => format!("{name} is retired"),
        _ if !record.is_listed() => format!("the cluster file no longer has {name}"),
        Status::Admitted => return Ok(Ok(Holder { record, key })),
        _ => format!("this key is no longer admitted for {name}"),
    };
    Ok(Err((record.id, reason)))
}
