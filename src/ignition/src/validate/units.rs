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

/// Returns the paths that the units are written to.
pub fn systemd(units: &[At<'_, Unit>]) -> HashSet<String> {
    let (mut paths, mut without_install) = (HashSet::new(), HashSet::new());
    for unit in units {
        let name = unit.value.name.as_str();
        require_kind(
            unit,
            Unit::name,
            &UNIT_KINDS,
            "a unit's name ends in its type, such as .service",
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
        let is_idle = without_install.contains(name);
        let has_idle_template = instance.is_some_and(|(template, _)| {
            without_install.contains(&*format!("{template}@.service"))
        });
        unit.warn_if(
            is_idle,
            Unit::contents,
            "the unit is enabled but has no [Install] section, so that does nothing",
        );
        unit.warn_if(
            !is_idle && has_idle_template,
            Unit::enabled,
            "the unit's template has no [Install] section, so this does nothing",
        );
    }
    paths
}

/// Spec 2's units for networkd, each file with its path.
pub fn networkd<'a>(unit: &At<'a, Unit>) -> Vec<(String, At<'a, ()>)> {
    require_kind(
        unit,
        Unit::name,
        &["link", "netdev", "network"],
        "the name ends in .link, .netdev or .network",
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

/// Whether the contents, if there are sound ones, can be enabled.
fn contents<S: Section>(entry: &At<'_, S>, key: Key<S, String>) -> Option<bool> {
    entry
        .check(key, has_install_section((key.get)(entry)))
        .filter(|_| entry.has(key))
}

/// The path and the place of each file that the unit writes. Checks the drop-ins on the way.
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
            "a drop-in's name ends in .conf",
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
