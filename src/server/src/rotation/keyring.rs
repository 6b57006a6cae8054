//! The generations of each key, and which of them machines trust and use in each phase.

use std::collections::BTreeMap;

use anyhow::{Context, Result};

use glowplug_agent::{cluster_secrets, settings};
use glowplug_base::pki::leaf;
use glowplug_base::text;
use glowplug_cluster::guard::approval::Approved;
use glowplug_cluster::guard::rotation::{NewKeys, PhaseEnd};
use glowplug_cluster::kube::control_plane::{
    ENCRYPTION_KEY, FRONT_PROXY_FILES, SERVICE_ACCOUNT_KEY,
};
use glowplug_cluster::rotation::{KeyKind, Phase};
use glowplug_provision::cluster_file::served::TrustedKeys;

use crate::store::secrets::{self, CaName};
use crate::store::spare_keys::{self, KeyVersion, Role};
use crate::store::{Db, cluster_facts, rotations};

/// The keys of which a controller fetches files from the server.
const FETCHED: [KeyKind; 4] = [
    KeyKind::Ca,
    KeyKind::FrontProxyCa,
    KeyKind::ServiceAccountKey,
    KeyKind::EncryptionKey,
];

/// Returns the names of a key's files. The first is the one from which its id is computed.
fn file_names(kind: KeyKind) -> Vec<String> {
    let of_ca = |name: CaName| vec![name.key_file(), name.certificate_file()];
    match kind {
        KeyKind::Ca => of_ca(CaName::Cluster),
        KeyKind::EtcdCa => of_ca(CaName::Etcd),
        KeyKind::ServerCa => of_ca(CaName::Server),
        KeyKind::FrontProxyCa => {
            let names = FRONT_PROXY_FILES.into_iter().rev().map(str::to_owned);
            names.chain([CaName::FrontProxy.key_file()]).collect()
        }
        KeyKind::ServiceAccountKey => vec![SERVICE_ACCOUNT_KEY.to_owned()],
        KeyKind::EncryptionKey => vec![ENCRYPTION_KEY.to_owned()],
    }
}

/// Returns None if the key has no files, as when cfssl holds it.
fn version_of(kind: KeyKind, files: BTreeMap<String, String>) -> Result<Option<KeyVersion>> {
    let Some(key) = files.get(&file_names(kind)[0]).map(String::as_bytes) else {
        return Ok(None);
    };
    let id = match kind {
        KeyKind::EncryptionKey => cluster_secrets::encryption_keys(key)?.remove(0).name,
        _ => leaf::key_digest(key).with_context(|| format!("the stored {kind} is damaged"))?,
    };
    Ok(Some(KeyVersion { id, files }))
}

pub fn in_use(db: &Db, kind: KeyKind) -> Result<Option<KeyVersion>> {
    let mut files = BTreeMap::new();
    for name in file_names(kind) {
        files.extend(secrets::get(db, &name)?.map(|contents| (name, contents)));
    }
    version_of(kind, files)
}

fn put_in_use(db: &Db, kind: KeyKind, version: &KeyVersion) -> Result<()> {
    for name in file_names(kind) {
        match version.files.get(&name) {
            Some(contents) => secrets::set(db, &name, contents)?,
            None => secrets::remove(db, &name)?,
        }
    }
    Ok(())
}

fn generate(kind: KeyKind, cluster: &str) -> Result<KeyVersion> {
    // Two CAs in one bundle need different subjects, and so do two keys in an encryption config.
    let tag = format!("{:08x}", fastrand::u32(..));
    let ca_name = format!("{cluster:.40}-{kind}-{tag}");
    let contents = match kind {
        KeyKind::Ca | KeyKind::EtcdCa | KeyKind::ServerCa => {
            let pair = cluster_secrets::new_authority(&ca_name)?;
            vec![
                String::from_utf8(pair.key)?,
                String::from_utf8(pair.certificate)?,
            ]
        }
        KeyKind::FrontProxyCa => (cluster_secrets::new_front_proxy(&ca_name)?
            .into_iter()
            .rev())
        .collect(),
        KeyKind::ServiceAccountKey => vec![cluster_secrets::new_signing_key()?],
        KeyKind::EncryptionKey => {
            let day = text::date(text::unix_now()).replace('-', "");
            vec![format!(
                "key-{day:.8}-{tag}:{}",
                cluster_secrets::new_encryption_key()?
            )]
        }
    };
    let files = file_names(kind).into_iter().zip(contents).collect();
    version_of(kind, files)?.context("making a key")
}

pub fn add_new(db: &Db, approval: &Approved<NewKeys>) -> Result<()> {
    let cluster = cluster_facts::name(db)?;
    for &kind in &approval.keys {
        spare_keys::set(db, kind, Role::Next, &generate(kind, &cluster)?)?;
    }
    Ok(())
}

/// Switches to the new keys at the end of the first phase, and forgets the old ones at the end of the
/// last. Old encryption keys stay, because old snapshots need them.
pub fn end_phase(db: &Db, approval: &Approved<PhaseEnd>) -> Result<()> {
    for kind in KeyKind::ALL {
        for (role, mut spare) in spare_keys::of(db, kind)? {
            match (approval.0, role) {
                (Phase::Trust, Role::Next) => {
                    if let Some(old) = in_use(db, kind)? {
                        spare_keys::set(db, kind, Role::Previous, &old)?;
                    }
                    spare_keys::remove(db, kind, &spare.id)?;
                    put_in_use(db, kind, &spare)?;
                }
                (Phase::Drop, Role::Previous) => {
                    spare.files.retain(|_, _| kind == KeyKind::EncryptionKey);
                    spare_keys::set(db, kind, Role::Former, &spare)?;
                }
                _ => {}
            }
        }
    }
    Ok(())
}

