//! Reads Ignition JSON of any spec.

use anyhow::{Context, Result, bail, ensure};

use glowplug_base::text;
use glowplug_base::yaml::{self, Node};

use super::model::{Config, Part};
use super::problems::{At, Check, Origin, Problems};
use super::typed::{self, Reader};
use super::version::{self, Spec};
use super::{lookalike, validate};

/// Reads what Ignition would take for a config, unchecked and with nothing dropped.
pub fn parse(bytes: &[u8]) -> Result<Config> {
    let text = text::decode(bytes)?;
    lookalike::refuse_error_page(text)?;
    let tree = yaml::parse_json(text).context("it is not valid Ignition JSON")?;
    let config = Config::from_json(tree.to_json());
    version::of(&config)?;
    Ok(config)
}

/// The tree of a config that another refers to, if Ignition can read it.
pub fn child_tree(bytes: &[u8]) -> Result<Node> {
    let source = text::decode(bytes)?;
    lookalike::refuse_by_start(source)?;
    ensure!(
        source.len() == bytes.len(),
        "it starts with a byte-order mark, on which Ignition fails"
    );
    yaml::parse_json(source)
        .context("it is not Ignition JSON; Butane must be translated before it is embedded")
}

pub fn read(name: &str, tree: &Node, strict: bool, last_check: &Check<'_>) -> Result<Config> {
    let problems = Problems::default();
    let config = checked(tree, &problems).with_context(|| name.to_owned())?;
    last_check(&config, &problems);
    let origin = Origin {
        name,
        tree: Some(tree),
        is_butane: false,
    };
    problems.conclude(&origin, strict).map(|()| config)
}

/// Fails only if the spec is unknown. All else goes to `problems`.
fn checked(tree: &Node, problems: &Problems) -> Result<Config> {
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
    let written = header.ignition.version.as_deref().map(str::as_bytes);
    Ok(match (version::of(&header)?, written) {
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
