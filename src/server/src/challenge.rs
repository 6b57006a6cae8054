//! The server's side of credential activation: TPM2_MakeCredential, and the challenges that are
//! open. They live in memory, since a node whose challenge is lost asks for another.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use aws_lc_rs::cipher::{AES_128, EncryptingKey, EncryptionContext, UnboundCipherKey};
use aws_lc_rs::error::Unspecified;
use aws_lc_rs::rsa::{OAEP_SHA256_MGF1SHA256, OaepPublicEncryptingKey, PublicEncryptingKey};
use aws_lc_rs::{agreement, constant_time, hmac, rand};
use sha2::{Digest, Sha256};

use glowplug_base::pki::tpm::proof;
use glowplug_base::pki::tpm::public::{self, Endorsement, sized};
use glowplug_cluster::protocol::EnrolmentResponse;

const LIFETIME: Duration = Duration::from_secs(300);
/// For one machine.
const MAX_OPEN: usize = 16;
const LABEL: &[u8] = b"IDENTITY\0";

struct Open {
    fingerprint: String,
    /// The TPM that it was made for.
    digest: String,
    secret: [u8; 32],
    since: Instant,
}

#[derive(Default)]
pub struct Challenges(Mutex<HashMap<i64, Vec<Open>>>);

impl Challenges {
    fn all(&self) -> MutexGuard<'_, HashMap<i64, Vec<Open>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// One that only the TPM with these keys can answer. With `wanted`, that must be its digest. The
    /// keys are in hex.
    pub fn open(
        &self,
        machine: i64,
        fingerprint: &str,
        wanted: Option<&str>,
        endorsement: &str,
        attestation: &str,
    ) -> Result<EnrolmentResponse> {
        // The key that is checked is the key that is used.
        let endorsement = Endorsement::parse(&hex::decode(endorsement)?)?;
        let digest = endorsement.digest();
        ensure!(
            wanted.is_none_or(|wanted| wanted == digest),
            "its TPM is another one, whose endorsement key has the digest {digest}"
        );
        let name = public::attestation_name(&hex::decode(attestation)?)?;
        let made = random()
            .and_then(|secret| Ok((secret, make_credential(&endorsement, &name, &secret)?)));
        let (secret, (blob, wrapped)) = made
            .ok()
            .context("its endorsement key is not a valid key")?;
        let mut all = self.all();
        let open = all.entry(machine).or_default();
        open.retain(|own| own.fingerprint != fingerprint);
        open.truncate(MAX_OPEN - 1);
        let (fingerprint, since) = (fingerprint.to_owned(), Instant::now());
        open.insert(
            0,
            Open {
                fingerprint,
                digest,
                secret,
                since,
            },
        );
        Ok(EnrolmentResponse::Challenge {
            blob: hex::encode(blob),
            wrapped: hex::encode(wrapped),
        })
    }

    /// Returns the digest of the TPM that has answered. A challenge serves once, whether the answer
    /// is right or wrong.
    pub fn close(
        &self,
        machine: i64,
        fingerprint: &str,
        wanted: Option<&str>,
        answer: &str,
    ) -> Result<String> {
        let open = self.all().get_mut(&machine).and_then(|open| {
            let index = open.iter().position(|own| own.fingerprint == fingerprint)?;
            Some(open.remove(index))
        });
        let open = open
            .filter(|own| {
                own.since.elapsed() < LIFETIME && wanted.is_none_or(|it| it == own.digest)
            })
            .context("its proof answers no open challenge")?;
        let answer = hex::decode(answer).unwrap_or_default();
        constant_time::verify_slices_are_equal(&answer, &proof(&open.secret, fingerprint))
            .ok()
            .context("its proof is wrong")?;
        Ok(open.digest)
    }
}

fn random() -> Result<[u8; 32], Unspecified> {
    let mut bytes = [0; 32];
    rand::fill(&mut bytes).map(|()| bytes)
}

fn mac(key: &[u8], parts: &[&[u8]]) -> Vec<u8> {
    let key = hmac::Key::new(hmac::HMAC_SHA256, key);
    hmac::sign(&key, &parts.concat()).as_ref().to_vec()
}

/// The TPM's KDFa, for at most one block.
fn derive(seed: &[u8], label: &[u8], context: &[u8], bits: u32) -> Vec<u8> {
    let mut key = mac(
        seed,
        &[&1u32.to_be_bytes(), label, context, &bits.to_be_bytes()],
    );
    key.truncate(bits as usize / 8);
    key
}

/// A seed, and the form of it that only this key's TPM can open.
fn share_seed(endorsement: &Endorsement) -> Result<(Vec<u8>, Vec<u8>), Unspecified> {
    match endorsement {
        Endorsement::Rsa(_) => {
            let key =
                OaepPublicEncryptingKey::new(PublicEncryptingKey::from_der(&endorsement.der())?)?;
            let (seed, mut wrapped) = (random()?, vec![0; key.ciphertext_size()]);
            key.encrypt(&OAEP_SHA256_MGF1SHA256, &seed, &mut wrapped, Some(LABEL))?;
            Ok((seed.to_vec(), wrapped))
        }
        Endorsement::P256(point) => {
            let own = agreement::PrivateKey::generate(&agreement::ECDH_P256)?;
            let own_point = own.compute_public_key()?;
            let (x, y) = own_point.as_ref()[1..].split_at(32);
            let peer = agreement::UnparsedPublicKey::new(&agreement::ECDH_P256, point);
            // The TPM's KDFe.
            let seed = agreement::agree(&own, peer, Unspecified, |shared| {
                Ok(Sha256::digest(
                    [&1u32.to_be_bytes(), shared, LABEL, x, &point[1..33]].concat(),
                ))
            })?;
            Ok((seed.to_vec(), [sized(x), sized(y)].concat()))
        }
    }
}

fn make_credential(
    endorsement: &Endorsement,
    name: &[u8],
    secret: &[u8],
) -> Result<(Vec<u8>, Vec<u8>), Unspecified> {
    let ((seed, wrapped), mut hidden) = (share_seed(endorsement)?, sized(secret));
    let key = UnboundCipherKey::new(&AES_128, &derive(&seed, b"STORAGE\0", name, 128))?;
    EncryptingKey::cfb128(key)?
        .less_safe_encrypt(&mut hidden, EncryptionContext::Iv128([0; 16].into()))?;
    let seal = mac(&derive(&seed, b"INTEGRITY\0", &[], 256), &[&hidden, name]);
    Ok(([sized(&seal), hidden].concat(), wrapped))
}
