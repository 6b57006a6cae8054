//! coreos-installer's kernel arguments, as Typhoon and Matchbox write them.

use anyhow::{Context, Result, bail};

use glowplug_base::fetch::Location;
use glowplug_base::sys::cmdline::Parameter;
use glowplug_base::text;

use super::lookup::is_upstream;
use super::version::{self, ID};

const PREFIX: &str = "coreos.inst.";
const ROOTFS: &str = "coreos.live.rootfs_url";
const NAMES: [&str; 10] = [
    "install_dev",
    "ignition_url",
    "image_url",
    "stream",
    "platform_id",
    "save_partlabel",
    "save_partindex",
    "insecure",
    "skip_reboot",
    "secure_ipl",
];
/// The network arguments that coreos-installer passes on to the first boot.
const NETWORK_KEYS: &str = "ip ifname rd.route bootdev BOOTIF rd.bootif nameserver rd.peerdns \
    biosdevname vlan bond team bridge rd.net.timeout.carrier coreos.no_persist_ip \
    coreos.force_persist_ip ipv6.disable net.ifnames net.naming-scheme";

/// Translates coreos-installer's arguments into glowplug's, or returns `None` if the arguments do
/// not ask for Fedora CoreOS. Explicit `glowplug.` arguments come last, so they override the
/// translated ones.
pub fn translate(words: &[Parameter]) -> Result<Option<Vec<Parameter>>> {
    let (coreos_arguments, rest): (Vec<_>, Vec<_>) = words
        .iter()
        .partition(|(key, _)| key.starts_with(PREFIX) || key == ROOTFS);
    let last = |key: &str| {
        let word = words.iter().rfind(|(name, _)| name == key)?;
        Some(word.1.as_deref())
    };
    let coreos_argument = |name: &str| last(&format!("{PREFIX}{name}"));
    let value = |name: &str| {
        coreos_argument(name)
            .flatten()
            .filter(|text| !text.is_empty())
    };
    let is_named = last("glowplug.os").flatten() == Some(ID) && !coreos_arguments.is_empty();
    if coreos_argument("install_dev").is_none() && !is_named {
        return Ok(None);
    }
    coreos_arguments.iter().try_for_each(|word| check(word))?;
    let is_on = |name| {
        coreos_argument(name).is_some_and(|text| !matches!(text, Some("" | "0" | "no" | "off")))
    };
    if is_on("insecure") {
        bail!(
            "{PREFIX}insecure is refused, since nothing unsigned is installed; sign the image, and \
             name the key with glowplug.key=URL or build it in with `glowplug initrd --key`"
        );
    }

    let mut translated = Vec::new();
    let mut add = |name: &str, value: &str| {
        translated.push((format!("glowplug.{name}"), Some(value.to_owned())))
    };
    add("os", ID);
    match value("install_dev") {
        Some(name) if !name.contains('/') => add("disk", &format!("/dev/{name}")),
        Some(path) => add("disk", path),
        None => {}
    }
    for (coreos_name, option) in [
        ("ignition_url", "ignition"),
        ("image_url", "image-url"),
        ("stream", "channel"),
        ("platform_id", "platform"),
    ] {
        value(coreos_name)
            .filter(|text| *text != "skip")
            .inspect(|text| add(option, text));
    }
    // coreos-installer uses only the last of each of these arguments. glowplug uses them all,
    // because keeping too many partitions is the safer mistake.
    for (name, option) in [
        ("save_partlabel", "keep-partition"),
        ("save_partindex", "keep-number"),
    ] {
        let lists = coreos_arguments
            .iter()
            .filter(|(key, _)| key.ends_with(name))
            .filter_map(|(_, list)| list.as_deref());
        lists
            .flat_map(|list| list.split(','))
            .filter(|item| !item.is_empty())
            .for_each(|item| add(option, item));
    }
    if is_on("skip_reboot") {
        add("after", "halt");
    }
    let names_release = value("image_url").or(value("stream")).is_some()
        || ["os-version", "channel", "image", "image-url"]
            .iter()
            .any(|name| last(&format!("glowplug.{name}")).is_some());
    if let Some(url) = last(ROOTFS).flatten().filter(|_| !names_release) {
        let (version, cache) = live_release(url).context(ROOTFS)?;
        add("os-version", &version);
        cache.inspect(|folder| add("cache-url", folder));
    }
    let mut network = rest
        .iter()
        .filter(|(key, _)| {
            NETWORK_KEYS
                .split(' ')
                .any(|network_key| network_key == key)
        })
        .peekable();
    if network.peek().is_some() {
        add("first-boot-arg", "rd.neednet=1");
    }
    for (key, value) in network {
        add(
            "first-boot-arg",
            &value
                .as_ref()
                .map_or(key.clone(), |value| format!("{key}={value}")),
        );
    }
    Ok(Some(
        translated
            .into_iter()
            .chain(rest.into_iter().cloned())
            .collect(),
    ))
}

