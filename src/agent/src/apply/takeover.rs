//! Takes over an add-on's Deployment or DaemonSet that another tool created, such as Typhoon. The
//! workload is never deleted, so Kubernetes replaces its pods by an ordinary rolling update.

use serde_json::{Value, json};

use glowplug_base::fetch::{Method, RetryError};

use super::FIELD_MANAGER;
use crate::api::{self, Api};

/// Gives `wanted` the selector of the `live` workload, which cannot change, and gives its pods the
/// labels that the selector asks for.
pub fn keep_selector(live: &Value, wanted: &mut Value) {
    let selector = &live["spec"]["selector"];
    let Some(selected) = selector["matchLabels"].as_object() else {
        return;
    };
    if let Some(Value::Object(labels)) = wanted.pointer_mut("/spec/template/metadata/labels") {
        labels.extend(selected.clone());
    }
    if let Some(wanted_selector) = wanted.pointer_mut("/spec/selector") {
        wanted_selector.clone_from(selector);
    }
}

/// Makes glowplug the manager of the fields that other tools set, unless it has applied the
/// workload before. Server-side apply then removes those that the manifest lacks. Otherwise it
/// would merge the two pod templates, which gives probes with two handlers and repeated arguments.
pub fn claim_fields(api: &dyn Api, path: &str, live: &Value) -> Result<(), RetryError> {
    let entries = live["metadata"]["managedFields"].as_array();
    let entries = entries.map_or(&[][..], Vec::as_slice);
    let (mut kept, claimed): (Vec<_>, Vec<_>) = entries.iter().partition(|entry| {
        entry["manager"] == "kube-controller-manager" || entry["subresource"] == "status"
    });
    if claimed.is_empty()
        || claimed
            .iter()
            .any(|entry| entry["manager"] == FIELD_MANAGER)
    {
        return Ok(());
    }
    let mut fields = json!({});
    for entry in claimed {
        add_fields(&mut fields, &entry["fieldsV1"]);
    }
    let glowplug_entry = json!({
        "manager": FIELD_MANAGER,
        "operation": "Apply",
        "apiVersion": live["apiVersion"],
        "fieldsType": "FieldsV1",
        "fieldsV1": fields,
    });
    kept.push(&glowplug_entry);
    // With the version, the patch fails if the workload has changed since it was read.
    let version = &live["metadata"]["resourceVersion"];
    let patch = json!({ "metadata": { "resourceVersion": version, "managedFields": kept } });
    let body = Some(("application/merge-patch+json", &patch));
    api::check_response(api.request(Method::Patch, path, body)?).map(drop)
}

/// Adds one set of fields to another. A set is a tree of maps with the fields' names as keys.
fn add_fields(fields: &mut Value, more: &Value) {
    if let (Value::Object(fields), Value::Object(more)) = (fields, more) {
        for (name, children) in more {
            add_fields(fields.entry(name).or_insert_with(|| json!({})), children);
        }
    }
}
