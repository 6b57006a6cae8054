//! Signing: `policy` says what a machine may have, and a `Signer` makes it, with the server's own
//! CA or by cfssl.

pub mod ca;
pub mod csr;
pub mod policy;
mod upstream;

use std::time::Duration;

use anyhow::{Context, Result, ensure};

use glowplug_agent::cluster_secrets;
use glowplug_agent::issuer::settings::{IssuerSettings, Purpose};
use glowplug_base::pki::authority::Authority;
use glowplug_base::pki::leaf::Request;

use super::store::secrets::{self, CaName};
use super::store::{Db, Folder, certificates, cluster_facts, keys, upstream_cas};
use ca::Ca;
use csr::Csr;
use upstream::Upstream;

pub enum Signer {
    Own(Box<Ca>),
    /// Its calls wait for the network.
    Upstream(Upstream),
}

/// The stored CA of this name, made now if there is none.
pub fn own_ca(db: &Db, name: CaName) -> Result<Ca> {
    if let Some(pair) = secrets::ca(db, name)? {
        return Ca::new(&pair).with_context(|| format!("the stored {name}"));
    }
    let cluster = cluster_facts::name(db)?;
    let pair = cluster_secrets::new_authority(&format!("{cluster:.40}-{name}"))?;
    secrets::set_ca(db, name, &pair)?;
    Ca::new(&pair)
}

impl Signer {
    /// No edit of the cluster file moves a cluster that has certificates to another CA.
    pub fn open(
        db: &Db,
        folder: &Folder,
        settings: &IssuerSettings,
        purpose: Purpose,
    ) -> Result<Self> {
        let (name, is_in_use) = (CaName::from(purpose), certificates::count(db)? > 0);
        let (own, shown) = (secrets::ca(db, name)?, upstream_cas::get(db, name)?);
        if !settings.is_server() {
            let own = own.filter(|_| is_in_use).map(|pair| pair.certificate);
            let trusted = shown.map(String::into_bytes).or(own);
            return Upstream::new(settings, trusted.as_deref(), folder, purpose)
                .map(Self::Upstream);
        }
        let ca = own_ca(db, name)?;
        // Machines that have moved over hold cfssl's certificates, and may have asked for none.
        let is_held = is_in_use || keys::any_was_admitted(db)?;
        if let Some(shown) = shown.filter(|_| is_held) {
            ensure!(
                Authority::parse_all(shown.as_bytes())?
                    .iter()
                    .any(|known| known.covers(&ca.authority)),
                "cfssl holds this cluster's {name}; keep it in the file, or hand its key over with glowplug-server adopt --{name}"
            );
        }
        upstream_cas::set(db, name, None)?;
        Ok(Self::Own(ca.into()))
    }

    /// The CA that signs, then any above it, in PEM form.
    pub fn bundle(&self) -> Result<String> {
        match self {
            Self::Own(ca) => Ok(ca.bundle.clone()),
            Self::Upstream(upstream) => upstream.bundle(),
        }
    }

    /// Of `csr`, only the key counts. cfssl's profile sets a lifetime of its own.
    pub fn sign(&self, request: &Request, csr: &Csr, lifetime: Duration) -> Result<String> {
        match self {
            Self::Own(ca) => ca.sign(request, &[], &csr.public_key, lifetime),
            Self::Upstream(upstream) => upstream.sign(request, csr),
        }
    }
}
