//! Restricts new filesystems to the features that the installed release can mount.

use anyhow::{Result, ensure};

use glowplug_ignition::model::Filesystem;

use super::programs;

type Version = (u32, u32);

/// The installed system's kernel version, if its release is known.
pub type Kernel = Option<Version>;
/// The kernel version assumed for an unknown system. It only turns default features off, and never
/// causes an error.
const OLDEST_KERNEL: Version = (5, 10);

struct Feature {
    format: &'static str,
    /// The feature's names in the options of mkfs.
    names: &'static [&'static str],
    kernel: Version,
    /// The first version of mkfs that supports the feature.
    mkfs: Version,
    disable_options: [&'static str; 2],
}

/// Each of these features is on by default in some version of mkfs. With `orphan_file`, an older
/// system's e2fsck stops the boot.
#[rustfmt::skip]
const FEATURES: [Feature; 5] = [
    Feature { format: "btrfs", names: &["block-group-tree", "bgt"], kernel: (6, 1), mkfs: (6, 3), disable_options: ["-O", "^block-group-tree"] },
    Feature { format: "ext4", names: &["orphan_file"], kernel: (6, 1), mkfs: (1, 47), disable_options: ["-O", "^orphan_file"] },
    Feature { format: "xfs", names: &["nrext64"], kernel: (5, 19), mkfs: (5, 19), disable_options: ["-i", "nrext64=0"] },
    Feature { format: "xfs", names: &["exchange"], kernel: (6, 10), mkfs: (6, 10), disable_options: ["-i", "exchange=0"] },
    Feature { format: "xfs", names: &["parent"], kernel: (6, 10), mkfs: (6, 10), disable_options: ["-n", "parent=0"] },
];

/// Adds the mkfs options that turn off features that are too new for `kernel`.
pub fn limit_to_kernel(wanted: &mut Filesystem, kernel: Kernel) -> Result<()> {
    let mkfs = programs::mkfs_program(&wanted.format);
    let version = || programs::version_of(&mkfs);
    let options = options_for(&wanted.format, &wanted.options, kernel, version)?;
    wanted.options.splice(..0, options);
    Ok(())
}

fn options_for(
    format: &str,
    user_options: &[String],
    kernel: Kernel,
    mkfs: impl Fn() -> Option<Version>,
) -> Result<Vec<String>> {
    let words: Vec<_> = user_options
        .iter()
        .flat_map(|option| option.trim_start_matches("-O").split([',', ' ']))
        .collect();
    let mut options = Vec::new();
    for feature in FEATURES.iter().filter(|feature| {
        feature.format == format && feature.kernel > kernel.unwrap_or(OLDEST_KERNEL)
    }) {
        let is_named = |word: &&&str| {
            word.trim_start_matches('^')
                .split('=')
                .any(|part| feature.names.contains(&part))
        };
        match words.iter().rfind(is_named) {
            Some(word) => ensure!(
                kernel.is_none() || word.starts_with('^') || word.ends_with("=0"),
                "its option {word} needs a release with Linux {}.{}; leave it out, or install a newer one",
                feature.kernel.0,
                feature.kernel.1
            ),
            None if mkfs().is_some_and(|mkfs| mkfs >= feature.mkfs) => {
                options.extend(feature.disable_options.map(str::to_owned))
            }
            None => {}
        }
    }
    Ok(options)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_feature_is_turned_off_if_the_kernel_lacks_it_and_mkfs_has_it() {
        let options = |format, user_option: &str, kernel, mkfs| {
            options_for(format, &[user_option.to_owned()], kernel, || Some(mkfs))
                .map(|options| options.join(" "))
                .ok()
        };
        assert_eq!(
            options("btrfs", "", Some((5, 15)), (6, 19)).unwrap(),
            "-O ^block-group-tree"
        );
        assert_eq!(options("btrfs", "", Some((6, 1)), (6, 19)).unwrap(), "");
        assert_eq!(options("btrfs", "", Some((5, 15)), (6, 2)).unwrap(), "");
        assert_eq!(
            options("xfs", "exchange=0", Some((6, 6)), (6, 18)).unwrap(),
            "-n parent=0"
        );
        assert_eq!(
            options("btrfs", "-Oquota,bgt", Some((5, 15)), (6, 19)),
            None
        );
        assert_eq!(
            options("btrfs", "--features=bgt", None, (6, 19)).unwrap(),
            ""
        );
    }
}
