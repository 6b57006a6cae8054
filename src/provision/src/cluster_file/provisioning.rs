//! Reads a cluster file's OS and install settings, which each class and machine may override.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use glowplug_base::mac::Mac;
use glowplug_base::sys::architecture::Architecture;
use glowplug_base::sys::cmdline;
use glowplug_base::yaml::Fields;
use glowplug_cluster::settings::choices;
use glowplug_installer::boot::option_names::option_name;
use glowplug_installer::boot::server_arguments::is_network;
use glowplug_installer::disk::selector::Selector;
use glowplug_installer::install::options::{AUTO_DISK, InstallArgs};
use glowplug_installer::os;
use glowplug_installer::os::outbound::Outbound;
use glowplug_installer::os::provisioner::{Installer, LiveImage, Netboot, OsSettings};
use glowplug_installer::os::release::{CURRENT, ReleaseArgs, checked_word};

use super::network::Network;
use super::reading::Sources;
use super::{outbound, ssh_keys};

/// A machine inherits these options from the cluster's kernel arguments even if its own
/// `kernel_args` replace the cluster's.
pub const PROTECTIONS: [&str; 7] = [
    "keep-partition",
    "keep-number",
    "if-installed",
    "install-id",
    "first-install",
    "dry-run",
    "exclude-majors",
];
const DEFAULT_CHANNEL: &str = "stable";
/// A GPT partition name holds at most this many UTF-16 code units.
const MAX_LABEL_UNITS: usize = 36;

#[derive(Clone)]
pub struct Provisioning {
    pub os: OsSettings,
    /// Each operating system's release channel, indexed by the setting that selects it.
    channels: BTreeMap<&'static str, &'static str>,
    /// Whether the install runs from the operating system's own PXE image.
    pub boots_live_image: bool,
    pub kernel_args: Vec<String>,
    pub kernel_args_line: u64,
    network: Option<Network>,
    /// The kernel arguments that `network` translates to for this machine.
    pub network_args: Vec<String>,
    /// The ports that `network` lists besides the machine's `mac`.
    pub other_ports: Vec<Mac>,
    has_explicit_architecture: bool,
    /// Whether the machine's firmware boots only signed code. iPXE is not signed.
    pub secure_boot: bool,
    /// Whether the installer starts the new system without a pass through the firmware.
    pub uses_kexec: Option<bool>,
    pub kept_labels: Vec<String>,
    /// The value of `write_hosts`. It is `None` only until the machine's network is known.
    pub writes_hosts: Option<bool>,
    pub(super) has_strict_snippets: bool,
}

impl Default for Provisioning {
    fn default() -> Self {
        Self {
            os: OsSettings {
                provisioner: os::DEFAULT_PROVISIONER,
                architecture: Architecture::default(),
                channel: DEFAULT_CHANNEL,
                version: None,
                oem: None,
                protocol: "https",
                is_cached: false,
                disk: None,
                root_mirror: None,
                ssh_keys: Vec::new(),
                outbound: Outbound::default(),
                snippets: Arc::default(),
                install_snippets: Arc::default(),
            },
            channels: BTreeMap::new(),
            boots_live_image: false,
            kernel_args: Vec::new(),
            kernel_args_line: 0,
            network: None,
            network_args: Vec::new(),
            other_ports: Vec::new(),
            has_explicit_architecture: false,
            secure_boot: false,
            uses_kexec: None,
            kept_labels: Vec::new(),
            writes_hosts: None,
            has_strict_snippets: true,
        }
    }
}

