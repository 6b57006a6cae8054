//! Keeps the API names and the token issuers that a change of settings dropped, because other nodes
//! and running pods still use them.
//!
//! glowplug-server knows what its nodes use, and lists both in the settings. A controller with no
//! server finds them in its present certificate and manifest, and records them.

use std::collections::BTreeSet;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tracing::warn;

use glowplug_base::fetch::pem;
use glowplug_base::pki::leaf;
use glowplug_base::{text, yaml};
use glowplug_cluster::kube::control_plane::{API_SERVER, ControlPlane, ETCD, ISSUER_FLAG, Overlap};
use glowplug_cluster::kube::kubelet::{CERTIFICATE_FOLDER, MANIFEST_FOLDER};
use glowplug_cluster::kube::names;

use super::api::items;
use super::file::File;
use super::root::Root;
use super::settings::NodeSettings;

const RECORD_PATH: &str = "/var/lib/glowplug/overlap.json";

/// What the controller keeps by itself. The file exists only while that is anything.
#[derive(Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
struct Record {
    former_api_names: BTreeSet<String>,
    accepted_service_account_issuers: BTreeSet<String>,
}

impl Record {
    /// A damaged record counts as empty, since the certificate and the manifest hold the same.
    fn read(root: &Root) -> Self {
        let bytes = root.read(RECORD_PATH).unwrap_or_default();
        serde_json::from_slice(&bytes).unwrap_or_default()
    }

    fn of(plane: &ControlPlane) -> Self {
        let remembered = |overlap: &Overlap| match overlap {
            Overlap::Remembered(values) => values.clone(),
            Overlap::Listed(_) => BTreeSet::new(),
        };
        Self {
            former_api_names: remembered(&plane.former_api_names),
            accepted_service_account_issuers: remembered(&plane.accepted_issuers),
        }
    }
}

/// Fills in the lists that the settings leave out. A node of glowplug-server remembers nothing,
/// because the server signs only the names that it lists.
pub fn recall(settings: &mut NodeSettings, root: &Root) {
    let has_server = settings.credentials.has_server();
    let Some(controller) = settings.controller.as_mut().filter(|_| !has_server) else {
        return;
    };
    let plane = &mut controller.plane;
    let record = Record::read(root);
    let (present_names, present_issuers) = (plane.present_api_names(), plane.present_issuers());
    if let Overlap::Remembered(former) = &mut plane.former_api_names {
        former.extend(record.former_api_names);
        former.extend(certified_api_names(root));
        former.retain(|name| names::host(name).is_ok() && !present_names.contains(name));
    }
    if let Overlap::Remembered(accepted) = &mut plane.accepted_issuers {
        accepted.extend(record.accepted_service_account_issuers);
        accepted.extend(running_issuers(root).unwrap_or_default());
        accepted.retain(|issuer| {
            names::token_issuer(issuer).is_ok() && !present_issuers.contains(issuer)
        });
    }
}

pub fn record_file(plane: &ControlPlane) -> Result<File> {
    let record = Record::of(plane);
    let text = serde_json::to_string_pretty(&record)? + "\n";
    let contents = (record != Record::default()).then_some(text);
    Ok(File::optional(RECORD_PATH, contents))
}

/// Warns of each value that is kept from this run on, and says how to drop it.
pub fn announce(plane: &ControlPlane, root: &Root) {
    let (stored, wanted) = (Record::read(root), Record::of(plane));
    for name in &wanted.former_api_names - &stored.former_api_names {
        warn!(
            "{name} stays in the API server's certificate, because other nodes may still use it; when none does, set former_api_names: []"
        );
    }
    for issuer in
        &wanted.accepted_service_account_issuers - &stored.accepted_service_account_issuers
    {
        warn!(
            "tokens from the issuer {issuer} stay valid, because pods may still hold them; when none does, set accepted_service_account_issuers: []"
        );
    }
}

/// The names in the API server's certificate, except this machine's own names and addresses.
fn certified_api_names(root: &Root) -> BTreeSet<String> {
    let names_in = |path: String| {
        let chain = pem::certificates(&root.read(&path)?).ok()?;
        chain.first().map(leaf::names_in)
    };
    let mut machine_names = BTreeSet::from(["localhost", "127.0.0.1"].map(String::from));
    for path in [
        ETCD.file("peer.pem"),
        format!("{CERTIFICATE_FOLDER}/kubelet.pem"),
    ] {
        machine_names.extend(names_in(path).unwrap_or_default());
    }
    &names_in(API_SERVER.file("apiserver.pem")).unwrap_or_default() - &machine_names
}

/// The issuers in the API server's manifest.
fn running_issuers(root: &Root) -> Option<Vec<String>> {
    let bytes = root.read(&format!("{MANIFEST_FOLDER}/kube-apiserver.yaml"))?;
    let manifest = yaml::parse(text::decode(&bytes).ok()?).ok()?.to_json();
    let prefix = format!("--{ISSUER_FLAG}=");
    let arguments = items(&manifest["spec"]["containers"][0]["command"]).iter();
    let issuers = arguments.filter_map(|argument| argument.as_str()?.strip_prefix(&prefix));
    Some(issuers.map(str::to_owned).collect())
}
