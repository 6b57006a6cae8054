//! TPM public keys as TPMT_PUBLIC structures, built from the TCG's default templates.

use anyhow::{Context, Result, bail};
use sha2::{Digest, Sha256};

use crate::hash::sha256_digits;

/// Each template holds the fields that precede the key itself. The long value in the endorsement
/// templates is the digest of PolicySecret(endorsement).
const P256_ENDORSEMENT: &str = "0023 000b 000300b2 \
    0020 837197674484b3f81a90cc8d46a5d724fd52d76e06520b64f2a1da1b331469aa \
    0006 0080 0043 0010 0003 0010";
const RSA_ENDORSEMENT: &str = "0001 000b 000300b2 \
    0020 837197674484b3f81a90cc8d46a5d724fd52d76e06520b64f2a1da1b331469aa \
    0006 0080 0043 0010 0800 00000000";
const ATTESTATION: &str = "0023 000b 00050472 0000 0010 0018 000b 0003 0010";

/// The DER bytes of a SubjectPublicKeyInfo that surround a P-256 or RSA 2048 key. They are constant
/// because both keys have a fixed size.
const P256_DER_START: &str = "3059 3013 0607 2a8648ce3d0201 0608 2a8648ce3d030107 0342 00";
const RSA_DER_START: &str = "30820122 300d 0609 2a864886f70d010101 0500 0382010f 00 \
    3082010a 02820101 00";
const RSA_DER_END: &str = "0203 010001";

fn bytes(spaced_hex: &str) -> Vec<u8> {
    hex::decode(spaced_hex.replace(' ', "")).unwrap_or_default()
}

/// Prefixes bytes with their 16-bit length, as in a TPM2B structure.
pub fn sized(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u16).to_be_bytes(), bytes].concat()
}

/// Returns the templates in the order to try them. A TPM creates a P-256 key far faster than an RSA
/// key.
pub fn endorsement_templates() -> [Vec<u8>; 2] {
    [
        [bytes(P256_ENDORSEMENT), sized(&[0; 32]), sized(&[0; 32])].concat(),
        [bytes(RSA_ENDORSEMENT), sized(&[0; 256])].concat(),
    ]
}

pub fn attestation_template() -> Vec<u8> {
    [bytes(ATTESTATION), vec![0; 4]].concat()
}

/// Returns the TPM Name of the attestation key. The key must match glowplug's template, which
/// guarantees that it cannot leave its TPM.
pub fn attestation_name(public: &[u8]) -> Result<Vec<u8>> {
    if !public.starts_with(&bytes(ATTESTATION)) {
        bail!("the attestation key does not match glowplug's template");
    }
    Ok([&[0, 0x0b], &Sha256::digest(public)[..]].concat())
}

pub enum Endorsement {
    /// An uncompressed point.
    P256(Vec<u8>),
    /// A modulus of 2048 bits.
    Rsa(Vec<u8>),
}

impl Endorsement {
    pub fn parse(public: &[u8]) -> Result<Self> {
        if let Some(rest) = public.strip_prefix(&bytes(P256_ENDORSEMENT)[..]) {
            let mut point = Reader(rest);
            let (x, y) = (point.padded(32)?, point.padded(32)?);
            Ok(Self::P256([vec![4], x, y].concat()))
        } else if let Some(rest) = public.strip_prefix(&bytes(RSA_ENDORSEMENT)[..]) {
            Ok(Self::Rsa(Reader(rest).padded(256)?))
        } else {
            bail!("the endorsement key does not match the default P-256 or RSA 2048 template")
        }
    }

    /// Returns the key's SubjectPublicKeyInfo, as it appears in the manufacturer's certificate.
    pub fn der(&self) -> Vec<u8> {
        match self {
            Self::P256(point) => [&bytes(P256_DER_START)[..], point].concat(),
            Self::Rsa(modulus) => {
                [&bytes(RSA_DER_START)[..], modulus, &bytes(RSA_DER_END)].concat()
            }
        }
    }

    pub fn digest(&self) -> String {
        sha256_digits(&self.der())
    }
}

/// Reads big-endian values from the front of a byte slice.
pub struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    const WRONG_LENGTH: &'static str = "a TPM structure has a wrong length";

    pub fn number(&mut self) -> Result<u32> {
        let (number, rest) = self.0.split_first_chunk().context(Self::WRONG_LENGTH)?;
        self.0 = rest;
        Ok(u32::from_be_bytes(*number))
    }

    pub fn sized(&mut self) -> Result<&'a [u8]> {
        let (size, rest) = self.0.split_first_chunk().context(Self::WRONG_LENGTH)?;
        let parts = rest.split_at_checked(u16::from_be_bytes(*size).into());
        let (value, rest) = parts.context(Self::WRONG_LENGTH)?;
        self.0 = rest;
        Ok(value)
    }

    /// Reads a length-prefixed number and pads it to `size` bytes. Some TPMs drop leading zeros.
    fn padded(&mut self, size: usize) -> Result<Vec<u8>> {
        let value = self.sized()?;
        let zeros = size.checked_sub(value.len()).context(Self::WRONG_LENGTH)?;
        Ok([&vec![0; zeros], value].concat())
    }
}
