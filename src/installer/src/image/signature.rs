//! Verifies a detached OpenPGP signature against a stream of any length.

use anyhow::{Context, Result, anyhow, bail, ensure};
use aws_lc_rs::digest::{Context as Hasher, SHA256, SHA512};
use pgp::composed::{DetachedSignature, SignedPublicKey};
use pgp::crypto::hash::HashAlgorithm;
use pgp::packet::{Signature, SignatureType, SignatureVersion};
use sha2::digest::DynDigest;

use glowplug_base::text;

use super::keys::{self, Signer};
use super::sha2::Sha2;

pub const MAX_SIGNATURE_BYTES: u64 = 64 << 10;

/// The signatures of one file, before their issuers have been looked up.
pub struct UncheckedSignatures(Vec<Signature>);

/// A signature whose issuer is trusted. The file still has to be hashed and verified against it.
pub struct TrustedSignature {
    signature: Signature,
    hash: HashAlgorithm,
    signer: Signer,
    signed_at: i64,
    listed: Option<ListedDigest>,
}

/// A file's digest from a list of releases. The signature alone would also accept any other signed
/// release.
#[derive(Clone)]
pub struct ListedDigest {
    /// The digest in lower-case hex.
    pub sha256: String,
    pub list: String,
}

pub struct Verifier<'a> {
    trusted_signature: &'a TrustedSignature,
    hasher: Box<dyn DynDigest + Send>,
    /// A second hasher for the listed SHA-256 digest, used if the signature has a different hash
    /// algorithm.
    listed_hasher: Option<Hasher>,
}

impl UncheckedSignatures {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let signatures = keys::parse_all::<DetachedSignature>(bytes)
            .context("it is not a detached OpenPGP signature")?;
        Ok(Self(
            signatures
                .into_iter()
                .map(|detached| detached.signature)
                .collect(),
        ))
    }

    pub fn issuers(&self) -> String {
        let name = |signature: &Signature| {
            let fingerprint = signature
                .issuer_fingerprint()
                .first()
                .map(|fingerprint| hex::encode_upper(fingerprint.as_bytes()));
            let id = signature.issuer_key_id().first().map(hex::encode_upper);
            fingerprint
                .or(id)
                .unwrap_or_else(|| "an unnamed key".to_owned())
        };
        self.0.iter().map(name).collect::<Vec<_>>().join(", ")
    }

    /// Returns `None` if none of `keys` issued a signature. Fails if some did, but none of those
    /// signatures is acceptable.
    pub fn find_trusted(
        &self,
        keys: &[SignedPublicKey],
        revoked: &[&str],
    ) -> Result<Option<TrustedSignature>> {
        let mut last_error = None;
        for signature in &self.0 {
            match check_signature(signature, keys, revoked) {
                Ok(None) => {}
                Ok(seal) => return Ok(seal),
                Err(error) => last_error = Some(error),
            }
        }
        last_error.map_or(Ok(None), Err)
    }
}

fn check_signature(
    signature: &Signature,
    keys: &[SignedPublicKey],
    revoked: &[&str],
) -> Result<Option<TrustedSignature>> {
    ensure!(
        signature.version() == SignatureVersion::V4,
        "the signature is not an OpenPGP version 4 signature"
    );
    let signed_at = i64::from(
        signature
            .created()
            .context("the signature has no date")?
            .as_secs(),
    );
    // Every copy of the key is checked, so that an old copy cannot hide a revocation.
    let signers = keys
        .iter()
        .map(|key| keys::signer(key, signature, signed_at, revoked))
        .collect::<Result<Vec<_>>>()?;
    let Some(signer) = signers.into_iter().flatten().next() else {
        return Ok(None);
    };
    ensure!(
        signature.typ() == Some(SignatureType::Binary),
        "the signature is not over binary data; sign without --textmode"
    );
    use HashAlgorithm::{Sha3_256, Sha3_512, Sha224, Sha256, Sha384, Sha512};
    let hash = match signature.hash_alg() {
        Some(hash @ (Sha224 | Sha256 | Sha384 | Sha512 | Sha3_256 | Sha3_512)) => hash,
        weak => bail!(
            "the signature uses the weak hash {}; sign with SHA256 or SHA512",
            weak.unwrap_or(HashAlgorithm::None)
                .to_string()
                .to_uppercase()
        ),
    };
    if let Some(lifetime) = signature
        .signature_expiration_time()
        .and_then(|time| time.as_secs())
    {
        let expired = signed_at + i64::from(lifetime);
        ensure!(
            text::unix_now() < expired,
            "the signature expired on {}; check the clock",
            text::date(expired)
        );
    }
    Ok(Some(TrustedSignature {
        signature: signature.clone(),
        hash,
        signer,
        signed_at,
        listed: None,
    }))
}

impl TrustedSignature {
    pub fn signer(&self) -> &str {
        &self.signer.fingerprint
    }

    pub fn verifier(&self) -> Result<Verifier<'_>> {
        let hasher = match self.hash {
            HashAlgorithm::Sha256 => Box::new(Sha2::new(&SHA256)),
            HashAlgorithm::Sha512 => Box::new(Sha2::new(&SHA512)),
            other => other.new_hasher()?,
        };
        let needs_listed_hasher = self.listed.is_some() && self.hash != HashAlgorithm::Sha256;
        let listed_hasher = needs_listed_hasher.then(|| Hasher::new(&SHA256));
        Ok(Verifier {
            trusted_signature: self,
            hasher,
            listed_hasher,
        })
    }

    pub fn listed(&self) -> Option<&ListedDigest> {
        self.listed.as_ref()
    }

    pub fn with_digest(self, listed: Option<ListedDigest>) -> Self {
        Self { listed, ..self }
    }
}

impl std::fmt::Display for TrustedSignature {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            formatter,
            "{} on {}",
            self.signer.fingerprint,
            text::date(self.signed_at)
        )
    }
}

impl Verifier<'_> {
    pub fn update(&mut self, bytes: &[u8]) {
        self.hasher.update(bytes);
        self.listed_hasher
            .iter_mut()
            .for_each(|listed_hasher| listed_hasher.update(bytes));
    }

    /// Checks the signature, and returns the file's digest in the form `sha512-HEX`.
    pub fn finish(mut self) -> Result<String> {
        let TrustedSignature {
            signature,
            hash,
            signer,
            listed,
            ..
        } = self.trusted_signature;
        let digest = self.hasher.box_clone().finalize();
        let (config, value) = signature
            .config()
            .zip(signature.signature())
            .context("the signature is incomplete")?;
        let hashed = config.hash_signature_data(&mut self.hasher)?;
        self.hasher.update(&config.trailer(hashed)?);
        signer.key.verify(*hash, &self.hasher.finalize(), value).map_err(|_| {
            anyhow!(
                "bad signature: the file is not the one that {} signed, so it is damaged, truncated or was \
                 tampered with; fetch it and its signature again, or repair the mirror",
                signer.fingerprint
            )
        })?;
        if let Some(ListedDigest { sha256, list }) = listed {
            let actual = self.listed_hasher.map_or_else(
                || hex::encode(&digest),
                |hasher| hex::encode(hasher.finish()),
            );
            ensure!(
                actual == *sha256,
                "wrong digest: the file's SHA-256 is {actual}, and {list} gives {sha256}; fetch both again, or repair the mirror"
            );
        }
        Ok(format!(
            "{}-{}",
            hash.to_string().to_lowercase(),
            hex::encode(digest)
        ))
    }
}

impl std::io::Write for Verifier<'_> {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}