impl Provisioning {
    /// Returns these settings with the values in `fields` applied over them. Snippets are read
    /// separately.
    pub(super) fn overridden(&self, fields: &mut Fields<'_>, sources: &Sources<'_>) -> Self {
        let mut merged = self.clone();
        merged.read_system(fields);
        merged.read_hardware(fields);
        let os = &mut merged.os;
        if let Some(field) = fields.get("ssh_authorized_key") {
            os.ssh_keys = ssh_keys::read(&field, sources.reading.by);
        }
        let protocol = fields.choice("download_protocol", choices("download_protocol"));
        os.protocol = protocol.unwrap_or(os.protocol);
        let is_cached = fields
            .get("cached_install")
            .and_then(|field| field.boolean());
        os.is_cached = is_cached.unwrap_or(os.is_cached);
        if let Some(disk) = fields.parse("install_disk", install_disk) {
            os.disk = disk;
        }
        if let Some(field) = fields.get("kernel_args") {
            let items = field.one_or_more();
            merged.kernel_args = items
                .iter()
                .filter_map(|item| item.parse(kernel_argument))
                .collect();
            merged.kernel_args_line = field.node.line;
        }
        os.oem = fields
            .parse("oem_type", |written| checked_word("OEM", written))
            .or(os.oem.take().filter(|_| !fields.has("oem_type")));
        if let Some(field) = fields.get("proxy") {
            (os.outbound.proxies, os.outbound.proxy_secret) = outbound::proxies(&field);
        }
        if let Some(field) = fields.get("trusted_cas") {
            os.outbound.cas = outbound::trusted_cas(&field, sources);
        }
        if let Some(field) = fields.get("write_hosts") {
            merged.writes_hosts = field.boolean();
        }
        if let Some(field) = fields.get("keep_partitions") {
            let items = field.one_or_more();
            merged.kept_labels = items.iter().filter_map(|item| item.parse(label)).collect();
        }
        let is_strict = fields
            .get("strict_snippets")
            .and_then(|field| field.boolean());
        merged.has_strict_snippets = is_strict.unwrap_or(merged.has_strict_snippets);
        merged
    }

    fn read_hardware(&mut self, fields: &mut Fields<'_>) {
        let named = fields.choice("architecture", choices("architecture"));
        if let Some(architecture) = named.and_then(Architecture::from_name) {
            (self.os.architecture, self.has_explicit_architecture) = (architecture, true);
        }
        let is_secure = fields.get("secure_boot").and_then(|field| field.boolean());
        self.secure_boot = is_secure.unwrap_or(self.secure_boot);
        let uses_kexec = fields.get("kexec").and_then(|field| field.boolean());
        self.uses_kexec = uses_kexec.or(self.uses_kexec);
        // A blank value clears what the cluster or a class set.
        self.os.root_mirror = (fields.parse("root_mirror", disk)).or(self
            .os
            .root_mirror
            .take()
            .filter(|_| !fields.has("root_mirror")));
        self.network = (fields.get("network").map(|field| Network::read(&field)))
            .or(self.network.take().filter(|_| !fields.has("network")));
    }

    /// Returns whether glowplug runs as PID 1 in the machine's install boot.
    pub fn boots_glowplug(&self) -> bool {
        self.os.provisioner.netboot().is_some() && !self.boots_live_image
    }

    pub fn may_be_any_architecture(&self) -> bool {
        !self.has_explicit_architecture && self.os.provisioner.netboot().is_some()
    }

    /// Computes `network_args` for the machine that boots from the port `mac`.
    pub(super) fn resolve_network(&mut self, mac: Mac) -> Result<()> {
        let Some(network) = self.network.take() else {
            return Ok(());
        };
        ensure!(
            self.boots_glowplug(),
            "network: only glowplug's own installer supports it; use installer: glowplug"
        );
        let words = cmdline::split(&self.kernel_args.join(" "));
        if let Some((key, _)) = words.into_iter().find(is_network) {
            bail!("network: kernel_args has {key}= too; describe the network in one of the two");
        }
        self.network_args = network.arguments(mac).context("network")?;
        self.other_ports = network
            .ports
            .into_iter()
            .filter(|&port| port != mac)
            .collect();
        Ok(())
    }

    /// Refuses settings that cannot be combined on one machine.
    pub(super) fn check(&self) -> Result<()> {
        let (provisioner, mirror) = (self.os.provisioner, self.os.root_mirror.as_ref());
        ensure!(
            mirror.is_none_or(
                |name| Some(name) != self.os.disk.as_ref() || Selector::is_selector(name)
            ),
            "root_mirror is the install_disk; name a second disk"
        );
        ensure!(
            !self.secure_boot || self.boots_glowplug(),
            "with secure_boot, only glowplug's own installer can start; use installer: glowplug"
        );
        ensure!(
            self.boots_glowplug() || self.live_image().is_some() || provisioner.netboot().is_none(),
            "only glowplug's own installer installs {}; use installer: glowplug",
            provisioner.id()
        );
        ensure!(
            self.os.outbound.proxy_secret.is_none() || self.os.is_cached,
            "a machine gets the proxy's secret only after its install, so it must install from the cache; set cached_install: true"
        );
        if let Installer::Native(installer) = provisioner.installer() {
            ensure!(
                mirror.is_none() && self.os.architecture == Architecture::X86_64,
                "{} takes no root_mirror, and no architecture but amd64",
                provisioner.id()
            );
            ensure!(
                self.kept_labels.is_empty(),
                "{}'s {} erases the whole disk; move keep_partitions to a class that this machine does not use",
                provisioner.id(),
                installer.recipe
            );
        }
        if provisioner.id() == os::DEFAULT_PROVISIONER.id() {
            os::check_default_version(self.os.version())?;
        }
        provisioner.check(&self.os)
    }

