//! Parses the kernel command line. `glowplug.NAME=VALUE` stands for the install option
//! `--NAME=VALUE`.

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use tracing::warn;

use glowplug_base::fetch::{Location, Url, web_url};
use glowplug_base::sys::cmdline::Parameter;
use glowplug_base::text;

use super::option_names::{option_name, takes_value};
use super::script::After;
use super::typos;
use crate::install::options::InstallArgs;
use crate::install::overrides::Overrides;
use crate::net::plan::{Mac, NetworkPlan};
use crate::os;

pub struct Arguments {
    pub install: Overrides,
    pub after: Option<After>,
    /// Whether the reboot after an install skips the firmware, if it can.
    pub uses_kexec: bool,
    pub time_servers: Vec<String>,
    /// Whether this boot only reports the hardware.
    pub is_inventory: bool,
    /// The ids of the disks to erase, if this boot does only that.
    pub wiped_disks: Vec<String>,
    /// The Ignition config of a Typhoon install profile.
    pub profile: Option<Location>,
    /// The glowplug-server that supplies the remaining arguments.
    pub server: Option<Url>,
}

/// Returns the last value of `glowplug.NAME`. This works without parsing the other arguments, so
/// that mistakes in those can still be reported to the log server.
pub fn last_value(words: &[Parameter], name: &str) -> Option<String> {
    words
        .iter()
        .rev()
        .find(|(key, _)| option_name(key).as_deref() == Some(name))?
        .1
        .clone()
}

/// Returns the URL of `glowplug.report`, even if other arguments are invalid.
pub fn report_url(words: &[Parameter]) -> Option<Url> {
    web_url(&last_value(words, "report")?).ok()
}

/// Returns the arguments with those of a system's own installer translated into glowplug's.
pub fn translate_foreign_arguments(words: &[Parameter]) -> Result<Vec<Parameter>> {
    let translated = os::systems().find_map(|system| system.translate_arguments(words).transpose());
    translated.unwrap_or_else(|| Ok(words.to_vec()))
}

impl Arguments {
    pub fn parse(words: &[Parameter]) -> Result<Self> {
        Self::parse_translated(&translate_foreign_arguments(words)?)
    }

    /// Returns what `parse` and `network` return, but translates the arguments only once.
    pub fn parse_with_network(words: &[Parameter]) -> Result<(Self, NetworkPlan)> {
        let translated = translate_foreign_arguments(words)?;
        let arguments = Self::parse_translated(&translated)?;
        Ok((
            arguments,
            NetworkPlan::parse(words, mac_in_url(&translated))?,
        ))
    }

    fn parse_translated(words: &[Parameter]) -> Result<Self> {
        typos::check(words)?;
        let (mut after, mut time_servers, mut profile) = (None, Vec::new(), None);
        let (mut flags, mut is_inventory, mut server) = (Flags::default(), false, None);
        let (mut wiped_disks, mut uses_kexec) = (Vec::new(), false);
        for (key, value) in words {
            let value = value.as_deref();
            let required = || {
                value.with_context(|| {
                    format!("the kernel argument {key} needs a value, as in {key}=VALUE")
                })
            };
            match option_name(key).as_deref() {
                None if is_config_url_key(key) => {
                    profile = Some(required()?.parse().with_context(|| key.to_owned())?)
                }
                None => {}
                Some("after") => {
                    uses_kexec = required()?.eq_ignore_ascii_case("kexec");
                    let known = After::from_str(required()?, true).ok();
                    let known = known.or(uses_kexec.then_some(After::Reboot));
                    after = Some(
                        known.context("glowplug.after must be reboot, kexec, poweroff or halt")?,
                    )
                }
                Some("inventory") => is_inventory = is_on(key, value)?,
                Some("wipe") => wiped_disks = required()?.split(',').map(str::to_owned).collect(),
                Some("medium") => drop(required()?),
                Some("server") => {
                    server = Some(
                        web_url(required()?).context("glowplug.server, with IPv6 in brackets")?,
                    )
                }
                Some("ntp") => time_servers.extend(required()?.split(',').map(str::to_owned)),
                Some("log") => ensure!(has_port(required()?), "glowplug.log takes HOST:PORT"),
                Some(name) if takes_value(key, name)? => flags.set(name, required()?),
                Some(name) => flags.switch(name, is_on(key, value)?),
            }
        }
        Ok(Self {
            install: Overrides::parse(flags.flags, &flags.switched_off)?,
            after,
            uses_kexec,
            time_servers,
            is_inventory,
            wiped_disks,
            profile,
            server,
        })
    }

