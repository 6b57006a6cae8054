//! Reads Ignition JSON of any spec.

use anyhow::{Context, Result, bail, ensure};

use glowplug_base::text;
use glowplug_base::warnings::Warnings;
use glowplug_base::yaml::{self, Node};

use super::model::{Config, Part};
use super::problems::{At, Check, Origin, Problems};
use super::typed::{self, Reader};
use super::version::{self, Spec};
use super::{lookalike, validate};

/// Parses anything that Ignition would recognise as a config. Only the version is checked, and no
/// key is dropped.
pub fn parse(bytes: &[u8]) -> Result<Config> {
    let text = text::decode(bytes)?;
    lookalike::refuse_error_page(text)?;
    let tree = yaml::parse_json(text).context("it is not valid Ignition JSON")?;
    let config = Config::from_json(tree.to_json());
    version::of(&config)?;
    Ok(config)
}

/// Parses a config that another config refers to. Fails unless it is JSON that Ignition can read.
pub fn child_tree(bytes: &[u8]) -> Result<Node> {
    let source = text::decode(bytes)?;
    lookalike::refuse_by_start(source)?;
    ensure!(
        source.len() == bytes.len(),
        "it starts with a byte-order mark, which Ignition cannot read"
    );
    yaml::parse_json(source)
        .context("it is not Ignition JSON; Butane must be translated before it is embedded")
}

pub fn read(
    name: &str,
    tree: &Node,
    strict: bool,
    last_check: &Check<'_>,
    warnings: &Warnings,
) -> Result<Config> {
    let problems = Problems::default();
    let config = read_and_validate(tree, &problems).with_context(|| name.to_owned())?;
    last_check(&config, &problems);
    let origin = Origin {
        name,
        tree: Some(tree),
        is_butane: false,
    };
    problems
        .conclude(&origin, strict, warnings)
        .map(|()| config)
}

/// Reads and validates the config. Fails only if the spec version is unknown, and reports every
/// other mistake to `problems`.
fn read_and_validate(tree: &Node, problems: &Problems) -> Result<Config> {
    let mut header = typed::version_only(tree);
    if header.ignition.version.is_none() {
        let section = tree.get("ignitionVersion").or(tree.get("ignition"));
        if let Some(kind) = lookalike::of_tree(tree).filter(|_| section.is_none()) {
            bail!(kind);
        }
        header = Config::from_json(tree.to_json());
    }
    let read = |major, minor| {
        let reader = Reader {
            major,
            minor,
            is_butane: false,
            problems,
        };
        reader.read(tree)
    };
    let version_text = header.ignition.version.as_deref().map(str::as_bytes);
    Ok(match (version::of(&header)?, version_text) {
        (Spec::V3(minor), _) => {
            let config = read(3, minor);
            validate::spec3::config(&At::top(&config, problems), minor);
            config
        }
        (Spec::Legacy, Some(&[b'2', b'.', digit, ..])) => {
            let config = read(2, digit - b'0');
            validate::spec2::config(&At::top(&config, problems), digit - b'0');
            config
        }
        (Spec::Legacy, _) => header,
    })
}
