//! Reads `classes`, and combines cluster, class and machine values into each machine's settings.

use std::collections::{HashMap, HashSet};
use std::sync::LazyLock;

use glowplug_base::yaml::{Content, Field, Fields, Node};
use glowplug_cluster::settings::{self, Form, Merge, Reader, Scope, Setting};

use super::layers;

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

/// The keys that can hold a list, and that a class or a machine may set.
static REPLACEABLE: LazyLock<Vec<&str>> = LazyLock::new(|| {
    settings::names(|setting| {
        let holds_lists = matches!(setting.form, Form::List | Form::Map);
        setting.reader == Reader::Snippets || (holds_lists && LAYERED.contains(setting.name))
    })
});

/// The settings of one class or one machine.
#[derive(Clone)]
pub struct Layer<'a> {
    pub field: Field<'a>,
    /// The keys that the layer lists under `replace`.
    replaced: Vec<&'static str>,
}

impl<'a> Layer<'a> {
    pub fn read(field: &Field<'a>) -> Self {
        let items = field.get("replace").map(|list| list.one_or_more());
        let items = items.unwrap_or_default();
        let keys = items.iter().filter_map(|item| replaced_key(item, field));
        Self {
            field: field.clone(),
            replaced: keys.collect(),
        }
    }

    /// Whether the layer's list for `key` replaces the inherited list.
    pub fn replaces(&self, key: &str) -> bool {
        self.replaced.contains(&key)
    }
}

fn replaced_key(item: &Field<'_>, layer: &Field<'_>) -> Option<&'static str> {
    let written = item.text()?.trim().to_lowercase();
    let key = REPLACEABLE.iter().find(|key| **key == written);
    let Some(setting) = key.and_then(|key| settings::find(key)) else {
        item.reject_as_unknown(
            "expected a key that a class or a machine can set, and that holds a list, such as node_labels or proxy",
            written.split('.').next().unwrap_or_default(),
            REPLACEABLE.iter().copied(),
        );
        return None;
    };
    let key = setting.name;
    if setting.merge == Merge::AlwaysAppend {
        item.reject(format_args!(
            "{key} protects data, so every machine inherits it; move it to a class that this machine does not use"
        ));
    } else if setting.form == Form::Map && layer.get(key).is_none() {
        item.reject(format_args!(
            "{key} is not set here; give the lists in it that replace the inherited ones"
        ));
    } else {
        return Some(key);
    }
    None
}

pub struct Classes<'a> {
    cluster: HashMap<&'a str, &'a Node>,
    /// The classes, in file order.
    pub all: Vec<(&'a str, Layer<'a>)>,
    indexes: HashMap<String, usize>,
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
        if let Some(field) = fields.get("replace") {
            field.reject(
                "the top of the file inherits nothing; give this in a class or on a machine",
            );
        }
        let all = all.iter().map(|(name, field)| (*name, Layer::read(field)));
        let cluster = entries(fields.whole.node).iter();
        let cluster = cluster.filter(|(_, node)| !node.is_blank());
        Self {
            cluster: cluster.map(|(key, node)| (key.as_str(), node)).collect(),
            all: all.collect(),
            indexes,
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

    /// Returns the keys that `upper` or one of the `classes` below it sets, each merged over the
    /// cluster's value. `written` holds the keys of `upper`.
    pub fn merge(&self, classes: &[usize], upper: &Layer<'_>, written: &Node) -> Node {
        let classes = classes.iter().map(|&index| &self.all[index].1);
        let all_layers = classes.map(|class| (class, class.field.node));
        let mut merged = entries(written).to_vec();
        merged.retain(|(key, _)| !LAYERED.contains(key.as_str()));
        for (layer, node) in all_layers.chain([(upper, written)]) {
            let no_items = Node {
                line: node.line,
                content: Content::List(Vec::new()),
            };
            let is_set = |(key, value): &(&str, &Node)| {
                !value.is_blank() || settings::merge_of(key) == Merge::Clearable
            };
            let values = entries(node).iter().map(|(key, value)| (&**key, value));
            // A key that is named only under `replace` is set to an empty list.
            let emptied = (layer.replaced.iter())
                .filter(|key| node.get(key).is_none_or(Node::is_blank))
                .map(|&key| (key, &no_items));
            for (key, value) in values.filter(is_set).chain(emptied) {
                if LAYERED.contains(key) {
                    self.merge_value(&mut merged, key, value, layer.replaces(key));
                }
            }
        }
        with_entries(written, merged)
    }

    fn merge_value(
        &self,
        merged: &mut Vec<(String, Node)>,
        key: &str,
        value: &Node,
        replaces: bool,
    ) {
        let position = merged.iter().position(|(other, _)| other == key);
        let of_classes = position.map(|position| merged.remove(position).1);
        let lower = of_classes.as_ref().or(self.cluster.get(key).copied());
        let value = match lower.filter(|_| replaces) {
            Some(lower) => layers::add(key, layers::without_replaced(lower, value).as_ref(), value),
            None => layers::add(key, lower, value),
        };
        merged.push((key.to_owned(), value));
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
