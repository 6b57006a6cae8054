//! Whether a key is admitted for a machine. `decide` is the rule, and `enrol` applies it inside one
//! transaction, so that of many keys that race one at most is bound.

use std::net::IpAddr;

use anyhow::Result;

use super::store::events::{self, Kind};
use super::store::keys::{self, Key, Status};
use super::store::machines::{self, Record};
use super::store::{Db, standings};
use crate::text;

/// What a request has shown, under its machine's kind of admission.
pub enum Evidence {
    /// The machine's own addresses.
    Addresses(Vec<IpAddr>),
    Nothing,
    /// Or why it has not been proved.
    Tpm(Result<(), String>),
}

pub struct Claim {
    pub fingerprint: String,
    pub address: IpAddr,
    pub evidence: Evidence,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Decision {
    /// It was admitted before.
    Known,
    /// With how.
    Admit(String),
    /// With why.
    Wait(String),
    /// The machine has another key.
    Conflict,
    Refuse(String),
}

pub const UNPROVED: &str = "it has yet to prove its TPM";
pub const CONFLICT: &str =
    "the machine has enrolled with another key, which only reinstall forgets";

/// `history` is the claimed key's, for any machine.
fn decide(
    record: &Record,
    has_key: bool,
    history: Option<&Key>,
    claim: &Claim,
    now: i64,
) -> Decision {
    let (name, address) = (&record.listing.name, claim.address);
    let wait = |why: &str| Decision::Wait(why.to_owned());
    match (history.map(|key| key.status), &claim.evidence) {
        _ if record.listing.position.is_none() => {
            Decision::Refuse(format!("the cluster file no longer has {name}"))
        }
        _ if record.retired_at.is_some() => Decision::Refuse(format!("{name} is retired")),
        (Some(Status::Admitted), _) if history.is_some_and(|key| key.machine == record.id) => {
            Decision::Known
        }
        (Some(Status::Admitted), _) => {
            Decision::Refuse(format!("this key is another machine's, not {name}'s"))
        }
        _ if has_key => Decision::Conflict,
        // Or the old system, still running, would take the place of the new one.
        (Some(_), _) if record.reinstall(now).is_some() => {
            wait("the key was forgotten for a reinstall, which approving it would cancel")
        }
        (Some(_), _) => wait("the key was forgotten at a reinstall, a retirement or an edit"),
        _ if record.reinstall(now).is_some() && record.booted_at.is_none() => {
            wait("the machine is to be reinstalled, and has not booted from the network yet")
        }
        (None, Evidence::Nothing) => wait("its admission is by approval"),
        (None, Evidence::Tpm(Ok(()))) => Decision::Admit("by its TPM".to_owned()),
        (None, Evidence::Tpm(Err(why))) => wait(why),
        (None, Evidence::Addresses(own)) if own.is_empty() => {
            wait("the server cannot resolve the machine's domain, and it has no node_ip")
        }
        (None, Evidence::Addresses(own)) if !own.contains(&address) => Decision::Wait(format!(
            "it comes from {address}, and the machine's address is {}",
            own[0]
        )),
        (None, Evidence::Addresses(_)) if !record.is_open(now) => {
            wait("the day in which its address admits a key is over")
        }
        (None, Evidence::Addresses(_)) => Decision::Admit("by its address".to_owned()),
    }
}

pub fn enrol(db: &Db, machine: i64, claim: &Claim) -> Result<Decision> {
    let (record, known) = (machines::get(db, machine)?, keys::of(db, machine)?);
    let (fingerprint, address) = (&claim.fingerprint, claim.address.to_string());
    let has_key = known.iter().any(|key| key.status == Status::Admitted);
    let history = keys::history(db, fingerprint)?;
    let decision = decide(&record, has_key, history.as_ref(), claim, text::unix_now());
    let note = |why: &str| {
        let text = format!("the key {fingerprint} from {address} is not admitted: {why}");
        events::record(db, machine, Kind::Refusal, &text)
    };
    let wait = |why: &str| {
        let is_old_news = |key: &Key| key.fingerprint == *fingerprint && key.reason == why;
        if !known.iter().any(is_old_news) {
            note(why)?;
        }
        keys::keep_waiting(db, machine, fingerprint, &address, text::unix_now(), why)
    };
    match &decision {
        Decision::Known => Ok(()),
        Decision::Admit(how) => admit(db, record, fingerprint, &address, how),
        Decision::Wait(why) => wait(why),
        Decision::Conflict => wait(CONFLICT),
        Decision::Refuse(why) => note(why),
    }?;
    Ok(decision)
}

/// A machine with a key has a system on its disk, so any reinstall is over.
pub fn admit(
    db: &Db,
    mut record: Record,
    fingerprint: &str,
    address: &str,
    how: &str,
) -> Result<()> {
    keys::admit(db, record.id, fingerprint, address, how)?;
    let now = text::unix_now();
    let ending = record
        .reinstall(now)
        .map_or("", |_| "; that ends its reinstall");
    // Its installer's last report may have been lost.
    if record.reinstall(now).and(record.booted_at).is_some() {
        standings::forget(db, record.id)?;
    }
    let text = format!("the key {fingerprint} from {address} is admitted {how}{ending}");
    (record.is_installed, record.install_id) = (true, None);
    record.is_imported = false;
    (record.heard_at, record.problem) = (Some(now), None);
    machines::save(db, &record)?;
    events::record(db, record.id, Kind::Admission, &text)
}

/// The machine that this key speaks for, or why it speaks for none and whom that concerns.
pub fn holder(db: &Db, fingerprint: &str) -> Result<Result<Record, (i64, String)>> {
    let Some(key) = keys::history(db, fingerprint)? else {
        return Ok(Err((
            events::NO_MACHINE,
            "this key has not been admitted".to_owned(),
        )));
    };
    let record = machines::get(db, key.machine)?;
    let name = &record.listing.name;
    let why = match key.status {
        _ if record.retired_at.is_some() => format!("{name} is retired"),
        _ if record.listing.position.is_none() => format!("the cluster file no longer has {name}"),
        Status::Admitted => return Ok(Ok(record)),
        _ => format!("this key is no longer {name}'s"),
    };
    Ok(Err((record.id, why)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_admits_for_a_day_whichever_way_the_clock_goes() {
        let mut record = Record {
            opened_at: 1_000_000,
            install_id: Some("id".into()),
            booted_at: Some(1_000_000),
            ..Record::default()
        };
        record.listing.position = Some(0);
        let address = [192, 0, 2, 1].into();
        let claim = Claim {
            fingerprint: "ab".into(),
            address,
            evidence: Evidence::Addresses(vec![address]),
        };
        for (seconds, is_open) in [(0, true), (86_399, true), (86_400, false), (-3600, false)] {
            let now = record.opened_at + seconds;
            let decision = decide(&record, false, None, &claim, now);
            assert_eq!(matches!(decision, Decision::Admit(_)), is_open, "{seconds}");
            assert_eq!(record.reinstall(now).is_some(), is_open, "{seconds}");
        }
    }
}