/// All generations of one kind of key.
pub struct Keyring {
    kind: KeyKind,
    in_use: Option<KeyVersion>,
    spares: Vec<(Role, KeyVersion)>,
}

impl Keyring {
    pub fn read(db: &Db, kind: KeyKind) -> Result<Self> {
        Ok(Self {
            kind,
            in_use: in_use(db, kind)?,
            spares: spare_keys::of(db, kind)?,
        })
    }

    /// Replaces this kind of key in `db` with this ring.
    pub fn store(&self, db: &Db) -> Result<()> {
        let Some(in_use) = self.in_use.as_ref().filter(|_| self.was_rotated()) else {
            return Ok(());
        };
        for (_, spare) in spare_keys::of(db, self.kind)? {
            spare_keys::remove(db, self.kind, &spare.id)?;
        }
        for (role, spare) in &self.spares {
            spare_keys::set(db, self.kind, *role, spare)?;
        }
        put_in_use(db, self.kind, in_use)
    }

    fn was_rotated(&self) -> bool {
        !self.spares.is_empty()
    }

    fn with_role(&self, wanted: Role) -> impl Iterator<Item = &KeyVersion> {
        (self.spares.iter()).filter_map(move |(role, spare)| (*role == wanted).then_some(spare))
    }

    /// Returns the old and the new key, while a rotation replaces this kind.
    pub fn old_and_new(&self) -> Option<[&KeyVersion; 2]> {
        let in_use = self.in_use.as_ref()?;
        match self.with_role(Role::Next).next() {
            Some(next) => Some([in_use, next]),
            None => Some([self.with_role(Role::Previous).next()?, in_use]),
        }
    }

    /// Returns the id of the first key of this kind that the cluster had.
    pub fn first_id(&self) -> Option<String> {
        let older = self
            .with_role(Role::Former)
            .chain(self.with_role(Role::Previous));
        older
            .chain(&self.in_use)
            .next()
            .map(|first| first.id.clone())
    }

    /// Returns the keys that machines trust in this phase, with the one that they use first. Every
    /// former encryption key is readable again, so that a rotation also converts a restored snapshot.
    fn trusted(&self, phase: Phase) -> Vec<&KeyVersion> {
        let former = (self.with_role(Role::Former)).filter(|_| self.kind == KeyKind::EncryptionKey);
        match (self.old_and_new(), phase) {
            (None, _) => Vec::from_iter(&self.in_use),
            (Some([old, new]), Phase::Trust) => [old, new].into_iter().chain(former).collect(),
            (Some([old, new]), Phase::Use) => [new, old].into_iter().chain(former).collect(),
            (Some([_, new]), Phase::Drop) => vec![new],
        }
    }

    fn ids(&self, phase: Phase) -> Vec<String> {
        Vec::from_iter(self.trusted(phase).iter().map(|version| version.id.clone()))
    }

    /// Like `ids`, but empty for a key that was never rotated. The nodes' settings then stay as they
    /// were.
    fn rotated_ids(&self, phase: Phase) -> Vec<String> {
        if self.was_rotated() {
            self.ids(phase)
        } else {
            Vec::new()
        }
    }
}

/// Returns the phase that machines are to have. Between rotations, that is the last one.
pub fn current_phase(db: &Db) -> Result<Phase> {
    Ok(rotations::last(db)?.map_or(Phase::Drop, |rotation| rotation.phase))
}

/// Returns what the nodes' settings say about keys in this phase.
pub fn trusted_keys(db: &Db, phase: Phase) -> Result<TrustedKeys> {
    let etcd_kind = match cluster_facts::get(db)?.etcd_shares_ca {
        true => KeyKind::Ca,
        false => KeyKind::EtcdCa,
    };
    let mut server_cas = Keyring::read(db, KeyKind::ServerCa)?.ids(phase);
    // A node only verifies with these, so the second phase need not give it a turn for their order.
    server_cas.sort();
    let mut fetched = Vec::new();
    for kind in FETCHED {
        fetched.append(&mut Keyring::read(db, kind)?.rotated_ids(phase));
    }
    Ok(TrustedKeys {
        server_cas,
        cluster_cas: Keyring::read(db, KeyKind::Ca)?.rotated_ids(phase),
        etcd_cas: Keyring::read(db, etcd_kind)?.rotated_ids(phase),
        secrets_version: (!fetched.is_empty()).then(|| settings::digest(&fetched.join(" "))),
    })
}

/// Returns one of the controllers' secrets. During a rotation, it also has the other keys that they
/// must trust.
pub fn controller_secret(db: &Db, name: &str) -> Result<String> {
    let mut contents = secrets::require(db, name)?;
    let kind = match name {
        SERVICE_ACCOUNT_KEY => KeyKind::ServiceAccountKey,
        ENCRYPTION_KEY => KeyKind::EncryptionKey,
        _ if name == FRONT_PROXY_FILES[0] => KeyKind::FrontProxyCa,
        _ => return Ok(contents),
    };
    let ring = Keyring::read(db, kind)?;
    let others = ring.trusted(current_phase(db)?).into_iter().skip(1);
    for other in others.filter_map(|version| version.files.get(name)) {
        contents += &match kind {
            KeyKind::ServiceAccountKey => (leaf::read_key(other.as_bytes()))
                .context("a stored service-account key is damaged")?
                .public_key_pem(),
            _ => other.clone(),
        };
    }
    Ok(contents)
}