/// Rejects an unknown or incomplete argument. If a typo in an argument that saves a partition were
/// ignored, the partition would be erased.
fn check((key, value): &Parameter) -> Result<()> {
    match key.strip_prefix(PREFIX) {
        Some(name) if !NAMES.contains(&name) => {
            let hint =
                text::closest(name, NAMES).map(|known| format!("; did you mean {PREFIX}{known}?"));
            bail!(
                "unknown kernel argument {}{}",
                text::excerpt(key),
                hint.unwrap_or_default()
            )
        }
        Some("insecure" | "skip_reboot" | "secure_ipl") => Ok(()),
        _ if value.is_none() => bail!("the kernel argument {key} needs a value, as in {key}=VALUE"),
        _ => Ok(()),
    }
}

/// Returns the version that the live image at `url` would have installed, and the folder that holds
/// it unless that is on Fedora's server.
fn live_release(url: &str) -> Result<(String, Option<&str>)> {
    let location: Location = url.parse()?;
    let name = location.file_name();
    let version = version::in_file_name(&name).context(
        "its file name contains no version; add coreos.inst.stream= or glowplug.os-version=",
    )?;
    let folder = url
        .split('?')
        .next()
        .and_then(|path| path.rsplit_once('/'))
        .map(|(folder, _)| folder);
    Ok((
        version.to_owned(),
        folder.filter(|_| !is_upstream(&location)),
    ))
}

#[cfg(test)]
mod tests {
    use crate::boot::arguments::Arguments;
    use glowplug_base::sys::cmdline::split;

    fn flags(line: &str) -> String {
        let parsed = Arguments::parse(&split(line));
        parsed.map_or_else(
            |error| format!("{error:#}"),
            |arguments| {
                format!(
                    "{} {:?}",
                    arguments.install.flags.join(" "),
                    arguments.after
                )
            },
        )
    }

    #[test]
    fn each_argument_gets_its_flag() {
        let rootfs = "fedora-coreos-44.20260707.3.1-live-rootfs.x86_64.img";
        let typhoon = "initrd=main coreos.inst.install_dev=sda coreos.inst.ignition_url=http://m/ignition?uuid=&mac=a";
        let start = "--os=fedora-coreos --disk=/dev/sda --ignition=http://m/ignition?uuid=&mac=a";
        for (more, expected) in [
            (format!("coreos.live.rootfs_url=http://m/assets/fedora-coreos/{rootfs}"), "--os-version=44.20260707.3.1 --cache-url=http://m/assets/fedora-coreos None"),
            (format!("coreos.live.rootfs_url=https://builds.coreos.fedoraproject.org/a/{rootfs} glowplug.uefi"), "--os-version=44.20260707.3.1 --uefi None"),
            (format!("coreos.live.rootfs_url=http://m/{rootfs} coreos.inst.stream=next coreos.inst.insecure=0"), "--channel=next None"),
            ("coreos.inst.save_partlabel=a*,b coreos.inst.save_partindex=5-,-2 coreos.inst.skip_reboot".into(), "--keep-partition=a* --keep-partition=b --keep-number=5- --keep-number=-2 Some(Halt)"),
            ("console=ttyS0 ip=dhcp net.ifnames=0".into(), "--first-boot-arg=rd.neednet=1 --first-boot-arg=ip=dhcp --first-boot-arg=net.ifnames=0 None"),
        ] {
            assert_eq!(flags(&format!("{typhoon} {more}")), format!("{start} {expected}"));
        }
    }

    #[test]
    fn mistakes_are_named() {
        for (more, cause) in [
            ("coreos.inst.insecure", "glowplug.key=URL"),
            (
                "coreos.inst.save_partlable=data",
                "did you mean coreos.inst.save_partlabel?",
            ),
            ("coreos.inst.save_partlabel", "needs a value"),
            ("coreos.inst.save_partindex=7-5", "such as 5, 5-7"),
            (
                "coreos.live.rootfs_url=http://m/rootfs.img",
                "contains no version",
            ),
        ] {
            let error = flags(&format!("coreos.inst.install_dev=/dev/sda {more}"));
            assert!(error.contains(cause), "{error}");
        }
        assert!(
            flags("glowplug.disk=/dev/sda coreos.inst.save_partlabel=data")
                .contains("keeps nothing")
        );
    }
}
