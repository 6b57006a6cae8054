//! Replaces the state with a backup. The machines have changed since the backup was taken, so a
//! restore opens no enrolment window, and keeps what the replaced state knew about retirements,
//! etcd and certificates.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};

use anyhow::Result;

use glowplug_base::failure::Failure;
use glowplug_cluster::etcd_copy::{EtcdCopy, EtcdEvent};
use glowplug_cluster::guard;
use glowplug_cluster::guard::restore::Restore;
use glowplug_cluster::kube::control_plane::ENCRYPTION_KEY;
use glowplug_cluster::lifecycle::{Event, State};
use glowplug_cluster::running::ClusterState;

use super::store::events::{self, NO_MACHINE};
use super::store::keys::{self, Key, Status};
use super::store::machines::{self, Listing, Record};
use super::store::node_status::{self, StatusRecord};
use super::store::{
    Db, Folder, backup, certificates, cluster_facts, secrets, server_addresses, steps,
};
use super::{cluster_state, removal};

pub struct Restored {
    pub cancelled_reinstalls: usize,
    /// False if there was no readable state of this cluster from which to keep the retirements.
    pub keeps_retirements: bool,
    /// The path at which the replaced state is kept.
    pub earlier: Option<PathBuf>,
}

/// The state that the backup replaces.
struct Replaced {
    cluster_id: Option<String>,
    cluster: ClusterState,
    machines: Vec<(Record, Option<StatusRecord>)>,
    keys: HashMap<i64, Vec<Key>>,
    /// These show which machines may still be running, and which names a controller may renew.
    certificates: Vec<(i64, certificates::Signed)>,
    /// Nodes may depend on this key and on the next two fields, and a backup may be too old to have
    /// them.
    encryption_key: Option<String>,
    had_etcd: bool,
    server_addresses: BTreeSet<String>,
}

pub fn run(folder: &Folder, path: &Path, now: i64) -> Result<Restored, Failure> {
    let adjust = |db: &Db| {
        // A damaged state is the usual reason for a restore, so an error here is ignored.
        let replaced = folder.peek(|db| Replaced::read(db, now)).ok().flatten();
        steps::drop_open(db, true)?;
        // A job in a backup could erase a machine again, and a token could admit a second key.
        crate::store::jobs::forget_all(db)?;
        crate::store::media::forget_all(db)?;
        let mut cancelled = 0;
        for record in machines::every(db)? {
            cancelled += usize::from(matches!(record.state(now), State::Reinstalling(_)));
            machines::apply(db, record.id, Event::DeadlinePassed, now)?;
        }
        let is_kept = replaced.map_or(Ok(false), |replaced| replaced.carry_over(db, now))?;
        cluster_facts::change(db, |facts| {
            facts.had_etcd |= !is_kept;
            facts.is_newly_restored = true;
        })?;
        events::command(db, NO_MACHINE, &format!("restore {}", path.display()))?;
        Ok((cancelled, is_kept))
    };
    let ((cancelled_reinstalls, keeps_retirements), earlier) =
        backup::put_in_place(folder, path, adjust)?;
    Ok(Restored {
        cancelled_reinstalls,
        keeps_retirements,
        earlier,
    })
}

impl Replaced {
    fn read(db: &Db, now: i64) -> Result<Self> {
        let with_status =
            |record: Record| node_status::get(db, record.id).map(|status| (record, status));
        Ok(Self {
            cluster_id: backup::cluster_id(db)?,
            cluster: cluster_state::whole(db, now)?,
            machines: (machines::every(db)?.into_iter().map(with_status)).collect::<Result<_>>()?,
            keys: keys::by_machine(db)?,
            certificates: certificates::unexpired(db, now)?,
            encryption_key: secrets::get(db, ENCRYPTION_KEY)?,
            had_etcd: cluster_facts::get(db)?.had_etcd,
            server_addresses: server_addresses::every(db)?,
        })
    }

