//! Signs through cfssl. The server trusts cfssl exactly as a node would, and checks its responses.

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

/// The timeout for cfssl. It is shorter than a node's own, so that the node receives the cause of a
/// failure.
const TIMEOUT: Duration = Duration::from_secs(6);
/// How long cfssl's CA certificates, or a failure to get them, are cached.
const CACHE_LIFETIME: Duration = Duration::from_secs(2);

/// The CAs that cfssl currently presents, after they have been verified.
struct Offer {
    bundle: String,
    trust: Trust,
}

struct CaCache {
    trusted: Vec<Authority>,
    last: Option<(Instant, Result<Arc<Offer>, String>)>,
}

pub struct Upstream {
    issuer: Box<dyn Issuer>,
    pinned: Vec<Authority>,
    digests: Vec<String>,
    cache: Mutex<CaCache>,
    folder: Folder,
    purpose: Purpose,
}

impl Upstream {
    /// Reads the files that `settings` name, but does not contact cfssl.
    pub fn new(
        settings: &IssuerSettings,
        trusted: Option<&[u8]>,
        folder: &Folder,
        purpose: Purpose,
    ) -> Result<Self> {
        let connect = |timeout| {
            settings.connect(timeout, || {
                Err(anyhow!(
                    "the server has no machine key to authenticate with"
                ))
            })
        };
        let without_waiting = connect(Duration::ZERO)?;
        without_waiting.wait_for_credentials(Profile::Client)?;
        without_waiting.wait_for_credentials(Profile::ClientServer)?;
        let trusted = trusted
            .map(Authority::parse_all)
            .transpose()?
            .unwrap_or_default();
        Ok(Self {
            issuer: connect(TIMEOUT)?,
            pinned: settings.read_ca_file()?,
            digests: settings.ca_digests.clone(),
            cache: Mutex::new(CaCache {
                trusted,
                last: None,
            }),
            folder: folder.clone(),
            purpose,
        })
    }

    fn offer(&self) -> Result<Arc<Offer>> {
        let mut cache = self.cache.lock().unwrap_or_else(PoisonError::into_inner);
        let (at, offer) = match cache
            .last
            .take()
            .filter(|(at, _)| at.elapsed() < CACHE_LIFETIME)
        {
            Some(recent) => recent,
            None => {
                let offer = self
                    .fetch_offer(&mut cache.trusted)
                    .map_err(|error| format!("{error:#}"));
                (Instant::now(), offer)
            }
        };
        cache.last = Some((at, offer.clone()));
        offer.map_err(|cause| anyhow!(cause))
    }

    fn fetch_offer(&self, trusted: &mut Vec<Authority>) -> Result<Arc<Offer>> {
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
        // A node trusts whatever the server sends, so it is sent only the CAs that passed
        // verification.
        let vetted = offered
            .iter()
            .filter_map(|ca| trust.signers().find(|signer| signer.key == ca.key));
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
