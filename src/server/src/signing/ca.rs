//! A CA whose key the server holds. Each certificate is built only from a `Request` and a public
//! key. rcgen cannot do that job: its names hold a single O, so it can neither give a user two
//! groups nor reproduce the name of every adopted CA.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rcgen::{KeyPair, SigningKey};
use x509_cert::attr::AttributeTypeAndValue;
use x509_cert::der::asn1::{BitString, GeneralizedTime, Ia5String, OctetString, UtcTime};
use x509_cert::der::oid::db::{rfc4519, rfc5280, rfc5912, rfc8410};
use x509_cert::der::oid::{AssociatedOid, ObjectIdentifier};
use x509_cert::der::{Any, Decode, Encode, Tag};
use x509_cert::ext::Extension;
use x509_cert::ext::pkix::name::GeneralName;
use x509_cert::ext::pkix::{
    AuthorityKeyIdentifier, BasicConstraints, ExtendedKeyUsage, KeyUsage, KeyUsages,
    SubjectAltName, SubjectKeyIdentifier,
};
use x509_cert::name::{Name, RdnSequence, RelativeDistinguishedName};
use x509_cert::serial_number::SerialNumber;
use x509_cert::spki::{AlgorithmIdentifierOwned, SubjectPublicKeyInfoOwned};
use x509_cert::time::{Time, Validity};
use x509_cert::{Certificate, TbsCertificate, Version};

use glowplug_agent::cluster_secrets;
use glowplug_base::fetch::pem;
use glowplug_base::pki::authority::{self, Authority};
use glowplug_base::pki::leaf::{self, Pair, Profile, Request};
use glowplug_base::pki::validity::MAX_CLOCK_ERROR_SECONDS;
use glowplug_base::text;

/// How much time a reissue adds to a CA.
pub const REISSUE_SECONDS: i64 = 10 * 365 * 86_400;

/// How far a new certificate's validity reaches before and after the present. It starts in the past
/// because a client's clock may be behind, or the server's ahead.
#[derive(Clone, Copy)]
pub struct Term {
    backdating_seconds: i64,
    lifetime_seconds: i64,
}

impl Term {
    /// The whole validity of the CA.
    pub const UNLIMITED: Self = Self {
        backdating_seconds: i64::MAX,
        lifetime_seconds: i64::MAX,
    };

    /// For a certificate that is never renewed.
    pub fn once(lifetime: Duration) -> Self {
        Self {
            backdating_seconds: MAX_CLOCK_ERROR_SECONDS,
            lifetime_seconds: lifetime.as_secs().try_into().unwrap_or(i64::MAX),
        }
    }

    /// For a node's certificate. A node renews after a share of the whole validity, so the
    /// backdating is limited to a tenth of the lifetime.
    pub fn renewed(lifetime: Duration) -> Self {
        let term = Self::once(lifetime);
        Self {
            backdating_seconds: term.backdating_seconds.min(term.lifetime_seconds / 10),
            ..term
        }
    }
}

fn new_serial() -> Result<SerialNumber> {
    let mut serial = *uuid::Uuid::new_v4().as_bytes();
    // The top bits make the number positive, with no leading zero byte.
    serial[0] = serial[0] & 0x3f | 0x40;
    Ok(SerialNumber::new(&serial)?)
}

pub struct Ca {
    pub authority: Authority,
    /// The CA's certificate and those of any CAs above it, in PEM form.
    pub bundle: String,
    key: KeyPair,
    algorithm: AlgorithmIdentifierOwned,
    subject: Name,
    key_id: Option<OctetString>,
}

impl Ca {
    pub fn new(pair: &Pair) -> Result<Self> {
        let chain = Authority::parse_all(&pair.certificate)?;
        let key = leaf::read_key(&pair.key).context(
            "its key is not an RSA, ECDSA or Ed25519 private key in PEM form, with no password",
        )?;
        ensure!(
            pair.key_matches_certificate(),
            "its key belongs to another certificate"
        );
        let certificate = Certificate::from_der(&chain[0].der)?.tbs_certificate;
        Ok(Self {
            bundle: authority::bundle(&chain),
            authority: chain[0].clone(),
            algorithm: signature_algorithm(&key)?,
            key,
            key_id: certificate
                .get::<SubjectKeyIdentifier>()?
                .map(|(_, id)| id.0),
            subject: certificate.subject,
        })
    }

    /// Signs a certificate that expires no later than the CA. `public_key` is a
    /// SubjectPublicKeyInfo.
    pub fn sign(
        &self,
        request: &Request,
        more_groups: &[String],
        public_key: &[u8],
        term: Term,
    ) -> Result<String> {
        let (now, ca_validity) = (text::unix_now(), self.authority.validity);
        ensure!(
            ca_validity.includes(now),
            "the CA ({}) {}; if this clock is right, stop the server and run glowplug-server reissue",
            self.authority.name,
            ca_validity.explain_invalid(now)
        );
        let start = now.saturating_sub(term.backdating_seconds);
        let end = now.saturating_add(term.lifetime_seconds);
        let body = TbsCertificate {
            version: Version::V3,
            serial_number: new_serial()?,
            signature: self.algorithm.clone(),
            issuer: self.subject.clone(),
            validity: Validity {
                not_before: time(start.max(ca_validity.not_before))?,
                not_after: time(end.min(ca_validity.not_after))?,
            },
            subject: subject(request, more_groups)?,
            subject_public_key_info: SubjectPublicKeyInfoOwned::from_der(public_key)?,
            issuer_unique_id: None,
            subject_unique_id: None,
            extensions: Some(self.extensions(request)?),
        };
        self.sign_body(body)
    }

