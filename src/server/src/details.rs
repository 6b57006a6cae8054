//! Everything that is known about one machine, for `show` and the status page.

use anyhow::Result;
use serde::Serialize;

use glowplug_base::mac::Mac;
use glowplug_base::text;
use glowplug_installer::install::hardware::Hardware;

use super::cluster_state;
use super::health::{self, Uptime};
use super::overview::{self, MachineRecords, Row};
use super::rollout::status::RolloutStatus;
use super::store::certificates::{self, Certificate};
use super::store::directory::Directory;
use super::store::events::{self, Event};
use super::store::keys::{self, Key, Status};
use super::store::machines::Record;
use super::store::{Db, Folder, bmcs, installs, jobs, node_status, unknown};

#[derive(Serialize)]
pub struct ShownKey {
    pub fingerprint: String,
    pub address: String,
    /// When the key was admitted, or last asked to be.
    pub time: Option<String>,
    /// How the key was admitted, or why it is not.
    pub reason: String,
    pub command: Option<String>,
}

#[derive(Serialize)]
pub struct Details {
    #[serde(flatten)]
    pub row: Row,
    pub admission: Option<String>,
    /// The digest of the TPM that admits the machine's new key after a reinstall.
    pub remembered_tpm: Option<String>,
    pub key: Option<ShownKey>,
    /// If the machine has an admitted key, these keys conflict with it.
    pub pending_keys: Vec<ShownKey>,
    pub certificates: Vec<Certificate>,
    pub hardware: Option<Hardware>,
    pub events: Vec<Event>,
    pub log: Vec<String>,
}

/// Finds a machine by its name, domain or MAC address, even if it has left the cluster file.
pub fn of(db: &Db, folder: &Folder, written: &str) -> Result<Details> {
    let db = &*db.unchecked_transaction()?;
    let mac = written.parse::<Mac>().map(|mac| mac.to_string()).ok();
    let directory = Directory::load(db)?;
    let known = directory.known(written);
    let mut unknown_machines = unknown::every(db)?.into_iter();
    if let Some(machine) = unknown_machines.find(|machine| Some(&machine.mac) == mac.as_ref()) {
        let install = installs::get(db, &machine.mac)?;
        return reported(db, overview::unknown_row(&machine, install.as_ref()));
    }
    let (record, now) = (known?.clone(), text::unix_now());
    let (row, keys) = (row_of(db, folder, &record)?, keys::of(db, record.id)?);
    let row = row.with(bmcs::get(db, record.id)?, jobs::of(db, record.id)?, folder);
    let admitted = keys.iter().find(|key| key.status == Status::Admitted);
    let shown = |key: &Key| ShownKey {
        fingerprint: key.fingerprint.clone(),
        address: key.address.clone(),
        time: key.at.map(text::date),
        reason: key.reason.clone(),
        command: (key.status != Status::Admitted)
            .then(|| folder.command(&overview::approval(&record.listing.name, &key.fingerprint))),
    };
    Ok(Details {
        admission: Some(record.listing.admission.clone()),
        remembered_tpm: record.tpm.clone(),
        key: admitted.map(shown),
        pending_keys: keys
            .iter()
            .filter(|key| key.is_waiting(now))
            .map(shown)
            .collect(),
        certificates: certificates::of(db, record.id)?,
        events: events::of(db, record.id)?,
        ..reported(db, row)?
    })
}

/// Returns the machine's row without its job, which itself goes by that row.
pub(crate) fn row_of(db: &Db, folder: &Folder, record: &Record) -> Result<Row> {
    let (keys, install) = (
        keys::of(db, record.id)?,
        installs::get(db, &record.listing.mac)?,
    );
    let (rollout, uptime, now) = (
        RolloutStatus::read(db)?,
        Uptime::read(db)?,
        text::unix_now(),
    );
    let records = MachineRecords {
        record,
        keys: &keys,
        install: install.as_ref(),
        validity: certificates::first_to_expire(db)?.remove(&record.id),
        drift: (node_status::get(db, record.id)?.map(|status| status.drift())).unwrap_or_default(),
        health: health::of(db, record, now)?,
        fixed_addresses: (node_status::fixed_addresses(db)?.remove(&record.id)).unwrap_or_default(),
        rollout: rollout.as_ref(),
        uptime: &uptime,
        may_still_run: cluster_state::may_still_run(db, record, now)?,
        now,
    };
    Ok(records.into_row(folder))
}

/// Returns details that hold only what installers have reported.
fn reported(db: &Db, row: Row) -> Result<Details> {
    Ok(Details {
        admission: None,
        remembered_tpm: None,
        key: None,
        pending_keys: Vec::new(),
        certificates: Vec::new(),
        hardware: installs::hardware(db, &row.mac)?,
        events: Vec::new(),
        log: installs::log(db, &row.mac)?
            .lines()
            .map(str::to_owned)
            .collect(),
        row,
    })
}
