//! Reads a Typhoon cluster's machines from its Matchbox groups and profiles.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value, json};

use glowplug_base::fetch::web_url;
use glowplug_base::sys::cmdline;
use glowplug_base::text;
use glowplug_cluster::kube::version::Version;
use glowplug_ignition::model::Config;
use glowplug_ignition::{INSTALLER_PATH, resource};
use glowplug_installer::boot::arguments::Arguments;
use glowplug_installer::boot::script;
use glowplug_installer::install::options::Source;

use super::state::{MatchboxGroup, MatchboxProfile, State};

/// The kernel arguments that Typhoon puts before the user's own.
const TYPHOONS_ARGUMENTS: [&str; 6] = [
    "initrd",
    "flatcar.config.url",
    "flatcar.first_boot",
    "coreos.live.rootfs_url",
    "coreos.inst.install_dev",
    "coreos.inst.ignition_url",
];

pub struct Machine {
    pub name: String,
    pub mac: String,
    pub domain: String,
    pub is_controller: bool,
    /// The install settings, by their keys in the cluster file.
    pub settings: Map<String, Value>,
    pub labels: Vec<String>,
    pub taints: Vec<String>,
    pub snippets: Vec<String>,
    /// The host name or address of Matchbox.
    pub host: Option<String>,
    /// The Ignition config of the installed system.
    pub config: Config,
}

impl Machine {
    /// Returns the values of a flag in the kubelet's unit.
    fn kubelet_flag(config: &Config, flag: &str) -> Vec<String> {
        let unit = config.unit("kubelet.service");
        let words = unit
            .iter()
            .flat_map(|unit| unit.contents.split_whitespace());
        let values = words.filter_map(|word| word.strip_prefix(flag)?.strip_prefix('='));
        let items = values.flat_map(|value| value.split(','));
        let items = items.map(|item| item.replace('"', ""));
        items.filter(|item| !item.is_empty()).collect()
    }

    /// Returns the tag of the image that a unit runs.
    pub fn version_of(&self, unit: &str, image: &str) -> Option<Version> {
        let words = self.config.unit(unit)?.contents.split_whitespace();
        let mut tags = words.filter_map(|word| Some(word.rsplit_once(&format!("/{image}:"))?.1));
        tags.find_map(|tag| tag.trim_end_matches('"').parse().ok())
    }
}

/// What the names of a machine's Matchbox group and profile say about the machine.
struct GroupNames<'a> {
    cluster: &'a str,
    machine: &'a str,
    is_controller: bool,
}

/// Typhoon names a machine's profile `CLUSTER-ROLE-NAME`, and its group `CLUSTER-NAME`.
fn parse_names(group: &MatchboxGroup) -> Option<GroupNames<'_>> {
    let profile = &group.profile;
    ["-controller-", "-worker-"].into_iter().find_map(|role| {
        let mut candidates = profile.match_indices(role).map(|(start, _)| GroupNames {
            cluster: &profile[..start],
            machine: &profile[start + role.len()..],
            is_controller: role == "-controller-",
        });
        candidates.find(|names| group.name == format!("{}-{}", names.cluster, names.machine))
    })
}

/// Returns the cluster's name and its machines, controllers first. `module` is the module that holds
/// the controllers. A worker may be in a module of its own, anywhere in the state.
pub fn read(
    state: &State,
    module: &str,
    notes: &mut Vec<String>,
) -> Result<(String, Vec<Machine>)> {
    // Each key includes the module, because two clusters may both have an install-node1.
    let groups: HashMap<_, _> = (state.groups.iter())
        .map(|group| ((&*group.module, &*group.attributes.name), &group.attributes))
        .collect();
    let profiles: HashMap<_, _> = (state.profiles.iter())
        .map(|profile| {
            (
                (&*profile.module, &*profile.attributes.name),
                &profile.attributes,
            )
        })
        .collect();
    let configs: HashMap<_, _> = (state.configs.iter())
        .map(|config| {
            (
                (&*config.module, &*config.attributes.rendered),
                &config.attributes,
            )
        })
        .collect();
    let machine_groups =
        || (state.groups.iter()).filter_map(|group| Some((group, parse_names(&group.attributes)?)));
    let controller =
        machine_groups().find(|(group, names)| group.module == module && names.is_controller);
    let (_, GroupNames { cluster, .. }) = controller.context(
        "its cluster has no controller in Matchbox, so it is incomplete, or does not come from Typhoon's bare-metal module",
)?;
    let (mut machines, mut machine_notes) = (Vec::new(), MachineNotes::default());
    for (group, names) in machine_groups().filter(|(_, names)| names.cluster == cluster) {
        let (module, group, name) = (&*group.module, &group.attributes, names.machine);
        let mut read = || {
            let profile = profiles.get(&(module, &*group.profile));
            let profile = profile.context("its profile is missing")?;
            let mut machine = installed(name, names.is_controller, group, &profile.raw_ignition)?;
            match configs.get(&(module, &*profile.raw_ignition)) {
                Some(config) => {
                    let snippets = config.snippets.iter();
                    machine.snippets = snippets
                        .map(|snippet| snippet.replace("\r\n", "\n"))
                        .collect();
                }
                None => {
                    machine_notes.add("the state has no ct_config, so any snippets are lost", name)
                }
            }
            let install_name = format!("install-{name}");
            let install_group = groups.get(&(module, &*install_name));
            let install_profile =
                install_group.and_then(|group| profiles.get(&(module, &*group.profile)));
            add_install(
                &mut machine,
                install_profile.unwrap_or(profile),
                &mut machine_notes,
            );
            anyhow::Ok(machine)
        };
        let context = || format!("the machine {} is incomplete", text::excerpt(name));
        machines.push(read().with_context(context)?);
    }
    let is_of_cluster = |name: &&str| {
        let rest = name.strip_prefix(cluster).unwrap_or_default();
        rest.starts_with("-controller-") || rest.starts_with("-worker-")
    };
    let used: BTreeSet<_> = machine_groups()
        .map(|(group, _)| &*group.attributes.profile)
        .collect();
    let mut profile_names = profiles.keys().map(|(_, name)| *name).filter(is_of_cluster);
    if let Some(name) = profile_names.find(|name| !used.contains(name)) {
        bail!(
            "no group has the profile {}, so the state is incomplete; use one from after a complete terraform apply",
            text::excerpt(name)
        );
    }
    machines.sort_by_key(|machine| !machine.is_controller);
    notes.extend(machine_notes.lines());
    Ok((cluster.to_owned(), machines))
}

