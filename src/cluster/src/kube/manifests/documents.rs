//! Manifests as users write them: YAML or JSON, with any number of objects.

use anyhow::{Result, ensure};
use serde_json::Value;

use glowplug_base::yaml;

/// Those in a List are taken out of it.
pub fn objects(text: &str) -> Result<Vec<Value>> {
    let mut objects = Vec::new();
    for document in yaml::parse_all(text)? {
        let whole = document.to_kubernetes_json();
        let items = match whole["items"].as_array() {
            Some(items) if word(&whole["kind"]).ends_with("List") => items.clone(),
            _ => vec![whole],
        };
        for object in items {
            let parts = [
                &object["apiVersion"],
                &object["kind"],
                &object["metadata"]["name"],
            ];
            let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "./-".contains(letter);
            ensure!(
                parts.iter().all(|part| !word(part).is_empty())
                    && word(parts[0]).chars().all(is_plain),
                "the object at its line {} needs an apiVersion, a kind and a metadata.name",
                document.line
            );
            objects.push(object);
        }
    }
    ensure!(!objects.is_empty(), "it holds no object");
    Ok(objects)
}

/// Empty unless it is a string.
pub fn word(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
