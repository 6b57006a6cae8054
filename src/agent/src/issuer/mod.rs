//! What glowplug needs of whoever signs its certificates. No answer is taken on its word.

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
use glowplug_cluster::protocol::RunReport;

/// The machine that asks, for an issuer that knows machines by their keys.
pub struct Caller {
    pub node_name: String,
    pub pair: Pair,
    /// Where its TPM would be.
    pub tpm: PathBuf,
}

pub trait Issuer: Send + Sync {
    /// The CA that it signs with, then any above that one.
    fn authorities(&self) -> Result<Vec<Authority>>;

    /// Waits for the credentials that signing needs, and checks their form. No server is asked.
    fn await_credentials(&self, profile: Profile) -> Result<()>;

    /// The certificate for a signing request, then any intermediates, all in PEM form.
    fn sign(&self, request: &Request, signing_request: &str) -> Result<String>;

    /// Who signs, for messages.
    fn describe(&self, profile: Profile) -> String;

    /// One of the secrets that controllers share.
    fn secret(&self, name: &str) -> Result<Vec<u8>> {
        bail!("this signer does not hold {name}")
    }

    /// Tells it how a run ended, if it cares. No failure to do so matters.
    fn report(&self, _: &RunReport) {}
}

/// Makes a key and has it signed. The reply is passed on only if it is what was asked for, and then
/// with its intermediates after it.
pub fn issue(issuer: &dyn Issuer, request: &Request, trust: &Trust) -> Result<Pair> {
    let (key, signing_request) = request.new_key()?;
    let public_key = leaf::public_bits(key.as_bytes()).context("making a key")?;
    Ok(Pair {
        certificate: certify(issuer, request, &signing_request, &public_key, trust)?.into_bytes(),
        key: key.into_bytes(),
    })
}

/// As `issue`, for a key that is somebody else's.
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
    let sent: Vec<_> = reply
        .drain(1..)
        .filter_map(|der| Authority::new(der).ok())
        .collect();
    let known: Vec<_> = trust.signers().chain(&sent).collect();
    let now = text::unix_now();
    let above = authority::intermediates_of(&reply[0], &known, now)
        .into_iter()
        .map(|ca| &ca.der);
    let chain = pem::encode(reply.iter().chain(above));
    request
        .judge_chain(chain.as_bytes(), public_key, &trust.authorities, now)
        .map_err(|flaw| anyhow!("{flaw}"))
        .with_context(refusal)?;
    Ok(chain)
}
