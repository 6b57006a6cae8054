//! Replaces the state with a backup. The machines have changed since the backup was taken, so a
//! restore opens no enrolment window, and keeps what the replaced state knew about retirements,
//! etcd, certificates and rotated keys.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use glowplug_base::failure::Failure::{self, Failed, Refused};
use glowplug_cluster::etcd_copy::{EtcdCopy, EtcdEvent};
use glowplug_cluster::guard;
use glowplug_cluster::guard::restore::Restore;
use glowplug_cluster::kube::control_plane::ENCRYPTION_KEY;
use glowplug_cluster::lifecycle::{Event, State};
use glowplug_cluster::rotation::{KeyKind, Phase};
use glowplug_cluster::running::ClusterState;

use super::backup::archive::{self, Backup, Manifest};
use super::backup::unpacking::Unpacking;
use super::rotation::keyring::Keyring;
use super::store::events::{self, NO_MACHINE};
use super::store::keys::{self, Key, Status};
use super::store::machines::{self, Listing, Record};
use super::store::node_status::{self, StatusRecord};
use super::store::rotations::{self, Rotation, RotationState, Stage};
use super::store::{
    Db, Folder, backup, certificates, cluster_facts, secrets, server_addresses, steps,
};
use super::{cluster_state, removal};

pub struct Restored {
    pub cancelled_reinstalls: usize,
    /// False if there was no readable state of this cluster from which to keep the retirements.
    pub keeps_retirements: bool,
    /// Whether the replaced state's keys were kept, because they were rotated after the backup.
    pub keeps_newer_keys: bool,
    /// The path at which the replaced state is kept.
    pub earlier: Option<PathBuf>,
    /// The path at which the backup's cluster file now is.
    pub cluster_file: Option<PathBuf>,
    pub has_snapshot: bool,
}

/// What a backup holds.
pub struct Inspection {
    pub manifest: Option<Manifest>,
    pub cluster: String,
    pub enrolled: usize,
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
    rotation: Option<Rotation>,
    keyrings: Vec<Keyring>,
}

fn read(
    path: &Path,
    identity: Option<&Path>,
    destination: impl FnOnce() -> Result<Option<PathBuf>>,
) -> Result<Backup> {
    archive::read(path, identity, destination)
        .with_context(|| format!("the backup {}", path.display()))
}

/// Checks a backup to its end. It needs no state, and writes nothing.
pub fn inspect(path: &Path, identity: Option<&Path>, now: i64) -> Result<Inspection> {
    let Backup { manifest, db } = read(path, identity, || Ok(None))?;
    backup::read_migrated(&db, |db| {
        let is_enrolled = |record: &&Record| record.state(now) == State::Enrolled;
        Ok(Inspection {
            manifest,
            cluster: cluster_facts::name(db)?,
            enrolled: machines::every(db)?.iter().filter(is_enrolled).count(),
        })
    })
}

pub fn run(
    folder: &Folder,
    path: &Path,
    identity: Option<&Path>,
    now: i64,
) -> Result<Restored, Failure> {
    let mut unpacking = None;
    let destination = || {
        Ok(Some(
            unpacking
                .insert(Unpacking::begin(folder)?)
                .path()
                .to_owned(),
        ))
    };
    let Backup { manifest, db } = read(path, identity, destination).map_err(Refused)?;
    let unpacking = unpacking
        .context("the backup was not unpacked")
        .map_err(Refused)?;
    let (replacement, mut restored) =
        backup::prepare(folder, &db, |db| adjust(db, folder, path, now)).map_err(Refused)?;
    let tag = format!("{now}-{:08x}", fastrand::u32(..));
    let finish = || {
        let files = unpacking.finish(&tag, restored.keeps_retirements)?;
        let original = manifest
            .as_ref()
            .and_then(|manifest| manifest.cluster_file.as_ref());
        let relative = original.and_then(|path| path.strip_prefix("/").ok());
        restored.cluster_file = files.map(|files| files.join(relative.unwrap_or("".as_ref())));
        restored.has_snapshot = folder.snapshot().exists();
        restored.earlier = replacement.put_in_place(folder, &format!("replaced-{tag}.db"))?;
        Ok(restored)
    };
    let outcome = finish().map_err(Failed);
    drop(unpacking);
    outcome
}

/// Makes the backup's database fit the machines as they are now.
fn adjust(db: &Db, folder: &Folder, path: &Path, now: i64) -> Result<Restored> {
    // A damaged state is the usual reason for a restore, so an error here is ignored.
    let replaced = folder.peek(|db| Replaced::read(db, now)).ok().flatten();
    steps::drop_open(db, true)?;
    // A job in a backup could erase a machine again, and a token could admit a second key.
    crate::store::jobs::forget_all(db)?;
    crate::store::media::forget_all(db)?;
    crate::store::diagnostics::forget_all(db)?;
    let mut cancelled_reinstalls = 0;
    for record in machines::every(db)? {
        cancelled_reinstalls += usize::from(matches!(record.state(now), State::Reinstalling(_)));
        machines::apply(db, record.id, Event::DeadlinePassed, now)?;
    }
    let progress_in_backup = rotation_progress(rotations::last(db)?.as_ref());
    let keeps_retirements = replaced.map_or(Ok(false), |replaced| replaced.carry_over(db, now))?;
    cluster_facts::change(db, |facts| {
        facts.had_etcd |= !keeps_retirements;
        facts.is_newly_restored = true;
    })?;
    if rotations::unfinished(db)?.is_some() {
        rotations::change(db, |rotation| {
            (rotation.stage, rotation.rollout) = (Stage::Loading, None);
            let cause = "the state was restored, and the machines may be further on; wait until all have polled";
            rotation.report(RotationState::Stopped, cause);
        })?;
    }
    events::command(db, NO_MACHINE, &format!("restore {}", path.display()))?;
    Ok(Restored {
        cancelled_reinstalls,
        keeps_retirements,
        keeps_newer_keys: rotation_progress(rotations::last(db)?.as_ref()) > progress_in_backup,
        earlier: None,
        cluster_file: None,
        has_snapshot: false,
    })
}

/// Returns a value that grows with each phase of each rotation.
fn rotation_progress(rotation: Option<&Rotation>) -> Option<(u32, Phase, bool)> {
    rotation.map(|rotation| {
        (
            rotation.number,
            rotation.phase,
            rotation.state == RotationState::Done,
        )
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
            rotation: rotations::last(db)?,
            keyrings: (KeyKind::ALL.into_iter().map(|kind| Keyring::read(db, kind)))
                .collect::<Result<_>>()?,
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
        // Keys that a rotation has dropped must not come back, and the machines no longer trust them.
        if let Some(rotation) = &self.rotation
            && rotation_progress(Some(rotation)) > rotation_progress(rotations::last(db)?.as_ref())
        {
            self.keyrings.iter().try_for_each(|ring| ring.store(db))?;
            rotations::set(db, rotation)?;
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
