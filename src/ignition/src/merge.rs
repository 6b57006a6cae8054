//! Merges spec 3 configs by Ignition's rules.

use std::collections::HashMap;

use anyhow::{Result, bail, ensure};

use glowplug_base::warnings::Warnings;

use super::model::{Config, KernelArguments, Key, Part, Storage};
use super::problems::{At, Origin, Problems};
use super::validate;
use super::version::{self, Spec};

/// Merges the children over the parent, in order. The result has the newest of their spec versions.
pub fn merge(parent: Config, children: Vec<Config>) -> Config {
    let mut configs: Vec<_> = [parent].into_iter().chain(children).collect();
    let newest = configs.iter().max_by_key(|config| version::of(config).ok());
    let newest = newest.and_then(|config| config.ignition.version.clone());
    drop_displaced(
        configs.iter_mut().map(|config| &mut config.storage),
        &[Storage::files, Storage::directories, Storage::links],
    );
    drop_displaced(
        configs
            .iter_mut()
            .map(|config| &mut config.kernel_arguments),
        &[
            KernelArguments::should_exist,
            KernelArguments::should_not_exist,
        ],
    );
    let mut merged = configs.remove(0);
    merged.merge(configs);
    merged.ignition.version = newest;
    merged
}

/// Handles lists that share one set of keys. A later config's entry in one list removes earlier
/// entries with the same key from the other lists.
fn drop_displaced<'a, S: 'a, T: Part>(
    sections: impl DoubleEndedIterator<Item = &'a mut S>,
    lists: &[Key<S, Vec<T>>],
) {
    // For each key, this map has one bit for each list in which a later config has that key.
    let mut later: HashMap<String, u8> = HashMap::new();
    for section in sections.rev() {
        let mut in_this_config = Vec::new();
        for (index, list) in lists.iter().enumerate() {
            (list.get_mut)(section).retain(|entry| {
                let Some(identity) = entry.identity() else {
                    return true;
                };
                let other_lists = later.get(&identity).map_or(0, |bits| bits & !(1 << index));
                in_this_config.push((identity, index));
                other_lists == 0
            });
        }
        for (identity, index) in in_this_config {
            *later.entry(identity).or_default() |= 1 << index;
        }
    }
}

/// Merges the configs and validates the result, because two valid configs can merge into an invalid
/// one.
pub fn combine(parent: Config, children: Vec<Config>) -> Result<Config> {
    if children.is_empty() {
        return Ok(parent);
    }
    let is_spec_3 = |config: &Config| matches!(version::of(config), Ok(Spec::V3(_)));
    ensure!(
        children.iter().chain([&parent]).all(is_spec_3),
        "a config of Ignition spec 1 or 2 cannot be merged with another; convert it to spec 3"
    );
    let merged = merge(parent, children);
    let Spec::V3(minor) = version::of(&merged)? else {
        bail!("the merged config has no version")
    };
    let problems = Problems::default();
    validate::spec3::config(&At::top(&merged, &problems), minor);
    problems.conclude(
        &Origin::without_lines("the merged config"),
        false,
        &Warnings::default(),
    )?;
    Ok(merged)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::model::Json;

    fn merge_all(parent: Value, children: Vec<Value>) -> Value {
        let children = children.into_iter().map(Config::from_json).collect();
        merge(Config::from_json(parent), children).to_json()
    }

    #[test]
    fn follows_ignitions_rules() {
        let config = json!({
            "ignition": {"version": "3.4.0"},
            "kernelArguments": {"shouldExist": ["a", "b"]},
            "passwd": {"users": [{"name": "core", "uid": 500, "groups": ["x"]}]},
            "storage": {
                "disks": [{"device": "/dev/a", "wipeTable": true, "partitions": [{"number": 1, "label": "one"}]}],
                "filesystems": [{"device": "/dev/a1", "options": ["-x"]}],
                "files": [{"path": "/f"}, {"path": "/g", "contents": {"source": "http://a", "httpHeaders": [{"name": "H", "value": "v"}]}}],
            },
        });
        let child = json!({
            "ignition": {"version": "3.3.0"},
            "kernelArguments": {"shouldNotExist": ["a"]},
            "passwd": {"users": [{"name": "new"}, {"name": "core", "uid": null, "groups": ["y", "x"]}]},
            "storage": {
                "disks": [{"device": "/dev/a", "wipeTable": false, "partitions": [{"label": "one"}, {"number": 1, "sizeMiB": 0}]}],
                "filesystems": [{"device": "/dev/a1", "options": ["-x"]}],
                "files": [{"path": "/g", "contents": {"httpHeaders": [{"name": "H"}]}}],
                "links": [{"path": "/f", "target": "/g"}],
            },
        });
        let config = merge_all(config, vec![child]);
        let expected = json!({
            "ignition": {"version": "3.4.0"},
            "kernelArguments": {"shouldExist": ["b"], "shouldNotExist": ["a"]},
            "passwd": {"users": [{"name": "core", "uid": 500, "groups": ["x", "y"]}, {"name": "new"}]},
            "storage": {
                "disks": [{"device": "/dev/a", "wipeTable": false, "partitions": [{"number": 1, "label": "one", "sizeMiB": 0}, {"label": "one"}]}],
                "filesystems": [{"device": "/dev/a1", "options": ["-x", "-x"]}],
                "files": [{"path": "/g", "contents": {"source": "http://a", "httpHeaders": []}}],
                "links": [{"path": "/f", "target": "/g"}],
            },
        });
        assert_eq!(config.to_string(), expected.to_string());
    }

    #[test]
    fn a_removed_entry_that_is_added_again_loses_its_old_fields() {
        let storage = |list: &str, entry: Value| json!({"storage": {list: [entry]}});
        let children = vec![
            storage("links", json!({"path": "/a"})),
            storage("files", json!({"path": "/a"})),
        ];
        let merged = merge_all(storage("files", json!({"path": "/a", "mode": 1})), children);
        assert_eq!(
            merged,
            json!({"storage": {"files": [{"path": "/a"}], "links": []}})
        );
    }
}
