//! Works out the least that makes a changed config true on a running machine. Wherever that cannot
//! be known, the answer is a reboot.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt;
use std::path::Path;

use serde::{Deserialize, Serialize};

use glowplug_base::fetch::CA_FOLDER;
use glowplug_base::text;

use super::difference::{changed_paths, changed_units};
use super::items::{Items, PRESET_PATH, PathKind, UnitItem};
use super::os::flatcar::UPDATE_CONFIG;
use crate::systemd::units::{self, CONTAINERD};

#[derive(Clone, Copy)]
enum Reader {
    /// The file is read again each time that it is needed.
    EachUse,
    Containerd,
    TrustStore,
}

/// Who reads the files at or under each path. The first row that matches applies.
const READERS: [(&str, Reader); 16] = [
    ("/etc/containerd/certs.d", Reader::EachUse),
    ("/etc/containerd", Reader::Containerd),
    ("/etc/ssl/certs", Reader::TrustStore),
    ("/etc/pki/ca-trust/source", Reader::TrustStore),
    (CA_FOLDER, Reader::EachUse),
    (PRESET_PATH, Reader::EachUse),
    (UPDATE_CONFIG, Reader::EachUse),
    ("/etc/hosts", Reader::EachUse),
    ("/etc/kubernetes/manifests", Reader::EachUse),
    ("/etc/motd", Reader::EachUse),
    ("/etc/motd.d", Reader::EachUse),
    ("/etc/profile.d", Reader::EachUse),
    ("/etc/sudoers.d", Reader::EachUse),
    ("/home", Reader::EachUse),
    ("/root", Reader::EachUse),
    ("/var/home", Reader::EachUse),
];

/// Restarting these could cut the machine off, or end the upgrade itself.
const UNITS_OF_THE_BOOT: [&str; 6] = [
    "systemd-",
    "dbus",
    "NetworkManager",
    "glowplug-follow",
    "glowplug-node",
    "glowplug-balance",
];

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default)]
pub struct Effects {
    /// The first change that needs a reboot, if any does.
    pub reboot_cause: Option<String>,
    pub units: BTreeMap<String, UnitEffect>,
    pub updates_trust_store: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum UnitEffect {
    Restart,
    RestartIfActive,
    Stop,
    /// The config no longer defines the unit. It stops, unless the system has one of that name.
    Remove,
}

impl Effects {
    pub(super) fn of_change(old: &Items, new: &Items) -> Self {
        let mut effects = Self::default();
        if (&old.kernel_arguments, &old.forbidden_arguments)
            != (&new.kernel_arguments, &new.forbidden_arguments)
        {
            effects.reboot_for("the kernel arguments");
        }
        let (absent, changed_units) = (UnitItem::default(), changed_units(old, new));
        for &name in &changed_units {
            let [before, after] = [old, new].map(|items| items.units.get(name).unwrap_or(&absent));
            effects.add_unit(name, unit_effect(before, after));
        }
        let named_by = units_by_named_file(old, new);
        for path in changed_paths(old, new) {
            let mut items = [old, new]
                .into_iter()
                .flat_map(|items| items.paths.get(path));
            let is_folder = items.all(|item| item.kind == PathKind::Directory);
            if !is_folder && !unit_of(path).is_some_and(|name| changed_units.contains(name)) {
                effects.add_file(path, named_by.get(path));
            }
        }
        effects
    }

    pub fn reboot_for(&mut self, cause: &str) {
        self.reboot_cause.get_or_insert_with(|| cause.to_owned());
    }

    pub fn reboots(&self) -> bool {
        self.reboot_cause.is_some()
    }

    fn add_unit(&mut self, name: &str, effect: Option<UnitEffect>) {
        match effect.filter(|_| can_restart(name)) {
            Some(effect) => _ = self.units.entry(name.to_owned()).or_insert(effect),
            None => self.reboot_for(name),
        }
    }

