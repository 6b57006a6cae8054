//! A Typhoon cluster's machines, from its Matchbox groups and profiles.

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

use super::state::{Resource, State};

/// What Typhoon puts before the user's own kernel arguments.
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
    /// Of how it is installed, by the cluster file's keys.
    pub settings: Map<String, Value>,
    pub labels: Vec<String>,
    pub taints: Vec<String>,
    pub snippets: Vec<String>,
    /// Matchbox's.
    pub host: Option<String>,
    /// What it runs with.
    pub config: Config,
}

impl Machine {
    /// The values that its kubelet's unit gives a flag.
    fn kubelet_flag(config: &Config, flag: &str) -> Vec<String> {
        let unit = config.unit("kubelet.service");
        let words = unit.iter().flat_map(|own| own.contents.split_whitespace());
        let values = words.filter_map(|word| word.strip_prefix(flag)?.strip_prefix('='));
        let items = values.flat_map(|value| value.split(','));
        let items = items.map(|item| item.replace('"', ""));
        items.filter(|item| !item.is_empty()).collect()
    }

    /// The tag of the image that a unit runs.
    pub fn version_of(&self, unit: &str, image: &str) -> Option<Version> {
        let words = self.config.unit(unit)?.contents.split_whitespace();
        let mut tags = words.filter_map(|word| Some(word.rsplit_once(&format!("/{image}:"))?.1));
        tags.find_map(|tag| tag.trim_end_matches('"').parse().ok())
    }
}

/// A profile `CLUSTER-ROLE-NAME` is given by the group `CLUSTER-NAME`.
fn split<'a>(group: &Resource<'a>) -> Option<(&'a str, bool, &'a str)> {
    let profile = group.text("profile");
    ["-controller-", "-worker-"].into_iter().find_map(|role| {
        let mut all = profile.match_indices(role).map(|(at, _)| {
            let (cluster, name) = (&profile[..at], &profile[at + role.len()..]);
            (cluster, role == "-controller-", name)
        });
        all.find(|(cluster, _, name)| group.text("name") == format!("{cluster}-{name}"))
    })
}

/// The cluster's name, and its machines with the controllers first. `module` holds the
/// controllers; a worker may be a module of its own anywhere.
pub fn read(
    state: &State<'_>,
    module: &str,
    notes: &mut Vec<String>,
) -> Result<(String, Vec<Machine>)> {
    // Two clusters may each have an install-node1.
    let by_name = |kind| -> HashMap<_, _> {
        let all = state.of_kind(kind);
        all.map(|own| ((own.module, own.text("name")), own))
            .collect()
    };
    let (groups, profiles) = (by_name("matchbox_group"), by_name("matchbox_profile"));
    let named = || {
        state
            .of_kind("matchbox_group")
            .filter_map(|own| Some((own, split(own)?)))
    };
    let first = named().find(|(own, (_, is_controller, _))| own.module == module && *is_controller);
    let (_, (cluster, ..)) = first.context(
        "its cluster has no controller in Matchbox, so it is incomplete, or not of Typhoon's bare-metal module",
    )?;
    let snippets: HashMap<_, _> = (state.of_kind("ct_config"))
        .map(|own| ((own.module, own.text("rendered")), own))
        .collect();
    let (mut machines, mut used, mut lacks) = (Vec::new(), BTreeSet::new(), Lacks::default());
    for (group, (_, is_controller, name)) in named().filter(|(_, own)| own.0 == cluster) {
        let mut read = || {
            let module = group.module;
            let profile = profiles.get(&(module, group.text("profile")));
            let raw = profile
                .context("its profile is missing")?
                .text("raw_ignition");
            used.insert(group.text("profile"));
            let mut machine = installed(name, is_controller, group, raw)?;
            match snippets.get(&(module, raw)) {
                Some(own) => {
                    machine.snippets = own
                        .texts("snippets")
                        .map(|own| own.replace("\r\n", "\n"))
                        .collect()
                }
                None => lacks.add("the state has no ct_config, so any snippets are lost", name),
            }
            let install = format!("install-{name}");
            let install = groups.get(&(module, &*install));
            let install = install.and_then(|own| profiles.get(&(module, own.text("profile"))));
            add_install(&mut machine, install.or(profile).copied(), &mut lacks);
            anyhow::Ok(machine)
        };
        let shown = || format!("the machine {} is incomplete", text::excerpt(name));
        machines.push(read().with_context(shown)?);
    }
    let is_ours = |name: &&str| {
        let rest = name.strip_prefix(cluster).unwrap_or_default();
        rest.starts_with("-controller-") || rest.starts_with("-worker-")
    };
    let is_in_use = |name: &&str| named().any(|(own, _)| own.text("profile") == *name);
    let mut left = profiles.keys().map(|(_, name)| *name).filter(is_ours);
    if let Some(name) = left.find(|name| !used.contains(name) && !is_in_use(name)) {
        bail!(
            "no group has the profile {}, so the state is incomplete; use one from after a whole terraform apply",
            text::excerpt(name)
        );
    }
    machines.sort_by_key(|own| !own.is_controller);
    notes.extend(lacks.lines());
    Ok((cluster.to_owned(), machines))
}

