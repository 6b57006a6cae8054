//! A cluster file's OS and install variables, which each class and machine may override.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use glowplug_base::mac::Mac;
use glowplug_base::sys::architecture::Architecture;
use glowplug_base::sys::cmdline;
use glowplug_base::yaml::{Content, Field, Fields, Node};
use glowplug_cluster::settings::choices;
use glowplug_installer::boot::option_names::option_name;
use glowplug_installer::boot::served::is_network;
use glowplug_installer::disk::selector::Selector;
use glowplug_installer::install::options::{AUTO_DISK, InstallArgs};
use glowplug_installer::os;
use glowplug_installer::os::outbound::Outbound;
use glowplug_installer::os::provisioner::{Installer, LiveImage, Netboot, OsSettings};
use glowplug_installer::os::release::{CURRENT, ReleaseArgs, checked_word};

use super::network::Network;
use super::outbound;
use super::reading::Sources;

/// Of the cluster's kernel arguments, these stay with a machine that has its own.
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
/// What GPT has room for.
const MAX_LABEL_UNITS: usize = 36;

#[derive(Clone)]
pub struct Provisioning {
    pub os: OsSettings,
    /// Each system's, by its key.
    channels: BTreeMap<&'static str, &'static str>,
    /// Whether the system's own PXE image runs the install.
    pub boots_live_image: bool,
    pub kernel_args: Vec<String>,
    pub kernel_args_line: u64,
    network: Option<Network>,
    /// What `network` comes to for one machine.
    pub network_args: Vec<String>,
    /// Those that `network` lists beside the machine's own `mac`.
    pub other_ports: Vec<Mac>,
    names_architecture: bool,
    /// Whether its firmware starts only what is signed, which iPXE is not.
    pub secure_boot: bool,
    pub kept_labels: Vec<String>,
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
            names_architecture: false,
            secure_boot: false,
            kept_labels: Vec::new(),
            has_strict_snippets: true,
        }
    }
}

impl Provisioning {
    /// These settings, with those that `fields` has in their place. Snippets are read apart.
    pub(super) fn overridden(&self, fields: &mut Fields<'_>, sources: &Sources<'_>) -> Self {
        let mut own = self.clone();
        own.read_system(fields);
        own.read_hardware(fields);
        let os = &mut own.os;
        if let Some(field) = fields.get("ssh_authorized_key") {
            os.ssh_keys = ssh_keys(&field);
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
            own.kernel_args = items
                .iter()
                .filter_map(|item| item.parse(kernel_argument))
                .collect();
            own.kernel_args_line = field.node.line;
        }
        os.oem = fields
            .parse("oem_type", |written| checked_word("OEM", written))
            .or(os.oem.take().filter(|_| !fields.has("oem_type")));
        if let Some(field) = fields.get("proxy") {
            os.outbound.proxies = outbound::proxies(&field);
        }
        if let Some(field) = fields.get("trusted_cas") {
            os.outbound.cas = outbound::trusted_cas(&field, sources);
        }
        if let Some(field) = fields.get("keep_partitions") {
            let items = field.one_or_more();
            own.kept_labels = items.iter().filter_map(|it| it.parse(label)).collect();
        }
        let is_strict = fields.get("strict_snippets").and_then(|it| it.boolean());
        own.has_strict_snippets = is_strict.unwrap_or(own.has_strict_snippets);
        own
    }

    fn read_hardware(&mut self, fields: &mut Fields<'_>) {
        let named = fields.choice("architecture", choices("architecture"));
        if let Some(architecture) = named.and_then(Architecture::named) {
            (self.os.architecture, self.names_architecture) = (architecture, true);
        }
        let is_secure = fields.get("secure_boot").and_then(|it| it.boolean());
        self.secure_boot = is_secure.unwrap_or(self.secure_boot);
        // A blank one takes back what the cluster or a class gave.
        self.os.root_mirror = (fields.parse("root_mirror", disk)).or(self
            .os
            .root_mirror
            .take()
            .filter(|_| !fields.has("root_mirror")));
        self.network = (fields.get("network").map(|field| Network::read(&field)))
            .or(self.network.take().filter(|_| !fields.has("network")));
    }

    /// Whether glowplug is PID 1 of its install boot.
    pub fn boots_glowplug(&self) -> bool {
        self.os.provisioner.netboot().is_some() && !self.boots_live_image
    }

    pub fn may_be_any_architecture(&self) -> bool {
        !self.names_architecture && self.os.provisioner.netboot().is_some()
    }

    /// Works out `network_args` for the machine that boots by this port.
    pub(super) fn settle_network(&mut self, mac: Mac) -> Result<()> {
        let Some(network) = self.network.take() else {
            return Ok(());
        };
        ensure!(
            self.boots_glowplug(),
            "network: only glowplug's own installer follows it; use installer: glowplug"
        );
        let words = cmdline::split(&self.kernel_args.join(" "));
        if let Some((key, _)) = words.into_iter().find(is_network) {
            bail!("network: kernel_args has {key}= too; describe the network in one of the two");
        }
        self.network_args = network.arguments(mac).context("network")?;
        self.other_ports = network.ports.into_iter().filter(|&it| it != mac).collect();
        Ok(())
    }

