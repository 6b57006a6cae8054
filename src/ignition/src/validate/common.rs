//! The rules that several sections of a config share.

use std::collections::HashSet;

use crate::model::{Key, Part, Section};
use crate::problems::At;

/// The entries of a list, among which no key may be repeated.
pub fn distinct<'a, S: Section, T: Part>(
    parent: &At<'a, S>,
    list: Key<S, Vec<T>>,
) -> Vec<At<'a, T>> {
    distinct_across(parent, &[list])
}

/// The same for lists that share their keys.
pub fn distinct_across<'a, S: Section, T: Part>(
    parent: &At<'a, S>,
    lists: &[Key<S, Vec<T>>],
) -> Vec<At<'a, T>> {
    let mut seen = HashSet::new();
    let mut entries = Vec::new();
    for &list in lists {
        for entry in parent.each(list) {
            if !list.is_concatenated() && entry.identity().is_some_and(|key| !seen.insert(key)) {
                entry.error("this is a duplicate of an earlier entry; join the two");
            }
            entries.push(entry);
        }
    }
    entries
}

pub fn require<S: Section, T: Part>(entry: &At<'_, S>, key: Key<S, T>) {
    entry.error_if(!entry.has(key), key, "this is required");
}

pub fn is_clean_path(path: &str) -> bool {
    path == "/"
        || path
            .strip_prefix('/')
            .is_some_and(|rest| rest.split('/').all(|part| !matches!(part, "" | "." | "..")))
}

/// The absolute path with no empty part, `.` or `..`.
pub fn clean_path(path: &str) -> String {
    let mut parts = Vec::new();
    for part in path.split('/') {
        match part {
            "" | "." => {}
            ".." => drop(parts.pop()),
            name => parts.push(name),
        }
    }
    format!("/{}", parts.join("/"))
}

pub fn require_path<S: Section>(entry: &At<'_, S>, key: Key<S, String>) {
    entry.error_if(
        !is_clean_path((key.get)(entry)),
        key,
        "an absolute path is required, with no //, . or .. and no final slash",
    );
}
