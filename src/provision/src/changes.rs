//! Works out what a render changes for each machine, and what it takes to apply that to a running
//! machine. Both the old and the new state are read from Matchbox's files, so the folder may have
//! been rendered by any release.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde_json::Value;

use glowplug_agent::settings::DEFAULT_PATH;
use glowplug_agent::settings::downloads::Program;
use glowplug_agent::system::configs::follows_from_settings;
use glowplug_agent::systemd::units::BINARY_LINK;
use glowplug_base::fetch::without_logins;
use glowplug_base::sys::cmdline;
use glowplug_base::{text, yaml};
use glowplug_cluster::kube::version::Version;
use glowplug_cluster::settings::{
    self, ChangeRequires, Form, LASTING_KERNEL_ARGUMENTS, Secrecy, change_requires,
};
use glowplug_ignition::model::Config;
use glowplug_ignition::{INSTALLER_PATH, INSTALLER_UNIT, resource};
use glowplug_installer::boot::option_names::option_name;
use glowplug_installer::boot::script;
use glowplug_installer::boot::server_arguments::is_network;
use glowplug_installer::install::options::AUTO_DISK;
use glowplug_installer::os;

use super::matchbox::Stored;

const NO_LONGER_KEPT: &str = "; the next install ERASES what is no longer kept";

pub enum Change {
    New,
    Removed,
    /// The changed settings, with the most disruptive first.
    Edited(Vec<(ChangeRequires, String)>),
}

pub struct MachineChange {
    pub name: String,
    pub change: Change,
    /// Whether the machine was a controller and no longer is.
    pub leaves_etcd: bool,
}

impl MachineChange {
    pub fn of_new(name: &str) -> Self {
        Self {
            name: name.to_owned(),
            change: Change::New,
            leaves_etcd: false,
        }
    }
}

/// The values that a machine gets for one setting, file or unit.
#[derive(Default, PartialEq)]
struct Item {
    values: Vec<String>,
    is_list: bool,
    is_shown: bool,
}

#[derive(Default)]
struct Items(BTreeMap<(ChangeRequires, String), Item>);

/// Compares a machine's old and new files. Returns `None` if they are equivalent. `refused` lists
/// the keys that a running cluster cannot change.
pub fn between(
    name: &str,
    old: Option<Stored>,
    new: Option<Stored>,
    refused: &[String],
) -> Option<MachineChange> {
    let is_controller =
        |side: &Option<Stored>| side.as_ref().is_some_and(|stored| stored.is_controller);
    let leaves_etcd = is_controller(&old) && !is_controller(&new);
    let change = match (old, new) {
        (None, None) => return None,
        (None, _) => Change::New,
        (_, None) => Change::Removed,
        (Some(old), Some(new)) => {
            let lines = Items::of(&old).compare(&Items::of(&new), refused);
            Some(lines)
                .filter(|lines| !lines.is_empty())
                .map(Change::Edited)?
        }
    };
    Some(MachineChange {
        name: name.to_owned(),
        change,
        leaves_etcd,
    })
}

impl Items {
    fn of(stored: &Stored) -> Self {
        let mut items = Self::default();
        items.add_shown(change_requires("mac"), "mac", Some(&stored.mac));
        items.add_boot(&stored.boot);
        for (text, is_install) in [(&stored.install, true), (&stored.installed, false)] {
            match glowplug_ignition::parse(text.as_bytes()) {
                Ok(config) if is_install => items.add_install(config),
                Ok(config) => items.add_installed(config),
                Err(_) => items.add_hidden(ChangeRequires::Reinstall, "its config", text),
            }
        }
        items
    }

    fn entry(&mut self, action: ChangeRequires, name: &str) -> &mut Item {
        self.0.entry((action, name.to_owned())).or_default()
    }

    fn add_hidden(&mut self, action: ChangeRequires, name: &str, value: impl ToString) {
        self.entry(action, name).values.push(value.to_string());
    }

