//! The Ignition specs, kernels and drivers of each Flatcar release, taken from the release tags of
//! flatcar/scripts.

use std::sync::LazyLock;

use anyhow::{Result, bail, ensure};

use glowplug_base::warnings::Warnings;
use glowplug_cluster::kube::version::Version;
use glowplug_ignition::model::{Config, Luks};
use glowplug_ignition::version::{self, Spec};

use crate::net::plan::Uplink;
use crate::os::containerd;
use crate::os::ignition_config::path_in_usr;

/// The newest release that these tables cover. Nothing is refused for a later release.
const NEWEST_KNOWN: u32 = 4790;
/// Each row holds the last release of a range, and the newest Ignition spec that the range
/// supports.
const NEWEST_SPEC: [(u32, Spec); 4] = [
    (3184, Spec::Legacy),
    (3534, Spec::V3(3)),
    (4151, Spec::V3(4)),
    (NEWEST_KNOWN, Spec::V3(5)),
];
/// The first release with each kernel.
const KERNELS: [(u32, (u32, u32)); 5] = [
    (0, (5, 10)),
    (3115, (5, 15)),
    (3619, (6, 1)),
    (3850, (6, 6)),
    (4344, (6, 12)),
];
/// The storage drivers that Debian's kernel has and that no Flatcar release has.
const ABSENT_DRIVERS: [&str; 3] = ["vmd", "pm80xx", "hisi_sas"];
static CONTAINERD: LazyLock<Option<containerd::Versions>> =
    LazyLock::new(|| containerd::Versions::parse(include_str!("provides.yaml")));

/// Parses a version's three numbers. An LTS folder such as `current-2024` counts as that stream's
/// newest release.
fn numbers(version: &str) -> Option<[u32; 3]> {
    let mut parts = version.split(['.', '+']).map(|part| part.parse().ok());
    match version {
        "current-2022" => Some([3033, 3, u32::MAX]),
        "current-2023" => Some([3510, 3, u32::MAX]),
        "current-2024" => Some([4081, 3, u32::MAX]),
        _ => Some([parts.next()??, parts.next()??, parts.next()??]),
    }
}

/// Fails if the release's first boot is certain to fail on the config. Without this check, the
/// failure would show only after the disk has been erased.
pub fn check_config(
    version: &str,
    config: &Config,
    uplink: Uplink,
    warnings: &Warnings,
) -> Result<()> {
    let major = numbers(version).map(|[major, ..]| major);
    if let Some((_, newest)) = NEWEST_SPEC
        .into_iter()
        .find(|&(last, _)| major.is_some_and(|major| major <= last))
        && let Ok(spec @ Spec::V3(minor)) = version::of(config)
        && spec > newest
    {
        let newest = if let Spec::V3(newest) = newest {
            format!("3.{newest}.0")
        } else {
            "2.3.0".to_owned()
        };
        bail!(
            "it uses spec 3.{minor}.0, which is too new for Flatcar {version}; use {newest} or older, or a newer Flatcar"
        );
    }
    if let Some(path) = path_in_usr(config, "/usr/share/oem") {
        let cause = format!(
            "{} is in Flatcar's read-only /usr; use /opt or /etc",
            glowplug_base::text::excerpt(path)
        );
        ensure!(major.is_none_or(|major| major > NEWEST_KNOWN), cause);
        warnings.add(format_args!("the Ignition config: {cause}"));
    }
    if uplink == Uplink::Lacp
        && major.is_none_or(|major| major <= NEWEST_KNOWN)
        && needs_network(config)
    {
        warnings.add(format_args!(
            "the Ignition config needs the network at the first boot, when Flatcar up to {NEWEST_KNOWN} \
             has no bond; let the switch fall back to a single port, or embed what it fetches"));
    }
    if uplink == Uplink::Vlan && needs_network(config) {
        const CAUSE: &str =
            "it needs the network at the first boot, and the machine has only a VLAN";
        ensure!(
            major.is_none_or(|major| major > NEWEST_KNOWN),
            "{CAUSE}, which Flatcar {version} does not set up before Ignition runs; embed what it fetches"
        );
        warnings.add(format_args!(
            "the Ignition config: {CAUSE}, which Flatcar up to {NEWEST_KNOWN} ignores; embed files if it hangs"));
    }
    Ok(())
}

/// Whether the release converts a spec 2 config to spec 3. Every release that reads spec 3 does.
pub fn converts_spec_2(version: &str) -> bool {
    numbers(version).is_none_or(|[major, ..]| major > NEWEST_SPEC[0].0)
}

pub fn needs_network(config: &Config) -> bool {
    let is_remote = |source: &str| {
        source
            .split_once(':')
            .is_some_and(|(scheme, _)| !matches!(scheme, "data" | "oem"))
    };
    let asks_a_server =
        |volume: &Luks| !volume.clevis.tang.is_empty() || volume.clevis.custom.needs_network;
    config.resources().any(|resource| is_remote(resource.url()))
        || config.storage.luks.iter().any(asks_a_server)
}

