//! Handles the Typhoon variables that a cluster file spells differently or does not use.

use std::collections::HashMap;

use glowplug_base::yaml::{Content, Field, Fields, Node};
use glowplug_cluster::kube::labels::{Label, Taint};
use glowplug_cluster::kube::names;
use glowplug_cluster::settings::{self, Reader};

const REPLACED: [(&[&str], &str); 7] = [
    (
        &["controller_names", "controller_macs", "controller_domains"],
        "list controllers as {name, mac, domain}",
    ),
    (
        &["worker_names", "worker_macs", "worker_domains"],
        "list workers as {name, mac, domain}",
    ),
    (
        &[
            "clc_snippets",
            "controller_clc_snippets",
            "worker_clc_snippets",
        ],
        "convert them to Butane, under snippets",
    ),
    (
        &["container_linux_channel"],
        "use os_channel, with a Flatcar channel",
    ),
    (&["container_linux_version"], "use os_version"),
    (&["container_linux_oem"], "use oem_type"),
    (
        &["install_container_networking"],
        "use components, or networking: none",
    ),
];

pub fn check_others(fields: &mut Fields<'_>) {
    for key in settings::read_by(Reader::Nobody) {
        fields.get(key).inspect(|field| {
            fields.warnings().add(format_args!(
                "line {}: {key} is Typhoon's variable, and has no effect here",
                field.node.line
            ))
        });
    }
    for (keys, advice) in REPLACED {
        let present = keys.iter().filter_map(|key| fields.get(key));
        for field in present.filter(|field| !glowplug_base::yaml::is_blank(&field.node.to_json())) {
            field.reject(format_args!("this Typhoon variable is not read; {advice}"));
        }
    }
}

/// Typhoon's `worker_node_labels` and `worker_node_taints`. Each entry pairs the matching node
/// setting with the lists, indexed by worker name.
pub struct WorkerLists<'a>([(&'static str, HashMap<String, Field<'a>>); 2]);

impl<'a> WorkerLists<'a> {
    pub fn read(fields: &mut Fields<'a>) -> Self {
        let mut by_name = |key: &'static str, check: fn(&str) -> anyhow::Result<()>| {
            let lists = fields
                .get(key)
                .map(|field| field.entries())
                .unwrap_or_default();
            let lists = lists
                .into_iter()
                .filter(|(_, list)| !glowplug_base::yaml::is_blank(&list.node.to_json()));
            lists
                .inspect(|(_, list)| {
                    list.one_or_more()
                        .iter()
                        .for_each(|item| _ = item.parse(check))
                })
                .map(|(name, list)| (name.to_lowercase(), list))
                .collect()
        };
        Self([
            (
                "node_labels",
                by_name("worker_node_labels", |label| Label::parse(label).map(drop)),
            ),
            (
                "node_taints",
                by_name("worker_node_taints", |taint| Taint::parse(taint).map(drop)),
            ),
        ])
    }

    /// Moves a worker's lists into that worker's own settings.
    pub fn move_into(&mut self, worker: &mut Node) {
        let name = worker.get("name").map(Node::to_json_texts);
        let name = name.and_then(|name| names::dns_name(name.as_str()?.trim()).ok());
        let (Some(name), Content::Map(entries)) = (name, &mut worker.content) else {
            return;
        };
        for (key, lists) in &mut self.0 {
            let Some(list) = lists.remove(&name) else {
                continue;
            };
            entries.retain(|(other, value)| other != key || !value.is_blank());
            if entries.iter().any(|(other, _)| other == key) {
                list.reject(format_args!(
                    "this worker has {key} of its own; give them in one place"
                ));
            } else {
                entries.push(((*key).to_owned(), list.node.clone()));
            }
        }
    }

    pub fn reject_unclaimed(&self) {
        self.0
            .iter()
            .flat_map(|(_, lists)| lists.values())
            .for_each(|list| list.reject("no worker has this name"));
    }
}
