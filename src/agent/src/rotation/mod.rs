//! A controller's part in `glowplug-server rotate`: the changes to objects in the API, which the
//! server cannot reach. The node's own files change in an ordinary upgrade.

pub mod pods;
pub mod secrets;

use std::time::Duration;

use anyhow::Result;
use serde_json::{Map, Value, json};

use glowplug_base::fetch::{Method, RetryError};
use glowplug_cluster::kube::control_plane::{API_SERVER, FRONT_PROXY_FILES};

use crate::api::{self, Api, Client, User};
use crate::root::Root;

/// How long a task goes on before it answers. The server then sends it again.
const TIME_SLICE: Duration = Duration::from_secs(30);

fn merge_patch(api: &dyn Api, path: &str, patch: &Value) -> Result<(), RetryError> {
    let body = Some(("application/merge-patch+json", patch));
    api::check_response(api.request(Method::Patch, path, body)?).map(drop)
}

/// Takes the former CAs out of the ConfigMap from which aggregated APIs and the control plane learn
/// whom to trust. API servers only ever add to it, until a CA expires.
pub fn forget_former_cas(root: &Root) -> Result<()> {
    let mut data = Map::new();
    for (key, name) in [
        ("client-ca-file", "ca.pem"),
        ("requestheader-client-ca-file", FRONT_PROXY_FILES[0]),
    ] {
        if let Some(bundle) = root.read_if_present(&API_SERVER.file(name))? {
            data.insert(key.to_owned(), String::from_utf8(bundle)?.into());
        }
    }
    Ok(merge_patch(
        &Client::open(root, User::Admin)?,
        "/api/v1/namespaces/kube-system/configmaps/extension-apiserver-authentication",
        &json!({ "data": data }),
    )?)
}
