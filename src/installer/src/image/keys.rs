//! Parses OpenPGP public keys, and decides whether a key or subkey may sign. The `pgp` crate checks
//! only the cryptography, so this module checks revocation, expiry and key usage.

use anyhow::{Context, Result, bail, ensure};
use pgp::composed::{Deserializable, SignedPublicKey, SignedPublicSubKey};
use pgp::packet::{PublicKey, Signature, SignatureType};
use pgp::ser::Serialize;
use pgp::types::{KeyDetails, PublicParams, Tag, VerifyingKey};

use glowplug_base::text;

pub const MAX_KEY_BYTES: u64 = 1 << 20;

/// Reads every object of one kind from a binary or armoured OpenPGP file.
pub fn parse_all<T: Deserializable>(bytes: &[u8]) -> Result<Vec<T>> {
    let mut objects = Vec::new();
    // A binary key or signature packet starts with a byte in this range. Armour starts with text or
    // a byte-order mark.
    if matches!(bytes.first(), Some(0x80..=0xdf)) {
        objects.extend(T::from_bytes_many(bytes)?.collect::<Result<Vec<_>, _>>()?);
    } else {
        let text = text::decode(bytes)?;
        // The `pgp` crate stops after one armour block, but keyrings are often concatenated with
        // `cat`.
        for (start, _) in text.match_indices("-----BEGIN PGP ") {
            objects.extend(
                T::from_string_many(&text[start..])?
                    .0
                    .collect::<Result<Vec<_>, _>>()?,
            );
        }
    }
    ensure!(!objects.is_empty(), "the file contains none");
    Ok(objects)
}

pub fn parse(bytes: &[u8]) -> Result<Vec<SignedPublicKey>> {
    parse_all(bytes)
        .context("it is not an OpenPGP public key, such as `gpg --armor --export` writes")
}

pub fn fingerprint(key: &impl KeyDetails) -> String {
    hex::encode_upper(key.fingerprint().as_bytes())
}

/// A key or subkey that was valid for making a particular signature.
pub struct Signer {
    pub key: Box<dyn VerifyingKey + Send + Sync>,
    pub fingerprint: String,
}

/// Returns the primary key or subkey of `key` that issued `signature`, or `None` if neither did.
/// Fails if the issuer was not valid for signing.
pub fn signer(
    key: &SignedPublicKey,
    signature: &Signature,
    signed_at: i64,
    revoked: &[&str],
) -> Result<Option<Signer>> {
    let primary = &key.primary_key;
    let subkey = key
        .public_subkeys
        .iter()
        .find(|subkey| issued(&subkey.key, signature));
    if subkey.is_none() && !issued(primary, signature) {
        return Ok(None);
    }
    let name = format!("the key {}", fingerprint(primary));
    let revocations = &key.details.revocation_signatures;
    if revocations
        .iter()
        .any(|revocation| revocation.verify_key(primary).is_ok())
    {
        bail!(
            "{name} is revoked, so nothing signed with it can be trusted; use another release or key"
        );
    }
    let self_signature = newest_self_signature(key)
        .with_context(|| format!("{name} has no valid self-signature"))?;
    check_lifetime(&name, primary, self_signature, signed_at)?;
    let signer = match subkey {
        Some(subkey) => {
            check_subkey(primary, subkey, signed_at, revoked)?;
            Signer {
                fingerprint: fingerprint(&subkey.key),
                key: Box::new(subkey.key.clone()),
            }
        }
        None => {
            ensure!(
                self_signature.key_flags().sign(),
                "{name} is not marked for signing"
            );
            check_strength(&name, primary)?;
            Signer {
                fingerprint: fingerprint(primary),
                key: Box::new(primary.clone()),
            }
        }
    };
    Ok(Some(signer))
}

fn issued(key: &impl KeyDetails, signature: &Signature) -> bool {
    signature.issuer_fingerprint().contains(&&key.fingerprint())
        || signature.issuer_key_id().contains(&&key.legacy_key_id())
}

