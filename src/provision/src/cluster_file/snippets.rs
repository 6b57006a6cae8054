//! Reads a cluster file's Butane snippets, and works out which machines get them.

use std::cell::OnceCell;
use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use glowplug_base::sys::files;
use glowplug_base::text;
use glowplug_base::warnings::Warnings;
use glowplug_base::yaml::{Content, Field, Node};
use glowplug_ignition::load::{self, ReadBy};
use glowplug_ignition::version::{self, Spec};
use glowplug_ignition::{Config, MAX_CONFIG_BYTES};
use glowplug_installer::os::provisioner::Snippets as Shared;

use super::classes::Layer;
use super::reading::{ReadOptions, Sources};
use super::served::ServedBy;

/// Matchbox serves an empty config for any spec newer than this one.
const NEWEST_MATCHBOX_SPEC: Spec = Spec::V3(4);

/// One list of snippets in the cluster file. The list is translated on first use, because each
/// machine has its own `strict_snippets` setting.
struct List<'a> {
    field: Option<Field<'a>>,
    read_by: ReadBy,
    /// Whether this list replaces the inherited ones.
    replaces: bool,
    /// The lenient translation, followed by the strict translation.
    translated: [OnceCell<Shared>; 2],
}

impl<'a> List<'a> {
    fn new(field: Option<Field<'a>>, read_by: ReadBy) -> Self {
        Self {
            field,
            read_by,
            replaces: false,
            translated: Default::default(),
        }
    }

    fn of_layer(layer: &Layer<'a>, key: &str, read_by: ReadBy) -> Self {
        Self {
            replaces: layer.replaces(key),
            ..Self::new(layer.field.get(key), read_by)
        }
    }

    fn items(&self) -> Vec<Field<'a>> {
        self.field.iter().flat_map(Field::one_or_more).collect()
    }

    fn get(&self, is_strict: bool, sources: &Sources<'_>) -> Shared {
        let translate_item = |field: &Field<'_>| {
            let config = translate(
                field.node,
                is_strict,
                self.read_by,
                sources,
                field.warnings(),
            );
            let has_only_warnings = || {
                let ignored = &Warnings::default();
                is_strict && translate(field.node, false, self.read_by, sources, ignored).is_ok()
            };
            let config = config.map_err(|error| match has_only_warnings() {
                true => anyhow::anyhow!("{error:#} (strict_snippets: false lets this pass)"),
                false => error,
            });
            field.check(config).map(Arc::new)
        };
        let translate_all = || self.items().iter().filter_map(translate_item).collect();
        let translated = &self.translated[usize::from(is_strict)];
        translated.get_or_init(translate_all).clone()
    }

    fn is_unused(&self) -> bool {
        self.translated.iter().all(|cell| cell.get().is_none())
    }
}

/// All the snippets under one key. The top level has either one list for the cluster or, as in
/// Typhoon, a list for each machine name. Each class may also have a list.
pub struct Snippets<'a> {
    key: &'static str,
    common: List<'a>,
    by_name: HashMap<String, List<'a>>,
    of_classes: Vec<List<'a>>,
}

