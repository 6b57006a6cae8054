//! Generates and validates the secrets that an issuer cannot provide: the service account key, the
//! encryption key, the front proxy's files, and CA keys.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use base64::prelude::*;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DistinguishedName, DnType,
    ExtendedKeyUsagePurpose, IsCa, KeyPair, KeyUsagePurpose,
};

use glowplug_base::hash::sha256_digits;
use glowplug_base::pki::authority::Authority;
use glowplug_base::pki::leaf::{self, Pair};
use glowplug_base::pki::validity::Validity;
use glowplug_base::sys::rtc::BUILD_TIME;
use glowplug_cluster::kube::api_server::EncryptionKey;
use glowplug_cluster::kube::control_plane::{
    ENCRYPTION_KEY, FRONT_PROXY_FILES, FRONT_PROXY_NAME, SERVICE_ACCOUNT_KEY,
};

pub const MAX_SECRET_BYTES: u64 = 1 << 20;
const FIRST_KEY_NAME: &str = "key1";

/// The contents of each secret, by file name.
pub type Secrets = BTreeMap<&'static str, Vec<u8>>;

/// Rejects secrets that would stop the API server, or that would let a certificate signed by one of
/// `cluster_cas` impersonate other users.
pub fn check(secrets: &Secrets, cluster_cas: &[Authority]) -> Result<()> {
    if let Some(key) = secrets.get(ENCRYPTION_KEY) {
        encryption_keys(key)?;
    }
    if let Some(key) = secrets.get(SERVICE_ACCOUNT_KEY) {
        let is_usable =
            leaf::read_key(key).is_some_and(|key| key.algorithm() != &rcgen::PKCS_ED25519);
        ensure!(
            is_usable,
            "the secret {SERVICE_ACCOUNT_KEY} is not an RSA or ECDSA private key in PEM form"
        );
    }
    let [Some(ca), Some(certificate), Some(key)] = FRONT_PROXY_FILES.map(|name| secrets.get(name))
    else {
        return Ok(());
    };
    let [ca_name, certificate_name, key_name] = FRONT_PROXY_FILES;
    let proxy_cas = Authority::parse_all(ca).with_context(|| format!("the secret {ca_name}"))?;
    ensure!(
        proxy_cas
            .iter()
            .all(|proxy| cluster_cas.iter().all(|cluster| !proxy.covers(cluster))),
        "the secret {ca_name} holds the cluster's own CA or its issuer, so a node's certificate could pose as the front proxy; give the front proxy a CA of its own"
    );
    ensure!(
        leaf::is_client_of(
            &Pair {
                certificate: certificate.clone(),
                key: key.clone()
            },
            &proxy_cas
        ),
        "the secret {certificate_name} is not a client certificate for {key_name} that {ca_name} signed"
    );
    let name = proxy_name(secrets);
    ensure!(
        !name.contains([',', '"', '$']),
        "the common name of {certificate_name} cannot be passed to the API server; use one without a comma, a double quote or $"
    );
    Ok(())
}

pub fn proxy_name(secrets: &Secrets) -> String {
    secrets
        .get(FRONT_PROXY_FILES[1])
        .and_then(|pem| leaf::common_name(pem))
        .unwrap_or_else(|| FRONT_PROXY_NAME.to_owned())
}

/// Reads `encryption.key`, which has a key in base64 on each line. The first is the one in use. A key
/// that a rotation made has its name and a colon in front.
pub fn encryption_keys(contents: &[u8]) -> Result<Vec<EncryptionKey>> {
    let read_line = |line: &str| {
        let (name, secret) = line.split_once(':').unwrap_or((FIRST_KEY_NAME, line));
        let is_valid = (BASE64_STANDARD.decode(secret)).is_ok_and(|bytes| bytes.len() == 32);
        (is_valid && !name.is_empty()).then(|| EncryptionKey {
            name: name.to_owned(),
            secret: secret.to_owned(),
        })
    };
    let lines = glowplug_base::text::decode(contents).map(str::split_whitespace);
    let keys: Option<Vec<_>> = lines.ok().and_then(|lines| lines.map(read_line).collect());
    let has_distinct_names = |keys: &Vec<EncryptionKey>| {
        !keys.is_empty()
            && BTreeSet::from_iter(keys.iter().map(|key| &key.name)).len() == keys.len()
    };
    keys.filter(has_distinct_names).with_context(|| {
        format!("the secret {ENCRYPTION_KEY} is not 32 bytes in base64; restore it, or for a new cluster use head -c 32 /dev/urandom | base64")
    })
}

/// Returns a digest that identifies the encryption key in use without revealing it.
pub fn encryption_key_digest(contents: &[u8]) -> Option<String> {
    let key = encryption_keys(contents).ok()?.remove(0);
    Some(sha256_digits(key.secret.as_bytes()))
}

