//! Decides whose signatures are trusted: the key that the user names, the keys in `KEY_FOLDER`, and
//! the publisher's key.

use std::fmt::Display;
use std::path::Path;

use anyhow::{Context, Result, bail};
use tracing::{info, warn};

use glowplug_base::fetch::{Fetcher, Location};
use glowplug_base::sys::files;

use super::keys::{self, MAX_KEY_BYTES};
use super::signature::{TrustedSignature, UncheckedSignatures};

/// The machine's owner put the keys in this folder, so they need no pinned fingerprint.
pub const KEY_FOLDER: &str = "/etc/glowplug/keys";

/// The party that signs a system's releases.
pub enum Publisher {
    /// The publisher's fingerprint is pinned, so any recent enough copy of its key can be used.
    Pinned(Pin),
    /// The publisher's keys are built in. One key does not certify the next, so no key can be taken
    /// from a mirror.
    BuiltIn {
        keys: &'static str,
        /// Given a file's name, describes which key the file needs and where to get it.
        missing: fn(&str) -> String,
    },
}

pub struct Pin {
    pub name: &'static str,
    /// The fingerprint of the primary key.
    pub fingerprint: &'static str,
    /// Compromised subkeys, pinned so that a copy of the key cannot hide their revocation.
    pub revoked: &'static [&'static str],
    /// The file name under which mirrors publish the key next to an image.
    pub key_file_name: &'static str,
    pub key_url: &'static str,
}

impl Publisher {
    pub fn pin(&self) -> Option<&Pin> {
        match self {
            Self::Pinned(pin) => Some(pin),
            Self::BuiltIn { .. } => None,
        }
    }
}

pub struct Trusted {
    pub signature: TrustedSignature,
    /// The contents of the file that the key came from.
    pub key_file: Vec<u8>,
}

/// Finds the trusted key that issued the signature of the file at `signed`.
pub fn find(
    fetcher: &Fetcher,
    claim: &UncheckedSignatures,
    signed: &Location,
    user_key: Option<&Location>,
    publisher: Option<&Publisher>,
) -> Result<Trusted> {
    let pin = publisher.and_then(Publisher::pin);
    let revoked = pin.map_or(&[][..], |pin| pin.revoked);
    let (search, issuers) = (
        Search {
            claim,
            signed,
            revoked,
        },
        claim.issuers(),
    );
    let unknown = format!("unknown issuer: the signature of {signed} is by {issuers}");
    if let Some(location) = user_key {
        let trusted = search.try_key(location, fetcher.read(location, MAX_KEY_BYTES)?, None)?;
        return trusted.with_context(|| {
            format!("{unknown}, which is not in the key {location}; give -k the signer's key")
        });
    }

    let installed = files::entries(Path::new(KEY_FOLDER)).into_iter();
    let mut locations: Vec<_> = installed.map(|path| (Location::Path(path), None)).collect();
    let mut advice = "name your own key with -k".to_owned();
    if let Some(Publisher::BuiltIn { keys, missing }) = publisher {
        if let Some(trusted) = search.try_key(&"glowplug itself", keys.as_bytes().to_vec(), None)? {
            return Ok(trusted);
        }
        advice = format!(
            "{}, and give it with -k or glowplug.key=, or put it in {KEY_FOLDER}",
            missing(&signed.file_name())
        );
    }
    if let Some(Pin {
        key_file_name,
        key_url,
        ..
    }) = pin
    {
        locations.extend(
            [signed.sibling(key_file_name), key_url.parse()?].map(|location| (location, pin)),
        );
        advice = format!("put a current {key_file_name} beside it, or {advice}");
    }
    for (location, pin) in locations {
        let key_file = fetcher.read_if_present(&location, MAX_KEY_BYTES);
        if let Some(key_file) = key_file.with_context(|| format!("{unknown}; {advice}"))?
            && let Some(trusted) = search.try_key(&location, key_file, pin)?
        {
            return Ok(trusted);
        }
    }
    bail!("{unknown}; {advice}")
}

struct Search<'a> {
    claim: &'a UncheckedSignatures,
    signed: &'a Location,
    revoked: &'a [&'a str],
}

impl Search<'_> {
    /// Looks for the issuer in `key_file`. If there is a `pin`, only the key with the pinned
    /// fingerprint is trusted.
    fn try_key(
        &self,
        location: &dyn Display,
        key_file: Vec<u8>,
        pin: Option<&Pin>,
    ) -> Result<Option<Trusted>> {
        let Self {
            claim,
            signed,
            revoked,
        } = self;
        let keys = match keys::parse(&key_file).with_context(|| location.to_string()) {
            Ok(keys) => keys,
            Err(error) if pin.is_some() => {
                warn!("ignoring {error:#}");
                return Ok(None);
            }
            Err(error) => return Err(error),
        };
        let (trusted, others): (Vec<_>, Vec<_>) = keys.into_iter().partition(|key| {
            pin.is_none_or(|pin| keys::fingerprint(&key.primary_key) == pin.fingerprint)
        });
        let seal = claim
            .find_trusted(&trusted, revoked)
            .with_context(|| format!("the signature of {signed}"))?;
        if let Some(seal) = seal {
            info!("signed by {seal}, with the key in {location}");
            return Ok(Some(Trusted {
                signature: seal,
                key_file,
            }));
        }
        // A subkey of another key cannot also belong to the publisher, so there is no point in
        // searching further.
        if let Some(Pin {
            name, fingerprint, ..
        }) = pin
            && !matches!(claim.find_trusted(&others, revoked), Ok(None))
        {
            bail!(
                "unknown issuer: {signed} is signed by {}, whose key in {location} does not have \
                 {name}'s pinned fingerprint {fingerprint}; if you trust that key, name it with -k",
                claim.issuers()
            );
        }
        Ok(None)
    }
}