/// For each thing that is wrong with some machines, their names.
#[derive(Default)]
pub struct Lacks(BTreeMap<String, Vec<String>>);

impl Lacks {
    pub fn add(&mut self, what: impl Into<String>, name: &str) {
        self.0.entry(what.into()).or_default().push(name.to_owned());
    }

    pub fn lines(self) -> impl Iterator<Item = String> {
        let all = self.0.into_iter();
        all.map(|(what, names)| format!("{}: {what}", text::first_few(&names)))
    }
}

fn installed(name: &str, is_controller: bool, group: &Resource<'_>, raw: &str) -> Result<Machine> {
    let config = glowplug_ignition::parse(raw.as_bytes()).ok();
    let config = config.context("its profile has no Ignition config")?;
    let domain = Machine::kubelet_flag(&config, "--hostname-override").pop();
    let domain = domain.or_else(|| resource::text_at(&config, "/etc/hostname"));
    let mac = group.values["selector"]["mac"].as_str().unwrap_or_default();
    ensure!(!mac.is_empty(), "its group selects no MAC address");
    let users = config.passwd.users.iter().filter(|own| own.name == "core");
    // Typhoon's own comes first, and the others are in snippets.
    let key = users.flat_map(|own| &own.ssh_authorized_keys).next();
    let mut labels = Machine::kubelet_flag(&config, "--node-labels");
    let mut taints = Machine::kubelet_flag(&config, "--register-with-taints");
    // A controller gets these by its role.
    labels.retain(|own| !own.starts_with("node.kubernetes.io/controller="));
    taints.retain(|own| !own.starts_with(glowplug_cluster::kube::labels::CONTROLLER_TAINT));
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

fn add_install(machine: &mut Machine, profile: Option<&Resource<'_>>, lacks: &mut Lacks) {
    let words = || profile.iter().flat_map(|own| own.texts("args"));
    let value = |key: &str| words().find_map(|own| own.strip_prefix(key)?.strip_prefix('='));
    let url = value("flatcar.config.url").or(value("coreos.inst.ignition_url"));
    let host = url.and_then(|url| Some(web_url(url).ok()?.host_str()?.to_owned()));
    machine.host = host;
    let is_users = |own: &&str| !TYPHOONS_ARGUMENTS.contains(&own.split('=').next().unwrap_or(own));
    let arguments: Vec<_> = words().filter(is_users).collect();
    let mut set = |key: &str, value: Value| {
        if !glowplug_base::yaml::is_blank(&value) {
            machine.settings.insert(key.to_owned(), value);
        }
    };
    let script = profile
        .and_then(|own| glowplug_ignition::parse(own.text("raw_ignition").as_bytes()).ok())
        .and_then(|config| script::parse(&resource::text_at(&config, INSTALLER_PATH)?).ok());
    if let Some(args) = script.and_then(|own| script::options(&own.flags).ok()) {
        let release = args.release;
        let channel = release.channel.map(|own| format!("flatcar-{own}"));
        set("os_channel", json!(channel));
        set("os_version", json!(release.os_version));
        set("oem_type", json!(release.oem));
        set("cached_install", json!(release.base_url.map(|_| true)));
        set("install_disk", json!(args.disk));
        let is_plain = profile.is_some_and(|own| own.text("kernel").starts_with("http://"));
        set("download_protocol", json!(is_plain.then_some("http")));
    } else if let Some(disk) = value("coreos.inst.install_dev") {
        set("install_disk", json!(disk));
        let own = words()
            .filter(|own| !is_users(own))
            .flat_map(cmdline::split);
        let args = Arguments::parse(&Vec::from_iter(own)).map(|own| own.install.args);
        set("os", json!("fedora-coreos"));
        if let Ok(Source { release, .. }) = args.and_then(|own| own.source(|_| String::new())) {
            set("os_stream", json!(release.channel));
            set("os_version", json!(release.version));
            set("cached_install", json!(release.cache.map(|_| true)));
        }
    } else {
        lacks.add(
            "the state has no install profile, so check install_disk, os_version and kernel_args",
            &machine.name,
        );
    }
    set("kernel_args", json!(arguments));
}
