//! `defaults` and `kubernetes_version`.

use anyhow::{Result, ensure};

use glowplug_base::yaml::Fields;
use glowplug_cluster::kube::defaults::{Baseline, Defaults};
use glowplug_cluster::kube::version::Version;

/// What the settings name, or else what is `recorded`, or else the `usual` edition.
pub fn read(fields: &mut Fields<'_>, recorded: Option<&Baseline>, usual: Defaults) -> Baseline {
    let defaults = fields
        .choice("defaults", &Defaults::names())
        .and_then(Defaults::named)
        .or(recorded.map(|own| own.defaults))
        .unwrap_or(usual);
    // Newer defaults bring no newer Kubernetes, which may be more than one step away.
    let implied = recorded.cloned().unwrap_or(defaults.baseline());
    Baseline {
        defaults,
        kubernetes_version: fields
            .parse("kubernetes_version", version)
            .unwrap_or(implied.kubernetes_version),
    }
}

pub fn version(written: &str) -> Result<String> {
    written.parse::<Version>()?;
    let is_plain = |letter: char| letter.is_ascii_alphanumeric() || ".-".contains(letter);
    ensure!(
        written.chars().all(is_plain),
        "expected a whole version that can be an image's tag"
    );
    Ok(format!("v{}", written.trim_start_matches(['v', 'V'])))
}