    /// Whether the arguments name nothing on a network. A snippet may still do so.
    pub fn are_local(&self) -> bool {
        let args = &self.install.args;
        let sources = [&args.image, &args.image_url, &args.release.base_url];
        let is_path = |value: &String| value.starts_with('/') || value.starts_with("file://");
        let is_web = |value: &String| value.contains("http://") || value.contains("https://");
        sources.into_iter().flatten().next().is_some_and(is_path)
            && !self.install.flags.iter().any(is_web)
            && (self.profile.iter()).all(|location| matches!(location, Location::Path(_)))
            && self.server.is_none()
            && self.time_servers.is_empty()
    }

    /// Returns the install's options: the profile's, overridden by these arguments.
    pub fn over(&self, profile: InstallArgs) -> Result<InstallArgs> {
        let explicit = &self.install.args;
        ensure!(
            !(explicit.smallest && explicit.disk.is_some()),
            "glowplug.disk and glowplug.smallest both choose the disk to erase; give one of them"
        );
        let args = self.install.over(profile)?;
        ensure!(
            args.smallest
                || (explicit.include_majors.is_none() && explicit.exclude_majors.is_none()),
            "glowplug.include-majors and glowplug.exclude-majors apply only to glowplug.smallest; add that, or use a selector alone"
        );
        ensure!(
            !args.download_only,
            "download-only would leave the image in memory; name a disk instead"
        );
        ensure!(
            args.smallest || args.disk.is_some(),
            "no target disk: give glowplug.disk=, glowplug.smallest, or Typhoon's flatcar.config.url= or coreos.inst.install_dev="
        );
        Ok(args)
    }
}

/// Collects the install options among the kernel arguments, as command-line flags.
#[derive(Default)]
struct Flags {
    flags: Vec<String>,
    /// The switches that were given as `no`.
    switched_off: Vec<String>,
}

impl Flags {
    fn switch(&mut self, name: &str, is_on: bool) {
        let flag = format!("--{name}");
        self.flags.retain(|earlier| *earlier != flag);
        if is_on {
            self.flags.push(flag)
        } else {
            self.switched_off.push(name.to_owned())
        }
    }

    /// Adds an option with a value. If an option is repeated the last value wins, except that
    /// `exclude-majors` accumulates, so that no exclusion is dropped.
    fn set(&mut self, name: &str, value: &str) {
        let start = format!("--{name}=");
        let flag = match self
            .flags
            .iter()
            .rev()
            .find_map(|flag| flag.strip_prefix(&start))
        {
            Some(earlier) if name == "exclude-majors" => format!("{start}{earlier},{value}"),
            Some(earlier) if earlier != value && matches!(name, "disk" | "if-installed") => {
                warn!(
                    "glowplug.{name} is given twice; using {}",
                    text::excerpt(value)
                );
                start + value
            }
            _ => start + value,
        };
        self.flags.push(flag);
    }
}

/// Whether these are the arguments of a network boot that Ignition provisions, as a live image's are.
pub fn is_network_boot(words: &[Parameter]) -> bool {
    words.iter().any(|(key, _)| is_config_url_key(key))
}

fn is_config_url_key(key: &str) -> bool {
    os::netboots().any(|netboot| netboot.config_url_keys.contains(&key))
}

fn has_port(address: &str) -> bool {
    address
        .rsplit_once(':')
        .is_some_and(|(_, port)| port.parse::<u16>().is_ok())
}

/// Parses the network's arguments, even if other arguments are invalid.
pub fn network(words: &[Parameter]) -> Result<NetworkPlan> {
    NetworkPlan::parse(
        words,
        mac_in_url(&translate_foreign_arguments(words).unwrap_or_default()),
    )
}

