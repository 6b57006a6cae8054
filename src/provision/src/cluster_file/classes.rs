//! `classes`, and the settings that a machine ends up with.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::LazyLock;

use tracing::warn;

use glowplug_base::text;
use glowplug_base::yaml::{Content, Field, Fields, Node};
use glowplug_cluster::settings::{self, Merge, Reader, Scope, Setting};

use super::{layers, provisioning, snippets};

const MAX_CLASSES_OF_MACHINE: usize = 32;

/// The keys that `layers` merges. Snippets are translated once and shared, so they go apart.
static LAYERED: LazyLock<HashSet<&str>> = LazyLock::new(|| {
    let is_layered = |setting: &Setting| {
        let is_apart = matches!(
            setting.reader,
            Reader::Snippets | Reader::File | Reader::Parent
        );
        setting.scope == Scope::Anywhere && !is_apart
    };
    settings::names(is_layered).into_iter().collect()
});

/// A key, and the cluster's items that a machine does without.
type Loss = (String, Vec<String>);

pub struct Classes<'a> {
    cluster: HashMap<&'a str, &'a Node>,
    /// In the file's order.
    pub all: Vec<(&'a str, Field<'a>)>,
    indexes: HashMap<String, usize>,
    /// The machines that have each, and their lines.
    losses: BTreeMap<Loss, Vec<(String, u64)>>,
}

impl<'a> Classes<'a> {
    pub fn read(fields: &mut Fields<'a>) -> Self {
        let all = fields.get("classes").map(|field| field.entries());
        let (all, mut indexes) = (all.unwrap_or_default(), HashMap::new());
        for (index, (name, field)) in all.iter().enumerate() {
            if indexes.insert(name.to_lowercase(), index).is_some() {
                field.reject("another class has this name, but for its letter case");
            }
        }
        let cluster = entries(fields.whole.node).iter();
        let cluster = cluster.filter(|(_, node)| !node.is_blank());
        Self {
            cluster: cluster.map(|(key, node)| (key.as_str(), node)).collect(),
            all,
            indexes,
            losses: BTreeMap::new(),
        }
    }

    /// The places in `all` of a machine's classes, in its order.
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

    /// A class over the cluster, as a machine with only that class has it.
    pub fn alone(&self, class: &Field<'_>) -> Node {
        let laid = entries(class.node).iter().map(|(key, node)| {
            let lower = self.cluster.get(key.as_str()).copied();
            let lower = lower.filter(|_| LAYERED.contains(key.as_str()));
            (key.clone(), layers::add(key, lower, node))
        });
        like(class.node, laid.collect())
    }

    /// The machine's own keys and those of its classes, each with all that lies under it. Also
    /// returns the items of the cluster's that it loses, by their keys.
    pub fn lay(&self, machine: &Node, classes: &[usize]) -> (Node, Vec<(String, String)>) {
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
        let (mut laid, mut lost) = (entries(machine).to_vec(), Vec::new());
        laid.retain(|(key, _)| !LAYERED.contains(key.as_str()));
        for (key, stack) in stacks {
            let mut note = |key: &str, item: &Node| {
                if !provisioning::is_inherited(key, item) {
                    lost.push((key.to_owned(), snippets::describe(item)));
                }
            };
            let own = machine.get(key).filter(|own| !own.is_blank());
            let lowest = self.cluster.get(key).and_then(|&lower| match own {
                Some(own) => layers::without_replaced(key, lower, own, &mut note),
                None => Some(lower.clone()),
            });
            let sum = stack.into_iter().fold(lowest, |lower, upper| {
                Some(layers::add(key, lower.as_ref(), upper))
            });
            laid.extend(sum.map(|sum| (key.to_owned(), sum)));
        }
        (like(machine, laid), lost)
    }

    pub fn note_losses(&mut self, name: &str, line: u64, lost: Vec<(String, String)>) {
        let mut by_key: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (key, item) in lost {
            by_key.entry(key).or_default().push(item);
        }
        for loss in by_key {
            let machines = self.losses.entry(loss).or_default();
            machines.push((name.to_owned(), line));
        }
    }

    pub fn warn_of_losses(&self) {
        for ((key, items), machines) in &self.losses {
            let names: Vec<_> = machines.iter().map(|(name, _)| name.clone()).collect();
            warn!(
                "line {}: {key} of {} replaces the cluster's, and so drops {}; to add to the cluster's, give it in a class",
                machines[0].1,
                text::first_few(&names),
                text::first_few(items)
            );
        }
    }
}

fn entries(node: &Node) -> &[(String, Node)] {
    match &node.content {
        Content::Map(entries) => entries,
        _ => &[],
    }
}

/// What is no map stays as it is, for its reader to refuse.
fn like(source: &Node, entries: Vec<(String, Node)>) -> Node {
    match source.content {
        Content::Map(_) => Node {
            line: source.line,
            content: Content::Map(entries),
        },
        _ => source.clone(),
    }
}
