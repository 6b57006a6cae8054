//! Sends changed labels to the Node object. A kubelet sets its labels only when it first registers.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use serde_json::{Map, Value, json};

use glowplug_base::sys::files;
use glowplug_cluster::kube::kubelet::{self, ENVIRONMENT_PATH};
use glowplug_cluster::kube::labels::Label;

use super::api::Api;
use super::file::File;
use super::root::Root;

/// This file exists until the Node has been updated. It lists the label keys that the Node may
/// still have from earlier settings.
const PENDING_PATH: &str = "/var/lib/glowplug/labels-pending";

fn labels_in(environment: &[u8]) -> Vec<Label> {
    kubelet::split_environment(&String::from_utf8_lossy(environment)).0
}

fn pending_keys(root: &Root) -> Option<BTreeSet<String>> {
    let lines = root.read(PENDING_PATH)?;
    Some(BTreeSet::from_iter(
        String::from_utf8_lossy(&lines).lines().map(str::to_owned),
    ))
}

pub fn are_marked_pending(root: &Root) -> bool {
    pending_keys(root).is_some()
}

/// Whether the Node still needs new labels. This is never so under `--root`, where the files may
/// not belong to any Node yet.
pub fn are_pending(root: &Root) -> bool {
    root.is_live() && are_marked_pending(root)
}

/// Records a pending update if the changed files alter the labels. Call this before storing them.
pub fn mark_pending_if_changed(root: &Root, changed: &[File]) -> Result<()> {
    let new = changed.iter().find(|file| file.path == ENVIRONMENT_PATH);
    let (Some(old), Some(new)) = (root.read(ENVIRONMENT_PATH), new) else {
        return Ok(());
    };
    if labels_in(&old) == labels_in(new.contents.as_deref().unwrap_or_default()) {
        return Ok(());
    }
    mark_pending(root)
}

/// Records the current label keys as pending. Call this before replacing the kubelet's flags.
pub fn mark_pending(root: &Root) -> Result<()> {
    let mut keys = pending_keys(root).unwrap_or_default();
    let present = labels_in(&root.read(ENVIRONMENT_PATH).unwrap_or_default());
    keys.extend(present.into_iter().map(|label| label.key));
    let lines: String = keys.iter().map(|key| format!("{key}\n")).collect();
    files::refresh(&root.path(PENDING_PATH)?, lines.as_bytes(), 0o644)
}

/// Sends any pending labels, with no retry. Labels that others set on the Node are left alone.
pub fn send(api: &dyn Api, root: &Root, node_name: &str) -> Result<()> {
    let Some(old) = pending_keys(root) else {
        return Ok(());
    };
    let mut labels: Map<_, _> = old.into_iter().map(|key| (key, Value::Null)).collect();
    let new = labels_in(&root.read(ENVIRONMENT_PATH).unwrap_or_default());
    labels.extend(new.into_iter().map(|label| (label.key, label.value.into())));
    api.patch_node(node_name, &json!({ "metadata": { "labels": labels } }))
        .map_err(anyhow::Error::from)?;
    std::fs::remove_file(root.path(PENDING_PATH)?).context(PENDING_PATH)
}
