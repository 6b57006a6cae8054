//! Checks user data for coreos-cloudinit, which is either a cloud-config or a script.

use anyhow::{Result, bail, ensure};

use glowplug_base::{text, yaml};

/// Checks the user data and returns the bytes to install. A byte-order mark is removed, because it
/// would hide the first line from coreos-cloudinit.
pub fn check(bytes: &[u8]) -> Result<&[u8]> {
    let text = text::decode(bytes)?;
    super::lookalike::refuse_error_page(text)?;
    let first_line = text.split('\n').next().unwrap_or_default();
    if first_line.starts_with("#!") {
        ensure!(
            !first_line.ends_with('\r'),
            "it is a script with CRLF line ends, which cannot run; save it with LF"
        );
    } else if first_line.trim_end() == "#cloud-config" {
        yaml::parse(text)?;
    } else {
        bail!("its first line is neither #cloud-config nor #!; pass an Ignition config with -i");
    }
    Ok(text.as_bytes())
}
