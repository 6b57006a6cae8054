//! The interface to the service that signs glowplug's certificates. Every certificate that an
//! issuer returns is verified before use.

mod cfssl;
pub mod server;
pub mod settings;

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail};

use glowplug_base::fetch::pem;
use glowplug_base::pki::authority::{self, Authority};
use glowplug_base::pki::leaf::{self, Pair, Profile, Request};
use glowplug_base::pki::pins::Trust;
use glowplug_base::text;
use glowplug_cluster::protocol::{RunReport, StoredSecret};

/// The requesting machine's identity, for an issuer that authenticates machines by their keys.
pub struct Caller {
    pub node_name: String,
    pub pair: Pair,
    /// The path of the machine's TPM device, which may not exist.
    pub tpm: PathBuf,
    pub token: Option<String>,
}

pub trait Issuer: Send + Sync {
    /// Returns the signing CA, followed by any CAs above it in the chain.
    fn authorities(&self) -> Result<Vec<Authority>>;

    /// Waits until the credentials for signing are available, and checks their format. No server is
    /// contacted.
    fn wait_for_credentials(&self, profile: Profile) -> Result<()>;

    /// Signs the request. Returns the certificate followed by any intermediates, in PEM format.
    fn sign(&self, request: &Request, signing_request: &str) -> Result<String>;

    /// Names the signer, for use in messages.
    fn describe(&self, profile: Profile) -> String;

    /// Fetches one of the secrets that all controllers share.
    fn secret(&self, name: &str) -> Result<Vec<u8>> {
        bail!("this signer does not hold {name}")
    }

    /// Fetches a secret that an operator has stored for this machine.
    fn stored_secret(&self, name: &str) -> Result<StoredSecret> {
        bail!("this signer does not hold {name}")
    }

    /// Reports a run's result to an issuer that tracks runs. A failure to report is ignored.
    fn report(&self, _: &RunReport) {}
}

/// Generates a key and gets a certificate for it. The certificate is returned only if it matches
/// the request, and its intermediates are appended to it.
pub fn issue(issuer: &dyn Issuer, request: &Request, trust: &Trust) -> Result<Pair> {
    let (key, signing_request) = request.new_key()?;
    let public_key = leaf::public_key_bits(key.as_bytes()).context("making a key")?;
    Ok(Pair {
        certificate: certify(issuer, request, &signing_request, &public_key, trust)?.into_bytes(),
        key: key.into_bytes(),
    })
}

/// Gets and verifies a certificate as `issue` does, but for a key that the caller does not hold.
pub fn certify(
    issuer: &dyn Issuer,
    request: &Request,
    signing_request: &str,
    public_key: &[u8],
    trust: &Trust,
) -> Result<String> {
    let refusal = || {
        format!(
            "the certificate from {} is refused",
            issuer.describe(request.profile)
        )
    };
    let mut reply = pem::certificates(issuer.sign(request, signing_request)?.as_bytes())
        .with_context(refusal)?;
    let received_cas: Vec<_> = reply
        .drain(1..)
        .filter_map(|der| Authority::new(der).ok())
        .collect();
    let known_cas: Vec<_> = trust.signers().chain(&received_cas).collect();
    let now = text::unix_now();
    let intermediates = authority::intermediates_of(&reply[0], &known_cas, now)
        .into_iter()
        .map(|ca| &ca.der);
    let chain = pem::encode(reply.iter().chain(intermediates));
    request
        .check_chain(chain.as_bytes(), public_key, &trust.authorities, now)
        .map_err(|problem| anyhow!("{problem}"))
        .with_context(refusal)?;
    Ok(chain)
}