    fn add_shown(&mut self, action: ChangeRequires, name: &str, value: Option<impl ToString>) {
        if let Some(value) = value {
            self.add_hidden(action, name, value);
            self.entry(action, name).is_shown = true;
        }
    }

    fn add_list(
        &mut self,
        action: ChangeRequires,
        name: &str,
        values: impl IntoIterator<Item = impl ToString>,
    ) {
        for value in values {
            self.add_shown(action, name, Some(value));
            self.entry(action, name).is_list = true;
        }
    }

    fn add_boot(&mut self, boot: &Value) {
        self.add_shown(ChangeRequires::Nothing, "kernel", boot["kernel"].as_str());
        self.add_shown(
            ChangeRequires::Nothing,
            "initrd",
            boot["initrd"][0].as_str(),
        );
        let words = boot["args"].as_array().into_iter().flatten();
        for word in words.filter_map(Value::as_str) {
            // Network arguments count as `network`, because the installer writes the network config
            // that it booted with to the disk.
            let key = match cmdline::split(word).iter().any(is_network) {
                true => "network",
                false => "kernel_args",
            };
            self.add_list(change_requires(key), key, [word]);
        }
    }

    fn add_install(&mut self, mut config: Config) {
        let script = resource::text_at(&config, INSTALLER_PATH);
        let parsed = script.and_then(|text| script::parse_written(&text).ok());
        if let Some(args) = parsed.and_then(|script| script::options(&script.flags).ok()) {
            let release = args.release;
            self.add_shown(change_requires("install_disk"), "install_disk", args.disk);
            self.add_shown(
                change_requires("root_mirror"),
                "root_mirror",
                args.root_mirror,
            );
            self.add_shown(
                change_requires("architecture"),
                "architecture",
                release.board,
            );
            let system = os::named(release.os.as_deref()).unwrap_or(os::DEFAULT);
            let netboot = os::netboot_of(system);
            self.add_shown(change_requires("os"), "os", Some(system.name()));
            let channel_key = netboot.map_or("", |netboot| netboot.channel_key);
            self.add_shown(change_requires(channel_key), channel_key, release.channel);
            self.add_shown(
                change_requires("os_version"),
                "os_version",
                release.os_version,
            );
            self.add_shown(change_requires("oem_type"), "oem_type", release.oem);
            self.add_shown(
                ChangeRequires::Nothing,
                "the image's source",
                release.base_url,
            );
            self.add_shown(
                ChangeRequires::Nothing,
                "its config's source",
                args.ignition,
            );
            self.add_list(
                change_requires("keep_partitions"),
                "keep_partitions",
                args.keep_partition,
            );
            config
                .storage
                .files
                .retain(|file| file.path != INSTALLER_PATH);
        }
        // This unit's text depends only on how glowplug reaches the install boot.
        for unit in &mut config.systemd.units {
            if unit.name == INSTALLER_UNIT {
                unit.contents.clear();
            }
        }
        // These files only serve the live image, and disappear with it.
        let is_live = |path: &str| path == BINARY_LINK || path.starts_with("/etc/");
        let has_filesystems = !config.storage.filesystems.is_empty();
        let files = &mut config.storage.files;
        files.retain(|file| has_filesystems || !is_live(&file.path));
        let json: Value = serde_json::from_str(&config.to_string()).unwrap_or_default();
        if !yaml::is_blank(&json["storage"]) {
            self.add_hidden(
                change_requires("install_snippets"),
                "install_snippets",
                &json["storage"],
            );
        }
        self.add_hidden(
            change_requires("install_snippets"),
            "install_snippets",
            &json["systemd"],
        );
        let references = &json["ignition"]["config"];
        self.add_hidden(
            change_requires("install_snippets"),
            "install_snippets",
            references,
        );
    }

