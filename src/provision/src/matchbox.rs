//! One machine's stages as files of Matchbox's data directory, and those files read back.

use serde_json::{Value, json};

use glowplug_installer::os::provisioner::{Boot, Config, Installer, Provisioner};

use super::cluster_file::{Cluster, Machine};
use super::machine::Stages;

pub const GROUPS: &str = "matchbox/groups";

/// A file's path in the output folder, and its text.
pub type Rendered = (String, String);

/// One machine's files.
pub struct Stored {
    pub is_controller: bool,
    pub mac: String,
    pub boot: Value,
    /// The texts of its two configs.
    pub install: String,
    pub installed: String,
}

impl Stored {
    /// Nothing unless `read` has all of them.
    pub fn read(cluster: &str, name: &str, read: &dyn Fn(&str) -> Option<String>) -> Option<Self> {
        let json = |path: String| serde_json::from_str::<Value>(&read(&path)?).ok();
        let stage = |group: String| {
            let group = json(format!("{GROUPS}/{group}.json"))?;
            let id = group["profile"].as_str()?;
            let profile = json(format!("matchbox/profiles/{id}.json"))?;
            let config = ["ignition", "generic"].iter().find_map(|kind| {
                let name = profile[format!("{kind}_id")].as_str()?;
                read(&format!("matchbox/{kind}/{name}"))
            });
            Some((config?, group, profile))
        };
        let (install, group, mut profile) = stage(format!("install-{name}"))?;
        let (installed, _, later) = stage(format!("{cluster}-{name}"))?;
        Some(Self {
            is_controller: later["id"] == format!("{cluster}-controller-{name}"),
            mac: group["selector"]["mac"].as_str()?.to_owned(),
            boot: profile["boot"].take(),
            install,
            installed,
        })
    }
}

/// The machine that this file is the install group of.
pub fn installed_by(path: &str) -> Option<&str> {
    let group = path.strip_prefix(GROUPS)?.strip_prefix("/install-")?;
    group.strip_suffix(".json")
}

/// In an order in which a running Matchbox never meets a reference to what is not there yet.
pub fn files(cluster: &Cluster, machine: &Machine, stages: Stages) -> Vec<Rendered> {
    let (cluster, name, mac) = (&cluster.name, &machine.member.name, machine.mac.to_string());
    let role = if machine.is_controller {
        "controller"
    } else {
        "worker"
    };
    let kind = install_profile_kind(machine.provisioning.os.provisioner);
    let (installed, install) = (
        format!("{cluster}-{role}-{name}"),
        format!("{cluster}-{kind}-{name}"),
    );
    // Without the installed system's group, Matchbox would answer its request with the install
    // config.
    let mut files = Vec::from(profile(&installed, None, stages.installed_config));
    let selector = json!({ "mac": mac, "os": "installed" });
    files.push(group(&format!("{cluster}-{name}"), &installed, selector));
    files.extend(profile(&install, Some(stages.boot), stages.install_config));
    let selector = json!({ "mac": mac });
    files.push(group(&format!("install-{name}"), &install, selector));
    files
}

/// The part of an install profile's name between the cluster's and the machine's.
pub fn install_profile_kind(provisioner: &dyn Provisioner) -> &'static str {
    match provisioner.installer() {
        Installer::Glowplug(_) => "install",
        Installer::Own(installer) => installer.profile,
    }
}

/// The config, and the profile that refers to it.
fn profile(id: &str, boot: Option<Boot>, config: Config) -> [Rendered; 2] {
    let (kind, name, text) = match config {
        Config::Ignition(config) => ("ignition", format!("{id}.ign"), format!("{config}\n")),
        // Matchbox expands every generic config as a Go template.
        Config::Generic(text) => ("generic", id.to_owned(), text.replace("{{", "{{\"{{\"}}")),
    };
    let mut profile = json!({ "id": id, "name": id, format!("{kind}_id"): name });
    if let Some(boot) = boot {
        profile["boot"] =
            json!({ "kernel": boot.kernel, "initrd": [boot.initrd], "args": boot.arguments });
    }
    [
        (format!("matchbox/{kind}/{name}"), text),
        (
            format!("matchbox/profiles/{id}.json"),
            format!("{profile:#}\n"),
        ),
    ]
}

fn group(id: &str, profile: &str, selector: Value) -> Rendered {
    let group = json!({ "id": id, "name": id, "profile": profile, "selector": selector });
    (format!("{GROUPS}/{id}.json"), format!("{group:#}\n"))
}
