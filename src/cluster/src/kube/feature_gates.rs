//! The feature gates of one kubelet. It stops on any other, and on a change to a locked one.

use anyhow::{Result, bail, ensure};

use glowplug_base::text;

pub const VERSION: &str = "v1.34.3";
/// `NAME`, or `NAME=VALUE` for one that is locked. Even a patch release may differ.
const GATES: &str = include_str!("feature_gates.txt");

pub fn check(name: &str, is_on: bool) -> Result<()> {
    let gates = || {
        GATES
            .split_whitespace()
            .map(|gate| gate.split_once('=').unwrap_or((gate, "")))
    };
    let Some((_, lock)) = gates().find(|(known, _)| *known == name) else {
        let hint = text::closest(name, gates().map(|(known, _)| known));
        bail!(
            "kubelet {VERSION} has no such feature gate, and stops on it; {}",
            hint.map_or("leave it out".to_owned(), |known| format!(
                "did you mean {known}?"
            ))
        );
    };
    ensure!(
        lock.parse() != Ok(!is_on),
        "kubelet {VERSION} has this feature gate locked to {lock}, and stops on a change; leave it out"
    );
    Ok(())
}
