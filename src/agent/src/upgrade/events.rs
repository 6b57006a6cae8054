//! How `glowplug upgrade` reports to the `glowplug follow` that started it.
//!
//! `follow` sets an environment variable, and the child then prints one JSON event per line on
//! standard output. The two may be of different releases. A child that does not know the variable
//! ignores it, where it would reject a flag, and `follow` skips any line that is not a known event.

use serde::{Deserialize, Serialize};

pub const VARIABLE: &str = "GLOWPLUG_UPGRADE_EVENTS";
/// The value of `VARIABLE` that asks for events.
pub const FORMAT: &str = "json";

#[derive(Clone, Debug, Deserialize, Serialize, PartialEq, Eq)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum UpgradeEvent {
    /// What the upgrade is doing now.
    Progress {
        message: String,
    },
    Succeeded {
        message: String,
    },
    Failed {
        message: String,
    },
}

/// Whether this process's parent asked for events.
pub fn are_requested() -> bool {
    std::env::var_os(VARIABLE).is_some_and(|format| format == FORMAT)
}