/// Notes for the operator, each with the names of the machines that it applies to.
#[derive(Default)]
pub struct MachineNotes(BTreeMap<String, Vec<String>>);

impl MachineNotes {
    pub fn add(&mut self, note: impl Into<String>, name: &str) {
        self.0.entry(note.into()).or_default().push(name.to_owned());
    }

    pub fn lines(self) -> impl Iterator<Item = String> {
        let notes = self.0.into_iter();
        notes.map(|(note, names)| format!("{}: {note}", text::first_few(&names)))
    }
}

fn installed(name: &str, is_controller: bool, group: &MatchboxGroup, raw: &str) -> Result<Machine> {
    let config = glowplug_ignition::parse(raw.as_bytes()).ok();
    let config = config.context("its profile has no Ignition config")?;
    let domain = Machine::kubelet_flag(&config, "--hostname-override").pop();
    let domain = domain.or_else(|| resource::text_at(&config, "/etc/hostname"));
    let mac = &group.selector.mac;
    ensure!(!mac.is_empty(), "its group selects no MAC address");
    let users = config
        .passwd
        .users
        .iter()
        .filter(|user| user.name == "core");
    // Typhoon's key comes first. Any others come from snippets, which are carried over.
    let key = users.flat_map(|user| &user.ssh_authorized_keys).next();
    let mut labels = Machine::kubelet_flag(&config, "--node-labels");
    let mut taints = Machine::kubelet_flag(&config, "--register-with-taints");
    // A controller gets this label and this taint from its role.
    labels.retain(|label| !label.starts_with("node.kubernetes.io/controller="));
    taints.retain(|taint| !taint.starts_with(glowplug_cluster::kube::labels::CONTROLLER_TAINT));
    Ok(Machine {
        name: name.to_lowercase(),
        mac: mac.to_owned(),
        domain: domain
            .context("its config names no host")?
            .trim()
            .to_lowercase(),
        is_controller,
        settings: Map::from_iter([("ssh_authorized_key".to_owned(), json!(key))]),
        labels,
        taints,
        snippets: Vec::new(),
        host: None,
        config,
    })
}

fn add_install(machine: &mut Machine, profile: &MatchboxProfile, machine_notes: &mut MachineNotes) {
    let words = || profile.args.iter().map(String::as_str);
    let value = |key: &str| words().find_map(|word| word.strip_prefix(key)?.strip_prefix('='));
    let url = value("flatcar.config.url").or(value("coreos.inst.ignition_url"));
    let host = url.and_then(|url| Some(web_url(url).ok()?.host_str()?.to_owned()));
    machine.host = host;
    let is_from_user =
        |word: &&str| !TYPHOONS_ARGUMENTS.contains(&word.split('=').next().unwrap_or(word));
    let arguments: Vec<_> = words().filter(is_from_user).collect();
    let mut set = |key: &str, value: Value| {
        if !glowplug_base::yaml::is_blank(&value) {
            machine.settings.insert(key.to_owned(), value);
        }
    };
    let script = glowplug_ignition::parse(profile.raw_ignition.as_bytes())
        .ok()
        .and_then(|config| script::parse(&resource::text_at(&config, INSTALLER_PATH)?).ok());
    if let Some(args) = script.and_then(|script| script::options(&script.flags).ok()) {
        let release = args.release;
        let channel = release.channel.map(|channel| format!("flatcar-{channel}"));
        set("os_channel", json!(channel));
        set("os_version", json!(release.os_version));
        set("oem_type", json!(release.oem));
        set("cached_install", json!(release.base_url.map(|_| true)));
        set("install_disk", json!(args.disk));
        let is_plain = profile.kernel.starts_with("http://");
        set("download_protocol", json!(is_plain.then_some("http")));
    } else if let Some(disk) = value("coreos.inst.install_dev") {
        set("install_disk", json!(disk));
        let typhoon_arguments = words()
            .filter(|word| !is_from_user(word))
            .flat_map(cmdline::split);
        let args =
            Arguments::parse(&Vec::from_iter(typhoon_arguments)).map(|parsed| parsed.install.args);
        set("os", json!("fedora-coreos"));
        if let Ok(Source { release, .. }) = args.and_then(|args| args.source(|_| String::new())) {
            set("os_stream", json!(release.channel));
            set("os_version", json!(release.version));
            set("cached_install", json!(release.cache.map(|_| true)));
        }
    } else {
        machine_notes.add(
            "the state has no install profile, so check install_disk, os_version and kernel_args",
            &machine.name,
        );
    }
    set("kernel_args", json!(arguments));
}
