//! Parses the manifests that users write: YAML or JSON, with any number of objects.

use anyhow::{Result, ensure};
use serde_json::Value;

use glowplug_base::yaml;

/// Returns every object in `text`. A List is replaced by its items.
pub fn objects(text: &str) -> Result<Vec<Value>> {
    let mut objects = Vec::new();
    for document in yaml::parse_all(text)? {
        let value = document.to_kubernetes_json();
        let items = match value["items"].as_array() {
            Some(items) if string_or_empty(&value["kind"]).ends_with("List") => items.clone(),
            _ => vec![value],
        };
        for object in items {
            let parts = [
                &object["apiVersion"],
                &object["kind"],
                &object["metadata"]["name"],
            ];
            let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "./-".contains(letter);
            ensure!(
                parts.iter().all(|part| !string_or_empty(part).is_empty())
                    && string_or_empty(parts[0]).chars().all(is_plain),
                "the object on line {} needs an apiVersion, a kind and a metadata.name",
                document.line
            );
            objects.push(object);
        }
    }
    ensure!(!objects.is_empty(), "the manifest contains no objects");
    Ok(objects)
}

/// Returns the value if it is a string, and an empty string otherwise.
pub fn string_or_empty(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
