//! Parses a certificate signing request. It may hold only a subject of CN and O, names and usages,
//! because cfssl would copy anything else into the certificate.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use x509_cert::der::asn1::AnyRef;
use x509_cert::der::{Decode, Encode};
use x509_cert::request::CertReq;
use x509_cert::spki::AlgorithmIdentifierOwned;
use x509_parser::oid_registry::{OID_X509_COMMON_NAME, OID_X509_ORGANIZATION_NAME};
use x509_parser::prelude::{
    FromDer, GeneralName, ParsedCriAttribute, ParsedExtension, X509CertificationRequest,
};

use glowplug_base::pki::leaf;
use glowplug_base::text;

pub struct Csr {
    /// The request, encoded again from the bytes that were checked, so that cfssl sees nothing
    /// else.
    pub pem: String,
    /// The SubjectPublicKeyInfo. `key_bits` is the bare public key inside it.
    pub public_key: Vec<u8>,
    pub key_bits: Vec<u8>,
    pub common_names: Vec<String>,
    pub organisations: Vec<String>,
    pub names: BTreeSet<String>,
}

impl Csr {
    pub fn parse(written: &str) -> Result<Self> {
        const UNREADABLE: &str = "the request is not a CSR in PEM form";
        let der = pem::parse(written)
            .ok()
            .context(UNREADABLE)?
            .into_contents();
        let Ok(([], request)) = X509CertificationRequest::from_der(&der) else {
            bail!(UNREADABLE);
        };
        let info = &request.certification_request_info;
        let mut csr = Self {
            pem: pem::encode(&pem::Pem::new("CERTIFICATE REQUEST", der.clone())),
            public_key: info.subject_pki.raw.to_vec(),
            key_bits: info.subject_pki.subject_public_key.data.to_vec(),
            common_names: Vec::new(),
            organisations: Vec::new(),
            names: BTreeSet::new(),
        };
        for part in info.subject.iter_attributes() {
            let value = part.as_str().ok().context(UNREADABLE)?.to_owned();
            match part.attr_type() {
                kind if *kind == OID_X509_COMMON_NAME => csr.common_names.push(value),
                kind if *kind == OID_X509_ORGANIZATION_NAME => csr.organisations.push(value),
                _ => bail!("the subject may hold only CN and O"),
            }
        }
        for attribute in info.iter_attributes() {
            let ParsedCriAttribute::ExtensionRequest(wanted) = attribute.parsed_attribute() else {
                bail!("the request may hold no attribute but its extensions");
            };
            for extension in &wanted.extensions {
                csr.add(extension.parsed_extension())?;
            }
        }
        let strict = CertReq::from_der(&der).ok().context(UNREADABLE)?;
        let mut attributes = strict.info.attributes.iter();
        ensure!(
            attributes.all(|attribute| attribute.values.len() == 1),
            UNREADABLE
        );
        csr.check_signature(&strict, info.raw)?;
        Ok(csr)
    }

    fn add(&mut self, extension: &ParsedExtension<'_>) -> Result<()> {
        match extension {
            ParsedExtension::SubjectAlternativeName(names) => {
                for name in &names.general_names {
                    let shown = leaf::name_text(name);
                    ensure!(
                        matches!(name, GeneralName::DNSName(_) | GeneralName::IPAddress(_)),
                        "the name {} is not a DNS name or an IP address",
                        text::excerpt(&shown)
                    );
                    self.names.insert(shown);
                }
            }
            ParsedExtension::BasicConstraints(wanted) => ensure!(!wanted.ca, "it asks to be a CA"),
            // Every signer sets these extensions itself.
            ParsedExtension::KeyUsage(_)
            | ParsedExtension::ExtendedKeyUsage(_)
            | ParsedExtension::SubjectKeyIdentifier(_) => {}
            _ => bail!("the request has an extension that no node needs"),
        }
        Ok(())
    }

    /// The signature proves that the sender holds the key, and that the key's type and size are
    /// acceptable.
    fn check_signature(&self, request: &CertReq, signed: &[u8]) -> Result<()> {
        let contents = |id: &AlgorithmIdentifierOwned| {
            anyhow::Ok(AnyRef::from_der(&id.to_der()?)?.value().to_vec())
        };
        let (key, signature) = (
            contents(&request.info.public_key.algorithm)?,
            contents(&request.algorithm)?,
        );
        let is_sound = webpki::ALL_VERIFICATION_ALGS.iter().any(|algorithm| {
            *algorithm.public_key_alg_id() == key[..]
                && *algorithm.signature_alg_id() == signature[..]
                && algorithm
                    .verify_signature(&self.key_bits, signed, request.signature.raw_bytes())
                    .is_ok()
        });
        ensure!(
            is_sound,
            "the request's signature is wrong, or its key is too weak"
        );
        Ok(())
    }
}