    /// Copies what must outlive the restore into the backup's database. Returns false, and copies
    /// nothing, if the backup belongs to another cluster.
    fn carry_over(self, db: &Db, now: i64) -> Result<bool> {
        let is_same_cluster = self.cluster_id == backup::cluster_id(db)?;
        let retirements = guard::approve(&self.cluster, Restore { is_same_cluster })?;
        if !is_same_cluster {
            return Ok(false);
        }
        if let Some(key) = &self.encryption_key
            && !secrets::has(db, ENCRYPTION_KEY)?
        {
            secrets::set(db, ENCRYPTION_KEY, key)?;
        }
        cluster_facts::change(db, |facts| facts.had_etcd |= self.had_etcd)?;
        if !self.server_addresses.is_empty() {
            server_addresses::replace_all(db, &self.server_addresses)?;
        }
        let mut ids = self.ids_in_backup(db)?;
        for (record, status) in &self.machines {
            let keys = self.keys.get(&record.id).map_or(&[][..], Vec::as_slice);
            let id = match ids.get(&record.id).copied() {
                Some(id) => id,
                None if !record.state(now).has_system() => continue,
                None => machines::add(
                    db,
                    Listing {
                        position: None,
                        ..record.listing.clone()
                    },
                    None,
                )?,
            };
            ids.insert(record.id, id);
            if let Some(status) = status {
                node_status::save(db, id, status)?;
                // The restore cancels any reinstall.
                node_status::end_install(db, id, true)?;
            }
            carry_machine(db, id, record, keys, now)?;
        }
        for (machine, signed) in &self.certificates {
            if let Some(&id) = ids.get(machine) {
                certificates::add_if_unknown(db, id, signed)?;
            }
        }
        for retirement in retirements.parts() {
            if let Some(&id) = ids.get(&retirement.machine) {
                removal::retire(db, id, retirement, now)?;
            }
        }
        Ok(true)
    }

    /// Maps each machine's id in the replaced state to its id in the backup. A machine is matched
    /// by a key that was ever admitted for it, then by name and MAC address, then by either of the
    /// two. No id is used twice.
    fn ids_in_backup(&self, db: &Db) -> Result<HashMap<i64, i64>> {
        let (mut ids, mut taken) = (HashMap::new(), HashSet::new());
        for key in self
            .keys
            .values()
            .flatten()
            .filter(|key| key.status != Status::Pending)
        {
            if let Some(known) = keys::history(db, &key.fingerprint)?
                && !ids.contains_key(&key.machine)
                && taken.insert(known.machine)
            {
                ids.insert(key.machine, known.machine);
            }
        }
        type MatchKey = fn(&Listing) -> (&str, &str);
        let match_keys: [MatchKey; 3] = [
            |listing| (&listing.name, &listing.mac),
            |listing| (&listing.name, ""),
            |listing| ("", &listing.mac),
        ];
        let in_backup = machines::every(db)?;
        for match_key in match_keys {
            let free = in_backup
                .iter()
                .filter(|record| !taken.contains(&record.id));
            let mut free: HashMap<_, _> = free
                .map(|record| (match_key(&record.listing), record.id))
                .collect();
            for (record, _) in &self.machines {
                if !ids.contains_key(&record.id)
                    && let Some(id) = free.remove(&match_key(&record.listing))
                {
                    ids.insert(record.id, id);
                    taken.insert(id);
                }
            }
        }
        Ok(ids)
    }
}

/// Copies one machine's revoked keys, etcd state and listing. A key that was admitted after the
/// backup is not copied, and must be approved again.
fn carry_machine(db: &Db, id: i64, replaced: &Record, keys: &[Key], now: i64) -> Result<()> {
    let state = replaced.state(now);
    // The restore cancels a reinstall that has not been carried out.
    let cancelled_key = match &state {
        State::Reinstalling(order) => order.forgotten_key.as_ref(),
        State::Lapsed { forgotten_key } => Some(forgotten_key),
        _ => None,
    };
    let is_revoked =
        |key: &&Key| key.status == Status::Former && Some(&key.fingerprint) != cancelled_key;
    for key in keys.iter().filter(is_revoked) {
        keys::revoke(
            db,
            &Key {
                machine: id,
                ..key.clone()
            },
        )?;
    }
    let restored = machines::get(db, id)?.state(now);
    let is_installed_since_backup = match &restored {
        State::Enrolled => keys::admitted(db, id)?.is_none(),
        State::Lapsed { forgotten_key } => {
            (keys.iter().filter(is_revoked)).any(|key| key.fingerprint == *forgotten_key)
        }
        State::Installed { .. } => false,
        _ => matches!(state, State::Enrolled | State::Installed { .. }) || cancelled_key.is_some(),
    };
    if is_installed_since_backup {
        certificates::mark_superseded(db, id)?;
        machines::apply(db, id, Event::InstalledSinceBackup, now)?;
    }
    let etcd_events: &[_] = match replaced.etcd() {
        EtcdCopy::Absent => &[],
        EtcdCopy::Unknown | EtcdCopy::Starting => &[EtcdEvent::MayRun],
        EtcdCopy::Held => &[EtcdEvent::Reported(true)],
        EtcdCopy::Lost => &[EtcdEvent::Reported(true), EtcdEvent::DiskReplaced],
    };
    for &event in etcd_events {
        machines::apply_to_etcd(db, id, event)?;
    }
    // The next load matches the cluster file against these names and MAC addresses, so edits made
    // since the backup stay in effect.
    machines::change(db, id, |record| {
        record.listing.clone_from(&replaced.listing);
        record.tpm.clone_from(&replaced.tpm);
    })
}
