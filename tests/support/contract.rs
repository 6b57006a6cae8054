//! Compares what a machine is given with the `provides.yaml` of its operating system.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde_json::Value;

use super::checkout;

const UNIT_FOLDER: &str = "/etc/systemd/system/";

/// One system's `provides.yaml`.
pub struct Provided(Value);

impl Provided {
    pub fn read(folder: &str) -> Self {
        let path = format!("{}/src/installer/src/os/{folder}/provides.yaml", checkout());
        Self(serde_saphyr::from_str(&std::fs::read_to_string(path).unwrap()).unwrap())
    }

    fn list(&self, key: &str) -> impl Iterator<Item = &str> {
        let items = self.0[key].as_array().unwrap().iter();
        items.map(|item| item.as_str().unwrap())
    }

    fn lists(&self, key: &str, wanted: &str) -> bool {
        self.list(key).any(|item| item == wanted)
    }

    /// `kind` is `users` or `groups`, and `account` is a name or an id.
    fn has_account(&self, kind: &str, account: &str) -> bool {
        let mut accounts = self.0[kind].as_object().unwrap().iter();
        accounts.any(|(name, id)| name == account || id.as_u64() == account.parse().ok())
    }

    fn is_writable(&self, path: &str) -> bool {
        let longest = |key| {
            let above = self
                .list(key)
                .filter(|top| Path::new(path).starts_with(top));
            above.map(str::len).max()
        };
        longest("writable") > longest("read_only")
    }
}

/// All that one machine is given.
#[derive(Default)]
pub struct Delivery {
    /// The text of each file, by its path. It is empty for a link, a folder or a download.
    pub files: BTreeMap<String, String>,
    /// The units that a config enables or masks.
    switched_units: BTreeSet<String>,
    /// The accounts that a config changes, and so expects to exist.
    changed_users: BTreeSet<String>,
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// Returns the key and value of each line in a unit file.
fn directives(unit: &str) -> impl Iterator<Item = (&str, &str)> {
    let lines = unit.lines().filter(|line| !line.starts_with(['#', ';']));
    lines.filter_map(|line| line.split_once('='))
}

/// Returns the path of every `hostPath` volume in a manifest.
fn host_paths(manifest: &Value) -> Vec<&str> {
    match manifest {
        Value::Array(items) => items.iter().flat_map(host_paths).collect(),
        Value::Object(fields) => {
            let nested = fields.values().flat_map(host_paths);
            nested
                .chain(manifest["hostPath"]["path"].as_str())
                .collect()
        }
        _ => Vec::new(),
    }
}

impl Delivery {
    pub fn add_file(&mut self, path: &str, contents: &str) {
        self.files.insert(path.to_owned(), contents.to_owned());
    }

    pub fn add_unit(&mut self, name: &str, contents: &str) {
        self.add_file(&format!("{UNIT_FOLDER}{name}"), contents);
    }

    /// Adds an Ignition config whose data URLs have been decoded.
    pub fn add_config(&mut self, config: &Value) {
        let nodes = ["files", "links", "directories"].map(|kind| items(&config["storage"][kind]));
        for node in nodes.into_iter().flatten() {
            let (path, contents) = (text(&node["path"]), text(&node["contents"]["source"]));
            self.add_file(path, contents);
            if path == "/etc/glowplug/fetches.json" {
                for fetch in items(&serde_json::from_str(contents).unwrap()) {
                    self.add_file(text(&fetch["path"]), "");
                }
            }
        }
        for unit in items(&config["systemd"]["units"]) {
            let name = text(&unit["name"]);
            self.switched_units.insert(name.to_owned());
            if let Some(contents) = unit["contents"].as_str() {
                self.add_unit(name, contents);
            }
            for dropin in items(&unit["dropins"]) {
                let path = format!("{name}.d/{}", text(&dropin["name"]));
                self.add_unit(&path, text(&dropin["contents"]));
            }
        }
        let users = items(&config["passwd"]["users"]);
        (self.changed_users).extend(users.map(|user| text(&user["name"]).to_owned()));
    }

    /// Adds everything below a folder that stands for the machine's root.
    pub fn add_tree(&mut self, root: &Path) {
        let mut pending = vec![root.to_owned()];
        while let Some(folder) = pending.pop() {
            for entry in folder.read_dir().unwrap().map(Result::unwrap) {
                let path = entry.path();
                let on_machine = Path::new("/").join(path.strip_prefix(root).unwrap());
                let contents = std::fs::read_to_string(&path).unwrap_or_default();
                self.add_file(on_machine.to_str().unwrap(), &contents);
                pending.extend(entry.file_type().unwrap().is_dir().then_some(path));
            }
        }
    }

    pub fn has_unit(&self, name: &str) -> bool {
        self.files.contains_key(&format!("{UNIT_FOLDER}{name}"))
    }

    /// Returns the name of the unit that each unit file or drop-in belongs to, and the file's text.
    fn unit_files(&self) -> impl Iterator<Item = (&str, &str)> {
        self.files.iter().filter_map(|(path, contents)| {
            let name = path.strip_prefix(UNIT_FOLDER)?.split('/').next()?;
            Some((name.trim_end_matches(".d"), contents.as_str()))
        })
    }

    fn commands(&self) -> impl Iterator<Item = &str> {
        let lines = self.unit_files().flat_map(|(_, text)| directives(text));
        lines.filter_map(|(key, value)| key.starts_with("Exec").then_some(value))
    }

