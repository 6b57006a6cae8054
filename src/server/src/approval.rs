//! Lets an operator approve pending keys, either by machine name or all the unambiguous ones at
//! once.

use std::net::IpAddr;

use anyhow::{Context, Result, bail, ensure};

use glowplug_base::pki::pins;
use glowplug_cluster::lifecycle::State;

use super::admission::{self, UNPROVED};
use super::resolver;
use super::store::keys::{self, Key, Status};
use super::store::machines::{self, Record};
use super::store::{Db, events, node_status};

/// How long to wait for a TPM proof. A node normally sends it within seconds of its first request.
pub const PROOF_SECONDS: i64 = 300;

pub struct Approval {
    pub name: String,
    pub key: Key,
    pub ends_reinstall: bool,
    /// The fingerprint of the key that this one replaced.
    pub replaced: Option<String>,
}

/// Approves a key for the machine. Call this inside a transaction.
pub fn approve(db: &Db, record: &Record, fingerprint: Option<&str>, now: i64) -> Result<Approval> {
    let record = machines::get(db, record.id)?;
    let (name, known) = (&record.listing.name, keys::of(db, record.id)?);
    let named = fingerprint.map(pins::digest).transpose().with_context(|| {
        format!("--key takes the whole fingerprint, which `glowplug-server show {name}` prints")
    })?;
    ensure!(
        !record.is_retired(),
        "{name} is retired; only reinstall brings it back"
    );
    let chosen = choose(name, &known, named.as_deref(), now)?;
    let history = keys::history(db, &chosen.fingerprint)?;
    ensure!(
        history.is_none_or(|key| key.status != Status::Admitted || key.machine == record.id),
        "that key has since been admitted for another machine"
    );
    let key = Key {
        reason: "by approval".to_owned(),
        is_controller: record.listing.is_controller,
        // A pending key keeps the domain that it asked with, even if the file has changed since.
        domain: match chosen.status {
            Status::Pending => chosen.domain.clone(),
            _ => record.listing.domain.clone(),
        },
        ..chosen.clone()
    };
    let admitted = known.iter().find(|key| key.status == Status::Admitted);
    let replaced = admitted.filter(|old| old.fingerprint != key.fingerprint);
    let ends_reinstall = matches!(record.state(now), State::Reinstalling(_));
    let status = node_status::get(db, record.id)?;
    let is_as_listed = status.is_some_and(|status| *status.identity() == status.wanted.identity);
    // Approving an admitted key again changes nothing, so that a script can safely run twice.
    if chosen.status != Status::Admitted || !is_as_listed {
        events::command(db, record.id, &format!("approve --key {}", key.fingerprint))?;
        admission::admit(db, &key, now)?;
    }
    if chosen.status == Status::Admitted {
        node_status::accept_hardware(db, record.id)?;
    }
    Ok(Approval {
        name: name.clone(),
        replaced: replaced.map(|old| old.fingerprint.clone()),
        key,
        ends_reinstall,
    })
}

/// Chooses the key to approve. A key replaces another, or is admitted again after it was revoked,
/// only if the operator `named` it.
fn choose<'a>(name: &str, known: &'a [Key], named: Option<&str>, now: i64) -> Result<&'a Key> {
    let waiting: Vec<_> = known.iter().filter(|key| key.is_waiting(now)).collect();
    let line = |key: &&Key| format!("\n  {} from {}", key.fingerprint, key.address);
    let list: String = waiting.iter().map(line).collect();
    // A revoked key can be named without having asked, because its node asks only once a day.
    let can_be_named = |key: &&Key| key.status != Status::Pending || key.is_waiting(now);
    let named_key =
        (known.iter().filter(can_be_named)).find(|key| Some(&*key.fingerprint) == named);
    let admitted = known.iter().find(|key| key.status == Status::Admitted);
    match (named_key, named, admitted, &waiting[..]) {
        (Some(key), ..) => Ok(key),
        (_, None, Some(key), []) => bail!("{name} has the key {} already", key.fingerprint),
        (_, None, Some(key), _) => bail!(
            "{name} has the key {} already; to replace it, give the one that the machine shows with --key:{list}",
            key.fingerprint
        ),
        (.., []) => bail!("no key is pending for {name}; its node has not asked yet"),
        (_, Some(_), ..) => bail!("that key is not pending for {name}; these are:{list}"),
        (.., [key]) if key.status == Status::Former => bail!(
            "the pending key of {name} is one that was forgotten; to admit it again, give --key {}",
            key.fingerprint
        ),
        (.., [key]) => Ok(key),
        _ => bail!(
            "several keys are pending for {name}; give the one that the machine shows with --key:{list}"
        ),
    }
}

/// A machine without an admitted key, and the only key that claims it.
#[derive(Clone)]
pub struct Claimant {
    pub record: Record,
    pub key: Key,
}

