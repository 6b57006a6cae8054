//! A cluster file's Butane snippets, and which machines they are for.

use std::cell::OnceCell;
use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use tracing::subscriber::{NoSubscriber, with_default};

use glowplug_base::sys::files;
use glowplug_base::text;
use glowplug_base::yaml::{Content, Field, Node};
use glowplug_ignition::load::{self, ReadBy};
use glowplug_ignition::version::{self, Spec};
use glowplug_ignition::{Config, MAX_CONFIG_BYTES};
use glowplug_installer::os::provisioner::Snippets as Shared;

use super::reading::{ReadOptions, Sources};

/// Matchbox answers with an empty config for anything newer.
const NEWEST_SPEC: Spec = Spec::V3(4);

/// Snippets as one place of the file gives them. They are translated when first asked for, since
/// each machine says how strictly.
struct List<'a> {
    field: Option<Field<'a>>,
    read_by: ReadBy,
    /// Leniently, and strictly.
    translated: [OnceCell<Shared>; 2],
}

impl<'a> List<'a> {
    fn new(field: Option<Field<'a>>, read_by: ReadBy) -> Self {
        Self {
            field,
            read_by,
            translated: Default::default(),
        }
    }

    fn items(&self) -> Vec<Field<'a>> {
        self.field.iter().flat_map(Field::one_or_more).collect()
    }

    fn get(&self, is_strict: bool, sources: &Sources<'_>) -> Shared {
        let one = |field: &Field<'_>| {
            let config = translate(field.node, is_strict, self.read_by, sources);
            let is_only_warned = || {
                let lenient = || translate(field.node, false, self.read_by, sources).is_ok();
                is_strict && with_default(NoSubscriber::new(), lenient)
            };
            let config = config.map_err(|error| match is_only_warned() {
                true => anyhow::anyhow!("{error:#} (strict_snippets: false lets this pass)"),
                false => error,
            });
            field.check(config).map(Arc::new)
        };
        let all = || self.items().iter().filter_map(one).collect();
        let translated = &self.translated[usize::from(is_strict)];
        translated.get_or_init(all).clone()
    }

    fn is_unused(&self) -> bool {
        self.translated.iter().all(|own| own.get().is_none())
    }
}

/// All under one key: the cluster's, or as in Typhoon a list for each machine's name, and each
/// class's.
pub struct Snippets<'a> {
    key: &'static str,
    common: List<'a>,
    /// What each of those is, and how a warning names it.
    common_names: OnceCell<Vec<(String, String)>>,
    by_name: HashMap<String, List<'a>>,
    of_classes: Vec<List<'a>>,
}

impl<'a> Snippets<'a> {
    pub fn read(
        key: &'static str,
        read_by: ReadBy,
        field: Option<Field<'a>>,
        classes: &[(&str, Field<'a>)],
    ) -> Self {
        let list = |field| List::new(field, read_by);
        let named = field.iter().filter(|own| own.is_map());
        let by_name = named.flat_map(Field::entries);
        Self {
            key,
            by_name: by_name
                .map(|(name, own)| (name.to_lowercase(), list(Some(own))))
                .collect(),
            common: list(field.filter(|own| !own.is_map())),
            common_names: OnceCell::new(),
            of_classes: classes.iter().map(|(_, own)| list(own.get(key))).collect(),
        }
    }

    /// A machine's. Those of the cluster that it does without are added to `lost`.
    pub fn take(
        &mut self,
        name: &str,
        machine: &Field<'a>,
        classes: &[usize],
        is_strict: bool,
        sources: &Sources<'_>,
        lost: &mut Vec<(String, String)>,
    ) -> Shared {
        let own = List::new(machine.get(self.key), self.common.read_by);
        if own.field.is_some() {
            lost.extend(self.missing_from(&own));
        }
        let named = self.by_name.remove(name);
        let lists = (own.field.is_none().then_some(&self.common).into_iter())
            .chain(classes.iter().map(|&index| &self.of_classes[index]))
            .chain(&named)
            .chain([&own]);
        let lists = lists.filter(|list| list.field.is_some());
        let parts: Vec<_> = lists.map(|list| list.get(is_strict, sources)).collect();
        match &parts[..] {
            [only] => only.clone(),
            parts => parts.concat().into(),
        }
    }

    fn missing_from(&self, own: &List<'_>) -> Vec<(String, String)> {
        let identity = |item: &Field<'_>| item.node.to_json_texts().to_string();
        let common = self.common_names.get_or_init(|| {
            let named = |item: &Field<'_>| (identity(item), describe(item.node));
            self.common.items().iter().map(named).collect()
        });
        let own: HashSet<_> = own.items().iter().map(identity).collect();
        let missing = common.iter().filter(|(item, _)| !own.contains(item));
        missing
            .map(|(_, name)| (self.key.to_owned(), name.clone()))
            .collect()
    }

    /// Those that no machine took, as strictly as the cluster and each class ask.
    pub fn check_rest(&self, is_strict: bool, of_classes: &[bool], sources: &Sources<'_>) {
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

/// Whether it is Butane's text, and not the name of a file.
fn is_inline(text: &str) -> bool {
    text.contains(": ") || text.contains(['\n', '{'])
}

/// An item of any list, for a warning. A text of many lines may be a snippet with a secret in it.
pub fn describe(item: &Node) -> String {
    match &item.content {
        Content::Scalar { text, .. } if !is_inline(text) => text::shorten(text.trim(), 120),
        _ => format!("the one on line {}", item.line),
    }
}

/// As a cluster file takes this text under `snippets`.
pub fn check(text: &str, folder: &Path, reading: &ReadOptions<'_>) -> Result<Config> {
    ensure!(is_inline(text), "expected Butane");
    let (node, sources) = (
        Node::from_json(text.into()),
        Sources::new("", folder, reading),
    );
    translate(&node, true, ReadBy::Ignition, &sources)
}

fn translate(node: &Node, strict: bool, read_by: ReadBy, sources: &Sources<'_>) -> Result<Config> {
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
                load::load("the snippet", text.as_bytes(), options)?.config
            }
            Content::Scalar { text, .. } => {
                note(&folder.join(text));
                load::load(
                    text,
                    &files::read(&folder.join(text), MAX_CONFIG_BYTES)?,
                    options,
                )?
                .config
            }
            Content::Map(_) => load::load_tree("the snippet", node, options)?,
            _ => bail!("expected Butane, or the name of a file that holds it"),
        })
    };
    let name = || glowplug_base::hash::sha256(node.to_json_texts().to_string().as_bytes());
    let config = includes.snippet(&name, &load)?;
    ensure!(
        (Spec::V3(0)..=NEWEST_SPEC).contains(&version::of(&config)?),
        "Matchbox passes on Ignition spec 3.0 to 3.4 only; use flatcar 1.1.0 or fcos 1.5.0 at most"
    );
    ensure!(
        !has_oem_source(&config),
        "Matchbox does not know Flatcar's oem: URLs, and would serve an empty config; embed the file, or fetch it over HTTP"
    );
    match glowplug_ignition::secrets::first_in(&config).zip(by.exposure()) {
        Some((secret, exposure)) => Err(anyhow::anyhow!(exposure)).context(secret),
        None => Ok(config),
    }
}

fn has_oem_source(config: &Config) -> bool {
    let is_oem = |source: &str| {
        source
            .get(..4)
            .is_some_and(|scheme| scheme.eq_ignore_ascii_case("oem:"))
    };
    config.resources().any(|resource| is_oem(resource.url()))
}
