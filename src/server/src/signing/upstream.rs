//! cfssl behind the server. It is trusted as a node would trust it, and its answers are checked.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};

use glowplug_agent::issuer::settings::{IssuerSettings, Purpose};
use glowplug_agent::issuer::{self, Issuer};
use glowplug_base::pki::authority::{self, Authority};
use glowplug_base::pki::leaf::{Profile, Request};
use glowplug_base::pki::pins::Trust;
use glowplug_base::text;

use super::csr::Csr;
use crate::store::{Folder, upstream_cas};

/// Shorter than a node's wait for an answer, so that the node hears the cause.
const PATIENCE: Duration = Duration::from_secs(6);
/// How long cfssl's word on its CA, or its silence, is good for.
const MEMORY: Duration = Duration::from_secs(2);

struct Offer {
    bundle: String,
    trust: Trust,
}

struct Known {
    trusted: Vec<Authority>,
    last: Option<(Instant, Result<Arc<Offer>, String>)>,
}

pub struct Upstream {
    issuer: Box<dyn Issuer>,
    pinned: Vec<Authority>,
    digests: Vec<String>,
    known: Mutex<Known>,
    folder: Folder,
    purpose: Purpose,
}

impl Upstream {
    /// Reads the files that `settings` name, and asks no server.
    pub fn new(
        settings: &IssuerSettings,
        trusted: Option<&[u8]>,
        folder: &Folder,
        purpose: Purpose,
    ) -> Result<Self> {
        let connect =
            |timeout| settings.connect(timeout, || Err(anyhow!("the server is no machine")));
        let hasty = connect(Duration::ZERO)?;
        hasty.await_credentials(Profile::Client)?;
        hasty.await_credentials(Profile::ClientServer)?;
        let trusted = trusted
            .map(Authority::parse_all)
            .transpose()?
            .unwrap_or_default();
        Ok(Self {
            issuer: connect(PATIENCE)?,
            pinned: settings.pinned()?,
            digests: settings.ca_digests.clone(),
            known: Mutex::new(Known {
                trusted,
                last: None,
            }),
            folder: folder.clone(),
            purpose,
        })
    }

    fn offer(&self) -> Result<Arc<Offer>> {
        let mut known = self.known.lock().unwrap_or_else(PoisonError::into_inner);
        let (at, offer) = match known.last.take().filter(|(at, _)| at.elapsed() < MEMORY) {
            Some(recent) => recent,
            None => {
                let offer = self
                    .ask(&mut known.trusted)
                    .map_err(|error| format!("{error:#}"));
                (Instant::now(), offer)
            }
        };
        known.last = Some((at, offer.clone()));
        offer.map_err(|cause| anyhow!(cause))
    }

    fn ask(&self, trusted: &mut Vec<Authority>) -> Result<Arc<Offer>> {
        let (offered, now) = (self.issuer.authorities()?, text::unix_now());
        let mut trust = Trust::new(
            Ok(trusted.clone()),
            &[],
            self.pinned.clone(),
            &self.digests,
            now,
        );
        trust.accept(&offered, now)?;
        let bundle = authority::bundle(&trust.authorities);
        upstream_cas::set(&self.folder.open()?, self.purpose.into(), Some(&bundle))?;
        trusted.clone_from(&trust.authorities);
        // A node takes the server's word, so it hears only of CAs that have passed.
        let vetted = offered
            .iter()
            .filter_map(|ca| trust.signers().find(|own| own.key == ca.key));
        let bundle = authority::bundle(&vetted.cloned().collect::<Vec<_>>());
        Ok(Arc::new(Offer { bundle, trust }))
    }

    pub fn bundle(&self) -> Result<String> {
        Ok(self.offer()?.bundle.clone())
    }

    pub fn sign(&self, request: &Request, csr: &Csr) -> Result<String> {
        issuer::certify(
            &*self.issuer,
            request,
            &csr.pem,
            &csr.key_bits,
            &self.offer()?.trust,
        )
    }
}