    fn add_installed(&mut self, mut config: Config) {
        let settings = resource::text_at(&config, DEFAULT_PATH);
        if let Some(tree) = settings.and_then(|text| yaml::parse(&text).ok()) {
            config
                .storage
                .files
                .retain(|file| file.path != DEFAULT_PATH);
            self.add_setting("", &tree.to_json_texts());
        }
        let users = config.passwd.users.iter_mut();
        let keys: Vec<_> = users
            .flat_map(|user| user.ssh_authorized_keys.drain(..))
            .collect();
        self.add_list(
            change_requires("ssh_authorized_key"),
            "ssh_authorized_key",
            keys,
        );
        let json: Value = serde_json::from_str(&config.to_string()).unwrap_or_default();
        for (section, parts) in json.as_object().into_iter().flatten() {
            for (kind, part) in parts.as_object().into_iter().flatten() {
                self.add_part(section, kind, part);
            }
        }
    }

    /// Adds one key of one section of an Ignition config.
    fn add_part(&mut self, section: &str, kind: &str, part: &Value) {
        let label = match kind {
            "version" => return,
            "proxy" => "proxy".to_owned(),
            "security" => "trusted_cas".to_owned(),
            _ => format!("{section}.{kind}"),
        };
        let requires = match kind {
            "disks" | "raid" | "luks" | "filesystems" | "users" | "groups" => {
                ChangeRequires::Reinstall
            }
            _ => change_requires("snippets"),
        };
        let entries = part
            .as_array()
            .map_or(std::slice::from_ref(part), Vec::as_slice);
        for entry in entries.iter().filter(|entry| !yaml::is_blank(entry)) {
            let mut names = ["name", "device", "path"].iter();
            match names.find_map(|key| entry[key].as_str()) {
                Some(path)
                    if Program::ALL
                        .iter()
                        .any(|program| program.destination().0 == path) =>
                {
                    self.add_hidden(
                        ChangeRequires::Nothing,
                        &format!("the source of {path}"),
                        entry,
                    )
                }
                Some(name) if follows_from_settings(name) => {}
                Some(name) => self.add_hidden(requires, &format!("{label} {name}"), entry),
                None => self.add_hidden(requires, &label, entry),
            }
        }
    }

    fn add_setting(&mut self, path: &str, value: &Value) {
        let (key, last_part) = (path.split('.').next(), path.rsplit('.').next());
        // A setting that cannot change may only be spelled differently. `compare` marks it as
        // impossible only if its meaning changed.
        let action = match change_requires(key.unwrap_or_default()) {
            ChangeRequires::Impossible => ChangeRequires::Rollout,
            action => action,
        };
        let secrecy = settings::secrecy_of(last_part.unwrap_or_default());
        let is_list = settings::find(path).is_some_and(|setting| setting.form == Form::List);
        let plain = |value: &Value| value.as_str().map_or_else(|| value.to_string(), Into::into);
        match value {
            _ if matches!(secrecy, Secrecy::Hidden | Secrecy::Secret) => {
                self.add_hidden(action, path, value)
            }
            Value::Object(entries) => entries.iter().for_each(|(key, value)| {
                self.add_setting(format!("{path}.{key}").trim_start_matches('.'), value)
            }),
            Value::Array(items) => self.add_list(action, path, items.iter().map(plain)),
            _ if is_list => self.add_list(action, path, [plain(value)]),
            _ => self.add_shown(action, path, Some(plain(value))),
        }
    }

    fn compare(&self, new: &Self, refused: &[String]) -> Vec<(ChangeRequires, String)> {
        let keys: BTreeSet<_> = self.0.keys().chain(new.0.keys()).collect();
        let line = |key @ (action, name): &(ChangeRequires, String)| {
            let (old, new) = (self.0.get(key), new.0.get(key));
            let description = (old != new).then(|| describe(old, new))?;
            let description = description + &caveat(name, old, new);
            let action = match name.as_str() {
                _ if refused.contains(name) => ChangeRequires::Impossible,
                "kubernetes_version" if is_downgrade(old, new) => ChangeRequires::Impossible,
                // If no disk is named, the disk that already holds the install is acceptable.
                "install_disk" if new.is_none_or(|item| item.values == [AUTO_DISK]) => {
                    ChangeRequires::Nothing
                }
                _ => *action,
            };
            Some((
                action,
                format!("{}: {description}", text::shorten(name, 200)),
            ))
        };
        let mut lines: Vec<_> = keys.into_iter().filter_map(line).collect();
        lines.sort_by_key(|(action, _)| std::cmp::Reverse(*action));
        lines
    }
}

