//! Reads a file of Butane or of Ignition JSON into a checked config.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use glowplug_base::text;
use glowplug_base::yaml::{self, Node};

pub use super::merge::combine;
use super::model::Config;
use super::problems::{Check, Origin, Problems};
use super::version::{self, Spec};
use super::{butane, json, lookalike, references};

/// Who will follow a config's `merge` and `replace`.
#[derive(Clone, Copy, Default)]
pub enum ReadBy {
    /// It takes only JSON for a child.
    #[default]
    Ignition,
    /// As for snippets and the install profile. It takes Butane too.
    Glowplug,
}

#[derive(Clone, Copy, Default)]
pub struct Options<'a> {
    /// Where Butane's `local` paths start.
    pub files_dir: Option<&'a Path>,
    /// It is told of each local file and folder before that is read.
    pub note: Option<&'a dyn Fn(&Path)>,
    /// Whether a warning is an error.
    pub strict: bool,
    pub read_by: ReadBy,
}

pub struct Loaded {
    /// With known keys only, in their usual case. Spec 1 is as it was.
    pub config: Config,
    /// The JSON to hand to Ignition. A file of JSON is kept as it was, but for a byte-order mark,
    /// on which Ignition fails.
    pub json: String,
}

/// Every error names the file.
pub fn load(name: &str, bytes: &[u8], options: Options<'_>) -> Result<Loaded> {
    load_for(name, bytes, options, true)
}

/// Flatcar before 3185 does not convert spec 2, and takes much that the converter refuses. For it,
/// what spec 2's rules find is only a warning.
pub fn load_for(
    name: &str,
    bytes: &[u8],
    options: Options<'_>,
    converts_spec_2: bool,
) -> Result<Loaded> {
    read(name, bytes, options, &|config, problems| {
        check_children(config, problems, options);
        if !converts_spec_2 && matches!(version::of(config), Ok(Spec::Legacy)) {
            problems.turn_errors_into_warnings();
        }
    })
}

/// A config that is written out inside another YAML file. It keeps its lines, and its text as text.
pub fn load_tree(name: &str, tree: &Node, options: Options<'_>) -> Result<Config> {
    let check = |config: &Config, problems: &Problems| check_children(config, problems, options);
    if is_butane(tree) {
        butane::translate(
            name,
            tree,
            options.files_dir,
            options.note,
            options.strict,
            &check,
        )
    } else {
        json::read(name, tree, options.strict, &check)
    }
}

fn read(name: &str, bytes: &[u8], options: Options<'_>, check: &Check<'_>) -> Result<Loaded> {
    let in_file = || name.to_owned();
    let source = text::decode(bytes).with_context(in_file)?;
    lookalike::refuse_by_start(source).with_context(in_file)?;
    // Butane can be written as JSON too.
    let looks_like_json = source.trim_start().starts_with(['{', '[']);
    let tree = match looks_like_json.then(|| yaml::parse_json(source)) {
        Some(Ok(tree)) if !is_butane(&tree) => {
            return Ok(Loaded {
                config: json::read(name, &tree, options.strict, check)?,
                json: source.to_owned(),
            });
        }
        Some(Err(error)) => (yaml::parse(source).ok().filter(is_butane))
            .with_context(|| format!("{name}: it is not valid Ignition JSON: {error}"))?,
        _ => yaml::parse(source).with_context(in_file)?,
    };
    let config = butane::translate(
        name,
        &tree,
        options.files_dir,
        options.note,
        options.strict,
        check,
    )?;
    Ok(Loaded {
        json: config.to_string(),
        config,
    })
}

fn check_children(config: &Config, problems: &Problems, options: Options<'_>) {
    let strict = options.strict;
    let quietly = |_: &Config, problems: &Problems| {
        if !strict {
            problems.drop_warnings();
        }
    };
    references::check_embedded(config, problems, &|name, bytes| match options.read_by {
        ReadBy::Ignition => {
            let tree = json::child_tree(bytes).with_context(|| name.to_owned())?;
            json::read(name, &tree, strict, &quietly)
        }
        ReadBy::Glowplug => {
            // A child is given no local files when it is resolved either.
            let files_dir = None;
            Ok(read(
                name,
                bytes,
                Options {
                    files_dir,
                    ..options
                },
                &quietly,
            )?
            .config)
        }
    });
}

/// For a config that was loaded for glowplug, and turns out to be Ignition's to read.
pub fn check_for_ignition(name: &str, config: &Config) -> Result<()> {
    let problems = Problems::default();
    check_children(config, &problems, Options::default());
    problems.conclude(&Origin::without_lines(name), false)
}

fn is_butane(tree: &Node) -> bool {
    tree.get("variant")
        .is_some_and(|variant| !variant.is_null())
}

/// The results of reading several files, or the errors of all of them.
pub fn all<T>(results: impl IntoIterator<Item = Result<T>>) -> Result<Vec<T>> {
    let (mut values, mut errors) = (Vec::new(), Vec::new());
    for result in results {
        match result {
            Ok(value) => values.push(value),
            Err(error) => errors.push(format!("{error:#}")),
        }
    }
    ensure!(errors.is_empty(), errors.join("\n"));
    Ok(values)
}
