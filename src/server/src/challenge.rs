//! The server's side of TPM credential activation: TPM2_MakeCredential, and the open challenges.
//! Challenges are kept only in memory, because a node whose challenge is lost asks for another.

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
/// The limit on open challenges for one machine.
const MAX_OPEN: usize = 16;
const LABEL: &[u8] = b"IDENTITY\0";

struct OpenChallenge {
    fingerprint: String,
    /// The digest of the TPM that the challenge was made for.
    digest: String,
    secret: [u8; 32],
    since: Instant,
}

#[derive(Default)]
pub struct Challenges(Mutex<HashMap<i64, Vec<OpenChallenge>>>);

impl Challenges {
    fn lock(&self) -> MutexGuard<'_, HashMap<i64, Vec<OpenChallenge>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Creates a challenge that only the TPM with these keys can answer. The keys are in hex. If
    /// `wanted` is given, the TPM must have that digest.
    pub fn open(
        &self,
        machine: i64,
        fingerprint: &str,
        wanted: Option<&str>,
        endorsement: &str,
        attestation: &str,
    ) -> Result<EnrolmentResponse> {
        // The key is parsed once, so that the key whose digest is checked is the key that is used.
        let endorsement = Endorsement::parse(&hex::decode(endorsement)?)?;
        let digest = endorsement.digest();
        ensure!(
            wanted.is_none_or(|wanted| wanted == digest),
            "it has a different TPM, whose endorsement key has the digest {digest}"
        );
        let name = public::attestation_name(&hex::decode(attestation)?)?;
        let credential = random()
            .and_then(|secret| Ok((secret, make_credential(&endorsement, &name, &secret)?)));
        let (secret, (blob, wrapped)) = credential
            .ok()
            .context("its endorsement key is not a valid key")?;
        let mut by_machine = self.lock();
        let open = by_machine.entry(machine).or_default();
        open.retain(|challenge| challenge.fingerprint != fingerprint);
        open.truncate(MAX_OPEN - 1);
        let (fingerprint, since) = (fingerprint.to_owned(), Instant::now());
        open.insert(
            0,
            OpenChallenge {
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

    /// Checks an answer, and returns the digest of the TPM that gave it. A challenge can be
    /// answered only once, whether the answer is right or wrong.
    pub fn close(
        &self,
        machine: i64,
        fingerprint: &str,
        wanted: Option<&str>,
        answer: &str,
    ) -> Result<String> {
        let open = self.lock().get_mut(&machine).and_then(|open| {
            let index = open
                .iter()
                .position(|challenge| challenge.fingerprint == fingerprint)?;
            Some(open.remove(index))
        });
        let open = open
            .filter(|challenge| {
                challenge.since.elapsed() < LIFETIME
                    && wanted.is_none_or(|digest| digest == challenge.digest)
            })
            .context("its proof matches no open challenge")?;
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

/// Returns a seed, and an encrypted form of it that only this key's TPM can open.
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
            let ephemeral_key = agreement::PrivateKey::generate(&agreement::ECDH_P256)?;
            let ephemeral_point = ephemeral_key.compute_public_key()?;
            let (x, y) = ephemeral_point.as_ref()[1..].split_at(32);
            let peer = agreement::UnparsedPublicKey::new(&agreement::ECDH_P256, point);
            // The TPM's KDFe.
            let seed = agreement::agree(&ephemeral_key, peer, Unspecified, |shared| {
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
