//! Writes one machine's stages as files for Matchbox's data directory, and reads those files back.

use serde_json::{Value, json};

use glowplug_installer::os::provisioner::{Boot, Config, Installer, Provisioner};

use super::cluster_file::{Cluster, Machine};
use super::machine::Stages;

/// Matchbox's data directory, in the output folder.
pub const FOLDER: &str = "matchbox";
pub const GROUPS: &str = "matchbox/groups";

/// A file's path in the output folder, and its text.
pub type Rendered = (String, String);

/// The contents of one machine's Matchbox files.
pub struct Stored {
    pub is_controller: bool,
    pub mac: String,
    pub boot: Value,
    /// The text of the install boot's config.
    pub install: String,
    /// The text of the installed system's config.
    pub installed: String,
}

impl Stored {
    /// Reads a machine's files through `read`. Returns `None` if any of them is missing or invalid.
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
        let (installed, _, installed_profile) = stage(format!("{cluster}-{name}"))?;
        Some(Self {
            is_controller: installed_profile["id"] == format!("{cluster}-controller-{name}"),
            mac: group["selector"]["mac"].as_str()?.to_owned(),
            boot: profile["boot"].take(),
            install,
            installed,
        })
    }
}

/// Returns the path of a machine's install group.
pub fn install_group(name: &str) -> String {
    format!("{GROUPS}/install-{name}.json")
}

/// Returns the machine's name if the path is a machine's install group.
pub fn installed_by(path: &str) -> Option<&str> {
    let group = path.strip_prefix(GROUPS)?.strip_prefix("/install-")?;
    group.strip_suffix(".json")
}

/// Returns a machine's files, ordered so that a running Matchbox never sees a reference to a file
/// that is not written yet.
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
    // The installed system's group is written first. Without it, Matchbox would answer that
    // system's request with the install config.
    let mut files = Vec::from(profile(&installed, None, stages.installed_config));
    let selector = json!({ "mac": mac, "os": "installed" });
    files.push(group(&format!("{cluster}-{name}"), &installed, selector));
    files.extend(profile(&install, Some(stages.boot), stages.install_config));
    let selector = json!({ "mac": mac });
    files.push(group(&format!("install-{name}"), &install, selector));
    files
}

/// Returns the part of an install profile's name between the cluster name and the machine name.
pub fn install_profile_kind(provisioner: &dyn Provisioner) -> &'static str {
    match provisioner.installer() {
        Installer::Glowplug(_) => "install",
        Installer::Native(installer) => installer.profile,
    }
}

/// Returns the config file, and the profile that refers to it.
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
