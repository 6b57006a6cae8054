//! Embeds a cluster file's `extra_manifests`. Their paths are relative to the cluster file, and do
//! not refer to files on the nodes.

use std::path::Path;

use anyhow::{Context, Result, anyhow};
use serde_json::{Value, json};

use glowplug_agent::settings::MAX_SETTINGS_BYTES;
use glowplug_agent::settings::manifests::Manifest;
use glowplug_base::text;
use glowplug_cluster::kube::manifests::documents::{self, string_or_empty};

use super::reading::Includes;

/// Replaces each manifest's path with the file's text, and returns the list in the form that node
/// settings use. If `exposure` is set, any secret is refused with that reason.
pub fn embed(
    manifests: &mut [Manifest],
    folder: &Path,
    exposure: Option<&'static str>,
    includes: &dyn Includes,
) -> Result<Value> {
    let embed = |manifest: &mut Manifest| {
        let (text, secret) = match manifest {
            Manifest::Url { url, hash } => {
                let has_login = !url.username().is_empty() || url.password().is_some();
                return match exposure.filter(|_| has_login) {
                    Some(exposure) => Err(anyhow!(exposure)),
                    None => Ok(json!({ "url": url.as_str(), "hash": hash })),
                };
            }
            Manifest::Secret(name) => return Ok(json!({ "secret": name })),
            Manifest::Text(text) => (text.clone(), first_secret(text)?),
            Manifest::Path(path) => {
                let bytes = includes
                    .read(&folder.join(&path), MAX_SETTINGS_BYTES)
                    .map_err(|error| {
                        anyhow!(
                            "{error:#}; give the path of a small local file, or give {{url, hash}}"
                        )
                    })?;
                let text = text::decode(&bytes).with_context(|| path.display().to_string())?;
                (
                    text.to_owned(),
                    first_secret(text).with_context(|| path.display().to_string())?,
                )
            }
        };
        if let Some((name, exposure)) = secret.zip(exposure) {
            return Err(anyhow!(exposure).context(format!("the Secret {name}")));
        }
        *manifest = Manifest::Text(text.clone());
        Ok(text.into())
    };
    let embed_item = |(index, manifest)| embed(manifest).with_context(|| format!("item {index}"));
    (1..).zip(manifests).map(embed_item).collect()
}

/// Returns the name of the first Secret that has any data.
fn first_secret(text: &str) -> Result<Option<String>> {
    let has_contents = |object: &Value| {
        ["data", "stringData"]
            .iter()
            .any(|key| !glowplug_base::yaml::is_blank(&object[key]))
    };
    let objects = documents::objects(text)?;
    let secret = objects
        .iter()
        .find(|object| object["kind"] == "Secret" && has_contents(object));
    Ok(secret.map(|object| text::excerpt(string_or_empty(&object["metadata"]["name"]))))
}
