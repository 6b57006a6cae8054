//! Keeps API names and token issuers valid after they are removed from the settings, because other
//! nodes and running pods may still use them.
//!
//! glowplug-server knows what its nodes use, and lists both in the settings. A controller without
//! glowplug-server reads them from its current certificate and manifest, and records them.

use std::collections::BTreeSet;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tracing::warn;

use glowplug_base::fetch::pem;
use glowplug_base::pki::leaf;
use glowplug_base::{text, yaml};
use glowplug_cluster::kube::control_plane::{API_SERVER, ControlPlane, ETCD, ISSUER_FLAG, Overlap};
use glowplug_cluster::kube::kubelet::{API_SERVER_MANIFEST, CERTIFICATE_FOLDER};
use glowplug_cluster::kube::names;

use super::file::File;
use super::objects::Pod;
use super::root::Root;
use super::settings::NodeSettings;

const RECORD_PATH: &str = "/var/lib/glowplug/overlap.json";

/// The names and issuers that the controller remembers without being told to. The file exists only
/// while at least one list is not empty.
#[derive(Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
struct Record {
    former_api_names: BTreeSet<String>,
    accepted_service_account_issuers: BTreeSet<String>,
}

impl Record {
    /// Treats a damaged record as empty, because the certificate and the manifest contain the same
    /// values.
    fn read(root: &Root) -> Self {
        let bytes = root.read(RECORD_PATH).unwrap_or_default();
        serde_json::from_slice(&bytes).unwrap_or_default()
    }

    fn from_plane(plane: &ControlPlane) -> Self {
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

/// Fills in `former_api_names` and `accepted_service_account_issuers` if the settings omit them. A
/// node that glowplug-server manages remembers nothing, because the server signs only the names
/// that it lists itself.
pub fn add_remembered(settings: &mut NodeSettings, root: &Root) {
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
    let record = Record::from_plane(plane);
    let text = serde_json::to_string_pretty(&record)? + "\n";
    let contents = (record != Record::default()).then_some(text);
    Ok(File::optional(RECORD_PATH, contents))
}

/// Warns about each name or issuer that this run starts to remember, and says how to drop it.
pub fn warn_about_remembered(plane: &ControlPlane, root: &Root) {
    let (stored, wanted) = (Record::read(root), Record::from_plane(plane));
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

/// Returns the names in the API server's certificate, except this machine's own names and
/// addresses.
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

/// Returns the token issuers in the API server's current manifest.
fn running_issuers(root: &Root) -> Option<Vec<String>> {
    let bytes = root.read(API_SERVER_MANIFEST)?;
    let manifest = yaml::parse(text::decode(&bytes).ok()?).ok()?.to_json();
    let pod: Pod = serde_json::from_value(manifest).ok()?;
    let prefix = format!("--{ISSUER_FLAG}=");
    let arguments = pod.spec.containers.first()?.command.iter();
    let issuers = arguments.filter_map(|argument| argument.strip_prefix(&prefix));
    Some(issuers.map(str::to_owned).collect())
}