/// Returns the public keys whose tokens are valid. During a rotation, `signing-key.pem` has a second
/// public key after the private key.
pub fn token_verifying_keys(contents: &[u8]) -> Option<String> {
    let (own, text) = (
        leaf::read_key(contents)?.public_key_pem(),
        String::from_utf8_lossy(contents),
    );
    let others = (text.find("-----BEGIN PUBLIC KEY-----")).map_or("", |start| &text[start..]);
    Some(if others.is_empty() || others == own {
        own
    } else {
        own + others
    })
}

pub fn new_encryption_key() -> Result<String> {
    let mut key = [0; 32];
    aws_lc_rs::rand::fill(&mut key)
        .ok()
        .context("making a key")?;
    Ok(BASE64_STANDARD.encode(key) + "\n")
}

/// Converts a secret to the canonical form in which it is stored, however the user's file was
/// formatted.
pub fn normalise(name: &str, contents: &[u8]) -> Result<String> {
    match name {
        ENCRYPTION_KEY => {
            let line = |key: EncryptionKey| match key.name.as_str() {
                FIRST_KEY_NAME => format!("{}\n", key.secret),
                name => format!("{name}:{}\n", key.secret),
            };
            Ok(encryption_keys(contents)?.into_iter().map(line).collect())
        }
        _ => glowplug_base::fetch::pem::normalise(contents)
            .with_context(|| format!("the secret {name}")),
    }
}

/// Generates a P-256 key, the default for cfssl's CAs too. These keys are used in every handshake
/// and signature.
pub fn new_identity_key() -> Result<KeyPair> {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).context("making a key")
}

/// Generates a key for signing service account tokens. It is an RSA key, because RS256 is the one
/// algorithm that every OpenID Connect verifier accepts. A larger key would take seconds to make.
pub fn new_signing_key() -> Result<String> {
    let key = KeyPair::generate_rsa_for(&rcgen::PKCS_RSA_SHA256, rcgen::RsaKeySize::_2048);
    Ok(key.context("making a key")?.serialize_pem())
}

/// Returns the validity of a new CA: from two days ago, for twenty years. The clock may be wrong, so
/// the period also covers the same span around the time when glowplug was built.
pub fn ca_validity(now: i64) -> Validity {
    const DAY: i64 = 86_400;
    Validity {
        not_before: (now.min(BUILD_TIME) - 2 * DAY).max(0),
        not_after: now.max(BUILD_TIME) + 7305 * DAY,
    }
}

/// Returns the parameters of a certificate that lasts as long as a CA.
fn certificate_parameters(name: &str) -> CertificateParams {
    let validity = ca_validity(glowplug_base::text::unix_now());
    let date =
        |seconds: i64| rcgen::date_time_ymd(1970, 1, 1) + Duration::from_secs(seconds as u64);
    let mut parameters = CertificateParams::default();
    parameters.distinguished_name = DistinguishedName::new();
    parameters.distinguished_name.push(DnType::CommonName, name);
    (parameters.not_before, parameters.not_after) =
        (date(validity.not_before), date(validity.not_after));
    parameters
}

fn ca_parameters(name: &str, max_intermediates: u8) -> CertificateParams {
    let mut ca = certificate_parameters(name);
    ca.is_ca = IsCa::Ca(BasicConstraints::Constrained(max_intermediates));
    ca.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    ca
}

pub fn self_signed(name: &str, key: &KeyPair) -> Result<String> {
    Ok(certificate_parameters(name).self_signed(key)?.pem())
}

/// Generates a CA. It allows one intermediate, so that it can cross-sign its successor.
pub fn new_authority(name: &str) -> Result<Pair> {
    let key = new_identity_key()?;
    Ok(Pair {
        certificate: ca_parameters(name, 1).self_signed(&key)?.pem().into_bytes(),
        key: key.serialize_pem().into_bytes(),
    })
}

/// Generates the front proxy's CA certificate, client certificate and client key. The CA's key is
/// discarded, so the CA can never sign anything else.
pub fn new_front_proxy(ca_name: &str) -> Result<[String; 3]> {
    let (ca, mut client) = (
        ca_parameters(ca_name, 0),
        certificate_parameters(FRONT_PROXY_NAME),
    );
    (client.key_usages, client.extended_key_usages) = (
        vec![KeyUsagePurpose::DigitalSignature],
        vec![ExtendedKeyUsagePurpose::ClientAuth],
    );
    client.use_authority_key_identifier_extension = true;
    let (issuer, key) = (
        CertifiedIssuer::self_signed(ca, KeyPair::generate()?)?,
        KeyPair::generate()?,
    );
    Ok([
        issuer.pem(),
        client.signed_by(&key, &issuer)?.pem(),
        key.serialize_pem(),
    ])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ca_from_a_wrong_clock_is_valid_both_then_and_at_the_right_time() {
        let right_time = BUILD_TIME + 86_400;
        for wrong_time in [0, right_time - 9800 * 86_400, right_time + 3 * 86_400] {
            let validity = ca_validity(wrong_time);
            assert!(validity.includes(wrong_time) && validity.includes(right_time));
        }
    }
}