    /// Refuses a combination that one machine cannot be given.
    pub(super) fn check(&self) -> Result<()> {
        let (provisioner, mirror) = (self.os.provisioner, self.os.root_mirror.as_ref());
        ensure!(
            mirror.is_none_or(|name| Some(name) != self.os.disk.as_ref() || Selector::is_one(name)),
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
        if let Installer::Own(installer) = provisioner.installer() {
            ensure!(
                mirror.is_none() && self.os.architecture == Architecture::X86_64,
                "{} takes no root_mirror, and no architecture but amd64",
                provisioner.id()
            );
            ensure!(
                self.kept_labels.is_empty(),
                "{}'s {} erases the whole disk; move keep_partitions to a class that this machine lacks",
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
                .and_then(|own| own.live_image.as_ref());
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
                .and_then(|own| own.rsplit('-').next());
            self.channels
                .extend(named.map(|channel| (*channel_key, channel)));
        }
        let netboot = self.os.provisioner.netboot();
        let channel = netboot.and_then(|own| self.channels.get(own.channel_key));
        self.os.channel = channel.unwrap_or(&DEFAULT_CHANNEL);
        // In a cluster of several systems, one does not inherit another's version.
        let is_anothers = |version: &String| {
            netboot.is_some_and(|own| !(own.is_version)(version)) && fields.has("os")
        };
        let inherited = self.os.version.take().filter(|it| !is_anothers(it));
        self.os.version = fields.parse("os_version", version).or(inherited);
    }

    /// The one that its install boots, if that is not glowplug's initramfs.
    pub fn live_image(&self) -> Option<&'static LiveImage> {
        let netboot = self
            .os
            .provisioner
            .netboot()
            .filter(|_| self.boots_live_image);
        netboot?.live_image.as_ref()
    }

    /// What the machine installs, before its kernel arguments are laid over that.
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
        // flatcar-install's script has none for the usual one.
        let netboot = netboot.filter(|_| architecture != Architecture::default());
        let id = self.os.provisioner.id();
        let is_other =
            self.os.provisioner.netboot().is_some() && id != os::DEFAULT_PROVISIONER.id();
        ReleaseArgs {
            os: is_other.then(|| id.to_owned()),
            board: netboot.map(|own| (own.board)(architecture).to_owned()),
            os_version: Some(self.os.version().to_owned()),
            channel: Some(self.os.channel.to_owned()),
            oem: self.os.oem.clone(),
            ..ReleaseArgs::default()
        }
    }
}

/// A channel that no machine follows is the sign of a missing `os`, and so of the wrong system.
pub(super) fn check_channels_are_used(fields: &mut Fields<'_>, all: &[&Provisioning]) {
    let followed = |own: &&Provisioning| Some(own.os.provisioner.netboot()?.channel_key);
    let used: HashSet<_> = all.iter().filter_map(followed).collect();
    for (id, netboot) in os::provisioners().filter_map(|own| Some((own.id(), own.netboot()?))) {
        let key = netboot.channel_key;
        let is_given = all.iter().any(|own| own.channels.contains_key(key));
        if let Some(other) = used
            .iter()
            .next()
            .filter(|_| is_given && !used.contains(key))
        {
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

/// Whether this item of the cluster's list stays with a machine that has a list of its own.
pub(super) fn is_inherited(key: &str, item: &Node) -> bool {
    match &item.content {
        Content::Scalar { text, .. } if key == "kernel_args" => cmdline::split(text)
            .iter()
            .all(|(key, _)| is_protection(key)),
        _ => false,
    }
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

/// An item may be a whole authorized_keys file. Ignition refuses a key that is repeated.
fn ssh_keys(field: &Field<'_>) -> Vec<String> {
    let lines = |written: &str| -> Result<Vec<_>> {
        ensure!(
            !written.contains("PRIVATE KEY"),
            "this is a private key; give the public one"
        );
        written
            .lines()
            .map(str::trim)
            .filter(|line| !line.is_empty() && !line.starts_with('#'))
            .map(ssh_key)
            .collect()
    };
    let (items, mut seen) = (field.one_or_more(), HashSet::new());
    items
        .iter()
        .filter_map(|item| item.parse(lines))
        .flatten()
        .filter(|key| seen.insert(key.clone()))
        .collect()
}

fn ssh_key(written: &str) -> Result<String> {
    let written = written.replace('\t', " ");
    let is_type = |word: &str| {
        ["ssh-", "ecdsa-", "sk-", "rsa-"]
            .iter()
            .any(|start| word.starts_with(start))
    };
    ensure!(
        written.split(' ').rev().skip(1).any(is_type),
        "expected the key itself, such as ssh-ed25519 AAAA..., not its file; put quotes around one that has a comma"
    );
    one_line(&written)
}

/// Matchbox puts these in an iPXE script as they are.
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
        "this is the end of an argument such as console=ttyS0,115200n8; put quotes around the whole"
    );
    one_line(written)
}

/// `auto` takes back a disk that the cluster or a class named.
fn install_disk(written: &str) -> Result<Option<String>> {
    match written {
        AUTO_DISK => Ok(None),
        name => disk(name).map(Some),
    }
}

fn disk(written: &str) -> Result<String> {
    // Typhoon's Fedora modules leave the folder out.
    let is_bare = ["sd", "vd", "xvd", "nvme", "mmcblk"]
        .iter()
        .any(|kind| written.starts_with(kind))
        && written.chars().all(|letter| letter.is_ascii_alphanumeric());
    let written = &if is_bare {
        format!("/dev/{written}")
    } else {
        written.to_owned()
    };
    if Selector::is_one(written) {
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
