//! Hashes in the form that Ignition uses: `sha256-HEX` or `sha512-HEX`.

use std::io::Write;

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256, Sha512};

fn digest<D: Digest + Write>(input: &mut impl std::io::Read) -> std::io::Result<String> {
    let mut hasher = D::new();
    std::io::copy(input, &mut hasher).map(|_| hex::encode(hasher.finalize()))
}

/// Like `sha256`, but streams a file of any size.
pub fn sha256_of(path: &std::path::Path) -> Result<String> {
    let digits = std::fs::File::open(path).and_then(|mut file| digest::<Sha256>(&mut file));
    let digits = digits.with_context(|| format!("reading {}", path.display()))?;
    Ok(format!("sha256-{digits}"))
}

/// Checks that the input has the hash `expected`, which is `sha256-HEX` or `sha512-HEX`.
pub fn check_hash(mut input: impl std::io::Read, expected: &str) -> Result<()> {
    let actual = match expected.split_once('-') {
        Some(("sha256", _)) => format!("sha256-{}", digest::<Sha256>(&mut input)?),
        _ => format!("sha512-{}", digest::<Sha512>(&mut input)?),
    };
    ensure!(
        actual.eq_ignore_ascii_case(expected),
        "its hash is {actual}, which differs from the expected hash; update the file or the hash"
    );
    Ok(())
}

pub fn sha256(bytes: &[u8]) -> String {
    format!("sha256-{}", sha256_digits(bytes))
}

/// Returns the hash's hex digits alone.
pub fn sha256_digits(bytes: &[u8]) -> String {
    hex::encode(Sha256::digest(bytes))
}

/// Returns the first 16 hex digits of the hash.
pub fn short_sha256(bytes: &[u8]) -> String {
    hex::encode(&Sha256::digest(bytes)[..8])
}
