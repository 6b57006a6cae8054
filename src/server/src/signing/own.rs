//! A CA of the server's own, with what keeps old clients working while a rotation replaces it.

use anyhow::{Context, Result};

use glowplug_base::pki::leaf::{Pair, Request};
use glowplug_base::text;
use glowplug_cluster::rotation::{KeyKind, Phase};

use super::ca::{Ca, Term};
use super::stored_or_new_ca;
use crate::rotation::keyring::{self, Keyring};
use crate::store::Db;
use crate::store::secrets::CaName;
use crate::store::spare_keys::KeyVersion;

pub struct OwnSigner {
    pub ca: Ca,
    /// During a rotation, the CA that is trusted too.
    other: Option<Ca>,
    /// In the second phase, `other` is the old CA, and clients that trust only that must still work.
    bridges_from_other: bool,
    /// The new CA's certificate as the old CA signed it, if the old CA allows that.
    cross_signed: String,
}

/// Returns the old and the new CA, while a rotation replaces this one.
pub fn old_and_new(db: &Db, name: CaName, kind: KeyKind) -> Result<Option<[Ca; 2]>> {
    let open = |version: &KeyVersion| {
        let file = |name: String| version.files.get(&name).cloned().unwrap_or_default();
        let pair = Pair {
            certificate: file(name.certificate_file()).into_bytes(),
            key: file(name.key_file()).into_bytes(),
        };
        Ca::new(&pair).with_context(|| format!("the stored {name}"))
    };
    let ring = Keyring::read(db, kind)?;
    (ring
        .old_and_new()
        .map(|[old, new]| Ok([open(old)?, open(new)?])))
    .transpose()
}

impl OwnSigner {
    pub fn open(db: &Db, name: CaName, kind: KeyKind) -> Result<Self> {
        let phase = keyring::current_phase(db)?;
        let (ca, other) = match old_and_new(db, name, kind)? {
            Some([old, new]) if phase == Phase::Trust => (old, Some(new)),
            Some([old, new]) => (new, Some(old)),
            None => (stored_or_new_ca(db, name)?, None),
        };
        let bridges_from_other = phase == Phase::Use;
        let can_cross_sign = |old: &&Ca| {
            bridges_from_other
                && old.authority.may_sign_cas
                && old.authority.validity.includes(text::unix_now())
        };
        let cross_signed = other
            .as_ref()
            .filter(can_cross_sign)
            .map(|old| old.cross_sign(&ca));
        Ok(Self {
            cross_signed: cross_signed.transpose()?.unwrap_or_default(),
            bridges_from_other,
            ca,
            other,
        })
    }

    /// Returns the signing CA's certificate, and then every other that a client should trust.
    pub fn bundle(&self) -> String {
        let other = self.other.as_ref().map_or("", |other| &other.bundle);
        format!("{}{other}", self.ca.bundle)
    }

    /// Signs a node's certificate, and returns it with its chain.
    pub fn sign(&self, request: &Request, public_key: &[u8], term: Term) -> Result<String> {
        match self.other.as_ref().filter(|_| self.bridges_from_other) {
            Some(old) if glowplug_agent::stays_with(&old.authority, request) => {
                old.sign(request, &[], public_key, term)
            }
            _ => Ok(self.ca.sign(request, &[], public_key, term)? + &self.cross_signed),
        }
    }
}
