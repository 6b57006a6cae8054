//! The machine's side of TPM 2.0 credential activation, which proves that the machine has a
//! particular TPM.

mod device;
pub mod public;

use std::path::Path;

use anyhow::{Context, Result, bail};
use aws_lc_rs::hmac;

use device::Device;
use public::{Endorsement, Reader, sized};

/// The kernel's resource manager, which lets several programs share the TPM.
pub const DEVICE: &str = "/dev/tpmrm0";

const ENDORSEMENT_HIERARCHY: u32 = 0x4000_000b;
const NULL_HANDLE: u32 = 0x4000_0007;
/// TPM_RS_PW, the password session. glowplug always sends the empty password.
const PASSWORD_SESSION: u32 = 0x4000_0009;

const CREATE_PRIMARY: u32 = 0x131;
const ACTIVATE_CREDENTIAL: u32 = 0x147;
const POLICY_SECRET: u32 = 0x151;
const FLUSH_CONTEXT: u32 = 0x165;
const START_AUTH_SESSION: u32 = 0x176;

/// An open TPM. Dropping it flushes the keys and sessions that it loaded.
pub struct Tpm {
    device: Device,
    loaded: Vec<u32>,
}

pub struct Key {
    handle: u32,
    /// The public key, as a TPMT_PUBLIC structure.
    pub public: Vec<u8>,
}

/// Computes the answer to a challenge: an HMAC that binds the secret to one machine key.
pub fn proof(secret: &[u8], fingerprint: &str) -> Vec<u8> {
    let key = hmac::Key::new(hmac::HMAC_SHA256, secret);
    hmac::sign(&key, fingerprint.as_bytes()).as_ref().to_vec()
}

impl Tpm {
    pub fn open(path: &Path) -> Result<Self> {
        let device = Device::open(path).with_context(|| {
            format!(
                "opening the TPM at {}; is a TPM 2.0 switched on in the firmware?",
                path.display()
            )
        })?;
        Ok(Self {
            device,
            loaded: Vec::new(),
        })
    }

    /// Returns the digest of the P-256 endorsement key, or of the RSA one if the TPM cannot create
    /// a P-256 key.
    pub fn endorsement_digest(&mut self) -> Result<String> {
        let [p256, rsa] = public::endorsement_templates();
        let key = self.create(&p256).or_else(|_| self.create(&rsa))?;
        Ok(Endorsement::parse(&key.public)?.digest())
    }

    /// Returns the endorsement key with the digest `wanted`. Without a digest, returns the first
    /// kind of key that the TPM can create.
    pub fn endorsement_key(&mut self, wanted: Option<&str>) -> Result<Key> {
        let mut digests = Vec::new();
        for template in public::endorsement_templates() {
            match self.create(&template) {
                Ok(key) => {
                    let digest = Endorsement::parse(&key.public)?.digest();
                    if wanted.is_none_or(|wanted| wanted == digest) {
                        return Ok(key);
                    }
                    self.flush();
                    digests.push(digest);
                }
                Err(error) => digests.push(format!("none ({error:#})")),
            }
        }
        bail!(
            "its TPM is another one, whose endorsement keys have the digests {}",
            digests.join(" and ")
        )
    }

    pub fn attestation_key(&mut self) -> Result<Key> {
        self.create(&public::attestation_template())
    }

    /// Decrypts the secret that the server encrypted for these two keys.
    pub fn activate(
        &mut self,
        attestation: &Key,
        endorsement: &Key,
        blob: &[u8],
        wrapped: &[u8],
    ) -> Result<Vec<u8>> {
        // Start a policy session that uses SHA-256, with no salt and no cipher.
        let nonce = sized(uuid::Uuid::new_v4().as_bytes());
        let parameters = [&nonce[..], &[0, 0, 1, 0, 0x10, 0, 0x0b]].concat();
        let reply = self.run(START_AUTH_SESSION, &[NULL_HANDLE; 2], &[], &parameters)?;
        let session = Reader(&reply).number()?;
        self.loaded.push(session);
        let handles = [ENDORSEMENT_HIERARCHY, session];
        self.run(POLICY_SECRET, &handles, &[PASSWORD_SESSION], &[0; 10])?;
        let reply = self.run(
            ACTIVATE_CREDENTIAL,
            &[attestation.handle, endorsement.handle],
            &[PASSWORD_SESSION, session],
            &[sized(blob), sized(wrapped)].concat(),
        )?;
        // The session ends with its first use.
        self.loaded.pop();
        let mut reply = Reader(&reply);
        reply.number()?;
        Ok(reply.sized()?.to_vec())
    }

    fn create(&mut self, template: &[u8]) -> Result<Key> {
        let parameters = [&sized(&[0; 4])[..], &sized(template), &[0; 6]].concat();
        let hierarchy = [ENDORSEMENT_HIERARCHY];
        let reply = self.run(CREATE_PRIMARY, &hierarchy, &[PASSWORD_SESSION], &parameters)?;
        let mut reply = Reader(&reply);
        let handle = reply.number()?;
        self.loaded.push(handle);
        reply.number()?;
        let public = reply.sized()?.to_vec();
        Ok(Key { handle, public })
    }

    /// Unloads the most recently loaded key or session. A TPM may hold as few as three objects.
    fn flush(&mut self) {
        if let Some(handle) = self.loaded.pop() {
            let _ = self.run(FLUSH_CONTEXT, &[], &[], &handle.to_be_bytes());
        }
    }

    fn run(
        &mut self,
        code: u32,
        handles: &[u32],
        sessions: &[u32],
        parameters: &[u8],
    ) -> Result<Vec<u8>> {
        let mut body: Vec<u8> = handles
            .iter()
            .flat_map(|handle| handle.to_be_bytes())
            .collect();
        if !sessions.is_empty() {
            body.extend((9 * sessions.len() as u32).to_be_bytes());
        }
        for session in sessions {
            // The five zero bytes are an empty nonce, no attributes and an empty password.
            body.extend(session.to_be_bytes().into_iter().chain([0; 5]));
        }
        body.extend(parameters);
        let tag = [0x80, if sessions.is_empty() { 1 } else { 2 }];
        let size = (body.len() as u32 + 10).to_be_bytes();
        self.device
            .exchange(&[&tag[..], &size, &code.to_be_bytes(), &body].concat())
            .with_context(|| format!("the TPM's command {code:#x}"))
    }
}

impl Drop for Tpm {
    fn drop(&mut self) {
        while !self.loaded.is_empty() {
            self.flush();
        }
    }
}
