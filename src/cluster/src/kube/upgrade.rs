//! The rules for which changes a running cluster can make.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Serialize};

use glowplug_base::text;

use super::control_plane::Encryption;
use super::defaults::Baseline;
use super::version::Version;

/// How many minor versions a kubelet may be behind an API server.
pub const MAX_KUBELET_LAG: u16 = 3;
pub const VERSION_KEY: &str = "kubernetes_version";

/// The parts of one node's settings that the upgrade rules check.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct NodeFacts {
    #[serde(flatten)]
    pub baseline: Baseline,
    /// The values of the settings that can never change on a running node, by key.
    pub fixed: BTreeMap<String, String>,
    pub encryption: Encryption,
}

impl NodeFacts {
    pub fn version(&self) -> Result<Version> {
        self.baseline.kubernetes_version.parse()
    }

    pub fn is_controller(&self) -> bool {
        self.fixed
            .get("role")
            .is_some_and(|role| role == "controller")
    }

    /// Refuses a change that a running node cannot make.
    pub fn check_change(&self, to: &Self) -> Result<()> {
        let first = self.forbidden_changes(to).into_iter().next();
        first.map_or(Ok(()), |(_, reason)| Err(anyhow!(reason)))
    }

    /// Returns each key that a running node cannot change to its value in `to`, with the reason. A
    /// worker's version is not checked, because its kubelet may not be managed by glowplug.
    pub fn forbidden_changes(&self, to: &Self) -> Vec<(String, String)> {
        let mut obstacles = self.changes_to_fixed(to);
        if self.encryption != Encryption::Off && to.encryption == Encryption::Off {
            let reason = "turning off encrypt_secrets would make the stored Secrets unreadable; \
                set it to read to stop encrypting new ones";
            obstacles.push(("encrypt_secrets".to_owned(), reason.to_owned()));
        }
        let step = || check_step(VERSION_KEY, self.version()?, to.version()?);
        if let Some(error) = step().err().filter(|_| to.is_controller()) {
            obstacles.push((VERSION_KEY.to_owned(), error.to_string()));
        }
        obstacles
    }

    /// Returns each fixed setting that differs in `to`, with the reason why it cannot change. A key
    /// that only one side has is ignored.
    pub fn changes_to_fixed(&self, to: &Self) -> Vec<(String, String)> {
        let change = |(key, old): (&String, &String)| {
            let new = to.fixed.get(key).filter(|new| *new != old)?;
            let advice = match key.as_str() {
                "role" | "node_name" => "reinstall the machine",
                _ => "build a new cluster",
            };
            let reason = format!(
                "{} cannot change from {} to {new} while pods are running; change it back, or {advice}",
                if key == "node_name" {
                    "node_name (the machine's domain)"
                } else {
                    key
                },
                text::excerpt(old)
            );
            Some((key.clone(), reason))
        };
        self.fixed.iter().filter_map(change).collect()
    }
}

/// Whether Kubernetes's version skew policy allows this kubelet with this API server.
pub fn supports_kubelet(api_server: Version, kubelet: Version) -> bool {
    let ((api_major, api_minor), (major, minor)) =
        (api_server.major_minor(), kubelet.major_minor());
    major == api_major && minor <= api_minor && api_minor - minor <= MAX_KUBELET_LAG
}

pub fn check_no_downgrade(subject: &str, from: Version, to: Version) -> Result<()> {
    ensure!(
        to >= from,
        "{subject} would go from {from} to {to}, which is a downgrade; keep {from} or use a later version"
    );
    Ok(())
}

/// Refuses a downgrade, or an upgrade by more than one minor version. This rule applies to the
/// control plane and to etcd.
pub fn check_step(subject: &str, from: Version, to: Version) -> Result<()> {
    check_no_downgrade(subject, from, to)?;
    let (major, minor) = from.major_minor();
    let next = minor
        .checked_add(1)
        .context("the minor version is too large to upgrade from")?;
    ensure!(
        to.major_minor() <= (major, next),
        "{subject} would go from {from} to {to}, which skips a minor version; go to v{major}.{next} first"
    );
    Ok(())
}

/// Checks a change of etcd's version. Releases before 3.5.26 may keep records of removed members,
/// which 3.6 would bring back.
pub fn check_etcd_step(from: Version, to: Version) -> Result<()> {
    check_step("etcd", from, to)?;
    let safe: Version = "3.5.26".parse()?;
    ensure!(
        from >= safe || to.major_minor() <= safe.major_minor(),
        "etcd can go to {to} only from {safe} or later, but it is at {from}; first roll out defaults: 2 with no other change, or set downloads.etcd to such a version"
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
