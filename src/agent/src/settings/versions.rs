//! Reads `defaults` and `kubernetes_version`.

use anyhow::{Result, ensure};

use glowplug_base::yaml::Fields;
use glowplug_cluster::kube::defaults::{Baseline, Defaults};
use glowplug_cluster::kube::version::Version;

/// Reads both settings. Each one comes from the file if it is set there, otherwise from `recorded`,
/// and otherwise from the `fallback` edition of the defaults.
pub fn read(fields: &mut Fields<'_>, recorded: Option<&Baseline>, fallback: Defaults) -> Baseline {
    let defaults = fields
        .choice("defaults", &Defaults::names())
        .and_then(Defaults::from_name)
        .or(recorded.map(|baseline| baseline.defaults))
        .unwrap_or(fallback);
    // Changing `defaults` does not change a recorded Kubernetes version, because the new edition's
    // version may be more than one upgrade step away.
    let implied = recorded.cloned().unwrap_or(defaults.baseline());
    Baseline {
        defaults,
        kubernetes_version: fields
            .parse("kubernetes_version", version)
            .unwrap_or(implied.kubernetes_version),
    }
}

pub fn version(input: &str) -> Result<String> {
    input.parse::<Version>()?;
    let is_allowed =
        |character: char| character.is_ascii_alphanumeric() || ".-".contains(character);
    ensure!(
        input.chars().all(is_allowed),
        "expected a full version that is valid as an image tag"
    );
    Ok(format!("v{}", input.trim_start_matches(['v', 'V'])))
}
