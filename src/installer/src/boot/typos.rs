//! Finds mistyped kernel arguments that were meant for glowplug. The kernel ignores arguments that
//! it does not know, so a typo in one that protects data would get that data erased.

use anyhow::{Result, bail, ensure};
use tracing::warn;

use glowplug_base::sys::cmdline::Parameter;
use glowplug_base::text;

use super::option_names::{option_name, option_names, takes_value};
use crate::disk::selector::Selector;

/// Endings that only glowplug's arguments have.
const DISTINCTIVE_NAMES: [&str; 5] = [
    "keep-number",
    "keep-partition",
    "keep-partitions",
    "if-installed",
    "exclude-majors",
];
const USUAL_SWITCHES: [&str; 9] = [
    "quiet",
    "splash",
    "rhgb",
    "debug",
    "ro",
    "rw",
    "nomodeset",
    "nosmt",
    "noapic",
];

pub fn check(words: &[Parameter]) -> Result<()> {
    for (index, (key, value)) in words.iter().enumerate() {
        let value = value.as_deref();
        match option_name(key) {
            Some(name) => {
                value.map_or(Ok(()), |value| check_value(&name, value))?;
                words
                    .get(index + 1)
                    .map_or(Ok(()), |next| check_next(&name, next))?;
            }
            None => check_foreign_key(key)?,
        }
        let swallowed = value
            .into_iter()
            .flat_map(|value| value.split([' ', ',', ';']).skip(1));
        for name in swallowed.filter_map(|piece| option_name(piece.split('=').next()?)) {
            ensure!(
                option_names().all(|known| known != name),
                "glowplug.{name} has become part of the kernel argument {}; close any quote, and put a space between them",
                text::excerpt(key)
            );
        }
    }
    Ok(())
}

/// Fails if the key looks like one of glowplug's but names no option.
pub fn check_name(key: &str) -> Result<()> {
    match option_name(key) {
        Some(name) => takes_value(key, &name).map(drop),
        None => check_foreign_key(key),
    }
}

fn check_foreign_key(key: &str) -> Result<()> {
    let normalised = key.to_lowercase().replace('_', "-");
    ensure!(
        !normalised.starts_with("coreos.inst.save-part"),
        "the kernel argument {} keeps nothing without coreos.inst.install_dev; write glowplug.keep-partition=LABEL",
        text::excerpt(key)
    );
    let resembles_glowplug = |prefix: &str| {
        prefix.ends_with("glowplug")
            || (prefix.len() < 16 && strsim::damerau_levenshtein(prefix, "glowplug") <= 2)
    };
    let has_prefix = |name: &&str| {
        normalised.strip_suffix(name).is_some_and(|prefix| {
            resembles_glowplug(prefix.trim_end_matches(['.', '-', ':', ',', '/']))
        })
    };
    let meant = option_names()
        .find(has_prefix)
        .or(DISTINCTIVE_NAMES
            .into_iter()
            .find(|name| normalised.ends_with(name)))
        .or(Some("dry-run").filter(|&name| normalised.trim_start_matches('-') == name))
        .or(normalised
            .split_once('.')
            .filter(|(prefix, _)| resembles_glowplug(prefix))
            .map(|(_, name)| name));
    match meant.and_then(|name| text::closest(name, option_names())) {
        Some(name) => bail!(
            "unknown kernel argument {}; did you mean glowplug.{name}?",
            text::excerpt(key)
        ),
        None => Ok(()),
    }
}

fn check_value(name: &str, value: &str) -> Result<()> {
    // An unset iPXE variable leaves an empty value.
    ensure!(
        !(value.trim().is_empty()
            && matches!(
                name,
                "keep-partition" | "disk" | "root-mirror" | "include-majors" | "exclude-majors"
            )),
        "the kernel argument glowplug.{name} is empty; give it a value, or leave it out"
    );
    let is_unexpanded = value.starts_with(['\'', '‘', '“']) || value.contains("${");
    ensure!(
        name != "keep-partition" || !is_unexpanded,
        "glowplug.{name}={} would match no label: the kernel knows only straight double quotes, and no variables",
        text::excerpt(value)
    );
    Ok(())
}

/// Fails if the next argument looks like the rest of this one's value. A value with several parts
/// is split at a space, or at a comma in a YAML list.
fn check_next(name: &str, (key, value): &Parameter) -> Result<()> {
    let next = value
        .as_ref()
        .map_or(key.clone(), |value| format!("{key}={value}"));
    let is_rest = match name {
        "disk" | "root-mirror" => Selector::is_selector(&next) && Selector::parse(&next).is_ok(),
        "include-majors" | "exclude-majors" => next.parse::<u32>().is_ok(),
        _ => false,
    };
    let shown = text::excerpt(&next);
    ensure!(
        !is_rest,
        "{shown} is cut off from glowplug.{name}; join them with a comma alone, inside quotes in YAML"
    );
    if name == "keep-partition"
        && !next.contains(['=', '.'])
        && !USUAL_SWITCHES.contains(&next.as_str())
    {
        warn!(
            "{shown} is treated as a kernel argument; if it is a label to keep, write glowplug.{name}={shown}"
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use glowplug_base::sys::cmdline::split;

    #[test]
    fn a_protection_that_would_be_ignored_is_refused() {
        for (line, cause) in [
            (
                "glowplg.keep-partition=data",
                "did you mean glowplug.keep-partition?",
            ),
            (
                "glowpulg.keep-partiton=data",
                "did you mean glowplug.keep-partition?",
            ),
            ("glowplug_dry_run", "did you mean glowplug.dry-run?"),
            ("rd.glowplug.disk=/dev/sdb", "did you mean glowplug.disk?"),
            (
                "--keep-partition=data",
                "did you mean glowplug.keep-partition?",
            ),
            (
                "flatcar.if-installed=keep",
                "did you mean glowplug.if-installed?",
            ),
            ("quiet,glowplug.dry-run", "did you mean glowplug.dry-run?"),
            ("coreos.inst.save_partlabel=data", "keeps nothing"),
            (
                "console=ttyS0,glowplug.keep-partition=data",
                "part of the kernel argument console",
            ),
            ("a=\"b glowplug.if-installed=keep", "close any quote"),
            ("glowplug.keep-partition=", "is empty"),
            ("glowplug.keep-partition='data'", "double quotes"),
            ("glowplug.disk=transport=nvme size<1T", "size<1T is cut off"),
            ("glowplug.exclude-majors=8 259", "259 is cut off"),
        ] {
            let error = check(&split(line)).expect_err(line).to_string();
            assert!(error.contains(cause), "{error}");
        }
    }

    #[test]
    fn other_programs_arguments_pass() {
        let line = "glowplug-vmlinuz BOOT_IMAGE=/glowplug.efi initrd=a,glowplug.gz pciehp.disk=1 hotplug.timeout=1 rd.timeout=9 \
                    glowplug.ntp=a,glowplug.example.com glowplug.disk=/dev/sda console=ttyS0 glowplug.keep-partition=a quiet";
        check(&split(line)).unwrap();
    }
}
