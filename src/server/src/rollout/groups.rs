//! Groups a rollout's machines by one of their labels.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Result, ensure};

use glowplug_base::{text, yaml};
use glowplug_cluster::kube::labels::Label;
use glowplug_cluster::running::ClusterState;

use crate::store::{Db, machines};

/// Returns the value that the cluster file gives each worker for the label `key`.
pub fn by_label(db: &Db, cluster: &ClusterState, key: &str) -> Result<HashMap<i64, String>> {
    let (mut groups, mut known_keys) = (HashMap::new(), BTreeSet::new());
    for machine in &cluster.machines {
        if machine.wanted.is_none() || machine.is_controller() {
            continue;
        }
        let settings = yaml::parse(&machines::settings(db, machine.id)?)?.to_json_texts();
        let written = &settings["node_labels"];
        let items = (written.as_array()).map_or(std::slice::from_ref(written), Vec::as_slice);
        let texts = items.iter().filter_map(|item| item.as_str());
        for label in texts.filter_map(|text| Label::parse(text).ok()) {
            if label.key == key {
                groups.insert(machine.id, label.value);
            }
            known_keys.insert(label.key);
        }
    }
    let ends_in_key = |known: &&str| known.ends_with(&format!("/{key}"));
    let known = || known_keys.iter().map(String::as_str);
    let closest = known().find(ends_in_key).or(text::closest(key, known()));
    ensure!(
        !groups.is_empty(),
        "--by: no worker has the label {} in its node_labels{}",
        text::excerpt(key),
        closest.map_or(String::new(), |key| format!("; did you mean {key}?"))
    );
    Ok(groups)
}
