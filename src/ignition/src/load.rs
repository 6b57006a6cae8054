//! Reads a file of Butane or of Ignition JSON into a checked config.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use glowplug_base::text;
use glowplug_base::warnings::Warnings;
use glowplug_base::yaml::{self, Node};

pub use super::merge::combine;
use super::model::Config;
use super::problems::{Check, Origin, Problems};
use super::version::{self, Spec};
use super::{butane, json, lookalike, references};

/// The program that will follow a config's `merge` and `replace` references.
#[derive(Clone, Copy, Default)]
pub enum ReadBy {
    /// Ignition accepts only JSON as a child config.
    #[default]
    Ignition,
    /// glowplug resolves install snippets and the install profile, and also accepts Butane as a
    /// child config.
    Glowplug,
}

#[derive(Clone, Copy, Default)]
pub struct Options<'a> {
    /// The folder that Butane's `local` paths are relative to.
    pub files_dir: Option<&'a Path>,
    /// This callback is called with each local file and folder before it is read.
    pub note: Option<&'a dyn Fn(&Path)>,
    /// Whether warnings are treated as errors.
    pub strict: bool,
    pub read_by: ReadBy,
}

pub struct Loaded {
    /// The parsed config. It has only known keys, in their standard case. A spec 1 config is left
    /// unchanged.
    pub config: Config,
    /// The JSON to pass to Ignition. A JSON file is kept unchanged, except that a byte-order mark
    /// is removed because Ignition cannot read one.
    pub json: String,
}

/// Loads and validates a config. Every error starts with the file's `name`.
pub fn load(name: &str, bytes: &[u8], options: Options<'_>, warnings: &Warnings) -> Result<Loaded> {
    load_for(name, bytes, options, true, warnings)
}

/// Loads a config for a release that may not convert spec 2. Flatcar before 3185 does not convert
/// it, and accepts much that the converter refuses. So if `converts_spec_2` is false, errors in a
/// spec 2 config are only warnings.
pub fn load_for(
    name: &str,
    bytes: &[u8],
    options: Options<'_>,
    converts_spec_2: bool,
    warnings: &Warnings,
) -> Result<Loaded> {
    read(
        name,
        bytes,
        options,
        &|config, problems| {
            check_children(config, problems, options);
            if !converts_spec_2 && matches!(version::of(config), Ok(Spec::Legacy)) {
                problems.turn_errors_into_warnings();
            }
        },
        warnings,
    )
}

/// Loads a config that is nested in another YAML file. Errors keep the outer file's line numbers,
/// and text values keep their exact spelling.
pub fn load_tree(
    name: &str,
    tree: &Node,
    options: Options<'_>,
    warnings: &Warnings,
) -> Result<Config> {
    let check = |config: &Config, problems: &Problems| check_children(config, problems, options);
    if is_butane(tree) {
        butane::translate(
            name,
            tree,
            options.files_dir,
            options.note,
            options.strict,
            &check,
            warnings,
        )
    } else {
        json::read(name, tree, options.strict, &check, warnings)
    }
}

fn read(
    name: &str,
    bytes: &[u8],
    options: Options<'_>,
    check: &Check<'_>,
    warnings: &Warnings,
) -> Result<Loaded> {
    let in_file = || name.to_owned();
    let source = text::decode(bytes).with_context(in_file)?;
    lookalike::refuse_by_start(source).with_context(in_file)?;
    // Butane can be written as JSON too.
    let looks_like_json = source.trim_start().starts_with(['{', '[']);
    let tree = match looks_like_json.then(|| yaml::parse_json(source)) {
        Some(Ok(tree)) if !is_butane(&tree) => {
            return Ok(Loaded {
                config: json::read(name, &tree, options.strict, check, warnings)?,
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
        warnings,
    )?;
    Ok(Loaded {
        json: config.to_string(),
        config,
    })
}

fn check_children(config: &Config, problems: &Problems, options: Options<'_>) {
    let strict = options.strict;
    // Unless they are errors, the warnings about a child are given when it is resolved.
    let (warnings, no_more_checks) = (&Warnings::default(), |_: &Config, _: &Problems| ());
    references::check_embedded(config, problems, &|name, bytes| match options.read_by {
        ReadBy::Ignition => {
            let tree = json::child_tree(bytes).with_context(|| name.to_owned())?;
            json::read(name, &tree, strict, &no_more_checks, warnings)
        }
        ReadBy::Glowplug => {
            // A child config gets no local files here, because it gets none when it is resolved.
            let files_dir = None;
            Ok(read(
                name,
                bytes,
                Options {
                    files_dir,
                    ..options
                },
                &no_more_checks,
                warnings,
            )?
            .config)
        }
    });
}

/// Checks that Ignition can read the children of a config that was loaded with `ReadBy::Glowplug`.
pub fn check_for_ignition(name: &str, config: &Config) -> Result<()> {
    let problems = Problems::default();
    check_children(config, &problems, Options::default());
    problems.conclude(&Origin::without_lines(name), false, &Warnings::default())
}

fn is_butane(tree: &Node) -> bool {
    tree.get("variant")
        .is_some_and(|variant| !variant.is_null())
}

/// Collects the results of reading several files. If any failed, the error lists every failure.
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
