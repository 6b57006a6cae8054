//! The names of glowplug's kernel arguments: the install's options, and a few of PID 1's own.

use anyhow::{Result, bail};

use glowplug_base::text;

use crate::install::overrides::COMMAND;

const BOOT_KEYS: [&str; 7] = [
    "after",
    "inventory",
    "log",
    "medium",
    "ntp",
    "server",
    "wipe",
];

/// Returns the option that a key names, if the key starts with `glowplug.`. As in the kernel, `_`
/// is the same as `-`.
pub fn option_name(key: &str) -> Option<String> {
    Some(
        key.to_lowercase()
            .strip_prefix("glowplug.")?
            .replace('_', "-"),
    )
}

pub fn option_names() -> impl Iterator<Item = &'static str> {
    COMMAND
        .get_arguments()
        .filter_map(clap::Arg::get_long)
        .chain(BOOT_KEYS)
}

/// Whether the option takes a value. Fails if there is no such option.
pub fn takes_value(key: &str, name: &str) -> Result<bool> {
    if BOOT_KEYS.contains(&name) {
        return Ok(true);
    }
    if let Some(option) = COMMAND
        .get_arguments()
        .find(|option| option.get_long() == Some(name))
    {
        return Ok(option.get_action().takes_values());
    }
    let hint = text::closest(name, option_names()).map_or(
        "see docs/reference/kernel-arguments.md".to_owned(),
        |known| format!("did you mean glowplug.{known}?"),
    );
    bail!("unknown kernel argument {}; {hint}", text::excerpt(key))
}