fn newest_self_signature(key: &SignedPublicKey) -> Option<&Signature> {
    let primary = &key.primary_key;
    let on_user_ids = key.details.users.iter().flat_map(|user| {
        user.signatures.iter().filter(|signature| {
            signature.typ() != Some(SignatureType::CertRevocation)
                && signature
                    .verify_certification(primary, Tag::UserId, &user.id)
                    .is_ok()
        })
    });
    // gpg stores expiry and key usage in the user ID signatures. A direct signature often only
    // names a revoker.
    let direct = key
        .details
        .direct_signatures
        .iter()
        .filter(|signature| signature.verify_key(primary).is_ok());
    newest(on_user_ids).or_else(|| newest(direct))
}

fn newest<'a>(signatures: impl Iterator<Item = &'a Signature>) -> Option<&'a Signature> {
    signatures.max_by_key(|signature| signature.created().map(|time| time.as_secs()))
}

fn check_subkey(
    primary: &PublicKey,
    subkey: &SignedPublicSubKey,
    signed_at: i64,
    revoked: &[&str],
) -> Result<()> {
    let subkey_fingerprint = fingerprint(&subkey.key);
    let name = format!("the subkey {subkey_fingerprint}");
    let valid_signatures = |kind: SignatureType| {
        let of_kind = subkey
            .signatures
            .iter()
            .filter(move |signature| signature.typ() == Some(kind));
        of_kind.filter(|signature| {
            signature
                .verify_subkey_binding(primary, &subkey.key)
                .is_ok()
        })
    };
    // Someone who stole a key can backdate a signature, so a revocation applies regardless of the
    // signature's date.
    if revoked.contains(&subkey_fingerprint.as_str())
        || valid_signatures(SignatureType::SubkeyRevocation)
            .next()
            .is_some()
    {
        bail!("{name} is revoked, so nothing signed with it can be trusted; use a newer release");
    }
    let binding = newest(valid_signatures(SignatureType::SubkeyBinding));
    let binding = binding
        .with_context(|| format!("{name} is not bound to its primary key by a valid signature"))?;
    ensure!(
        binding.key_flags().sign(),
        "{name} is not marked for signing"
    );
    let is_valid_back_signature = |back: &Signature| {
        back.verify_primary_key_binding(&subkey.key, primary)
            .is_ok()
    };
    ensure!(
        binding
            .embedded_signature()
            .is_some_and(is_valid_back_signature),
        "{name} has no valid back-signature"
    );
    check_strength(&name, &subkey.key)?;
    check_lifetime(&name, &subkey.key, binding, signed_at)
}

/// Expiry is checked against the signing time. Otherwise every release would expire along with its
/// subkey.
fn check_lifetime(
    name: &str,
    key: &impl KeyDetails,
    binding: &Signature,
    signed_at: i64,
) -> Result<()> {
    let created = i64::from(key.created_at().as_secs());
    let signed = text::date(signed_at);
    ensure!(
        signed_at >= created,
        "the signature is dated {signed}, before {name} was made"
    );
    if let Some(lifetime) = binding
        .key_expiration_time()
        .and_then(|time| time.as_secs())
    {
        let expired = created + i64::from(lifetime);
        ensure!(
            signed_at < expired,
            "{name} had expired on {} when it signed on {signed}; if it has been extended, get a newer copy of the key",
            text::date(expired)
        );
    }
    Ok(())
}

fn check_strength(name: &str, key: &impl KeyDetails) -> Result<()> {
    let is_weak = match key.public_params() {
        // The encoded parameters are slightly longer than the modulus.
        PublicParams::RSA(parameters) => parameters.write_len() < 2048 / 8,
        PublicParams::DSA(_) => true,
        _ => false,
    };
    ensure!(
        !is_weak,
        "{name} is too weak; sign with RSA of 2048 bits or more, or an elliptic curve"
    );
    Ok(())
}
