//! Decides which certificates to issue, and gets them. Nothing is stored here.

use std::time::Duration;

use anyhow::{Context, Result};
use tracing::{info, warn};

use glowplug_base::fetch::pem;
use glowplug_base::pki::authority::{self, Authority};
use glowplug_base::pki::leaf::{Pair, PairProblem, Request};
use glowplug_base::pki::pins::{DamagedCaFile, Trust};
use glowplug_base::pki::validity::Validity;
use glowplug_base::sys::threads;
use glowplug_base::text;

use super::file::File;
use super::machine_key;
use super::options::Options;
use super::pair_store::{self, KEY_MODE, PairPaths};
use super::root::Root;
use crate::issuer::settings::IssuerSettings;
use crate::issuer::{self, Issuer};

/// The certificates that come from one signer.
pub struct Group<'a> {
    pub signer: &'a IssuerSettings,
    pub folder: &'static str,
    /// The unit that reads the CA's file only at its start.
    pub reader: &'static str,
    pub members: Vec<(PairPaths, Request)>,
    pub node_name: String,
}

impl Group<'_> {
    pub fn ca_path(&self) -> String {
        format!("{}/ca.pem", self.folder)
    }

    pub fn connect(&self, root: &Root, timeout: Duration) -> Result<Box<dyn Issuer>> {
        self.signer
            .connect(timeout, || machine_key::caller(root, &self.node_name))
    }

    fn pins_path(&self) -> String {
        format!("{}/.ca-pinned.pem", self.folder)
    }

    /// What is trusted before any server is asked.
    pub fn stored_trust(&self, root: &Root) -> Result<Trust> {
        let stored = |path: &str| {
            root.read_if_present(path)?
                .map_or(Ok(Vec::new()), |bundle| Authority::parse_all(&bundle))
        };
        let damage = |error| DamagedCaFile {
            cause: format!("{error:#}"),
            pairs: self
                .members
                .iter()
                .filter_map(|(paths, _)| pair_store::read(root, paths))
                .collect(),
        };
        Ok(Trust::new(
            stored(&self.ca_path()).map_err(damage),
            // Without these, less is trusted.
            &stored(&self.pins_path()).unwrap_or_default(),
            self.signer.pinned()?,
            &self.signer.ca_digests,
            text::unix_now(),
        ))
    }

    /// As `stored_trust`, with what the signer says now. It is waited for only if something must be
    /// issued.
    pub fn current_trust(&self, options: &Options) -> Result<(Trust, Option<Box<dyn Issuer>>)> {
        let mut trust = self.stored_trust(&options.root)?;
        let mut issuer = None;
        let offered = if !self.wanted(&trust, options).is_empty() {
            Some(
                issuer
                    .insert(self.connect(&options.root, options.timeout)?)
                    .authorities()?,
            )
        } else if options.at_boot {
            None
        } else {
            let offered = self
                .connect(&options.root, Duration::ZERO)
                .and_then(|issuer| issuer.authorities());
            offered
                .inspect_err(|error| {
                    warn!(
                        "no look for a reissued CA this time: {}",
                        error.root_cause()
                    )
                })
                .ok()
        };
        let now = text::unix_now();
        trust
            .accept(&offered.unwrap_or_default(), now)
            .with_context(|| self.ca_path())?;
        if let Some(damage) = trust.damage.take() {
            warn!(
                "{} cannot be read, and is to be replaced: {}",
                self.ca_path(),
                damage.cause
            );
        }
        for ca in trust
            .authorities
            .iter()
            .filter(|ca| !ca.validity.includes(now))
        {
            warn!(
                "{}: the CA ({}) {}",
                self.ca_path(),
                ca.name,
                ca.validity.lapse(now)
            );
        }
        Ok((trust, issuer))
    }

    pub fn files(&self, trust: &Trust) -> [File; 2] {
        let remembered = (!trust.by_digest.is_empty()).then(|| authority::bundle(&trust.by_digest));
        [
            File::optional(&self.pins_path(), remembered),
            File::public(&self.ca_path(), authority::bundle(&trust.authorities))
                .read_at_start_by(self.reader),
        ]
    }

    /// Each certificate that is to be issued, and why.
    pub fn wanted(&self, trust: &Trust, options: &Options) -> Vec<(PairPaths, &Request, String)> {
        let reason = |paths: &PairPaths, request: &Request| match judge(
            &options.root,
            paths,
            request,
            trust,
        ) {
            Err(_)
                if options.only_renews && self.is_good_as_it_is(paths, request, trust, options) =>
            {
                None
            }
            Err(flaw) => Some(flaw),
            Ok(_) if options.force => Some("--force was given".to_owned()),
            Ok(_) if options.at_boot => None,
            Ok(_) if has_older_intermediate(&options.root, paths, trust) => {
                Some("its intermediate CA was reissued".to_owned())
            }
            Ok(validity) => (text::unix_now() >= validity.renewal_time(&self.node_name))
                .then(|| "its renewal is due".to_owned()),
        };
        self.members
            .iter()
            .filter_map(|(paths, request)| Some((*paths, request, reason(paths, request)?)))
            .collect()
    }

    /// Whether it is not due, and only differs from the settings in its subject or names.
    fn is_good_as_it_is(
        &self,
        paths: &PairPaths,
        request: &Request,
        trust: &Trust,
        options: &Options,
    ) -> bool {
        let (pair, now) = (pair_store::read(&options.root, paths), text::unix_now());
        pair.filter(|_| !options.force).is_some_and(|pair| {
            let flaw = request.judge(&pair, &trust.authorities, now);
            matches!(
                flaw,
                Err(PairProblem::OtherSubject(_) | PairProblem::OtherNames(_))
            ) && Validity::in_pem(&pair.certificate)
                .first()
                .is_some_and(|own| own.includes(now) && now < own.renewal_time(&self.node_name))
        })
    }

    /// The good pairs whose keys others can read, or their own process cannot.
    pub fn exposed(&self, root: &Root) -> impl Iterator<Item = PairPaths> {
        self.members
            .iter()
            .map(|(paths, _)| *paths)
            .filter(|paths| !root.is_guarded(&paths.key(), KEY_MODE, paths.owner))
    }

    /// The pairs to store: new ones, and exposed ones as they are.
    pub fn obtain(
        &self,
        trust: &Trust,
        issuer: Option<Box<dyn Issuer>>,
        options: &Options,
    ) -> Result<Vec<(PairPaths, Pair)>> {
        let wanted = self.wanted(trust, options);
        let is_kept =
            |paths: &PairPaths| wanted.iter().all(|(other, ..)| other.key() != paths.key());
        let exposed = self.exposed(&options.root).filter(is_kept);
        let mut pairs: Vec<_> = exposed
            .filter_map(|paths| Some((paths, pair_store::read(&options.root, &paths)?)))
            .collect();
        if wanted.is_empty() {
            return Ok(pairs);
        }
        let issuer = issuer.map_or_else(|| self.connect(&options.root, options.timeout), Ok)?;
        for (paths, request, reason) in &wanted {
            issuer.await_credentials(request.profile)?;
            info!("issuing {}: {reason}", paths.certificate());
        }
        pairs.extend(threads::each(&wanted, |(paths, request, _)| {
            Ok((
                *paths,
                issuer::issue(&*issuer, request, trust).with_context(|| paths.certificate())?,
            ))
        })?);
        Ok(pairs)
    }
}

fn has_older_intermediate(root: &Root, paths: &PairPaths, trust: &Trust) -> bool {
    let chain = root
        .read(&paths.certificate())
        .and_then(|chain| pem::certificates(&chain).ok())
        .unwrap_or_default();
    let now = text::unix_now();
    chain
        .into_iter()
        .skip(1)
        .filter_map(|der| Authority::new(der).ok())
        .any(|carried| {
            trust.signers().any(|ca| {
                !ca.is_root()
                    && ca.is_same_ca(&carried)
                    && ca.validity.includes(now)
                    && ca.validity.not_after > carried.validity.not_after
            })
        })
}

/// A stored certificate's dates, or what is wrong with it.
pub fn judge(
    root: &Root,
    paths: &PairPaths,
    request: &Request,
    trust: &Trust,
) -> Result<Validity, String> {
    let pair = pair_store::read(root, paths).ok_or("it is missing")?;
    request
        .judge(&pair, &trust.authorities, text::unix_now())
        .map_err(|flaw| flaw.to_string())
}