    fn read_system(&mut self, fields: &mut Fields<'_>) {
        let (mut ids, mut installers) = (Vec::new(), vec!["glowplug"]);
        for provisioner in os::provisioners() {
            ids.push(provisioner.id());
            let live = provisioner
                .netboot()
                .and_then(|netboot| netboot.live_image.as_ref());
            installers.extend(live.map(|_| provisioner.id()));
        }
        if let Some(id) = fields.choice("os", &ids) {
            let named = os::provisioners().find(|provisioner| provisioner.id() == id);
            self.os.provisioner = named.unwrap_or(self.os.provisioner);
        }
        if let Some(installer) = fields.choice("installer", &installers) {
            self.boots_live_image = installer != "glowplug";
        }
        for Netboot {
            channel_key,
            channels,
            ..
        } in os::netboots()
        {
            let named = fields
                .choice(channel_key, channels)
                .and_then(|choice| choice.rsplit('-').next());
            self.channels
                .extend(named.map(|channel| (*channel_key, channel)));
        }
        let netboot = self.os.provisioner.netboot();
        let channel = netboot.and_then(|netboot| self.channels.get(netboot.channel_key));
        self.os.channel = channel.unwrap_or(&DEFAULT_CHANNEL);
        // In a cluster with several operating systems, a machine must not inherit the version of a
        // different system.
        let is_for_other_os = |version: &String| {
            netboot.is_some_and(|netboot| !(netboot.is_version)(version)) && fields.has("os")
        };
        let inherited = self
            .os
            .version
            .take()
            .filter(|version| !is_for_other_os(version));
        self.os.version = fields.parse("os_version", version).or(inherited);
    }

    /// Returns the live image that the install boots, or `None` if it boots glowplug's initramfs.
    pub fn live_image(&self) -> Option<&'static LiveImage> {
        let netboot = self
            .os
            .provisioner
            .netboot()
            .filter(|_| self.boots_live_image);
        netboot?.live_image.as_ref()
    }

    /// Returns the machine's install options, before its kernel arguments override them.
    pub fn install_options(&self) -> InstallArgs {
        InstallArgs {
            disk: Some(self.os.disk.as_deref().unwrap_or(AUTO_DISK).to_owned()),
            root_mirror: self.os.root_mirror.clone(),
            release: self.release(),
            keep_partition: self.kept_labels.clone(),
            ..InstallArgs::default()
        }
    }

    pub fn release(&self) -> ReleaseArgs {
        let (netboot, architecture) = (self.os.provisioner.netboot(), self.os.architecture);
        // The board is left out for the default architecture, as in the flatcar-install script.
        let netboot = netboot.filter(|_| architecture != Architecture::default());
        let id = self.os.provisioner.id();
        let is_non_default_os =
            self.os.provisioner.netboot().is_some() && id != os::DEFAULT_PROVISIONER.id();
        ReleaseArgs {
            os: is_non_default_os.then(|| id.to_owned()),
            board: netboot.map(|netboot| (netboot.board)(architecture).to_owned()),
            os_version: Some(self.os.version().to_owned()),
            channel: Some(self.os.channel.to_owned()),
            oem: self.os.oem.clone(),
            ..ReleaseArgs::default()
        }
    }
}

/// Refuses a channel setting that no machine uses. That usually means that `os` is missing, and the
/// wrong system would be installed.
pub(super) fn check_channels_are_used(fields: &mut Fields<'_>, machines: &[&Provisioning]) {
    let followed = |machine: &&Provisioning| Some(machine.os.provisioner.netboot()?.channel_key);
    let used: HashSet<_> = machines.iter().filter_map(followed).collect();
    for (id, netboot) in os::provisioners()
        .filter_map(|provisioner| Some((provisioner.id(), provisioner.netboot()?)))
    {
        let key = netboot.channel_key;
        let is_set = machines
            .iter()
            .any(|machine| machine.channels.contains_key(key));
        if let Some(other) = used.iter().next().filter(|_| is_set && !used.contains(key)) {
            let reason =
                format!("{key} is for `os: {id}`, which no machine has; add that, or use {other}");
            fields
                .get(key)
                .unwrap_or(fields.whole.clone())
                .reject(reason);
        }
    }
}

