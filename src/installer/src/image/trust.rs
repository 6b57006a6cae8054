//! Whose signature counts: the key that the user names, those in `KEY_FOLDER`, and the publisher's.

use std::fmt::Display;
use std::path::Path;

use anyhow::{Context, Result, bail};
use tracing::{info, warn};

use glowplug_base::fetch::{Fetcher, Location};
use glowplug_base::sys::files;

use super::keys::{self, MAX_KEY_BYTES};
use super::signature::{Claim, Seal};

/// Keys here are the machine owner's word, so they need no pin.
pub const KEY_FOLDER: &str = "/etc/glowplug/keys";

/// Whoever signs a system's releases.
pub enum Publisher {
    /// Its key is taken from wherever a new enough copy is found.
    Pinned(Pin),
    /// No key of its certifies the next, so none can be taken from a mirror.
    BuiltIn {
        keys: &'static str,
        /// Which key a file of this name needs, and where to get it.
        missing: fn(&str) -> String,
    },
}

pub struct Pin {
    pub name: &'static str,
    /// Of the primary key.
    pub fingerprint: &'static str,
    /// Compromised subkeys, pinned so that a copy of the key cannot hide their revocation.
    pub revoked: &'static [&'static str],
    /// Under which mirrors keep the key beside an image.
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
    pub seal: Seal,
    /// The file that the key came from.
    pub key_file: Vec<u8>,
}

/// Finds the trusted key that issued the signature of the file at `signed`.
pub fn find(
    fetcher: &Fetcher,
    claim: &Claim,
    signed: &Location,
    own_key: Option<&Location>,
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
    if let Some(location) = own_key {
        let found = search.try_key(location, fetcher.read(location, MAX_KEY_BYTES)?, None)?;
        return found.with_context(|| {
            format!("{unknown}, which is not in the key {location}; give -k the signer's key")
        });
    }

    let installed = files::entries(Path::new(KEY_FOLDER)).into_iter();
    let mut places: Vec<_> = installed.map(|path| (Location::Path(path), None)).collect();
    let mut way_out = "name your own key with -k".to_owned();
    if let Some(Publisher::BuiltIn { keys, missing }) = publisher {
        if let Some(trusted) = search.try_key(&"glowplug itself", keys.as_bytes().to_vec(), None)? {
            return Ok(trusted);
        }
        way_out = format!(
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
        places.extend([signed.sibling(key_file_name), key_url.parse()?].map(|it| (it, pin)));
        way_out = format!("put a current {key_file_name} beside it, or {way_out}");
    }
    for (location, pin) in places {
        let key_file = fetcher.read_if_present(&location, MAX_KEY_BYTES);
        if let Some(key_file) = key_file.with_context(|| format!("{unknown}; {way_out}"))?
            && let Some(trusted) = search.try_key(&location, key_file, pin)?
        {
            return Ok(trusted);
        }
    }
    bail!("{unknown}; {way_out}")
}

struct Search<'a> {
    claim: &'a Claim,
    signed: &'a Location,
    revoked: &'a [&'a str],
}

impl Search<'_> {
    /// With a `pin`, only that publisher's key in the file counts.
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
            .seal_with(&trusted, revoked)
            .with_context(|| format!("the signature of {signed}"))?;
        if let Some(seal) = seal {
            info!("signed by {seal}, with the key in {location}");
            return Ok(Some(Trusted { seal, key_file }));
        }
        // A subkey of another key cannot be the publisher's too, so there is no point in looking
        // further.
        if let Some(Pin {
            name, fingerprint, ..
        }) = pin
            && !matches!(claim.seal_with(&others, revoked), Ok(None))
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
