//! Certificate requests, and the checks that a key and its certificate satisfy a request.

use std::collections::BTreeSet;
use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use rcgen::{CertificateParams, DistinguishedName, DnType, KeyPair, PublicKeyData};
use rustls::pki_types::{CertificateDer, UnixTime};
use webpki::{EndEntityCert, KeyUsage};
use x509_parser::prelude::{AttributeTypeAndValue, FromDer, GeneralName, X509Certificate};

use super::authority::Authority;
use super::validity::Validity;
use crate::fetch::pem;
use crate::hash::sha256_digits;
use crate::text;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Profile {
    Client,
    ClientServer,
}

#[derive(Clone, Debug)]
pub struct Request {
    pub common_name: String,
    pub organisation: Option<String>,
    /// DNS names and addresses.
    pub hosts: BTreeSet<String>,
    pub profile: Profile,
}

/// A certificate chain and its private key, both in PEM form.
pub struct Pair {
    pub certificate: Vec<u8>,
    pub key: Vec<u8>,
}

/// The reason why a certificate and key do not satisfy a request.
#[derive(Debug, PartialEq, Eq)]
pub enum PairProblem {
    Unreadable,
    OtherKey,
    OtherSubject(String),
    OtherNames(Vec<String>),
    LacksUsage(&'static str),
    IsAuthority,
    OtherIssuer,
    OutsideValidity {
        validity: Validity,
        now: i64,
    },
    CaOutsideValidity {
        name: String,
        validity: Validity,
        now: i64,
    },
}

impl fmt::Display for PairProblem {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unreadable => write!(formatter, "it or its key cannot be read"),
            Self::OtherKey => write!(formatter, "it is for another key"),
            Self::OtherSubject(subject) => {
                write!(
                    formatter,
                    "it has another subject ({})",
                    text::excerpt(subject)
                )
            }
            Self::OtherNames(names) => write!(
                formatter,
                "it has other names ({})",
                text::excerpt(&names.join(", "))
            ),
            Self::LacksUsage(usage) => write!(
                formatter,
                "it lacks the usage \"{usage}\", which its cfssl profile must allow (cfssl.profiles names it)"
            ),
            Self::IsAuthority => write!(
                formatter,
                "it is a CA's certificate, which its cfssl profile must not issue"
            ),
            Self::OtherIssuer => write!(formatter, "it does not chain to the CA"),
            Self::OutsideValidity { validity, now } => {
                write!(formatter, "it {}", validity.explain_invalid(*now))
            }
            Self::CaOutsideValidity {
                name,
                validity,
                now,
            } => write!(
                formatter,
                "its CA ({name}) {}",
                validity.explain_invalid(*now)
            ),
        }
    }
}

impl Request {
    /// Returns a new P-384 key and a signing request for it, both in PEM form.
    pub fn new_key(&self) -> Result<(String, String)> {
        let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P384_SHA384).context("making a key")?;
        let mut parameters = CertificateParams::new(Vec::from_iter(self.hosts.iter().cloned()))
            .context("listing the names")?;
        parameters.distinguished_name = DistinguishedName::new();
        if let Some(organisation) = &self.organisation {
            parameters
                .distinguished_name
                .push(DnType::OrganizationName, &**organisation);
        }
        parameters
            .distinguished_name
            .push(DnType::CommonName, &*self.common_name);
        let signing_request = parameters
            .serialize_request(&key)
            .and_then(|request| request.pem());
        Ok((
            key.serialize_pem(),
            signing_request.context("making a signing request")?,
        ))
    }

    /// Checks that a pair satisfies this request and chains to one of `authorities`. Newly issued
    /// pairs and stored pairs get the same checks.
    pub fn check(
        &self,
        pair: &Pair,
        authorities: &[Authority],
        now: i64,
    ) -> Result<Validity, PairProblem> {
        let public_key = public_key_bits(&pair.key).ok_or(PairProblem::Unreadable)?;
        self.check_chain(&pair.certificate, &public_key, authorities, now)
    }

    /// Like `check`, for callers that have only the bits of the public key.
    pub fn check_chain(
        &self,
        chain: &[u8],
        public_key: &[u8],
        authorities: &[Authority],
        now: i64,
    ) -> Result<Validity, PairProblem> {
        let chain = pem::certificates(chain).or(Err(PairProblem::Unreadable))?;
        let (_, leaf) = X509Certificate::from_der(&chain[0]).or(Err(PairProblem::Unreadable))?;
        if leaf.public_key().subject_public_key.data != public_key {
            return Err(PairProblem::OtherKey);
        }
        self.check_contents(&leaf)?;
        let validity = Validity::of(&leaf);
        if !validity.includes(now) {
            return Err(PairProblem::OutsideValidity { validity, now });
        }
        // webpki ignores the dates of a trust anchor, but Kubernetes checks them.
        let valid_authorities = authorities
            .iter()
            .filter(|ca| ca.find_invalid_ca(authorities, now).is_none());
        verify_chain(&chain, valid_authorities, now)
            .map_err(|_| chain_problem(&chain, authorities, now))?;
        Ok(validity)
    }

    fn check_contents(&self, leaf: &X509Certificate<'_>) -> Result<(), PairProblem> {
        fn texts<'a>(values: impl Iterator<Item = &'a AttributeTypeAndValue<'a>>) -> Vec<&'a str> {
            values
                .map(|value| value.as_str().unwrap_or_default())
                .collect()
        }
        let subject = leaf.subject();
        if texts(subject.iter_common_name()) != [self.common_name.as_str()]
            || texts(subject.iter_organization()) != self.organisation.as_deref().as_slice()
        {
            return Err(PairProblem::OtherSubject(subject.to_string()));
        }
        let names = names_of(leaf);
        if names != self.hosts {
            return Err(PairProblem::OtherNames(names.into_iter().collect()));
        }
        let usages = leaf
            .extended_key_usage()
            .ok()
            .flatten()
            .map(|extension| extension.value);
        if !usages.is_some_and(|usages| usages.client_auth) {
            Err(PairProblem::LacksUsage("client auth"))
        } else if self.profile == Profile::ClientServer
            && !usages.is_some_and(|usages| usages.server_auth)
        {
            Err(PairProblem::LacksUsage("server auth"))
        } else if leaf
            .key_usage()
            .ok()
            .flatten()
            .is_some_and(|usage| !usage.value.digital_signature())
        {
            Err(PairProblem::LacksUsage("signing"))
        } else if leaf.is_ca() {
            Err(PairProblem::IsAuthority)
        } else {
            Ok(())
        }
    }
}

