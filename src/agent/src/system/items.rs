//! Reads an Ignition config as the paths, units, keys and kernel arguments that it produces. Two
//! configs that only spell the same thing differently give equal items.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail};

use glowplug_ignition::model::{self, Config, Node, Owner, Resource, Section};
use glowplug_ignition::resource;
use glowplug_ignition::version::{self, Spec};

use super::accounts::Account;
use super::configs::follows_from_settings;
use crate::systemd::units;

/// Ignition enables and disables units by listing them here for systemd's first boot.
pub const PRESET_PATH: &str = "/etc/systemd/system-preset/20-ignition.preset";
/// Earlier specs drop the setuid, setgid and sticky bits of a mode.
const FIRST_SPEC_WITH_SPECIAL_BITS: Spec = Spec::V3(6);

#[derive(Default)]
pub struct Items {
    pub paths: BTreeMap<String, PathItem>,
    /// The paths at which the config may replace something that it did not make.
    pub may_overwrite: BTreeSet<String>,
    pub units: BTreeMap<String, UnitItem>,
    /// Each user's SSH keys, one to a line.
    pub keys: BTreeMap<String, Vec<String>>,
    pub kernel_arguments: Vec<String>,
    pub forbidden_arguments: Vec<String>,
}

#[derive(PartialEq)]
pub struct PathItem {
    pub kind: PathKind,
    pub mode: Option<u32>,
    pub user: Option<Account>,
    pub group: Option<Account>,
}

#[derive(PartialEq)]
pub enum PathKind {
    File {
        /// Without this, the file keeps any contents that it already has.
        contents: Option<Contents>,
        appended: Vec<Contents>,
    },
    Directory,
    SymbolicLink(String),
    HardLink(String),
}

#[derive(PartialEq)]
pub enum Contents {
    Embedded(Vec<u8>),
    Remote(Box<Resource>),
}

#[derive(Clone, Default, PartialEq)]
pub struct UnitItem {
    pub enabled: Option<bool>,
    pub is_masked: bool,
    pub contents: String,
    pub dropins: BTreeMap<String, String>,
}

impl Items {
    pub fn of(config: &Config) -> Result<Self> {
        let mut items = Self {
            kernel_arguments: config.kernel_arguments.should_exist.clone(),
            forbidden_arguments: config.kernel_arguments.should_not_exist.clone(),
            ..Self::default()
        };
        items.add_nodes(config)?;
        items.add_units(config);
        for user in &config.passwd.users {
            let lines = user.ssh_authorized_keys.iter().flat_map(|key| key.lines());
            (items.keys).insert(user.name.clone(), lines.map(str::to_owned).collect());
        }
        Ok(items)
    }

    fn add_nodes(&mut self, config: &Config) -> Result<()> {
        let has_special_bits = version::of(config)? >= FIRST_SPEC_WITH_SPECIAL_BITS;
        let mode_bits = if has_special_bits { 0o7777 } else { 0o777 };
        let storage = &config.storage;
        let link = |link: &Node| match link.hard {
            true => PathKind::HardLink(link.target.clone()),
            false => PathKind::SymbolicLink(link.target.clone()),
        };
        let nodes = (storage.files.iter().map(|node| (node, file(node))))
            .chain((storage.directories.iter()).map(|node| (node, Ok(PathKind::Directory))))
            .chain(storage.links.iter().map(|node| (node, Ok(link(node)))));
        for (node, kind) in nodes.filter(|(node, _)| !follows_from_settings(&node.path)) {
            let item = PathItem {
                kind: kind.with_context(|| node.path.clone())?,
                mode: node.mode.map(|mode| mode as u32 & mode_bits),
                user: account(&node.user),
                group: account(&node.group),
            };
            self.paths.insert(node.path.clone(), item);
            (self.may_overwrite).extend(node.overwrite.then(|| node.path.clone()));
        }
        Ok(())
    }

    fn add_units(&mut self, config: &Config) {
        // The installer adds each of these, unless the config has a text of its own for it.
        let added = (units::NODE.iter().chain([&units::KUBELET])).filter(|unit| {
            config.file(&unit.path()).is_none()
                && (config.unit(unit.name)).is_none_or(|own| own.contents.is_empty())
        });
        let added = Vec::from_iter(added.map(model::Unit::from));
        for unit in added.iter().chain(&config.systemd.units) {
            if !follows_from_settings(&unit.name) {
                self.units.entry(unit.name.clone()).or_default().add(unit);
            }
        }
        let mut files = Vec::new();
        for (name, unit) in &self.units {
            let path = format!("{}/{name}", units::FOLDER);
            for (dropin, text) in &unit.dropins {
                files.push((format!("{path}.d/{dropin}"), text_file(text)));
            }
            if unit.is_masked {
                files.push((path, PathKind::SymbolicLink("/dev/null".to_owned())));
            } else if !unit.contents.is_empty() {
                files.push((path, text_file(&unit.contents)));
            }
        }
        files.push((PRESET_PATH.to_owned(), text_file(&self.presets())));
        for (path, kind) in files {
            let item = PathItem {
                kind,
                mode: None,
                user: None,
                group: None,
            };
            self.may_overwrite.insert(path.clone());
            self.paths.insert(path, item);
        }
    }

    /// systemd heeds only the first line for a template, so that line lists all its instances.
    fn presets(&self) -> String {
        let mut lines: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (name, unit) in &self.units {
            let Some(is_enabled) = unit.enabled else {
                continue;
            };
            let verb = if is_enabled { "enable" } else { "disable" };
            let (listed, instance) = units::template_of(name).unwrap_or((name.clone(), ""));
            lines.entry((listed, verb)).or_default().push(instance);
        }
        let line = |((name, verb), instances): ((String, &str), Vec<&str>)| {
            format!("{verb} {name} {}", instances.join(" "))
                .trim_end()
                .to_owned()
                + "\n"
        };
        lines.into_iter().map(line).collect()
    }
}

impl UnitItem {
    fn add(&mut self, unit: &model::Unit) {
        self.enabled = unit.enabled.or(self.enabled);
        self.is_masked = unit.mask;
        if !unit.contents.is_empty() {
            // Every upgrade refreshes glowplug's own units, so their versions count as one here.
            let released = units::written_at_install()
                .find(|own| own.name == unit.name && own.was_released_as(unit.contents.as_bytes()));
            self.contents = released.map_or(&*unit.contents, |own| own.contents).into();
        }
        let dropins = (unit.dropins.iter())
            .filter(|dropin| dropin.if_present(model::Dropin::contents).is_some());
        (self.dropins).extend(dropins.map(|dropin| (dropin.name.clone(), dropin.contents.clone())));
    }
}

fn file(node: &Node) -> Result<PathKind> {
    let read = |part: &Resource| match part.is_embedded() || part.url().is_empty() {
        true => resource::read(part, &|_| bail!("it is not embedded")).map(Contents::Embedded),
        false => Ok(Contents::Remote(part.clone().into())),
    };
    let contents = node.contents.source.is_some().then(|| read(&node.contents));
    Ok(PathKind::File {
        contents: contents.transpose()?,
        appended: node.append.iter().map(read).collect::<Result<_>>()?,
    })
}

fn text_file(text: &str) -> PathKind {
    PathKind::File {
        contents: Some(Contents::Embedded(text.into())),
        appended: Vec::new(),
    }
}

fn account(owner: &Owner) -> Option<Account> {
    let by_name = || (!owner.name.is_empty()).then(|| Account::Name(owner.name.clone()));
    owner.id.map(|id| Account::Id(id as u32)).or_else(by_name)
}
