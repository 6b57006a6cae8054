//! Compares two Ignition configs.

use std::collections::BTreeSet;

use anyhow::Result;

use glowplug_ignition::Config;
use glowplug_ignition::model::Json;

use super::effects::Effects;
use super::held_back;
use super::items::{Items, PathKind};

pub struct Difference {
    pub(super) old: Items,
    pub(super) new: Items,
    /// The new config, without the changes that only a reinstall can make.
    pub(super) applicable: Config,
    has_other_references: bool,
}

impl Difference {
    pub fn between(old: &Config, new: &Config) -> Result<Self> {
        let applicable = held_back::applicable(old, new);
        let references =
            |config: &Config| (config.refers_to_others()).then(|| config.ignition.config.to_json());
        Ok(Self {
            old: Items::of(old)?,
            new: Items::of(&applicable)?,
            applicable,
            has_other_references: references(old) != references(new),
        })
    }

    /// What it takes to make the new config true, once its files are written.
    pub fn effects(&self) -> Effects {
        let mut effects = Effects::of_change(&self.old, &self.new);
        if self.has_other_references {
            effects.reboot_for("the configs that it refers to");
        }
        effects
    }

    pub(super) fn effects_of_rollback(&self) -> Effects {
        Effects::of_change(&self.new, &self.old)
    }
}

/// Returns the paths that were added, changed or removed.
pub(super) fn changed_paths<'a>(old: &'a Items, new: &'a Items) -> BTreeSet<&'a str> {
    let differs = |path: &String| old.paths.get(path) != new.paths.get(path);
    // A file is replaced and not edited, so its hard links must be made again.
    let is_stale = |path: &String| {
        let kind = new.paths.get(path).map(|item| &item.kind);
        matches!(kind, Some(PathKind::HardLink(target)) if differs(target))
    };
    (old.paths.keys().chain(new.paths.keys()))
        .filter(|path| differs(path) || is_stale(path))
        .map(String::as_str)
        .collect()
}

/// Returns the names of the units that differ in any way.
pub(super) fn changed_units<'a>(old: &'a Items, new: &'a Items) -> BTreeSet<&'a str> {
    (old.units.keys().chain(new.units.keys()))
        .filter(|name| old.units.get(*name) != new.units.get(*name))
        .map(String::as_str)
        .collect()
}
