//! A CA's certificate.

use anyhow::{Context, Result, ensure};
use rustls::pki_types::CertificateDer;
use x509_parser::prelude::{FromDer, X509Certificate};

use super::validity::Validity;
use crate::fetch::pem;
use crate::hash::sha256_digits;

/// The limit on the length of a chain of CAs. No verifier accepts a chain this long.
const MAX_DEPTH: usize = 8;

#[derive(Clone, PartialEq, Eq)]
pub struct Authority {
    pub der: CertificateDer<'static>,
    /// The SubjectPublicKeyInfo, which stays the same when a CA is reissued.
    pub key: Vec<u8>,
    pub validity: Validity,
    /// The subject, for messages.
    pub name: String,
    subject: Vec<u8>,
    issuer: Vec<u8>,
    /// False if a path length of 0 forbids intermediates below this CA.
    pub may_sign_cas: bool,
}

impl Authority {
    pub fn parse_all(bundle: &[u8]) -> Result<Vec<Self>> {
        pem::certificates(bundle)?
            .into_iter()
            .map(Self::new)
            .collect()
    }

    pub fn new(der: CertificateDer<'static>) -> Result<Self> {
        let (_, certificate) =
            X509Certificate::from_der(&der).context("a CA certificate cannot be read")?;
        let name = crate::text::excerpt(&certificate.subject().to_string());
        ensure!(
            certificate.is_ca(),
            "a certificate in it is not a CA's ({name})"
        );
        let depth = certificate
            .basic_constraints()
            .ok()
            .flatten()
            .and_then(|extension| extension.value.path_len_constraint);
        Ok(Self {
            key: certificate.public_key().raw.to_vec(),
            validity: Validity::of(&certificate),
            name,
            subject: certificate.subject().as_raw().to_vec(),
            issuer: certificate.issuer().as_raw().to_vec(),
            may_sign_cas: depth != Some(0),
            der,
        })
    }

    /// The SHA-256 digest of the CA's public key, which stays the same when the CA is reissued.
    pub fn key_digest(&self) -> String {
        sha256_digits(&self.key)
    }

    /// The certificate's SHA-256 fingerprint.
    pub fn digest(&self) -> String {
        sha256_digits(&self.der)
    }

    pub fn is_root(&self) -> bool {
        self.subject == self.issuer
    }

    /// Whether both have the same key and subject, and so verify the same certificates if their
    /// dates are ignored.
    pub fn is_same_ca(&self, other: &Self) -> bool {
        self.key == other.key && self.subject == other.subject
    }

    pub fn is_older_than(&self, other: &Self) -> bool {
        self.validity.not_before < other.validity.not_before
            && self.validity.not_after < other.validity.not_after
    }

    pub fn has_signed(&self, der: &CertificateDer<'_>) -> bool {
        let (Ok((_, certificate)), Ok(signer)) = (
            X509Certificate::from_der(der),
            webpki::EndEntityCert::try_from(&self.der),
        ) else {
            return false;
        };
        let (signed, signature) = (
            certificate.tbs_certificate.as_ref(),
            &certificate.signature_value.data,
        );
        certificate.issuer().as_raw() == self.subject
            && webpki::ALL_VERIFICATION_ALGS.iter().any(|&algorithm| {
                signer
                    .verify_signature(algorithm, signed, signature)
                    .is_ok()
            })
    }

    /// Whether this CA may sign other CAs, and signed `intermediate`, which has a different key.
    pub fn is_issuer_of(&self, intermediate: &Self) -> bool {
        self.may_sign_cas && self.key != intermediate.key && self.has_signed(&intermediate.der)
    }

    /// Whether a client that trusts this CA also accepts the certificates that `other` signs.
    pub fn covers(&self, other: &Self) -> bool {
        self.key == other.key || self.is_issuer_of(other)
    }

    /// Finds a CA that is expired or not yet valid: either this one, or an issuer above it in `all`
    /// that has no valid replacement.
    pub fn find_invalid_ca<'a>(&'a self, all: &'a [Self], now: i64) -> Option<&'a Self> {
        let mut ca = self;
        for _ in 0..MAX_DEPTH {
            if !ca.validity.includes(now) {
                return Some(ca);
            }
            let issuers = all
                .iter()
                .filter(|other| !ca.is_root() && other.is_issuer_of(ca));
            ca = issuers.max_by_key(|other| other.validity.includes(now))?;
        }
        None
    }
}

/// Returns the intermediates in `known` that form a certificate's chain, starting with its issuer.
pub fn intermediates_of<'a>(
    certificate: &CertificateDer<'_>,
    known: &[&'a Authority],
    now: i64,
) -> Vec<&'a Authority> {
    let issuer_of = |der: &CertificateDer<'_>| {
        let issuers = known
            .iter()
            .copied()
            .filter(|ca| !ca.is_root() && ca.has_signed(der));
        issuers.max_by_key(|ca| (ca.validity.includes(now), ca.validity.not_after))
    };
    let mut chain: Vec<&Authority> = Vec::new();
    // Cross-signed CAs form a cycle, so stop at a CA that is already in the chain.
    while let Some(next) =
        issuer_of(chain.last().map_or(certificate, |ca| &ca.der)).filter(|ca| !chain.contains(ca))
    {
        chain.push(next);
    }
    chain
}

pub fn bundle(authorities: &[Authority]) -> String {
    pem::encode(authorities.iter().map(|authority| &authority.der))
}
