//! What each release of Fedora CoreOS can read.

use anyhow::{Result, bail, ensure};
use tracing::warn;

use glowplug_base::text;
use glowplug_ignition::Config;
use glowplug_ignition::version::{self, Spec};

use super::version::{NAME, Version};
use crate::os::ignition_config::path_in_usr;

/// Fedora's number and a build's date.
type Build = (u32, u32);

/// For each minor version of spec 3: the first build that may read it, and the first that is known to.
const FIRST_BUILDS: [(u8, Build, Build); 4] = [
    (3, (34, 0), (34, 20210725)),
    (4, (37, 20230303), (37, 20230303)),
    (5, (41, 0), (42, 0)),
    (6, (43, 0), (44, 0)),
];

/// Fails if that release's first boot is sure to fail on the config.
pub fn check_config(release: &str, config: &Config) -> Result<()> {
    match version::of(config) {
        Ok(Spec::Legacy) if *config != Config::default() => {
            bail!("it is of spec 1 or 2, which {NAME} never reads; write it in spec 3")
        }
        Ok(Spec::V3(minor)) => check_spec(release, minor)?,
        _ => {}
    }
    if let Some(path) = path_in_usr(config, "/usr/local") {
        bail!(
            "{} lies in {NAME}'s read-only /usr; use /usr/local, /opt or /etc",
            text::excerpt(path)
        );
    }
    let is_made = |label: &str| {
        let mut partitions = config
            .storage
            .disks
            .iter()
            .flat_map(|disk| &disk.partitions);
        partitions.any(|own| own.label.as_deref() == Some(label))
    };
    for device in config.storage.filesystems.iter().map(|own| &own.device) {
        let is_flatcars =
            |label: &&str| device.ends_with(&format!("label/{label}")) && !is_made(label);
        if let Some(label) = ["OEM", "ROOT"].into_iter().find(is_flatcars) {
            bail!(
                "{label} is a partition of Flatcar's, for which {NAME}'s first boot would wait in vain; leave it out"
            );
        }
    }
    ensure!(
        !config.resources().any(|own| own.url().starts_with("oem:")),
        "an oem: URL is Flatcar's, and {NAME} has no such partition; embed the file"
    );
    Ok(())
}

fn check_spec(release: &str, minor: u8) -> Result<()> {
    let Some(build) = Version::parse(release).map(|own| (own.fedora, own.date)) else {
        return Ok(());
    };
    let known = FIRST_BUILDS.iter().filter(|(.., sure)| *sure <= build);
    let newest = known.map(|(minor, ..)| *minor).max().unwrap_or(0);
    let way_out = format!("use 3.{newest}.0 or older, or a newer release");
    match FIRST_BUILDS.iter().find(|(own, ..)| *own == minor) {
        Some((_, first, _)) if build < *first => {
            bail!("it is of spec 3.{minor}.0, which is too new for {NAME} {release}; {way_out}")
        }
        Some((.., sure)) if build < *sure => {
            warn!(
                "{NAME} {release} may not read spec 3.{minor}.0; if its first boot stops, {way_out}"
            )
        }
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
            let reads = |spec| check_config(release, &Config::of_version(spec)).is_ok();
            assert!(reads(read) && !reads(unread), "{release}");
        }
        check_config("", &Config::default()).unwrap();
    }
}
