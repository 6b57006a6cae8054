//! Translates Butane into Ignition. The entry point is `translate`, which reads only files under
//! `--files-dir`.

mod boot_device;
mod checks;
mod grub;
mod local;
mod mount_units;
mod trees;

use std::path::Path;

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};

use glowplug_base::text;
use glowplug_base::warnings::Warnings;
use glowplug_base::yaml::{Content, Node};

use super::model::{Config, Json, Part, Partition, Section};
use super::problems::{At, Check, Origin, Problems};
use super::typed::Reader;
use super::{lookalike, merge, validate};

/// Each row holds a Butane variant, its version, and the minor version of Ignition spec 3 that it
/// translates to.
const VERSIONS: [(&str, &str, u8); 10] = [
    ("flatcar", "1.0.0", 3),
    ("flatcar", "1.1.0", 4),
    ("fcos", "1.0.0", 0),
    ("fcos", "1.1.0", 1),
    ("fcos", "1.2.0", 2),
    ("fcos", "1.3.0", 2),
    ("fcos", "1.4.0", 3),
    ("fcos", "1.5.0", 4),
    ("fcos", "1.6.0", 5),
    ("fcos", "1.7.0", 6),
];

fn header(name: &str, tree: &Node) -> Result<(&'static str, &'static str, u8)> {
    const SUPPORTED_VERSIONS: &str = "use flatcar 1.0.0 or 1.1.0, or fcos 1.0.0 to 1.7.0";
    let scalar_at = |key: &str| match tree.get(key)? {
        Node {
            line,
            content: Content::Scalar { text, .. },
        } => Some((*line, text.as_str())),
        _ => None,
    };
    match (scalar_at("variant"), scalar_at("version")) {
        (Some((_, variant)), Some((line, version))) => {
            let known = VERSIONS
                .iter()
                .find(|known| (known.0, known.1) == (variant, version));
            let (variant, version) = (text::excerpt(variant), text::excerpt(version));
            known.copied().with_context(|| {
                format!(
                    "{name}, line {line}: the Butane variant {variant:?} of version {version:?} \
                 is unknown; {SUPPORTED_VERSIONS}"
                )
            })
        }
        (None, None)
            if tree
                .get("ignition")
                .is_some_and(|ignition| ignition.get("version").is_some()) =>
        {
            bail!(
                "{name}: it is an Ignition config in YAML, which Ignition cannot read; write it as JSON or as Butane"
            )
        }
        (None, None) if let Some(kind) = lookalike::of_tree(tree) => bail!("{name}: {kind}"),
        (None, None)
            if ["storage", "systemd", "passwd"]
                .iter()
                .any(|key| tree.get(key).is_some()) =>
        {
            bail!(
                "{name}: it is a Container Linux Config, or Butane that lacks a variant or a version; {SUPPORTED_VERSIONS}"
            )
        }
        _ => bail!(
            "{name}: it is not Ignition JSON, and as Butane it lacks a variant or a version; {SUPPORTED_VERSIONS}"
        ),
    }
}

pub fn translate(
    name: &str,
    tree: &Node,
    files_dir: Option<&Path>,
    note: Option<&dyn Fn(&Path)>,
    strict: bool,
    last_check: &Check<'_>,
    warnings: &Warnings,
) -> Result<Config> {
    let (variant, version, minor) = header(name, tree)?;
    let problems = Problems::default();
    let mut written = Reader {
        major: 3,
        minor,
        is_butane: true,
        problems: &problems,
    }
    .read(tree);
    if variant != "fcos" || version < "1.3.0" {
        drop_fcos_only_keys(&mut written, &problems);
    }
    let top = At::top(&written, &problems);
    checks::run(&top, variant, minor);

    // Generated entries go after the user's entries, so that list indexes in error messages still
    // match the source file.
    let files = local::Files {
        folder: files_dir,
        note: note.unwrap_or(&|_| ()),
        may_compress: minor > 0,
    };
    let mut config = files.embed_all(&top);
    trees::add(&files, &top, &mut config.storage);
    mount_units::add(&top, &mut config.systemd.units);
    config.ignition.version = Some(format!("3.{minor}.0"));
    // Butane's output lists the entries from `boot_device` and `grub` first. The checks get a copy
    // that has those entries last, so that list indexes still match the source file.
    let expanded = merge_over_shorthands(&top, &config, minor);
    if let Some(expanded) = &expanded {
        config = merge::merge(config, vec![expanded.clone()]);
    }
    validate::spec3::config(&At::top(&config, &problems), minor);
    last_check(&config, &problems);
    let origin = Origin {
        name,
        tree: Some(tree),
        is_butane: true,
    };
    problems.conclude(&origin, strict, warnings)?;
    let mut json = expanded.unwrap_or(config).to_json();
    tidy(&mut json);
    Ok(Config::from_json(json))
}

fn drop_fcos_only_keys(written: &mut Config, problems: &Problems) {
    const UNKNOWN: &str = "unknown key in this variant; only fcos has it, from 1.3.0 on";
    let top = At::top(written, problems);
    top.warn_if(top.has(Config::boot_device), Config::boot_device, UNKNOWN);
    top.warn_if(top.has(Config::grub), Config::grub, UNKNOWN);
    written.remove(Config::boot_device);
    written.remove(Config::grub);
}

/// Merges `config` over the expansions of `boot_device` and `grub`. Returns `None` if neither key
/// is set, or if the config has errors.
fn merge_over_shorthands(top: &At<'_, Config>, config: &Config, minor: u8) -> Option<Config> {
    boot_device::check(&top.get(Config::boot_device), minor);
    grub::check(&top.get(Config::grub));
    if top.has_errors() || !(top.has(Config::boot_device) || top.has(Config::grub)) {
        return None;
    }
    let children = vec![boot_device::expand(&top.boot_device), config.clone()];
    Some(merge::merge(grub::expand(&top.grub), children))
}

/// Makes the JSON match Butane's output, which has sorted keys and no empty lists or objects.
fn tidy(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(tidy),
        Value::Object(fields) => {
            fields.values_mut().for_each(tidy);
            fields.retain(|key, value| {
                !(value.is_null()
                    || *value == json!([])
                    || *value == json!({})
                    || (key == Partition::number.name.json && *value == 0))
            });
            fields.sort_keys();
        }
        _ => {}
    }
}