fn is_downgrade(old: Option<&Item>, new: Option<&Item>) -> bool {
    let version = |item: Option<&Item>| item?.values.first()?.parse::<Version>().ok();
    version(old)
        .zip(version(new))
        .is_some_and(|(old, new)| new < old)
}

fn caveat(name: &str, old: Option<&Item>, new: Option<&Item>) -> String {
    let [old, new] = [old, new].map(|item| item.map_or(&[][..], |item| &item.values));
    let mut lost = old.iter().filter(|value| !new.contains(value));
    let mut added = new.iter().filter(|value| !old.contains(value));
    let is_for_kernel = |word: &String| {
        let key = word.split('=').next().unwrap_or_default();
        option_name(key).is_none() && key != "initrd" && !key.ends_with(".config.url")
    };
    match name {
        "node_taints" => "; an existing Node needs kubectl taint".to_owned(),
        "keep_partitions" if lost.next().is_some() => NO_LONGER_KEPT.to_owned(),
        "kernel_args" if lost.any(|word| word.contains("keep")) => NO_LONGER_KEPT.to_owned(),
        "kernel_args" if added.any(is_for_kernel) => format!("; {LASTING_KERNEL_ARGUMENTS}"),
        _ => String::new(),
    }
}

fn describe(old: Option<&Item>, new: Option<&Item>) -> String {
    let redact = |value: &String| text::shorten(&without_logins(value), 120);
    let both = || old.into_iter().chain(new);
    if !both().all(|item| item.is_shown) {
        let words = [(old, "added"), (new, "removed")].into_iter();
        let mut absent = words.filter(|(item, _)| item.is_none());
        return absent.next().map_or("changed", |(_, word)| word).to_owned();
    }
    let [before, after] = [old, new].map(|item| item.map_or(&[][..], |item| &item.values));
    if !both().any(|item| item.is_list) {
        let [before, after] =
            [before, after].map(|values| values.first().map_or("unset".into(), redact));
        return format!("{before} -> {after}");
    }
    let only_in = |sign: char, values: &[String], other: &[String]| -> Vec<String> {
        let other: BTreeSet<_> = other.iter().collect();
        let rest = values.iter().filter(|value| !other.contains(value));
        rest.map(|value| format!("{sign}{}", redact(value)))
            .collect()
    };
    match [only_in('-', before, after), only_in('+', after, before)].concat() {
        differences if differences.is_empty() => "in another order".to_owned(),
        differences => differences.join(" "),
    }
}

fn action_name(takes: ChangeRequires) -> &'static str {
    match takes {
        ChangeRequires::Nothing => "nothing",
        ChangeRequires::Rollout | ChangeRequires::Drain | ChangeRequires::Reboot => "rollout",
        ChangeRequires::Reinstall => "reinstall",
        ChangeRequires::Impossible => "impossible",
    }
}

/// Formats one summary line. The alternate form, `{:#}`, adds a line for each change.
impl fmt::Display for MachineChange {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = &self.name;
        let lines = match &self.change {
            Change::New => return writeln!(out, "{name}: new"),
            Change::Removed => return writeln!(out, "{name}: removed"),
            Change::Edited(lines) => lines,
        };
        match lines.first().map(|(action, _)| *action) {
            Some(ChangeRequires::Nothing) | None => writeln!(out, "{name}: takes nothing")?,
            Some(ChangeRequires::Impossible) => writeln!(out, "{name}: takes a new cluster")?,
            Some(action) => writeln!(out, "{name}: takes a {}", action_name(action))?,
        }
        let is_detailed = out.alternate();
        (lines.iter().filter(|_| is_detailed))
            .try_for_each(|(action, line)| writeln!(out, "  {:<11}{line}", action_name(*action)))
    }
}
