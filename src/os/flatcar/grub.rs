//! Kernel arguments for the installed system, as lines for OEM's grub.cfg.

use anyhow::{Result, ensure};

use crate::sys::cmdline::{self, GRUB_CHANGES, passes_grub};
use crate::text;

pub const CONFIG_PATH: &str = "/grub.cfg";

/// Whether the kernel would see all of them, beside Flatcar's own.
pub fn fits(always: &[String], first_boot_only: &[String]) -> bool {
    const OWN_BYTES: usize = 500;
    let all = always.iter().chain(first_boot_only);
    cmdline::check_length(OWN_BYTES + all.map(|it| it.len() + 1).sum::<usize>()).is_ok()
}

/// `first_boot_only` is for what Ignition needs before the system has its own network units.
pub fn lines(always: &[String], first_boot_only: &[String]) -> Result<String> {
    let mut text = String::new();
    if !always.is_empty() {
        text += &format!("{}\n", append(always)?);
    }
    if !first_boot_only.is_empty() {
        text += &format!(
            "if [ -f \"($root)/flatcar/first_boot\" ]; then\n    {}\nfi\n",
            append(first_boot_only)?
        );
    }
    Ok(text)
}

/// The image's own file, with `lines` after it.
pub fn appended(present: &[u8], lines: &str) -> Vec<u8> {
    let is_open = present.last().is_some_and(|&last| last != b'\n');
    [present, if is_open { b"\n" } else { b"" }, lines.as_bytes()].concat()
}

fn append(arguments: &[String]) -> Result<String> {
    let joined = arguments.join(" ");
    ensure!(
        passes_grub(&joined),
        "--kernel-arg {:?}: {GRUB_CHANGES}",
        text::excerpt(&joined)
    );
    Ok(format!(
        "set linux_append=\"$linux_append {}\"",
        joined.replace('$', "\\$")
    ))
}