/// Returns the MAC address in the query of a config or report URL, which identifies the boot port.
fn mac_in_url(translated: &[Parameter]) -> Option<Mac> {
    let is_config_url = |key: &str| {
        is_config_url_key(key) || matches!(option_name(key).as_deref(), Some("ignition" | "report"))
    };
    translated
        .iter()
        .filter(|(key, _)| is_config_url(key))
        .find_map(|(_, url)| {
            let url = Url::parse(url.as_deref()?).ok()?;
            url.query_pairs()
                .find(|(label, _)| label == "mac")?
                .1
                .parse::<Mac>()
                .ok()
        })
}

fn is_on(key: &str, value: Option<&str>) -> Result<bool> {
    value.map_or(Some(true), text::boolean).with_context(|| {
        format!("the kernel argument {key} is a switch: give it alone, or as yes or no")
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use glowplug_base::sys::cmdline::split;

    fn over(profile: &str, line: &str) -> Result<InstallArgs> {
        let flags: Vec<_> = profile.split_whitespace().map(String::from).collect();
        Arguments::parse(&split(line))?.over(crate::boot::script::options(&flags)?)
    }

    #[test]
    fn options_become_flags() {
        let line = "initrd=x quiet glowplug.disk=/dev/sda glowplug.uefi glowplug.smallest=1 glowplug.smallest=no \
                    glowplug.kernel_arg=\"a=b c\" glowplug.oem= glowplug.after=PowerOff flatcar.config.url=http://m/ignition?uuid=&mac=52-54-00-0A-0b-0c\n";
        let arguments = Arguments::parse(&split(line)).unwrap();
        assert_eq!(
            arguments.install.flags,
            ["--disk=/dev/sda", "--uefi", "--kernel-arg=a=b c", "--oem="]
        );
        assert_eq!(arguments.after, Some(After::Poweroff));
        assert_eq!(
            network(&split(line)).unwrap().boot_mac,
            Some(Mac([0x52, 0x54, 0, 10, 11, 12]))
        );
    }

    #[test]
    fn arguments_override_the_profile_but_drop_none_of_its_protections() {
        let args = over("-us -e 8 -V 1.2.3", "glowplug.disk=serial=S3Z9").unwrap();
        assert_eq!(
            (args.smallest, args.uefi, args.disk.as_deref()),
            (false, true, Some("serial=S3Z9"))
        );
        assert_eq!(args.release.os_version.as_deref(), Some("1.2.3"));
        assert!(over("-d /dev/sda", "glowplug.smallest").unwrap().smallest);

        let profile = "-s -d /dev/sdb --erase-data --clear-other-installs --keep-partition a --keep-partition b";
        let args = over(
            profile,
            "glowplug.smallest=no glowplug.erase-data=0 glowplug.keep-partition=c",
        )
        .unwrap();
        assert_eq!(
            (args.smallest, args.erase_data, args.clear_other_installs),
            (false, false, true)
        );
        assert_eq!(args.keep_partition, ["a", "b", "c"]);

        let args = over(
            "-s -e 7",
            "glowplug.exclude-majors=8 glowplug.exclude-majors=259",
        )
        .unwrap();
        let excluded: std::collections::BTreeSet<_> =
            args.exclude_majors.as_ref().unwrap().split(',').collect();
        assert_eq!(Vec::from_iter(excluded), ["259", "7", "8"]);
        assert!(
            over("-d /dev/sda stray", "").is_ok()
                && over("-d /dev/sda --keep-partition a b", "").is_err()
        );
    }

    #[test]
    fn mistakes_are_named() {
        for (line, cause) in [
            (
                "glowplug.dsik=/dev/sda",
                "glowplug.dsik; did you mean glowplug.disk?",
            ),
            ("glowplug.disk", "needs a value"),
            ("glowplug.uefi=maybe", "switch"),
            ("glowplug.after=sleep", "reboot, kexec, poweroff or halt"),
            ("glowplug.log=syslog", "HOST:PORT"),
            ("glowplug.if-installed=", "--if-installed"),
            (
                "glowplug.disk=/dev/sdb glowplug.smallest",
                "give one of them",
            ),
            (
                "glowplug.disk=smallest glowplug.exclude-majors=8",
                "apply only to glowplug.smallest",
            ),
        ] {
            let error = format!("{:#}", over("-d /dev/sda", line).unwrap_err());
            assert!(error.contains(cause), "{error}");
        }
    }
}
