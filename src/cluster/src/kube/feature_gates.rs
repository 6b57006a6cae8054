//! The feature gates of one kubelet version. The kubelet refuses to start with an unknown gate, or
//! with a different value for a locked gate.

use anyhow::{Result, bail, ensure};

use glowplug_base::text;

pub const VERSION: &str = "v1.34.3";
/// Each word is `NAME`, or `NAME=VALUE` for a locked gate. The list is valid only for `VERSION`,
/// because even a patch release may change it.
const GATES: &str = include_str!("feature_gates.txt");

pub fn check(name: &str, is_on: bool) -> Result<()> {
    let gates = || {
        GATES
            .split_whitespace()
            .map(|gate| gate.split_once('=').unwrap_or((gate, "")))
    };
    let Some((_, locked_value)) = gates().find(|(known, _)| *known == name) else {
        let hint = text::closest(name, gates().map(|(known, _)| known));
        bail!(
            "kubelet {VERSION} has no such feature gate, and would refuse to start; {}",
            hint.map_or("leave it out".to_owned(), |known| format!(
                "did you mean {known}?"
            ))
        );
    };
    ensure!(
        locked_value.parse() != Ok(!is_on),
        "kubelet {VERSION} has this feature gate locked to {locked_value}, and would refuse to start; leave it out"
    );
    Ok(())
}
