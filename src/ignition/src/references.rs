//! Follows `ignition.config.merge` and `replace`, as Ignition does.

use anyhow::{Context, Result, bail, ensure};

use super::merge::combine;
use super::model::{Config, Ignition, References, Resource, Section};
use super::problems::{At, Problems};
use super::resource::{self, Remote};
use super::version::{self, Spec};

const MAX_DEPTH: usize = 10;
const MAX_CONFIGS: usize = 100;
const MAX_TOTAL_BYTES: usize = 32 << 20;

/// Parses a child config from its name and bytes, without following the child's own references.
pub type LoadChild<'a> = dyn Fn(&str, &[u8]) -> Result<Config> + 'a;

/// Returns the config with every config that it refers to merged in.
pub fn follow(config: Config, remote: &Remote<'_>, load: &LoadChild<'_>) -> Result<Config> {
    Resolver::new(remote, load).resolve(config, 0)
}

/// Checks the configs that a config embeds, and the result of merging them, as far as possible
/// without fetching. Does nothing if the config already has errors.
pub fn check_embedded(config: &Config, problems: &Problems, load: &LoadChild<'_>) {
    let children = children(&config.ignition.config);
    if !problems.has_errors() && children.iter().any(|(_, child)| child.is_embedded()) {
        let merged =
            Resolver::new(&|_| bail!("it is not embedded"), load).embedded(config.clone(), 0);
        let ignition = At::top(config, problems).get(Config::ignition);
        ignition.check(Ignition::config, merged);
    }
}

/// Returns the config that replaces this one, or else the configs to merge over it. Each comes with
/// its key path.
fn children(section: &References) -> Vec<(String, &Resource)> {
    if section.replace.source.is_some() {
        return vec![("ignition.config.replace".to_owned(), &section.replace)];
    }
    let (key, list) = match section.if_present(References::append) {
        Some(list) => ("append", list),
        None => ("merge", &section.merge),
    };
    list.iter()
        .enumerate()
        .map(|(index, child)| (format!("ignition.config.{key}[{index}]"), child))
        .collect()
}

fn apply(config: Config, section: &References, mut children: Vec<Config>) -> Result<Config> {
    match section.replace.source {
        Some(_) => Ok(children.remove(0)),
        None => combine(config, children),
    }
}

struct Resolver<'a> {
    remote: &'a Remote<'a>,
    load: &'a LoadChild<'a>,
    configs: usize,
    bytes: usize,
}

impl<'a> Resolver<'a> {
    fn new(remote: &'a Remote<'a>, load: &'a LoadChild<'a>) -> Self {
        Self {
            remote,
            load,
            configs: 0,
            bytes: 0,
        }
    }

    fn resolve(&mut self, mut config: Config, depth: usize) -> Result<Config> {
        let (section, mut resolved) = (config.ignition.remove(Ignition::config), Vec::new());
        for (name, reference) in children(&section) {
            self.configs += 1;
            ensure!(
                self.configs <= MAX_CONFIGS,
                "more than {MAX_CONFIGS} configs are referred to"
            );
            let child = self.read(reference, &name, depth)?;
            resolved.push(self.resolve(child, depth + 1)?);
        }
        apply(config, &section, resolved)
    }

    /// Returns the merged config, or `None` if a part of it would have to be fetched or has an
    /// older spec.
    fn embedded(&mut self, mut config: Config, depth: usize) -> Result<Option<Config>> {
        let (section, mut resolved) = (config.ignition.remove(Ignition::config), Vec::new());
        for (name, reference) in children(&section) {
            resolved.push(if reference.is_embedded() {
                let child = self.read(reference, &name, depth)?;
                self.embedded(child, depth + 1).context(name)?
            } else {
                None
            });
        }
        let resolved: Option<_> = resolved.into_iter().collect();
        let is_spec_3 = version::of(&config)? != Spec::Legacy;
        resolved
            .filter(|_| is_spec_3)
            .map(|children| apply(config, &section, children))
            .transpose()
    }

    fn read(&mut self, reference: &Resource, name: &str, depth: usize) -> Result<Config> {
        ensure!(
            depth < MAX_DEPTH,
            "configs refer to each other to a depth of more than {MAX_DEPTH}; is there a loop?"
        );
        let bytes = resource::read(reference, self.remote).with_context(|| name.to_owned())?;
        self.bytes += bytes.len();
        ensure!(
            self.bytes <= MAX_TOTAL_BYTES,
            "the configs that are referred to are over the limit of 32 MiB"
        );
        (self.load)(name, &bytes)
    }
}
