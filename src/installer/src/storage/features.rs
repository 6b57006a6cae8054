//! Keeps new filesystems to the features that the installed release can mount.

use anyhow::{Result, ensure};

use glowplug_ignition::model::Filesystem;

use super::programs;

type Version = (u32, u32);

/// The installed system's Linux, if its release is known.
pub type Kernel = Option<Version>;
/// What an unknown system is taken to have, where that costs nothing.
const OLDEST_KERNEL: Version = (5, 10);

struct Feature {
    format: &'static str,
    /// As the maker's options spell it.
    names: &'static [&'static str],
    kernel: Version,
    /// The first version of the maker that knows it.
    maker: Version,
    off: [&'static str; 2],
}

/// Each is on by default in some version of its maker. An older system's e2fsck stops the boot at
/// `orphan_file`.
#[rustfmt::skip]
const FEATURES: [Feature; 5] = [
    Feature { format: "btrfs", names: &["block-group-tree", "bgt"], kernel: (6, 1), maker: (6, 3), off: ["-O", "^block-group-tree"] },
    Feature { format: "ext4", names: &["orphan_file"], kernel: (6, 1), maker: (1, 47), off: ["-O", "^orphan_file"] },
    Feature { format: "xfs", names: &["nrext64"], kernel: (5, 19), maker: (5, 19), off: ["-i", "nrext64=0"] },
    Feature { format: "xfs", names: &["exchange"], kernel: (6, 10), maker: (6, 10), off: ["-i", "exchange=0"] },
    Feature { format: "xfs", names: &["parent"], kernel: (6, 10), maker: (6, 10), off: ["-n", "parent=0"] },
];

/// Adds the options that switch newer features off.
pub fn hold_to(wanted: &mut Filesystem, kernel: Kernel) -> Result<()> {
    let maker = programs::maker_of(&wanted.format);
    let version = || programs::version_of(&maker);
    let options = options_for(&wanted.format, &wanted.options, kernel, version)?;
    wanted.options.splice(..0, options);
    Ok(())
}

fn options_for(
    format: &str,
    own: &[String],
    kernel: Kernel,
    maker: impl Fn() -> Option<Version>,
) -> Result<Vec<String>> {
    let words: Vec<_> = own
        .iter()
        .flat_map(|option| option.trim_start_matches("-O").split([',', ' ']))
        .collect();
    let mut options = Vec::new();
    for feature in FEATURES
        .iter()
        .filter(|it| it.format == format && it.kernel > kernel.unwrap_or(OLDEST_KERNEL))
    {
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
            None if maker().is_some_and(|maker| maker >= feature.maker) => {
                options.extend(feature.off.map(str::to_owned))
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
    fn a_feature_is_switched_off_where_the_kernel_lacks_it_and_the_maker_has_it() {
        let options = |format, own: &str, kernel, maker| {
            options_for(format, &[own.to_owned()], kernel, || Some(maker))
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
