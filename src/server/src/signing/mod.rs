//! Signing. `policy` decides which certificates a machine may have, and a `Signer` issues them,
//! either with the server's own CA or through cfssl.

pub mod ca;
pub mod csr;
pub mod own;
pub mod policy;
pub mod sources;
mod upstream;

use std::time::Duration;

use anyhow::{Context, Result, ensure};

use glowplug_agent::cluster_secrets;
use glowplug_agent::issuer::settings::{IssuerSettings, Purpose};
use glowplug_base::pki::authority::Authority;
use glowplug_base::pki::leaf::Request;
use glowplug_cluster::rotation::KeyKind;

use super::store::secrets::{self, CaName};
use super::store::{Db, Folder, certificates, cluster_facts, keys, upstream_cas};
use ca::{Ca, Term};
use csr::Csr;
use own::OwnSigner;
use upstream::Upstream;

pub enum Signer {
    Own(Box<OwnSigner>),
    /// Calls to this signer block on the network.
    Upstream(Upstream),
}

/// Returns the stored CA of this name, and creates it if there is none.
pub fn stored_or_new_ca(db: &Db, name: CaName) -> Result<Ca> {
    if let Some(pair) = secrets::ca(db, name)? {
        return Ca::new(&pair).with_context(|| format!("the stored {name}"));
    }
    let cluster = cluster_facts::name(db)?;
    let pair = cluster_secrets::new_authority(&format!("{cluster:.40}-{name}"))?;
    secrets::set_ca(db, name, &pair)?;
    Ca::new(&pair)
}

impl Signer {
    /// Opens the signer that the settings ask for. Once a cluster has certificates, no edit of the
    /// cluster file can move it to another CA.
    pub fn open(
        db: &Db,
        folder: &Folder,
        settings: &IssuerSettings,
        purpose: Purpose,
    ) -> Result<Self> {
        let (name, is_in_use) = (CaName::from(purpose), certificates::count(db)? > 0);
        let (stored_ca, cfssl_bundle) = (secrets::ca(db, name)?, upstream_cas::get(db, name)?);
        if !settings.is_server() {
            let stored_ca = stored_ca.filter(|_| is_in_use).map(|pair| pair.certificate);
            let trusted = cfssl_bundle.map(String::into_bytes).or(stored_ca);
            return Upstream::new(settings, trusted.as_deref(), folder, purpose)
                .map(Self::Upstream);
        }
        let kind = match purpose {
            Purpose::Cluster => KeyKind::Ca,
            Purpose::Etcd => KeyKind::EtcdCa,
        };
        let own = OwnSigner::open(db, name, kind)?;
        // Machines that have moved to the server hold cfssl's certificates, even if they have not
        // asked the server for any.
        let is_held = is_in_use || keys::any_was_admitted(db)?;
        if let Some(cfssl_bundle) = cfssl_bundle.filter(|_| is_held) {
            ensure!(
                Authority::parse_all(cfssl_bundle.as_bytes())?
                    .iter()
                    .any(|known| known.covers(&own.ca.authority)),
                "cfssl holds this cluster's {name}; keep it in the file, or hand its key over with glowplug-server adopt --{name}"
            );
        }
        upstream_cas::set(db, name, None)?;
        Ok(Self::Own(own.into()))
    }

    /// Returns the signing CA's certificate and then those of any other trusted CAs, in PEM form.
    pub fn bundle(&self) -> Result<String> {
        match self {
            Self::Own(own) => Ok(own.bundle()),
            Self::Upstream(upstream) => upstream.bundle(),
        }
    }

    /// Signs `request`. Only the public key is taken from `csr`. cfssl ignores `lifetime`, because
    /// its profile sets one.
    pub fn sign(&self, request: &Request, csr: &Csr, lifetime: Duration) -> Result<String> {
        match self {
            Self::Own(own) => own.sign(request, &csr.public_key, Term::renewed(lifetime)),
            Self::Upstream(upstream) => upstream.sign(request, csr),
        }
    }
}
