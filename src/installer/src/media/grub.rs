//! Generates the GRUB config that boots glowplug.

use anyhow::{Result, ensure};

use glowplug_base::sys::cmdline::{self, Parameter};
use glowplug_base::text;

pub fn config(kernel: &str, initrd: &str, arguments: &[Parameter]) -> Result<String> {
    let mut line = String::new();
    for (key, value) in arguments {
        let word = value
            .as_ref()
            .map_or(key.clone(), |value| format!("{key}={value}"));
        ensure!(
            cmdline::is_safe_for_grub(&word),
            "the kernel argument {}: {}",
            text::excerpt(key),
            cmdline::GRUB_UNSAFE_REASON
        );
        // GRUB removes these single quotes, and itself puts double quotes around an argument that
        // contains a space.
        line += &format!(" '{word}'");
    }
    let removed_quotes = 2 * line.split("' '").filter(|word| !word.contains(' ')).count();
    cmdline::check_length("BOOT_IMAGE=".len() + kernel.len() + line.len() - removed_quotes)?;
    Ok(format!(
        "echo Loading glowplug\nlinux {kernel}{line}\ninitrd {initrd}\nboot\n"
    ))
}
