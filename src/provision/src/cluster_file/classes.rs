//! Reads `classes`, and combines cluster, class and machine values into each machine's settings.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::LazyLock;

use glowplug_base::text;
use glowplug_base::warnings::Warnings;
use glowplug_base::yaml::{Content, Field, Fields, Node};
use glowplug_cluster::settings::{self, Merge, Reader, Scope, Setting};

use super::{layers, provisioning, snippets};

const MAX_CLASSES_OF_MACHINE: usize = 32;

/// The keys that `layers` merges. Snippets are handled separately, because each is translated once
/// and then shared.
static LAYERED: LazyLock<HashSet<&str>> = LazyLock::new(|| {
    let is_layered = |setting: &Setting| {
        let is_handled_separately = matches!(
            setting.reader,
            Reader::Snippets | Reader::File | Reader::Parent
        );
        setting.scope == Scope::Anywhere && !is_handled_separately
    };
    settings::names(is_layered).into_iter().collect()
});

/// A key, and the items of the cluster's value that a machine's own value drops.
type DroppedItems = (String, Vec<String>);

pub struct Classes<'a> {
    cluster: HashMap<&'a str, &'a Node>,
    /// The classes, in file order.
    pub all: Vec<(&'a str, Field<'a>)>,
    indexes: HashMap<String, usize>,
    /// For each set of dropped items, the name and line of each machine that drops it.
    dropped: BTreeMap<DroppedItems, Vec<(String, u64)>>,
}

impl<'a> Classes<'a> {
    pub fn read(fields: &mut Fields<'a>) -> Self {
        let all = fields.get("classes").map(|field| field.entries());
        let (all, mut indexes) = (all.unwrap_or_default(), HashMap::new());
        for (index, (name, field)) in all.iter().enumerate() {
            if indexes.insert(name.to_lowercase(), index).is_some() {
                field.reject("another class has this name, apart from its letter case");
            }
        }
        let cluster = entries(fields.whole.node).iter();
        let cluster = cluster.filter(|(_, node)| !node.is_blank());
        Self {
            cluster: cluster.map(|(key, node)| (key.as_str(), node)).collect(),
            all,
            indexes,
            dropped: BTreeMap::new(),
        }
    }

    /// Returns the indexes in `all` of a machine's classes, in the order that the machine lists
    /// them.
    pub fn of(&self, machine: &Field<'_>) -> Vec<usize> {
        let named = machine.get("classes").map(|field| field.one_or_more());
        let mut indexes = Vec::new();
        for item in named.iter().flatten() {
            let Some(name) = item.text().map(|name| name.trim().to_lowercase()) else {
                continue;
            };
            match self.indexes.get(&name) {
                _ if indexes.len() == MAX_CLASSES_OF_MACHINE => {
                    item.reject(format_args!(
                        "a machine takes {MAX_CLASSES_OF_MACHINE} classes at most"
                    ));
                    break;
                }
                Some(index) if indexes.contains(index) => {}
                Some(&index) => indexes.push(index),
                None => item.reject_as_unknown(
                    "no class has this name",
                    &name,
                    self.all.iter().map(|(name, _)| *name),
                ),
            }
        }
        indexes
    }

    /// Merges a class over the cluster's values, as for a machine that has only that class.
    pub fn merge_class(&self, class: &Field<'_>) -> Node {
        let merged = entries(class.node).iter().map(|(key, node)| {
            let lower = self.cluster.get(key.as_str()).copied();
            let lower = lower.filter(|_| LAYERED.contains(key.as_str()));
            (key.clone(), layers::add(key, lower, node))
        });
        with_entries(class.node, merged.collect())
    }

    /// Returns the keys that the machine or its classes set, each merged over the layers below it.
    /// Also returns the cluster's items that the machine drops, each with its key.
    pub fn merge_machine(
        &self,
        machine: &Node,
        classes: &[usize],
    ) -> (Node, Vec<(String, String)>) {
        let classes = classes.iter().map(|&index| self.all[index].1.node);
        let mut stacks: Vec<(&str, Vec<&Node>)> = Vec::new();
        for (key, node) in classes.chain([machine]).flat_map(entries) {
            let may_be_blank = settings::merge_of(key) == Merge::Clearable;
            if LAYERED.contains(key.as_str()) && (!node.is_blank() || may_be_blank) {
                match stacks.iter_mut().find(|(other, _)| other == key) {
                    Some((_, stack)) => stack.push(node),
                    None => stacks.push((key, vec![node])),
                }
            }
        }
        let (mut merged, mut dropped) = (entries(machine).to_vec(), Vec::new());
        merged.retain(|(key, _)| !LAYERED.contains(key.as_str()));
        for (key, stack) in stacks {
            let mut record_drop = |key: &str, item: &Node| {
                if !provisioning::is_inherited(key, item) {
                    dropped.push((key.to_owned(), snippets::describe(item)));
                }
            };
            let of_machine = machine.get(key).filter(|of_machine| !of_machine.is_blank());
            let lowest = self.cluster.get(key).and_then(|&lower| match of_machine {
                Some(of_machine) => {
                    layers::without_replaced(key, lower, of_machine, &mut record_drop)
                }
                None => Some(lower.clone()),
            });
            let value = stack.into_iter().fold(lowest, |lower, upper| {
                Some(layers::add(key, lower.as_ref(), upper))
            });
            merged.extend(value.map(|value| (key.to_owned(), value)));
        }
        (with_entries(machine, merged), dropped)
    }

    pub fn record_dropped(&mut self, name: &str, line: u64, dropped: Vec<(String, String)>) {
        let mut by_key: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (key, item) in dropped {
            by_key.entry(key).or_default().push(item);
        }
        for dropped_items in by_key {
            let machines = self.dropped.entry(dropped_items).or_default();
            machines.push((name.to_owned(), line));
        }
    }

    pub fn warn_of_dropped(&self, warnings: &Warnings) {
        for ((key, items), machines) in &self.dropped {
            let names: Vec<_> = machines.iter().map(|(name, _)| name.clone()).collect();
            warnings.add(format_args!(
                "line {}: {key} of {} replaces the cluster's, and so drops {}; to add to the cluster's, give it in a class",
                machines[0].1,
                text::first_few(&names),
                text::first_few(items)));
        }
    }
}

fn entries(node: &Node) -> &[(String, Node)] {
    match &node.content {
        Content::Map(entries) => entries,
        _ => &[],
    }
}

/// Returns a copy of a map node with new entries. Any other node is returned unchanged, so that its
/// reader can reject it.
fn with_entries(source: &Node, entries: Vec<(String, Node)>) -> Node {
    match source.content {
        Content::Map(_) => Node {
            line: source.line,
            content: Content::Map(entries),
        },
        _ => source.clone(),
    }
}
