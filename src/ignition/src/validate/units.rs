//! Ignition's rules for units and their drop-ins.

use std::collections::HashSet;

use super::common::distinct;
use super::unit_file::has_install_section;
use crate::model::{Dropin, Key, Section, Unit};
use crate::problems::At;

const UNIT_KINDS: [&str; 12] = [
    "service",
    "socket",
    "device",
    "mount",
    "automount",
    "swap",
    "target",
    "path",
    "timer",
    "snapshot",
    "slice",
    "scope",
];

/// Checks the systemd units, and returns the paths that they are written to.
pub fn systemd(units: &[At<'_, Unit>]) -> HashSet<String> {
    let (mut paths, mut without_install) = (HashSet::new(), HashSet::new());
    for unit in units {
        let name = unit.value.name.as_str();
        require_kind(
            unit,
            Unit::name,
            &UNIT_KINDS,
            "a unit's name must end in its type, such as .service",
        );
        if contents(unit, Unit::contents) == Some(false) {
            without_install.insert(name);
        }
        paths.extend(
            files(unit, "/etc/systemd/system")
                .into_iter()
                .map(|(path, _)| path),
        );
    }
    for unit in units
        .iter()
        .filter(|unit| unit.enabled == Some(true) || unit.enable)
    {
        let name = unit.value.name.as_str();
        let instance = name
            .strip_suffix(".service")
            .and_then(|stem| stem.split_once('@'));
        let lacks_install = without_install.contains(name);
        let template_lacks_install = instance.is_some_and(|(template, _)| {
            without_install.contains(&*format!("{template}@.service"))
        });
        unit.warn_if(
            lacks_install,
            Unit::contents,
            "the unit is enabled but has no [Install] section, so that does nothing",
        );
        unit.warn_if(
            !lacks_install && template_lacks_install,
            Unit::enabled,
            "the unit's template has no [Install] section, so this does nothing",
        );
    }
    paths
}

/// Checks one of spec 2's networkd units. Returns the path and config location of each file that it
/// writes.
pub fn networkd<'a>(unit: &At<'a, Unit>) -> Vec<(String, At<'a, ()>)> {
    require_kind(
        unit,
        Unit::name,
        &["link", "netdev", "network"],
        "the name must end in .link, .netdev or .network",
    );
    contents(unit, Unit::contents);
    files(unit, "/etc/systemd/network")
}

fn require_kind<S: Section>(entry: &At<'_, S>, name: Key<S, String>, kinds: &[&str], rule: &str) {
    let kind = (name.get)(entry).rsplit_once('.');
    entry.error_if(
        !kind.is_some_and(|(_, kind)| kinds.contains(&kind)),
        name,
        rule,
    );
}

/// Checks a unit's contents, and returns whether they have an `[Install]` setting. Returns `None`
/// if the contents are absent or invalid.
fn contents<S: Section>(entry: &At<'_, S>, key: Key<S, String>) -> Option<bool> {
    entry
        .check(key, has_install_section((key.get)(entry)))
        .filter(|_| entry.has(key))
}

/// Checks the unit's drop-ins, and returns the path and config location of each file that the unit
/// writes.
fn files<'a>(unit: &At<'a, Unit>, folder: &str) -> Vec<(String, At<'a, ()>)> {
    const MAX_NAME: usize = 255;
    let name = unit.value.name.as_str();
    if name.len() > MAX_NAME {
        unit.get(Unit::name)
            .error(format_args!("a unit's name has at most {MAX_NAME} bytes"));
        return Vec::new();
    }
    let mut files = Vec::new();
    for dropin in distinct(unit, Unit::dropins) {
        require_kind(
            &dropin,
            Dropin::name,
            &["conf"],
            "a drop-in's name must end in .conf",
        );
        contents(&dropin, Dropin::contents);
        if !dropin.contents.is_empty() {
            files.push((
                format!("{folder}/{name}.d/{}", dropin.name),
                dropin.holding(&()),
            ));
        }
    }
    if !unit.contents.is_empty() {
        files.push((format!("{folder}/{name}"), unit.holding(&())));
    }
    files
}