impl<'a> Snippets<'a> {
    pub fn read(
        key: &'static str,
        read_by: ReadBy,
        field: Option<Field<'a>>,
        classes: &[(&str, Layer<'a>)],
    ) -> Self {
        let list = |field| List::new(field, read_by);
        let named = field.iter().filter(|field| field.is_map());
        let by_name = named.flat_map(Field::entries);
        Self {
            key,
            by_name: by_name
                .map(|(name, field)| (name.to_lowercase(), list(Some(field))))
                .collect(),
            common: list(field.filter(|field| !field.is_map())),
            of_classes: classes
                .iter()
                .map(|(_, class)| List::of_layer(class, key, read_by))
                .collect(),
        }
    }

    /// Returns a machine's snippets, in the order in which they are merged.
    pub fn take(
        &mut self,
        name: &str,
        machine: &Layer<'a>,
        classes: &[usize],
        is_strict: bool,
        sources: &Sources<'_>,
    ) -> Shared {
        let of_machine = List::of_layer(machine, self.key, self.common.read_by);
        let named = self.by_name.remove(name);
        let mut lists: Vec<_> = classes
            .iter()
            .map(|&index| &self.of_classes[index])
            .collect();
        let last_replacing = (lists.iter().chain([&&of_machine]).enumerate())
            .filter_map(|(position, list)| list.replaces.then_some(position))
            .last();
        lists.drain(..last_replacing.unwrap_or(0));
        let common = last_replacing
            .is_none()
            .then(|| self.inherited_by(&of_machine, is_strict, sources));
        let lists = lists.into_iter().chain(&named).chain([&of_machine]);
        let parts = lists.map(|list| list.get(is_strict, sources));
        let parts = common.into_iter().chain(parts);
        let parts: Vec<_> = parts.filter(|part| !part.is_empty()).collect();
        match &parts[..] {
            [only] => only.clone(),
            parts => parts.concat().into(),
        }
    }

    /// Returns the cluster's snippets that a machine's own list does not repeat.
    ///
    /// A machine with snippets of its own may well have other disks, so it is refused if it would
    /// inherit a snippet that erases some.
    fn inherited_by(
        &self,
        of_machine: &List<'_>,
        is_strict: bool,
        sources: &Sources<'_>,
    ) -> Shared {
        let (common, items) = (self.common.get(is_strict, sources), self.common.items());
        // If a snippet has a mistake, which is already reported, the items and configs do not match.
        let Some(field) = of_machine
            .field
            .as_ref()
            .filter(|_| items.len() == common.len())
        else {
            return common;
        };
        let identity = |item: &Field<'_>| item.node.to_json_texts().to_string();
        let repeated: HashSet<_> = of_machine.items().iter().map(identity).collect();
        let inherited = (items.iter().zip(common.iter()))
            .filter(|(item, _)| !repeated.contains(&identity(item)));
        let checked = inherited.map(|(item, config)| {
            if may_erase(config) {
                field.reject(format_args!(
                    "this machine would also get the cluster's snippet {}, which may wipe or partition a disk; \
                     list it here too if it should, or else add `replace: [{}]`",
                    describe(item.node),
                    self.key
                ));
            }
            config.clone()
        });
        checked.collect()
    }

    /// Checks the snippets that no machine used, each with the strictness that the cluster or its
    /// class sets.
    pub fn check_unused(&self, is_strict: bool, of_classes: &[bool], sources: &Sources<'_>) {
        let lists = self.of_classes.iter().zip(of_classes);
        for (list, &is_strict) in lists.chain([(&self.common, &is_strict)]) {
            if list.is_unused() {
                list.get(is_strict, sources);
            }
        }
        for field in self.by_name.values().flat_map(|list| &list.field) {
            field.reject("no machine has this name");
        }
    }
}

/// Returns whether the text is inline Butane rather than a file name.
fn is_inline(text: &str) -> bool {
    text.contains(": ") || text.contains(['\n', '{'])
}

/// Describes a snippet in a message. Inline text is never quoted, because it may hold a secret.
fn describe(item: &Node) -> String {
    match &item.content {
        Content::Scalar { text, .. } if !is_inline(text) => text::shorten(text.trim(), 120),
        _ => format!("on line {}", item.line),
    }
}

/// Whether the config may wipe or partition a disk. A config that refers to others may do anything.
fn may_erase(config: &Config) -> bool {
    let storage = &config.storage;
    let lays_out_disks =
        !(storage.disks.is_empty() && storage.raid.is_empty() && storage.luks.is_empty());
    let wipes = (storage.filesystems.iter()).any(|filesystem| filesystem.wipe_filesystem);
    lays_out_disks || wipes || config.refers_to_others()
}

/// Checks the text as if it were listed under `snippets` in a cluster file.
pub fn check(text: &str, folder: &Path, reading: &ReadOptions<'_>) -> Result<Config> {
    ensure!(is_inline(text), "expected Butane");
    let (node, sources) = (
        Node::from_json(text.into()),
        Sources::new("", folder, reading),
    );
    translate(
        &node,
        true,
        ReadBy::Ignition,
        &sources,
        &Warnings::default(),
    )
}

fn translate(
    node: &Node,
    strict: bool,
    read_by: ReadBy,
    sources: &Sources<'_>,
    warnings: &Warnings,
) -> Result<Config> {
    let (folder, ReadOptions { by, includes, .. }) = (sources.folder, sources.reading);
    let note = |path: &Path| includes.note(path);
    let options = load::Options {
        files_dir: Some(folder),
        note: Some(&note),
        strict,
        read_by,
    };
    let load = || {
        Ok(match &node.content {
            Content::Scalar { text, .. } if is_inline(text) => {
                load::load("the snippet", text.as_bytes(), options, warnings)?.config
            }
            Content::Scalar { text, .. } => {
                note(&folder.join(text));
                load::load(
                    text,
                    &files::read(&folder.join(text), MAX_CONFIG_BYTES)?,
                    options,
                    warnings,
                )?
                .config
            }
            Content::Map(_) => load::load_tree("the snippet", node, options, warnings)?,
            _ => bail!("expected Butane, or the name of a file that holds it"),
        })
    };
    let name = || glowplug_base::hash::sha256(node.to_json_texts().to_string().as_bytes());
    let config = includes.snippet(&name, &load)?;
    ensure!(
        version::of(&config)? != Spec::Legacy,
        "Ignition spec 2 cannot be merged into a machine's config; write the snippet in Butane"
    );
    if let ServedBy::Matchbox { .. } = by {
        check_matchbox_serves(&config)?;
    }
    match glowplug_ignition::secrets::first_in(&config).zip(by.exposure()) {
        Some((secret, exposure)) => Err(anyhow::anyhow!(exposure)).context(secret),
        None => Ok(config),
    }
}

fn check_matchbox_serves(config: &Config) -> Result<()> {
    ensure!(
        version::of(config)? <= NEWEST_MATCHBOX_SPEC,
        "Matchbox passes on Ignition spec 3.0 to 3.4 only; use flatcar 1.1.0 or fcos 1.5.0 at most"
    );
    ensure!(
        !has_oem_source(config),
        "Matchbox does not know Flatcar's oem: URLs, and would serve an empty config; embed the file, or fetch it over HTTP"
    );
    Ok(())
}

fn has_oem_source(config: &Config) -> bool {
    let is_oem = |source: &str| {
        source
            .get(..4)
            .is_some_and(|scheme| scheme.eq_ignore_ascii_case("oem:"))
    };
    config.resources().any(|resource| is_oem(resource.url()))
}
