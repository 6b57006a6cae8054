//! Arranges the machines as a cluster file, in which shared settings appear only once.

use std::collections::{BTreeSet, HashMap};

use serde_json::{Map, Value, json};

use glowplug_cluster::kube::labels::{Label, Taint};
use glowplug_cluster::settings::{self, Form};
use glowplug_ignition::{Config, resource};

use super::machines::{Machine, MachineNotes};

/// Files that Typhoon gives every node, and glowplug does not. The first three are for Fedora
/// CoreOS.
const CARRIED_FILES: [&str; 5] = [
    "/etc/modules-load.d/typhoon.conf",
    "/etc/systemd/network/50-flannel.link",
    "/etc/sysctl.d/reverse-path-filter.conf",
    "/etc/sysctl.d/max-user-watches.conf",
    "/etc/systemd/logind.conf.d/inhibitors.conf",
];
const WORKER_LABEL: &str = "node.kubernetes.io/node";
/// Typhoon runs these in containers, so a snippet that changes them may no longer work.
const CHANGED_PARTS: [&str; 4] = ["kubelet", "etcd", "/etc/kubernetes", "bootstrap.service"];
const SECRET_WORDS: [&str; 3] = ["password", "token", "secret"];
const LEFT_OUT: &str = "is left out, since it holds a key or is Butane that glowplug does not accept; add it to the file to see which";
/// The most snippet classes that a machine is given, which is well below the limit on its classes.
const MAX_SNIPPET_CLASSES: usize = 24;

/// Removes the labels, taints and snippets that a cluster file would refuse, and adds a note about
/// each. `translate` returns None for a snippet that would be refused.
pub fn drop_invalid(
    machines: &mut [Machine],
    translate: impl Fn(&str) -> Option<Config>,
    notes: &mut Vec<String>,
) {
    let (mut machine_notes, mut verdicts) = (MachineNotes::default(), HashMap::new());
    for Machine {
        name,
        labels,
        taints,
        snippets,
        ..
    } in machines
    {
        let mut keep = |refusal: Option<anyhow::Error>| {
            refusal
                .map(|error| machine_notes.add(format!("left out: {error:#}"), name))
                .is_none()
        };
        labels.retain(|label| keep(Label::parse(label).err()));
        taints.retain(|taint| keep(Taint::parse(taint).err()));
        let mut numbers = 1..;
        snippets.retain(|snippet| {
            let number = numbers.next().unwrap_or_default();
            let check = || translate(snippet).map(|config| snippet_warnings(snippet, &config));
            let verdict = verdicts.entry(snippet.clone()).or_insert_with(check);
            let left_out = [LEFT_OUT.to_owned()];
            for warning in verdict.as_deref().unwrap_or(&left_out) {
                machine_notes.add(format!("snippet {number} {warning}"), name);
            }
            verdict.is_some()
        });
    }
    notes.extend(machine_notes.lines());
}

