//! Merges the values that the cluster, the classes and a machine give for one key.

use std::collections::{HashMap, HashSet};

use glowplug_base::yaml::{Content, Node};
use glowplug_cluster::settings::{self, Merge};

/// Merges `upper` over `lower`. Lists are concatenated, maps are merged, and a single value
/// replaces the lower one.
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
            let combined = not_overridden(key, lower, upper).chain(items(upper));
            Content::List(combined.cloned().collect())
        }
        _ => return upper.clone(),
    };
    Node {
        line: upper.line,
        content,
    }
}

/// Returns what remains of `lower` when the lists in `upper` replace its own, at any depth.
pub fn without_replaced(lower: &Node, upper: &Node) -> Option<Node> {
    let (Content::Map(below), Content::Map(above)) = (&lower.content, &upper.content) else {
        return None;
    };
    let above: HashMap<_, _> = above.iter().map(|(key, node)| (key, node)).collect();
    let remaining = below.iter().filter_map(|(key, old)| {
        let remaining = match above.get(key) {
            Some(new) => without_replaced(old, new)?,
            None => old.clone(),
        };
        Some((key.clone(), remaining))
    });
    Some(Node {
        line: lower.line,
        content: Content::Map(remaining.collect()),
    })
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

/// Returns the items of `lower` that `upper` neither repeats nor overrides.
fn not_overridden<'a>(
    key: &'a str,
    lower: &'a Node,
    upper: &Node,
) -> impl Iterator<Item = &'a Node> {
    let overridden: HashSet<_> = items(upper)
        .iter()
        .map(|item| identity(key, item))
        .collect();
    let candidates = items(lower).iter().filter(|item| !item.is_blank());
    candidates.filter(move |item| !overridden.contains(&identity(key, item)))
}

/// Returns what makes two list items the same. A Node has one value for each label key, and one for
/// each pair of taint key and effect.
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
    fn lists_are_concatenated_maps_are_merged_and_single_values_replace() {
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
            let merged = add(key, Some(&tree(lower)), &tree(upper));
            assert_eq!(
                merged.to_json().to_string(),
                tree(expected).to_json().to_string()
            );
        }
    }

    #[test]
    fn a_replacement_drops_only_the_values_that_it_gives() {
        for (lower, upper, remaining) in [
            ("[a, b]", "[b, c]", "null"),
            ("{http: h, no_proxy: [a]}", "{no_proxy: b}", "{http: h}"),
            ("{a: {b: [c], d: [e]}}", "{a: {b: []}}", "{a: {d: [e]}}"),
        ] {
            let rest = without_replaced(&tree(lower), &tree(upper));
            let rest = rest.map(|rest| rest.to_json()).unwrap_or_default();
            assert_eq!(rest, tree(remaining).to_json());
        }
    }
}
