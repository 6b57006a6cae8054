//! Lays machines out as a cluster file, in which what they share stands once.

use std::collections::{BTreeSet, HashMap};

use serde_json::{Map, Value, json};

use glowplug_cluster::kube::labels::{Label, Taint};
use glowplug_ignition::{Config, resource};

use super::machines::{Lacks, Machine};

/// What Typhoon gives every node, and glowplug does not. The first three are Fedora CoreOS's.
const CARRIED_FILES: [&str; 5] = [
    "/etc/modules-load.d/typhoon.conf",
    "/etc/systemd/network/50-flannel.link",
    "/etc/sysctl.d/reverse-path-filter.conf",
    "/etc/sysctl.d/max-user-watches.conf",
    "/etc/systemd/logind.conf.d/inhibitors.conf",
];
const WORKER_LABEL: &str = "node.kubernetes.io/node";
/// Typhoon runs these in containers, so what a snippet does to them may no longer fit.
const CHANGED_PARTS: [&str; 4] = ["kubelet", "etcd", "/etc/kubernetes", "bootstrap.service"];
const SECRET_WORDS: [&str; 3] = ["password", "token", "secret"];
const LEFT_OUT: &str = "is left out, since it holds a key or is no Butane that glowplug serves; add it to the file to see which";
/// Well within what a machine may have.
const MAX_SNIPPET_CLASSES: usize = 24;

/// Takes from each machine what a cluster file would refuse. `translate` judges a snippet.
pub fn sift(
    machines: &mut [Machine],
    translate: impl Fn(&str) -> Option<Config>,
    notes: &mut Vec<String>,
) {
    let (mut lacks, mut verdicts) = (Lacks::default(), HashMap::new());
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
                .map(|it| lacks.add(format!("left out: {it:#}"), name))
                .is_none()
        };
        labels.retain(|own| keep(Label::parse(own).err()));
        taints.retain(|own| keep(Taint::parse(own).err()));
        let mut numbers = 1..;
        snippets.retain(|own| {
            let number = numbers.next().unwrap_or_default();
            let judge = || translate(own).map(|config| doubts(own, &config));
            let verdict = verdicts.entry(own.clone()).or_insert_with(judge);
            let left_out = [LEFT_OUT.to_owned()];
            for doubt in verdict.as_deref().unwrap_or(&left_out) {
                lacks.add(format!("snippet {number} {doubt}"), name);
            }
            verdict.is_some()
        });
    }
    notes.extend(lacks.lines());
}

/// What the operator must know of a snippet that is carried over.
fn doubts(text: &str, config: &Config) -> Vec<String> {
    let (storage, text) = (&config.storage, text.to_lowercase());
    let erases = !storage.raid.is_empty()
        || storage.disks.iter().any(|own| own.wipe_table)
        || storage.luks.iter().any(|own| own.wipe_volume)
        || storage.filesystems.iter().any(|own| own.wipe_filesystem);
    let mentioned = |words: &[&'static str]| words.iter().copied().find(|own| text.contains(own));
    let all = [
        erases.then(|| "makes an array or wipes a disk, so a reinstall ERASES that data; to keep it, move its disks, raid and filesystems to install_snippets, with no wipe".to_owned()),
        mentioned(&SECRET_WORDS).map(|word| format!("mentions a {word}, and configs are served to anyone who asks, as by Matchbox; review it")),
        mentioned(&CHANGED_PARTS).map(|part| format!("mentions {part}, which glowplug sets up in another way; review it")),
    ];
    all.into_iter().flatten().collect()
}

/// For each key, what most machines have. A machine that lacks the key then says so.
fn usual_settings(machines: &mut [Machine]) -> Map<String, Value> {
    let keys = machines.iter().flat_map(|own| own.settings.keys().cloned());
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
        for own in machines.iter_mut() {
            let value = own.settings.entry(&key).or_insert(unset.clone());
            *counts.entry(value.clone()).or_insert(0) += 1;
        }
        let all = machines.iter().rev().map(|own| &own.settings[&key]);
        let most = all
            .max_by_key(|&own| counts[own])
            .cloned()
            .unwrap_or_default();
        for own in machines.iter_mut() {
            own.settings
                .retain(|other, own| *other != key || !(*own == most || own.is_null()));
        }
        usual.extend((most != unset).then_some((key, most)));
    }
    usual
}

/// Adds what most machines have, the classes, and the machines.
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
    for snippet in machines.iter().flat_map(|own| &own.snippets) {
        *uses.entry(snippet).or_insert(0) += 1;
    }
    let mut lists = [Vec::new(), Vec::new()];
    for machine in machines {
        let mut taken = Vec::from_iter((!files.is_empty()).then(|| "typhoon".to_owned()));
        let mut labels = machine.labels.clone();
        labels.retain(|own| own != WORKER_LABEL);
        if labels.len() < machine.labels.len() {
            classes.insert("worker".into(), json!({ "node_labels": [WORKER_LABEL] }));
            taken.push("worker".into());
        }
        // Later snippets win, so only those before its first own one can move to classes.
        let all = machine.snippets.iter().take(MAX_SNIPPET_CLASSES);
        let (shared, own) = machine
            .snippets
            .split_at(all.take_while(|it| uses[it] > 1).count());
        for snippet in shared {
            let next = format!("snippet-{}", names.len() + 1);
            let name = names.entry(snippet).or_insert(next);
            classes
                .entry(&*name)
                .or_insert_with(|| json!({ "snippets": [snippet] }));
            taken.push(name.clone());
        }
        let mut entry = Map::new();
        let named = [
            ("name", json!(machine.name)),
            ("mac", json!(machine.mac)),
            ("domain", json!(machine.domain)),
            ("classes", json!(taken)),
            ("node_labels", json!(labels)),
            ("node_taints", json!(machine.taints)),
        ];
        entry.extend(named.map(|(key, value)| (key.to_owned(), value)));
        entry.insert("snippets".into(), json!(own));
        entry.retain(|_, value| !glowplug_base::yaml::is_blank(value));
        entry.extend(machine.settings.clone());
        lists[usize::from(!machine.is_controller)].push(Value::from(entry));
    }
    let [controllers, workers] = lists;
    file.insert("classes".into(), classes.into());
    file.insert("controllers".into(), controllers.into());
    file.insert("workers".into(), workers.into());
}