/// Returns what the operator must know about a snippet that is carried over.
fn snippet_warnings(text: &str, config: &Config) -> Vec<String> {
    let (storage, text) = (&config.storage, text.to_lowercase());
    let erases = !storage.raid.is_empty()
        || storage.disks.iter().any(|disk| disk.wipe_table)
        || storage.luks.iter().any(|volume| volume.wipe_volume)
        || storage
            .filesystems
            .iter()
            .any(|filesystem| filesystem.wipe_filesystem);
    let mentioned = |words: &[&'static str]| words.iter().copied().find(|word| text.contains(word));
    let warnings = [
        erases.then(|| "makes an array or wipes a disk, so a reinstall ERASES that data; to keep it, move its disks, raid and filesystems to install_snippets, with no wipe".to_owned()),
        mentioned(&SECRET_WORDS).map(|word| format!("mentions a {word}, and configs are served to anyone who asks, as by Matchbox; review it")),
        mentioned(&CHANGED_PARTS).map(|part| format!("mentions {part}, which glowplug sets up in another way; review it")),
    ];
    warnings.into_iter().flatten().collect()
}

/// Returns the most common value of each setting, and removes that value from the machines that
/// have it. A machine that lacked the setting gets its default explicitly.
fn usual_settings(machines: &mut [Machine]) -> Map<String, Value> {
    let keys = machines
        .iter()
        .flat_map(|machine| machine.settings.keys().cloned());
    let mut usual = Map::new();
    for key in BTreeSet::from_iter(keys) {
        let unset = match &*key {
            "os" => json!("flatcar"),
            "oem_type" => json!(""),
            "cached_install" => json!(false),
            "download_protocol" => json!("https"),
            "kernel_args" => json!([]),
            _ => Value::Null,
        };
        let mut counts = HashMap::new();
        for machine in machines.iter_mut() {
            let value = machine.settings.entry(&key).or_insert(unset.clone());
            *counts.entry(value.clone()).or_insert(0) += 1;
        }
        let values = machines.iter().rev().map(|machine| &machine.settings[&key]);
        let commonest = values
            .max_by_key(|&value| counts[value])
            .cloned()
            .unwrap_or_default();
        for machine in machines.iter_mut() {
            machine
                .settings
                .retain(|name, value| *name != key || !(*value == commonest || value.is_null()));
        }
        usual.extend((commonest != unset).then_some((key, commonest)));
    }
    usual
}

/// Adds the common settings, the classes and the machines to the cluster file.
pub fn add(file: &mut Map<String, Value>, machines: &mut [Machine]) {
    file.extend(usual_settings(machines));
    let machines = &*machines;
    let mut classes = Map::new();
    let files = CARRIED_FILES.iter().filter_map(|path| {
        let text = resource::text_at(&machines[0].config, path)?;
        Some(json!({ "path": path, "contents": { "inline": text } }))
    });
    let files: Vec<_> = files.collect();
    if !files.is_empty() {
        let snippet =
            json!({ "variant": "flatcar", "version": "1.0.0", "storage": { "files": files } });
        classes.insert("typhoon".into(), json!({ "snippets": [snippet] }));
    }
    let (mut uses, mut names) = (HashMap::new(), HashMap::new());
    for snippet in machines.iter().flat_map(|machine| &machine.snippets) {
        *uses.entry(snippet).or_insert(0) += 1;
    }
    let mut lists = [Vec::new(), Vec::new()];
    for machine in machines {
        let mut class_names = Vec::from_iter((!files.is_empty()).then(|| "typhoon".to_owned()));
        let mut labels = machine.labels.clone();
        labels.retain(|label| label != WORKER_LABEL);
        if labels.len() < machine.labels.len() {
            classes.insert("worker".into(), json!({ "node_labels": [WORKER_LABEL] }));
            class_names.push("worker".into());
        }
        // Later snippets override earlier ones, so only those before the machine's first unshared
        // snippet can move to classes.
        let candidates = machine.snippets.iter().take(MAX_SNIPPET_CLASSES);
        let (shared, unshared) = machine
            .snippets
            .split_at(candidates.take_while(|snippet| uses[snippet] > 1).count());
        for snippet in shared {
            let next = format!("snippet-{}", names.len() + 1);
            let name = names.entry(snippet).or_insert(next);
            classes
                .entry(&*name)
                .or_insert_with(|| json!({ "snippets": [snippet] }));
            class_names.push(name.clone());
        }
        let mut entry = Map::new();
        let named = [
            ("name", json!(machine.name)),
            ("mac", json!(machine.mac)),
            ("domain", json!(machine.domain)),
            ("classes", json!(class_names)),
            ("node_labels", json!(labels)),
            ("node_taints", json!(machine.taints)),
        ];
        entry.extend(named.map(|(key, value)| (key.to_owned(), value)));
        entry.insert("snippets".into(), json!(unshared));
        // A machine's own lists are complete, so they must not be added to the usual ones.
        let is_list = |key: &&String| settings::find(key).is_some_and(|row| row.form == Form::List);
        let complete_lists = machine.settings.keys().filter(is_list);
        entry.insert("replace".into(), json!(Vec::from_iter(complete_lists)));
        entry.retain(|_, value| !glowplug_base::yaml::is_blank(value));
        entry.extend(machine.settings.clone());
        lists[usize::from(!machine.is_controller)].push(Value::from(entry));
    }
    let [controllers, workers] = lists;
    file.insert("classes".into(), classes.into());
    file.insert("controllers".into(), controllers.into());
    file.insert("workers".into(), workers.into());
}
