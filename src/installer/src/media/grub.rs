//! The config by which GRUB starts glowplug.

use anyhow::{Result, ensure};

use glowplug_base::sys::cmdline::{self, Parameter};
use glowplug_base::text;

pub fn config(kernel: &str, initrd: &str, arguments: &[Parameter]) -> Result<String> {
    let mut line = String::new();
    for (key, value) in arguments {
        let word = value
            .as_ref()
            .map_or(key.clone(), |it| format!("{key}={it}"));
        ensure!(
            cmdline::passes_grub(&word),
            "the kernel argument {}: {}",
            text::excerpt(key),
            cmdline::GRUB_CHANGES
        );
        // GRUB itself puts double quotes around a word that has a space.
        line += &format!(" '{word}'");
    }
    let spared_quotes = 2 * line.split("' '").filter(|it| !it.contains(' ')).count();
    cmdline::check_length("BOOT_IMAGE=".len() + kernel.len() + line.len() - spared_quotes)?;
    Ok(format!(
        "echo Loading glowplug\nlinux {kernel}{line}\ninitrd {initrd}\nboot\n"
    ))
}
