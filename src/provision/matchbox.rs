//! One machine's stages as files of Matchbox's data directory.

use serde_json::{Value, json};

use super::cluster_file::{Cluster, Machine};
use super::machine::Stages;
use crate::os::provisioner::{Boot, Config, Installer, Provisioner};

pub const GROUPS: &str = "matchbox/groups";

/// A file's path in the output folder, and its text.
pub type Rendered = (String, String);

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