pub fn is_protection(argument: &str) -> bool {
    option_name(argument).is_some_and(|name| PROTECTIONS.contains(&name.as_str()))
}

fn label(written: &str) -> Result<String> {
    ensure!(
        !written.contains(','),
        "give each label as an item of its own, or match a comma with ?"
    );
    ensure!(
        written.encode_utf16().count() <= MAX_LABEL_UNITS,
        "a partition's name has {MAX_LABEL_UNITS} characters at most"
    );
    one_line(written)
}

fn version(written: &str) -> Result<String> {
    ensure!(
        written == CURRENT
            || written
                .strip_prefix("current-")
                .is_some_and(|year| year.parse::<u16>().is_ok())
            || written.starts_with(|first: char| first.is_ascii_digit()),
        "expected a version such as 4459.2.1, {CURRENT} or {CURRENT}-2024; os_channel names the channel"
    );
    checked_word("version", written)
}

fn one_line(written: &str) -> Result<String> {
    ensure!(
        !written.contains(char::is_control),
        "it must be one line of text"
    );
    Ok(written.to_owned())
}

/// Checks a kernel argument. Matchbox puts kernel arguments into an iPXE script without escaping
/// them.
fn kernel_argument(written: &str) -> Result<String> {
    if let Some(word) = written.split(' ').find(|word| {
        matches!(*word, "&&" | "||" | ";") || word.starts_with('#') || word.ends_with('\\')
    }) {
        bail!("iPXE would not pass {word:?} on to the kernel");
    }
    let is_baud_rate = written
        .split(['n', 'e', 'o'])
        .next()
        .is_some_and(|rate| rate.parse::<u32>().is_ok_and(|rate| rate >= 1200));
    ensure!(
        !is_baud_rate,
        "this is the end of an argument such as console=ttyS0,115200n8; put quotes around the whole argument"
    );
    one_line(written)
}

/// Parses `install_disk`. The value `auto` clears a disk that the cluster or a class set.
fn install_disk(written: &str) -> Result<Option<String>> {
    match written {
        AUTO_DISK => Ok(None),
        name => disk(name).map(Some),
    }
}

fn disk(written: &str) -> Result<String> {
    // Typhoon's Fedora modules name disks without the /dev/ prefix.
    let is_bare = ["sd", "vd", "xvd", "nvme", "mmcblk"]
        .iter()
        .any(|kind| written.starts_with(kind))
        && written.chars().all(|letter| letter.is_ascii_alphanumeric());
    let written = &if is_bare {
        format!("/dev/{written}")
    } else {
        written.to_owned()
    };
    if Selector::is_selector(written) {
        Selector::parse(written)?;
    } else {
        ensure!(
            written.starts_with("/dev/"),
            "expected a device such as /dev/sda, or a selector such as serial=S3Z9"
        );
        let stem = written.trim_end_matches(|letter: char| letter.is_ascii_digit());
        let is_partition = stem != written
            && (stem.ends_with("-part")
                || ["/dev/sd", "/dev/vd"]
                    .iter()
                    .any(|kind| stem.starts_with(kind))
                || (stem.starts_with("/dev/nvme") && stem.ends_with('p')));
        ensure!(
            !is_partition,
            "this is a partition, and an image needs a whole disk"
        );
    }
    one_line(written)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster_file::ReadOptions;
    use glowplug_cluster::settings::{self, Reader};

    #[test]
    fn the_reader_asks_for_exactly_the_keys_that_the_table_gives_it() {
        let reading = ReadOptions::for_matchbox(false, None);
        let sources = Sources::new("", "".as_ref(), &reading);
        let asked =
            Fields::asked_by(|fields| drop(Provisioning::default().overridden(fields, &sources)));
        assert_eq!(asked, settings::read_by(Reader::Installer));
    }

    #[test]
    fn the_table_offers_every_system_and_channel() {
        let systems: HashSet<_> = os::provisioners().map(|system| system.id()).collect();
        assert_eq!(systems, choices("os").iter().copied().collect());
        for netboot in os::netboots() {
            assert_eq!(netboot.channels, choices(netboot.channel_key));
        }
    }
}
