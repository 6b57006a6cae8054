//! Ignition's spec versions.

use anyhow::{Result, bail};

use glowplug_base::text;

use super::model::{Config, Ignition, Section};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Spec {
    /// Spec 1, or specs 2.0 to 2.4, which Flatcar converts at boot.
    Legacy,
    /// Spec 3.N.0, where N is the value.
    V3(u8),
}

pub fn of(config: &Config) -> Result<Spec> {
    let ignition = &config.ignition;
    let version = match (&ignition.version, ignition.mistyped(Ignition::version)) {
        (Some(version), _) => version.clone(),
        (None, Some(other)) => other.to_string(),
        (None, None) if config.ignition_version == Some(1) => return Ok(Spec::Legacy),
        (None, None) => bail!("it has no ignition.version, so it is not an Ignition config"),
    };
    match version.as_bytes() {
        [b'2', b'.', b'0'..=b'4', b'.', b'0'] => Ok(Spec::Legacy),
        [b'3', b'.', minor @ b'0'..=b'6', b'.', b'0'] => Ok(Spec::V3(minor - b'0')),
        [] => bail!(
            "its Ignition version is empty; Matchbox sends that for a config that it cannot parse, so see Matchbox's log"
        ),
        _ => bail!(
            "its Ignition version {:?} is unknown; use 3.0.0 to 3.6.0, or 2.0.0 to 2.4.0",
            text::excerpt(&version)
        ),
    }
}
