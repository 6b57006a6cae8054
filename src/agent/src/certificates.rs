//! Decides which certificates to issue, and requests them. The caller stores the results.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustls::pki_types::CertificateDer;
use tracing::{info, warn};

use glowplug_base::fetch::pem;
use glowplug_base::pki::authority::{self, Authority};
use glowplug_base::pki::leaf::{Pair, PairProblem, Request};
use glowplug_base::pki::pins::{DamagedCaFile, Trust};
use glowplug_base::pki::validity::Validity;
use glowplug_base::sys::threads;
use glowplug_base::text;
use glowplug_cluster::kube::control_plane::API_SERVER_NAME;

use super::file::File;
use super::machine_key;
use super::options::Options;
use super::pair_store::{self, KEY_MODE, PairPaths};
use super::root::Root;
use crate::issuer::settings::IssuerSettings;
use crate::issuer::{self, Issuer};

/// The advice for keys that have nothing in common with the node's. Each phase of a rotation keeps one.
pub const STALE_STATE: &str =
    "if the server's state is from before a rotation, restore a newer backup";

/// The certificates that come from one signer.
pub struct Group<'a> {
    pub signer: &'a IssuerSettings,
    pub folder: &'static str,
    /// The unit that reads the CA file only at startup, and so needs a restart when the file
    /// changes.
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

    /// Returns the CAs that the stored files and the settings trust, without contacting a server.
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
            // Unreadable pins are safe to ignore, because fewer CAs are then trusted.
            &stored(&self.pins_path()).unwrap_or_default(),
            self.signer.read_ca_file()?,
            &self.signer.ca_digests,
            text::unix_now(),
        ))
    }

    /// Returns `stored_trust`, updated with the CAs that the signer offers now. An unreachable
    /// signer is waited for only if a certificate must be issued, and the connection is then
    /// returned too.
    pub fn current_trust(&self, options: &Options) -> Result<(Trust, Option<Box<dyn Issuer>>)> {
        let mut trust = self.stored_trust(&options.root)?;
        let trusts_no_rotated_ca = !self.signer.rotated_cas().is_empty()
            && trust.authorities.is_empty()
            && trust.damage.is_none();
        ensure!(
            !trusts_no_rotated_ca || options.root.read(&self.ca_path()).is_none(),
            "the settings name none of the CAs in {}; {STALE_STATE}, or delete that file if this node missed a whole rotation",
            self.ca_path()
        );
        let mut issuer = None;
        let is_routine = options.at_boot || options.only_renews;
        let lacks_ca = |trust: &Trust| !is_routine && self.lacks_rotated_ca(trust);
        let offered = if lacks_ca(&trust) || !self.to_issue(&trust, options).is_empty() {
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
                        "could not check for a reissued CA this time: {}",
                        error.root_cause()
                    )
                })
                .ok()
        };
        let (offered, now) = (offered.unwrap_or_default(), text::unix_now());
        // A node that was installed before a rotation's second phase may first boot in it. The server
        // is pinned, so its word is enough for a node that trusts no CA yet.
        if let Some(signer) = offered.first().filter(|_| trusts_no_rotated_ca) {
            trust.pin(signer);
        }
        trust
            .accept(&offered, now)
            .with_context(|| self.ca_path())?;
        ensure!(
            !lacks_ca(&trust),
            "the server does not offer every CA that the settings name; a rollout brings them up to date"
        );
        self.put_signer_first(&mut trust);
        if let Some(damage) = trust.damage.take() {
            warn!(
                "{} cannot be read, and will be replaced: {}",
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
                ca.validity.explain_invalid(now)
            );
        }
        Ok((trust, issuer))
    }

    fn lacks_rotated_ca(&self, trust: &Trust) -> bool {
        let is_trusted = |digest: &String| trust.signers().any(|ca| ca.key_digest() == *digest);
        !self.signer.rotated_cas().iter().all(is_trusted)
    }

    /// Reorders the cluster's CA file when another CA starts to sign. That restarts the kubelet and
    /// the static pods, which would otherwise go on using their old certificates for minutes. etcd
    /// and its clients read theirs for every connection.
    fn put_signer_first(&self, trust: &mut Trust) {
        let is_for_etcd = self
            .signer
            .server()
            .is_some_and(|server| server.is_for_etcd);
        if let Some(signer) = self.signer.rotated_cas().first().filter(|_| !is_for_etcd) {
            (trust.authorities).sort_by_key(|ca| ca.key_digest() != *signer);
        }
    }

    /// Whether a rotation calls for a new certificate: another CA signs now, or the chain still has
    /// the cross-signature of a CA that was dropped.
    fn is_from_former_ca(
        &self,
        paths: &PairPaths,
        request: &Request,
        trust: &Trust,
        root: &Root,
    ) -> bool {
        let (digests, chain) = (self.signer.rotated_cas(), stored_chain(root, paths));
        let signer = (trust.signers()).find(|ca| Some(&ca.key_digest()) == digests.first());
        let Some((signer, leaf)) = signer.zip(chain.first()) else {
            return false;
        };
        match signer.has_signed(leaf) {
            true => digests.len() == 1 && chain.len() > 1 && signer.is_root(),
            false => !(trust.signers()).any(|ca| ca.has_signed(leaf) && stays_with(ca, request)),
        }
    }

    pub fn files(&self, trust: &Trust) -> [File; 2] {
        let remembered = (!trust.by_digest.is_empty()).then(|| authority::bundle(&trust.by_digest));
        [
            File::optional(&self.pins_path(), remembered),
            File::public(&self.ca_path(), authority::bundle(&trust.authorities))
                .read_at_start_by(self.reader),
        ]
    }

    /// Returns each certificate that must be issued, with the reason.
    pub fn to_issue(&self, trust: &Trust, options: &Options) -> Vec<(PairPaths, &Request, String)> {
        let reason = |paths: &PairPaths, request: &Request| match check_stored(
            &options.root,
            paths,
            request,
            trust,
        ) {
            Err(_)
                if options.only_renews
                    && self.can_keep_until_renewal(paths, request, trust, options) =>
            {
                None
            }
            Err(problem) => Some(problem),
            Ok(_) if options.force => Some("--force was given".to_owned()),
            Ok(_) if options.at_boot => None,
            Ok(_) if self.is_from_former_ca(paths, request, trust, &options.root) => {
                Some("its CA was rotated".to_owned())
            }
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

    /// Whether a renewal-only run can keep a certificate: it is not yet due for renewal, and
    /// differs from the settings only in its subject or names.
    fn can_keep_until_renewal(
        &self,
        paths: &PairPaths,
        request: &Request,
        trust: &Trust,
        options: &Options,
    ) -> bool {
        let (pair, now) = (pair_store::read(&options.root, paths), text::unix_now());
        pair.filter(|_| !options.force).is_some_and(|pair| {
            let problem = request.check(&pair, &trust.authorities, now);
            matches!(
                problem,
                Err(PairProblem::OtherSubject(_) | PairProblem::OtherNames(_))
            ) && Validity::in_pem(&pair.certificate)
                .first()
                .is_some_and(|validity| {
                    validity.includes(now) && now < validity.renewal_time(&self.node_name)
                })
        })
    }

    /// Returns the pairs whose key file has the wrong mode or owner, so that other users may be
    /// able to read it, or its own process may not.
    pub fn with_wrong_permissions(&self, root: &Root) -> impl Iterator<Item = PairPaths> {
        self.members
            .iter()
            .map(|(paths, _)| *paths)
            .filter(|paths| !root.has_mode_and_owner(&paths.key(), KEY_MODE, paths.owner))
    }

    /// Returns the pairs to write: newly issued pairs, and existing pairs whose key permissions
    /// must be repaired.
    pub fn obtain(
        &self,
        trust: &Trust,
        issuer: Option<Box<dyn Issuer>>,
        options: &Options,
    ) -> Result<Vec<(PairPaths, Pair)>> {
        let wanted = self.to_issue(trust, options);
        let is_kept =
            |paths: &PairPaths| wanted.iter().all(|(other, ..)| other.key() != paths.key());
        let exposed = self.with_wrong_permissions(&options.root).filter(is_kept);
        let mut pairs: Vec<_> = exposed
            .filter_map(|paths| Some((paths, pair_store::read(&options.root, &paths)?)))
            .collect();
        if wanted.is_empty() {
            return Ok(pairs);
        }
        let issuer = issuer.map_or_else(|| self.connect(&options.root, options.timeout), Ok)?;
        for (paths, request, reason) in &wanted {
            issuer.wait_for_credentials(request.profile)?;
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

/// Whether a CA that is being replaced still signs this certificate until the last phase. A CA that
/// allows no intermediate cannot cross-sign its successor, and old pods and kubeconfigs must go on
/// trusting the API server.
pub fn stays_with(former_ca: &Authority, request: &Request) -> bool {
    !former_ca.may_sign_cas
        && request.common_name == API_SERVER_NAME
        && former_ca.validity.includes(text::unix_now())
}

fn stored_chain(root: &Root, paths: &PairPaths) -> Vec<CertificateDer<'static>> {
    let chain = root.read(&paths.certificate()).unwrap_or_default();
    pem::certificates(&chain).unwrap_or_default()
}

fn has_older_intermediate(root: &Root, paths: &PairPaths, trust: &Trust) -> bool {
    let chain = stored_chain(root, paths);
    let now = text::unix_now();
    chain
        .into_iter()
        .skip(1)
        .filter_map(|der| Authority::new(der).ok())
        .any(|stored_ca| {
            trust.signers().any(|ca| {
                !ca.is_root()
                    && ca.is_same_ca(&stored_ca)
                    && ca.validity.includes(now)
                    && ca.validity.not_after > stored_ca.validity.not_after
            })
        })
}

/// Checks a stored certificate against its request. Returns its validity period, or a description
/// of the problem.
pub fn check_stored(
    root: &Root,
    paths: &PairPaths,
    request: &Request,
    trust: &Trust,
) -> Result<Validity, String> {
    let pair = pair_store::read(root, paths).ok_or("it is missing")?;
    request
        .check(&pair, &trust.authorities, text::unix_now())
        .map_err(|problem| problem.to_string())
}
