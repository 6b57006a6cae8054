//! What an operator does to one machine. Each runs inside a transaction.

use anyhow::{Context, Result, bail, ensure};

use super::admission;
use super::store::keys::{self, Key, Status};
use super::store::machines::{self, Record};
use super::store::{Db, certificates, events, installs, standings, vault};
use crate::pki::pins;
use crate::text;

/// Returns the key that was admitted, and whether that ended a reinstall.
pub fn approve(db: &Db, name: &str, fingerprint: Option<&str>) -> Result<(Key, bool)> {
    let (record, now) = (machines::listed(db, name)?, text::unix_now());
    let (name, known) = (record.listing.name.clone(), keys::of(db, record.id)?);
    let wanted = fingerprint.map(pins::digest).transpose().with_context(|| {
        format!("--key takes the whole fingerprint, which `glowplug-server show {name}` prints")
    })?;
    let is_wanted = |key: &&Key| wanted.as_ref().is_none_or(|own| *own == key.fingerprint);
    ensure!(
        record.retired_at.is_none(),
        "{name} is retired; only reinstall brings it back"
    );
    if let Some(own) = known.iter().find(|key| key.status == Status::Admitted) {
        // So that a script may run twice.
        ensure!(
            wanted.as_ref() == Some(&own.fingerprint),
            "{name} has the key {} already, which is never replaced; only reinstall forgets it",
            own.fingerprint
        );
        return Ok((own.clone(), false));
    }
    let waiting: Vec<_> = known.iter().filter(|key| key.is_waiting(now)).collect();
    let listed: String = waiting
        .iter()
        .map(|key| format!("\n  {} from {}", key.fingerprint, key.address))
        .collect();
    // A forgotten key that is named need not have asked, which it does only once a day.
    let is_offered =
        |key: &&Key| key.is_waiting(now) || (wanted.is_some() && key.status == Status::Former);
    let chosen: Vec<_> = known.iter().filter(is_offered).filter(is_wanted).collect();
    let key = match chosen[..] {
        [key] => key.clone(),
        [] if waiting.is_empty() => {
            bail!("no key is pending for {name}; its node has not asked yet")
        }
        [] => bail!("that key is not pending for {name}; these are:{listed}"),
        _ => bail!(
            "several keys are pending for {name}; give the one that the machine shows with --key:{listed}"
        ),
    };
    ensure!(
        wanted.is_some() || key.status != Status::Former,
        "the pending key is one that was forgotten; to admit it again, give --key {}",
        key.fingerprint
    );
    let history = keys::history(db, &key.fingerprint)?;
    ensure!(
        history.is_none_or(|own| own.status != Status::Admitted),
        "that key has since been admitted for another machine"
    );
    events::command(db, record.id, &format!("approve --key {}", key.fingerprint))?;
    let ends_reinstall = record.reinstall(now).is_some();
    admission::admit(db, record, &key.fingerprint, &key.address, "by approval")?;
    Ok((key, ends_reinstall))
}

/// The machine that an operator was asked about, if the cluster file has not changed it since.
fn still(db: &Db, shown: &Record) -> Result<Record> {
    let record = machines::listed(db, &shown.listing.name)?;
    ensure!(
        (record.id, &record.listing.mac) == (shown.id, &shown.listing.mac),
        "the cluster file has changed {} meanwhile; run the command again",
        shown.listing.name
    );
    Ok(record)
}

/// Returns the key that was forgotten.
pub fn reinstall(db: &Db, shown: &Record) -> Result<Option<Key>> {
    let record = Record {
        opened_at: text::unix_now(),
        install_id: Some(uuid::Uuid::new_v4().to_string()),
        retired_at: None,
        booted_at: None,
        problem: None,
        ..still(db, shown)?
    };
    if record.is_imported && record.listing.is_controller {
        check_etcd_can_spare(db, &record)?;
    }
    let forgotten = keys::forget(db, record.id)?;
    installs::forget_run(db, &record.listing.mac)?;
    machines::save(db, &record)?;
    events::command(db, record.id, "reinstall")?;
    Ok(forgotten)
}

/// For an imported machine, which has no key whose approval would do that.
pub fn cancel_reinstall(db: &Db, name: &str) -> Result<String> {
    let mut record = machines::listed(db, name)?;
    let name = record.listing.name.clone();
    ensure!(
        record.is_imported,
        "{name} is not as it was imported; approve its old key, or retire it"
    );
    (record.install_id, record.opened_at, record.booted_at) = (None, 0, None);
    installs::forget_run(db, &record.listing.mac)?;
    machines::save(db, &record)?;
    events::command(db, record.id, "reinstall --cancel").map(|()| name)
}

/// Nothing but the server's order keeps two controllers from being erased together.
fn check_etcd_can_spare(db: &Db, record: &Record) -> Result<()> {
    let (mut others, now) = (machines::every(db)?, text::unix_now());
    others.retain(|own| own.id != record.id && own.retired_at.is_none());
    others.retain(|own| own.listing.is_controller && own.listing.position.is_some());
    for other in &others {
        let (name, keys) = (&other.listing.name, keys::of(db, other.id)?);
        let has_key = keys.iter().any(|key| key.status == Status::Admitted);
        let is_untouched = other.is_imported && other.booted_at.is_none();
        ensure!(
            other.reinstall(now).is_none() && (has_key || is_untouched),
            "{name} has yet to be installed and enrolled, and controllers move one at a time; wait until glowplug etcd members shows it healthy, or retire it"
        );
        let standing = standings::get(db, other.id)?.and_then(|own| own.present);
        if has_key && standing.and_then(|own| own.holds_etcd) != Some(true) {
            tracing::warn!(
                "{name} has not said that it is a member of etcd; boot {} only once glowplug etcd members shows all healthy",
                record.listing.name
            );
        }
    }
    let assumed = vault::get(db, vault::IMPORTED)?.filter(|own| !own.is_empty());
    if let Some(keys) = assumed.filter(|_| others.iter().all(|own| own.is_imported)) {
        tracing::warn!(
            "import assumed {keys}; a controller with wrong ones breaks the cluster, so check them first"
        );
    }
    if others.len() < 2 {
        tracing::warn!(
            "etcd has no quorum without {}; add controllers first, or have a snapshot to restore",
            record.listing.name
        );
    }
    Ok(())
}

/// Returns when its last certificate ends.
pub fn retire(db: &Db, shown: &Record) -> Result<Option<i64>> {
    let mut record = still(db, shown)?;
    record.retired_at.get_or_insert(text::unix_now());
    record.install_id = None;
    keys::forget(db, record.id)?;
    machines::save(db, &record)?;
    events::command(db, record.id, "retire")?;
    certificates::last_end(db, record.id)
}
