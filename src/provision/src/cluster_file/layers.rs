//! How the cluster's, the classes' and a machine's own values of one key become one.

use std::collections::{HashMap, HashSet};

use glowplug_base::yaml::{Content, Node};
use glowplug_cluster::settings::{self, Merge};

/// Lists add up, maps merge, and a single value replaces.
pub fn add(key: &str, lower: Option<&Node>, upper: &Node) -> Node {
    let content = match (lower.map(|lower| (lower, &lower.content)), &upper.content) {
        (Some((_, Content::Map(below))), Content::Map(above)) => {
            let mut new: HashMap<_, _> = above.iter().map(|(key, node)| (key, node)).collect();
            let mut entries = Vec::new();
            for (key, old) in below {
                let merged = new.remove(key).map(|node| add(key, Some(old), node));
                entries.push((key.clone(), merged.unwrap_or_else(|| old.clone())));
            }
            let rest = above.iter().filter(|(key, _)| new.contains_key(key));
            Content::Map(entries.into_iter().chain(rest.cloned()).collect())
        }
        (Some((lower, _)), _) if are_lists(key, lower, upper) => {
            let all = unanswered(key, lower, upper).chain(items(upper));
            Content::List(all.cloned().collect())
        }
        _ => return upper.clone(),
    };
    Node {
        line: upper.line,
        content,
    }
}

/// The cluster's value without the lists that a machine's `own` replace. `dropped` is told each
/// item that the machine loses, and its key.
pub fn without_replaced(
    key: &str,
    of_cluster: &Node,
    own: &Node,
    dropped: &mut dyn FnMut(&str, &Node),
) -> Option<Node> {
    match (&of_cluster.content, &own.content) {
        (Content::Map(below), Content::Map(above)) => {
            let above: HashMap<_, _> = above.iter().map(|(key, node)| (key, node)).collect();
            let left = below.iter().filter_map(|(key, old)| {
                let left = match above.get(key) {
                    Some(own) => without_replaced(key, old, own, dropped)?,
                    None => old.clone(),
                };
                Some((key.clone(), left))
            });
            Some(Node {
                line: of_cluster.line,
                content: Content::Map(left.collect()),
            })
        }
        _ if settings::merge_of(key) == Merge::AlwaysAppend => Some(of_cluster.clone()),
        _ if are_lists(key, of_cluster, own) => {
            unanswered(key, of_cluster, own).for_each(|item| dropped(key, item));
            None
        }
        _ => None,
    }
}

fn are_lists(key: &str, lower: &Node, upper: &Node) -> bool {
    [lower, upper].iter().all(|node| match node.content {
        Content::List(_) => true,
        Content::Scalar { .. } => {
            matches!(settings::merge_of(key), Merge::Append | Merge::AlwaysAppend)
        }
        _ => false,
    })
}

fn items(node: &Node) -> &[Node] {
    match &node.content {
        Content::List(items) => items,
        _ => std::slice::from_ref(node),
    }
}

/// The items of `lower` that `upper` neither repeats nor gives another value.
fn unanswered<'a>(key: &'a str, lower: &'a Node, upper: &Node) -> impl Iterator<Item = &'a Node> {
    let taken: HashSet<_> = items(upper).iter().map(|own| identity(key, own)).collect();
    let all = items(lower).iter().filter(|item| !item.is_blank());
    all.filter(move |item| !taken.contains(&identity(key, item)))
}

/// A Node has one value for a label's key, and one for a taint's key and effect.
fn identity(key: &str, item: &Node) -> String {
    let Content::Scalar { text, .. } = &item.content else {
        return item.to_json_texts().to_string();
    };
    let text = text.trim();
    let name = text.split(['=', ':']).next().unwrap_or_default();
    match (key, text.rsplit_once(':')) {
        ("node_labels", _) => name.to_owned(),
        ("node_taints", Some((_, effect))) => format!("{name}:{}", effect.to_lowercase()),
        _ => text.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use glowplug_base::yaml;

    fn tree(text: &str) -> Node {
        yaml::parse(text).unwrap()
    }

    #[test]
    fn lists_add_up_and_maps_merge_and_single_values_replace() {
        for (key, lower, upper, expected) in [
            ("kernel_args", "[a, b]", "[c]", "[a, b, c]"),
            ("kernel_args", "a", "b", "[a, b]"),
            ("kernel_args", "[a, b]", "[a]", "[b, a]"),
            ("node_labels", "[r=1, s]", "r=2", "[s, r=2]"),
            (
                "node_taints",
                "['a=1:NoSchedule', 'a:NoExecute']",
                "['a=2:NoSchedule']",
                "['a:NoExecute', 'a=2:NoSchedule']",
            ),
            ("install_disk", "a", "b", "b"),
            (
                "any",
                "{a: 1, b: {c: [x], d: 2, e: [y]}}",
                "{f: 3, b: {c: [z], d: null, e: w}}",
                "{a: 1, b: {c: [x, z], d: null, e: w}, f: 3}",
            ),
        ] {
            let sum = add(key, Some(&tree(lower)), &tree(upper));
            assert_eq!(
                sum.to_json().to_string(),
                tree(expected).to_json().to_string()
            );
        }
    }

    #[test]
    fn only_what_a_machine_neither_repeats_nor_changes_is_lost() {
        for (key, lower, own, left, lost) in [
            ("kernel_args", "[a, b]", "[b, c]", "null", "kernel_args a"),
            ("node_labels", "[r=1]", "[r=2]", "null", ""),
            ("keep_partitions", "[a]", "[]", "[a]", ""),
            (
                "proxy",
                "{http: h, no_proxy: [a]}",
                "{no_proxy: b}",
                "{http: h}",
                "no_proxy a",
            ),
        ] {
            let mut all = Vec::new();
            let rest = without_replaced(key, &tree(lower), &tree(own), &mut |key, item| {
                all.push(format!("{key} {}", item.to_json().as_str().unwrap()))
            });
            let rest = rest.map(|rest| rest.to_json()).unwrap_or_default();
            assert_eq!((rest, all.join(",")), (tree(left).to_json(), lost.into()));
        }
    }
}