#[derive(Default)]
pub struct Waiting {
    /// The keys that come from their machine's own address, which `approve --all` admits.
    pub approvable: Vec<Claimant>,
    /// For each other machine with a pending key, why that key must be approved by name.
    pub needs_review: Vec<String>,
}

/// Returns the machines that have a pending key and no admitted one. It may query DNS, so it must
/// not run inside a transaction.
pub fn waiting(db: &Db, now: i64) -> Result<Waiting> {
    let (keys, mut waiting) = (keys::by_machine(db)?, Waiting::default());
    let (mut claimants, mut fixed_addresses) = (Vec::new(), Vec::new());
    for record in machines::every(db)?.into_iter().filter(Record::is_listed) {
        let keys = keys.get(&record.id).map_or(&[][..], Vec::as_slice);
        match sole_claimant(&record, keys, now) {
            Ok(None) => {}
            Ok(Some(key)) => {
                let names = node_status::get(db, record.id)?.and_then(|status| status.wanted.names);
                fixed_addresses.push(names.map(|names| names.addresses).unwrap_or_default());
                claimants.push(Claimant {
                    record,
                    key: key.clone(),
                });
            }
            Err(reason) => {
                (waiting.needs_review).push(format!("{}: {reason}", record.listing.name))
            }
        }
    }
    let unfixed = (claimants.iter().zip(&fixed_addresses)).filter(|(_, fixed)| fixed.is_empty());
    let domains = unfixed.map(|(claimant, _)| claimant.record.listing.domain.clone());
    let mut resolved = resolver::resolve_all(domains.collect())?.into_iter();
    for (claimant, fixed) in claimants.into_iter().zip(fixed_addresses) {
        let addresses = match fixed.is_empty() {
            true => resolved.next().unwrap_or_default(),
            false => fixed,
        };
        let (name, from) = (&claimant.record.listing.name, &claimant.key.address);
        match from.parse::<IpAddr>() {
            Ok(source) if addresses.contains(&source) => waiting.approvable.push(claimant),
            Ok(source) if !addresses.is_empty() => waiting.needs_review.push(format!(
                "{name}: its key {}",
                admission::describe_other_source(source, &addresses)
            )),
            _ => waiting.needs_review.push(format!(
                "{name}: its domain does not resolve, and it has no node_ip to compare {from} with"
            )),
        }
    }
    Ok(waiting)
}

/// Returns the machine's only pending key, if it has one. An error says why the key must be
/// approved by name.
fn sole_claimant<'a>(
    record: &Record,
    keys: &'a [Key],
    now: i64,
) -> Result<Option<&'a Key>, String> {
    let waiting: Vec<_> = keys.iter().filter(|key| key.is_waiting(now)).collect();
    let reason = match (record.state(now), &waiting[..]) {
        (State::Enrolled | State::Retired { .. }, _) | (_, []) => return Ok(None),
        // The old system keeps asking until it is erased.
        (State::Reinstalling(order), [key])
            if order.booted_at.is_none() && key.status == Status::Former =>
        {
            return Ok(None);
        }
        (State::Reinstalling(order), _) if order.booted_at.is_none() => {
            "it is due for a reinstall, and has not booted from the network".to_owned()
        }
        (_, [key]) if key.reason == UNPROVED && key.at > Some(now - PROOF_SECONDS) => {
            return Ok(None);
        }
        (_, [_, _, ..]) => format!("{} keys claim it", waiting.len()),
        (_, [key]) if key.status == Status::Former => "its key was forgotten".to_owned(),
        (State::Imported | State::Occupied, _) => "this server has not installed it".to_owned(),
        _ if record.tpm.is_some() || record.listing.admission == "tpm" => {
            "its key has not proved the machine's TPM".to_owned()
        }
        (_, [key]) => return Ok(Some(key)),
    };
    Err(reason)
}

/// Admits those of `shown` that are still their machines' only claimants. Call this inside a
/// transaction.
pub fn approve_all(db: &Db, shown: &[Claimant], now: i64) -> Result<Vec<Approval>> {
    let mut approvals = Vec::new();
    for Claimant { record, key } in shown {
        let (present, keys) = (machines::get(db, record.id)?, keys::of(db, record.id)?);
        let sole = sole_claimant(&present, &keys, now).ok().flatten();
        let is_as_shown = present.listing == record.listing
            && sole.is_some_and(|pending| {
                (&pending.fingerprint, &pending.address) == (&key.fingerprint, &key.address)
            })
            && keys::history(db, &key.fingerprint)?.is_none();
        if is_as_shown {
            approvals.push(approve(db, &present, Some(&key.fingerprint), now)?);
        }
    }
    Ok(approvals)
}
