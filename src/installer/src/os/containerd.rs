//! Checks that a release's containerd can run a node's version of Kubernetes.

use anyhow::{Context, Result};
use serde::Deserialize;

use glowplug_base::yaml;
use glowplug_cluster::kube::containerd;
use glowplug_cluster::kube::version::Version;
use glowplug_ignition::Config;

use super::system::System;

/// The containerd of each range of a system's releases, from its `provides.yaml`.
#[derive(Deserialize)]
pub(super) struct Versions {
    containerd: Vec<Row>,
}

#[derive(Deserialize)]
struct Row {
    from: u32,
    version: String,
}

impl Versions {
    /// Returns `None` if the text is not a valid `provides.yaml`.
    pub fn parse(provides: &str) -> Option<Self> {
        serde_json::from_value(yaml::parse(provides).ok()?.to_json()).ok()
    }

    /// Returns the containerd of the release whose version starts with this number.
    pub fn of(&self, release: u32) -> Option<Version> {
        let row = self.containerd.iter().rfind(|row| row.from <= release)?;
        row.version.parse().ok()
    }
}

/// Fails if the kubelet is certain not to start on this release. `config` is the installed system's
/// config. Nothing is refused for a version such as `current`, whose containerd is not known.
pub fn check(system: &dyn System, release: &str, config: &Config, kubernetes: &str) -> Result<()> {
    let Some(shipped) = system.containerd(release).filter(|_| !replaces_it(config)) else {
        return Ok(());
    };
    containerd::check(
        kubernetes.parse().context("kubernetes_version")?,
        shipped,
        &format!("{} {release}", system.name()),
        "choose a newer os_version",
    )
}

/// Returns the program of each command that the config gives containerd's unit.
pub fn programs_in(config: &Config) -> impl Iterator<Item = &str> {
    let texts = config
        .unit("containerd.service")
        .into_iter()
        .flat_map(|unit| {
            let dropins = unit.dropins.iter().map(|dropin| &dropin.contents);
            dropins.chain([&unit.contents])
        });
    let commands = (texts.flat_map(|text| text.lines()))
        .filter_map(|line| line.trim().strip_prefix("ExecStart="));
    commands.filter_map(|command| command.split_whitespace().next())
}

/// Whether the config brings its own containerd, as a system extension or with its own command.
fn replaces_it(config: &Config) -> bool {
    let mut nodes = config.storage.files.iter().chain(&config.storage.links);
    nodes.any(|node| node.path.starts_with("/etc/extensions/containerd"))
        || programs_in(config).any(|program| program != "/usr/bin/containerd")
}