/// Explains why a chain failed verification.
fn chain_problem(
    chain: &[CertificateDer<'static>],
    authorities: &[Authority],
    now: i64,
) -> PairProblem {
    let intermediates = chain[1..]
        .iter()
        .filter_map(|der| Authority::new(der.clone()).ok());
    let all: Vec<_> = intermediates.chain(authorities.iter().cloned()).collect();
    let invalid_ca = all
        .iter()
        .filter(|ca| ca.has_signed(&chain[0]))
        .find_map(|ca| ca.find_invalid_ca(&all, now));
    invalid_ca.map_or(PairProblem::OtherIssuer, |ca| {
        PairProblem::CaOutsideValidity {
            name: ca.name.clone(),
            validity: ca.validity,
            now,
        }
    })
}

pub fn read_key(key: &[u8]) -> Option<KeyPair> {
    KeyPair::try_from(&pem::private_key(key)?).ok()
}

/// Returns a private key's public key, encoded like the bit string in a certificate.
pub fn public_key_bits(key: &[u8]) -> Option<Vec<u8>> {
    Some(read_key(key)?.der_bytes().to_vec())
}

/// The SHA-256 digest of a private key's SubjectPublicKeyInfo, which is also its fingerprint.
pub fn key_digest(key: &[u8]) -> Option<String> {
    let public = read_key(key)?.subject_public_key_info();
    Some(sha256_digits(&public))
}

impl Pair {
    pub fn key_matches_certificate(&self) -> bool {
        let chain = pem::certificates(&self.certificate).unwrap_or_default();
        let leaf = chain.first().map(|der| X509Certificate::from_der(der));
        matches!((leaf, public_key_bits(&self.key)), (Some(Ok((_, leaf))), Some(bits))
            if leaf.public_key().subject_public_key.data == bits)
    }
}

/// Whether the key matches the certificate, and one of the CAs signed the certificate for client
/// authentication. The current time is ignored, so an expired certificate still passes.
pub fn is_client_of(pair: &Pair, authorities: &[Authority]) -> bool {
    let Ok(chain) = pem::certificates(&pair.certificate) else {
        return false;
    };
    let earliest_expiry = chain
        .iter()
        .filter_map(Validity::in_der)
        .map(|validity| validity.not_after)
        .min()
        .unwrap_or_default();
    pair.key_matches_certificate()
        && verify_chain(&chain, authorities.iter(), earliest_expiry).is_ok()
}

/// The common name of the first certificate in a PEM file.
pub fn common_name(certificate: &[u8]) -> Option<String> {
    let chain = pem::certificates(certificate).ok()?;
    let (_, leaf) = X509Certificate::from_der(&chain[0]).ok()?;
    Some(
        leaf.subject()
            .iter_common_name()
            .next()?
            .as_str()
            .ok()?
            .to_owned(),
    )
}

/// Returns a certificate's subject alternative names, or an empty set if it cannot be parsed.
pub fn names_in(certificate: &CertificateDer<'_>) -> BTreeSet<String> {
    X509Certificate::from_der(certificate).map_or(BTreeSet::new(), |(_, leaf)| names_of(&leaf))
}

pub fn names_of(leaf: &X509Certificate<'_>) -> BTreeSet<String> {
    let extension = leaf.subject_alternative_name().ok().flatten();
    let names = extension
        .iter()
        .flat_map(|extension| &extension.value.general_names);
    names.map(name_text).collect()
}

/// Formats a DNS name or an address as `Request::hosts` stores it. Any other kind of name gets a
/// string that cannot match a host.
pub fn name_text(name: &GeneralName<'_>) -> String {
    match *name {
        GeneralName::DNSName(name) => name.to_ascii_lowercase(),
        GeneralName::IPAddress(bytes) => {
            let address = <[u8; 4]>::try_from(bytes)
                .map(IpAddr::from)
                .or(<[u8; 16]>::try_from(bytes).map(IpAddr::from));
            address.map_or_else(
                |_| name.to_string(),
                |address| address.to_canonical().to_string(),
            )
        }
        _ => name.to_string(),
    }
}

fn verify_chain<'a>(
    chain: &[CertificateDer<'_>],
    authorities: impl Iterator<Item = &'a Authority>,
    now: i64,
) -> Result<(), webpki::Error> {
    let anchors = authorities
        .map(|ca| webpki::anchor_from_trusted_cert(&ca.der))
        .collect::<Result<Vec<_>, _>>()?;
    let time = UnixTime::since_unix_epoch(Duration::from_secs(now.max(0) as u64));
    let leaf = EndEntityCert::try_from(&chain[0])?;
    leaf.verify_for_usage(
        webpki::ALL_VERIFICATION_ALGS,
        &anchors,
        &chain[1..],
        time,
        KeyUsage::client_auth(),
        None,
        None,
    )?;
    Ok(())
}