    /// `named_by` holds the units whose commands or environment files name this path.
    fn add_file(&mut self, path: &str, named_by: Option<&BTreeSet<&str>>) {
        let mut rows = READERS.into_iter();
        let row = rows.find(|(folder, _)| Path::new(path).starts_with(folder));
        let mut readers = named_by.cloned().unwrap_or_default();
        readers.extend(unit_of(path));
        match row.map(|(_, reader)| reader) {
            None if readers.is_empty() => self.reboot_for(path),
            None | Some(Reader::EachUse) => {}
            Some(reader) => {
                self.updates_trust_store |= matches!(reader, Reader::TrustStore);
                readers.insert(CONTAINERD);
            }
        }
        for name in readers {
            self.add_unit(name, Some(UnitEffect::RestartIfActive));
        }
    }
}

/// Returns `None` if the result depends on what the system itself does with the unit.
fn unit_effect(old: &UnitItem, new: &UnitItem) -> Option<UnitEffect> {
    let is_defined = |unit: &UnitItem| !unit.contents.is_empty();
    match (old.enabled, new.enabled) {
        _ if new.is_masked => Some(UnitEffect::Stop),
        (_, Some(true)) => Some(UnitEffect::Restart),
        (Some(true) | None, Some(false)) => Some(UnitEffect::Stop),
        _ if is_defined(old) && !is_defined(new) => Some(UnitEffect::Remove),
        (Some(true), None) if is_defined(new) => Some(UnitEffect::Stop),
        (Some(_), None) if !is_defined(new) => None,
        _ if old.is_masked => None,
        _ => Some(UnitEffect::RestartIfActive),
    }
}

/// A template, or a drop-in for every unit with some prefix, may affect units that are not known.
fn can_restart(name: &str) -> bool {
    let Some((stem, "service" | "timer" | "socket" | "path")) = name.rsplit_once('.') else {
        return false;
    };
    !stem.ends_with(['@', '-'])
        && !UNITS_OF_THE_BOOT
            .iter()
            .any(|start| stem.starts_with(start))
}

/// Returns the unit that this file defines, or is a drop-in of.
fn unit_of(path: &str) -> Option<&str> {
    let rest = path.strip_prefix(units::FOLDER)?.strip_prefix('/')?;
    match rest.split_once('/') {
        Some((folder, _)) => folder.strip_suffix(".d"),
        None => Some(rest),
    }
}

fn units_by_named_file<'a>(old: &'a Items, new: &'a Items) -> HashMap<&'a str, BTreeSet<&'a str>> {
    let mut named_by: HashMap<_, BTreeSet<_>> = HashMap::new();
    for (name, unit) in old.units.iter().chain(&new.units) {
        let texts = unit.dropins.values().chain([&unit.contents]);
        let settings =
            (texts.flat_map(|text| text.lines())).filter_map(|line| line.split_once('='));
        let values = settings.filter(|(key, _)| {
            key.trim().starts_with("ExecStart") || key.trim().starts_with("Environment")
        });
        for word in values.flat_map(|(_, value)| value.split([' ', '=', '"', '\''])) {
            let path = word.trim_start_matches(['-', '+', '!', '@', ':']);
            named_by.entry(path).or_default().insert(name.as_str());
        }
    }
    named_by
}

impl fmt::Display for Effects {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(cause) = &self.reboot_cause {
            return write!(out, "drain and reboot, for {}", text::shorten(cause, 200));
        }
        let stops = |effect: &UnitEffect| matches!(effect, UnitEffect::Stop | UnitEffect::Remove);
        let phrases = [("restart", false), ("stop", true)].map(|(verb, is_stop)| {
            let chosen = self
                .units
                .iter()
                .filter(|(_, effect)| stops(effect) == is_stop);
            let names = Vec::from_iter(chosen.map(|(name, _)| name.clone()));
            (!names.is_empty()).then(|| format!("{verb} {}", text::first_few(&names)))
        });
        match Vec::from_iter(phrases.into_iter().flatten()).join(", and ") {
            phrases if phrases.is_empty() => out.write_str("files only"),
            phrases => out.write_str(&phrases),
        }
    }
}

