//! Which Flatcar release to use, by flatcar-install's rules.

use anyhow::{Context, Result, ensure};

use glowplug_base::sys::architecture::Architecture;
use glowplug_base::text;

use crate::os::release::{CURRENT, ReleaseArgs, checked_word};
use crate::os::system::{Release, System};

pub fn board(architecture: Architecture) -> &'static str {
    match architecture {
        Architecture::X86_64 => "amd64-usr",
        Architecture::Aarch64 => "arm64-usr",
    }
}

/// The release that the running system was installed from, if the running system is Flatcar.
struct Running {
    version: Option<String>,
    channel: Option<String>,
    board: Option<String>,
    oem: Option<String>,
}

impl Running {
    fn read(read: &dyn Fn(&str) -> String) -> Self {
        let value = |paths: &[&str], key: &str| {
            let mut values = paths
                .iter()
                .rev()
                .filter_map(|path| Some(text::assignment(&read(path), key)?.to_owned()));
            values.next().filter(|value| !value.is_empty())
        };
        let on_flatcar = value(&["etc/os-release"], "ID").as_deref() == Some("flatcar");
        let update_files = ["usr/share/flatcar/update.conf", "etc/flatcar/update.conf"];
        let oem_files = [
            "oem/oem-release",
            "usr/share/oem/oem-release",
            "etc/oem-release",
        ];
        Self {
            version: value(&["etc/os-release"], "VERSION_ID").filter(|_| on_flatcar),
            channel: value(&update_files, "GROUP").filter(|_| on_flatcar),
            board: value(&["usr/share/flatcar/release"], "FLATCAR_RELEASE_BOARD"),
            oem: value(&oem_files, "ID").filter(|oem| oem != "qemu" && oem != "qemu_uefi"),
        }
    }
}

pub fn choose(
    system: &'static dyn System,
    args: &ReleaseArgs,
    read: &dyn Fn(&str) -> String,
) -> Result<Release> {
    let running = Running::read(read);
    let (version, channel) = match (args.os_version.as_deref(), args.channel.clone()) {
        (Some(channel @ ("alpha" | "beta" | "stable" | "edge")), _) => {
            (None, Some(channel.to_owned()))
        }
        (Some(version), channel) => (Some(version.to_owned()), channel.or(running.channel)),
        (None, Some(channel)) => (None, Some(channel)),
        (None, None) => (running.version, running.channel),
    };

    let version = checked_word("version", version.as_deref().unwrap_or(CURRENT))?;
    let channel = checked_word("channel", channel.as_deref().unwrap_or("stable"))?.to_lowercase();
    // Only a channel given with `-C` is checked. The running system's channel may be any group on
    // its update server.
    let channel = if args.channel.is_some() {
        known_channel(&channel)?
    } else {
        channel
    };
    let board = checked_word(
        "board",
        args.board
            .as_deref()
            .or(running.board.as_deref())
            .unwrap_or(board(Architecture::NATIVE)),
    )?;
    let oem = args
        .oem
        .clone()
        .or(running.oem)
        .filter(|oem| !oem.is_empty());
    let oem = oem.map(|oem| checked_word("OEM", &oem)).transpose()?;
    ensure!(
        args.cache_url.is_none(),
        "--cache-url is only for Fedora CoreOS; name Flatcar's cache with -b"
    );
    let base = match args.mirror()? {
        Some(base) => base,
        None => channel_url("https", &channel, &board)
            .parse()
            .context("-C")?,
    };
    let known = Architecture::ALL
        .into_iter()
        .find(|&architecture| self::board(architecture) == board);
    let architecture = known.map_or(&*board, |known| known.name());
    Ok(Release {
        system,
        version,
        channel,
        architecture: architecture.to_owned(),
        board,
        oem,
        base,
        cache: None,
    })
}

/// Checks a channel's name, and removes the `flatcar-` prefix that Typhoon's names have.
fn known_channel(name: &str) -> Result<String> {
    let channel = name.trim_start_matches("flatcar-");
    ensure!(
        ["stable", "beta", "alpha", "lts", "edge"].contains(&channel),
        "-C: the channel {name} is unknown; use stable, beta, alpha or lts"
    );
    Ok(channel.to_owned())
}

