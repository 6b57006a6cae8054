//! Checks an Ignition config against what each Fedora CoreOS release supports.

use std::sync::LazyLock;

use anyhow::{Result, bail, ensure};

use glowplug_base::text;
use glowplug_base::warnings::Warnings;
use glowplug_cluster::kube;
use glowplug_ignition::Config;
use glowplug_ignition::version::{self, Spec};

use super::version::{NAME, Version};
use crate::os::containerd;
use crate::os::ignition_config::path_in_usr;

/// A Fedora release number and a build date.
type Build = (u32, u32);

/// Each row holds a minor version of spec 3, the first build that may support it, and the first
/// build that is known to support it.
const FIRST_BUILDS: [(u8, Build, Build); 4] = [
    (3, (34, 0), (34, 20210725)),
    (4, (37, 20230303), (37, 20230303)),
    (5, (41, 0), (42, 0)),
    (6, (43, 0), (44, 0)),
];
static CONTAINERD: LazyLock<Option<containerd::Versions>> =
    LazyLock::new(|| containerd::Versions::parse(include_str!("provides.yaml")));

pub fn containerd(release: &str) -> Option<kube::version::Version> {
    CONTAINERD.as_ref()?.of(Version::parse(release)?.fedora)
}

/// Fails if the release's first boot is certain to fail on the config.
pub fn check_config(release: &str, config: &Config, warnings: &Warnings) -> Result<()> {
    match version::of(config) {
        Ok(Spec::Legacy) if *config != Config::default() => {
            bail!("it uses spec 1 or 2, which {NAME} never reads; write it in spec 3")
        }
        Ok(Spec::V3(minor)) => check_spec(release, minor, warnings)?,
        _ => {}
    }
    if let Some(path) = path_in_usr(config, "/usr/local") {
        bail!(
            "{} is in {NAME}'s read-only /usr; use /usr/local, /opt or /etc",
            text::excerpt(path)
        );
    }
    let is_made = |label: &str| {
        let mut partitions = config
            .storage
            .disks
            .iter()
            .flat_map(|disk| &disk.partitions);
        partitions.any(|partition| partition.label.as_deref() == Some(label))
    };
    for device in config
        .storage
        .filesystems
        .iter()
        .map(|filesystem| &filesystem.device)
    {
        let is_flatcars =
            |label: &&str| device.ends_with(&format!("label/{label}")) && !is_made(label);
        if let Some(label) = ["OEM", "ROOT"].into_iter().find(is_flatcars) {
            bail!(
                "{label} is a partition that only Flatcar has, so {NAME}'s first boot would fail waiting for it; remove it from the config"
            );
        }
    }
    ensure!(
        !config
            .resources()
            .any(|resource| resource.url().starts_with("oem:")),
        "an oem: URL works only on Flatcar, because {NAME} has no OEM partition; embed the file"
    );
    Ok(())
}

fn check_spec(release: &str, minor: u8, warnings: &Warnings) -> Result<()> {
    let Some(build) = Version::parse(release).map(|version| (version.fedora, version.date)) else {
        return Ok(());
    };
    let known = FIRST_BUILDS
        .iter()
        .filter(|(.., first_certain)| *first_certain <= build);
    let newest = known.map(|(minor, ..)| *minor).max().unwrap_or(0);
    let advice = format!("use 3.{newest}.0 or older, or a newer release");
    match FIRST_BUILDS
        .iter()
        .find(|(row_minor, ..)| *row_minor == minor)
    {
        Some((_, first, _)) if build < *first => {
            bail!("it uses spec 3.{minor}.0, which is too new for {NAME} {release}; {advice}")
        }
        Some((.., first_certain)) if build < *first_certain => warnings.add(format_args!(
            "{NAME} {release} may not read spec 3.{minor}.0; if its first boot stops, {advice}"
        )),
        _ => {}
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_spec_is_refused_only_for_a_release_that_cannot_read_it() {
        for (release, read, unread) in [
            ("37.20230218.3.0", "3.3.0", "3.4.0"),
            ("37.20230303.3.0", "3.4.0", "3.5.0"),
            ("42.20250410.3.2", "3.5.0", "3.6.0"),
            ("44.20260707.3.1", "3.6.0", "2.3.0"),
            ("", "3.6.0", "2.2.0"),
        ] {
            let reads = |spec| {
                check_config(release, &Config::of_version(spec), &Warnings::default()).is_ok()
            };
            assert!(reads(read) && !reads(unread), "{release}");
        }
        check_config("", &Config::default(), &Warnings::default()).unwrap();
    }
}
