//! The top level of a config, and every section except storage.

use std::fmt;

use serde_json::Value;

use glowplug_base::{text, yaml};

use super::boot::{BootDevice, Grub};
use super::part::{Json, Part};
use super::section::{self, Section, sections};
use super::storage::{Node, Resource, Storage};

sections! {
    struct Config {
        ignition: Ignition,
        kernel_arguments: KernelArguments = "kernelArguments",
        passwd: Passwd,
        storage: Storage,
        systemd: Systemd,
        /// Only spec 2 has this key.
        networkd: Systemd,
        /// Only spec 1 has this key.
        ignition_version: Option<i64> = "ignitionVersion",
        /// Only Butane has this key.
        variant: String,
        /// Only Butane has this key.
        version: String,
        /// Only Butane has this key.
        boot_device: BootDevice = "bootDevice",
        /// Only Butane has this key.
        grub: Grub,
    }

    struct Ignition {
        version: Option<String>,
        config: References,
        proxy: Proxy,
        security: Security,
        timeouts: Timeouts,
    }

    /// The other configs that a config refers to.
    struct References {
        merge: Vec<Resource>,
        replace: Resource,
        /// Spec 2 calls `merge` by this name.
        append: Vec<Resource>,
    }

    struct Proxy {
        http_proxy: Option<String> = "httpProxy",
        https_proxy: Option<String> = "httpsProxy",
        no_proxy: Vec<String> = "noProxy",
    }

    struct Security {
        tls: Tls,
    }

    struct Tls {
        certificate_authorities: Vec<Resource> = "certificateAuthorities",
    }

    struct Timeouts {
        http_response_headers: Option<i64> = "httpResponseHeaders",
        http_total: Option<i64> = "httpTotal",
    }

    struct KernelArguments {
        should_exist: Vec<String> = "shouldExist",
        should_not_exist: Vec<String> = "shouldNotExist",
    }

    struct Passwd {
        users: Vec<User>,
        groups: Vec<Group>,
    }

    struct User {
        name: String,
        password_hash: String = "passwordHash",
        ssh_authorized_keys: Vec<String> = "sshAuthorizedKeys",
        uid: Option<i64>,
        gecos: String,
        home_dir: String = "homeDir",
        primary_group: String = "primaryGroup",
        groups: Vec<String>,
        shell: String,
        should_exist: Option<bool> = "shouldExist",
        no_create_home: bool = "noCreateHome",
        no_user_group: bool = "noUserGroup",
        no_log_init: bool = "noLogInit",
        system: bool,
        /// Only Butane has this key.
        ssh_authorized_keys_local: Vec<String> = "sshAuthorizedKeysLocal",
        /// Spec 2 may nest a new user's settings under this key.
        create: Option<Box<User>>,
    }
    impl {
        fn identity(&self) -> Option<String> {
            self.if_present(Self::name).cloned()
        }
    }

    struct Group {
        name: String,
        gid: Option<i64>,
        password_hash: String = "passwordHash",
        system: bool,
        should_exist: Option<bool> = "shouldExist",
    }
    impl {
        fn identity(&self) -> Option<String> {
            self.if_present(Self::name).cloned()
        }
    }

    struct Systemd {
        units: Vec<Unit>,
    }

    struct Unit {
        name: String,
        enabled: Option<bool>,
        mask: bool,
        contents: String,
        dropins: Vec<Dropin>,
        /// Only Butane has this key.
        contents_local: Option<String> = "contentsLocal",
        /// Only spec 2 has this key.
        enable: bool,
    }
    impl {
        fn identity(&self) -> Option<String> {
            self.if_present(Self::name).cloned()
        }
    }

    struct Dropin {
        name: String,
        contents: String,
        /// Only Butane has this key.
        contents_local: Option<String> = "contentsLocal",
    }
    impl {
        fn identity(&self) -> Option<String> {
            self.if_present(Self::name).cloned()
        }
    }
}

impl Config {
    /// Returns an empty config of this spec version.
    pub fn of_version(version: &str) -> Self {
        let ignition = Ignition::default().with(Ignition::version, version.to_owned());
        Self::default().with(Self::ignition, ignition)
    }

    pub fn file(&self, path: &str) -> Option<&Node> {
        self.storage.files.iter().find(|file| file.path == path)
    }

    pub fn unit(&self, name: &str) -> Option<&Unit> {
        self.systemd.units.iter().find(|unit| unit.name == name)
    }

    pub fn refers_to_others(&self) -> bool {
        !self.ignition.config.is_blank()
    }

    /// Returns every resource that the config embeds or points to.
    pub fn resources(&self) -> impl Iterator<Item = &Resource> {
        let (ignition, storage) = (&self.ignition, &self.storage);
        [&ignition.config.replace]
            .into_iter()
            .chain(&ignition.config.merge)
            .chain(&ignition.config.append)
            .chain(&ignition.security.tls.certificate_authorities)
            .chain(storage.files.iter().flat_map(Node::resources))
            .chain(storage.luks.iter().map(|volume| &volume.key_file))
    }

    /// Applies each `(old, new)` replacement to every string value except data URLs. Values under
    /// unknown keys are included.
    pub fn replace_texts(&mut self, replacements: &[(String, String)]) {
        fn replace(value: &mut Value, old: &str, new: &str) {
            match value {
                Value::String(text) if !text.starts_with("data:") => *text = text.replace(old, new),
                Value::Array(items) => items.iter_mut().for_each(|item| replace(item, old, new)),
                Value::Object(fields) => fields
                    .values_mut()
                    .for_each(|field| replace(field, old, new)),
                _ => {}
            }
        }
        let mut json = self.to_json();
        for (old, new) in replacements {
            replace(&mut json, old, new);
        }
        *self = Self::from_json(json);
    }

    /// Lists everything that the config sets, for use in a message. Each item is a `section.key`,
    /// and a list gives one item for each entry.
    pub fn describe_settings(&self) -> Vec<String> {
        let (json, mut names) = (self.to_json(), Vec::new());
        for (section, fields) in json.as_object().into_iter().flatten() {
            let fields = fields.as_object().into_iter().flatten();
            for (key, value) in fields.filter(|(_, value)| !yaml::is_blank(value)) {
                let Value::Array(entries) = value else {
                    names.push(format!("{section}.{key}"));
                    continue;
                };
                names.extend(entries.iter().map(|entry| {
                    let name = entry[Unit::name.name.json].as_str().or(entry.as_str());
                    let name = text::excerpt(name.unwrap_or_default());
                    format!("{section}.{key} {name}")
                }));
            }
        }
        names
    }
}

/// Formats the config as JSON. The alternate form, `{:#}`, is indented.
impl fmt::Display for Config {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_json().fmt(formatter)
    }
}

impl Unit {
    pub fn named(name: &str) -> Self {
        Self::default().with(Self::name, name)
    }
}