#[cfg(test)]
mod tests {
    use glowplug_base::warnings::Warnings;
    use glowplug_ignition::load;

    use crate::system::difference::Difference;

    fn effects(old: &str, new: &str) -> String {
        let [old, new] = [old, new].map(|body| {
            let text = format!("{{variant: flatcar, version: 1.1.0, {body}}}");
            let loaded = load::load(
                "a",
                text.as_bytes(),
                Default::default(),
                &Warnings::default(),
            );
            loaded.unwrap().config
        });
        let difference = Difference::between(&old, &new).unwrap();
        difference.effects().to_string()
    }

    fn file(path: &str) -> String {
        format!("storage: {{files: [{{path: {path}, contents: {{inline: a}}}}]}}")
    }

    fn unit(name: &str, fields: &str) -> String {
        format!("systemd: {{units: [{{name: {name}, {fields}}}]}}")
    }

    #[test]
    fn a_file_takes_the_least_that_its_readers_need() {
        for (path, expected) in [
            ("/etc/containerd/certs.d/a/hosts.toml", "files only"),
            ("/etc/containerd/config.toml", "restart containerd.service"),
            ("/etc/ssl/certs/a.pem", "restart containerd.service"),
            (
                "/etc/systemd/system/a.service.d/b.conf",
                "restart a.service",
            ),
            (
                "/etc/systemd/system/service.d/b.conf",
                "drain and reboot, for service",
            ),
            (
                "/etc/sysctl.d/a.conf",
                "drain and reboot, for /etc/sysctl.d/a.conf",
            ),
            ("/etc/hosts.allow", "drain and reboot, for /etc/hosts.allow"),
        ] {
            assert_eq!(effects("", &file(path)), expected);
            assert_eq!(effects(&file(path), ""), expected);
        }
        let reader = unit(
            "a.service",
            r#"contents: "[Service]\nEnvironmentFile=-/etc/a.env""#,
        );
        let with_file = format!("{reader}, {}", file("/etc/a.env"));
        assert_eq!(effects(&reader, &with_file), "restart a.service");
        let key = "passwd: {users: [{name: core, ssh_authorized_keys: [a]}]}";
        assert_eq!(effects(key, ""), "files only");
    }

    #[test]
    fn a_unit_is_restarted_or_stopped_unless_the_result_is_unknown() {
        let text = r#"enabled: true, contents: "[Install]\nWantedBy=a.target""#;
        let enabled = unit("a.service", text);
        assert_eq!(effects("", &enabled), "restart a.service");
        assert_eq!(effects(&enabled, ""), "stop a.service");
        assert_eq!(
            effects(&enabled, &unit("a.service", "mask: true")),
            "stop a.service"
        );
        for (old, new) in [
            (unit("a.service", "mask: true"), String::new()),
            (unit("a.service", "enabled: true"), String::new()),
            (String::new(), unit("a.mount", text)),
            (String::new(), unit("a@.service", text)),
            (String::new(), unit("systemd-networkd.service", text)),
            (
                String::new(),
                "kernel_arguments: {should_exist: [a]}".into(),
            ),
        ] {
            assert!(effects(&old, &new).contains("reboot"), "{old} to {new}");
        }
    }

    #[test]
    fn a_new_filesystem_and_what_is_on_it_wait_for_a_reinstall() {
        let new = "storage: {files: [{path: /var/data/a, contents: {inline: a}}], \
            filesystems: [{device: /dev/sdb, format: ext4, path: /var/data, with_mount_unit: true}]}";
        assert_eq!(effects("", new), "files only");
        assert_eq!(effects(new, ""), "files only");
        let extensions = file("/etc/flatcar/enabled-sysext.conf");
        assert_eq!(effects("", &extensions), "files only");
    }
}