    /// Whether a delivered sysusers.d file has the account, and a delivered unit applies that file.
    /// The system's own systemd-sysusers.service is not enough, because it runs only after an update.
    fn makes_account(&self, kind: &str, account: &str) -> bool {
        let letters = if kind == "users" { "u" } else { "ug" };
        let is_applied = |path: &str| {
            let mut commands = self.commands();
            commands.any(|command| command.contains("systemd-sysusers") && command.contains(path))
        };
        let mut lines = (self.files.iter())
            .filter(|(path, _)| path.starts_with("/etc/sysusers.d/") && is_applied(path))
            .flat_map(|(_, contents)| contents.lines());
        lines.any(|line| match Vec::from_iter(line.split_whitespace())[..] {
            [letter, name, id, ..] if letters.contains(letter) => {
                name == account || id.split(':').next() == Some(account)
            }
            _ => false,
        })
    }

    /// Whether a delivered unit unpacks the program with `tar -C FOLDER ... */NAME`.
    fn unpacks(&self, program: &str) -> bool {
        let (folder, name) = program.rsplit_once('/').unwrap_or_default();
        self.commands().any(|command| {
            command.contains(&format!(" -C {folder} "))
                && (command.split(' ')).any(|word| word.strip_prefix("*/") == Some(name))
        })
    }

    fn has_program(&self, system: &Provided, program: &str) -> bool {
        match program.starts_with('/') {
            true => {
                system.lists("programs", program)
                    || self.files.contains_key(program)
                    || self.unpacks(program)
            }
            false => ["/usr/bin", "/usr/sbin"]
                .iter()
                .any(|folder| system.lists("programs", &format!("{folder}/{program}"))),
        }
    }

    fn has_path(&self, system: &Provided, path: &str) -> bool {
        let delivered = self.files.keys().map(String::as_str);
        let mut known = delivered.chain(system.list("folders"));
        known.any(|known| Path::new(known).starts_with(path))
    }

    /// Returns the words of a unit's line that name something that the machine lacks.
    fn missing<'a>(
        &self,
        system: &Provided,
        all_systems: &[Provided],
        (key, value): (&str, &'a str),
    ) -> Vec<&'a str> {
        let has_account =
            |kind, account| system.has_account(kind, account) || self.makes_account(kind, account);
        let is_present = |(index, word): (usize, &'a str)| match key {
            "User" => has_account("users", word),
            "Group" | "SupplementaryGroups" => has_account("groups", word),
            "Requires" | "Requisite" | "Wants" | "BindsTo" | "PartOf" | "Upholds" | "Unit"
            | "WantedBy" | "RequiredBy" => self.has_unit(word) || system.lists("units", word),
            // systemd ignores these for a unit that is absent, so the unit must only exist somewhere.
            "After" | "Before" | "Conflicts" => {
                self.has_unit(word)
                    || Path::new(&format!("{}/systemd/{word}", checkout())).exists()
                    || all_systems.iter().any(|other| other.lists("units", word))
            }
            "EnvironmentFile" | "ReadWritePaths" if word.starts_with('-') => true,
            "EnvironmentFile" => self.files.contains_key(word),
            "ReadWritePaths" => self.has_path(system, word) && system.is_writable(word),
            _ if !key.starts_with("Exec") => true,
            _ if index == 0 => {
                self.has_program(system, word.trim_start_matches(['-', '+', '!', '@', ':']))
            }
            _ => !(value.contains("mkdir ") && word.starts_with('/')) || system.is_writable(word),
        };
        let words = value.split_whitespace().enumerate();
        let missing = words.filter(|&word| !is_present(word));
        missing.map(|(_, word)| word).collect()
    }

    fn unit_faults(&self, system: &Provided, all_systems: &[Provided]) -> Vec<String> {
        let mut faults = Vec::new();
        let mut needed_units = self.switched_units.clone();
        for (unit, contents) in self.unit_files() {
            needed_units.insert(unit.to_owned());
            needed_units.insert(unit.replace(".timer", ".service"));
            for line @ (key, _) in directives(contents) {
                let missing = self.missing(system, all_systems, line).into_iter();
                faults.extend(missing.map(|word| format!("{unit} cannot have {word} in {key}=")));
            }
        }
        needed_units.retain(|unit| !self.has_unit(unit) && !system.lists("units", unit));
        faults.extend(needed_units.iter().map(|unit| format!("{unit} is absent")));

        let kubelet = self.files.get(&format!("{UNIT_FOLDER}kubelet.service"));
        if let Some((kubelet, grower)) = kubelet.zip(system.0["grows_root_late"].as_str())
            && !directives(kubelet).any(|(key, units)| key == "After" && units.contains(grower))
        {
            faults.push(format!("the kubelet may start before {grower} has ended"));
        }
        faults
    }

    fn path_faults(&self, system: &Provided) -> Vec<String> {
        let mut faults = Vec::new();
        for (path, contents) in &self.files {
            if !system.is_writable(path) {
                faults.push(format!("{path} is read-only"));
            }
            if !(path.starts_with("/etc/kubernetes/") && path.ends_with(".yaml")) {
                continue;
            }
            let documents: Value = serde_saphyr::from_multiple::<Value>(contents)
                .unwrap()
                .into();
            // The kubelet creates a missing folder, which it cannot do where the system is read-only.
            let plugins = documents[0]["volumePluginDir"].as_str();
            for folder in host_paths(&documents).into_iter().chain(plugins) {
                if !system.is_writable(folder) && !self.has_path(system, folder) {
                    faults.push(format!("{path} needs {folder}, which cannot be created"));
                }
            }
        }
        faults
    }

    /// Returns everything that would fail on `system`.
    pub fn faults(&self, system: &Provided, all_systems: &[Provided]) -> Vec<String> {
        let users = self.changed_users.iter();
        let missing_users = users.filter(|user| !system.has_account("users", user));
        missing_users
            .map(|user| format!("the user {user} is absent"))
            .chain(self.unit_faults(system, all_systems))
            .chain(self.path_faults(system))
            .collect()
    }
}
