//! Reads and validates `audit_policy`. The API server exits if the policy is invalid, and silently
//! audits too little if a key is misspelt.

use anyhow::{Result, ensure};
use serde_json::{Map, Value, json};

use glowplug_base::yaml::{Field, Fields};

const API_VERSION: &str = "audit.k8s.io/v1";
const LEVELS: [&str; 4] = ["None", "Metadata", "Request", "RequestResponse"];
const STAGES: [&str; 4] = [
    "RequestReceived",
    "ResponseStarted",
    "ResponseComplete",
    "Panic",
];

pub fn policy(field: &Field<'_>) -> Value {
    if !field.is_map() {
        field.reject("write the policy here as keys and values, not as a path or a string");
        return Value::Null;
    }
    field.fields(|fields| {
        fields.choice("apiVersion", &[API_VERSION]);
        fields.choice("kind", &["Policy"]);
        let mut policy = json!({ "apiVersion": API_VERSION, "kind": "Policy" });
        if let Some(metadata) = fields.get("metadata") {
            policy["metadata"] = metadata.node.to_json_texts();
        }
        let rules = fields.get("rules").map(|rules| rules.list());
        let rules: Vec<_> = rules
            .iter()
            .flatten()
            .map(|item| item.fields(rule))
            .collect();
        if rules.is_empty() {
            field.reject("a policy needs rules, such as [{level: Metadata}]");
        }
        for (key, value) in omit_options(fields) {
            policy[key] = value;
        }
        policy["rules"] = rules.into();
        policy
    })
}

fn rule(fields: &mut Fields<'_>) -> Map<String, Value> {
    fields.require("level");
    let mut rule = Map::from_iter([("level".into(), fields.choice("level", &LEVELS).into())]);
    rule.extend(string_lists(
        fields,
        &["users", "userGroups", "verbs", "namespaces"],
    ));
    if let Some(groups) = fields.get("resources") {
        let group = |fields: &mut Fields<'_>| {
            let name = fields.parse("group", |input| Ok(input.to_owned()));
            let mut group = Map::from_iter([("group".into(), name.unwrap_or_default().into())]);
            group.extend(string_lists(fields, &["resources", "resourceNames"]));
            group
        };
        let groups = groups
            .list()
            .iter()
            .map(|item| item.fields(group))
            .collect();
        rule.insert("resources".into(), groups);
    }
    if let Some(urls) = fields.get("nonResourceURLs") {
        if rule.contains_key("resources") || rule.contains_key("namespaces") {
            urls.reject("a rule can match nonResourceURLs or resources, not both");
        }
        let urls = urls
            .list()
            .iter()
            .filter_map(|item| item.parse(non_resource_url))
            .collect();
        rule.insert("nonResourceURLs".into(), urls);
    }
    rule.extend(omit_options(fields));
    rule
}

fn non_resource_url(input: &str) -> Result<String> {
    let prefix = input.strip_suffix('*').unwrap_or(input);
    ensure!(
        input == "*" || (prefix.starts_with('/') && !prefix.contains('*')),
        "expected a path, with * only at its end"
    );
    Ok(input.to_owned())
}

/// Reads the lists of strings under `keys`. Empty strings are kept because they have a meaning,
/// such as "no namespace".
fn string_lists(fields: &mut Fields<'_>, keys: &[&'static str]) -> Map<String, Value> {
    let list = |&key: &&'static str| {
        let items = fields.get(key)?.list();
        Some((key.into(), items.iter().filter_map(Field::text).collect()))
    };
    keys.iter().filter_map(list).collect()
}

fn omit_options(fields: &mut Fields<'_>) -> Map<String, Value> {
    let stages = fields.get("omitStages").map(|stages| {
        let stages = stages.list();
        stages
            .iter()
            .filter_map(|stage| stage.choice(&STAGES))
            .collect()
    });
    let omit_managed_fields = fields.get("omitManagedFields");
    let omit_managed_fields = omit_managed_fields
        .and_then(|field| field.boolean())
        .map(Value::from);
    [
        ("omitStages", stages),
        ("omitManagedFields", omit_managed_fields),
    ]
    .into_iter()
    .filter_map(|(key, value)| Some((key.into(), value?)))
    .collect()
}