pub fn channel_url(protocol: &str, channel: &str, board: &str) -> String {
    format!("{protocol}://{channel}.release.flatcar-linux.net/{board}")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(args: &ReleaseArgs, read: impl Fn(&str) -> String) -> Result<Release> {
        crate::os::DEFAULT.choose_release(args, &read)
    }

    fn flatcar(path: &str) -> String {
        match path {
            "etc/os-release" => "ID=flatcar\nVERSION_ID=4081.3.1\n",
            "usr/share/flatcar/update.conf" => "GROUP=stable\n",
            "etc/flatcar/update.conf" => "GROUP=lts\n",
            "usr/share/flatcar/release" => "FLATCAR_RELEASE_BOARD=arm64-usr\n",
            "oem/oem-release" => "ID=ami\n",
            _ => "",
        }
        .to_owned()
    }

    fn image_folder(
        version: Option<&str>,
        channel: Option<&str>,
        read: fn(&str) -> String,
    ) -> String {
        let args = ReleaseArgs {
            os_version: version.map(Into::into),
            channel: channel.map(Into::into),
            ..Default::default()
        };
        chosen(&args, read).unwrap().file("").to_string()
    }

    #[test]
    fn version_and_channel_follow_flatcar_install() {
        for (version, channel, expected) in [
            (
                None,
                None,
                "lts.release.flatcar-linux.net/arm64-usr/4081.3.1",
            ),
            (
                None,
                Some("beta"),
                "beta.release.flatcar-linux.net/arm64-usr/current",
            ),
            (
                Some("1.2.3"),
                None,
                "lts.release.flatcar-linux.net/arm64-usr/1.2.3",
            ),
            (
                Some("alpha"),
                Some("beta"),
                "alpha.release.flatcar-linux.net/arm64-usr/current",
            ),
            (
                Some("lts"),
                Some("beta"),
                "beta.release.flatcar-linux.net/arm64-usr/lts",
            ),
        ] {
            assert_eq!(
                image_folder(version, channel, flatcar),
                format!("https://{expected}/")
            );
        }
        let debian = |path: &str| flatcar(path).replace("ID=flatcar", "ID=debian");
        assert_eq!(
            image_folder(None, None, debian),
            "https://stable.release.flatcar-linux.net/arm64-usr/current/"
        );
    }

    #[test]
    fn the_running_oem_counts_unless_it_is_qemu_or_overridden() {
        let oem = |flag: Option<&str>, read: fn(&str) -> String| {
            chosen(
                &ReleaseArgs {
                    oem: flag.map(Into::into),
                    ..Default::default()
                },
                read,
            )
            .unwrap()
            .oem
        };
        assert_eq!(oem(None, flatcar).as_deref(), Some("ami"));
        assert_eq!(oem(Some(""), flatcar), None);
        assert_eq!(
            oem(None, |path| flatcar(path).replace("ami", "qemu_uefi")),
            None
        );
    }

    #[test]
    fn a_mirror_needs_no_scheme_and_the_channel_is_still_checked() {
        let choose = |channel: &str, base: &str| {
            let args = ReleaseArgs {
                channel: Some(channel.into()),
                base_url: Some(base.into()),
                ..Default::default()
            };
            chosen(&args, |_| String::new())
                .map(|release| format!("{} {}", release.channel, release.base))
        };
        assert_eq!(
            choose("flatcar-LTS", "mirror:8080/a").unwrap(),
            "lts http://mirror:8080/a"
        );
        assert_eq!(
            choose("beta", "m.example.com/a").unwrap(),
            "beta http://m.example.com/a"
        );
        assert_eq!(
            choose("beta", "assets/flatcar").unwrap(),
            "beta assets/flatcar"
        );
        assert!(
            choose("stabel", "http://mirror")
                .unwrap_err()
                .to_string()
                .contains("stabel is unknown")
        );
    }
}