/// Returns the major and minor version of the release's Linux kernel.
pub fn kernel(version: &str) -> Option<(u32, u32)> {
    let [major, ..] = numbers(version)?;
    KERNELS
        .into_iter()
        .rfind(|&(first, _)| first <= major)
        .map(|(_, kernel)| kernel)
}

pub fn containerd(version: &str) -> Option<Version> {
    let [major, ..] = numbers(version)?;
    CONTAINERD.as_ref()?.of(major)
}

/// Returns the highest SBAT generation that the release's GRUB can have, if that is known.
pub fn grub_generation(version: &str) -> Option<u32> {
    numbers(version).and_then(|[major, ..]| (major <= 4593).then_some(4))
}

/// Whether the release lacks this storage driver, and so cannot reach a disk that needs it.
pub fn lacks_driver(version: &str, driver: &str) -> bool {
    let numbers = numbers(version);
    // mpi3mr was added in release 4116, and then backported to the branches that were still
    // maintained.
    let lacks_mpi3mr = |numbers: [u32; 3]| {
        numbers < [4081, 1, 0] && !(numbers[0] == 3975 && numbers >= [3975, 2, 2])
    };
    match driver {
        "mpi3mr" => numbers.is_some_and(lacks_mpi3mr),
        _ => {
            numbers.is_none_or(|[major, ..]| major <= NEWEST_KNOWN)
                && ABSENT_DRIVERS
                    .iter()
                    .any(|absent| driver.starts_with(absent))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use glowplug_ignition::model::{Node, Resource, Section};

    #[test]
    fn a_spec_is_refused_only_for_a_release_that_cannot_read_it() {
        for (release, newest, too_new) in [
            ("3033.3.5", "2.3.0", "3.0.0"),
            ("3185.0.0", "3.3.0", "3.4.0"),
            ("current-2023", "3.3.0", "3.4.0"),
            ("3535.0.0", "3.4.0", "3.5.0"),
            ("4116.1.0", "3.4.0", "3.5.0"),
            ("4152.2.0", "3.5.0", "3.6.0"),
            ("4790.0.0", "3.5.0", "3.6.0"),
            ("9999.0.0", "3.6.0", ""),
            ("mine", "3.6.0", ""),
        ] {
            let reads = |spec: &str| {
                check_config(
                    release,
                    &Config::of_version(spec),
                    Uplink::Port,
                    &Warnings::default(),
                )
                .is_ok()
            };
            assert!(
                reads(newest) && (too_new.is_empty() || !reads(too_new)),
                "{release}"
            );
        }
    }

    #[test]
    fn a_vlan_alone_cannot_carry_a_first_boots_fetches() {
        let boots = |source: &str, release, only_vlan| {
            let part = Resource::at(source);
            let mut config = Config::of_version("3.3.0");
            config
                .storage
                .files
                .push(Node::default().with(Node::append, [part]));
            check_config(
                release,
                &config,
                if only_vlan {
                    Uplink::Vlan
                } else {
                    Uplink::Port
                },
                &Warnings::default(),
            )
            .is_ok()
        };
        assert!(!boots("https://a/b", "4459.2.1", true) && !boots("tftp://a/b", "4459.2.1", true));
        assert!(boots("data:,http://a", "4459.2.1", true) && boots("oem:///a", "4459.2.1", true));
        assert!(boots("https://a/b", "4459.2.1", false) && boots("https://a/b", "9999.0.0", true));
    }

    #[test]
    fn only_what_is_mounted_in_usr_can_be_written() {
        let boots = |path: &str| {
            let text = format!(
                r#"{{"ignition":{{"version":"3.3.0"}},"storage":{{"files":[{{"path":"{path}"}}]}}}}"#
            );
            check_config(
                "4459.2.1",
                &glowplug_ignition::parse(text.as_bytes()).unwrap(),
                Uplink::Port,
                &Warnings::default(),
            )
            .is_ok()
        };
        assert_eq!(
            ["/usr/local/bin/a", "/usr/share/oem/a", "/usrs"].map(boots),
            [false, true, true]
        );
    }

    #[test]
    fn kernels_and_drivers_follow_the_release() {
        assert_eq!(
            ["3510.3.7", "3760.2.0", "mine"].map(kernel),
            [Some((5, 15)), Some((6, 1)), None]
        );
        assert!(
            lacks_driver("4593.2.0", "vmd")
                && lacks_driver("", "hisi_sas_v3_hw")
                && !lacks_driver("", "ahci")
        );
        let lacks = ["3510.3.8", "3975.2.1", "3975.2.2", "4054.1.0", "4081.3.0"]
            .map(|version| lacks_driver(version, "mpi3mr"));
        assert_eq!(lacks, [true, true, false, true, false]);
    }
}
