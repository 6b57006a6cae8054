//! Brings changed labels to the Node. A kubelet gives its labels only when it first registers.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use serde_json::{Map, Value, json};

use glowplug_base::sys::files;
use glowplug_cluster::kube::kubelet::{self, ENVIRONMENT_PATH};
use glowplug_cluster::kube::labels::Label;

use super::api::Api;
use super::file::File;
use super::root::Root;

/// It exists until the Node has been told, and lists the keys that the Node may have from before.
const NOTE_PATH: &str = "/var/lib/glowplug/labels-pending";

fn labels_in(environment: &[u8]) -> Vec<Label> {
    kubelet::split_environment(&String::from_utf8_lossy(environment)).0
}

fn noted(root: &Root) -> Option<BTreeSet<String>> {
    let note = root.read(NOTE_PATH)?;
    Some(BTreeSet::from_iter(
        String::from_utf8_lossy(&note).lines().map(str::to_owned),
    ))
}

pub fn are_noted(root: &Root) -> bool {
    noted(root).is_some()
}

/// Files under `--root` need not belong to any Node yet.
pub fn are_pending(root: &Root) -> bool {
    root.is_live() && are_noted(root)
}

/// Called before these files are stored.
pub fn note_change(root: &Root, changed: &[File]) -> Result<()> {
    let new = changed.iter().find(|file| file.path == ENVIRONMENT_PATH);
    let (Some(old), Some(new)) = (root.read(ENVIRONMENT_PATH), new) else {
        return Ok(());
    };
    if labels_in(&old) == labels_in(new.contents.as_deref().unwrap_or_default()) {
        return Ok(());
    }
    note(root)
}

/// Called before the kubelet's flags are replaced by others.
pub fn note(root: &Root) -> Result<()> {
    let mut keys = noted(root).unwrap_or_default();
    let present = labels_in(&root.read(ENVIRONMENT_PATH).unwrap_or_default());
    keys.extend(present.into_iter().map(|label| label.key));
    let lines: String = keys.iter().map(|key| format!("{key}\n")).collect();
    files::refresh(&root.path(NOTE_PATH)?, lines.as_bytes(), 0o644)
}

/// One try. Labels that others gave the Node are left alone.
pub fn send(api: &dyn Api, root: &Root, node_name: &str) -> Result<()> {
    let Some(old) = noted(root) else {
        return Ok(());
    };
    let mut labels: Map<_, _> = old.into_iter().map(|key| (key, Value::Null)).collect();
    let new = labels_in(&root.read(ENVIRONMENT_PATH).unwrap_or_default());
    labels.extend(new.into_iter().map(|own| (own.key, own.value.into())));
    api.patch_node(node_name, &json!({ "metadata": { "labels": labels } }))
        .map_err(anyhow::Error::from)?;
    std::fs::remove_file(root.path(NOTE_PATH)?).context(NOTE_PATH)
}
