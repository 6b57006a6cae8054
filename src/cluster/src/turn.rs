//! What a rollout asks of a machine besides new settings. `glowplug upgrade` fetches this itself,
//! because the `glowplug follow` that received the order may be too old to know of it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::protocol::Source;

pub const PATH: &str = "/v1/turn";

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Turn {
    /// The id of the `UpgradeOrder`, or `None` if an operator runs the upgrade by hand.
    pub order: Option<String>,
    /// Whether the rollout's plan told the operator that this machine would not reboot.
    pub forbids_reboot: bool,
    /// The Ignition config that an install would give the machine now, if that has changed.
    pub ignition: Option<String>,
    /// The config that the machine is believed to have. The machine prefers its own copy.
    pub previous_ignition: Option<String>,
    /// The machine's new network, if that has changed.
    pub network: Option<Network>,
    /// The OS release to move to, if that has changed.
    pub release: Option<OsRelease>,
    /// The container images that the machine needs after its turn.
    pub images: Vec<String>,
}

#[derive(Clone, PartialEq, Eq, Deserialize, Serialize)]
pub struct Network {
    /// The network as kernel arguments, such as `ip=` and `bond=`.
    pub arguments: String,
    /// The port that is meant where the arguments name none.
    pub boot_mac: Option<String>,
}

#[derive(Clone, PartialEq, Eq, Deserialize, Serialize)]
pub struct OsRelease {
    pub version: String,
    /// The paths of the updater's files in the server's cache. If there are none, the files come
    /// from the system's publisher.
    pub cached: Vec<String>,
}

/// What a machine may download while it waits for its turn.
#[derive(Clone, Deserialize, Serialize)]
pub struct Upcoming {
    pub step: i64,
    pub settings: String,
    pub glowplug: Source,
    pub cached: BTreeMap<String, Source>,
    pub images: Vec<String>,
}