    /// Reissues a certificate with a later expiry, and with an earlier start if it is not valid yet.
    /// It must be this CA's own, or one that this CA signed.
    pub fn sign_again(&self, certificate: &[u8]) -> Result<String> {
        let (der, now) = (pem::certificates(certificate)?.remove(0), text::unix_now());
        ensure!(
            self.authority.has_signed(&der),
            "another CA signed the certificate"
        );
        let mut body = Certificate::from_der(&der)?.tbs_certificate;
        (body.serial_number, body.signature) = (new_serial()?, self.algorithm.clone());
        // Nodes compare both dates to tell which of two certificates is newer.
        let start = body.validity.not_before.to_unix_duration().as_secs() as i64;
        body.validity.not_before = time(match start < now {
            true => start + 1,
            false => cluster_secrets::ca_validity(now).not_before,
        })?;
        let end = body.validity.not_after.to_unix_duration().as_secs() as i64;
        body.validity.not_after = time(end.max(now) + REISSUE_SECONDS)?;
        self.sign_body(body)
    }

    /// Signs the certificate of a self-signed CA, so that a client that trusts only this CA accepts what
    /// that one signs.
    pub fn cross_sign(&self, other: &Self) -> Result<String> {
        let mut body = Certificate::from_der(&other.authority.der)?.tbs_certificate;
        (body.serial_number, body.signature) = (new_serial()?, self.algorithm.clone());
        body.issuer = self.subject.clone();
        let end = (self.authority.validity.not_after).min(other.authority.validity.not_after);
        body.validity.not_after = time(end)?;
        (body.extensions.get_or_insert_default()).extend(self.authority_key_extension()?);
        self.sign_body(body)
    }

    fn authority_key_extension(&self) -> Result<Option<Extension>> {
        let id = AuthorityKeyIdentifier {
            key_identifier: self.key_id.clone(),
            ..Default::default()
        };
        (self.key_id.is_some().then(|| extension(&id, false))).transpose()
    }

    fn sign_body(&self, body: TbsCertificate) -> Result<String> {
        let certificate = Certificate {
            signature: BitString::from_bytes(&self.key.sign(&body.to_der()?)?)?,
            signature_algorithm: self.algorithm.clone(),
            tbs_certificate: body,
        };
        Ok(pem::encode([&certificate.to_der()?.into()]))
    }

    fn extensions(&self, request: &Request) -> Result<Vec<Extension>> {
        let mut usages = vec![rfc5280::ID_KP_CLIENT_AUTH];
        if request.profile == Profile::ClientServer {
            usages.insert(0, rfc5280::ID_KP_SERVER_AUTH);
        }
        let no_ca = BasicConstraints {
            ca: false,
            path_len_constraint: None,
        };
        let mut extensions = vec![
            extension(&KeyUsage(KeyUsages::DigitalSignature.into()), true)?,
            extension(&ExtendedKeyUsage(usages), false)?,
            extension(&no_ca, true)?,
        ];
        extensions.extend(self.authority_key_extension()?);
        if !request.hosts.is_empty() {
            let name = |host: &String| match host.parse::<IpAddr>() {
                Ok(address) => Ok(address.into()),
                Err(_) => Ia5String::new(host).map(GeneralName::DnsName),
            };
            let names = request.hosts.iter().map(name).collect::<Result<_, _>>()?;
            extensions.push(extension(&SubjectAltName(names), false)?);
        }
        Ok(extensions)
    }
}

fn extension<T: AssociatedOid + Encode>(value: &T, critical: bool) -> Result<Extension> {
    Ok(Extension {
        extn_id: T::OID,
        critical,
        extn_value: OctetString::new(value.to_der()?)?,
    })
}

fn subject(request: &Request, more_groups: &[String]) -> Result<Name> {
    let groups = request.organisation.iter().chain(more_groups);
    let parts = groups.map(|group| (rfc4519::O, group));
    let part = |(oid, text): (ObjectIdentifier, &String)| {
        let value = Any::new(Tag::Utf8String, text.as_bytes())?;
        RelativeDistinguishedName::try_from(vec![AttributeTypeAndValue { oid, value }])
    };
    let parts = parts.chain([(rfc4519::CN, &request.common_name)]).map(part);
    Ok(RdnSequence(parts.collect::<Result<_, _>>()?))
}

/// RFC 5280 requires UTCTime for dates up to 2049, and GeneralizedTime after that.
fn time(unix_seconds: i64) -> Result<Time> {
    let since = Duration::from_secs(unix_seconds.try_into()?);
    let short = UtcTime::from_unix_duration(since).map(Time::from);
    Ok(short.or_else(|_| GeneralizedTime::from_unix_duration(since).map(Time::from))?)
}

fn signature_algorithm(key: &KeyPair) -> Result<AlgorithmIdentifierOwned> {
    let known = [
        (
            &rcgen::PKCS_ECDSA_P256_SHA256,
            rfc5912::ECDSA_WITH_SHA_256,
            None,
        ),
        (
            &rcgen::PKCS_ECDSA_P384_SHA384,
            rfc5912::ECDSA_WITH_SHA_384,
            None,
        ),
        (
            &rcgen::PKCS_ECDSA_P521_SHA512,
            rfc5912::ECDSA_WITH_SHA_512,
            None,
        ),
        (
            &rcgen::PKCS_RSA_SHA256,
            rfc5912::SHA_256_WITH_RSA_ENCRYPTION,
            Some(Any::null()),
        ),
        (&rcgen::PKCS_ED25519, rfc8410::ID_ED_25519, None),
    ];
    match known
        .into_iter()
        .find(|(algorithm, ..)| *algorithm == key.algorithm())
    {
        Some((_, oid, parameters)) => Ok(AlgorithmIdentifierOwned { oid, parameters }),
        None => bail!("the server cannot sign with this type of key"),
    }
}
