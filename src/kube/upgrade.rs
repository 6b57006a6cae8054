//! Which changes a running cluster can make.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::control_plane::Encryption;
use super::defaults::Baseline;
use super::version::Version;
use crate::text;

/// What the rules need to know of one node's settings.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Facts {
    #[serde(flatten)]
    pub baseline: Baseline,
    /// The settings that can never change, by their keys.
    pub fixed: BTreeMap<String, String>,
    pub encryption: Encryption,
}

impl Facts {
    pub fn version(&self) -> Result<Version> {
        self.baseline.kubernetes_version.parse()
    }

    pub fn is_controller(&self) -> bool {
        self.fixed
            .get("role")
            .is_some_and(|own| own == "controller")
    }

    /// With the version, unless it is a worker's, whose kubelet need not come from glowplug.
    pub fn check_move(&self, to: &Self) -> Result<()> {
        self.check_change(to)?;
        if to.is_controller() {
            check_step("kubernetes_version", self.version()?, to.version()?)?;
        }
        Ok(())
    }

    /// All but the version. A key that only one side has does not count.
    pub fn check_change(&self, to: &Self) -> Result<()> {
        for (key, old) in &self.fixed {
            let new = to.fixed.get(key).unwrap_or(old);
            let way_out = match key.as_str() {
                "role" | "node_name" => "reinstall the machine",
                _ => "build a new cluster",
            };
            ensure!(
                old == new,
                "{key} cannot change from {} to {new} under running pods; change it back, or {way_out}",
                text::excerpt(old)
            );
        }
        ensure!(
            self.encryption == Encryption::Off || to.encryption != Encryption::Off,
            "without encrypt_secrets the stored Secrets could not be read; set it to read, which encrypts no more"
        );
        Ok(())
    }
}

pub fn check_no_downgrade(what: &str, from: Version, to: Version) -> Result<()> {
    ensure!(
        to >= from,
        "{what} would go from {from} to {to}, which is a downgrade; keep {from} or a later one"
    );
    Ok(())
}

/// The control plane and etcd move forward, by one minor version at most.
pub fn check_step(what: &str, from: Version, to: Version) -> Result<()> {
    check_no_downgrade(what, from, to)?;
    let (major, minor) = from.series();
    let next = minor.checked_add(1).context("no version follows it")?;
    ensure!(
        to.series() <= (major, next),
        "{what} would go from {from} to {to}, which skips a minor version; go to v{major}.{next} first"
    );
    Ok(())
}

/// An earlier 3.5 may have kept members that were removed, which 3.6 would bring back.
pub fn check_etcd_step(from: Version, to: Version) -> Result<()> {
    check_step("etcd", from, to)?;
    let safe: Version = "3.5.26".parse()?;
    ensure!(
        from >= safe || to.series() <= safe.series(),
        "etcd can go to {to} only from {safe} or later, and is at {from}; first roll out defaults: 2 alone, or such an etcd under downloads"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn etcd_leaves_3_5_only_from_a_release_that_drops_removed_members() {
        for (from, to, is_safe) in [
            ("3.4.23", "3.5.16", true),
            ("3.5.21", "3.6.5", false),
            ("3.5.26", "3.6.5", true),
        ] {
            assert_eq!(
                check_etcd_step(from.parse().unwrap(), to.parse().unwrap()).is_ok(),
                is_safe
            );
        }
    }

    #[test]
    fn a_version_moves_forward_by_one_minor_at_most() {
        for (to, cause) in [
            ("v1.33.4", ""),
            ("v1.33.10", ""),
            ("v1.34.0-rc.1", ""),
            ("v1.33.3", "downgrade"),
            ("v1.9.9", "downgrade"),
            ("v1.35.0", "go to v1.34 first"),
            ("v2.0.0", "skips"),
        ] {
            let step = check_step("it", "v1.33.4".parse().unwrap(), to.parse().unwrap());
            let error = step.err().map(|error| error.to_string());
            assert_eq!(error.is_some(), !cause.is_empty(), "{to}");
            assert!(error.unwrap_or_default().contains(cause), "{to}");
        }
    }
}
