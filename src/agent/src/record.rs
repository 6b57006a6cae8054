//! Records the versions and fixed settings that a node was set up with, so that a newer glowplug
//! does not change them by itself.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tracing::warn;

use glowplug_base::sys::files;
use glowplug_base::{text, warnings, yaml};
use glowplug_cluster::kube::defaults::Baseline;
use glowplug_cluster::kube::kubelet;
use glowplug_cluster::kube::upgrade::NodeFacts;

use super::file::File;
use super::root::Root;
use super::settings::{DEFAULT_PATH, InstalledKubelet, MAX_SETTINGS_BYTES, NodeSettings};
use super::{encryption, former_names};

const PATH: &str = "/var/lib/glowplug/versions.json";

pub fn read(root: &Root) -> Result<Option<NodeFacts>> {
    let read = || {
        let bytes = root.read_if_present(PATH)?;
        anyhow::Ok(
            bytes
                .map(|json| serde_json::from_slice(&json))
                .transpose()?,
        )
    };
    read().with_context(|| {
        format!(
            "{PATH} is damaged, or was written by a newer glowplug; restore it, or set defaults and kubernetes_version in the settings and remove it"
        )
    })
}

/// Returns the path of the node's settings file: `--config` if it is given, and otherwise the
/// default path under the root.
pub fn config_path(config: Option<&Path>, root: &Root) -> Result<PathBuf> {
    let path = config.map_or_else(|| root.path(DEFAULT_PATH), |path| Ok(path.to_owned()))?;
    std::path::absolute(path).context("--config")
}

pub fn load_settings(path: &Path, root: &Root) -> Result<NodeSettings> {
    parse_settings(&read_settings(path)?, root).with_context(|| path.display().to_string())
}

pub fn read_settings(path: &Path) -> Result<Vec<u8>> {
    files::read(path, MAX_SETTINGS_BYTES).context("the node's settings (--config names the file)")
}

pub fn parse_settings(bytes: &[u8], root: &Root) -> Result<NodeSettings> {
    let recorded = read(root)?.map(|facts| facts.baseline).or_else(|| {
        let is_set_up = root.read(kubelet::CONFIG_PATH).is_some();
        is_set_up.then(Baseline::unrecorded)
    });
    let environment = root.read(kubelet::ENVIRONMENT_PATH).unwrap_or_default();
    let config = || yaml::parse(text::decode(&root.read(kubelet::CONFIG_PATH)?).ok()?).ok();
    let installed = InstalledKubelet {
        config: config().map(|tree| tree.to_json()).unwrap_or_default(),
        environment: String::from_utf8_lossy(&environment).into_owned(),
        version: (recorded.as_ref()).map(|baseline| baseline.kubernetes_version.clone()),
    };
    let mut settings = NodeSettings::parse_on_node(bytes, recorded.as_ref(), &installed)?;
    warnings::log(&settings.warnings);
    encryption::keep_secrets_readable(&mut settings, root);
    former_names::add_remembered(&mut settings, root);
    Ok(settings)
}

/// Returns the record file if it must be written. If no record exists yet, one is written only when
/// the run also changes other files.
pub fn file(root: &Root, facts: &NodeFacts, has_other_changes: bool) -> Result<Option<File>> {
    let recorded = read(root)?;
    if let Some(Err(error)) = recorded
        .as_ref()
        .map(|recorded| recorded.check_change(facts))
    {
        warn!("{error}");
    }
    let needs_writing = recorded.map_or(has_other_changes, |recorded| recorded != *facts);
    let text = serde_json::to_string_pretty(facts)? + "\n";
    Ok(needs_writing.then(|| File::public(PATH, text)))
}
