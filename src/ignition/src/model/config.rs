//! A whole config, and its sections other than storage.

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
        /// Spec 2's.
        networkd: Systemd,
        /// Spec 1's.
        ignition_version: Option<i64> = "ignitionVersion",
        /// Butane's.
        variant: String,
        /// Butane's.
        version: String,
        /// Butane's.
        boot_device: BootDevice = "bootDevice",
        /// Butane's.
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
        /// Spec 2's word for merge.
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
        /// Butane's.
        ssh_authorized_keys_local: Vec<String> = "sshAuthorizedKeysLocal",
        /// Spec 2 may have the settings of a new user one level down.
        create: Option<Box<User>>,
    }
    impl {
        fn identity(&self) -> Option<String> {
            self.given(Self::name).cloned()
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
            self.given(Self::name).cloned()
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
        /// Butane's.
        contents_local: Option<String> = "contentsLocal",
        /// Spec 2's.
        enable: bool,
    }
    impl {
        fn identity(&self) -> Option<String> {
            self.given(Self::name).cloned()
        }
    }

    struct Dropin {
        name: String,
        contents: String,
        /// Butane's.
        contents_local: Option<String> = "contentsLocal",
    }
    impl {
        fn identity(&self) -> Option<String> {
            self.given(Self::name).cloned()
        }
    }
}

impl Config {
    /// One that asks for nothing.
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

    /// All that it embeds or points to.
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

    /// Replaces each text by another in every value but data URLs, under unknown keys too.
    pub fn replace_texts(&mut self, replacements: &[(String, String)]) {
        fn replace(value: &mut Value, old: &str, new: &str) {
            match value {
                Value::String(text) if !text.starts_with("data:") => *text = text.replace(old, new),
                Value::Array(all) => all.iter_mut().for_each(|it| replace(it, old, new)),
                Value::Object(all) => all.values_mut().for_each(|it| replace(it, old, new)),
                _ => {}
            }
        }
        let mut json = self.to_json();
        for (old, new) in replacements {
            replace(&mut json, old, new);
        }
        *self = Self::from_json(json);
    }

    /// Names all that it asks for, for a message: a section's key, and each entry if that is a
    /// list.
    pub fn demands(&self) -> Vec<String> {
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

/// As JSON. The alternate form is indented.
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
