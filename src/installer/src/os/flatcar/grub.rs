//! Kernel arguments for the installed system, as lines for OEM's grub.cfg.

use anyhow::Result;

use glowplug_base::sys::cmdline;

use crate::os::grub_variables::IF_FIRST_BOOT;

pub const CONFIG_PATH: &str = "/grub.cfg";

/// `first_boot_only` holds the arguments that Ignition needs before the system has network units.
pub fn lines(always: &[String], first_boot_only: &[String]) -> Result<String> {
    let mut text = String::new();
    if !always.is_empty() {
        text += &format!("{}\n", append(always)?);
    }
    if !first_boot_only.is_empty() {
        text += &format!("{IF_FIRST_BOOT}\n    {}\nfi\n", append(first_boot_only)?);
    }
    Ok(text)
}

fn append(arguments: &[String]) -> Result<String> {
    let quoted = cmdline::in_grub_quotes(arguments)?;
    Ok(format!("set linux_append=\"$linux_append {quoted}\""))
}
