//! The rules that several sections of a config share.

use std::collections::HashSet;

use crate::model::{Key, Part, Section};
use crate::problems::At;

/// Returns the entries of a list, and reports any entry that duplicates an earlier one.
pub fn distinct<'a, S: Section, T: Part>(
    parent: &At<'a, S>,
    list: Key<S, Vec<T>>,
) -> Vec<At<'a, T>> {
    distinct_across(parent, &[list])
}

/// Works like `distinct`, for several lists that share one set of keys.
pub fn distinct_across<'a, S: Section, T: Part>(
    parent: &At<'a, S>,
    lists: &[Key<S, Vec<T>>],
) -> Vec<At<'a, T>> {
    let mut seen = HashSet::new();
    let mut entries = Vec::new();
    for &list in lists {
        for entry in parent.each(list) {
            if !list.is_concatenated() && entry.identity().is_some_and(|key| !seen.insert(key)) {
                entry.error("this is a duplicate of an earlier entry; merge the two");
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

/// Normalises a path into an absolute one with no empty, `.` or `..` component.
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
